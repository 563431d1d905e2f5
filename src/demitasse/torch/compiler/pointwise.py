"""ATen's pointwise operators, as formulas."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from demitasse import ir
from demitasse.cuda.tensors import TO_NUMPY
from demitasse.ir.dtypes import INT64, DType, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import ONE, ZERO, Formula
from demitasse.ops import activations
from demitasse.ops.elementwise import ceil, cosh, parameter, pointwise, rounded, sinh
from demitasse.torch.compiler.table import Kind, aten

_BOOL = np.dtype(bool)
#: A formula holds its constants as float64, which is exact for smaller integers.
_EXACT = 1 << 53


def number(value: Any, dtype: DType) -> Value:
    found: Value = parameter(int(value) if type(value) is bool else value, "a number", dtype)
    return found


def converted(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    y: Value = pointwise(_truth if dtype == _BOOL else lambda x: x, {"x": x}, dtype)
    return y


def computed(
    function: Callable[..., Formula], *operands: Any, dtype: DType, exact: DType | None = None
) -> Value:
    """A formula of arrays and numbers, which are first converted to `exact`, or else to `dtype`."""
    exact, arrays = dtype if exact is None else exact, dict[str, Value]()
    for place, x in enumerate(operands):
        if isinstance(x, Value):
            # A formula reads other arrays as they are, and would compute in the widest.
            is_wider = x.dtype.itemsize > exact.itemsize and is_float(x.dtype) == is_float(exact)
            arrays[str(place)] = converted(x, exact) if is_wider else x
        elif ir.varies(x) or not (x and abs(x) < _EXACT):  # A formula would fold `x * 0` away.
            arrays[str(place)] = number(x, exact)
    if exact != dtype and exact != _BOOL and all(x.dtype != exact for x in arrays.values()):
        arrays["the dtype"] = number(0, exact)

    def formula(*leaves: Formula) -> Formula:
        given = dict(zip(arrays, leaves, strict=True))
        return function(*[given.get(str(n)) or f.term(x) for n, x in enumerate(operands)])

    y: Value = pointwise(formula, arrays or {"the dtype": number(0, exact)}, dtype)
    return y


def _promoted(*operands: Any) -> DType:
    """In each kind of dtype, an array with axes outranks one without, and that a number."""

    def rank(x: Any) -> tuple[int, int, int]:
        if not isinstance(x, Value):
            return 2 if type(x) is float else type(x) is not bool, 0, 0
        return "bif".index(x.dtype.kind), 1 + bool(x.ndim), x.dtype.itemsize

    first = max(operands, key=rank)
    if type(first) is float:
        return TO_NUMPY[torch.get_default_dtype()]
    return first.dtype if isinstance(first, Value) else (_BOOL, INT64)[rank(first)[0]]


def _truth(x: Formula) -> Formula:
    return f.where(f.same(x, 0), 0, 1)


def _are_floats(*arguments: Any, **options: Any) -> bool:
    return any(hasattr(x, "dtype") and x.is_floating_point() for x in arguments)


def _are_bools(*arguments: Any) -> bool:
    return all(str(getattr(x, "dtype", "")) == "torch.bool" for x in arguments)


def _are_numbers(*arguments: Any, **options: Any) -> bool:
    return not _are_bools(*[x for x in arguments if hasattr(x, "dtype")])


def _register(names: str, function: Callable[..., Formula], covers: Any = _are_numbers) -> None:
    def rule(*operands: Any, dtype: DType) -> Value:
        return computed(function, *operands, dtype=dtype)

    aten(*names.split(), kind=Kind.POINTWISE, covers=covers)(rule)


def _register_test(names: str, function: Callable[..., Formula], covers: Any = None) -> None:
    def rule(*operands: Any, dtype: DType) -> Value:
        return computed(function, *operands, dtype=dtype, exact=_promoted(*operands))

    aten(*names.split(), kind=Kind.POINTWISE, covers=covers)(rule)


def _equal(a: Formula, b: Formula, yes: float = 1) -> Formula:
    return f.where(f.same(a, b), f.where(f.is_nan(a), 1 - yes, yes), 1 - yes)


def _above(a: Formula, b: Formula, otherwise: f.Term = 0) -> Formula:
    return f.where(f.greater(a, b), 1, otherwise)


_register("neg", Formula.__neg__)
_register("abs", abs)
_register("relu", activations.relu)
_register("mul.Tensor mul.Scalar", Formula.__mul__)
_register("div.Tensor div.Scalar", Formula.__truediv__)
_register("maximum clamp_min", f.maximum)
_register("minimum clamp_max", f.minimum)
_register("sgn sign", lambda x: _above(x, ZERO, f.where(f.greater(ZERO, x), -1, 0)))
_register("reciprocal", lambda x: 1 / x)
_register("rsqrt", lambda x: 1 / f.sqrt(x))
_register("silu", lambda x: x * f.sigmoid(x))
_register("mish", lambda x: x * f.tanh(f.softplus(x)))
for _name in "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf":
    _register(_name, getattr(f, _name))
for _name, _formula in {"sinh": sinh, "cosh": cosh, "ceil": ceil, "round": rounded}.items():
    _register(_name, _formula, _are_floats)
_register("floor", f.floor, _are_floats)
_register("sigmoid_backward", lambda grad, y: grad * (ONE - y) * y)
_register("tanh_backward", lambda grad, y: grad * (ONE - y * y))
_register(
    "threshold_backward", lambda g, x, t: f.where(f.greater(x, t), g, f.where(f.is_nan(x), g, 0))
)

_register_test("eq.Tensor eq.Scalar", _equal)
_register_test("ne.Tensor ne.Scalar", lambda a, b: _equal(a, b, 0))
_register_test("gt.Tensor gt.Scalar", _above)
_register_test("lt.Tensor lt.Scalar", lambda a, b: _above(b, a))
_register_test("ge.Tensor ge.Scalar", lambda a, b: _above(a, b, _equal(a, b)))
_register_test("le.Tensor le.Scalar", lambda a, b: _above(b, a, _equal(a, b)))
_register_test("isnan", lambda x: f.where(f.is_nan(x), 1, 0), _are_floats)
_register_test("isinf", lambda x: _equal(abs(x), f.term(math.inf)), _are_floats)
_register_test("logical_not bitwise_not", lambda x: f.where(f.same(x, 0), 1, 0), _are_bools)
_register_test("logical_and bitwise_and.Tensor", Formula.__mul__, _are_bools)
_register_test("logical_or bitwise_or.Tensor", lambda a, b: f.where(f.same(a, 0), b, 1), _are_bools)


@aten("add.Tensor", "add.Scalar", kind=Kind.POINTWISE, covers=_are_numbers)
def _add(a: Any, b: Any, alpha: Any = 1, *, dtype: DType) -> Value:
    return computed(lambda a, b, alpha: a + b * alpha, a, b, alpha, dtype=dtype)


@aten("sub.Tensor", "sub.Scalar", kind=Kind.POINTWISE, covers=_are_numbers)
def _subtract(a: Any, b: Any, alpha: Any = 1, *, dtype: DType) -> Value:
    return computed(lambda a, b, alpha: a - b * alpha, a, b, alpha, dtype=dtype)


_POWERS: dict[float, Callable[[Formula], Formula]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: f.sqrt,
    -0.5: lambda x: 1 / f.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@aten(
    "pow.Tensor_Scalar",
    kind=Kind.POINTWISE,
    covers=lambda x, power: _are_floats(x) and type(power) in (int, float) and power in _POWERS,
)
def _power(x: Value, power: float, *, dtype: DType) -> Value:
    return computed(_POWERS[power], x, dtype=dtype)


@aten("clamp", kind=Kind.POINTWISE, covers=_are_numbers)
def _clamp(x: Value, low: Any = None, high: Any = None, *, dtype: DType) -> Value:
    x = x if low is None else computed(f.maximum, x, low, dtype=dtype)
    return x if high is None else computed(f.minimum, x, high, dtype=dtype)


@aten("where.self", kind=Kind.POINTWISE)
def _where(condition: Value, yes: Any, no: Any, *, dtype: DType) -> Value:
    return computed(lambda c, a, b: f.where(f.greater(c, 0), a, b), condition, yes, no, dtype=dtype)


@aten("masked_fill.Scalar", "masked_fill.Tensor", kind=Kind.POINTWISE, covers=_are_floats)
def _masked_fill(x: Value, mask: Value, value: Any, *, dtype: DType) -> Value:
    return _where(mask, value, x, dtype=dtype)


@aten("leaky_relu", kind=Kind.POINTWISE)
def _leaky_relu(x: Value, slope: float = 0.01, *, dtype: DType) -> Value:
    return computed(activations.leaky_relu, x, slope, dtype=dtype)


@aten("leaky_relu_backward", kind=Kind.POINTWISE, covers=lambda g, x, slope, is_result: slope > 0)
def _leaky_relu_backward(grad: Value, x: Value, slope: float, _: bool, *, dtype: DType) -> Value:
    return computed(lambda g, x, a: f.where(f.greater(x, 0), g, g * a), grad, x, slope, dtype=dtype)


@aten("gelu", kind=Kind.POINTWISE)
def _gelu(x: Value, *, approximate: str = "none", dtype: DType) -> Value:
    """PyTorch multiplies -inf by 0, where ours has the limit."""
    unit = activations.gelu if approximate == "none" else activations.gelu_by_tanh
    return computed(lambda x: f.where(f.same(x, -math.inf), math.nan, unit(x)), x, dtype=dtype)


@aten("native_dropout_backward", kind=Kind.POINTWISE)
def scaled_where_kept(x: Value, mask: Value, scale: float, *, dtype: DType) -> Value:
    return computed(lambda x, mask, scale: x * (mask * scale), x, mask, scale, dtype=dtype)


@aten("clone", "lift_fresh_copy", kind=Kind.POINTWISE)
def _clone(x: Value) -> Value:
    """No value is written twice, and an output gets memory of its own."""
    return x


@aten("_to_copy", kind=Kind.POINTWISE)
def _to(x: Value, *, dtype: DType) -> Value:
    return converted(x, dtype)


@aten("copy", kind=Kind.POINTWISE)
def _copy(x: Value, source: Value, non_blocking: bool = False) -> Value:
    return converted(source, x.dtype).broadcast(x.shape)


@aten("log_sigmoid_forward")
def _log_sigmoid(x: Value, *, dtype: DType) -> tuple[Value, Value]:
    """With what PyTorch's own gradient reads."""
    powers = computed(lambda x: f.exp(-abs(x)), x, dtype=dtype)
    return computed(lambda x: -f.softplus(-x), x, dtype=dtype), powers
