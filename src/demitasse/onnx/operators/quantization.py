"""To and from quantized arrays, and products of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import FLOAT32, INT32, INT64, NIBBLES, UINT8, is_float, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.casts import in_bytes
from demitasse.onnx.operators.common import (
    along,
    axis_in,
    converted,
    counting,
    mapped,
    shaped,
    single,
)
from demitasse.onnx.operators.windows import window_of
from demitasse.onnx.registry import contributed, operator
from demitasse.onnx.tensors import dtype_from
from demitasse.ops import levels, nibbles
from demitasse.ops.levels import Levels, levels_of
from demitasse.ops.movement import resized, take


def spread(each: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point for all of `x`, for each slice, or for each block of one."""
    if block < 0:
        raise BadValue(f"block_size is {block}, but must not be negative")
    if each.size == 1 and not block:
        return ir.reshape(each, ())
    size = x.shape[axis := axis_in(x, axis)]
    if not block:
        return along(shaped(each, [size], "the scale or zero point"), axis, x.ndim)
    shaped(each, resized(x.shape, axis, -(-size // block)), "the scale or zero point")
    return take(each, mapped(f.quotient, None, [counting(size), ir.constant(block, INT64)]), axis)


def _check_pair(scale: Value, zero: Value | None) -> None:
    if zero and not (zero.size == 1 and scale.size == 1):
        shaped(zero, scale.shape, "the zero point")


@operator("QuantizeLinear")
@contributed("com.microsoft.QuantizeLinear", "TTA", "A")
def quantize(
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
    _check_pair(scale, zero)
    stored = dtype_from(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    if zero and zero.dtype != stored:
        raise BadType(f"output_dtype is {stored}, but the zero point has dtype {zero.dtype}")
    zero = in_bytes(zero) if zero else ir.constant(0, NIBBLES.get(stored.name, stored))
    require_integers(zero.dtype, "the result")
    if zero.dtype.itemsize > 2:
        raise BadType(f"the result has dtype {stored}, but must have 16 bits at most")
    terms = [x, spread(scale, x, axis, block_size)]
    dtype = dtype_from(precision) if precision else scale.dtype
    steps = mapped(Formula.__truediv__, None, terms, dtype if is_float(dtype) else np.dtype(float))
    zero = spread(zero, x, axis, block_size * (zero.ndim > 0))
    if stored.name not in NIBBLES:
        return levels.quantized(steps, zero)
    limits = (0, 15) if zero.dtype == UINT8 else (-8, 7)
    return ir.host(np.asarray, [levels.quantized(steps, zero, limits)], x.shape, stored)


@operator("DequantizeLinear")
@contributed("com.microsoft.DequantizeLinear", "ATA", "T")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    _check_pair(scale, zero)
    dtype, stored = dtype_from(output_dtype) if output_dtype else scale.dtype, in_bytes(x)
    zero = in_bytes(zero) if zero else ir.constant(0, stored.dtype)
    scales, zeros = (
        spread(scale, x, axis, block_size),
        spread(zero, x, axis, block_size * (zero.ndim > 0)),
    )
    if stored.dtype.itemsize > 2:
        return mapped(lambda x, zero, scale: (x - zero) * scale, None, [x, zeros, scales], dtype)
    result = levels.dequantized(levels_of(stored, zeros), scales, dtype)
    if x.dtype.name in NIBBLES and x.ndim == 2 and (not block_size or axis_in(x, axis) == 0):
        given = (scale, zero) if block_size else (scales, zeros)
        nibbles.remember(result, stored, *given, block_size)
    return result


@operator("DynamicQuantizeLinear")
def quantize_to_fit(x: Value) -> list[Value]:
    scale, zero = levels.fitted(x)
    return [quantize(x, scale, zero), scale, zero]


def for_factor(each: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point for a whole factor, or for each row (-2) or column (-1) of it."""
    if each.ndim < 2 or each.size == 1:
        return (
            spread(each, x, axis) if x.ndim > 1 else single(each, "a vector's scale or zero point")
        )
    shape = [*x.shape[:-2], *((x.shape[-2], 1) if axis == -2 else (1, x.shape[-1]))]
    return shaped(each, shape, "the scale or zero point")


def factor(x: Value, zero: Value | None, axis: int) -> Levels:
    return levels_of(x, for_factor(zero, x, axis) if zero else ir.constant(0, x.dtype))


def scaled(sums: Value, *scales: Value) -> Value:
    product = mapped(Formula.__mul__, None, scales, FLOAT32)
    return mapped(Formula.__mul__, None, [sums, product])


def requantized(sums: Value, scales: list[Value], scale: Value, zero: Value) -> Value:
    terms = [*scales, single(scale, "y_scale")]
    ratio = mapped(lambda a, b, y: a * b / y, None, terms, FLOAT32)
    steps = mapped(Formula.__mul__, None, [sums, ratio])
    return levels.quantized(steps, single(zero, "y_zero_point"))


@operator("MatMulInteger")
def _matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return levels.matmul(factor(a, a_zero, -2), factor(b, b_zero, -1), INT32)


@operator("QLinearMatMul")
def _matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    sums = levels.matmul(factor(a, a_zero, -2), factor(b, b_zero, -1))
    scales = [for_factor(a_scale, a, -2), for_factor(b_scale, b, -1)]
    if min(a.ndim, b.ndim) == 1:  # The result lacks the vector's axis.
        scales = [
            x.picked(x.ndim - 2 + n, 0) if x.ndim else x
            for x, n in zip(scales, (1, 0), strict=True)
        ]
    return requantized(sums, scales, scale, zero)


def _convolved(x: Value, x_zero: Any, w: Value, w_zero: Any, dtype: Any, window: Any) -> Value:
    images = levels_of(x, single(x_zero, "x_zero_point") if x_zero else ir.constant(0, x.dtype))
    weights = levels_of(w, spread(w_zero, w, 0) if w_zero else ir.constant(0, w.dtype))
    return levels.conv(images, weights, dtype, **window)


@operator("ConvInteger")
def _conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Any = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = 1,
) -> Value:
    window = window_of(x, w, auto_pad, group, dilations, kernel_shape, pads, strides)
    return _convolved(x, x_zero, w, w_zero, INT32, window)


@operator("QLinearConv")
def _conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Any = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = 1,
) -> Value:
    window = window_of(x, w, auto_pad, group, dilations, kernel_shape, pads, strides)
    sums = _convolved(x, x_zero, w, w_zero, FLOAT32, window)
    if bias:
        shifts = along(converted(shaped(bias, w.shape[:1], "B"), FLOAT32), 1, x.ndim)
        sums = mapped(Formula.__add__, None, [sums, shifts])
    return requantized(sums, [single(x_scale, "x_scale"), spread(w_scale, sums, 1)], scale, zero)
