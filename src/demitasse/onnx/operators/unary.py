"""Functions of each element of one array."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.ir.arguments import choice
from demitasse.ir.dtypes import is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import BOOL, exact, mapped, single
from demitasse.onnx.registry import operator
from demitasse.ops import activations
from demitasse.ops.elementwise import ceil, cosh, rounded, sinh
from demitasse.ops.halves import before_casts

_PLAIN: dict[str, tuple[Callable[..., Formula] | None, Callable[..., Any] | None]] = {
    "Abs": (abs, np.abs),
    "Acos": (None, np.arccos),
    "Acosh": (None, np.arccosh),
    "Asin": (None, np.arcsin),
    "Asinh": (None, np.arcsinh),
    "Atan": (None, np.arctan),
    "Atanh": (None, np.arctanh),
    "BitwiseNot": (None, np.invert),
    "Ceil": (ceil, np.ceil),
    "Cos": (f.cos, np.cos),
    "Cosh": (cosh, np.cosh),
    "Erf": (f.erf, None),
    "Exp": (f.exp, np.exp),
    "Expm1": (f.expm1, np.expm1),
    "Floor": (f.floor, np.floor),
    "HardSwish": (activations.hard_swish, None),
    "Log": (f.log, np.log),
    "Log1p": (f.log1p, np.log1p),
    "Mish": (activations.mish, None),
    "Neg": (Formula.__neg__, np.negative),
    "Not": (lambda x: f.ONE - x, np.logical_not),
    "Reciprocal": (lambda x: 1 / x, np.reciprocal),
    "Relu": (activations.relu, None),
    "Round": (rounded, np.rint),
    "Sigmoid": (f.sigmoid, None),
    "Sign": (lambda x: f.where(f.is_nan(x), x, f.sign(x)), np.sign),
    "Sin": (f.sin, np.sin),
    "Sinh": (sinh, np.sinh),
    "Softplus": (f.softplus, None),
    "Softsign": (activations.softsign, None),
    "Sqrt": (f.sqrt, np.sqrt),
    "Tan": (lambda x: f.sin(x) / f.cos(x), np.tan),
    "Tanh": (f.tanh, np.tanh),
}


def _plain(kind: str, x: Value) -> Value:
    if kind == "Erf" and not is_float(x.dtype):
        return mapped(None, np.vectorize(math.erf, otypes=[float]), [x])
    return mapped(*_PLAIN[kind], [x])


for _kind in _PLAIN:
    operator(_kind)(partial(_plain, _kind))


def _tuned(formula: Callable[..., Formula], x: Value, *settings: float) -> Value:
    dtype = exact(x) if is_float(x.dtype) else float
    return mapped(formula, None, [x, *(ir.constant(each, dtype) for each in settings)])


@operator("LeakyRelu")
def _leaky_relu(x: Value, *, alpha: float) -> Value:
    return _tuned(activations.leaky_relu, x, alpha)


@operator("Elu")
def _elu(x: Value, *, alpha: float) -> Value:
    return _tuned(activations.elu, x, alpha)


@operator("Selu")
def _selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return _tuned(lambda x, a, g: activations.elu(x, a) * g, x, alpha, gamma)


@operator("Celu")
def _celu(x: Value, *, alpha: float) -> Value:
    return _tuned(activations.celu, x, alpha)


@operator("ThresholdedRelu")
def _thresholded_relu(x: Value, *, alpha: float) -> Value:
    return _tuned(lambda x, least: f.where(f.greater(x, least), x, 0), x, alpha)


@operator("HardSigmoid")
def _hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return _tuned(activations.hard_sigmoid, x, alpha, beta)


@operator("Swish")
def _swish(x: Value, *, alpha: float) -> Value:
    if alpha == 1:
        return _tuned(activations.swish, x)
    return _tuned(lambda x, a: x * f.sigmoid(x * a), x, alpha)


@operator("Gelu")
def _gelu(x: Value, *, approximate: str) -> Value:
    is_exact = choice(approximate, "approximate", ("none", "tanh")) == "none"
    return _tuned(activations.gelu if is_exact else activations.gelu_by_tanh, x)


@operator("Shrink")
def _shrink(x: Value, *, bias: float, lambd: float) -> Value:
    def formula(x: Formula, bias: Formula, edge: Formula) -> Formula:
        return f.where(f.greater(-edge, x), x + bias, f.where(f.greater(x, edge), x - bias, 0))

    return _tuned(formula, x, bias, lambd)


@operator("Clip")
def _clip(x: Value, min: Any = None, max: Any = None) -> Value:
    """If the bounds cross, `max` wins. One that is NaN bounds nothing."""
    for name, bound, formula, is_past in (
        ("min", min, lambda x, low: f.where(f.greater(low, x), low, x), np.less),
        ("max", max, lambda x, high: f.where(f.greater(x, high), high, x), np.greater),
    ):

        def function(x: Any, bound: Any, is_past: Any = is_past) -> Any:
            return np.where(is_past(x, bound), bound, x)

        if bound is not None:
            bound = bound if isinstance(bound, Value) else ir.constant(bound, exact(x))
            x = mapped(formula, function, [x, single(bound, name)])
    return x


@operator("IsNaN")
def _is_nan(x: Value) -> Value:
    return mapped(lambda x: f.where(f.is_nan(x), 1, 0), np.isnan, [x], BOOL)


@operator("IsInf")
def _is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    def formula(x: Formula) -> Formula:
        positive = f.where(f.same(x, math.inf), bool(detect_positive), 0)
        return f.where(f.same(x, -math.inf), bool(detect_negative), positive)

    if not (detect_negative or detect_positive):
        return ir.constant(False).broadcast(x.shape)
    # PyTorch's exporters cast a half up first, and mean to ask whether it has overflowed.
    return mapped(formula, None, [before_casts(x)], BOOL)
