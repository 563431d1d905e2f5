"""From one element type to another."""

from __future__ import annotations

from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadType
from demitasse.ir.dtypes import INT64, UINT8, DType, is_float, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import (
    BOOL,
    along,
    axis_in,
    converted,
    counting,
    mapped,
    shaped,
)
from demitasse.onnx.registry import operator
from demitasse.onnx.tensors import dtype_from
from demitasse.ops.elementwise import rounded
from demitasse.ops.movement import resized, take


def _cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype.hasobject or dtype.hasobject:
        raise BadType("casts from and to strings are not supported")
    if dtype == BOOL:
        return mapped(lambda x: f.where(f.same(x, 0), 0, 1), np.asarray, [x], BOOL)
    if is_float(x.dtype) and not is_float(dtype) and dtype != np.uint64:
        x = mapped(lambda x: x, None, [x], INT64)  # It saturates, and a narrower integer wraps.
    elif is_float(x.dtype) and not is_float(dtype):
        return mapped(None, np.asarray, [x], dtype)
    return converted(x, dtype)


# `saturate` and `round_mode` concern only 8-bit floats.
@operator("Cast")
def _cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "") -> Value:
    return _cast(x, dtype_from(to))


@operator("CastLike")
def _cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "") -> Value:
    return _cast(x, like.dtype)


def _spread(each: Value, x: Value, axis: int, block: int) -> Value:
    """A scale or a zero point for all of `x`, for each slice, or for each block of one."""
    if each.size == 1 and not block:
        return ir.reshape(each, ())
    size = x.shape[axis := axis_in(x, axis)]
    if block <= 0:
        return along(shaped(each, [size], "the scale or zero point"), axis, x.ndim)
    shaped(each, resized(x.shape, axis, -(-size // block)), "the scale or zero point")
    return take(each, mapped(f.quotient, None, [counting(size), ir.constant(block, INT64)]), axis)


@operator("QuantizeLinear")
def _quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = zero or ir.constant(0, dtype_from(output_dtype) if output_dtype else UINT8)
    require_integers(zero.dtype, "the result")
    limits: Any = np.iinfo(zero.dtype)

    def formula(steps: Formula, zero: Formula) -> Formula:
        return f.clip(f.where(f.is_nan(steps), 0, rounded(steps)) + zero, limits.min, limits.max)

    terms = [x, _spread(scale, x, axis, block_size)]
    dtype = dtype_from(precision) if precision else scale.dtype
    steps = mapped(Formula.__truediv__, None, terms, dtype if is_float(dtype) else np.dtype(float))
    zero = _spread(zero, x, axis, block_size * (zero.ndim > 0))
    return mapped(formula, None, [steps, zero], zero.dtype)


@operator("DequantizeLinear")
def _dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_from(output_dtype) if output_dtype else scale.dtype
    scale = _spread(scale, x, axis, block_size)
    zero = _spread(zero, x, axis, block_size) if zero else ir.constant(0, x.dtype)
    return mapped(lambda x, zero, scale: (x - zero) * scale, None, [x, zero, scale], dtype)


@operator("DynamicQuantizeLinear")
def _quantize_to_fit(x: Value) -> list[Value]:
    ends = ir.host(lambda x: [x.min(initial=0), x.max(initial=0)], [x], [2], x.dtype)
    scale = ir.host(lambda ends: np.ptp(ends) / np.float32(255) or 1, [ends], (), x.dtype)
    zero = ir.host(lambda ends, step: np.rint(-ends[0] / step), [ends, scale], (), UINT8)
    return [_quantize(x, scale, zero), scale, zero]
