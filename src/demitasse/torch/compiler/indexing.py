"""ATen's gathers and scatters. Those that move whole slices are the ones that fuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse import ir
from demitasse.ir.dtypes import INT64
from demitasse.ir.ragged import Grouping
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.movement import resized, take, wrapped_index
from demitasse.ops.reductions import segment_reduce
from demitasse.primitives.segments.softmax import Softmax
from demitasse.torch.compiler.pointwise import computed
from demitasse.torch.compiler.table import Kind, aten, is_surely


def is_line(index: Any, dim: int, full: Any, *, along: bool = True) -> bool:
    """Whether an index is one line along `dim`, expanded to the other sizes of a tensor."""
    if not index.ndim == full.ndim > 0:
        return False
    return all(
        (not along or is_surely(size == whole))
        if axis == dim % index.ndim
        else is_surely(size == whole) and (is_surely(step == 0) or is_surely(size == 1))
        for axis, (size, step, whole) in enumerate(
            zip(index.shape, index.stride(), full.shape, strict=True)
        )
    )


def _line(index: Value, dim: int) -> Value:
    for axis in reversed(range(index.ndim)):
        index = index if axis == dim else index.picked(axis, 0)
    return index


class _Wrapped(dict[Any, Value]):
    """So that gathers by one index are seen to be."""


def _wrapped(index: Value, size: int) -> Value:
    known, key = ir.tracer().memo(_Wrapped), (index.elements, getattr(size, "terms", size))
    if key not in known:
        known[key] = computed(wrapped_index, index, size, dtype=INT64)
    return known[key]


def _only(indices: Sequence[Any]) -> Any:
    """The axis and the index, if there is just one and it holds integers."""
    given = [(axis, x) for axis, x in enumerate(indices) if x is not None]
    return given[0] if len(given) == 1 and "int" in str(given[0][1].dtype) else None


@aten("index_select", kind=Kind.GATHER, covers=lambda x, dim, index: x.ndim and index.ndim)
def _index_select(x: Value, dim: int, index: Value) -> Value:
    return take(x, index, dim % x.ndim)


@aten("gather", kind=Kind.GATHER, covers=lambda x, dim, i, **_: is_line(i, dim, x, along=False))
def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return take(x, _line(index, dim % x.ndim), dim % x.ndim)


@aten("index.Tensor", kind=Kind.GATHER, covers=lambda x, indices: _only(indices))
def _index(x: Value, indices: Sequence[Any]) -> Value:
    axis, index = _only(indices)
    return take(x, _wrapped(index, x.shape[axis]), axis, wrapped=True)


@aten("embedding", kind=Kind.GATHER)
def _embedding(table: Value, index: Value, *options: Any) -> Value:
    return take(table, index)


def _number_in(x: Value) -> Any:
    """The one number that an array repeats, if it is known to."""
    if x.slot in (constants := ir.tracer().graph.constants) and constants[x.slot].array().size == 1:
        return constants[x.slot].array().item()
    return None


def _sums(source: Value, axis: int, ids: Value, count: int, **options: Any) -> Any:
    options |= {"num_segments": count, "axis": axis, "dtype": source.dtype}
    return segment_reduce(source, "sum", ids=ids, **options)


@aten("index_add", covers=lambda x, dim, i, source, **_: x.ndim and i.ndim and _can_add(x, source))
def _index_add(x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Value:
    sums: Value = _sums(source, dim % x.ndim, index, x.shape[dim])
    if _number_in(x) == 0 and alpha == 1:
        return sums
    return computed(lambda x, sums, alpha: x + sums * alpha, x, sums, alpha, dtype=x.dtype)


def _can_add(x: Any, source: Any) -> bool:
    return x.dtype == source.dtype and "bool" not in str(x.dtype)


def _scatters_slices(x: Any, dim: int, index: Any, source: Any) -> bool:
    return (
        is_line(index, dim, source) and is_line(index, dim, x, along=False) and _can_add(x, source)
    )


@aten("scatter_add", covers=_scatters_slices)
def _scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _index_add(x, dim, _line(index, dim % x.ndim), source)


@aten(
    "scatter_reduce.two",
    covers=lambda x, dim, index, source, how, include_self=True: (
        how != "prod" and x.is_floating_point() and _scatters_slices(x, dim, index, source)
    ),
)
def _scatter_reduce(
    x: Value, dim: int, index: Value, source: Value, how: Any, include_self: bool = True
) -> Value:
    axis, how, fill = dim % x.ndim, how.removeprefix("a"), _number_in(x)
    ids, count = _line(index, axis), x.shape[axis]
    options: Any = {"ids": ids, "num_segments": count, "axis": axis}
    if not include_self and fill is not None:
        found: Any = segment_reduce(source, how, fill_value=fill, **options)
        return found  # type: ignore[no-any-return]
    found = segment_reduce(source, "sum" if how == "mean" else how, **options)
    ones = ir.constant(1, x.dtype).broadcast(ids.shape)
    counts = ir.reshape(_sums(ones, 0, ids, count), resized([1] * x.ndim, axis, count))

    def merged(x: Formula, found: Formula, counts: Formula) -> Formula:
        is_reached = f.greater(counts, 0)
        if include_self:
            merge = {"max": f.maximum, "min": f.minimum}.get(how, Formula.__add__)
            found, counts = merge(x, found), counts + 1
        return f.where(is_reached, found / counts if how == "mean" else found, x)

    return computed(merged, x, found, counts, dtype=x.dtype)


def _accumulates_slices(x: Any, indices: Sequence[Any], values: Any, adds: bool = False) -> bool:
    return adds and _can_add(x, values) and _only(indices) is not None


@aten("index_put", covers=_accumulates_slices)
def _index_put(x: Value, indices: Sequence[Any], values: Value, adds: bool) -> Value:
    axis, index = _only(indices)
    values = values.broadcast(resized(x.shape, axis, *index.shape))
    values = ir.reshape(values, resized(x.shape, axis, index.size))
    return _index_add(x, axis, ir.reshape(_wrapped(index, x.shape[axis]), [index.size]), values)


@aten("embedding_dense_backward", covers=lambda *arguments: not arguments[4])
def _embedding_backward(grad: Value, index: Value, count: int, skip: int, _: bool) -> Any:
    rows, ids = ir.reshape(grad, (index.size, grad.shape[-1])), ir.reshape(index, [index.size])
    return _sums(rows, 0, ids, count, ignore_id=None if skip < 0 else skip)


def softmax_by_ids(x: Any, dim: int, ids: Any, totals: Any) -> Any:
    """The softmax over the slices that share an id. `totals` has a slice for each id."""
    peaks = totals.new_full(totals.shape, -float("inf"))
    index = ids.reshape(resized([1] * x.ndim, dim, -1)).expand_as(x)
    shares = (x - peaks.scatter_reduce(dim, index, x, "amax").index_select(dim, ids)).exp()
    return shares / totals.new_zeros(totals.shape).index_add(dim, ids, shares).index_select(
        dim, ids
    )


@aten(softmax_by_ids)
def _softmax_by_ids(x: Value, dim: int, ids: Value, totals: Value) -> Any:
    grouping = Grouping("ids", totals.shape[dim])
    primitive = Softmax(grouping, dim, log=False, masks=False, limits=False)
    return ir.apply(primitive, (x, ids, None, None))[0]
