"""Sequences

Rows in segments that are given by `lengths`. Where that is optional, all rows are one segment.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import (
    column,
    converted_to,
    flattened,
    holding,
    of_one_dtype,
    one_integer,
    with_rank,
)
from demitasse.caffe2.operators.indexing import chosen
from demitasse.caffe2.operators.lengths import vector_of_integers
from demitasse.caffe2.proto.caffe2_pb2 import TensorProto
from demitasse.caffe2.runtime.backward import Backward, stops, through
from demitasse.caffe2.runtime.schema import OperatorContext, operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.dtypes import INT32, INT64, real, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import find_extreme, reduce_axes
from demitasse.ops.elementwise import evaluated, pointwise
from demitasse.ops.lengths import first_rows, row_labels, total_length
from demitasse.ops.movement import check_range, concatenate, full, padded, take
from demitasse.ops.series import arange


def _integers(formula: Any, **terms: Any) -> Value:
    """A formula of arrays and of sizes, in int64."""
    arrays = {k: x if isinstance(x, Value) else ir.constant(x, INT64) for k, x in terms.items()}
    result: Value = pointwise(formula, arrays, INT64)
    return result


def _spread(lengths: Value, rows: int, **entries: Value) -> dict[str, Value]:
    """For each row, its place in its segment, and then that segment's entries."""
    segments = row_labels(lengths, rows)
    places = {"place": row_labels(lengths, rows, within=True)}
    return places | {name: take(x, segments) for name, x in entries.items()}


def _segments(data: Value, lengths: Value | None) -> tuple[Value, Value]:
    """The lengths, checked against the data, and where each segment starts."""
    with_rank(data, "data", 1)
    lengths = lengths or ir.constant([data.shape[0]], INT32)
    vector_of_integers(lengths)
    ir.require(starts := first_rows(lengths, data.shape[0]))
    return lengths, starts


class Padding(NamedTuple):
    padding_width: int = 1
    end_padding_width: int = -1

    def widths(self) -> tuple[int, int]:
        before = integer(self.padding_width, "padding_width", 0)
        return before, before if self.end_padding_width < 0 else self.end_padding_width

    def inner(self, lengths: Value, rows: int) -> Value:
        """The lengths without the padding, for which each must have room."""
        rest = _integers(Formula.__sub__, lengths=lengths, width=sum(self.widths()))
        check_range(rest, "(lengths - padding)", rows + 1, "data has {last} rows")
        return rest


def _lengths_after(backward: Backward, sign: int) -> list[str]:
    """The blob of the output's lengths, which is worked out if the operator does not give it."""
    if not backward.has("lengths") or backward.op.output[1:]:
        return backward.blobs("count" if backward.has("lengths") else "")
    given = {x: backward.argument(x, default) for x, default in Padding._field_defaults.items()}
    lengths = backward.step("Cast", *backward.blobs("lengths"), to=TensorProto.INT64)
    change = backward.step("ConstantFill", lengths, value=sign * sum(Padding(**given).widths()))
    return [backward.step("Add", lengths, change)]


def _add_gradient(backward: Backward) -> None:
    read = [backward.output_gradient(), *_lengths_after(backward, 1)]
    backward.emit("RemovePadding", read, "ddata")
    if backward.has("start"):
        backward.emit("GatherPadding", read, "dstart dend")


@operator("AddPadding", "y count?", gradient=_add_gradient)
def _add(
    data: Value,
    lengths: Value | None = None,
    start: Value | None = None,
    end: Value | None = None,
    *,
    padding: Padding,
) -> list[Value]:
    """Put copies of a row, by default of zeros, around each segment. Also gives the new lengths."""
    (lengths, starts), (before, after) = _segments(data, lengths), padding.widths()
    start = start or full(ir.constant(0, real(data.dtype, "data")), data.shape[1:])
    of_one_dtype(data=data, start=start, end=(end := end or start))
    ends = [holding(x, (1, *data.shape[1:]), "a padding") for x in (start, end)]
    sizes = _integers(Formula.__add__, lengths=lengths, width=before + after)

    def source(place: Formula, first: Formula, length: Formula, before: Formula) -> Formula:
        inside = f.where(f.greater(length, place - before), first + place - before + 2, 1)
        return f.where(f.greater(before, place), 0, inside)

    rows = data.shape[0] + lengths.size * (before + after)
    places = _integers(source, **_spread(sizes, rows, first=starts, length=lengths), before=before)
    return [take(concatenate([*ends, data], 0), places), converted_to(sizes, lengths.dtype)]


def _remove_gradient(backward: Backward) -> None:
    backward.emit(
        "AddPadding", [backward.output_gradient(), *_lengths_after(backward, -1)], "ddata"
    )


@operator("RemovePadding", "y count?", gradient=_remove_gradient)
def _remove(data: Value, lengths: Value | None = None, *, padding: Padding) -> list[Value]:
    """The inverse of `AddPadding`."""
    (lengths, starts), (before, after) = _segments(data, lengths), padding.widths()
    sizes = padding.inner(lengths, data.shape[0])
    rows = ir.maximum(data.shape[0] - lengths.size * (before + after), 0)
    places = _integers(lambda a, b, c: a + b + c, **_spread(sizes, rows, first=starts), by=before)
    return [take(data, places), converted_to(sizes, lengths.dtype)]


@operator("GatherPadding", "start end?")
def _gather(
    data: Value, lengths: Value | None = None, *, padding: Padding, site: OperatorContext
) -> list[Value]:
    """The sum of the rows that pad the starts, and that of the ends; or as one output, of both."""
    (lengths, starts), (before, after) = _segments(data, lengths), padding.widths()
    inner = padding.inner(lengths, data.shape[0])
    places = _integers(
        lambda first, n, at, before: first + at + f.where(f.greater(before, at), 0, n),
        first=starts,
        inner=inner,
        at=column(arange(before + after)),
        before=before,
    )
    cuts = [(0, before + after)] if site.outputs == 1 else [(0, before), (before, before + after)]
    rows = [take(data, flattened(ir.narrow(places, 0, *cut))) for cut in cuts]
    return [ir.reshape(reduce_axes(x, "sum", [0]), data.shape[1:]) for x in rows]


@operator("PadEmptySamples", "count ys...?", inputs="lengths fields...?")
def _pad_empty(lengths: Value, *fields: Value) -> list[Value]:
    """Give each empty segment one row of zeros, in every field."""
    vector_of_integers(lengths)
    sizes = evaluated(lambda n: f.where(f.same(n, 0), 1, n), lengths=lengths)
    rows, results = total_length(sizes), [sizes]
    for field in fields:
        terms = _spread(sizes, rows, first=_segments(field, lengths)[1], length=lengths)
        places = _integers(lambda at, first, n: f.where(f.same(n, 0), -1, first + at), **terms)
        results.append(take(field, places, skip=-1))
    return results


@operator("LengthsTile", gradient=through("LengthsSum", "dy lengths", "ddata"))
def _tile(data: Value, lengths: Value) -> Value:
    """Each row of `data`, as often as its length says."""
    with_rank(data, "data", 1)
    lengths = holding(lengths, data.shape[:1], "lengths")
    return take(data, row_labels(lengths, total_length(lengths)))


@operator("LengthsSplit", "lengths", gradient=stops)
def _split(lengths: Value, count: Value | None = None, *, n_split: int = 0) -> Value:
    """Each length in `count` or `n_split` parts that are nearly equal, the larger ones first."""
    vector_of_integers(lengths)
    check_range(lengths, "lengths", 2**62, "the limit is {last}")
    parts = integer(one_integer(count, "count") if count else n_split, "n_split", 1)
    terms = {"lengths": column(lengths), "part": arange(parts), "parts": parts}
    sizes = _integers(lambda n, part, parts: f.quotient(n + parts - part - 1, parts), **terms)
    return converted_to(flattened(sizes), lengths.dtype)


@operator("GatherRanges", "y count")
def _gather_ranges(data: Value, limits: Value) -> list[Value]:
    """Join ranges of `data`, given as `[examples, ranges, (start, length)]`, and count for each
    example the rows that it has."""
    with_rank(data, "data", 1)
    require_integers(limits.dtype, "limits")
    if limits.ndim != 3 or limits.shape[2] != 2:
        raise BadValue(f"limits has shape {limits.shape}, but must be [examples, ranges, 2]")
    starts, lengths = (flattened(limits.picked(2, n)) for n in (0, 1))
    places = _integers(Formula.__add__, **_spread(lengths, total_length(lengths), first=starts))
    sizes = flattened(reduce_axes(limits.picked(2, 1), "sum", [1]))
    return [take(data, places), converted_to(sizes, INT32)]


@operator("FindDuplicateElements", "indices", gradient=stops)
def _duplicates(x: Value) -> list[Value]:
    """The places of the elements that equal an earlier one."""
    with_rank(x, "x", 1, 1)

    def repeats(values: Any) -> list[Any]:
        firsts = np.unique(values, return_index=True, equal_nan=False)[1]
        return [np.delete(np.arange(values.size, dtype=INT64), firsts)]

    return ir.foreign(repeats, [x])


@operator("CTCGreedyDecoder", "lengths ids", gradient=stops)
def _decode(x: Value, lengths: Value | None = None, *, merge_repeated: bool = True) -> list[Value]:
    """The best class at each step of `[time, batch, classes]`, without the blank class 0."""
    with_rank(x, "x", 3, 3)
    steps, batch, _ = x.shape
    lengths = holding(lengths, [batch], "lengths") if lengths else ir.constant([steps], INT64)
    check_range(lengths, "lengths", steps + 1, "x has {last} steps")
    best = find_extreme(x, "argmax", 2).permuted([1, 0])
    previous = ir.narrow(padded(best, {1: (1, 0)}, "constant", ir.constant(0, INT64)), 1, 0, steps)

    def is_kept(best: Formula, previous: Formula, time: Formula, length: Formula) -> Formula:
        is_new = f.where(f.same(best, previous), 0, 1) if merge_repeated else f.ONE
        return f.where(f.greater(best, 0), f.where(f.greater(length, time), is_new, 0), 0)

    terms = {"best": best, "previous": previous, "time": arange(steps), "n": column(lengths)}
    kept = pointwise(is_kept, terms, INT32)
    ids = take(flattened(best), chosen(converted_to(flattened(kept), np.dtype(bool))))
    return [flattened(reduce_axes(kept, "sum", [1])), converted_to(ids, INT32)]
