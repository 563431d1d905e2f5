"""`top_k`."""

from __future__ import annotations

from demitasse import ir
from demitasse.ir.arguments import flag, integer
from demitasse.ir.primitive import Array, ArrayLike, Count
from demitasse.ops.registry import op
from demitasse.primitives.top_k import TopK


@op(batching="axis")
def top_k(x: ArrayLike, k: Count, *, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The `k` largest values along an axis, or the smallest, and their indices, best first.

    >>> dm.top_k([2, 7, 1, 7], 3)
    (array([7, 7, 2]), array([1, 3, 0]))

    NaN ranks above +inf, and the first of equals wins.

    Args:
        x: An array.
        k: At most the size of the axis.
        axis: The one to search along.
        largest: If false, take the smallest.

    Returns:
        Values in the dtype of `x` and int64 indices, both like `x` with size `k` along `axis`.
    """
    primitive = TopK(integer(k, "k", 0), integer(axis, "axis"), flag(largest, "largest"))
    values, indices = ir.apply(primitive, (ir.array(x, "x"),))
    return values, indices
