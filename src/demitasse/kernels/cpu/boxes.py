"""Non-maximum suppression."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from demitasse.jit.builder import Kernel
from demitasse.jit.math import exp
from demitasse.jit.memory import Pointer
from demitasse.jit.types import BOOL, F64, I64, VectorShape
from demitasse.jit.values import Int, KernelValue, Number, is_nan, maximum, minimum, where
from demitasse.kernels.cpu.operands import Columns, Operand


def _box(boxes: Operand, row: KernelValue) -> list[KernelValue]:
    """Its top, left, bottom, right and area."""
    corners = (boxes.locate((), [row], Columns(VectorShape(), i)) for i in range(4))
    y1, x1, y2, x2 = (corner.load().to(F64) for corner in corners)
    top, left, bottom, right = minimum(y1, y2), minimum(x1, x2), maximum(y1, y2), maximum(x1, x2)
    return [top, left, bottom, right, (bottom - top) * (right - left)]


def _overlap(a: Sequence[KernelValue], b: Sequence[KernelValue]) -> KernelValue:
    """The intersection over the union."""
    height = maximum(minimum(a[2], b[2]) - maximum(a[0], b[0]), 0)
    shared = height * maximum(minimum(a[3], b[3]) - maximum(a[1], b[1]), 0)
    return shared / (a[4] + b[4] - shared)


def _offer(
    k: Kernel,
    box: Sequence[KernelValue],
    threshold: Number,
    shelf: Pointer,
    size: KernelValue,
    keep: Callable[[], None],
) -> None:
    """Compare a box with the `size` kept ones, a vector at a time, and keep it if none hides it.

    For each vector of kept boxes, `shelf` has room for five: four sides and the area.
    """
    form, overlaps = VectorShape(k.target.lanes(F64)), k.var(k.value(0, BOOL))
    with k.range(0, size, form.size) as first:
        other = [(shelf + 5 * first + i * form.size).load(form) for i in range(5)]
        is_kept = k.iota(form) + first < size
        overlaps.value = ((_overlap(other, box) > threshold) & is_kept).any()
        k.leave_if(overlaps.value)
    with k.when(~overlaps.value):
        lane = size % form.size
        for i, side in enumerate(box):
            shelf[5 * (size - lane) + i * form.size + lane] = side
        keep()


def suppress_boxes(
    k: Kernel,
    boxes: Operand,
    order: Pointer,
    count: Int,
    threshold: Number,
    most: Int,
    shelf: Pointer,
    kept: Pointer,
    total: Pointer,
) -> None:
    size = k.var(0)
    with k.range(0, count) as rank:
        k.leave_if(size.value >= most)

        def keep() -> None:
            kept[size.value] = order[rank]
            size.value += 1

        _offer(k, _box(boxes, order[rank]), threshold, shelf, size.value, keep)
    total[0] = size.value


def suppress_in_groups(
    k: Kernel,
    boxes: Operand,
    offsets: Pointer,
    threshold: Number,
    most: Int,
    shelves: Pointer,
    scores: Pointer,
) -> None:
    """A task takes a group, which is in order, and sets the scores of those it drops to NaN."""
    with k.tasks() as group:
        start, size = offsets[group].to(I64), k.var(0)
        shelf = shelves + 5 * (start + group * k.target.lanes(F64))
        with k.range(start, offsets[group + 1].to(I64)) as row:
            score = scores[row]
            scores[row] = score.like(math.nan)

            def keep() -> None:
                scores[row] = score
                size.value += 1

            with k.when(~is_nan(score) & (size.value < most)):
                _offer(k, _box(boxes, row), threshold, shelf, size.value, keep)


def fade_in_groups(
    k: Kernel,
    boxes: Operand,
    offsets: Pointer,
    threshold: Number,
    sigma: Number | None,
    least: Number,
    waiting: Pointer,
    scores: Pointer,
) -> None:
    """A task takes a group. In turn, the best box that is `waiting` lowers the others' scores."""
    with k.tasks() as group:
        start, stop = offsets[group].to(I64), offsets[group + 1].to(I64)
        best, peak = k.var(-1), k.var(k.value(0, scores.type))

        def wait(row: KernelValue, score: KernelValue) -> None:
            waiting[row] = score
            with k.when(~is_nan(score) & ((best.value < 0) | (score > peak.value))):
                best.value, peak.value = row, score

        with k.range(start, stop) as row:
            wait(row, scores[row])
            scores[row] = peak.value.like(math.nan)
        with k.loop():
            k.leave_if(best.value < 0)
            scores[best.value], waiting[best.value] = peak.value, peak.value.like(math.nan)
            box, best.value = _box(boxes, best.value), k.value(-1)
            with k.range(start, stop) as row, k.when(~is_nan(waiting[row])):
                share = _overlap(_box(boxes, row), box)
                if sigma is None:
                    factor = where(share > threshold, 1 - share, 1)
                else:
                    factor = where(share > 0, exp(-(share * share) / sigma), 1)
                score = (waiting[row].to(F64) * factor).to(scores.type)
                wait(row, where(score.to(F64) >= least, score, math.nan))
