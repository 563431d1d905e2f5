"""Operators that only move values, of any dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from demitasse import ir
from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.arguments import axis_of, choice, integer, plural
from demitasse.ir.dtypes import FLOAT32, FLOAT64, INT64, is_float, real, require_integers
from demitasse.ir.geometry import Margins
from demitasse.ir.numbers import kind_of, pinned
from demitasse.ir.primitive import Array, ArrayLike, ArrayOrNumber, Indices
from demitasse.ir.ragged import Grouping, IndexBounds
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import parameter, pointwise
from demitasse.ops.halves import FEW, is_rounded, twin
from demitasse.ops.registry import op
from demitasse.ops.series import arange
from demitasse.primitives.along import Put, Take
from demitasse.primitives.movement import CheckFinite, Transpose
from demitasse.primitives.pieces import Concatenate
from demitasse.primitives.segments.broadcast import Gather
from demitasse.primitives.segments.sorting import CheckRange
from demitasse.runtime.allocator import room_for

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


@op
def gather(data: ArrayLike, indices: Indices, axis: int = 0) -> Array:
    """The slices of `data` that some indices name along an axis, as NumPy's `take` gives them.

    >>> dm.gather([[1, 2], [3, 4], [5, 6]], [2, 0, -1]).tolist()
    [[5, 6], [1, 2], [5, 6]]

    Args:
        data: An array with at least one axis.
        indices: Integers in any shape. Negative ones count from the end.
        axis: The axis that they index.

    Returns:
        An array with the dtype of `data`, and its shape with that of `indices` in place of `axis`.
    """
    data, indices = ir.array(data, "data"), ir.integers(indices, "indices")
    axis = axis_of(integer(axis, "axis"), data.ndim, "data")
    real(data.dtype, "data")
    require_integers(indices.dtype, "indices")
    if indices.dtype.kind == "i":
        size = parameter(data.shape[axis], "size", INT64)
        indices = pointwise(wrapped_index, {"indices": indices, "size": size}, INT64)
    return take(data, indices, axis, wrapped=True)


def wrapped_index(index: Formula, size: Formula) -> Formula:
    """One that is out of range stays as it is, to be reported."""
    return f.where(
        f.greater(f.ZERO, index), f.where(f.greater(-size, index), index, index + size), index
    )


@op
def pad(
    x: ArrayLike,
    padding: Margins,
    mode: PadMode = "constant",
    *,
    fill_value: ArrayOrNumber = 0,
) -> Array:
    """Add places before and after each axis, as NumPy's `pad` does.

    >>> dm.pad([1, 2, 3], (2, 1), "reflect")
    array([3, 2, 1, 2, 3, 2])
    >>> dm.pad([[1, 2]], [(0, 1), (1, 0)], fill_value=9).tolist()
    [[9, 1, 2], [9, 9, 9]]

    Args:
        x: Any array.
        padding: One count for all ends, one pair `(before, after)` for all axes, or a pair for
            each axis from the first on. PyTorch starts from the last.
        mode: constant fills with `fill_value`, edge repeats the ends, reflect mirrors the axis
            about its ends, and wrap continues from the other end.
        fill_value: A number, or an array of shape `()`, that the dtype of `x` can hold.

    Returns:
        An array with the dtype and the rank of `x`.
    """
    x, pairs = ir.array(x, "x"), padding if isinstance(padding, tuple | list) else (padding,) * 2
    if pairs and not isinstance(pairs[0], tuple | list):
        pairs = [pairs] * x.ndim
    if len(pairs) != x.ndim or not all(isinstance(y, tuple | list) and len(y) == 2 for y in pairs):
        rule = f"must be a count, a pair, or a pair for each of {plural(x.ndim, 'axis', 'axes')}"
        raise BadValue(f"padding is {brief(padding)}, but {rule}")
    margins = [[integer(count, "padding", 0) for count in pair] for pair in pairs]
    if not is_float(dtype := real(x.dtype, "x")) and kind_of(fill_value) in (int, float):
        number = pinned(fill_value)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not (low <= number <= high and number == int(number)):
            raise BadValue(f"fill_value is {brief(number)}, which {dtype} cannot hold")
    if (fill := parameter(fill_value, "fill_value", dtype)).shape:
        raise BadValue(f"fill_value has shape {fill.shape}, but must be one number")
    x, fill = (
        y if y.dtype == dtype else pointwise(lambda y: y, {name: y}, dtype)
        for name, y in [("x", x), ("fill_value", fill)]
    )
    y = padded(x, dict(enumerate(margins)), choice(mode, "mode", get_args(PadMode)), fill)
    return transpose(x, range(x.ndim)) if y is x else y


def take_along(x: Array, places: Array, axis: int) -> Array:
    """Single elements, at places that the caller has checked."""
    return ir.apply(Take(axis, real(x.dtype, "x")), [x, places])[0]


def check_range(
    indices: Array, name: str, bound: int, reason: str, skip: int | None = None
) -> None:
    """Refuse any index outside 0 to `bound - 1`, but `skip`. `reason` is as in `IndexBounds`."""
    ir.apply(CheckRange(IndexBounds(name, bound, skip, reason)), [indices])


def put_along(values: Array, places: Array, axis: int, size: int) -> Value:
    """Zeros, with values at distinct places that the caller has checked. One of -1 is left out."""
    y: Value = ir.apply(Put(axis, size, real(values.dtype, "values")), [values, places])[0]
    return y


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
    (checked,) = ir.apply(CheckFinite(message), (ir.array(x, "x"),))
    if ir.tracer().differentiating:  # A user's function may call it for the check alone.
        ir.require(checked)
    return checked


def resized(shape: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """With any number of sizes in place of that of an axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def take(
    data: Value, indices: Value, axis: int = 0, skip: int | None = None, wrapped: bool = False
) -> Value:
    """As `gather`, for strings too. A negative index is an error, and `skip` gives 0 or no text."""
    require_integers(indices.dtype, "indices")
    shape = resized(data.shape, axis, *indices.shape)
    if not data.dtype.hasobject:
        real(data.dtype, "data")
        primitive = Gather(Grouping("ids", data.shape[axis], skip), axis, wrapped)
        (rows,) = ir.apply(primitive, (data, ir.reshape(indices, [indices.size]), None, None))
        return ir.reshape(rows, shape)  # type: ignore[no-any-return]

    def pick(strings: Any, places: Any) -> Any:
        return np.insert(strings, 0, b"", axis).take(places, axis)

    return ir.host(
        pick, [data, take(arange(data.shape[axis], 1), indices, 0, skip)], shape, data.dtype
    )


def full(value: Value, shape: Sequence[int]) -> Value:
    """A view that repeats one value. Even that needs sizes which NumPy takes."""
    room_for([(tuple(shape), value.dtype)], 1 << 62)
    return value.broadcast(shape)


def tile(x: Value, axis: int, count: int) -> Value:
    apart = ir.reshape(x, resized(x.shape, axis, 1, size := x.shape[axis]))
    repeated = apart.broadcast(resized(x.shape, axis, count, size))
    return ir.reshape(repeated, resized(x.shape, axis, count * size))


def padded(x: Value, margins: Mapping[int, Sequence[int]], mode: str, fill: Value) -> Value:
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
    elif ir.maximum(before, after) >= size:

        def source(place: Formula, period: Formula) -> Formula:
            rest = place - f.floor(place / period) * period
            return rest if mode == "wrap" else f.minimum(rest, period - rest)

        period = size if mode == "wrap" else ir.maximum(2 * size - 2, 1)
        arrays = {"places": arange(before + size + after, -before)}
        arrays["period"] = parameter(period, "period", FLOAT64)
        return take(x, pointwise(source, arrays, INT64), axis)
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
    is_fixed = all(map(ir.is_fixed, pieces)) and not ir.tracer().differentiating
    is_slight = is_fixed and all(x.size <= FEW for x in pieces)  # Sizes and the like.
    if not (is_slight or first.dtype.hasobject):
        joined: Value = ir.apply(Concatenate(first.dtype, axis), pieces)[0]
        return joined
    shape = resized(first.shape, axis, size)
    return ir.host(lambda *arrays: np.concatenate(arrays, axis), pieces, shape, first.dtype)
