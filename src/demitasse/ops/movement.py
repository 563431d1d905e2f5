"""Operators that only move values, of any dtype."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.arguments import axis_of, integer
from demitasse.ir.dtypes import FLOAT32, real, require_integers
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ir.ragged import Grouping, IndexBounds
from demitasse.ir.values import Value
from demitasse.ops.halves import FEW, is_rounded, twin
from demitasse.ops.registry import op
from demitasse.ops.series import arange
from demitasse.primitives.along import Put
from demitasse.primitives.movement import CheckFinite, Transpose
from demitasse.primitives.pieces import Concatenate
from demitasse.primitives.segments.broadcast import Gather
from demitasse.primitives.segments.sorting import CheckRange
from demitasse.runtime.allocator import room_for


def gather(data: Array, indices: Array, axis: int = 0, skip: int | None = None) -> Array:
    """As NumPy's `take`, but a negative index is an error, and one equal to `skip` gives zeros."""
    require_integers(indices.dtype, "indices")
    primitive = Gather(Grouping("ids", data.shape[axis], skip), axis)
    flat = ir.reshape(indices, [math.prod(indices.shape)])
    (rows,) = ir.apply(primitive, (data, flat, None, None))
    return ir.reshape(rows, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


def check_range(
    indices: Array, name: str, bound: int, reason: str, skip: int | None = None
) -> None:
    """Refuse any index outside 0 to `bound - 1`, but `skip`. `reason` is as in `IndexBounds`."""
    ir.apply(CheckRange(IndexBounds(name, bound, skip, reason)), [indices])


def put_along(values: Array, places: Array, axis: int, size: int) -> Array:
    """Zeros, with values at distinct places that the caller has checked. One of -1 is left out."""
    return ir.apply(Put(axis, size, real(values.dtype, "values")), [values, places])[0]


@op
def transpose(x: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """A row-major copy with the axes in another order: by default, reversed.

    >>> dm.transpose([[1, 2, 3], [4, 5, 6]]).tolist()
    [[1, 4], [2, 5], [3, 6]]

    Args:
        x: An array.
        axes: For each axis of the result, the axis of `x` that it is.

    Returns:
        An array in the dtype of `x`, with its sizes in that order.
    """
    x = ir.array(x, "x")
    rank = len(x.shape)
    if axes is None:
        axes = range(rank)[::-1]
    elif not np.iterable(axes):
        raise BadType(f"axes is {brief(axes)}, but must be a sequence of integers")
    order = tuple([axis_of(integer(axis, "an entry of axes"), rank, "x") for axis in axes])
    if sorted(order) != list(range(rank)):
        raise BadValue(f"axes is {order}, but must name each of the {rank} axes of x once")
    return ir.apply(Transpose(order), (x,))[0]


@op
def check_numerics(x: ArrayLike, message: str = "") -> Array:
    """A copy of `x`, or an error that names its first NaN or infinity and adds the message.

    >>> dm.check_numerics([1.0, 2])
    array([1., 2.])

    Args:
        x: An array.
        message: Text for the error.

    Returns:
        An array with the shape, dtype and values of `x`.
    """
    if not isinstance(message, str):
        raise BadType(f"message is {brief(message)}, but must be a string")
    return ir.apply(CheckFinite(message), (ir.array(x, "x"),))[0]


def resized(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """With any number of sizes in place of that of an axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def take(data: Value, indices: Value, axis: int = 0, skip: int | None = None) -> Value:
    """`gather`, for strings too. A skipped string is empty."""
    if not data.dtype.hasobject:
        real(data.dtype, "data")
        rows: Value = gather(data, indices, axis, skip)
        return rows
    numbers = arange(data.shape[axis], 1)
    shape = resized(data.shape, axis, *indices.shape)

    def pick(strings: Any, places: Any) -> Any:
        return np.insert(strings, 0, b"", axis).take(places, axis)

    return ir.host(pick, [data, gather(numbers, indices, 0, skip)], shape, data.dtype)


def full(value: Value, shape: Sequence[int]) -> Value:
    """A view that repeats one value. Even that needs sizes which NumPy takes."""
    room_for([(tuple(shape), value.dtype)], 1 << 62)
    return value.broadcast(shape)


def tile(x: Value, axis: int, count: int) -> Value:
    apart = ir.reshape(x, resized(x.shape, axis, 1, size := x.shape[axis]))
    repeated = apart.broadcast(resized(x.shape, axis, count, size))
    return ir.reshape(repeated, resized(x.shape, axis, count * size))


def pad(x: Value, margins: Mapping[int, Sequence[int]], mode: str, fill: Value) -> Value:
    """Add places before and after some axes. The mode is constant, edge, reflect or wrap."""
    for axis, (before, after) in reversed(list(margins.items())):
        if before or after:
            x = _pad_axis(x, axis, before, after, mode, fill)
    return x


def _pad_axis(x: Value, axis: int, before: int, after: int, mode: Any, fill: Value) -> Value:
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
        places = ir.host(lambda: np.pad(np.arange(size), margins, mode), [], shape, "int64")
        return take(x, places, axis)
    elif mode == "wrap":
        first, last = x.narrowed(axis, size - before, size), x.narrowed(axis, 0, after)
    else:
        mirrored = x.sliced(axis, slice(None, None, -1))
        first = mirrored.narrowed(axis, size - 1 - before, size - 1)
        last = mirrored.narrowed(axis, 1, after + 1)
    return concatenate([first, x, last], axis)


def concatenate(pieces: Sequence[Value], axis: int) -> Value:
    """Arrays of one dtype, side by side."""
    first, size = pieces[0], sum(x.shape[axis] for x in pieces if x.ndim > axis)
    if any(map(is_rounded, pieces)):
        return twin(concatenate([twin(x, FLOAT32) for x in pieces], axis), first.dtype)
    for x in pieces:
        others = [(*y.shape[:axis], *y.shape[axis + 1 :], y.ndim) for y in (x, first)]
        if others[0] != others[1]:
            given = f"arrays of shapes {first.shape} and {x.shape}"
            raise BadValue(f"{given} cannot be joined along axis {axis}")
    is_slight = all(ir.is_fixed(x) and x.size <= FEW for x in pieces)  # Sizes and the like.
    if not (is_slight or first.dtype.hasobject):
        joined: Value = ir.apply(Concatenate(first.dtype, axis), pieces)[0]
        return joined
    shape = resized(first.shape, axis, size)
    return ir.host(lambda *arrays: np.concatenate(arrays, axis), pieces, shape, first.dtype)
