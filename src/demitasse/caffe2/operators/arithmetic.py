"""Arithmetic and comparisons

Two arrays broadcast as in NumPy. With `broadcast=1`, `b` must instead match a run of the axes of
`a`: the last ones, or those from `axis` on, or from the letter `axis_str` of `order`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import (
    alike,
    column,
    fitted,
    holding,
    listed,
    of_one_dtype,
    require_bools,
    with_rank,
)
from demitasse.caffe2.runtime.backward import Backward, passes, stops, through
from demitasse.caffe2.runtime.schema import OperatorContext, operator, register
from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import NumPyArray, floating, is_float, real
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.arithmetic import add_n
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import broadcast_shapes, evaluated, pointwise


class Broadcasting(NamedTuple):
    broadcast: bool = False
    axis: int = -1
    axis_str: str = ""
    order: str = "NCHW"


def aligned(a: Value, b: Value, rule: Broadcasting) -> Value:
    """`b`, in a shape that NumPy's rule lines up with `a` as this rule does."""
    if not rule.broadcast:
        return b
    if b.size == 1:
        return ir.reshape(b, ())
    axis = a.ndim - b.ndim if rule.axis == -1 else rule.axis
    if rule.axis_str:
        if rule.axis != -1 or len(rule.axis_str) != 1 or rule.axis_str not in rule.order:
            raise BadValue(f"axis_str is {rule.axis_str!r}, but must be a letter of {rule.order}")
        axis = rule.order.index(rule.axis_str)
    sized = [number for number, size in enumerate(b.shape) if size != 1]
    first, end = sized[0], sized[-1] + 1
    if axis < 0 or b.ndim > a.ndim or a.shape[axis + first : axis + end] != b.shape[first:end]:
        raise BadValue(f"b has shape {b.shape}, but must match a, {a.shape}, from axis {axis} on")
    return ir.reshape(b, (*b.shape[first:end], *[1] * (a.ndim - axis - end)))


def _shape(a: Value, b: Value) -> tuple[int, ...]:
    return broadcast_shapes({"a": a.shape, "b": b.shape})


def _by_numpy(function: Any, a: Value, b: Value, dtype: Any) -> Value:
    return ir.host(function, [a, b], shape := _shape(a, b), dtype, math.prod(shape))


def _whole_quotient(a: NumPyArray, b: NumPyArray) -> Any:
    if not b.all():
        raise BadValue("b holds 0, by which integers cannot be divided")
    return (a - np.fmod(a, b)) // b


def _register_arithmetic(name: str, formula: Callable[..., Formula], doc: str, **more: Any) -> None:
    def definition(a: Value, b: Value, *, rule: Broadcasting, site: OperatorContext) -> Any:
        of_one_dtype(a=a, b=b)
        # The gradient reads the shape of each input after the run.
        shape = _shape(a, aligned(a, b, rule))
        for blob, x in zip(site.proto.input, (a, b), strict=True):
            if blob in site.proto.output and x.shape != shape:
                raise BadValue(f"{blob!r} cannot change in place from shape {x.shape} to {shape}")
        if real(a.dtype, "a").kind == "b":
            raise BadType("a has dtype bool, but must hold numbers")
        if name == "Div" and not is_float(a.dtype):
            return _by_numpy(_whole_quotient, a, aligned(a, b, rule), a.dtype)
        return evaluated(formula, a=a, b=aligned(a, b, rule))

    register(name, definition, doc=doc, **more)


def _slopes(
    rule: Broadcasting, slopes: Sequence[Callable[..., Formula]], **arrays: Value
) -> list[Value]:
    """The gradients of `a` and `b`, from formulas of all the arrays."""
    a, b = arrays["a"], arrays["b"]
    arrays["b"], dtype = aligned(a, b, rule), real(arrays["dy"].dtype, "dy")
    for name in {"dy", "y"} & set(arrays):
        arrays[name] = fitted(arrays[name], _shape(a, arrays["b"]), name)
    return [
        ir.reshape(summed(slope, arrays, arrays[name].shape, dtype), like.shape)
        for name, like, slope in zip("ab", (a, b), slopes, strict=True)
    ]


_register_arithmetic("Add", Formula.__add__, "`a + b`.")
_register_arithmetic("Sub", Formula.__sub__, "`a - b`.")
_register_arithmetic("Mul", Formula.__mul__, "`a * b`.")
_register_arithmetic("Div", Formula.__truediv__, "`a / b`. Integers round toward zero.")


@operator("AddGradient", "da db", shapes_only="a b")
def _add_gradient(dy: Value, a: Value, b: Value, *, rule: Broadcasting) -> Any:
    return _slopes(rule, [lambda g, a, b: g] * 2, dy=dy, a=a, b=b)


@operator("SubGradient", "da db", shapes_only="a b")
def _sub_gradient(dy: Value, a: Value, b: Value, *, rule: Broadcasting) -> Any:
    return _slopes(rule, [lambda g, a, b: g, lambda g, a, b: -g], dy=dy, a=a, b=b)


@operator("MulGradient", "da db")
def _mul_gradient(dy: Value, a: Value, b: Value, *, rule: Broadcasting) -> Any:
    return _slopes(rule, [lambda g, a, b: g * b, lambda g, a, b: g * a], dy=dy, a=a, b=b)


@operator("DivGradient", "da db", shapes_only="a")
def _div_gradient(
    dy: Value, a: Value, b: Value, y: Value | None = None, *, rule: Broadcasting
) -> Any:
    """The gradient of `Div`. With three inputs it is the older form, which takes `b, y, dy`."""
    if y is None:
        b, y, dy = dy, a, b
    floating(dy.dtype, "dy")
    slopes = [lambda g, a, b, y: g / b, lambda g, a, b, y: -g * y / b]
    return _slopes(rule, slopes, dy=dy, a=a, b=b, y=y)


def _power_gradient(backward: Backward) -> None:
    exponent, (dx,) = backward.argument("exponent"), backward.blobs("da")
    if backward.has("b"):
        backward.emit("PowGradient", "dy a b y", "da db")
    elif exponent == 0:
        backward.emit("ConstantFill", "dy", [dx], inherits=False, value=0.0)
    elif exponent is None:
        raise BadValue("it needs an exponent, as an argument or as an input")
    else:
        factor = f"_{dx}_slope"
        # In place the slope follows from the result, unless an even power has lost the sign.
        if backward.op.input[0] in backward.op.output and exponent % 2:
            backward.emit("Abs", "y", [factor], inherits=False)
            slope, power = factor, (exponent - 1) / exponent
        else:
            slope, power = backward.input(0), exponent - 1
        backward.emit("Pow", [slope], [factor], inherits=False, exponent=float(power))
        backward.emit("Mul", [factor, *backward.blobs("dy")], [dx], inherits=False)
        backward.emit("Scale", [dx], [dx], inherits=False, scale=float(exponent))


@operator("Pow", gradient=_power_gradient)
def _power(
    a: Value,
    b: Value | None = None,
    *,
    exponent: float | None = None,
    rule: Broadcasting,
) -> Any:
    """`a` to the power of `b`, or of `exponent`."""
    floating(a.dtype, "a")
    if b is not None:
        of_one_dtype(a=a, b=b)
        return _by_numpy(np.power, a, aligned(a, b, rule), a.dtype)
    if exponent is None:
        raise BadValue("it needs an exponent, as an argument or as an input")
    if exponent in (1, 2, -1):
        return evaluated(lambda x: 1 / x if exponent < 0 else x**exponent, a=a)
    return _by_numpy(np.power, a, ir.constant(exponent, a.dtype), a.dtype)


@operator("PowGradient", "da db")
def _power_slopes(dy: Value, a: Value, b: Value, y: Value, *, rule: Broadcasting) -> Any:
    """The gradient of `Pow` with two inputs. It is 0 where the result does not change."""
    floating(a.dtype, "a")
    lower = _by_numpy(lambda a, b: a ** (b - 1), a, aligned(a, b, rule), a.dtype)
    slopes = [
        lambda g, a, b, y, lower: f.where(f.same(b, 0), 0, g * b * lower),
        lambda g, a, b, y, lower: f.where(f.same(a, 0), 0, g * y * f.log(a)),
    ]
    return _slopes(rule, slopes, dy=dy, a=a, b=b, y=y, lower=lower)


def _equal(a: Formula, b: Formula) -> Formula:
    return f.where(f.same(a, b), f.where(f.is_nan(a), 0, 1), 0)


#: As kernels, these can decide the branches and loops of a compiled net.
_DECISIONS: dict[str, Callable[..., Formula]] = {
    "EQ": _equal,
    "NE": lambda a, b: f.ONE - _equal(a, b),
    "LT": lambda a, b: f.where(f.greater(b, a), 1, 0),
    "LE": lambda a, b: f.where(f.greater(b, a), 1, _equal(a, b)),
    "GT": lambda a, b: f.where(f.greater(a, b), 1, 0),
    "GE": lambda a, b: f.where(f.greater(a, b), 1, _equal(a, b)),
    "And": f.minimum,
    "Or": f.maximum,
}


def _register_logical(name: str, function: Any, kinds: str, doc: str) -> None:
    def definition(a: Value, b: Value, *, rule: Broadcasting) -> Value:
        of_one_dtype(a=a, b=b)
        if a.dtype.kind not in kinds:
            raise BadType(f"a has dtype {a.dtype}, for which {doc} is not defined")
        if name in _DECISIONS and not a.dtype.hasobject:
            arrays = {"a": a, "b": aligned(a, b, rule)}
            decided: Value = pointwise(_DECISIONS[name], arrays, np.dtype(bool))
            return decided
        dtype = a.dtype if name.startswith("Bitwise") else bool
        return _by_numpy(function, a, aligned(a, b, rule), dtype)

    register(name, definition, doc=f"{doc}.", gradient=stops)


for _name, _function, _kinds, _sign in [
    ("EQ", np.equal, "biufVO", "=="),
    ("NE", np.not_equal, "biufVO", "!="),
    ("LT", np.less, "biufV", "<"),
    ("LE", np.less_equal, "biufV", "<="),
    ("GT", np.greater, "biufV", ">"),
    ("GE", np.greater_equal, "biufV", ">="),
    ("And", np.logical_and, "b", "and"),
    ("Or", np.logical_or, "b", "or"),
    ("Xor", np.logical_xor, "b", "^"),
    ("BitwiseAnd", np.bitwise_and, "biu", "&"),
    ("BitwiseOr", np.bitwise_or, "biu", "|"),
    ("BitwiseXor", np.bitwise_xor, "biu", "^"),
]:
    _register_logical(_name, _function, _kinds, f"`a {_sign} b`")


def _where_gradient(backward: Backward) -> None:
    mask, dy = backward.blobs("mask dy")
    zeros = backward.filled(dy, 0)
    backward.emit("Where", [mask, dy, zeros], "da")
    backward.emit("Where", [mask, zeros, dy], "db")


@operator("Where", gradient=_where_gradient)
def _where(mask: Value, a: Value, b: Value, *, broadcast_on_rows: bool = False) -> Any:
    """`a` where `mask` is true, and elsewhere `b`. The mask has their shape, or one entry a row."""
    of_one_dtype(a=a, b=b)
    alike(a=a, b=b)
    require_bools(mask)
    mask = fitted(mask, a.shape[: 1 if broadcast_on_rows else None], "mask")
    mask = column(mask, a.ndim) if mask.ndim < a.ndim else mask
    if a.dtype.hasobject:
        return ir.host(np.where, [mask, a, b], a.shape, a.dtype)
    return evaluated(lambda a, b, mask: f.where(f.greater(mask, 0), a, b), a=a, b=b, mask=mask)


def _by_row(x: Value, numbers: Value, name: str) -> Value:
    with_rank(x, "x", 1)
    floating(x.dtype, "x")
    return column(holding(numbers, x.shape[:1], name), x.ndim)


def _row_gradient(backward: Backward) -> None:
    backward.emit("RowMul", "dy w", "dx")
    terms = backward.step("Mul", *backward.blobs("dy x"))
    backward.give("w", backward.step("ReduceTailSum", terms))


@operator("RowMul", gradient=_row_gradient)
def _row_product(x: Value, w: Value) -> Any:
    """Each row of `x` times its entry of `w`."""
    return evaluated(Formula.__mul__, x=x, w=_by_row(x, w, "w"))


@operator("SquareRootDivide", gradient=through("SquareRootDivide", "dy count"))
def _over_root(x: Value, count: Value) -> Any:
    """Each row of `x` over the square root of its count, unless that is 0."""
    counts = _by_row(x, count, "count")
    return evaluated(lambda x, n: f.where(f.same(n, 0), x, x / f.sqrt(n)), x=x, count=counts)


# Any number of arrays of one shape

#: How many arrays one kernel takes.
_AT_ONCE = 8


def _uniform(xs: Sequence[Value]) -> dict[str, Value]:
    alike(**(named := listed("xs", xs)))
    of_one_dtype(**named)
    return named


@operator("Sum SumInt", gradient=passes)
def _sum(*xs: Value) -> Any:
    """The sum of arrays of one shape."""
    return add_n(list(_uniform(xs).values())) if xs[1:] else xs[0]


@operator("Mean")
def _mean(*xs: Value) -> Any:
    """The mean of arrays of one shape."""
    floating(xs[0].dtype, "xs[0]")
    return evaluated(Formula.__truediv__, total=_sum(*xs), count=len(xs))


@operator("MeanGradient", "dxs...")
def _mean_gradient(dy: Value, *, site: OperatorContext) -> Any:
    floating(dy.dtype, "dy")
    return [evaluated(Formula.__truediv__, dy=dy, count=site.outputs)] * site.outputs


def _extreme_gradient(backward: Backward) -> None:
    """A blob that is given twice does not tie with itself."""
    numbers = sorted({x: n for n, x in reversed(list(enumerate(backward.op.input)))}.values())
    read = [*backward.blobs("y dy"), *map(backward.input, numbers)]
    backward.emit(f"{backward.op.type}Gradient", read, map(backward.input_gradient, numbers))


def _register_extreme(name: str, step: Callable[..., Formula]) -> None:
    def folded(*xs: Formula) -> Formula:
        """From the right, as a step's formula repeats its first operand most."""
        return functools.reduce(lambda rest, x: step(x, rest), reversed(xs))

    def forward(*xs: Value) -> Value:
        pending = list(_uniform(xs).values())
        while pending[1:]:
            some = listed("xs", pending[:_AT_ONCE])
            pending[:_AT_ONCE] = [evaluated(folded, **some)]
        return pending[0]

    def backward(y: Value, dy: Value, *xs: Value) -> list[Value]:
        alike(y=y, dy=dy, **listed("xs", xs))
        slope = lambda g, x, y: f.where(f.same(x, y), g, 0)  # noqa: E731
        return [evaluated(slope, dy=dy, x=x, y=y) for x in xs]

    doc = f"The {name.lower()} of arrays of one shape. NaN wins."
    register(name, forward, doc=doc, gradient=_extreme_gradient)
    register(f"{name}Gradient", backward, "dxs...")


_register_extreme("Max", f.maximum)
_register_extreme("Min", f.minimum)


def weighted_terms(pairs: Sequence[Value]) -> list[tuple[Value, Value]]:
    if len(pairs) % 2:
        raise BadValue("each array must be followed by its weight")
    weights = [holding(weight, (), "a weight") for weight in pairs[1::2]]
    return list(zip(pairs[::2], weights, strict=True))


def weighted_total(*terms: Formula) -> Formula:
    return sum((x * w for x, w in zip(terms[::2], terms[1::2], strict=True)), f.ZERO)


def _weighted_gradient(backward: Backward) -> None:
    count, of_weights = len(backward.op.input), backward.argument("grad_on_w")
    if of_weights is None:
        of_weights = any(map(backward.wants_number, range(1, count, 2)))
    read = [backward.input(i, shape_only=not (of_weights or i % 2)) for i in range(count)]
    wanted = [*range(0, count, 2), *range(1, count * bool(of_weights), 2)]
    arguments: Any = {"grad_on_w": 1} if of_weights else {}
    grads = map(backward.input_gradient, wanted)
    backward.emit("WeightedSumGradient", backward.blobs("dy") + read, grads, **arguments)


@operator("WeightedSum", gradient=_weighted_gradient)
def _weighted_sum(*pairs: Value, grad_on_w: bool = False) -> Value:
    """The sum of arrays of one shape, each followed by a weight of one element."""
    pending = weighted_terms(pairs)
    floating(_uniform([x for x, _ in pending])["xs[0]"].dtype, "xs[0]")
    while True:
        some = listed("terms", [each for pair in pending[:_AT_ONCE] for each in pair])
        total: Value = evaluated(weighted_total, **some)
        if len(pending) <= _AT_ONCE:
            return total
        pending[:_AT_ONCE] = [(total, ir.constant(1, total.dtype))]


@operator("WeightedSumGradient", "grads...")
def _weighted_slopes(dy: Value, *pairs: Value) -> list[Value]:
    """The gradient of each array of `WeightedSum`, and then of each weight."""
    terms = weighted_terms(pairs)
    alike(dy=dy, **listed("xs", pairs[::2]))
    of_weights = [summed(Formula.__mul__, {"dy": dy, "x": x}, (), dy.dtype) for x, _ in terms]
    return [
        *(evaluated(Formula.__mul__, dy=dy, w=w) for _, w in terms),
        *(ir.reshape(each, w.shape) for each, w in zip(of_weights, pairs[1::2], strict=True)),
    ]
