"""Segment operators that are not reductions."""

from __future__ import annotations

from numpy.typing import DTypeLike

from demitasse import ir
from demitasse.ir.arguments import axis_of, flag, integer, result_dtype
from demitasse.ir.containers import SortedSegments
from demitasse.ir.dtypes import floating
from demitasse.ir.primitive import Array, ArrayLike, Arrays, Count, Indices, Table
from demitasse.ops.grouping import group
from demitasse.ops.quantized_rows import dense_rows
from demitasse.ops.registry import op
from demitasse.primitives.segments.broadcast import Broadcast
from demitasse.primitives.segments.softmax import Softmax
from demitasse.primitives.segments.sorting import CountRows
from demitasse.primitives.segments.top_k import SegmentTopK


@op(batching="axis")
def segment_softmax(
    data: Table,
    *,
    lengths: Indices | None = None,
    offsets: Indices | None = None,
    ids: Indices | None = None,
    segments: SortedSegments | None = None,
    num_segments: Count | None = None,
    ignore_id: int | None = None,
    axis: int = 0,
    log: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """The softmax of each segment's rows, column by column.

    >>> dm.segment_softmax([1.0, 1, 7], ids=[0, 0, 1])
    array([0.5, 0.5, 1. ])

    An ignored row, and a segment that is -inf throughout, gets 0, or -inf with `log`. Entries of
    +inf share their segment evenly.

    Args:
        log: Give the logarithm.
        dtype: That of the result. By default that of `data`, or float64 for integers.
        ...: As in `segment_reduce`.

    Returns:
        An array with the shape of `data`, in `dtype`.
    """
    grouping, arrays = group(lengths, offsets, ids, segments, num_segments, ignore_id)
    dtype = None if dtype is None else floating(result_dtype(dtype), "the result")
    primitive = Softmax(grouping, integer(axis, "axis"), flag(log, "log"), dtype)
    inputs: Arrays = dense_rows(data, "data"), *arrays
    if ids is not None and not ir.tracer().is_abstract:  # That has no scratch to save.
        primitive, inputs = primitive.occupied(inputs)
    return ir.apply(primitive, inputs, out)[0]


@op(batching="axis")
def segment_broadcast(
    values: ArrayLike,
    *,
    lengths: Indices | None = None,
    offsets: Indices | None = None,
    ids: Indices | None = None,
    segments: SortedSegments | None = None,
    num_segments: Count | None = None,
    ignore_id: int | None = None,
    axis: int = 0,
    out: Array | None = None,
) -> Array:
    """Give each row the value of its segment: the transpose of a segment sum.

    >>> dm.segment_broadcast([5, 6, 7], lengths=[2, 0, 1])
    array([5, 5, 7])

    Args:
        values: A row for each segment.
        num_segments: If given, the number of rows of `values`.
        ignore_id: The rows with this id get 0.
        axis: The axis of `values` that counts segments.
        ...: As in `segment_reduce`.

    Returns:
        `values` with each row repeated along `axis`, in its dtype.
    """
    values = ir.array(values, "values")
    axis = axis_of(integer(axis, "axis"), len(values.shape), "values")
    grouping, arrays = group(
        lengths, offsets, ids, segments, num_segments, ignore_id, values.shape[axis]
    )
    if grouping.kind in ("lengths", "offsets"):
        grouping = grouping._replace(rows=ir.count(CountRows(grouping), arrays[:1]))
    return ir.apply(Broadcast(grouping, axis), (values, *arrays), out)[0]


@op
def segment_top_k(
    data: Table,
    k: Count,
    *,
    lengths: Indices | None = None,
    offsets: Indices | None = None,
    ids: Indices | None = None,
    segments: SortedSegments | None = None,
    num_segments: Count | None = None,
    ignore_id: int | None = None,
) -> tuple[Array, Array]:
    """The `k` largest values of each segment, column by column, and their rows in `data`.

    >>> values, indices = dm.segment_top_k([2, 4, 3, 1], 2, lengths=[3, 1])
    >>> values.tolist(), indices.tolist()
    ([[4, 3], [1, 0]], [[1, 2], [3, -1]])

    NaN ranks above +inf, and the first of equals wins. A short segment is padded with value 0 and
    index -1.

    Args:
        k: How many to take from each segment.
        ...: As in `segment_reduce`.

    Returns:
        Values in the dtype of `data` and int64 indices, both `[segments, k, ...]`, largest first.
    """
    grouping, arrays = group(lengths, offsets, ids, segments, num_segments, ignore_id)
    primitive = SegmentTopK(grouping, integer(k, "k", 0))
    values, indices = ir.apply(primitive, (dense_rows(data, "data"), *arrays))
    return values, indices
