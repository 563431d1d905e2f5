"""Reductions over axes, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import FLOAT64, INT64, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import (
    BOOL,
    Integers,
    axes_among,
    axis_in,
    converted,
    counting,
    exact,
    flipped,
    is_slight,
    mapped,
    number,
    numbers,
)
from demitasse.onnx.registry import NodeContext, operator
from demitasse.ops.axes import find_extreme, reduce_axes, softmax_along, summed, without_axes
from demitasse.ops.losses import log_shares
from demitasse.ops.movement import concatenate, resized
from demitasse.ops.series import accumulate

_UFUNCS: dict[str, Any] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _of_nothing(reduce: str, dtype: Any) -> Any:
    if reduce in ("max", "min") and not is_float(dtype):
        return (
            reduce == "min"
            if dtype == BOOL
            else getattr(np.iinfo(dtype), {"max": "min", "min": "max"}[reduce])
        )
    infinities = {"max": -math.inf, "min": math.inf, "logsumexp": -math.inf}
    return ({"sum": 0, "prod": 1, "mean": math.nan} | infinities)[reduce]


def reduced(reduce: str, x: Value, axes: Sequence[int]) -> Value:
    shape = without_axes(x.shape, axes)
    if reduce not in _UFUNCS and not is_float(x.dtype):
        result = reduced(reduce, converted(x, FLOAT64), axes)
        return converted(result, x.dtype)
    if not x.size:
        return ir.constant(_of_nothing(reduce, x.dtype), x.dtype).broadcast(shape)
    if reduce in _UFUNCS and is_slight([x], shape) and not is_float(x.dtype):
        return ir.host(partial(_UFUNCS[reduce].reduce, axis=tuple(axes)), [x], shape, x.dtype)
    total: Value = reduce_axes(x, reduce, axes)
    return total


def _sum_of(
    term: Callable[..., Formula],
    finish: Callable[..., Formula] | None,
    x: Value,
    axes: Sequence[int],
) -> Value:
    dtype = x.dtype if finish is None else exact(x) if is_float(x.dtype) else FLOAT64
    shape = without_axes(x.shape, axes)
    total = (
        summed(term, {"x": x}, shape, dtype) if x.size else ir.constant(0, dtype).broadcast(shape)
    )
    return mapped(finish, None, [total], x.dtype) if finish else total


def _reduce(
    how: Callable[..., Value],
    x: Value,
    axes: Integers | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Value:
    given = [] if axes is None else numbers(axes)
    chosen = axes_among(x.ndim, given if given or noop_with_empty_axes else range(x.ndim))
    kept = [size for axis, size in enumerate(x.shape) if axis not in chosen]
    result = how(x, chosen)
    return result if keepdims else ir.reshape(result, kept)


for _kind, _how in {
    "L1": partial(_sum_of, abs, None),
    "L2": partial(_sum_of, lambda x: x * x, f.sqrt),
    "LogSum": partial(_sum_of, lambda x: x, f.log),
    "SumSquare": partial(_sum_of, lambda x: x * x, None),
    **{x: partial(reduced, x.lower()) for x in ("LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")},
}.items():
    operator(f"Reduce{_kind}")(partial(_reduce, _how))


def _position(
    reduce: str,
    x: Value,
    *,
    axis: int,
    keepdims: int,
    select_last_index: int = 0,
) -> Value:
    if not (size := x.shape[axis := axis_in(x, axis)]):
        raise BadValue(f"axis {axis} is empty")
    source = flipped(x, axis) if select_last_index else x
    found: Value = find_extreme(source, reduce, axis)
    if select_last_index:
        found = mapped(Formula.__sub__, None, [ir.constant(size - 1, INT64), found])
    return ir.reshape(found, resized(x.shape, axis, *[1] * bool(keepdims)))


operator("ArgMax")(partial(_position, "argmax"))
operator("ArgMin")(partial(_position, "argmin"))


def _hardmax(x: Value, axis: int) -> Value:
    if not x.size:
        return x
    best = _position("argmax", x, axis=axis, keepdims=1)
    places = [best, counting(x.shape[axis], axis, x.ndim)]
    is_best = mapped(lambda a, b: f.where(f.same(a, b), 1, 0), None, places, BOOL)
    return converted(is_best, x.dtype)


def _normalized(how: Callable[..., Value], x: Value, *, axis: int, site: NodeContext) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    axis = axis_in(x, axis)
    if site.version >= 13:
        return how(x, axis)
    rows = ir.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return ir.reshape(how(rows, axis), x.shape)


operator("Softmax")(partial(_normalized, softmax_along))
operator("LogSoftmax")(partial(_normalized, partial(log_shares, masks=False)))
operator("Hardmax")(partial(_normalized, _hardmax))


def _running(multiplies: bool, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    size = x.shape[along := axis_in(x, number(axis, "axis"))]
    totals: Value = accumulate(flipped(x, along) if reverse else x, along, multiplies)
    if exclusive and size:
        first = ir.constant(int(multiplies), x.dtype).broadcast(resized(x.shape, along, 1))
        totals = concatenate([first, totals.narrowed(along, 0, size - 1)], along)
    return flipped(totals, along) if reverse else totals


operator("CumSum")(partial(_running, False))
operator("CumProd")(partial(_running, True))
