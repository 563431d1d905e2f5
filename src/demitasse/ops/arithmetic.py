"""Operators that are a formula, or a few steps of other operators."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import arrays_of, axis_of, bounded, flag, integer
from demitasse.ir.dtypes import dtype_of, floating, inexact, is_float, real, widened, working
from demitasse.ir.geometry import Axis, Geometry
from demitasse.ir.numbers import kind_of
from demitasse.ir.primitive import Array, ArrayLike, ArrayOrNumber
from demitasse.ir.ragged import Grouping
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import broadcast_shapes, common_dtype, parameter, pointwise
from demitasse.ops.registry import op
from demitasse.primitives.movement import CheckFinite
from demitasse.primitives.segments.gather_apply import sum_over
from demitasse.primitives.segments.softmax import Softmax
from demitasse.primitives.windows.resample import Resample

#: How many arrays one kernel adds.
_ADDENDS = 8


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


@op(autocast="float32")
def weighted_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, pos_weight: ArrayOrNumber = 1
) -> Array:
    """The binary cross-entropy of each logit, with positive targets weighted by `pos_weight`.

    >>> dm.weighted_cross_entropy([0.0, 0], [0, 1], pos_weight=2).round(3)
    array([0.693, 1.386])

    That is `(1 - z) * softplus(x) + w * z * softplus(-x)`. All three broadcast.

    Args:
        logits: The `x` above.
        targets: The `z`, from 0 to 1.
        pos_weight: The `w`: an array, or a Python number, which has no gradient.

    Returns:
        An array of the broadcast shape, in the dtype of `logits`, or float64 for integers.
    """
    arrays = {"logits": ir.array(logits, "logits"), "targets": ir.array(targets, "targets")}
    dtype = inexact(real(arrays["logits"].dtype, "logits"))
    arrays["pos_weight"] = parameter(pos_weight, "pos_weight", dtype_of(working(dtype)))

    def share(factor: Formula, x: Formula) -> Formula:
        """A certain logit that is right costs 0, not 0 times infinity."""
        return factor * f.softplus(
            f.where(f.same(x, math.inf), f.where(f.same(factor, 0), -x, x), x)
        )

    return pointwise(lambda x, z, w: share(f.ONE - z, x) + share(w * z, -x), arrays, dtype)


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


@op(batching="axis")
def local_response_norm(
    x: ArrayLike,
    depth: int,
    *,
    bias: float = 1,
    alpha: float = 1,
    beta: float = 0.5,
    axis: int = -1,
) -> Array:
    """`x / (bias + alpha * sum(x**2))**beta`, summing over `depth` channels either side.

    >>> dm.local_response_norm([3.0, 4], 1, bias=0)
    array([0.6, 0.8])

    Caffe2, PyTorch and ONNX divide `alpha` by the size of the window, `2 * depth + 1`.

    Args:
        x: An array.
        depth: How far the window reaches on each side.
        bias, alpha: Numbers that are not negative.
        beta: The exponent.
        axis: That of the channels.

    Returns:
        An array with the shape of `x`, in its dtype, or float64 for integers.
    """
    x = ir.array(x, "x")
    shape, dtype = tuple(x.shape), inexact(real(x.dtype, "x"))
    axis, depth = axis_of(integer(axis, "axis"), len(shape), "x"), integer(depth, "depth", 0)
    offset, scale, power = (
        bounded(bias, "bias", 0),
        bounded(alpha, "alpha", 0),
        bounded(beta, "beta"),
    )
    arrays, exact = (
        {"x": x, "sums": nearby_squares(x, axis, depth)},
        dtype_of(working(dtype)),
    )
    for name, number in ("bias", offset), ("alpha", scale), ("beta", power):
        arrays[name] = parameter(number, name, exact)

    def normalized(
        x: Formula, sums: Formula, bias: Formula, alpha: Formula, beta: Formula
    ) -> Formula:
        return x / (sums * alpha + bias) ** f.exponent(power, beta)

    return pointwise(normalized, arrays, dtype)


def nearby_squares(x: Array, axis: int, depth: int) -> Array:
    """The sum of the squares within `depth` places along an axis."""
    shape, exact = tuple(x.shape), dtype_of(working(inexact(real(x.dtype, "x"))))
    depth, channels = min(depth, shape[axis]), shape[axis]
    squares = pointwise(lambda x: x * x, {"x": x}, exact)
    lines = math.prod(shape[:axis]), channels, math.prod(shape[axis + 1 :])
    window = Geometry((Axis(channels, channels, 2 * depth + 1, 1, 1, depth, depth),), True)
    (sums,) = ir.apply(Resample(window, "sum", False, exact), (ir.reshape(squares, lines),))
    return ir.reshape(sums, shape)
