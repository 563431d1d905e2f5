"""`attention`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from demitasse import ir
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import bounded, flag
from demitasse.ir.dtypes import FLOAT64, DType, dtype_of, inexact, is_float, working
from demitasse.ir.primitive import Array, ArrayLike, Arrays
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import broadcast_shapes, common_dtype, of_rank, parameter, pointwise
from demitasse.ops.registry import op
from demitasse.primitives.attention import Attention


@op(autocast="narrow")
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`softmax(scale * query @ key.T + mask) @ value`. On a CPU, memory is linear in the lengths.

    >>> dm.attention([[0.0], [0]], [[1.0], [2]], [[10.0], [20]], causal=True).tolist()
    [[10.0], [15.0]]

    Args:
        query: `[..., heads, queries, features]`. The axes before the last two broadcast, and may be
            absent.
        key, value: `[..., heads, keys, features]`. They may have fewer heads than `query`, each of
            which then serves a group of consecutive ones. `value` may have other features.
        mask: Broadcasts to `[..., heads, queries, keys]`. Bools say which keys a query sees, and
            floats are added to the scores.
        causal: Each query sees no later key. The last query is level with the last key, so earlier
            keys may come from a cache.
        scale: By default, one over the root of the number of features.

    Returns:
        `[..., heads, queries, features of value]`, in the common dtype of the first three arrays,
        or float64 if that is an integer. A query that sees no key gives 0.
    """
    given = {"query": query, "key": key, "value": value}
    q, k, v = (ir.array(x, name) for name, x in given.items())
    exact = dtype_of(working(inexact(common_dtype({"query": q, "key": k, "value": v}))))
    operands = [
        usual_scale(q, exact)
        if scale is None
        else parameter(bounded(scale, "scale"), "scale", exact)
    ]
    masks = [] if mask is None else [ir.array(mask, "mask")]

    def score(dots: Formula, scale: Formula, *given: Formula) -> Formula:
        return masked(dots * scale, given[0], masks[0]) if given else dots * scale

    heads = Heads(q, k, v, score, [*operands, *masks])
    return heads.attended(k.shape[-2] - q.shape[-2] if flag(causal, "causal") else None)


def usual_scale(q: Array, dtype: DType) -> Array:
    features = q.shape[-1] if q.shape else 1
    if type(features) is int:
        return parameter(1 / math.sqrt(max(features, 1)), "scale", dtype)
    count = {"features": parameter(features, "features", FLOAT64)}
    return pointwise(lambda x: 1 / f.sqrt(f.maximum(x, 1)), count, dtype)


def masked(scores: Formula, mask: Formula, array: Array) -> Formula:
    if is_float(array.dtype):
        return scores + mask
    if array.dtype.kind != "b":
        raise BadType(f"mask has dtype {array.dtype}, but must hold bools or floats")
    return f.where(f.greater(mask, 0), scores, -math.inf)


class Heads:
    """Checked arrays for `Attention`. Grouped heads take two axes."""

    def __init__(
        self, q: Array, k: Array, v: Array, score: Callable[..., Formula], operands: Arrays
    ) -> None:
        arrays = {"query": q, "key": k, "value": v}
        shapes = ", ".join(f"{name} has shape {tuple(x.shape)}" for name, x in arrays.items())
        if min(len(x.shape) for x in arrays.values()) < 2:
            raise BadValue(f"{shapes}, but each must have two axes or more")
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            raise BadValue(f"{shapes}, but key must have query's features and value's rows")
        rank, dtype = max(len(x.shape) for x in arrays.values()), inexact(common_dtype(arrays))
        q, k, v = of_rank(arrays, rank)
        shared = broadcast_shapes({"key's batch": k.shape[:-2], "value's batch": v.shape[:-2]})
        self._groups = None
        if rank > 2 and 1 < shared[-1] < q.shape[-3] and not q.shape[-3] % shared[-1]:
            self._groups, shared = shared[-1], (*shared[:-1], q.shape[-3])
        batch = broadcast_shapes({"query's batch": q.shape[:-2], "key's batch": shared})
        self.shape = *batch, q.shape[-2], k.shape[-2]
        for x in operands:
            pairs = zip(x.shape[::-1], self.shape[::-1], strict=False)
            if len(x.shape) > rank or any(a != 1 and a != b for a, b in pairs):
                raise BadValue(
                    f"mask has shape {tuple(x.shape)}, but must broadcast to {self.shape}"
                )
        ranked = of_rank({f"mask {n}": x for n, x in enumerate(operands)}, rank)
        self.inputs = [ir.reshape(x, self._split(x.shape)) for x in (q, k, v, *ranked)]
        formula = score(*map(f.operand, range(1 + len(operands))))
        self.primitive = Attention(self._split(self.shape), formula, working(dtype), dtype, "zero")

    def _split(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self._groups is None:
            return tuple(shape)
        groups = 1 if shape[-3] == 1 else self._groups
        return *shape[:-3], groups, shape[-3] // groups, *shape[-2:]

    def attended(self, reach: int | None = None, is_by_query: bool = False) -> Array:
        """If `is_by_query`, the result is a view that has each query's heads together."""
        fused = replace(self.primitive, reach=reach, is_by_query=is_by_query)
        (y,) = ir.apply(fused, self.inputs) if ir.tracer().fuses else fused.decompose(self.inputs)
        if is_by_query:
            y = y.permuted([fused.order.index(axis) for axis in range(y.ndim)])
        return ir.reshape(y, (*self.shape[:-1], y.shape[-1]))

    def scores(self, reach: int | None = None, are_weights: bool = False) -> Array:
        scores = replace(self.primitive, reach=reach).scores(self.inputs)
        return ir.reshape(self.primitive.weights(scores) if are_weights else scores, self.shape)
