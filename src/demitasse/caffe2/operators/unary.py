"""Functions of one array"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import alike, indicator, listed
from demitasse.caffe2.runtime import tensors
from demitasse.caffe2.runtime.arguments import converted
from demitasse.caffe2.runtime.backward import Backward, passes, stops, through
from demitasse.caffe2.runtime.fitting import in_dtype
from demitasse.caffe2.runtime.schema import operator, register
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.dtypes import INT32, UINT8, NumPyArray, floating, is_float, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import atan, ceil, cosh, evaluated, pointwise, sinh
from demitasse.ops.movement import check_numerics

Function = Callable[..., Formula]
_LARGEST = float(np.finfo(np.float32).max)


def elementwise(
    name: str,
    doc: str,
    formula: Function,
    slope: tuple[str, Function] | None = None,
    *,
    defaults: Mapping[str, float] | None = None,
    integers: bool = False,
    family: str = __name__,
    **more: Any,
) -> None:
    """Register a formula of `x` and of the arguments in `defaults`.

    `slope` has the inputs of the gradient operator, and its formula of them and of the arguments.
    """

    def forward(x: Value, **arguments: float) -> Any:
        if not (integers and x.dtype.kind in "iu"):
            floating(x.dtype, "x")
        if "value" in arguments:
            in_dtype(arguments["value"], x.dtype, "value")
        return evaluated(formula, x=x, **arguments)

    register(name, forward, doc=doc, defaults=defaults or {}, family=family, **more)
    if slope is not None:
        _register_slope(name, *slope, defaults or {}, family)


def _register_slope(
    name: str, inputs: str, formula: Function, defaults: Mapping[str, float], family: str
) -> None:
    def backward(*arrays: Value, **arguments: float) -> Any:
        alike(**(named := dict(zip(inputs.split(), arrays, strict=True))))
        floating(arrays[0].dtype, inputs.split()[0])
        return evaluated(formula, **named, **arguments)

    register(f"{name}Gradient", backward, "dx", inputs=inputs, defaults=defaults, family=family)


def _scaled_after(kind: str, inputs: str, scale: float) -> Callable[[Backward], None]:
    def gradient(backward: Backward) -> None:
        backward.emit(kind, inputs, "dx", inherits=False)
        backward.emit("Scale", "dx", "dx", inherits=False, scale=scale)

    return gradient


def _plain(kind: str, inputs: str) -> Callable[[Backward], None]:
    return through(kind, inputs, inherits=False)


def _other_leg(x: Formula) -> Formula:
    """`sqrt(1 - x²)`, with all its digits near 1."""
    return f.sqrt((f.ONE - x) * (x + 1))


elementwise(
    "Scale",
    "`x * scale`.",
    Formula.__mul__,
    defaults={"scale": 1.0},
    gradient=through("Scale", "dy"),
)
elementwise("Negative", "`-x`.", Formula.__neg__, integers=True, gradient=_plain("Negative", "dy"))
elementwise("Abs", "`|x|`.", abs, ("x dy", lambda x, g: g * f.sign(x)), integers=True)
elementwise(
    "Sign",
    "-1, 0 or 1. NaN gives 0.",
    lambda x: f.where(f.greater(x, 0), 1, f.where(f.greater(f.ZERO, x), -1, 0)),
    integers=True,
    gradient=stops,
)
elementwise(
    "Sqr", "`x²`.", lambda x: x * x, integers=True, gradient=_scaled_after("Mul", "dy x", 2.0)
)
elementwise(
    "Cube", "`x³`.", lambda x: x * x * x, ("dy x", lambda g, x: g * x * x * 3), integers=True
)
elementwise("Sqrt", "The square root.", f.sqrt, gradient=_scaled_after("Div", "dy y", 0.5))
elementwise(
    "Rsqrt",
    "One over the square root.",
    lambda x: 1 / f.sqrt(x),
    ("dy y", lambda g, y: g * y * y * y * -0.5),
)
elementwise("Reciprocal", "`1 / x`.", lambda x: 1 / x, ("y dy", lambda y, g: -g * y * y))
elementwise("Exp", "The exponential.", f.exp, gradient=_plain("Mul", "y dy"))
elementwise("Log", "The natural logarithm.", f.log, gradient=_plain("Div", "dy x"))
elementwise("Log1p", "`log(1 + x)`.", f.log1p, ("x dy", lambda x, g: g / (x + 1)))
elementwise("Sin", "The sine.", f.sin, ("x dy", lambda x, g: g * f.cos(x)))
elementwise("Cos", "The cosine.", f.cos, ("x dy", lambda x, g: -g * f.sin(x)))
elementwise(
    "Tan", "The tangent.", lambda x: f.sin(x) / f.cos(x), ("x dy", lambda x, g: g / f.cos(x) ** 2)
)
elementwise(
    "Asin",
    "The inverse sine.",
    lambda x: atan(x / _other_leg(x)),
    ("x dy", lambda x, g: g / _other_leg(x)),
)
elementwise(
    "Acos",
    "The inverse cosine.",
    lambda x: atan(f.sqrt((f.ONE - x) / (x + 1))) * 2,
    ("x dy", lambda x, g: -g / _other_leg(x)),
)
elementwise("Atan", "The inverse tangent.", atan, ("x dy", lambda x, g: g / (x * x + 1)))
elementwise("Sinh", "The hyperbolic sine.", sinh, ("dy x", lambda g, x: g * cosh(x)))
elementwise("Cosh", "The hyperbolic cosine.", cosh, ("dy x", lambda g, x: g * sinh(x)))
elementwise(
    "Erf",
    "The error function.",
    f.erf,
    ("x dy", lambda x, g: g * f.exp(-x * x) * (2 / math.sqrt(math.pi))),
)
elementwise(
    "Logit",
    "`log(x / (1 - x))`, with `x` kept `eps` away from 0 and 1.",
    lambda x, eps: f.log((p := f.clip(x, eps, f.ONE - eps)) / (f.ONE - p)),
    (
        "x dy",
        lambda x, g, eps: f.where(f.same(f.clip(x, eps, f.ONE - eps), x), g / x / (f.ONE - x), 0),
    ),
    defaults={"eps": 1e-6},
)
elementwise("Floor", "`x`, rounded down.", f.floor, gradient=stops)
elementwise("Ceil", "`x`, rounded up.", ceil, gradient=stops)
elementwise(
    "Clip",
    "`x`, kept from `min` to `max`. The gradient is 0 at both.",
    lambda x, low, high: f.minimum(f.maximum(x, low), high),
    (
        "y dy",
        lambda y, g, low, high: f.where(f.greater(y, low), f.where(f.greater(high, y), g, 0), 0),
    ),
    defaults={"min": -_LARGEST, "max": _LARGEST},
)
elementwise(
    "ReplaceNaN",
    "`x`, with `value` for each NaN.",
    lambda x, value: f.where(f.is_nan(x), value, x),
    defaults={"value": 0.0},
)
_register_slope("Cbrt", "dy y", lambda g, y: g / (y * y * 3), {}, __name__)


@operator("Cbrt")
def _cube_root(x: Value) -> Value:
    """The cube root."""
    return ir.host(np.cbrt, [x], x.shape, floating(x.dtype, "x"), x.size)


@operator("Not", gradient=stops)
def _not(x: Value) -> Any:
    """`not x`."""
    if x.dtype != bool:
        raise BadType(f"x has dtype {x.dtype}, but must be bool")
    return evaluated(lambda x: f.ONE - x, x=x)


@operator("IsNaN", gradient=stops)
def _is_nan(x: Value) -> Any:
    """1 for each NaN and 0 elsewhere, as uint8."""
    return pointwise(lambda x: indicator(f.is_nan(x)), {"x": x}, UINT8)


@operator("Mod", gradient=stops)
def _remainder(x: Value, *, divisor: int, sign_follow_divisor: bool = False) -> Any:
    """The remainder of integers. It has the sign of `x`, or if asked that of the divisor."""
    require_integers(x.dtype, "x")

    def remainder(x: Formula, n: Formula) -> Formula:
        rest = x - f.quotient(x, n) * n
        if not sign_follow_divisor:
            return rest
        if divisor < 0:
            return f.where(f.greater(rest, 0), rest - n, rest)
        return f.where(f.greater(f.ZERO, rest), rest + n, rest)

    size = in_dtype(integer(abs(divisor), "|divisor|", 1), x.dtype, "|divisor|")
    return evaluated(remainder, x=x, divisor=ir.constant(size))


def _scale_gradients(backward: Backward) -> None:
    for number, grad in enumerate(backward.given):
        if grad is not None:
            read = backward.output_gradient(number)
            backward.emit("Scale", [read], [backward.input_gradient(number)])


@operator("ScaleBlobs", "ys...", gradient=_scale_gradients)
def _scale_all(*xs: Value, scale: float = 1.0) -> Any:
    """`Scale` of each input."""
    for name, x in listed("xs", xs).items():
        floating(x.dtype, name)
    return [evaluated(Formula.__mul__, x=x, scale=scale) for x in xs]


@operator("NegateGradient", gradient=through("Negative", "dy"))
def _negate_gradient(x: Value) -> Value:
    """`x`, whose gradient changes its sign on the way back."""
    return x


@operator("AliasWithName", gradient=passes)
def _named(x: Value, *, name: str = "", is_backward: bool = False) -> Value:
    """A copy of `x`, which carries a name for the tools that read the net."""
    return x


@operator("EnforceFinite", "", gradient=stops)
def _enforce_finite(x: Value) -> None:
    """An error that names the first NaN or infinity, if there is one."""
    ir.require(check_numerics(x))


@operator("NanCheck", inputs="x others...?", gradient=through("NanCheck", "dy"))
def _nan_check(x: Value, *others: Value) -> Any:
    """`x`, or an error that names its first NaN or infinity."""
    return check_numerics(x)


def _cast_gradient(backward: Backward) -> None:
    source, target = backward.argument("from_type"), backward.argument("to", 1)
    codes = [converted("to", "Any", code) for code in (source, target) if code is not None]
    # To or from integers, nothing changes smoothly. But Caffe2's checkers ask for the latter's.
    codes = codes[-1:] if backward.is_alone else codes
    if not all(is_float(tensors.dtype_for(code, "a type")) for code in codes):
        return
    if source is None:
        raise BadValue("its gradient needs the argument from_type")
    backward.emit("Cast", "dy", "dx", inherits=False, to=source, from_type=target)


def _as_text(x: NumPyArray) -> NumPyArray:
    style = b"%f" if is_float(x.dtype) else b"%d"
    return tensors.strings([style % each for each in x.ravel().tolist()], x.shape)


@operator("Cast", gradient=_cast_gradient)
def _cast(x: Value, *, to: Any = 1, from_type: Any = None) -> Any:
    """Convert to a `DataType`, given by number or by name. Floats round toward zero."""
    dtype = tensors.dtype_for(to, "to")
    if dtype == x.dtype:
        return x
    if x.dtype.hasobject:
        raise BadType(f"x holds strings, which cannot be cast to {dtype}")
    if dtype.hasobject:
        return ir.host(_as_text, [x], x.shape, dtype)
    if is_float(x.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:  # It wraps, as in C.
        x = pointwise(lambda x: x, {"x": x}, INT32)
    return pointwise(lambda x: x, {"x": x}, dtype)
