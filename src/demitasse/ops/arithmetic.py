"""Operators that are a formula, or a few steps of other operators."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Literal

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import arrays_of, choice, flag, integer
from demitasse.ir.dtypes import dtype_of, floating, inexact, is_float, real, widened, working
from demitasse.ir.numbers import kind_of
from demitasse.ir.primitive import Array, ArrayLike, ArrayOrNumber
from demitasse.ir.ragged import Grouping
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import activations
from demitasse.ops.elementwise import (
    broadcast_shapes,
    common_dtype,
    evaluated,
    parameter,
    pointwise,
)
from demitasse.ops.registry import op
from demitasse.primitives.movement import CheckFinite
from demitasse.primitives.segments.gather_apply import sum_over
from demitasse.primitives.segments.softmax import Softmax

#: How many arrays one kernel adds.
_ADDENDS = 8


@op
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`. NaN passes through, and the gradient at 0 is 0.

    >>> dm.relu([-2, 0, 3])
    array([0, 0, 3])

    Args:
        x: Any array.

    Returns:
        An array with the shape and dtype of `x`.
    """

    def formula(x: Formula) -> Formula:
        return f.straight_through(activations.relu(x), f.where(f.greater(x, 0), x, 0))

    return evaluated(formula, x=ir.array(x, "x"))


@op
def gelu(x: ArrayLike, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    """`x` times the normal distribution function of `x`.

    >>> dm.gelu([-np.inf, -1, 0, 1]).round(4).tolist()
    [0.0, -0.1587, 0.0, 0.8413]

    Args:
        x: Any array.
        approximate: With tanh, the approximation that BERT and GPT-2 were trained with.

    Returns:
        An array with the shape and dtype of `x`, or in float64 if `x` holds integers.
    """
    arrays = {"x": ir.array(x, "x")}
    is_exact = choice(approximate, "approximate", ("none", "tanh")) == "none"

    def formula(x: Formula) -> Formula:
        y = activations.gelu(x) if is_exact else activations.gelu_by_tanh(x)
        return f.straight_through(y, f.where(f.greater(x, 100), x, y))  # Or else inf * 0.

    return pointwise(formula, arrays, inexact(common_dtype(arrays)))


@op(batching="axis")
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x))` along an axis. Where all is -inf, the result is 0.

    >>> dm.softmax([[0.0, 0], [-np.inf, 3]]).tolist()
    [[0.5, 0.5], [0.0, 1.0]]

    Args:
        x: An array.
        axis: The one along which the result sums to 1.

    Returns:
        An array with the shape of `x`, in its dtype, or float64 for integers.
    """
    primitive = Softmax(Grouping("even", 1), integer(axis, "axis"), log=False, name="x")
    return ir.apply(primitive, (ir.array(x, "x"), None, None, None))[0]


@op
def sincos(x: ArrayLike) -> tuple[Array, Array]:
    """The sine and the cosine, accurate however large the angle.

    >>> dm.sincos([0.0])
    (array([0.]), array([1.]))

    Args:
        x: Angles, in radians.

    Returns:
        Two arrays with the shape of `x`, in its dtype, or float64 for integers.
    """
    arrays = {"x": ir.array(x, "x")}
    dtype = inexact(common_dtype(arrays))
    return pointwise(f.sin, arrays, dtype), pointwise(f.cos, arrays, dtype)


@op
def sum_squares(x: ArrayLike) -> Array:
    """The sum of the squares of all elements.

    >>> dm.sum_squares([3.0, 4])
    array(25.)

    Args:
        x: An array.

    Returns:
        An array of shape `()` in the dtype of `x`, or 64-bit for integers.
    """
    x = ir.array(x, "x")
    dtype = widened(real(x.dtype, "x"))
    return sum_over(lambda x: x * x, [x], x.shape, 0, len(x.shape), dtype)


@op
def axpy(alpha: ArrayOrNumber, x: ArrayLike, y: ArrayLike) -> Array:
    """`alpha * x + y` as a new array. All three broadcast.

    >>> dm.axpy(2, [1.0, 2], [10.0, 20])
    array([12., 24.])

    Args:
        alpha: An array, or a Python number, which has no gradient.
        x, y: Arrays.

    Returns:
        An array of the broadcast shape, in the common dtype of `x` and `y`. Integers promote with
        `alpha`.
    """
    arrays = {"x": ir.array(x, "x"), "y": ir.array(y, "y")}
    dtype = inexact(common_dtype(arrays)) if kind_of(alpha) is float else common_dtype(arrays)
    arrays["alpha"] = parameter(alpha, "alpha", dtype_of(working(dtype)))
    if not is_float(dtype) and kind_of(alpha) is not int:
        dtype = common_dtype(arrays)
    return pointwise(lambda x, y, alpha: alpha * x + y, arrays, dtype)


@op
def add_n(arrays: Sequence[ArrayLike]) -> Array:
    """The sum of some arrays of one shape, from first to last. Halves round once.

    >>> dm.add_n([[1, 2], [10, 20], [100, 200]])
    array([111, 222])

    Args:
        arrays: A list of one or more.

    Returns:
        An array of that shape, in their common dtype.
    """
    named = arrays_of(ir.array, arrays, "arrays")
    dtype, pending = common_dtype(named), list(named.items())
    for name, array in pending:
        if array.shape != (shape := pending[0][1].shape):
            raise BadValue(f"{name} has shape {array.shape}, but arrays[0] has shape {shape}")

    def add(*terms: Formula) -> Formula:
        return functools.reduce(operator.add, terms)

    while len(pending) > _ADDENDS:
        total = pointwise(add, dict(pending[:_ADDENDS]), dtype_of(working(dtype)))
        pending[:_ADDENDS] = [("the sum so far", total)]
    return pointwise(add, dict(pending), dtype)


@op
def fake_quantize(
    x: ArrayLike,
    low: ArrayOrNumber,
    high: ArrayOrNumber,
    *,
    bits: int = 8,
    narrow_range: bool = False,
) -> Array:
    """Round to the `2**bits` even levels from `low` to `high`, shifted so that 0 is a level.

    >>> dm.fake_quantize([-5.0, 0.4, 0.6, 9], -1, 2, bits=2)
    array([-1.,  0.,  1.,  2.])

    The gradient passes straight through to `x` within the range, and to `low` or `high` beyond it.

    Args:
        x: An array of floats.
        low, high: Python numbers, or arrays that broadcast to `x`, such as one entry for each
            channel.
        bits: From 2 to 16.
        narrow_range: Drop one level.

    Returns:
        An array with the shape and dtype of `x`.
    """
    x, bits = ir.array(x, "x"), integer(bits, "bits", 2)
    if bits > 16:
        raise BadValue(f"bits is {bits}, but must be from 2 to 16")
    dtype, steps = floating(x.dtype, "x"), 2**bits - 1 - flag(narrow_range, "narrow_range")
    exact = dtype_of(working(dtype))
    ends = {name: parameter(v, name, exact) for name, v in [("low", low), ("high", high)]}
    shapes = {name: tuple(array.shape) for name, array in ({"x": x} | ends).items()}
    if broadcast_shapes(shapes) != shapes["x"]:
        raise BadValue(f"low and high must broadcast to the shape of x, but they are {shapes}")
    span = pointwise(lambda a, b: f.where(f.greater(b, a), b - a, math.nan), ends, exact)
    ir.require(*ir.apply(CheckFinite(rule="high must be above low, by a finite amount"), (span,)))

    def quantize(x: Formula, low: Formula, high: Formula) -> Formula:
        step = (high - low) / steps
        zero = f.clip(f.floor(-low / step + 0.5), 0, steps)
        bottom, top = -zero * step, (f.term(steps) - zero) * step
        level = f.floor((f.clip(x, bottom, top) - bottom) / step + 0.5)
        surrogate = f.where(f.greater(bottom, x), low, f.where(f.greater(x, top), high, x))
        return f.straight_through((level - zero) * step, surrogate)

    return pointwise(quantize, {"x": x} | ends, dtype)
