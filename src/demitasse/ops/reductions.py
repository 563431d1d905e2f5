"""The public spellings of `Reduce`."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias, get_args

from numpy.typing import DTypeLike

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import (
    bounded,
    choice,
    flag,
    integer,
    plural,
    result_dtype,
    scalar,
)
from demitasse.ir.containers import PackedTable, Packing, SortedSegments
from demitasse.ir.dtypes import DType
from demitasse.ir.numbers import pinned
from demitasse.ir.primitive import Array, ArrayLike, Arrays, Count, Indices, Table
from demitasse.ir.ragged import WHOLE, Grouping
from demitasse.ir.spec import Spec
from demitasse.ops.grouping import group
from demitasse.ops.registry import op
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.segments.reductions import TIES, ReducerOptions, Ties

Reducer: TypeAlias = Literal[
    "sum", "mean", "max", "min", "prod", "logsumexp", "logmeanexp", "var", "std", "argmax",
    "argmin", "count",
]  # fmt: skip


@op(batching="axis")
def segment_reduce(
    data: Table,
    reduce: Reducer = "sum",
    *,
    lengths: Indices | None = None,
    offsets: Indices | None = None,
    ids: Indices | None = None,
    segments: SortedSegments | None = None,
    num_segments: Count | None = None,
    indices: Indices | None = None,
    weights: ArrayLike | None = None,
    axis: int = 0,
    fill_value: float | None = None,
    padding_idx: int | None = None,
    ignore_id: int | None = None,
    ddof: float = 0,
    ties: Ties = "first",
    sparse_grad: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce the rows of each segment to one row.

    >>> dm.segment_reduce([2.0, 4, 3, 1, 2, 10], "mean", lengths=[2, 3, 1])
    array([ 3.,  2., 10.])

    Args:
        data: An array, or `QuantizedRows`.
        reduce: sum, mean, max, min, prod, logsumexp, logmeanexp, var, std, argmax, argmin or
            count. The arg reducers give positions among all the reduced rows.
        lengths: The number of rows in each segment. Give exactly one of this and the next three.
        offsets: Where each segment starts, and then the number of rows.
        ids: The segment of each row, in any order.
        segments: A `Segments`, checked and sorted beforehand.
        num_segments: By default, the largest of `ids` plus one.
        indices: Reduce the rows `data[indices]`, without building them.
        weights: For sum and mean. One for each row, or of the rank of `data` with sizes of 1
            to broadcast. A weighted mean divides by the sum of the weights.
        axis: The axis of `data` that counts rows.
        fill_value: The result for an empty segment. By default 0, but 1 for prod, -inf for the
            log reducers, -1 for the arg reducers and NaN for var and std.
        padding_idx: Skip the rows whose index is this.
        ignore_id: Skip the rows whose id is this.
        ddof: var and std divide by the count less this.
        ties: Who gets the gradient of max and min among equals: first, split or all.
        sparse_grad: Give the gradient of a gathered table as `SparseRows`.
        dtype: That of the result. By default, what NumPy gives for the same reduction.
        out: An array of the result's shape and dtype to write to.

    Returns:
        `data` with one row for each segment along `axis`, in `dtype`.
    """
    grouping, arrays = group(lengths, offsets, ids, segments, num_segments, ignore_id)
    if indices is not None:
        indices = ir.integers(indices, "indices")
    if weights is not None:
        weights = ir.array(weights, "weights")
    data, packing = _table(data, "data")
    gathering = padding_idx, sparse_grad, indices is not None
    options = reduce, ddof, ties, fill_value, dtype
    primitive = _operator(grouping, axis, 1, "data", packing, *gathering, *options)
    return ir.apply(primitive, (data, weights, *arrays, indices), out)[0]


@op(batching="axis")
def embedding_bag(
    table: Table,
    indices: Indices,
    reduce: Reducer,
    *,
    lengths: Indices | None = None,
    offsets: Indices | None = None,
    ids: Indices | None = None,
    segments: SortedSegments | None = None,
    num_segments: Count | None = None,
    weights: ArrayLike | None = None,
    axis: int = 0,
    fill_value: float | None = None,
    padding_idx: int | None = None,
    ignore_id: int | None = None,
    ddof: float = 0,
    ties: Ties = "first",
    sparse_grad: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce the rows `table[indices]` bag by bag, without building them.

    >>> dm.embedding_bag([[1.0, 2], [3, 4], [5, 6]], [[0, 2], [1, 1]], "sum")
    array([[6., 8.],
           [6., 8.]])

    This is `segment_reduce` with `indices`. `reduce` has no default, as PyTorch's is mean and
    Caffe2's is sum.

    Args:
        table: An array, or `QuantizedRows`.
        indices: The rows to gather. Of shape `[batch, bag]`, they need no segments, and `weights`
            may then have that shape too.
        ...: As in `segment_reduce`.

    Returns:
        `table` with one row for each bag along `axis`, in `dtype`.
    """
    primitive, inputs = bag_of(
        table, indices, reduce, lengths, offsets, ids, segments, num_segments, weights, axis,
        fill_value, padding_idx, ignore_id, ddof, ties, sparse_grad, dtype,
    )  # fmt: skip
    return ir.apply(primitive, inputs, out)[0]


def bag_of(
    table: Any,
    indices: Any,
    reduce: Any,
    lengths: Any = None,
    offsets: Any = None,
    ids: Any = None,
    segments: Any = None,
    num_segments: Any = None,
    weights: Any = None,
    axis: Any = 0,
    fill_value: Any = None,
    padding_idx: Any = None,
    ignore_id: Any = None,
    ddof: Any = 0,
    ties: Any = "first",
    sparse_grad: Any = False,
    dtype: Any = None,
) -> tuple[Reduce, Arrays]:
    """The primitive and the inputs of an `embedding_bag`. The table may be a `Spec`."""
    indices = ir.integers(indices, "indices")
    if weights is not None:
        weights = ir.array(weights, "weights")
    shape = indices.shape
    if len(shape) == 2 and lengths is offsets is ids is segments is None and ignore_id is None:
        if num_segments is not None and integer(num_segments, "num_segments") != shape[0]:
            bags = plural(shape[0], "bag")
            raise BadValue(f"num_segments is {num_segments}, but indices holds {bags}")
        grouping, arrays = Grouping("even", shape[0]), (None, None, None)
        if weights is not None and len(weights.shape) == 2:
            if weights.shape != shape:
                raise BadValue(f"weights has shape {weights.shape}, but indices has shape {shape}")
            weights = ir.reshape(weights, [shape[0] * shape[1]])
    else:
        grouping, arrays = group(lengths, offsets, ids, segments, num_segments, ignore_id)
    table, packing = (table, None) if type(table) is Spec else _table(table, "table")
    options = reduce, ddof, ties, fill_value, dtype
    primitive = _operator(
        grouping, axis, 1, "table", packing, padding_idx, sparse_grad, True, *options
    )
    return primitive, (table, weights, *arrays, indices)


@op
def reduce_front(
    x: ArrayLike,
    reduce: Reducer = "sum",
    *,
    num_dims: int = 1,
    lengths: Indices | None = None,
    weights: ArrayLike | None = None,
    fill_value: float | None = None,
    ddof: float = 0,
    ties: Ties = "first",
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce the first `num_dims` axes.

    >>> dm.reduce_front([[1, 2], [3, 4], [5, 6]], lengths=[3, 1])
    array([9, 2])

    Args:
        x: An array. Its reduced axes count as one axis of rows.
        num_dims: From 0 to the rank of `x`.
        lengths: Needs `num_dims=1`. It has an entry for each element of the result, and limits
            that element to its first so many terms.
        ...: As in `segment_reduce`.

    Returns:
        An array with the other axes of `x`, in `dtype`.
    """
    x = ir.array(x, "x")
    primitive = _over(WHOLE, 0, _span(num_dims, x), reduce, ddof, ties, fill_value, dtype)
    return _apply(primitive, x, weights, lengths, out)


@op
def reduce_back(
    x: ArrayLike,
    reduce: Reducer = "sum",
    *,
    num_dims: int = 1,
    lengths: Indices | None = None,
    weights: ArrayLike | None = None,
    fill_value: float | None = None,
    ddof: float = 0,
    ties: Ties = "first",
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce the last `num_dims` axes.

    >>> dm.reduce_back([[1, 7, 2], [3, 4, 9]], "max", lengths=[3, 2])
    array([7, 4])

    Args:
        ...: As in `reduce_front`.

    Returns:
        An array with the other axes of `x`, in `dtype`.
    """
    x = ir.array(x, "x")
    span = _span(num_dims, x)
    primitive = _over(WHOLE, len(x.shape) - span, span, reduce, ddof, ties, fill_value, dtype)
    return _apply(primitive, x, weights, lengths, out)


@op
def reduce_padded(
    x: ArrayLike,
    reduce: Reducer = "sum",
    *,
    lengths: Indices,
    weights: ArrayLike | None = None,
    fill_value: float | None = None,
    ddof: float = 0,
    ties: Ties = "first",
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce `[batch, time, ...]` to `[batch, ...]`, over the first `lengths[b]` steps of each.

    >>> dm.reduce_padded([[1.0, 3, 0], [5, 0, 0]], "mean", lengths=[2, 1])
    array([2., 5.])

    Args:
        x: An array. What its padding holds does not matter.
        lengths: One for each item of the batch.
        weights: For sum and mean. One for each step, of shape `[batch, time]`, or of the rank of
            `x` with sizes of 1 to broadcast.
        ...: As in `segment_reduce`.

    Returns:
        `[batch, ...]`, in `dtype`.
    """
    x, lengths = ir.array(x, "x"), ir.integers(lengths, "lengths")
    if (rank := len(x.shape)) < 2:
        raise BadValue(f"x has shape {x.shape}, but must have a batch axis and a time axis")
    if weights is not None:
        weights = ir.array(weights, "weights")
        if rank > 2 and weights.shape == x.shape[:2]:
            weights = ir.reshape(weights, [*weights.shape, *[1] * (rank - 2)])
    primitive = _over(Grouping("padded"), 1, 1, reduce, ddof, ties, fill_value, dtype)
    return ir.apply(primitive, (x, weights, lengths, None, None, None), out)[0]


@op(public=False)
def segment_extreme(
    data: ArrayLike,
    positions: Indices,
    reduce: Reducer,
    *,
    offsets: Indices | None = None,
    ids: Indices | None = None,
    num_segments: Count | None = None,
    axis: int = 0,
) -> Array:
    """A `max` or `min` whose gradient goes to the given `positions`, and so needs no data."""
    grouping, arrays = group(None, offsets, ids, None, num_segments, None)
    data, positions = ir.array(data, "data"), ir.integers(positions, "positions")
    options = choice(reduce, "reduce", ("max", "min")), 0, "first", None, None
    primitive = _operator(grouping, axis, 1, "data", None, None, False, False, *options)
    return ir.apply(primitive, (data, None, *arrays, None, positions))[0]


def over_bags(bags: int, reduce: str, fill: float, dtype: DType) -> Reduce:
    """For other operators: the reduction of `[bags, bag]` indices, of which -1 is skipped."""
    options = reduce, 0, "first", fill, dtype
    return _operator(Grouping("even", bags), 0, 1, "images", None, -1, False, True, *options)


def _apply(primitive: Reduce, x: Array, weights: Any, lengths: Any, out: Any) -> Array:
    weights = None if weights is None else ir.array(weights, "weights")
    lengths = None if lengths is None else ir.integers(lengths, "lengths")
    return ir.apply(primitive, (x, weights, lengths, None, None, None), out)[0]


def _span(num_dims: Any, x: Array) -> int:
    span = integer(num_dims, "num_dims", 0)
    if span > len(x.shape):
        raise BadValue(f"num_dims is {span}, but x has {plural(len(x.shape), 'axis', 'axes')}")
    return span


def _table(data: Any, name: str) -> tuple[Array, Packing | None]:
    if isinstance(data, PackedTable):
        return ir.integers(data._bytes, name), data._packing
    return ir.array(data, name), None


def _over(grouping: Grouping, axis: int, span: int, *options: Any) -> Reduce:
    return _operator(grouping, axis, span, "x", None, None, False, False, *options)


def _operator(
    grouping: Grouping,
    axis: Any,
    span: int,
    name: str,
    packing: Packing | None,
    padding_idx: Any,
    sparse_grad: Any,
    gathers: bool,
    reduce: Any,
    ddof: Any,
    ties: Any,
    fill: Any,
    dtype: Any,
) -> Reduce:
    """Check the options of any spelling."""
    options = ReducerOptions(
        choice(reduce, "reduce", get_args(Reducer)),
        pinned(bounded(ddof, "ddof", 0)),
        choice(ties, "ties", TIES),
    )
    if fill is not None and isinstance(fill := pinned(scalar(fill, "fill_value")), float):
        fill = fill.hex()
    padding_idx = None if padding_idx is None else integer(padding_idx, "padding_idx")
    sparse_grad = flag(sparse_grad, "sparse_grad")
    if not gathers and (sparse_grad or padding_idx is not None):
        given = "sparse_grad is True" if sparse_grad else f"padding_idx is {padding_idx}"
        raise BadValue(f"{given}, but goes only with indices")
    axis, dtype = integer(axis, "axis"), None if dtype is None else result_dtype(dtype)
    return Reduce(
        options, grouping, axis, span, fill, dtype, name, packing, padding_idx, sparse_grad
    )
