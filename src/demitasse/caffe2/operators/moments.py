"""Moments and norms"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from demitasse import ir
from demitasse.caffe2.operators.common import (
    alike,
    cut_at,
    fitted,
    flattened,
    gradients_or_zeros,
    holding,
    is_nhwc,
    matrix,
    pullback,
    with_rank,
)
from demitasse.caffe2.runtime.arguments import Ints
from demitasse.caffe2.runtime.backward import Backward
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import axis_of
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import summed, without_axes
from demitasse.ops.elementwise import evaluated, exact_dtype, parameter, pointwise
from demitasse.ops.movement import padded
from demitasse.ops.normalization import standardize
from demitasse.ops.series import accumulate


def _count(x: Value, shape: tuple[int, ...]) -> int:
    """How many elements of `x` make one of a reduced shape, or 1 for none."""
    return ir.maximum(math.prod(n for n, kept in zip(x.shape, shape, strict=True) if kept == 1), 1)


def _mean(formula: Any, shape: tuple[int, ...], x: Value, **more: Value) -> Value:
    total = summed(formula, {"x": x, **more}, shape, exact_dtype(x))
    count = parameter(_count(x, shape), "count", total.dtype)
    mean: Value = pointwise(Formula.__truediv__, {"x": total, "n": count}, floating(x.dtype, "x"))
    return mean


def _of_both(inputs: str, backward: Backward) -> None:
    read = [*gradients_or_zeros(backward), *backward.blobs(inputs)]
    backward.emit(f"{backward.op.type}Gradient", read, "dx")


def _axes(x: Value, axes: Ints) -> set[int]:
    return {axis_of(axis, x.ndim, "x") for axis in axes} or set(range(x.ndim))


@operator("Moments", "mean variance", gradient=partial(_of_both, "x mean"))
def _moments(x: Value, *, axes: Ints = (), keepdims: bool = True) -> list[Value]:
    """The mean and the variance over `axes`, by default all."""
    mean = _mean(lambda x: x, shape := without_axes(x.shape, reduced := _axes(x, axes)), x)
    variance = _mean(lambda x, mean: (x - mean) ** 2, shape, x, mean=mean)
    kept = [size for axis, size in enumerate(shape) if keepdims or axis not in reduced]
    return [ir.reshape(each, kept) for each in (mean, variance)]


def _slope(x: Value, shape: tuple[int, ...], **given: Value) -> Any:
    """From the gradients of a mean and of a mean square about a centre, and that centre."""

    def slope(x: Formula, n: Formula, a: Formula, b: Formula, centre: Formula = f.ZERO) -> Formula:
        return (a + b * (x - centre) * 2) / n

    floating(x.dtype, "x")
    terms = {name: fitted(each, shape, name) for name, each in given.items()}
    return evaluated(slope, x=x, count=_count(x, shape), **terms)


@operator("MomentsGradient", "dx")
def _moments_gradient(
    dmean: Value, dvariance: Value, x: Value, mean: Value, *, axes: Ints = ()
) -> Any:
    shape = without_axes(x.shape, _axes(x, axes))
    return _slope(x, shape, dmean=dmean, dvariance=dvariance, mean=mean)


def _channels(x: Value, order: str) -> tuple[int, ...]:
    with_rank(x, "x", 2)
    return without_axes(x.shape, set(range(x.ndim)) - {x.ndim - 1 if is_nhwc(order) else 1})


@operator("BatchMoments", "mean squares", gradient=partial(_of_both, "x"))
def _batch_moments(x: Value, *, order: str = "NCHW") -> list[Value]:
    """The mean and the mean square of each channel."""
    return [flattened(_mean(term, _channels(x, order), x)) for term in (_same, _square)]


@operator("BatchMomentsGradient", "dx")
def _batch_gradient(dmean: Value, dsquares: Value, x: Value, *, order: str = "NCHW") -> Any:
    return _slope(x, _channels(x, order), dmean=dmean, dsquares=dsquares)


def _same(x: Formula) -> Formula:
    return x


def _square(x: Formula) -> Formula:
    return x * x


@operator("LpNorm")
def _lp_norm(x: Value, *, p: int = 2, average: bool = False) -> Any:
    """The sum or the mean of `|x|` or of `x²`, with shape (1,). No root is taken."""
    if p not in (1, 2):
        raise BadValue(f"p is {p}, but must be 1 or 2")
    term, x = abs if p == 1 else _square, flattened(x)
    return _mean(term, (1,), x) if average else summed(term, {"x": x}, [1], floating(x.dtype, "x"))


@operator("LpNormGradient", "dx")
def _lp_gradient(x: Value, dy: Value, *, p: int = 2, average: bool = False) -> list[Value]:
    return pullback(partial(_lp_norm, p=p, average=average), dy, x=x)


def _along(term: Any, x: Value, axis: int) -> Any:
    floating(x.dtype, "x")
    shape = without_axes(x.shape, [axis_of(axis, x.ndim, "x")])
    return summed(term, {"x": x}, shape, exact_dtype(x))


@operator("Normalize")
def _normalize(x: Value, *, axis: int = -1) -> Any:
    """`x` over its Euclidean norm along an axis, or over 1e-12 if that is more."""
    squares = _along(_square, x, axis)
    return evaluated(lambda x, s: x / f.sqrt(f.maximum(s, 1e-24)), x=x, squares=squares)


@operator("NormalizeGradient", "dx")
def _normalize_gradient(x: Value, dy: Value, *, axis: int = -1) -> list[Value]:
    return pullback(partial(_normalize, axis=axis), dy, x=x)


@operator("NormalizeL1")
def _normalize_l1(x: Value, *, axis: int = -1) -> Any:
    """`x` over the sum of its magnitudes along an axis. Zeros stay."""
    return evaluated(lambda x, s: f.where(f.same(s, 0), x, x / s), x=x, total=_along(abs, x, axis))


@operator("RMSNorm", "y inverse")
def _rms_norm(x: Value, scale: Value, bias: Value, *, axis: int = 1, eps: float = 0.0) -> Any:
    """`x / sqrt(mean(x²) + eps) * scale + bias` from `axis` on, and one over that root."""
    floating(x.dtype, "x")
    rows = matrix(x, axis)
    scale, bias = holding(scale, rows.shape[1:], "scale"), holding(bias, rows.shape[1:], "bias")
    found = standardize(rows, [1], scale, bias, eps, centres=False)
    return ir.reshape(found[0], x.shape), ir.reshape(found.inverse, x.shape[: cut_at(x, axis)])


@operator("RMSNormGradient", "dx dscale dbias")
def _rms_gradient(
    dy: Value, x: Value, scale: Value, inverse: Value, *, axis: int = 1, eps: float = 0.0
) -> list[Value]:
    bias = ir.placeholder(scale.shape, scale.dtype)
    return pullback(
        lambda *xs: _rms_norm(*xs, axis=axis, eps=eps)[0], dy, x=x, scale=scale, bias=bias
    )


@operator("IntegralImage")
def _integral(x: Value) -> Value:
    """For each corner between pixels, the sum of those above it and to its left."""
    with_rank(x, "x", 4, 4)
    zero = ir.constant(0, floating(x.dtype, "x"))
    return padded(accumulate(accumulate(x, 3), 2), {2: (1, 0), 3: (1, 0)}, "constant", zero)


@operator("IntegralImageGradient", "dx")
def _integral_gradient(x: Value, dy: Value) -> Value:
    with_rank(dy, "dy", 4, 4)
    for axis in 3, 2:
        backwards = accumulate(dy.sliced(axis, slice(None, 0, -1)), axis)
        dy = backwards.sliced(axis, slice(None, None, -1))
    alike(x=x, **{"dy without its first row and column": dy})
    return dy
