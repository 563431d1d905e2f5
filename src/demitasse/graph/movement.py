"""Padding, tiling and gathering, for values of any dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from demitasse.errors import BadValue
from demitasse.graph.trace import Trace
from demitasse.graph.values import Value
from demitasse.ir.dtypes import real
from demitasse.ops.movement import gather


def resized(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """With any number of sizes in place of that of an axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def take(
    front: Trace, data: Value, indices: Value, axis: int = 0, skip: int | None = None
) -> Value:
    """`gather`, for strings too. A skipped string is empty."""
    if not data.dtype.hasobject:
        real(data.dtype, "data")
        rows: Value = gather(front, data, indices, axis, skip)
        return rows
    numbers = front.constant(range(1, data.shape[axis] + 1), "int64")
    shape = resized(data.shape, axis, *indices.shape)

    def pick(strings: Any, places: Any) -> Any:
        return np.insert(strings, 0, b"", axis).take(places, axis)

    return front.host(pick, [data, gather(front, numbers, indices, 0, skip)], shape, data.dtype)


def tile(front: Trace, x: Value, axis: int, count: int) -> Value:
    apart = front.reshape(x, resized(x.shape, axis, 1, size := x.shape[axis]))
    repeated = apart.broadcast(resized(x.shape, axis, count, size))
    return front.reshape(repeated, resized(x.shape, axis, count * size))


def pad(
    front: Trace, x: Value, margins: Mapping[int, Sequence[int]], mode: str, fill: Value
) -> Value:
    """Add places before and after some axes. The mode is constant, edge, reflect or wrap."""
    for axis, (before, after) in reversed(list(margins.items())):
        if before or after:
            x = _pad_axis(front, x, axis, before, after, mode, fill)
    return x


def _pad_axis(
    front: Trace, x: Value, axis: int, before: int, after: int, mode: Any, fill: Value
) -> Value:
    size = x.shape[axis]
    if mode != "constant" and not size:
        raise BadValue(f"an axis of size 0 cannot be padded in mode {mode}")
    if mode in ("constant", "edge"):
        ends = (
            [fill] * 2
            if mode == "constant"
            else [x.narrowed(axis, n, n + 1) for n in (0, size - 1)]
        )
        first, last = (
            end.broadcast(resized(x.shape, axis, count))
            for end, count in zip(ends, (before, after), strict=True)
        )
    elif max(before, after) >= size:
        shape, margins = [before + size + after], (before, after)
        places = front.host(lambda: np.pad(np.arange(size), margins, mode), [], shape, "int64")
        return take(front, x, places, axis)
    elif mode == "wrap":
        first, last = x.narrowed(axis, size - before, size), x.narrowed(axis, 0, after)
    else:
        mirrored = x.sliced(axis, slice(None, None, -1))
        first = mirrored.narrowed(axis, size - 1 - before, size - 1)
        last = mirrored.narrowed(axis, 1, after + 1)
    return front.join([first, x, last], axis)
