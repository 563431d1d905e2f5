"""Products of quantized arrays, as exact sums in int32.

The first factor holds whole numbers, in any dtype. If the second is int16, both must fit that, and
terms go in pairs. If it is int8 they go in fours, and both must fit what `quads` gives.
A convolution takes only the levels of bytes. A bias is int32.
The result is int32, or that converted to float32.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from demitasse.ir.geometry import Geometry, Interval
from demitasse.ir.primitive import Arrays
from demitasse.jit import target
from demitasse.jit.dots import PAIRS, Terms, quads_for
from demitasse.jit.types import I8, I16, I32, Type
from demitasse.kernels.cpu.winograd.transforms import OfPairs
from demitasse.kernels.formula import Formula
from demitasse.plans import gemm
from demitasse.plans.epilogues import Epilogue, finish_in_place
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.strided import Sizes, Strided, copy, padded
from demitasse.plans.windows import winograd
from demitasse.plans.windows.margins import margins, windows
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.windows.convolve import ROLES, Convolve


def quads() -> Terms | None:
    """What the factors must fit if the second is int8, unless none may be."""
    return quads_for(target.host())


def _terms(plan: Plan, b: Tensor) -> Terms:
    return (b.buffer.type is I8 and quads_for(plan.target)) or PAIRS


def _words(
    plan: Plan,
    type: Type,
    sizes: Sizes,
    x: Strided,
    order: Sequence[str],
    ranges: Mapping[str, Interval] | None = None,
    margin: Strided | None = None,
    word: Type = I32,
) -> Strided:
    """With several elements of the last label in each word. The last word is filled up."""
    label, each, ranges = order[-1], word.size // type.size, dict(ranges or {})
    if rest := -sizes[label] % each:
        ranges[label] = Interval(0, sizes[label] + rest)
    if ranges or not (x.holds(type) and x.is_consecutive(label, sizes)):
        x = padded(
            plan.prepack(x.buffer) if margin is None else plan,
            type,
            order,
            sizes,
            x,
            ranges,
            margin,
        )
    return Strided(x.buffer.cast(word), {**x.strides, label: word.size})


def _gains_by_joining(geometry: Geometry, channels: int, terms: Terms) -> bool:
    """Whether a row of a window takes fewer words as one run than pixel by pixel."""
    return any(
        axis.dilation == 1
        and -(-axis.kernel * channels // terms.each) < axis.kernel * -(-channels // terms.each)
        for axis in geometry.axes[-1:]
    )


def _in_rows(
    plan: Plan,
    terms: Terms,
    geometry: Geometry,
    sizes: Sizes,
    x: Strided,
    order: Sequence[str],
    margin: Strided | None,
) -> Strided:
    """Images in which words run on from pixel to pixel. A window's last word may reach past it."""
    labels, last = geometry.spatial("x"), geometry.axes[-1]
    ranges = margins(geometry) or dict(zip(labels, [a.reach for a in geometry.axes], strict=True))
    spare, (start, stop) = -last.kernel * sizes["i"] % terms.each, ranges[labels[-1]]
    ranges[labels[-1]] = Interval(start, stop - (-spare // sizes["i"]))
    x = padded(plan, terms.a, order, sizes, x, ranges, margin)
    return Strided(x.buffer.cast(I32), {**x.strides, "i": I32.size})


def _of_nothing(plan: Plan, sizes: Sizes, out: Strided, then: Epilogue | None) -> None:
    copy(plan, sizes, Strided.zeros(plan), out)
    finish_in_place(plan, sizes, out, then)


class IntegerEinsum(Einsum):
    """The label k is summed over, and any n counts the columns."""

    __slots__ = ()

    def plan(
        self,
        plan: Plan,
        inputs: Arrays,
        outputs: Sequence[Tensor],
        finish: Formula | None = None,
        extras: Arrays = (),
    ) -> None:
        sizes, terms = {"n": 1} | self.sizes(inputs), _terms(plan, inputs[1])
        labels = [label for label, size in sizes.items() if label in ("k", "n") or size != 1]
        tensors = zip([*inputs[:2], *outputs], (self.a, self.b, self.out), strict=True)
        a, b, c = (Strided.of(tensor, axes, sizes).only(labels) for tensor, axes in tensors)
        then = Epilogue.of(finish, extras, self.out, sizes)
        if 0 in sizes.values():
            _of_nothing(plan, sizes, c, then)
            return
        a, b = (
            _words(plan, type, sizes, x, x.order("k")) for x, type in ((a, terms.a), (b, terms.b))
        )
        b, c = (x.also({"n": x.stride("n")}) for x in (b, c))
        bias = Strided.of(inputs[2], ["n"], sizes) if inputs[2:] else None
        sizes["k"] = -(-sizes["k"] // terms.each)
        gemm.plan(plan, I32, sizes, a, b, c, "n", bias, then, terms)


class IntegerConvolve(Convolve):
    """Its result is y. A fourth input, if there is one, holds the number that pads the images."""

    __slots__ = ()

    def plan(
        self,
        plan: Plan,
        inputs: Arrays,
        outputs: Sequence[Tensor],
        finish: Formula | None = None,
        extras: Arrays = (),
    ) -> None:
        sizes, terms, geometry = self.sizes(), _terms(plan, inputs[1]), self.geometry
        tensors = zip([*inputs[:2], *outputs], ROLES, strict=True)
        x, w, y = (Strided.of(tensor, self.labels(role), sizes) for tensor, role in tensors)
        then = Epilogue.of(finish, extras, self.labels("y"), sizes)
        if 0 in sizes.values():
            _of_nothing(plan, sizes, y, then)
            return
        taps, ranges = geometry.spatial("k"), margins(geometry)
        margin = Strided(inputs[3].buffer, {}) if inputs[3:] else None
        bias = inputs[2] and Strided.of(inputs[2], [("g", "o")], sizes)
        by_pixel, by_tap = ["g", "n", *geometry.spatial("x"), "i"], ["g", "o", *taps, "i"]
        pairs, largest = sizes | {"i": -(-sizes["i"] // 2)}, 255 * (128 if terms.b is I8 else 255)
        is_native = terms.each == 4 and plan.target.dots_bytes  # Faster than any product of pairs.
        if not is_native and winograd.pays_for_pairs(plan.target, geometry, pairs, largest):
            x = _words(plan, I16, sizes, x, by_pixel, ranges, margin)
            w = _words(plan, terms.b, sizes, w, by_tap, word=I16 if terms.b is I8 else I32)
            x = x.at({f"x{number}": -axis.before for number, axis in enumerate(geometry.axes)})
            axes = [a._replace(size=a.reach.size, before=0, after=0) for a in geometry.axes]
            padless = geometry._replace(axes=tuple(axes))
            winograd.convolve(plan, padless, pairs, x, w, bias, y, then, OfPairs())
            return
        if _gains_by_joining(geometry, sizes["i"], terms) and (
            w.stride(taps[-1]) == sizes["i"] * w.stride("i")
        ):
            x = _in_rows(plan, terms, geometry, sizes, x, by_pixel, margin)
            a, w = windows(geometry, x).without(taps[-1:]), w.without(taps[-1:])
            by_tap.remove(taps[-1])
            sizes["i"] *= sizes.pop(taps[-1])
        elif ranges or any(axis.kernel > 1 for axis in geometry.axes):
            a = windows(geometry, _words(plan, terms.a, sizes, x, by_pixel, ranges, margin))
        else:  # Each window is one pixel, so only those need be copied.
            order, pixels = ["g", "n", *geometry.spatial("y"), "i"], windows(geometry, x)
            a = _words(plan, terms.a, sizes, pixels, order).also(dict.fromkeys(taps, 0))
        w = _words(plan, terms.b, sizes, w, by_tap)
        sizes["i"] = -(-sizes["i"] // terms.each)
        gemm.plan(plan, I32, sizes, a, w, y, "o", bias, then, terms)
