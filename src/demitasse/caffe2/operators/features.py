"""Features

One-hot rows, buckets and other encodings of a model's inputs. A bucket includes its upper boundary.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import (
    column,
    converted_to,
    fitted,
    flattened,
    holding,
    indicator,
    of_one_dtype,
    one_integer,
    pullback,
    with_rank,
)
from demitasse.caffe2.operators.indexing import assigned, flat_places, require_below
from demitasse.caffe2.operators.lengths import vector_of_integers
from demitasse.caffe2.runtime import tensors
from demitasse.caffe2.runtime.arguments import Ints, is_list
from demitasse.caffe2.runtime.backward import Backward, stops, through
from demitasse.caffe2.runtime.fitting import in_dtype
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.arguments import bounded, integer
from demitasse.ir.dtypes import FLOAT32, INT32, INT64, NumPyArray, floating, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import evaluated, pointwise
from demitasse.ops.lengths import row_labels
from demitasse.ops.movement import concatenate, full, take
from demitasse.ops.reductions import segment_reduce
from demitasse.ops.series import arange


def _is_same(a: Formula, b: Formula) -> Formula:
    return indicator(f.same(a, b))


def _is_above(a: Formula, b: Formula) -> Formula:
    return indicator(f.greater(a, b))


@operator("OneHot", gradient=stops)
def _one_hot(indices: Value, count: Value) -> Any:
    """For each index, a float32 row of `count` zeros with a 1 at that place."""
    vector_of_integers(indices, "indices")
    require_below(indices, width := integer(one_integer(count, "count"), "count", 0))
    return pointwise(_is_same, {"indices": column(indices), "places": arange(width)}, FLOAT32)


def _cells(lengths: Value, indices: Value, width: int) -> Value:
    """The places in a matrix of entries that are listed row by row."""
    vector_of_integers(lengths)
    vector_of_integers(indices, "indices")
    require_below(indices, width)
    return flat_places(row_labels(lengths, indices.size, subject="indices"), indices, width)


@operator("SegmentOneHot", gradient=stops)
def _many_hot(lengths: Value, indices: Value, count: Value) -> Value:
    """For each segment, a float32 row of `count` zeros with a 1 at each of its indices."""
    ones = full(ir.constant(1, FLOAT32), indices.shape)
    return _to_dense(lengths, indices, ones, dense_last_dim=one_integer(count, "count"))


@operator("BatchSparseToDense", gradient=through("BatchDenseToSparse", "lengths indices dy", "dx"))
def _to_dense(
    lengths: Value,
    indices: Value,
    x: Value,
    like: Value | None = None,
    *,
    dense_last_dim: int = -1,
    default_value: float = 0.0,
) -> Value:
    """A row for each segment, with `x` at its indices, which must be distinct within it."""
    if like is not None:
        with_rank(like, "like", 2, 2)
        if dense_last_dim not in (-1, like.shape[1]):
            raise BadValue(f"dense_last_dim is {dense_last_dim}, but like has shape {like.shape}")
    width = like.shape[1] if like else integer(dense_last_dim, "dense_last_dim", 0)
    blank = full(
        ir.constant(in_dtype(default_value, x.dtype, "default_value")), (lengths.size, width)
    )
    return assigned(blank, _cells(lengths, indices, width), fitted(x, indices.shape, "x"))


@operator(
    "BatchDenseToSparse",
    gradient=through("BatchSparseToDense", "lengths indices dy x", inherits=False),
)
def _to_sparse(lengths: Value, indices: Value, x: Value) -> Value:
    """The inverse of `BatchSparseToDense`."""
    if x.ndim != 2 or x.shape[0] != lengths.size:
        raise BadValue(f"x has shape {x.shape}, but must be a matrix with a row for each length")
    return take(flattened(x), _cells(lengths, indices, x.shape[1]))


def _against(x: Value, lengths: Value, values: Value) -> dict[str, Value]:
    """Each column of `x` beside each value of its own segment."""
    with_rank(x, "x", 2, 2)
    columns = row_labels(holding(lengths, x.shape[1:], "lengths"), values.size, subject="values")
    return {"x": take(x, columns, 1), "values": flattened(values)}


@operator("BatchOneHot", gradient=stops)
def _batch_one_hot(x: Value, lengths: Value, values: Value) -> Any:
    """For each column of `x` and each value of that column's segment, whether they are equal."""
    return evaluated(_is_same, **_against(x, lengths, values))


def _counted(formula: Callable[..., Formula], x: Value, lengths: Value, values: Value) -> Value:
    terms = pointwise(formula, _against(x, lengths, values), INT32)
    counts: Value = segment_reduce(terms, lengths=flattened(lengths), axis=1, dtype=INT32)
    return counts


@operator("BatchBucketize", "ids", gradient=stops)
def _batch_buckets(x: Value, indices: Value, boundaries: Value, lengths: Value) -> Value:
    """The buckets of some columns of `x`, each of which has a segment of the boundaries."""
    with_rank(x, "x", 2, 2)
    return _counted(_is_above, take(x, flattened(indices), 1), lengths, boundaries)


@operator("BatchBucketOneHot", gradient=stops)
def _bucket_one_hot(x: Value, lengths: Value, boundaries: Value) -> Any:
    """One-hot buckets of all columns, side by side. Among equal boundaries, the middle counts."""
    twice = _counted(lambda x, b: _is_above(x, b) * 2 + _is_same(x, b), x, lengths, boundaries)
    sizes = evaluated(lambda n: n + 1, lengths=flattened(lengths))
    width = boundaries.size + lengths.size
    terms = {"twice": take(twice, row_labels(sizes, width), 1)}
    terms["places"] = row_labels(sizes, width, within=True)
    return pointwise(lambda n, at: _is_same(n, at * 2) + _is_same(n, at * 2 + 1), terms, FLOAT32)


def edges_passed(x: Value, given: Any, name: str, with_equal: bool = False) -> Value:
    """How many numbers of a sorted argument lie below each element, by bisection."""
    edges = in_dtype(given, FLOAT32, name)
    if edges.ndim != 1 or np.isnan(edges).any() or (edges[1:] < edges[:-1]).any():
        raise BadValue(f"{name} must be a sorted list of numbers")

    def advanced(count: Formula, step: Formula, x: Formula, edge: Formula) -> Formula:
        tie = f.where(f.is_nan(x), 0, _is_same(x, edge)) if with_equal else f.ZERO
        return count + step * (_is_above(x, edge) + tie)

    rounds, count = edges.size.bit_length(), ir.constant(0, INT32)
    table = ir.constant(np.pad(edges, (0, 2**rounds - edges.size), constant_values=np.nan))
    for step in (2**n for n in reversed(range(rounds))):
        edge = take(ir.narrow(table, 0, step - 1, table.size), count)
        terms = {"count": count, "step": ir.constant(step, INT32), "x": x, "edge": edge}
        count = pointwise(advanced, terms, INT32)
    return count.broadcast(x.shape)


@operator("Bucketize", "ids", gradient=stops)
def _buckets(x: Value, *, boundaries: Any) -> Value:
    """How many of the sorted `boundaries` lie below each element, as int32."""
    return edges_passed(x, boundaries, "boundaries")


@operator("BatchBoxCox")
def _box_cox(x: Value, power: Value, shift: Value) -> Any:
    """`((x + shift)^power - 1) / power` by columns, or the logarithm for a power of 0.

    The base is at least 1e-6.
    """
    with_rank(x, "x", 1)
    floating(x.dtype, "x")

    def transform(x: Formula, power: Formula, shift: Formula) -> Formula:
        logarithm = f.log(f.maximum(x + shift, 1e-6))
        return f.where(f.same(power, 0), logarithm, f.expm1(power * logarithm) / power)

    power, shift = holding(power, x.shape[1:], "power"), holding(shift, x.shape[1:], "shift")
    return evaluated(transform, x=x, power=power, shift=shift)


@operator("SinusoidPositionEncoding", gradient=stops)
def _sinusoids(
    places: Value, *, embedding_size: int = 100, alpha: float = 10000.0, amplitude: float = 1.0
) -> Any:
    """A new last axis: at `i`, the sine of `place / alpha^(i / size)`, at odd `i` the cosine."""
    require_integers(places.dtype, "places")
    size = integer(embedding_size, "embedding_size", 0)
    decay = -math.log(bounded(alpha, "alpha", math.ulp(0))) / max(size, 1)
    rates = evaluated(lambda i, decay: f.exp(i * decay), i=arange(size, dtype=FLOAT32), decay=decay)

    def wave(rate: Formula, i: Formula, place: Formula, height: Formula) -> Formula:
        is_even = f.same(f.floor(i * 0.5) * 2, i)
        return f.where(is_even, f.sin(place * rate), f.cos(place * rate)) * height

    places = ir.reshape(converted_to(places, FLOAT32), (*places.shape, 1))
    return evaluated(wave, rates=rates, i=arange(size, dtype=FLOAT32), at=places, height=amplitude)


# Looking values up


def _last_places(keys: NumPyArray, queries: NumPyArray, missing: int = -1) -> NumPyArray:
    if not keys.size:
        return np.full(queries.shape, missing)
    order = np.argsort(keys, kind="stable")
    places = order[np.searchsorted(keys[order], queries, "right") - 1]
    return np.where(keys[places] == queries, places, missing)


@operator("Find", "places", gradient=stops)
def _find(keys: Value, queries: Value, *, missing_value: int = -1) -> Value:
    """The last place of each query among the keys."""
    require_integers(keys.dtype, "keys")
    of_one_dtype(keys=keys, queries=queries)
    in_dtype(missing_value, keys.dtype, "missing_value")
    given = [flattened(keys), queries]
    return ir.host(partial(_last_places, missing=missing_value), given, queries.shape, keys.dtype)


@operator("IsMemberOf", gradient=stops)
def _is_member(x: Value, *, value: Any = (), dtype: Any = None) -> Value:
    """Whether each element is in the list `value`."""
    if not is_list(value) or any(isinstance(each, bytes) != x.dtype.hasobject for each in value):
        raise BadType(f"value must be a list of {'strings' if x.dtype.hasobject else 'numbers'}")
    members = tensors.strings(value, (len(value),)) if x.dtype.hasobject else np.array(value)
    return ir.host(lambda x: np.isin(x, members), [x], x.shape, bool)


class Selection(NamedTuple):
    mask: Ints
    return_presence_mask: bool = False
    max_skipped_indices: int = 50

    def sources(self, indices: Value, lengths: Value | None) -> Value:
        """For each segment and each id of the mask, its last place in `indices`, or -1."""
        vector_of_integers(indices, "indices")
        if len(set(self.mask)) != len(self.mask) or min(self.mask, default=0) < 0:
            raise BadValue(f"mask is {brief(self.mask)}, but must hold distinct ids from 0 up")

        def places(ids: NumPyArray, segments: NumPyArray, shape: tuple[int, ...]) -> NumPyArray:
            if (skipped := np.count_nonzero(ids < 0)) > self.max_skipped_indices:
                raise BadValue(f"{skipped} indices are negative, beyond max_skipped_indices")
            columns, found = _last_places(np.array(self.mask), ids), np.full(shape, -1)
            (kept,) = np.nonzero(columns >= 0)
            np.maximum.at(found, (segments[kept], columns[kept]), kept)
            return found

        each = lengths or ir.constant([indices.size], INT64)
        vector_of_integers(each)
        segments, shape = (
            row_labels(each, indices.size, subject="indices"),
            (each.size, len(self.mask)),
        )
        found = ir.host(places, [indices, segments], shape, INT64, sizes=[shape])
        return found if lengths else flattened(found)


def _masked_gradient(backward: Backward) -> None:
    backward.emit("SparseToDenseMaskGradient", "indices dy lengths", "dx")
    if backward.wants("default"):  # It gets what `x` does not.
        (dy,), step = backward.blobs("dy"), backward.step
        total = step("ReduceFrontSum", dy, num_reduce_dim=1 + backward.has("lengths"))
        backward.give("default", step("Sub", total, step("ReduceFrontSum", backward.found[1])))


@operator("SparseToDenseMask", "y mask?", gradient=_masked_gradient)
def _masked(
    indices: Value, x: Value, default: Value, lengths: Value | None = None, *, selection: Selection
) -> list[Value]:
    """For each segment and each id in `mask`, the last row of `x` with that index, or `default`."""
    of_one_dtype(x=x, default=default)
    if x.shape[:1] != indices.shape:
        raise BadValue(f"x has shape {x.shape}, but indices has shape {indices.shape}")
    sources = selection.sources(indices, lengths)
    rows = concatenate([holding(default, (1, *x.shape[1:]), "default"), x], 0)
    is_present = pointwise(lambda at: _is_above(at, f.term(-1)), {"at": sources}, np.dtype(bool))
    return [take(rows, evaluated(lambda at: at + 1, at=sources)), is_present]


@operator("SparseToDenseMaskGradient", "dx")
def _masked_slopes(
    indices: Value, dy: Value, lengths: Value | None = None, *, selection: Selection
) -> list[Value]:
    sources = selection.sources(indices, lengths)
    x = ir.placeholder((indices.size, *dy.shape[sources.ndim :]), dy.dtype)
    return pullback(lambda x: take(x, sources, skip=-1), dy, x=x)
