"""Non-maximum suppression."""

from __future__ import annotations

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import BOOL, F64, VectorShape
from demitasse.jit.values import Int, Number, maximum, minimum
from demitasse.kernels.cpu.operands import Columns, Operand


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
    """Compare each box, in order, with a vector of kept ones at a time.

    For each vector of kept boxes, `shelf` has room for five: four sides and the area.
    """
    form, size = VectorShape(k.target.lanes(F64)), k.var(0)
    with k.range(0, count) as rank:
        k.leave_if(size.value >= most)
        corners = (boxes.locate((), [order[rank]], Columns(VectorShape(), i)) for i in range(4))
        y1, x1, y2, x2 = (corner.load().to(F64) for corner in corners)
        top, left, bottom, right = (
            minimum(y1, y2),
            minimum(x1, x2),
            maximum(y1, y2),
            maximum(x1, x2),
        )
        area, overlaps = (bottom - top) * (right - left), k.var(k.value(0, BOOL))
        with k.range(0, size.value, form.size) as first:
            other = [(shelf + 5 * first + i * form.size).load(form) for i in range(5)]
            height = maximum(minimum(other[2], bottom) - maximum(other[0], top), 0)
            shared = height * maximum(minimum(other[3], right) - maximum(other[1], left), 0)
            is_kept = k.iota(form) + first < size.value
            overlaps.value = ((shared / (other[4] + area - shared) > threshold) & is_kept).any()
            k.leave_if(overlaps.value)
        with k.when(~overlaps.value):
            lane = size.value % form.size
            for i, side in enumerate([top, left, bottom, right, area]):
                shelf[5 * (size.value - lane) + i * form.size + lane] = side
            kept[size.value] = order[rank]
            size.value += 1
    total[0] = size.value
