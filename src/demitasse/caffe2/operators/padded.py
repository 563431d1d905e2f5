"""Padded sequences

Between rows in segments and arrays in which every segment takes the same room.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import column, cut_at, holding, with_rank
from demitasse.caffe2.operators.lengths import checked, vector_of_integers
from demitasse.caffe2.proto.caffe2_pb2 import TensorProto
from demitasse.caffe2.runtime.backward import Backward, through
from demitasse.caffe2.runtime.fitting import in_dtype
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import axis_of, choice, integer
from demitasse.ir.dtypes import (
    FLOAT64,
    INT64,
    UINT8,
    NumPyArray,
    floating,
    is_float,
    real,
    require_integers,
)
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.ops.elementwise import evaluated, pointwise
from demitasse.ops.movement import check_range, take
from demitasse.ops.series import arange


def _places(lengths: Value, rows: int, room: int, may_cut: bool) -> Value:
    """For each segment, its first `room` rows, and -1 past its end."""

    def places(given: NumPyArray, rows: int, room: int) -> NumPyArray:
        each = checked(given)
        if each.sum() != rows:
            raise BadValue(f"lengths add up to {each.sum()}, but data has {rows} rows")
        if not may_cut and each.max(initial=0) > room:
            raise BadValue(f"lengths[{each.argmax()}] is {each.max()}, but the target is {room}")
        steps, each = np.arange(room if each.size else 0), each[:, None]
        return np.where(steps < each, np.cumsum(each, 0) - each + steps, -1)

    return ir.host(places, [lengths], (lengths.size, room), INT64, sizes=[rows, room])


def _padded(data: Value, places: Value, padding: float) -> Value:
    rows = take(data, places, skip=-1)
    if padding == 0:
        return rows
    marks = ir.reshape(places, (*places.shape, *[1] * (data.ndim - 1)))
    fill = ir.constant(in_dtype(padding, real(data.dtype, "data"), "padding_value"))
    result: Value = evaluated(
        lambda x, at, fill: f.where(f.same(at, -1), fill, x), x=rows, at=marks, fill=fill
    )
    return result


def _pad_gradient(backward: Backward) -> None:
    (lengths,), step = backward.blobs("lengths"), backward.step
    ids, room = step("LengthsToSegmentIds", lengths), backward.argument("target_length")
    starts = step("Mul", ids, step("ConstantFill", ids, value=room, dtype=TensorProto.INT32))
    places = step("Add", starts, step("LengthsRangeFill", lengths))
    step("Gather", *backward.blobs("dy"), places, into=backward.input_gradient())


@operator("LengthsPad", gradient=_pad_gradient)
def _pad(data: Value, lengths: Value, *, target_length: int, padding_value: float = -1.0) -> Value:
    """Each segment, filled up to `target_length` rows."""
    with_rank(data, "data", 1)
    vector_of_integers(lengths)
    places = _places(lengths, data.shape[0], integer(target_length, "target_length", 1), False)
    return _padded(data, ir.reshape(places, [places.size]), padding_value)


def _pack_gradient(backward: Backward) -> None:
    if backward.argument("max_length", -1) == -1:
        backward.emit("UnpackSegments", "lengths dy", "ddata")
        return
    # The rows that were cut off get zeros.
    lengths, data, dy, ddata = backward.blobs("lengths data dy ddata")
    zeros = backward.filled(backward.step("PackSegments", lengths, data), 0)
    backward.step("UnpackSegments", lengths, backward.step("Concat", dy, zeros, axis=1), into=ddata)


@operator("PackSegments", "y mask?", gradient=_pack_gradient)
def _pack(
    lengths: Value,
    data: Value,
    *,
    max_length: int = -1,
    pad_minf: bool = False,
    return_presence_mask: bool = False,
) -> tuple[Value, Value]:
    """`[segments, longest, ...]`, padded with 0 or -inf, or cut to `max_length`; and a mask."""
    with_rank(data, "data", 1)
    vector_of_integers(lengths)
    if max_length == -1:
        longest = ir.host(lambda each: checked(each).max(initial=0), [lengths], (), INT64)
        (max_length,) = ir.read_sizes(longest)
    places = _places(lengths, data.shape[0], integer(max_length, "max_length", 0), True)
    mask = ir.host(lambda at: at >= 0, [places], places.shape, bool)
    return _padded(data, places, -math.inf if pad_minf and is_float(data.dtype) else 0), mask


def _unpack_gradient(backward: Backward) -> None:
    """`data` may have room for more than the longest segment, or with `max_length` for less."""
    (lengths, data, dy, ddata), step = backward.blobs("lengths data dy ddata"), backward.step
    if (most := backward.argument("max_length", -1)) != -1:
        cut = step("Clip", step("Cast", lengths, to=TensorProto.FLOAT), max=float(most))
        lengths = step("Cast", cut, to=TensorProto.INT32)
    _padded_like(backward, step("PackSegments", lengths, dy), data, ddata)


def _padded_like(backward: Backward, packed: str, like: str, into: str) -> None:
    ends = backward.step("Shape", packed)
    starts = backward.step("ConstantFill", ends, value=0, dtype=TensorProto.INT64)
    backward.step("SliceGradient", like, starts, ends, packed, into=into)


@operator("UnpackSegments", gradient=_unpack_gradient)
def _unpack(lengths: Value, data: Value, *, max_length: int = -1) -> Value:
    """The inverse of `PackSegments`."""
    with_rank(data, "data", 2)
    vector_of_integers(lengths)

    def places(given: NumPyArray, sizes: NumPyArray) -> list[NumPyArray]:
        each, shape = checked(given), tuple(sizes.tolist())
        count, room = shape[:2]
        each = each if max_length == -1 else np.minimum(each, room)
        if count != each.size or max_length not in (-1, room) or each.max(initial=0) > room:
            longest = each.max(initial=0) if max_length == -1 else max_length
            raise BadValue(f"data has shape {shape}, but needs {each.size} segments of {longest}")
        segments, steps = np.nonzero(np.arange(each.max(initial=0)) < each[:, None])
        return [segments * room + steps]

    (rows,) = ir.foreign(places, [lengths, ir.constant(data.shape, INT64)])
    return take(ir.reshape(data, (math.prod(data.shape[:2]), *data.shape[2:])), rows)


@operator("ReversePackedSegs", gradient=through("ReversePackedSegs", "dy lengths"))
def _reverse(x: Value, lengths: Value) -> Value:
    """Of `[time, batch, features]`, reverse the first `lengths[b]` steps of each sequence."""
    with_rank(x, "x", 3, 3)
    require_integers(lengths.dtype, "lengths")
    (steps, batch, width), lengths = x.shape, holding(lengths, x.shape[1:2], "lengths")
    counted = pointwise(lambda n: f.maximum(n, 0), {"lengths": lengths}, INT64)
    check_range(counted, "lengths", steps + 1, "x has {last} steps")
    grid = {"time": ir.reshape(arange(steps), (steps, 1)), "lengths": counted}
    grid |= {"item": arange(batch), "batch": arange(1, batch)}
    places = pointwise(
        lambda t, n, i, b: f.where(f.greater(n, t), n - t - 1, t) * b + i, grid, INT64
    )
    return take(ir.reshape(x, (steps * batch, width)), places)


#: For each mode, whether a column lies above (1) or below (-1) its limit when masked, and by more
#: than how much.
_SIDES = {"upper": (1, 0), "lower": (-1, 0), "upperdiag": (1, -1), "lowerdiag": (-1, -1)}


@operator("SequenceMask", gradient=through("SequenceMask", "dy limits", grad=1))
def _mask(
    x: Value,
    limits: Value | None = None,
    *,
    mode: str,
    axis: int = 1,
    radius: int = 10,
    grad: bool = False,
    fill_val: float = -math.inf,
    batch: int | None = None,
    repeat_from_axis: int | None = None,
) -> Any:
    """Fill part of each matrix whose columns start at `axis`, and whose rows follow `batch`.

    The mode is sequence (past each row's limit), window (beyond `radius` of it), upper, lower,
    upperdiag or lowerdiag. Axes from `repeat_from_axis` on share their place in the mask.
    """
    in_dtype(fill_val, floating(x.dtype, "x"), "fill_val")
    choice(mode, "mode", ("sequence", "window", *_SIDES))
    first = 0 if batch is None else axis_of(batch, x.ndim, "x") + 1
    cuts = [
        0,
        first,
        cut_at(x, axis),
        x.ndim if repeat_from_axis is None else cut_at(x, repeat_from_axis),
        x.ndim,
    ]
    if cuts != sorted(cuts):
        raise BadValue("batch, axis and repeat_from_axis must come in this order")
    shape = [math.prod(x.shape[a:b]) for a, b in itertools.pairwise(cuts)]
    if mode in _SIDES:
        limits = arange(shape[1])
    elif limits is None:
        raise BadValue(f"mode is {mode}, which needs a second input")
    require_integers(limits.dtype, "limits")
    side, margin = _SIDES.get(mode, (1, radius if mode == "window" else -1))

    def masked(limit: f.Formula, column: f.Formula, margin: f.Formula) -> f.Formula:
        distance = abs(column - limit) if mode == "window" else (column - limit) * side
        return f.where(f.greater(distance, margin), 1, 0)

    terms = {"limits": holding(limits, [shape[1], 1, 1], "limits")}
    terms |= {"columns": ir.reshape(arange(shape[2], dtype=FLOAT64), (shape[2], 1))}
    marks = pointwise(masked, terms | {"radius": ir.constant(margin, float)}, UINT8)
    y = evaluated(
        lambda x, marks, fill: f.where(f.greater(marks, 0), fill, x),
        x=ir.reshape(x, shape),
        marks=marks,
        fill=0.0 if grad else fill_val,
    )
    return ir.reshape(y, x.shape)


def _swapped(x: Value) -> Value:
    with_rank(x, "data", 2)
    return x.permuted([1, 0, *range(2, x.ndim)])


@operator("PackRNNSequence", gradient=through("UnpackRNNSequence", "dy lengths", "ddata"))
def _pack_in_time(data: Value, lengths: Value) -> Value:
    """`PackSegments`, with time as the first axis."""
    return _swapped(_pack(lengths, data)[0])


def _unpack_in_time_gradient(backward: Backward) -> None:
    lengths, data, dy, ddata = backward.blobs("lengths data dy ddata")
    _padded_like(backward, backward.step("PackRNNSequence", dy, lengths), data, ddata)


@operator("UnpackRNNSequence", gradient=_unpack_in_time_gradient)
def _unpack_in_time(data: Value, lengths: Value) -> Value:
    """The inverse of `PackRNNSequence`."""
    return _unpack(lengths, _swapped(data))


@operator(
    "VariableLengthSequencePadding", gradient=through("VariableLengthSequencePadding", "dy lengths")
)
def _clear_ends(x: Value, lengths: Value) -> Any:
    """Of `[time, batch, features]`, zero the steps past each sequence's length."""
    with_rank(x, "x", 3, 3)
    require_integers(lengths.dtype, "lengths")
    grid = {"time": column(arange(x.shape[0]), 3)}
    grid["lengths"] = column(holding(lengths, x.shape[1:2], "lengths"))
    return evaluated(lambda x, t, n: f.where(f.greater(n, t), x, 0), x=x, **grid)
