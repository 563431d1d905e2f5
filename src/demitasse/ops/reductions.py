"""The public spellings of `Reduce`."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from demitasse.errors import BadValue
from demitasse.ir.arguments import (
    bounded,
    choice,
    flag,
    integer,
    plural,
    remembered,
    result_dtype,
    scalar,
)
from demitasse.ir.containers import PackedTable, Packing, SortedSegments
from demitasse.ir.dtypes import DType
from demitasse.ir.primitive import Array, ArrayLike, Front
from demitasse.ir.ragged import WHOLE, Grouping
from demitasse.ops.grouping import group
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.segments.reductions import REDUCTIONS, TIES, Options


def segment_reduce(
    front: Front,
    /,
    data: ArrayLike,
    reduce: str = "sum",
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    ids: ArrayLike | None = None,
    segments: SortedSegments | None = None,
    num_segments: int | None = None,
    indices: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis: int = 0,
    fill_value: float | None = None,
    padding_idx: int | None = None,
    ignore_id: int | None = None,
    ddof: float = 0,
    ties: str = "first",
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
    """
    grouping, arrays = group(front, lengths, offsets, ids, segments, num_segments, ignore_id)
    if indices is not None:
        indices = front.integers(indices, "indices")
    if weights is not None:
        weights = front.array(weights, "weights")
    data, packing = _table(front, data, "data")
    gathering = padding_idx, sparse_grad, indices is not None
    options = reduce, ddof, ties, fill_value, dtype
    op = _operator(grouping, axis, 1, "data", packing, *gathering, *options)
    return front.apply(op, (data, weights, *arrays, indices), out)[0]


def embedding_bag(
    front: Front,
    /,
    table: ArrayLike,
    indices: ArrayLike,
    reduce: str,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    ids: ArrayLike | None = None,
    segments: SortedSegments | None = None,
    num_segments: int | None = None,
    weights: ArrayLike | None = None,
    axis: int = 0,
    fill_value: float | None = None,
    padding_idx: int | None = None,
    ignore_id: int | None = None,
    ddof: float = 0,
    ties: str = "first",
    sparse_grad: bool = False,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce the rows `table[indices]` bag by bag, without building them.

    >>> dm.embedding_bag([[1.0, 2], [3, 4], [5, 6]], [[0, 2], [1, 1]], "sum")
    array([[6., 8.],
           [6., 8.]])

    This is `segment_reduce` with `indices`. `reduce` has no default, as PyTorch's is mean and
    Caffe2's is sum. Indices of shape `[batch, bag]` need no segments, and `weights` may then
    have that shape too.
    """
    indices = front.integers(indices, "indices")
    if weights is not None:
        weights = front.array(weights, "weights")
    shape = indices.shape
    if len(shape) == 2 and lengths is offsets is ids is segments is None and ignore_id is None:
        if num_segments is not None and integer(num_segments, "num_segments") != shape[0]:
            bags = plural(shape[0], "bag")
            raise BadValue(f"num_segments is {num_segments}, but indices holds {bags}")
        grouping, arrays = Grouping("even", shape[0]), (None, None, None)
        if weights is not None and len(weights.shape) == 2:
            if weights.shape != shape:
                raise BadValue(f"weights has shape {weights.shape}, but indices has shape {shape}")
            weights = front.reshape(weights, [shape[0] * shape[1]])
    else:
        grouping, arrays = group(front, lengths, offsets, ids, segments, num_segments, ignore_id)
    table, packing = _table(front, table, "table")
    options = reduce, ddof, ties, fill_value, dtype
    op = _operator(grouping, axis, 1, "table", packing, padding_idx, sparse_grad, True, *options)
    return front.apply(op, (table, weights, *arrays, indices), out)[0]


def reduce_front(
    front: Front,
    /,
    x: ArrayLike,
    reduce: str = "sum",
    *,
    num_dims: int = 1,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    fill_value: float | None = None,
    ddof: float = 0,
    ties: str = "first",
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce the first `num_dims` axes.

    >>> dm.reduce_front([[1, 2], [3, 4], [5, 6]], lengths=[3, 1])
    array([9, 2])

    `lengths` needs `num_dims=1`. It has an entry for each element of the result, and limits
    that element to its first so many terms. The rest is as in `segment_reduce`, with the
    reduced axes counted as one.
    """
    x = front.array(x, "x")
    op = _over(WHOLE, 0, _span(num_dims, x), reduce, ddof, ties, fill_value, dtype)
    return _apply(front, op, x, weights, lengths, out)


def reduce_back(
    front: Front,
    /,
    x: ArrayLike,
    reduce: str = "sum",
    *,
    num_dims: int = 1,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    fill_value: float | None = None,
    ddof: float = 0,
    ties: str = "first",
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce the last `num_dims` axes. The arguments are those of `reduce_front`.

    >>> dm.reduce_back([[1, 7, 2], [3, 4, 9]], "max", lengths=[3, 2])
    array([7, 4])
    """
    x = front.array(x, "x")
    span = _span(num_dims, x)
    op = _over(WHOLE, len(x.shape) - span, span, reduce, ddof, ties, fill_value, dtype)
    return _apply(front, op, x, weights, lengths, out)


def reduce_padded(
    front: Front,
    /,
    x: ArrayLike,
    reduce: str = "sum",
    *,
    lengths: ArrayLike,
    weights: ArrayLike | None = None,
    fill_value: float | None = None,
    ddof: float = 0,
    ties: str = "first",
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Array:
    """Reduce `[batch, time, ...]` to `[batch, ...]`, over the first `lengths[b]` steps of each.

    >>> dm.reduce_padded([[1.0, 3, 0], [5, 0, 0]], "mean", lengths=[2, 1])
    array([2., 5.])

    What the padding holds does not matter. `weights` may also have shape `[batch, time]`. The
    rest is as in `segment_reduce`.
    """
    x, lengths = front.array(x, "x"), front.integers(lengths, "lengths")
    if (rank := len(x.shape)) < 2:
        raise BadValue(f"x has shape {x.shape}, but must have a batch axis and a time axis")
    if weights is not None:
        weights = front.array(weights, "weights")
        if rank > 2 and weights.shape == x.shape[:2]:
            weights = front.reshape(weights, [*weights.shape, *[1] * (rank - 2)])
    op = _over(Grouping("padded"), 1, 1, reduce, ddof, ties, fill_value, dtype)
    return front.apply(op, (x, weights, lengths, None, None, None), out)[0]


def segment_extreme(
    front: Front,
    /,
    data: ArrayLike,
    positions: ArrayLike,
    reduce: str,
    *,
    offsets: ArrayLike | None = None,
    ids: ArrayLike | None = None,
    num_segments: int | None = None,
    axis: int = 0,
) -> Array:
    """A `max` or `min` whose gradient goes to the given `positions`, and so needs no data."""
    grouping, arrays = group(front, None, offsets, ids, None, num_segments, None)
    data, positions = front.array(data, "data"), front.integers(positions, "positions")
    options = choice(reduce, "reduce", ("max", "min")), 0, "first", None, None
    op = _operator(grouping, axis, 1, "data", None, None, False, False, *options)
    return front.apply(op, (data, None, *arrays, None, positions))[0]


def over_bags(bags: int, reduce: str, fill: float, dtype: DType) -> Reduce:
    """For other operators: the reduction of `[bags, bag]` indices, of which -1 is skipped."""
    options = reduce, 0, "first", fill, dtype
    return _operator(Grouping("even", bags), 0, 1, "images", None, -1, False, True, *options)


def _apply(front: Front, op: Reduce, x: Array, weights: Any, lengths: Any, out: Any) -> Array:
    weights = None if weights is None else front.array(weights, "weights")
    lengths = None if lengths is None else front.integers(lengths, "lengths")
    return front.apply(op, (x, weights, lengths, None, None, None), out)[0]


def _span(num_dims: Any, x: Array) -> int:
    span = integer(num_dims, "num_dims", 0)
    if span > len(x.shape):
        raise BadValue(f"num_dims is {span}, but x has {plural(len(x.shape), 'axis', 'axes')}")
    return span


def _table(front: Front, data: Any, name: str) -> tuple[Array, Packing | None]:
    if isinstance(data, PackedTable):
        return front.integers(data._bytes, name), data._packing
    return front.array(data, name), None


def _over(grouping: Grouping, axis: int, span: int, *options: Any) -> Reduce:
    return _operator(grouping, axis, span, "x", None, None, False, False, *options)


@remembered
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
    options = Options(
        choice(reduce, "reduce", REDUCTIONS), bounded(ddof, "ddof", 0), choice(ties, "ties", TIES)
    )
    if fill is not None and isinstance(fill := scalar(fill, "fill_value"), float):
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
