"""Matrix products and convolutions on a GPU, by cuBLAS.

cuDNN may choose Winograd's or Fourier's transform, which leak between windows, and PyTorch has no
way to forbid them. So a convolution is a matrix product on its windows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from demitasse.cuda import images
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.precision import matrices, product
from demitasse.cuda.tensors import convert
from demitasse.ir.geometry import Labels
from demitasse.ir.primitive import Arrays
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.windows.convolve import Convolve

Bilinear = Callable[[Tensor, Tensor], Tensor]

#: Windows of more elements than this are copied out a few taps at a time.
MOST_WINDOW_ELEMENTS = 1 << 26


def _with_bias(total: Tensor, bias: Tensor | None) -> Tensor:
    return total if bias is None else total + convert(bias, total.dtype)


def _nothing(job: Job, bias: Tensor | None) -> Tensor:
    """The result where no term has anything to multiply."""
    return job.empty().zero_() if bias is None else bias.expand(job.specs[0].shape)


def _einsum(a: Sequence[str], b: Sequence[str], out: Sequence[str]) -> Bilinear:
    """Each label is in at least two of the three."""
    batch = tuple([label for label in out if label in a and label in b])
    rows, columns = (tuple([label for label in out if label not in other]) for other in (b, a))
    summed = tuple([label for label in a if label not in out])

    def function(x: Tensor, y: Tensor) -> Tensor:
        sizes = dict(zip([*a, *b], [*x.shape, *y.shape], strict=True))
        left = _relabelled(x, a, [batch, rows, summed], sizes)
        right = _relabelled(y, b, [batch, summed, columns], sizes)
        return _relabelled(matrices(left, right), [batch, rows, columns], out, sizes)

    return function


@lowering(Einsum)
def _multiply(op: Einsum, inputs: Arrays, job: Job) -> list[Tensor]:
    sizes, bias = op.sizes(inputs), inputs[2].tensor if inputs[2:] else None
    if 0 in sizes.values():
        return [_nothing(job, bias)]
    a, b, out = ([label for label in labels if sizes[label] != 1] for labels in op[:3])
    x, y = (array.tensor.squeeze() for array in inputs[:2])
    depth = math.prod(sizes[label] for label in a if label not in out)
    total = product(_einsum(a, b, out), x, y, op.dtype, depth)
    return [_with_bias(total.reshape(job.specs[0].shape), bias)]


def _flat(labels: Labels) -> list[str]:
    return [label for axis in labels for label in ([axis] if isinstance(axis, str) else axis)]


def _relabelled(x: Tensor, given: Labels, wanted: Labels, sizes: Mapping[str, int]) -> Tensor:
    """With its axes split, moved and merged. A label that either side lacks has size 1."""
    old, new = _flat(given), _flat(wanted)
    apart = x.reshape([sizes[label] for label in old if label in new])
    old = [label for label in old if label in new]
    moved = apart.permute([old.index(label) for label in new if label in old])
    return moved.reshape([math.prod(sizes[label] for label in _flat([axis])) for axis in wanted])


@lowering(Convolve)
def _convolve(op: Convolve, inputs: Arrays, job: Job) -> list[Tensor]:
    geometry, sizes, result = op.geometry, op.sizes(), op.result
    taps, planar = geometry.spatial("k"), geometry._replace(channels_last=False)
    forms: dict[Any, Labels] = {
        "x": planar.labels("x", ("g", "i")),
        "w": [*op.local, ("g", "o"), "i", *taps],
        "y": planar.labels("y", ("g", "o")),
    }
    bias = inputs[2] and inputs[2].tensor
    if bias is not None:  # As one image, of one pixel unless each window has a bias of its own.
        spread = sizes | dict.fromkeys(["n", *geometry.spatial(result)], 1)
        spread |= {label: sizes[label] for label in op.local}
        bias = _relabelled(bias, [*op.local, forms[result][1]], op.labels(result), spread)
    if 0 in sizes.values():
        return [_nothing(job, bias)]
    a, b = (
        _relabelled(x.tensor, op.labels(role), forms[role], sizes)
        for x, role in zip(inputs, op.given, strict=False)
    )
    depth = geometry.links(*op.counts) // math.prod(job.specs[0].shape) + 1
    depth = max(depth, sizes["o"] * math.prod(sizes[tap] for tap in taps))
    total = product(_on_windows(op), a, b, op.dtype, depth)
    return [_with_bias(_relabelled(total, forms[result], op.labels(result), sizes), bias)]


def _on_windows(op: Convolve) -> Bilinear:
    """From two of the images, the weights and the outputs to the third."""
    geometry, sizes = op.geometry, op.sizes()
    taps, places, groups = geometry.spatial("k"), geometry.spatial("y"), (sizes["g"], -1)
    x, w, y = [*"ngi", *taps, *places], [*op.local, *"goi", *taps], [*"ngo", *places]
    is_whole = math.prod(sizes[label] for label in x) <= MOST_WINDOW_ELEMENTS
    blocks = [(slice(None),) * (2 + len(taps))] if is_whole else [*images.blocks(geometry)]

    def columns(windows: Tensor, block: images.Block) -> Any:
        return windows[block].unflatten(1, groups)

    def weights(given: Tensor, block: images.Block) -> Any:
        return given.unflatten(len(op.local), groups)[(..., *block[2:])]

    def of_y(a: Tensor, b: Tensor) -> Tensor:
        windows = images.windows(geometry, images.padded(geometry, a))
        sums = (_einsum(x, w, y)(columns(windows, each), weights(b, each)) for each in blocks)
        return sum(sums, start=next(sums))

    def of_w(a: Tensor, b: Tensor) -> Any:
        windows = images.windows(geometry, images.padded(geometry, a))
        total: Any = None
        for block in blocks:
            part = _einsum(x, y, w)(columns(windows, block), b.unflatten(1, groups))
            total = part.new_empty([sizes[label] for label in w]) if total is None else total
            total[(..., *block[2:])] = part
        return total

    def of_x(a: Tensor, b: Tensor) -> Tensor:
        def terms(block: images.Block) -> Tensor:
            return _einsum(w, y, x)(weights(a, block), b.unflatten(1, groups)).flatten(1, 2)

        return images.spread_sums(geometry, terms(*blocks).__getitem__ if is_whole else terms)

    ways: dict[str, Bilinear] = {"y": of_y, "w": of_w, "x": of_x}
    return ways[op.result]
