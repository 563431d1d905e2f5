"""Segment helpers

Conversions between lengths, ids, offsets and ranges, and selections by segment.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import alike, integers_in, with_rank
from demitasse.caffe2.runtime.backward import stops, through
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.dtypes import FLOAT32, INT32, INT64, NumPyArray, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.ops.elementwise import evaluated, pointwise
from demitasse.ops.lengths import first_rows, row_labels, total_length
from demitasse.ops.movement import check_range, put_along, take
from demitasse.ops.segments import segment_broadcast, segment_top_k


def checked(lengths: NumPyArray) -> NumPyArray:
    """As int64, with a total that no sum of them can overflow."""
    if lengths.size and (lengths.min() < 0 or lengths.max() >= (1 << 62) // lengths.size):
        first = int(np.argmax((lengths < 0) | (lengths >= (1 << 62) // lengths.size)))
        rule = "lengths cannot be negative" if lengths[first] < 0 else "that is too large"
        raise BadValue(f"lengths[{first}] is {lengths[first]}, but {rule}")
    return lengths.astype(np.int64)


def vector_of_integers(x: Value, name: str = "lengths") -> None:
    require_integers(x.dtype, name)
    with_rank(x, name, 1, 1)


def _offsets(lengths: NumPyArray) -> NumPyArray:
    offsets = np.concatenate([[0], np.cumsum(checked(lengths))])
    if offsets[-1] > np.iinfo(INT32).max:
        raise BadValue(f"lengths add up to {offsets[-1]}, which int32 cannot hold")
    return offsets


def _ranges(lengths: NumPyArray) -> NumPyArray:
    return np.stack([_offsets(lengths)[:-1], lengths], 1)


@operator("LengthsRangeFill", "places", gradient=stops)
def _range_fill(lengths: Value) -> Value:
    """For each row, its place within its segment."""
    return row_labels(lengths, total_length(lengths), within=True)


@operator("LengthsToSegmentIds", "ids", gradient=stops)
def _to_ids(lengths: Value) -> Value:
    """For each row, the number of its segment."""
    return row_labels(lengths, total_length(lengths))


@operator("LengthsToOffsets", "offsets", gradient=stops)
def _to_offsets(lengths: Value, *, include_last_offset: bool = False) -> Value:
    """Where each segment starts, and if asked where the last one ends."""
    vector_of_integers(lengths)
    count, stop = lengths.size + include_last_offset, None if include_last_offset else -1
    return ir.host(
        lambda each: _offsets(each)[:stop],
        [lengths],
        [count],
        INT32,
    )


@operator("LengthsToRanges", "ranges", gradient=stops)
def _to_ranges(lengths: Value) -> Value:
    """The start and the length of each segment."""
    vector_of_integers(lengths)
    return ir.host(_ranges, [lengths], [lengths.size, 2], INT32)


@operator("LengthsToWeights", "weights", gradient=stops)
def _to_weights(lengths: Value, *, power: float = 0.5) -> Any:
    """For each row, one over a power of its segment's length."""
    each = ir.host(lambda n: n.astype(float) ** -power, [lengths], lengths.shape, FLOAT32)
    vector_of_integers(lengths)
    return segment_broadcast(each, lengths=lengths)


@operator("LengthsToShape", "shape", gradient=stops)
def _to_shape(lengths: Value) -> Value:
    """The number of segments and their length, which must be the same for all."""
    vector_of_integers(lengths)

    def shape(each: NumPyArray) -> list[int]:
        if len(distinct := np.unique(checked(each))) != 1:
            raise BadValue(f"lengths has {len(distinct)} distinct values, but must have one")
        return [len(each), _offsets(distinct)[1]]

    return ir.host(shape, [lengths], [2], INT32)


def _from_ids(ids: Value, like: Value | None) -> Value:
    vector_of_integers(ids, "ids")
    if like is not None:
        with_rank(like, "like", 1)
    if like is None:
        ends = integers_in(ir.narrow(ids, 0, ids.size - 1, ids.size), "ids") if ids.size else [-1]
    count = like.shape[0] if like else ir.maximum(ends[0] + 1, 0)
    check_range(ids, "ids", count, "there are {bound} sorted segments")

    def lengths(each: NumPyArray, count: int) -> NumPyArray:
        if (falls := each[1:] < each[:-1]).any():
            raise BadValue(
                f"ids[{falls.argmax() + 1}] is below the one before, but ids must be sorted"
            )
        return np.bincount(each.astype(np.intp), minlength=count)

    return ir.host(lengths, [ids], [count], INT32, sizes=[count])


@operator("SegmentIdsToLengths", "lengths", gradient=stops)
def _ids_to_lengths(ids: Value, like: Value | None = None) -> Value:
    """The length of each segment, from sorted ids. `like` has a row for each segment."""
    return _from_ids(ids, like)


@operator("SegmentIdsToRanges", "ranges", gradient=stops)
def _ids_to_ranges(ids: Value, like: Value | None = None) -> Value:
    """The start and the length of each segment, from sorted ids."""
    return _to_ranges(_from_ids(ids, like))


@operator("LengthsGather")
def _gather(data: Value, lengths: Value, indices: Value) -> Value:
    """The rows of the segments that `indices` names, one segment after the other."""
    with_rank(data, "data", 1)
    indices = ir.reshape(indices, [indices.size])
    starts, kept = (take(x, indices) for x in (first_rows(lengths, data.shape[0]), lengths))
    firsts = segment_broadcast(starts, lengths=kept)
    places = row_labels(kept, firsts.size, within=True)
    return take(data, pointwise(f.Formula.__add__, {"a": firsts, "b": places}, INT64))


def _shifted(rows: Value, starts: Value, sign: int) -> Value:
    """Rows moved by their segment's start. A row of -1 stays."""
    column = ir.reshape(starts, [starts.size, 1])
    moved: Value = evaluated(lambda r, s: f.where(f.same(r, -1), r, r + s * sign), r=rows, s=column)
    return moved


@operator("LengthsTopK", "y indices", gradient=through("LengthsTopKGradient", "lengths indices dy"))
def _top_k(x: Value, lengths: Value, *, k: int) -> tuple[Value, Value]:
    """The `k` largest values of each segment and their places in it, padded with 0 and -1."""
    with_rank(x, "x", 1, 1)
    values, rows = segment_top_k(x, integer(k, "k", 1), lengths=lengths)
    places = _shifted(rows, first_rows(lengths, x.size), -1)
    return values, pointwise(lambda x: x, {"places": places}, INT32)


@operator("LengthsTopKGradient", "dx")
def _top_k_gradient(lengths: Value, indices: Value, dy: Value) -> Value:
    alike(indices=indices, dy=dy)
    require_integers(indices.dtype, "indices")
    if indices.ndim != 2 or indices.shape[:1] != lengths.shape:
        raise BadValue(f"indices has shape {indices.shape}, but needs a row for each length")
    count = total_length(lengths)
    wide = pointwise(lambda x: x, {"indices": indices}, INT64)
    rows = ir.reshape(_shifted(wide, first_rows(lengths, count), 1), [dy.size])
    check_range(rows, "indices", count, "there are {bound} rows", -1)
    return put_along(ir.reshape(dy, [dy.size]), rows, 0, count)
