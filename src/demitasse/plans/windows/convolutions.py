"""Plans for a convolution and its transposes: as products, stencils or Winograd's transform."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from demitasse.ir.geometry import Axis, Geometry, Interval
from demitasse.ir.strides import contiguous_strides
from demitasse.jit.sizes import all_positive, maximum, minimum, pin
from demitasse.jit.types import Type
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.stencil import StencilRule
from demitasse.plans import gemm
from demitasse.plans.epilogues import Epilogue, finish_in_place
from demitasse.plans.plan import Plan
from demitasse.plans.strided import Sizes, Strided, copy, laid_out, merged, padded, writable
from demitasse.plans.windows import stencils, winograd
from demitasse.plans.windows.margins import margins, mend, windows


class Phase(NamedTuple):
    """The elements `first`, `first + stride`... of an axis, which the same taps reach."""

    first: int
    elements: int
    taps: range
    #: The window whose first of those taps reads the first of those elements.
    window: int


def phases(axis: Axis) -> list[Phase]:
    """Those that any tap reaches."""
    period, found = axis.stride // math.gcd(axis.stride, axis.dilation), []
    for tap in range(min(period, kernel := pin(axis.kernel))):
        shift, first = divmod(tap * axis.dilation - axis.before, axis.stride)
        if (elements := -((first - axis.size) // axis.stride)) > 0:
            found.append(Phase(first, elements, range(tap, kernel, period), -shift))
    return found


def _is_local(weights: Strided) -> bool:
    """Each window has weights of its own."""
    return "y0" in weights.strides


@dataclass(frozen=True)
class ConvPlanner:
    """The labels are those of `Convolve`, and no size is 0."""

    plan: Plan
    type: Type
    geometry: Geometry
    sizes: Sizes
    may_transform: bool

    def forward(
        self, x: Strided, w: Strided, bias: Strided | None, y: Strided, then: Epilogue | None
    ) -> None:
        plan, type, geometry, sizes = self.plan, self.type, self.geometry, self.sizes
        if self._is_depthwise(w):
            self._slide(False, x, w, bias, y, then)
        elif self._is_planar(w, x, y):
            self._multiply_planes(w, x, bias, y, "xy")
            finish_in_place(plan, sizes, y, then)
        elif self._transforms(w, sizes):
            winograd.convolve(plan, geometry, sizes, x, w, bias, y, then)
        elif self._has_few_terms(w, y):
            self._multiply_rows(x, w, bias, y)
            finish_in_place(plan, sizes, y, then)
        elif self._has_few_windows(w):
            self._multiply_columns(x, w, bias, y)
            finish_in_place(plan, sizes, y, then)
        else:
            gemm.plan(plan, type, sizes, self._windows(x), w, y, "o", bias, then)

    def adjoint(self, y: Strided, w: Strided, bias: Strided | None, x: Strided) -> None:
        turned = {**self.sizes, "i": self.sizes["o"], "o": self.sizes["i"]}
        if self._is_depthwise(w):
            self._slide(True, y, w, bias, x)
        elif self._is_planar(w, x, y):
            self._multiply_planes(w, y, bias, x, "yx")
        elif self._transforms(w, turned):
            self._adjoint_by_turning(y, w, bias, x)
        elif _is_local(w):
            self._adjoint_by_taps(y, w, x)
        else:
            self._adjoint_by_phases(y, w, bias, x)
        if (
            w.buffer.type.is_float
            and self.type.is_float
            and not (self._is_pointwise or _is_local(w))
        ):
            mend(self.plan, self.geometry, self.sizes, (y, w, bias, x), self._is_depthwise(w))

    def weights(self, x: Strided, y: Strided, w: Strided) -> None:
        if self._is_depthwise(w):
            rule = StencilRule(self.type, f.operand(0), weight=1)
            stencils.correlate(self.plan, self.geometry, self.sizes, rule, [x, y], w)
            return
        pixels = math.prod(axis.size for axis in self.geometry.axes)
        if self._is_pointwise and x.holds(self.type) and pixels >= 32:  # In either layout.
            a = windows(self.geometry, x)
        else:
            a = self._windows(x)
        gemm.plan(self.plan, self.type, self.sizes, a, y, w, "o")

    # The choice

    def _is_depthwise(self, w: Strided) -> bool:
        sizes = self.sizes
        return sizes["i"] == 1 and (sizes["g"] > 1 or sizes["o"] == 1) and not _is_local(w)

    @property
    def _is_pointwise(self) -> bool:
        axes = self.geometry.axes
        return all(a[2:] == (1, 1, a.dilation, 0, 0) and a.count == a.size for a in axes)

    def _is_planar(self, w: Strided, x: Strided, y: Strided) -> bool:
        """A kernel of 1 over whole planes is a matrix product as they lie, if they fill tiles."""
        geometry, sizes = self.geometry, self.sizes
        if _is_local(w) or not self._is_pointwise:
            return False
        pixels: int = math.prod(axis.size for axis in geometry.axes)
        whole = [pixels], [[x.buffer.type.size]]
        if geometry.channels_last or merged(geometry.spatial("x"), sizes, x) != whole:
            return False
        if merged(geometry.spatial("y"), sizes, y) != ([pixels], [[y.buffer.type.size]]):
            return False
        waste, n, i, o = -pixels % self.plan.target.lanes(self.type), *(sizes[x] for x in "nio")
        # The other way transposes the weights and both images, each at some 16 products' cost.
        return waste * n * i * o < 16 * (i * o + n * pixels * (i + o))

    def _has_few_terms(self, w: Strided, y: Strided) -> bool:
        """So few that spreading the images out costs less than transposing the result."""
        geometry, sizes, last = self.geometry, self.sizes, self.geometry.axes[-1]
        if _is_local(w) or geometry.channels_last or not y.holds(self.type):
            return False
        if not y.is_consecutive(geometry.spatial("y")[-1], sizes):
            return False
        lanes, others = self.plan.target.lanes(self.type), geometry.axes[:-1]
        spread = sizes["i"] * last.kernel * math.prod(axis.stride for axis in others)
        terms = sizes["i"] * math.prod(axis.kernel for axis in geometry.axes)
        # Without masks, ragged rows are packed, which copies out every window.
        most = 256
        if not self.plan.target.masks(self.type):
            most -= minimum(last.count % lanes, 1) * maximum(256 - 2 * sizes["o"], 0)
        return all_positive(last.count + 1 - 4 * lanes, most + 1 - terms, sizes["o"] + 1 - spread)

    def _has_few_windows(self, w: Strided) -> bool:
        """So few that it is cheaper to copy them out than to transpose the weights."""
        sizes, target = self.sizes, self.plan.target
        pixels = sizes["n"] * math.prod(axis.count for axis in self.geometry.axes)
        terms = sizes["g"] * sizes["i"] * math.prod(axis.kernel for axis in self.geometry.axes)
        if _is_local(w) or not w.holds(self.type) or w.is_consecutive("o", sizes):
            return False
        if self.plan.is_fixed(w.buffer):
            return False
        room = 2 * target.l2_bytes - pixels * terms * self.type.size
        gain = (32 - -pixels % target.lanes(self.type)) * sizes["o"] - 64 * pixels
        return all_positive(room + 1, gain)

    def _transforms(self, w: Strided, sizes: Sizes) -> bool:
        return (
            self.may_transform
            and not _is_local(w)
            and winograd.pays(
                self.plan.target, self.type, self.geometry, sizes, self.plan.is_fixed(w.buffer)
            )
        )

    # The ways

    def _slide(
        self,
        adjoint: bool,
        given: Strided,
        w: Strided,
        bias: Strided | None,
        out: Strided,
        then: Epilogue | None = None,
    ) -> None:
        formula, extras = then or (f.operand(0), [])
        fields = [given, w, *extras, *([] if bias is None else [bias])]
        total = f.operand(len(fields)) + (0 if bias is None else f.operand(len(fields) - 1))
        places = {1 + number: f.operand(2 + number) for number in range(len(extras))}
        finish = formula.replace({0: total} | places)
        rule = StencilRule(self.type, f.operand(0), weight=1, finish=finish)
        stencils.slide(self.plan, self.geometry, self.sizes, adjoint, rule, fields, [out])

    def _multiply_planes(
        self, w: Strided, given: Strided, bias: Strided | None, out: Strided, sides: str
    ) -> None:
        sizes = {**self.sizes, "pixel": math.prod(axis.size for axis in self.geometry.axes)}
        given, out = (a.only("ngio").also({"pixel": a.buffer.type.size}) for a in (given, out))
        w, depth = w.only("gio"), "i" if sides == "xy" else "o"
        if not w.holds(self.type) or abs(w.stride(depth)) >= 1024:
            w = laid_out(self.plan, self.type, w.order(depth), sizes, w)
        gemm.plan(self.plan, self.type, sizes, w, given, out, "pixel", bias)

    def _multiply_rows(self, x: Strided, w: Strided, bias: Strided | None, y: Strided) -> None:
        """Lanes run along the rows of the result. Each tap of a row gets a copy of the images."""
        plan, geometry, type, sizes = self.plan, self.geometry, self.type, self.sizes
        (*outer, element), (*taps, tap), (*_, column) = map(geometry.spatial, "xky")
        if ranges := margins(geometry):
            x = padded(plan, type, ["n", "g", "i", *ranges], sizes, x, ranges)
        x = x.at({f"x{number}": axis.reach.start for number, axis in enumerate(geometry.axes)})
        (*first, last), step = geometry.axes, x.stride(element)
        x = x.without([element]).also({tap: last.dilation * step, column: last.stride * step})
        reach = {label: axis.reach.size for label, axis in zip(outer, first, strict=True)}
        rows = laid_out(plan, type, ["n", "g", *outer, "i", tap, column], {**sizes, **reach}, x)
        unpadded = Geometry(tuple([axis._replace(before=0) for axis in first]), False)
        w = laid_out(plan, type, ["g", "o", *taps, "i", tap], sizes, w)
        gemm.plan(plan, type, sizes, w, windows(unpadded, rows), y, column, bias)

    def _by_pixel(self, images: Strided, side: str, ranges: dict[str, Interval]) -> Strided:
        """Images that hold the type, with consecutive channels, over some ranges."""
        channel = "i" if side == "x" else "o"
        if not ranges and images.holds(self.type) and images.is_consecutive(channel, self.sizes):
            return images
        order = ["g", "n", *self.geometry.spatial(side), channel]
        return padded(self.plan, self.type, order, self.sizes, images, ranges)

    def _windows(self, x: Strided) -> Strided:
        geometry = self.geometry
        if margins(geometry) or any(axis.kernel > 1 for axis in geometry.axes):
            return windows(geometry, self._by_pixel(x, "x", margins(geometry)))
        # Each window is one pixel, so only those need be copied.
        pixels, order = windows(geometry, x), ["g", "n", *geometry.spatial("y"), "i"]
        if not (x.holds(self.type) and x.is_consecutive("i", self.sizes)):
            pixels = laid_out(self.plan, self.type, order, self.sizes, pixels)
        return pixels.also(dict.fromkeys(geometry.spatial("k"), 0))

    def _multiply_columns(self, x: Strided, w: Strided, bias: Strided | None, y: Strided) -> None:
        plan, geometry, type = self.plan, self.geometry, self.type
        if ranges := margins(geometry):
            x = padded(plan, type, ["n", "g", "i", *ranges], self.sizes, x, ranges)
        pixels = ["n", *geometry.spatial("y")]
        shape, lanes = [self.sizes[label] for label in pixels], plan.target.lanes(type)
        sizes = {**self.sizes, "pixel": math.prod(shape)}
        roomy = sizes | {"pixel": -(-sizes["pixel"] // lanes) * lanes}
        terms = [label for label in w.order() if label not in "go"]
        columns = Strided.scratch(plan, type, ["g", *terms, "pixel"], roomy)
        out = Strided.scratch(plan, type, ["g", "o", "pixel"], roomy)
        apart = dict(zip(pixels, contiguous_strides(shape, type.size), strict=True))
        copy(plan, sizes, windows(geometry, x), columns.without(["pixel"]).also(apart))
        gemm.plan(plan, type, sizes, w, columns, out, "pixel", bias)
        copy(plan, sizes, out.also(apart), y)

    def _adjoint_by_turning(self, y: Strided, w: Strided, bias: Strided | None, x: Strided) -> None:
        """At stride 1, it is a convolution with the weights turned round."""
        geometry, swap, axes = self.geometry, {"i": "o", "o": "i"}, []
        for number, (size, count, kernel, _, dilation, before, after) in enumerate(geometry.axes):
            swap |= {f"x{number}": f"y{number}", f"y{number}": f"x{number}"}
            w = w.at({(k := f"k{number}"): kernel - 1}).also({k: -w.stride(k)})
            reach = (kernel - 1) * dilation
            axes.append(Axis(count, size, kernel, 1, dilation, reach - before, reach - after))
        sizes = {swap.get(label, label): size for label, size in self.sizes.items()}
        y, w, x = (array.renamed(swap) for array in (y, w, x))
        turned, bias = geometry._replace(axes=tuple(axes)), bias and bias.renamed(swap)
        winograd.convolve(self.plan, turned, sizes, y, w, bias, x)

    def _adjoint_by_phases(self, y: Strided, w: Strided, bias: Strided | None, x: Strided) -> None:
        """Each phase is a convolution of stride 1, so no zeros are put between the windows."""
        plan, geometry, sizes = self.plan, self.geometry, self.sizes
        each_axis = [phases(axis) for axis in geometry.axes]
        ranges = {}
        for label, axis, found in zip(geometry.spatial("y"), geometry.axes, each_axis, strict=True):
            starts = [
                p.window - (p.taps[-1] - p.taps[0]) * axis.dilation // axis.stride for p in found
            ]
            stops = [p.window + p.elements for p in found]
            if found and not all_positive(minimum(*starts) + 1, axis.count + 1 - maximum(*stops)):
                ranges[label] = Interval(minimum(*starts), maximum(*stops))
        y = self._by_pixel(y, "y", ranges)
        panels = gemm.pack(plan, self.type, sizes, w, "i", ["g", *geometry.spatial("k"), "o"])
        with writable(plan, self.type, "i", sizes, x) as out:
            pairs = zip(geometry.axes, each_axis, strict=True)
            if any(sum(p.elements for p in found) < axis.size for axis, found in pairs):
                copy(plan, sizes, bias or Strided.zeros(plan), out)
            for together in itertools.product(*each_axis):
                self._add_phase(together, y, panels, bias, out)

    def _add_phase(
        self,
        together: Sequence[Phase],
        a: Strided,
        panels: gemm.PanelArray,
        bias: Strided | None,
        c: Strided,
    ) -> None:
        b, sizes = panels.array, dict(self.sizes)
        for number, (axis, phase) in enumerate(zip(self.geometry.axes, together, strict=True)):
            x, y, k = (f"{side}{number}" for side in "xyk")
            back = phase.taps.step * axis.dilation // axis.stride
            a = a.at({y: phase.window}).also({k: -back * a.stride(y)}).renamed({y: x})
            b = b.at({k: phase.taps.start}).also({k: phase.taps.step * b.stride(k)})
            c = c.at({x: phase.first}).also({x: axis.stride * c.stride(x)})
            sizes |= {x: phase.elements, k: len(phase.taps)}
        gemm.multiply(self.plan, sizes, a, panels._replace(array=b), c, bias)

    def _adjoint_by_taps(self, y: Strided, w: Strided, x: Strided) -> None:
        """For weights that differ between windows. Within one tap, no two windows overlap."""
        plan, geometry, sizes = self.plan, self.geometry, self.sizes
        elements, taps = geometry.spatial("x"), geometry.spatial("k")
        ranges = {
            label: Interval(minimum(axis.reach.start, 0), maximum(axis.reach.stop, axis.size))
            for label, axis in zip(elements, geometry.axes, strict=True)
        }
        zeros, order = Strided.zeros(plan), ["g", "n", *elements, "i"]
        sums = padded(plan, self.type, order, sizes, zeros, ranges)
        panels = gemm.pack(
            plan, self.type, sizes, w, "i", ["g", *geometry.spatial("y"), *taps, "o"]
        )
        y, by_window = self._by_pixel(y, "y", {}), windows(geometry, sums)
        for tap in itertools.product(*(range(pin(axis.kernel)) for axis in geometry.axes)):
            at = dict(zip(taps, tap, strict=True))
            b, c = (array.at(at).without(taps) for array in (panels.array, by_window))
            gemm.multiply(plan, sizes, y, panels._replace(array=b), c, adds=True)
        copy(plan, sizes, sums, x)
