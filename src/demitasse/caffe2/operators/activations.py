"""Activations"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators import unary
from demitasse.caffe2.operators.common import alike, holding, is_nhwc, matrix, pullback, with_rank
from demitasse.caffe2.operators.geometry import WindowArguments
from demitasse.caffe2.runtime.backward import Backward, by_name
from demitasse.caffe2.runtime.schema import OperatorContext, operator, schemas
from demitasse.errors import BadValue
from demitasse.ir.arguments import axis_of, bounded
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import activations
from demitasse.ops.arithmetic import softmax
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import evaluated

elementwise = partial(unary.elementwise, family=__name__)


def _between(y: Formula, high: Formula, g: Formula) -> Formula:
    return f.where(f.greater(y, 0), f.where(f.greater(high, y), g, 0), 0)


def _slope_of(function: Callable[[Formula], Formula]) -> Callable[..., Formula]:
    return lambda x, y, g: g * f.derivative(function(x), x)


def _gradient_below_zero(backward: Backward) -> None:
    """With a negative `alpha`, the sign of `y` does not tell that of `x`."""
    if (alpha := backward.argument("alpha", 0)) >= 0:
        by_name(backward)
    elif backward.op.type == "LeakyRelu":
        backward.emit("LeakyReluGradient", "x dy", "dx")
    else:
        x, dy, dx = backward.blobs("x dy dx")
        above = backward.step("Scale", backward.step("ReluGradient", x, dy), scale=1.0 - alpha)
        plain = backward.step("EluGradient", backward.step("Elu", x), dy)
        backward.step("Sum", above, backward.step("Scale", plain, scale=float(alpha)), into=dx)


elementwise(
    "Relu", "`max(x, 0)`.", activations.relu, ("y dy", lambda y, g: f.where(f.greater(y, 0), g, 0))
)
elementwise(
    "ReluN",
    "`x`, kept from 0 to `n`.",
    lambda x, n: f.clip(x, 0, n),
    ("y dy", lambda y, g, n: _between(y, n, g)),
    defaults={"n": 6.0},
)
elementwise(
    "LeakyRelu",
    "`x`, times `alpha` below 0.",
    activations.leaky_relu,
    ("y dy", lambda y, g, alpha: f.where(f.greater(y, 0), g, g * alpha)),
    defaults={"alpha": 0.01},
    gradient=_gradient_below_zero,
)
elementwise(
    "Elu",
    "`x`, but `alpha * (exp(x) - 1)` below 0.",
    activations.elu,
    ("y dy", lambda y, g, alpha: f.where(f.greater(y, 0), g, g * (y + alpha))),
    defaults={"alpha": 1.0},
    gradient=_gradient_below_zero,
)
elementwise(
    "HardSigmoid",
    "`alpha * x + beta`, kept from 0 to 1.",
    activations.hard_sigmoid,
    ("y dy", lambda y, g, alpha, beta: _between(y, f.ONE, g * alpha)),
    defaults={"alpha": 0.2, "beta": 0.5},
)
elementwise(
    "Sigmoid", "`1 / (1 + exp(-x))`.", f.sigmoid, ("y dy", lambda y, g: g * y * (f.ONE - y))
)
elementwise("Tanh", "The hyperbolic tangent.", f.tanh, ("y dy", lambda y, g: g * (f.ONE - y * y)))
elementwise(
    "Softsign",
    "`x / (1 + |x|)`.",
    activations.softsign,
    ("x dy", lambda x, g: g / (abs(x) + 1) ** 2),
)
elementwise(
    "Swish",
    "`x * sigmoid(x)`.",
    activations.swish,
    ("x y dy", lambda x, y, g: g * (y + f.sigmoid(x) * (f.ONE - y))),
)
elementwise(
    "Mish", "`x * tanh(softplus(x))`.", activations.mish, ("x y dy", _slope_of(activations.mish))
)
elementwise("Softplus", "`log(1 + exp(x))`.", f.softplus, ("y dy", lambda y, g: -g * f.expm1(-y)))
elementwise(
    "Selu",
    "`Elu` times `scale`.",
    lambda x, alpha, scale: activations.elu(x, alpha) * scale,
    ("y dy", lambda y, g, alpha, scale: g * f.where(f.greater(y, 0), scale, y + alpha * scale)),
    defaults={"alpha": 1.6732632423543772, "scale": 1.0507009873554805},
)
elementwise(
    "ThresholdedRelu",
    "`x` where it is above `alpha`, and elsewhere 0.",
    lambda x, alpha: f.where(f.greater(x, alpha), x, 0),
    ("y dy", lambda y, g, alpha: f.where(f.same(y, 0), 0, g)),
    defaults={"alpha": 1.0},
)


def _glu_gradient(backward: Backward) -> None:
    (x, dy, dx), axis, step = backward.blobs("x dy dx"), backward.argument("dim", -1), backward.step
    backward.emit("Split", [x], halves := [f"_{dx}_a", f"_{dx}_b"], inherits=False, axis=axis)
    gate = step("Sigmoid", halves[1])
    slopes = step("Mul", dy, gate), step("SigmoidGradient", gate, step("Mul", dy, halves[0]))
    step("Concat", *slopes, into=dx, axis=axis)


@operator("Glu", gradient=_glu_gradient)
def _glu(x: Value, *, dim: int = -1) -> Any:
    """The first half of an axis times the sigmoid of its second half."""
    floating(x.dtype, "x")
    if (size := x.shape[axis := axis_of(dim, x.ndim, "x")]) % 2:
        raise BadValue(f"x has shape {x.shape}, but the size of axis {axis} must be even")
    a, b = (ir.narrow(x, axis, start, start + size // 2) for start in (0, size // 2))
    return evaluated(lambda a, b: a * f.sigmoid(b), a=a, b=b)


def _rectified(y: Value) -> Any:
    return evaluated(activations.relu, y=y)


@operator("ConvRelu")
def _conv_relu(
    x: Value, w: Value, b: Value | None = None, *, window: WindowArguments, group: int = 1
) -> Any:
    """`Conv` and then `Relu`, for inference."""
    return _rectified(schemas()["Conv"].definition(x, w, b, window=window, group=group))


@operator("SumRelu")
def _sum_relu(*xs: Value) -> Any:
    """`Sum` and then `Relu`, for inference."""
    return _rectified(schemas()["Sum"].definition(*xs))


@operator("Gelu")
def _gelu(x: Value, *, fast_gelu: bool = False) -> Any:
    """`x` times the normal distribution function of `x`, or its approximation by tanh."""
    floating(x.dtype, "x")
    return evaluated(activations.gelu_by_tanh if fast_gelu else activations.gelu, x=x)


@operator("GeluGradient", "dx")
def _gelu_gradient(dy: Value, x: Value, *, fast_gelu: bool = False) -> Any:
    return pullback(lambda x: _gelu(x, fast_gelu=fast_gelu), dy, x=x)


@operator("PRelu")
def _prelu(x: Value, slope: Value, *, order: str = "NCHW") -> Any:
    """`x`, times a slope below 0. There is one slope, or one for each channel."""
    floating(x.dtype, "x")
    shape: tuple[int, ...] = ()
    if slope.size != 1:
        with_rank(x, "x", 2)
        shape = x.shape[-1:] if is_nhwc(order) else (x.shape[1], *[1] * (x.ndim - 2))
    return evaluated(activations.leaky_relu, x=x, slope=holding(slope, shape, "slope"))


@operator("PReluGradient", "dx dslope")
def _prelu_gradient(y: Value, dy: Value, x: Value, slope: Value, *, order: str = "NCHW") -> Any:
    return pullback(lambda *both: _prelu(*both, order=order), dy, x=x, slope=slope)


@operator("Softmax")
def _softmax(x: Value, *, axis: int = 1) -> Any:
    """The softmax over all the axes from `axis` on."""
    floating(x.dtype, "x")
    y: Value = softmax(matrix(x, axis))
    return ir.reshape(y, x.shape)


@operator("SoftmaxGradient", "dx")
def _softmax_gradient(y: Value, dy: Value, *, axis: int = 1) -> Any:
    alike(y=y, dy=dy)
    rows = {"y": matrix(y, axis), "dy": matrix(dy, axis)}
    dots = summed(Formula.__mul__, rows, (rows["y"].shape[0], 1), floating(y.dtype, "y"))
    dx: Value = evaluated(lambda y, g, dot: y * (g - dot), **rows, dot=dots)
    return ir.reshape(dx, y.shape)


def _kept(x: Value, mask: Value, ratio: float) -> Any:
    alike(x=x, mask=mask)
    floating(x.dtype, "x")
    scale = 1 / (1 - bounded(ratio, "ratio", 0, below=1))
    return evaluated(lambda x, mask, scale: x * mask * scale, x=x, mask=mask, scale=scale)


def _dropout_gradient(backward: Backward) -> None:
    backward.emit("DropoutGrad", "dy" if backward.argument("is_test") else "dy mask", "dx")


@operator("Dropout", "y mask?", gradient=_dropout_gradient)
def _dropout(x: Value, *, site: OperatorContext, ratio: float = 0.5, is_test: bool = False) -> Any:
    """Zero a random share of `x`, and scale up the rest. In tests, `x` itself."""
    if is_test:
        return x, ir.constant(True).broadcast(x.shape)
    if site.outputs < 2:
        raise BadValue("in training it needs a second output, for the mask")

    def draw(shape: tuple[int, ...]) -> Any:
        return site.random.random(shape, np.float32) >= ratio

    mask = ir.host(draw, [], x.shape, bool, is_random=True, sizes=[x.shape])
    return _kept(x, mask, ratio), mask


@operator("DropoutGrad", "dx")
def _dropout_grad(
    dy: Value, mask: Value | None = None, *, ratio: float = 0.5, is_test: bool = False
) -> Any:
    if mask is None and not is_test:
        raise BadValue("in training it needs the mask")
    return dy if mask is None or is_test else _kept(dy, mask, ratio)
