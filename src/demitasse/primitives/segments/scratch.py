"""Keeps what a gradient holds for each segment and column in proportion to its result."""

from __future__ import annotations

import math
from collections.abc import Callable

from demitasse import ir
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.ragged import Ragged
from demitasse.ir.spec import bytes_of
from demitasse.primitives.pieces import Concatenate

#: Scratch that is never worth saving.
_SPARE_BYTES = 2 << 20


def column_blocks(
    ragged: Ragged,
    column_bytes: int,
    arrays: Arrays,
    results: Arrays,
    compute: Callable[..., Array],
) -> Array:
    """`compute(data, grad, bounds)`, on as many columns at a time as fit beside the `results`.

    It needs `column_bytes` of scratch for each column. The blocks, and the result that
    joins them, bring that to four times the size of a result.
    """
    room = 2 * ir.maximum(*[bytes_of(result) or 0 for result in results]) + _SPARE_BYTES
    kind = ragged.grouping.kind

    def block(kept: tuple[int, ...], data: Array, grad: Array, bounds: Array) -> Array:
        if math.prod(kept) * column_bytes <= room or math.prod(kept) <= 1:
            return compute(data, grad, bounds)
        cut = kept.index(size := max(kept))
        axis = cut if cut < ragged.axis else cut + ragged.span
        has_limits = bounds is not None and (kind == "whole" or (kind, cut) == ("padded", 0))
        if has_limits and kind == "whole":
            bounds = ir.reshape(bounds, kept)
        halves = [
            block(
                (*kept[:cut], stop - start, *kept[cut + 1 :]),
                ir.narrow(data, axis, start, stop),
                ir.narrow(grad, cut if ragged.grouping.is_whole else axis, start, stop),
                ir.narrow(bounds, cut, start, stop) if has_limits else bounds,
            )
            for start, stop in [(0, size // 2), (size // 2, size)]
        ]
        return ir.apply(Concatenate(halves[0].dtype, axis), halves)[0]

    return block(ragged.kept, *arrays)
