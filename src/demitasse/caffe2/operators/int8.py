"""Int8

These take and give [Int8 tensors](caffe2-detection.md#int8-tensors), whose images have their
channels last. A result has `Y_scale` and `Y_zero_point`: by default 1 and 0, or those of `x` if it
only picks among the values of that. A name that ends in `Relu` keeps the result from 0 up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import (
    alike,
    holding,
    is_nhwc,
    listed,
    matrix,
    with_rank,
)
from demitasse.caffe2.operators.convolution import conv_options
from demitasse.caffe2.operators.geometry import WindowArguments
from demitasse.caffe2.operators.images import nearest
from demitasse.caffe2.operators.pooling import pooled
from demitasse.caffe2.operators.regions import Bins, roi_align
from demitasse.caffe2.runtime import int8
from demitasse.caffe2.runtime.arguments import Ints, is_list
from demitasse.caffe2.runtime.backward import stops
from demitasse.caffe2.runtime.fitting import in_dtype
from demitasse.caffe2.runtime.schema import OperatorContext, operator
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import per_axis
from demitasse.ir.dtypes import FLOAT32, INT32, UINT8, DType, floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import levels
from demitasse.ops.axes import softmax_along
from demitasse.ops.convolution import conv
from demitasse.ops.elementwise import evaluated, pointwise
from demitasse.ops.levels import Levels
from demitasse.ops.linear import matmul
from demitasse.ops.pooling import avg_pool, max_pool

#: Caffe2 rounds a half away from 0, and so does rounding to even after this factor.
_AWAY = 1 + 2**-22
#: A float32 that is added to this loses its fraction.
_ROUNDER = 1.5 * 2**23
#: And this takes a half off its tie.
_TILT = 2**-23


class _Stored(dict[int, Value]):
    """The plain integers of each Int8 tensor that a trace has made, by its slot."""


def _require_the_cpu() -> None:
    if not ir.tracer().fuses:
        raise BadValue("Int8 tensors are only for the CPU, so give it no device option for a GPU")


def _retyped(x: Value, dtype: DType) -> Value:
    """A model keeps this only at its ends: it is dead between layers, and folds for weights."""
    _require_the_cpu()
    return ir.host(lambda array: array.view(dtype).copy(), [x], x.shape, dtype)


def _levels(x: Value, name: str, dtype: DType = UINT8) -> tuple[Levels, float]:
    """With their scale."""
    stored, scale, zero = int8.parts_of(x.dtype, name)
    if stored != dtype:
        raise BadType(f"{name} is an Int8 tensor of {stored}, but must be one of {dtype}")
    known = None if x.is_view else ir.tracer().memo(_Stored).get(x.slot)
    return levels.levels_of(known or _retyped(x, dtype), ir.constant(zero, dtype)), scale


class Result(NamedTuple):
    Y_scale: float | None = None
    Y_zero_point: int | None = None

    def dtype(self, stored: DType = UINT8) -> DType:
        scale = 1.0 if self.Y_scale is None else self.Y_scale
        return int8.dtype_for(stored, scale, self.Y_zero_point or 0)

    @property
    def scale(self) -> float:
        return int8.parts_of(self.dtype(), "y")[1]

    def ratio(self, scale: float) -> float:
        """Of another scale to this, in float32. One over 2^16 saturates like that."""
        with np.errstate(over="ignore"):
            return min(float(np.float32(scale) / np.float32(self.scale)), 2**16)

    def like(self, x: Value) -> Result:
        """With the numbers of `x` for any that are not given."""
        pairs = zip(self, int8.parts_of(x.dtype, "x")[1:], strict=True)
        return Result._make(other if own is None else own for own, other in pairs)

    def of(self, steps: Value, site: OperatorContext | None = None) -> Value:
        """From multiples of the scale."""
        dtype, zero = self.dtype(), self.Y_zero_point or 0
        is_rectified = zero and site is not None and site.proto.type.endswith("Relu")
        steps = evaluated(lambda x: f.maximum(x, 0), x=steps) if is_rectified else steps
        stored = levels.quantized(steps, ir.constant(zero, UINT8))
        y = _retyped(stored, dtype)
        ir.tracer().memo(_Stored)[y.slot] = stored
        return y

    def scaled(self, x: Value, scale: float, site: OperatorContext | None = None) -> Value:
        """From multiples of another scale."""
        return self.of(evaluated(Formula.__mul__, x=x, by=scale / self.scale * _AWAY), site)


@operator("Int8GivenTensorFill", gradient=stops)
def _given_bytes(*, values: Any = b"", shape: Ints = (), result: Result) -> Value:
    """The bytes of the string `values`."""
    if not isinstance(values, bytes):
        raise BadType("values must be one string, with a byte for each element")
    return _given(np.frombuffer(values, UINT8), shape, result)


@operator("Int8GivenIntTensorFill", gradient=stops)
def _given_integers(*, values: Any = (), shape: Ints = (), result: Result) -> Value:
    """The `values` in int32, for a bias."""
    return _given(in_dtype(values if is_list(values) else [values], INT32, "values"), shape, result)


def _given(array: Any, shape: Ints, result: Result) -> Value:
    _require_the_cpu()
    if array.size != math.prod(shape) or min(shape, default=0) < 0:
        raise BadValue(f"values has {array.size} elements, but shape is {shape}")
    return ir.constant(array.reshape(shape).view(result.dtype(array.dtype)))


@operator("Int8Quantize")
def _quantize(x: Value, *, result: Result) -> Value:
    """From floats, to the nearest step and of two to the even one. NaN counts as 0."""
    floating(x.dtype, "x")
    terms = {"x": x, "scale": ir.constant(result.scale, FLOAT32)}
    return result.of(pointwise(Formula.__truediv__, terms, FLOAT32))


@operator("Int8Dequantize")
def _dequantize(x: Value) -> Any:
    """To float32."""
    given, scale = _levels(x, "x")
    return evaluated(Formula.__mul__, x=given.values, scale=scale)


def _finished(
    sums: Value, scale: float, b: Value | None, axis: int, result: Result, site: OperatorContext
) -> Value:
    """The result of a product. As in Caffe2, it is rounded after a factor and after a shift."""
    if b is not None:
        bias, own = _levels(b, "b", INT32)
        if abs(own - scale) > 1e-4 * max(scale, 1):
            raise BadValue(f"b has the scale {own}, but must have that of x times w, {scale}")
        shape = sums.shape[axis], *[1] * (sums.ndim - 1 - axis)
        sums = evaluated(Formula.__add__, sums=sums, b=holding(bias.values, shape, "b"))
    ratio = result.ratio(scale)
    shift = 2.0 ** min(math.frexp(ratio)[1], 0)
    # With a sum that does not saturate, the high part of the factor has an exact product.
    unit = 2.0**-16 / shift
    high = round(ratio / shift / unit) * unit
    terms = {"sums": sums, "high": high, "low": ratio / shift - high, "shift": shift * _AWAY}
    steps = evaluated(lambda x, high, low, by: _nearest(x * high, x * low + _TILT) * by, **terms)
    return result.of(steps, site)


def _nearest(high: Formula, low: Formula) -> Formula:
    """The whole number nearest to a sum, whose larger term takes no digits from the other."""

    def rounded(x: Formula) -> Formula:
        return f.stop_gradient(x + _ROUNDER - _ROUNDER)  # Or a pass would take it for `x`.

    return rounded(high) + rounded(high - rounded(high) + low)


@operator("Int8Conv Int8ConvRelu")
def _conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    window: WindowArguments,
    group: int = 1,
    result: Result,
    site: OperatorContext,
) -> Value:
    """`Conv`, summed in integers. `b` is of int32, with the scale of `x` times that of `w`."""
    (images, x_scale), (weights, w_scale) = _levels(x, "x"), _levels(w, "w")
    options, is_last = conv_options(images.values, w, window), is_nhwc(window.order)
    if math.prod(w.shape[1:]) > levels.SAFE_TERMS:
        sums = conv(images.values, weights.values, groups=group, **options)
    else:
        del options["layout"], options["weight_layout"]
        order = [0, w.ndim - 1, *range(1, w.ndim - 1)] if is_last else range(w.ndim)
        weights = weights._replace(values=weights.values.permuted(order))
        sums = levels.conv(images, weights, FLOAT32, is_last, groups=group, **options)
    return _finished(sums, x_scale * w_scale, b, x.ndim - 1 if is_last else 1, result, site)


@operator("Int8FC")
def _fully_connected(
    x: Value, w: Value, b: Value, *, result: Result, site: OperatorContext
) -> Value:
    """`x @ w.T + b`, with a row for each item of `x`, and `b` as in `Int8Conv`."""
    (rows, x_scale), (weights, w_scale) = _levels(x, "x"), _levels(w, "w")
    rows = rows._replace(values=matrix(rows.values))
    weights = weights._replace(values=matrix(weights.values, 1, "w").permuted([1, 0]))
    if (depth := rows.values.shape[1]) != weights.values.shape[0]:
        raise BadValue(f"x has shape {x.shape}, so rows of {depth}, but w has shape {w.shape}")
    is_safe = depth <= levels.SAFE_TERMS
    sums = levels.matmul(rows, weights) if is_safe else matmul(rows.values, weights.values)
    return _finished(sums, x_scale * w_scale, b, 1, result, site)


@operator("Int8Sum Int8SumRelu Int8Add Int8AddRelu")
def _sum(*x: Value, result: Result, site: OperatorContext) -> Value:
    """Of tensors of one shape."""
    alike(**listed("x", x))
    given = {name: _levels(each, name) for name, each in listed("x", x).items()}
    ratios = [result.ratio(scale) for _, scale in given.values()]
    # As in Caffe2, the factors have the 22 bits of the largest. Each half has exact products.
    unit, terms = 2.0 ** (math.frexp(max(ratios))[1] - 22), dict[str, Any]()
    for (name, (each, _)), ratio in zip(given.items(), ratios, strict=True):
        high, low = divmod(round(ratio / unit), 2**11)
        terms |= {name: each.values, f"{name} high": high * 2**11 * unit, f"{name} low": low * unit}

    def total(*terms: Formula) -> Formula:
        high, low = (sum(map(Formula.__mul__, terms[::3], terms[n::3]), f.ZERO) for n in (1, 2))
        return _nearest(high, low + f.where(f.greater(high + low, 0), _TILT, -_TILT))

    return result.of(evaluated(total, **terms), site)


@operator("Int8Relu")
def _relu(x: Value, *, result: Result, site: OperatorContext) -> Value:
    """`max(x, 0)`."""
    given, scale = _levels(x, "x")
    return result.like(x).scaled(given.values, scale, site)


def _register_pool(name: str, pool: Callable[..., Any], doc: str, **options: Any) -> None:
    @operator(f"Int8{name} Int8{name}Relu", doc=doc)
    def definition(
        x: Value,
        *,
        window: WindowArguments,
        global_pooling: bool = False,
        result: Result,
        site: OperatorContext,
    ) -> Value:
        given, scale = _levels(x, "x")
        y = pooled(pool, given.values, window, global_pooling, **options)
        return (result.like(x) if pool is max_pool else result).scaled(y, scale, site)


_register_pool("MaxPool", max_pool, "The max of each window.")
_register_pool(
    "AveragePool", avg_pool, "The mean of each window, with its padding.", count_include_pad=True
)


@operator("Int8ResizeNearest")
def _resize(
    x: Value,
    *,
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    output_size: Ints = (),
    result: Result,
) -> Value:
    """`ResizeNearest`, by the scales or else to a height and a width."""
    with_rank(x, "x", 4, 4)
    (given, scale), factors = _levels(x, "x"), [height_scale, width_scale]
    if sizes := output_size and per_axis(output_size, "output_size", 2, 1):
        if not math.prod(x.shape[1:3]):
            raise BadValue(f"x has shape {x.shape}, but its images must have pixels")
        factors = [new / ir.pin(old) for new, old in zip(sizes, x.shape[1:3], strict=True)]
    return result.like(x).scaled(nearest(given.values, factors, "NHWC", sizes), scale)


@operator("Int8Softmax")
def _softmax(x: Value, *, axis: int = 1, result: Result) -> Value:
    """The softmax over all the axes from `axis` on."""
    shares = softmax_along(matrix(_dequantize(x), axis), 1)
    return result.scaled(ir.reshape(shares, x.shape), 1)


@operator("Int8RoIAlign")
def _align(
    x: Value,
    rois: Value,
    *,
    bins: Bins,
    sampling_ratio: int = -1,
    aligned: bool = False,
    order: str = "NHWC",
    result: Result,
) -> Value:
    """`RoIAlign`. The rois are floats."""
    given, scale = _levels(x, "x")
    options: Any = {"sampling_ratio": sampling_ratio, "aligned": aligned, "order": order}
    return result.scaled(roi_align(given.values, rois, bins=bins, **options), scale)
