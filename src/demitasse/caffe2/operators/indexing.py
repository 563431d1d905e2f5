"""Indexing"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.arithmetic import weighted_terms
from demitasse.caffe2.operators.common import (
    alike,
    column,
    flattened,
    holding,
    indicator,
    listed,
    matrix,
    of_one_dtype,
    one_integer,
    pullback,
    require_bools,
    with_rank,
)
from demitasse.caffe2.runtime.backward import Backward, GradientSlice, lacks, stops, through
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import axis_of, integer
from demitasse.ir.dtypes import INT32, INT64, UINT8, NumPyArray, floating, real, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import evaluated, pointwise
from demitasse.ops.lengths import largest_id, ranks_of, row_labels, total_length
from demitasse.ops.movement import check_range, concatenate, padded, put_along, take
from demitasse.ops.reductions import segment_reduce
from demitasse.ops.selection import top_k
from demitasse.ops.series import arange
from demitasse.ops.updates import revise


def require_below(indices: Value, size: int, skip: int | None = None) -> None:
    check_range(indices, "indices", size, "the axis has {bound} {entry|entries}", skip)


def flat_places(rows: Value, columns: Value, width: int) -> Value:
    """Where elements of a matrix lie in its memory."""
    terms = {"rows": rows, "columns": columns, "width": arange(1, width)}
    places: Value = pointwise(lambda row, column, width: row * width + column, terms, INT64)
    return places


def last_writers(places: Value, size: int) -> Value:
    """For each of `size` places, where it last stands in `places`, or -1."""
    turns, ids = arange(places.size), flattened(places)
    found: Value = segment_reduce(turns, "max", ids=ids, num_segments=size, fill_value=-1)
    return found


def assigned(data: Value, places: Value, values: Value) -> Value:
    """A copy with new values at places of its memory. Of repeated places the last wins."""
    writers = ir.reshape(last_writers(places, data.size), data.shape)
    terms = {"data": data, "new": take(flattened(values), writers, skip=-1)}
    terms["is_new"] = pointwise(lambda at: indicator(f.greater(at, -1)), {"at": writers}, UINT8)
    y: Value = evaluated(lambda old, new, is_new: f.where(f.greater(is_new, 0), new, old), **terms)
    return y


def _gathered(data: Value, indices: Value, axis: int, matches: bool, wraps: bool) -> Value:
    axis = axis_of(axis, data.ndim, "data")
    require_integers(indices.dtype, "indices")
    size, outer = data.shape[axis], data.shape[:axis]
    if size == 0:  # Whatever the indices, as Caffe2's own tests require.
        return data

    def wrapped(i: Formula, size: Formula) -> Formula:
        return f.where(f.greater(f.ZERO, i), f.where(f.greater(-size, i), i, i + size), i)

    if wraps and indices.dtype.kind == "i":
        indices = pointwise(wrapped, {"i": indices, "size": ir.constant(size, INT64)}, INT64)
    if not matches:
        return take(data, indices, axis)
    if axis < 1 or indices.shape[:axis] != outer:
        rule = (
            f"with match_outer must start with the sizes before axis {axis} of data, {data.shape}"
        )
        raise BadValue(f"indices has shape {indices.shape}, but {rule}")
    require_below(indices, size)
    starts = ir.reshape(arange(math.prod(outer), 0, size), (*outer, *[1] * (indices.ndim - axis)))
    rows = pointwise(Formula.__add__, {"i": indices, "start": starts}, INT64)
    return take(ir.reshape(data, (starts.size * size, *data.shape[axis + 1 :])), rows)


def _gather_gradient(backward: Backward) -> None:
    if backward.argument("axis", 0) != 0:
        backward.emit("BatchGatherGradient", "data indices dy", "ddata")
    elif backward.argument("dense_gradient"):
        backward.emit("SparseToDense", "indices dy data", "ddata", inherits=False)
    else:
        backward.found[0] = GradientSlice(*backward.blobs("indices dy"))


@operator("Gather", gradient=_gather_gradient)
def _gather(
    data: Value,
    indices: Value,
    *,
    axis: int = 0,
    match_outer: bool = False,
    wrap_indices: bool | None = None,
    dense_gradient: bool = False,
) -> Value:
    """The slices of `data` along an axis. On axis 0, negative indices count from the end.

    With `match_outer`, each item of the axes before it has indices of its own.
    """
    wraps = axis == 0 if wrap_indices is None else wrap_indices
    return _gathered(data, indices, axis, match_outer, wraps)


@operator("BatchGather")
def _batch_gather(data: Value, indices: Value, *, match_outer: bool = False) -> Value:
    """`Gather` along axis 1."""
    return _gathered(data, indices, 1, match_outer, False)


@operator("BatchGatherGradient", "ddata")
def _batch_gather_gradient(
    data: Value,
    indices: Value,
    dy: Value,
    *,
    axis: int = 1,
    match_outer: bool = False,
    wrap_indices: bool = False,
) -> list[Value]:
    options = axis, match_outer, wrap_indices
    return pullback(lambda data: _gathered(data, indices, *options), dy, data=data)


@operator("TopK", "y indices flat_indices?")
def _top_k(x: Value, count: Value | None = None, *, k: int = -1, axis: int = -1) -> list[Value]:
    """The `k` largest values along an axis and their places, padded with 0 and -1."""
    k, axis = (
        integer(one_integer(count, "count") if count else k, "k", 1),
        axis_of(axis, x.ndim, "x"),
    )
    size, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    found = top_k(x, ir.minimum(k, size), axis=axis)
    values, places = (
        padded(x, {axis: (0, ir.maximum(k - size, 0))}, "constant", ir.constant(fill, x.dtype))
        for x, fill in zip(found, (0, -1), strict=True)
    )
    lines = math.prod(x.shape[:axis])
    terms = {"places": ir.reshape(places, (lines, k, inner)), "inner": arange(1, inner)}
    terms["lines"] = ir.reshape(arange(lines, 0, size * inner), (lines, 1, 1))
    terms["columns"] = arange(inner)
    flat = pointwise(lambda at, n, a, b: f.where(f.same(at, -1), -1, at * n + a + b), terms, INT64)
    return [values, places, ir.reshape(flat, [places.size])]


@operator("TopKGradient", "dx")
def _top_k_gradient(dy: Value, indices: Value, x: Value, *, axis: int = -1) -> Value:
    alike(dy=dy, indices=indices)
    axis = axis_of(axis, x.ndim, "x")
    if (*dy.shape[:axis], x.shape[axis], *dy.shape[axis + 1 :]) != x.shape or dy.ndim != x.ndim:
        raise BadValue(f"dy has shape {dy.shape}, but x has shape {x.shape}")
    require_below(indices, x.shape[axis], -1)
    real(dy.dtype, "dy")
    return put_along(dy, indices, axis, x.shape[axis])


def _counted_places(x: Value, count: Value) -> tuple[Value, Value, Value]:
    """`x` as a matrix, a count for each row, and the row of each value that is kept."""
    with_rank(x, "x", 1)
    rows = matrix(x, -1)
    count = holding(count, rows.shape[:1], "count")
    return rows, count, row_labels(count, total_length(count))


@operator("FlexibleTopK", "y indices")
def _flexible_top_k(x: Value, count: Value) -> list[Value]:
    """The `count` largest values of each line of the last axis and their places, in two vectors."""
    rows, count, lines = _counted_places(x, count)
    most = ir.maximum(largest_id(count), 0)
    ranks = row_labels(count, lines.size, within=True)
    places = flat_places(lines, ranks, most)
    return [take(flattened(each), places) for each in top_k(rows, most)]


@operator("FlexibleTopKGradient", "dx")
def _flexible_gradient(x: Value, count: Value, dy: Value, indices: Value) -> Value:
    rows, _, lines = _counted_places(x, count)
    alike(dy=dy, indices=(indices := holding(indices, lines.shape, "indices")))
    require_below(indices, rows.shape[1])
    places = flat_places(lines, indices, rows.shape[1])
    return ir.reshape(put_along(dy, places, 0, x.size), x.shape)


@operator("Unique", "y places?", gradient=lacks("x"))
def _unique(x: Value) -> list[Value]:
    """The distinct values in order, and the place of each element of `x` among them."""
    with_rank(x, "x", 1, 1)
    dtype = INT32 if x.size < 2**31 else INT64
    if x.dtype.kind == "i" and x.dtype.itemsize >= 4 and x.size:
        # Ids, which the sort of segments can take. Any other value gives the limit.
        limit = 1 << 30 if x.dtype.itemsize == 4 else 1 << 58
        ids = evaluated(lambda x: f.where(f.greater(f.ZERO, x), limit, f.minimum(x, limit)), x=x)
        if (largest := largest_id(ids)) < limit:
            places = ranks_of(x, largest + 1)
            if places.dtype != dtype:
                places = pointwise(lambda x: x, {"places": places}, dtype)
            return [segment_reduce(x, "max", ids=places), places]

    def distinct(array: NumPyArray) -> list[NumPyArray]:
        values, places = np.unique(array, return_inverse=True)
        return [values, places.astype(dtype)]

    return ir.foreign(distinct, [x])


def _rows_for(data: Value, indices: Value, name: str, slices: Value) -> Value:
    return holding(slices, (indices.size, math.prod(data.shape[1:])), name)


@operator("ScatterAssign", "data", in_place="data")
def _assign(data: Value, indices: Value, slices: Value) -> Value:
    """`data[indices] = slices`, in place. Of repeated indices the last wins."""
    with_rank(data, "data", 1)
    if slices.dtype != data.dtype:
        raise BadType(f"slices has dtype {slices.dtype}, but data has dtype {data.dtype}")
    rows = {"slices": _rows_for(data, indices, "slices", slices)}
    table = {"data": matrix(data)}
    revise(lambda old, new: [new], table, rows, indices)
    return data


@operator("ScatterWeightedSum", "data", in_place="data")
def _scatter_sum(data: Value, weight: Value, indices: Value, *pairs: Value) -> Value:
    """In place: scale `data[i]` by `weight` for each index, then add slices, each by its weight."""
    with_rank(data, "data", 1)
    floating(data.dtype, "data")
    table, weight = {"data": matrix(data)}, holding(weight, (), "weight")
    terms = [(_rows_for(data, indices, "slices", x), w) for x, w in weighted_terms(pairs)]
    update = partial(revise, targets=table, indices=indices)
    if ir.read(weight) != 1:
        update(lambda x, w: [x * w], others={"weight": weight})
    for slices, scale in terms:
        update(lambda x, y, w: [x + y * w], others={"slices": slices, "w": scale})
    return data


@operator("Scatter")
def _scatter(data: Value, indices: Value, updates: Value, *, axis: int = 1) -> Value:
    """`data` with each update at its own place, but along `axis` at its index. The last wins."""
    alike(indices=indices, updates=updates)
    of_one_dtype(data=data, updates=updates)
    axis = axis_of(axis, data.ndim, "data")
    sizes = enumerate(zip(indices.shape, data.shape, strict=False))
    if indices.ndim != data.ndim or any(n != axis and a > b for n, (a, b) in sizes):
        raise BadValue(f"indices has shape {indices.shape}, but data has shape {data.shape}")
    require_below(indices, data.shape[axis])
    places = ir.constant(0, INT64)
    for n, size in enumerate(indices.shape):
        own = indices if n == axis else column(arange(size), data.ndim - n)
        places = flat_places(places, own, data.shape[n])
    return assigned(data, places, updates)


@operator("SparseToDense", gradient=through("Gather", "dy indices", "dvalues", inherits=False))
def _to_dense(
    indices: Value,
    values: Value,
    like: Value | None = None,
    *,
    output_first_dim: int = 0,
) -> Any:
    """The sum of the rows of `values` at each index. `like` has as many rows as the result."""
    if like is not None:
        with_rank(like, "like", 1)
    count = output_first_dim or (like.shape[0] if like else None)
    if values.shape[: indices.ndim] == indices.shape:
        values = ir.reshape(values, (indices.size, *values.shape[indices.ndim :]))
    ids = ir.reshape(indices, [indices.size])
    return segment_reduce(values, ids=ids, num_segments=count, dtype=real(values.dtype, "values"))


def chosen(mask: Value) -> Value:
    """The places where a mask is true."""
    with_rank(mask, "mask", 1, 1)
    require_bools(mask)
    return ir.foreign(lambda mask: [np.flatnonzero(mask)], [mask])[0]


@operator("BooleanMask", "y indices?")
def _mask(data: Value, mask: Value) -> tuple[Value, Value]:
    """The rows of `data` where `mask` is true, and their indices."""
    if data.shape[:1] != mask.shape:
        raise BadValue(f"mask has shape {mask.shape}, but data has shape {data.shape}")
    indices = chosen(mask)
    return take(data, indices), indices


@operator("BooleanMaskGradient", "ddata")
def _mask_gradient(mask: Value, dy: Value) -> Any:
    return segment_reduce(dy, ids=chosen(mask), num_segments=mask.size, dtype=dy.dtype)


@operator("BooleanMaskLengths", "lengths", gradient=stops)
def _mask_lengths(lengths: Value, mask: Value) -> Any:
    """The lengths of the segments that `BooleanMask` leaves."""
    with_rank(mask, "mask", 1, 1)
    require_bools(mask)
    return segment_reduce(mask, lengths=lengths, dtype=lengths.dtype)


@operator("BooleanUnmask")
def _unmask(*pairs: Value) -> Value:
    """From masks, each followed by values: at each place the next value of the first true mask."""
    masks, values = listed("masks", pairs[::2]), listed("values", pairs[1::2])
    if len(masks) != len(values) or any(x.ndim != 1 for x in pairs) or pairs[0].dtype != bool:
        raise BadValue("the inputs must be vectors: masks of bools, each followed by its values")
    alike(**masks)
    of_one_dtype(**masks)
    of_one_dtype(**values)

    def sources(*given: Any) -> NumPyArray:
        stack, sizes = np.stack(given[:-1]), list(given[-1])
        if not (is_set := stack.any(0)).all():
            raise BadValue(f"no mask is true at place {is_set.argmin()}")
        if (
            counts := np.bincount(firsts := stack.argmax(0), minlength=len(sizes)).tolist()
        ) != sizes:
            raise BadValue(f"the masks take {counts} values, but there are {sizes}")
        return np.argsort(np.argsort(firsts, kind="stable"))

    sizes = [tuple(x.size for x in values.values())]
    places = ir.host(sources, pairs[::2], pairs[0].shape, INT64, sizes=sizes)
    return take(concatenate(pairs[1::2], 0), places)


@operator("RemoveDataBlocks")
def _remove_rows(data: Value, indices: Value) -> Value:
    """`data` without the rows that `indices` names."""
    with_rank(data, "data", 1)
    if not indices.size:
        return data
    require_below(indices, data.shape[0])
    terms = {"at": last_writers(indices, data.shape[0])}
    return take(
        data, chosen(pointwise(lambda at: indicator(f.same(at, -1)), terms, np.dtype(bool)))
    )


def _dense_gradient(backward: Backward) -> None:
    if isinstance(grad := backward.given[0], tuple):
        inputs = [*map(str, grad), *backward.blobs("y")]
        backward.emit("SparseToDense", inputs, "dx", inherits=False)
    else:
        backward.found[0] = grad


@operator("EnsureDense", gradient=_dense_gradient)
def _ensure_dense(x: Value) -> Value:
    """`x`, whose gradient is made dense if it comes sparse."""
    return x
