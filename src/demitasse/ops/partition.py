"""`dynamic_partition` and `dynamic_stitch`: gathers, between a split and its inverse."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import arrays_of, integer
from demitasse.ir.dtypes import INT64, real, require_integers
from demitasse.ir.primitive import Array, ArrayLike, Indices
from demitasse.ir.ragged import Grouping, IndexBounds, Ragged
from demitasse.ops.elementwise import common_dtype
from demitasse.ops.reductions import segment_reduce
from demitasse.ops.registry import op
from demitasse.primitives.pieces import Concatenate, Split
from demitasse.primitives.segments.broadcast import Broadcast
from demitasse.primitives.segments.sorting import CheckRange, LabelRows, SortIds

_MOST_PARTITIONS = 1 << 16


@op
def dynamic_partition(data: ArrayLike, partitions: Indices, num_partitions: int) -> list[Array]:
    """A list of arrays: each holds, in order, the slices of `data` that `partitions` gives it.

    >>> dm.dynamic_partition([10, 20, 30], [1, 0, 1], 2)
    [array([20]), array([10, 30])]

    Args:
        data: An array.
        partitions: The label of each slice, in the shape of the leading axes of `data`.
        num_partitions: At most 65,536.

    Returns:
        That many arrays in the dtype of `data`. Their first axis counts slices.
    """
    data, labels = ir.array(data, "data"), ir.integers(partitions, "partitions")
    if (count := integer(num_partitions, "num_partitions", 1)) > _MOST_PARTITIONS:
        raise BadValue(f"num_partitions is {count}, but must be at most {_MOST_PARTITIONS}")
    data = _as_rows(data, labels, "data", "partitions")
    link = IndexBounds("partitions", count, None, "num_partitions is {bound}")
    ir.apply(CheckRange(link), (labels,))
    rows = data.shape[0]
    ragged = Ragged((rows,), 0, 1, Grouping("ids", count))
    offsets, order = ir.apply(SortIds(ragged), (ir.reshape(labels, [rows]),))
    (ordered,) = ir.apply(Broadcast(Grouping("ids", rows), 0), (data, order, None, None))
    bounds = ir.read_sizes(offsets)
    if ir.tracer().has_unknowns and not ir.tracer().is_abstract:  # Guesses must add up too.
        bounds = [rows * number // count for number in range(count + 1)]
    sizes = [None] * count if bounds[0] is None else [b - a for a, b in itertools.pairwise(bounds)]
    return list(ir.apply(Split(tuple(sizes), (ordered.dtype,) * count), (ordered,)))


@op
def dynamic_stitch(indices: Sequence[Indices], data: Sequence[ArrayLike]) -> Array:
    """Merge arrays into one: `result[indices[m][j]] = data[m][j]`.

    >>> dm.dynamic_stitch([[1], [0, 3]], [[20], [10, 30]])
    array([10, 20,  0, 30])

    The last write to a row wins, and a row that none reaches is 0.

    Args:
        indices: A list of arrays of row numbers.
        data: As many arrays, whose shapes start with those of `indices` and end alike.

    Returns:
        The rows up to the largest index, in the common dtype of `data`.
    """
    places, pieces = (
        arrays_of(ir.integers, indices, "indices"),
        arrays_of(ir.array, data, "data"),
    )
    if len(places) != len(pieces):
        raise BadValue(f"indices has {len(places)} arrays, but data has {len(pieces)}")
    dtype, rows, targets = common_dtype(pieces), [], []
    for (name, piece), (index_name, index) in zip(pieces.items(), places.items(), strict=True):
        rows.append(_as_rows(piece, index, name, index_name))
        if (shape := rows[-1].shape[1:]) != (first := rows[0].shape[1:]):
            raise BadValue(f"{name} has slices of shape {shape}, but data[0] has {first}")
        ir.apply(CheckRange(IndexBounds(index_name, 1 << 62, None, "that is too large")), (index,))
        targets.append(ir.reshape(index, rows[-1].shape[:1]))
    (joined,), (ids,) = (
        ir.apply(Concatenate(dtype), rows),
        ir.apply(Concatenate(INT64), targets),
    )
    each_alone = Ragged(ids.shape, 0, 1, Grouping("even", ids.shape[0]))
    (numbers,) = ir.apply(LabelRows(each_alone), (None, None))
    last = segment_reduce(numbers, "max", ids=ids, fill_value=-1)
    grouping = Grouping("ids", joined.shape[0], ignore_id=-1)
    return ir.apply(Broadcast(grouping, 0), (joined, last, None, None))[0]


def _as_rows(data: Array, index: Array, name: str, index_name: str) -> Array:
    real(data.dtype, name)
    require_integers(index.dtype, index_name)
    rank = len(index.shape)
    if data.shape[:rank] != index.shape:
        rule = f"must start with that of {index_name}, {index.shape}"
        raise BadValue(f"{name} has shape {data.shape}, but {rule}")
    return ir.reshape(data, [math.prod(index.shape), *data.shape[rank:]])
