"""Functions of the elements of several arrays, which broadcast."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.dtypes import FLOAT64, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import BOOL, converted, exact, mapped, number
from demitasse.onnx.registry import operator
from demitasse.onnx.sizes import known
from demitasse.ops.activations import leaky_relu


def _equal(a: Formula, b: Formula) -> Formula:
    return f.where(f.same(a, b), f.where(f.is_nan(a), 0, 1), 0)


def _greater(a: Formula, b: Formula, otherwise: f.Term = 0) -> Formula:
    return f.where(f.greater(a, b), 1, otherwise)


_ARITHMETIC: dict[str, tuple[Any, Any]] = {
    "Add": (Formula.__add__, np.add),
    "And": (Formula.__mul__, np.logical_and),
    "BitwiseAnd": (None, np.bitwise_and),
    "BitwiseOr": (None, np.bitwise_or),
    "BitwiseXor": (None, np.bitwise_xor),
    "Max": (f.maximum, np.maximum),
    "Min": (f.minimum, np.minimum),
    "Mul": (Formula.__mul__, np.multiply),
    "Or": (f.maximum, np.logical_or),
    "PRelu": (leaky_relu, None),
    "Sub": (Formula.__sub__, np.subtract),
    "Xor": (lambda a, b: abs(a - b), np.logical_xor),
}
_COMPARISONS: dict[str, tuple[Any, Any]] = {
    "Equal": (_equal, np.equal),
    "Greater": (_greater, np.greater),
    "GreaterOrEqual": (lambda a, b: _greater(a, b, _equal(a, b)), np.greater_equal),
    "Less": (lambda a, b: _greater(b, a), np.less),
    "LessOrEqual": (lambda a, b: _greater(b, a, _equal(a, b)), np.less_equal),
}


def _reduced(ways: tuple[Any, Any], dtype: Any, *inputs: Value) -> Value:
    return functools.reduce(lambda a, b: mapped(*ways, [a, b], dtype), inputs)


for _table, _dtype in (_ARITHMETIC, None), (_COMPARISONS, BOOL):
    for _kind, _ways in _table.items():
        operator(_kind)(functools.partial(_reduced, _ways, _dtype))


def _total(first: Value, *others: Value) -> Value:
    return _reduced(_ARITHMETIC["Add"], exact(first), first, *others)


@operator("Sum")
def _sum(*inputs: Value) -> Value:
    return converted(_total(*inputs), inputs[0].dtype)


@operator("Mean")
def _mean(*inputs: Value) -> Value:
    terms = [_total(*inputs), ir.constant(len(inputs), exact(inputs[0]))]
    return mapped(Formula.__truediv__, None, terms, inputs[0].dtype)


def _dividing(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(a: Any, b: Any) -> Any:
        if a.size and not b.all():
            raise BadValue("an integer is divided by 0")
        return function(a, b)

    return checked


def _is_positive(x: Value) -> bool:
    return (entries := known(x)) is not None and all(entry > 0 for entry in entries)


@operator("Div")
def _div(a: Value, b: Value) -> Value:
    """A quotient of integers is rounded towards 0."""
    if is_float(a.dtype):
        return mapped(Formula.__truediv__, np.divide, [a, b])
    formula = f.quotient if _is_positive(b) else None
    return mapped(formula, _dividing(lambda a, b: (a - np.fmod(a, b)) // b), [a, b])


@operator("Mod")
def _mod(a: Value, b: Value, *, fmod: int) -> Value:
    def formula(a: Formula, b: Formula) -> Formula:
        rest = a - f.quotient(a, b) * b
        return rest if fmod else f.where(f.greater(f.ZERO, rest), rest + b, rest)

    function = np.fmod if fmod else np.mod
    if is_float(a.dtype):
        return mapped(None, function, [a, b])
    return mapped(formula if _is_positive(b) else None, _dividing(function), [a, b])


@operator("BitShift")
def _bit_shift(x: Value, by: Value, *, direction: str) -> Value:
    is_left = choice(direction, "direction", ("LEFT", "RIGHT")) == "LEFT"
    return mapped(None, np.left_shift if is_left else np.right_shift, [x, by])


def _power(exponent: float, x: Formula, given: Formula) -> Formula:
    """Only the kind of the exponent shapes the formula, so that a new one needs no new kernel."""
    if exponent in (1, 2, 3, 4):
        return functools.reduce(Formula.__mul__, [x] * int(exponent))
    size = f.sqrt(abs(x)) if exponent == 0.5 else f.exp(f.log(abs(x)) * given)
    if exponent % 1:
        return f.where(f.greater(f.ZERO, x), f.where(f.is_finite(x), math.nan, size), size)
    is_negative = f.greater(f.ZERO, x + 1 / x)  # Of -0 too.
    return f.where(is_negative, -size, size) if exponent % 2 else size


def _any_power(x: Any, exponent: Any) -> Any:
    if x.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        powers = np.power(x, np.abs(exponent).astype(np.uint64), dtype=np.uint64, casting="unsafe")
        return np.where((exponent < 0) & (np.abs(x) != 1), 0, powers.astype(x.dtype))
    return np.power(x.astype(float), exponent.astype(float))


def _typical(exponent: Any) -> float:
    """One that has the same formula, or 0 if none has."""
    if not 0 < abs(by := float(exponent.item())) <= 16:
        return 0
    return by if by in (0.5, 1, 2, 3, 4) else 1.5 if by % 1 else 6 - by % 2


@operator("Pow")
def _pow(x: Value, exponent: Value) -> Value:
    is_one = is_float(x.dtype) and exponent.ndim <= x.ndim and ir.is_same(exponent.size, 1)
    if is_one and (kind := number(ir.host(_typical, [exponent], (), FLOAT64), "Y")):
        return mapped(functools.partial(_power, kind), None, [x, converted(exponent, exact(x))])
    return mapped(None, _any_power, [x, exponent])


@operator("Where")
def where(condition: Value, yes: Value, no: Value) -> Value:
    def formula(condition: Formula, yes: Formula, no: Formula) -> Formula:
        return f.where(f.greater(condition, 0), yes, no)

    return mapped(formula, np.where, [condition, yes, no], yes.dtype)
