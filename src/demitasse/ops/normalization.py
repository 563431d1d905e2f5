"""Normalization. Statistics are in float32 at least, and those of nothing are 0."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import axis_of, bounded, integer, plural
from demitasse.ir.dtypes import DType, inexact, real, working
from demitasse.ir.geometry import Axis, Geometry, Layout, is_channels_last
from demitasse.ir.primitive import Array, ArrayLike, Arrays
from demitasse.kernels import formula as f
from demitasse.kernels.formula import ONE, ZERO, Formula
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import broadcast_shapes, evaluated, exact_dtype, parameter, pointwise
from demitasse.ops.registry import op
from demitasse.primitives.rows import RowFormulas, RowResult
from demitasse.primitives.windows.resample import Resample


@op(autocast="float32")
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * scale + bias`, with statistics of the last axes.

    >>> dm.layer_norm([[1.0, 3], [10, 50]], scale=[1, 2], eps=0)
    array([[-1.,  2.],
           [-1.,  2.]])

    Args:
        x: An array with at least one axis.
        scale, bias: Of shape `x.shape[axis:]`. By default, ones and zeros.
        axis: The first of the axes that the mean and the biased variance are taken over.
        eps: Added to the variance.

    Returns:
        An array with the shape and dtype of `x`, or in float64 if `x` holds integers.
    """
    return _over_last_axes(x, axis, eps, True, scale=scale, bias=bias)


@op(autocast="float32")
def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: int = -1, eps: float = 1e-5
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * scale`, with the mean over the last axes.

    >>> dm.rms_norm([1.0, 7], eps=0).round(2)
    array([0.2, 1.4])

    Args:
        x: An array with at least one axis.
        scale: Of shape `x.shape[axis:]`. By default, ones.
        axis: The first of the axes that the mean is taken over.
        eps: Added to the mean.

    Returns:
        An array with the shape and dtype of `x`, or in float64 if `x` holds integers.
    """
    return _over_last_axes(x, axis, eps, False, scale=scale, bias=None)


@op(keeps_format=True)
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    eps: float = 1e-5,
    layout: Layout = "channels_first",
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * scale + bias`, with statistics for each channel.

    >>> dm.batch_norm([[1.0, 10], [3, 50]], eps=0)
    array([[-1., -1.],
           [ 1.,  1.]])
    >>> dm.batch_norm([[1.0, 10]], mean=[0, 2], variance=[1, 16], eps=0)
    array([[1., 2.]])

    Args:
        x: A batch axis, a channel axis and any number of spatial axes.
        scale, bias: An entry for each channel. By default, ones and zeros.
        mean, variance: An entry for each channel, as in inference. Give both or neither. By
            default they are the batch's own mean and biased variance, as in training.
        eps: Added to the variance.
        layout: Where the channels are, as in `conv`.

    Returns:
        An array with the shape and dtype of `x`, or in float64 if `x` holds integers.
    """
    x, eps = ir.array(x, "x"), bounded(eps, "eps", 0)
    axis = _channel_axis(x, layout, 2)
    if (mean is None) != (variance is None):
        raise BadValue("only one of mean and variance is given, but they must go together")
    mean, variance = _by_channel(x, axis, mean=mean, variance=variance)
    scale, bias = _by_channel(x, axis, scale=scale, bias=bias)
    if mean is None:
        return standardize(x, {*range(x.ndim)} - {axis}, scale, bias, eps).y
    return normalize(x, mean, variance, scale, bias, eps)


@op(batching="first", keeps_format=True)
def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    layout: Layout = "channels_first",
) -> Array:
    """As `batch_norm`, with the statistics of each channel of each image.

    >>> dm.instance_norm([[[1.0, 3], [50, 10]]], eps=0).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]

    Args:
        x: A batch axis, a channel axis and at least one spatial axis.
        ...: As in `batch_norm`.

    Returns:
        An array with the shape and dtype of `x`, or in float64 if `x` holds integers.
    """
    x, eps = ir.array(x, "x"), bounded(eps, "eps", 0)
    axis = _channel_axis(x, layout, 3)
    scale, bias = _by_channel(x, axis, scale=scale, bias=bias)
    return standardize(x, {*range(1, x.ndim)} - {axis}, scale, bias, eps).y


@op(autocast="float32", batching="first", keeps_format=True)
def group_norm(
    x: ArrayLike,
    groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    layout: Layout = "channels_first",
) -> Array:
    """As `batch_norm`, with the statistics of each group of channels of each image.

    >>> dm.group_norm([[1.0, 3, 50, 10]], 2, eps=0)
    array([[-1.,  1.,  1., -1.]])

    Args:
        groups: How many equal runs the channels are split into.
        ...: As in `batch_norm`.

    Returns:
        An array with the shape and dtype of `x`, or in float64 if `x` holds integers.
    """
    x, eps = ir.array(x, "x"), bounded(eps, "eps", 0)
    axis = _channel_axis(x, layout, 2)
    scale, bias = _by_channel(x, axis, scale=scale, bias=bias)
    return by_groups(x, axis, groups, scale, bias, eps)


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
    axis, depth = axis_of(integer(axis, "axis"), x.ndim, "x"), integer(depth, "depth", 0)
    numbers = bounded(bias, "bias", 0), bounded(alpha, "alpha", 0), bounded(beta, "beta")
    return by_neighbours(x, axis, (depth, depth), *numbers)[0]


def _shaped(given: Any, name: str, shape: Sequence[int], x: Array) -> Array:
    if given is None:
        return None
    real((array := ir.array(given, name)).dtype, name)
    if array.shape != tuple(shape):
        rule = f"must have shape {tuple(shape)}, as x has shape {x.shape}"
        raise BadValue(f"{name} has shape {array.shape}, but {rule}")
    return array


def _over_last_axes(x: Any, axis: Any, eps: Any, centres: bool, **given: Any) -> Array:
    x = ir.array(x, "x")
    axis = axis_of(integer(axis, "axis"), x.ndim, "x")
    scale, bias = (_shaped(array, name, x.shape[axis:], x) for name, array in given.items())
    return by_rows(x, axis, scale, bias, bounded(eps, "eps", 0), centres).y


def _channel_axis(x: Array, layout: Any, least: int) -> int:
    if x.ndim < least:
        raise BadValue(f"x has shape {x.shape}, but must have at least {least} axes")
    is_ranked = isinstance(layout, str) and layout.startswith("N")
    return (
        x.ndim - 1 if is_channels_last(layout, x.ndim - 2 if is_ranked else 1, "x", x.shape) else 1
    )


def _by_channel(x: Array, axis: int, **given: Any) -> Arrays:
    arrays = [_shaped(array, name, [x.shape[axis]], x) for name, array in given.items()]
    return [y and ir.reshape(y, (x.shape[axis], *[1] * (x.ndim - axis - 1))) for y in arrays]


# In the rest, each array broadcasts to `x`, and a scale or a bias may be None.


class Standardized(NamedTuple):
    y: Array
    #: The statistics keep the axes that they are taken over, with size 1.
    mean: Array
    variance: Array
    #: One over the standard deviation.
    inverse: Array


def _rows(x: Array, axes: Collection[int]) -> tuple[RowFormulas, Formula]:
    """With the number of elements in a row, or 1 for none."""
    rows, count = (
        RowFormulas(x.shape, axes, working(exact_dtype(x))),
        math.prod([x.shape[n] for n in axes]),
    )
    return rows, rows.at(parameter(ir.maximum(count, 1), "count", exact_dtype(x)))


def standardize(
    x: Array,
    axes: Collection[int],
    scale: Array,
    bias: Array,
    eps: float,
    centres: bool = True,
    dtype: DType | None = None,
) -> Standardized:
    """By its own statistics over some axes. Unless it `centres`, the mean counts as 0."""
    (rows, count), exact = _rows(x, axes), exact_dtype(x)
    deviation, mean = rows.at(x), ZERO
    size = rows.max(abs(deviation)) if not centres else ZERO
    if centres and all(x.shape[axis] for axis in axes):
        # Counted from a row's first element, a large mean takes no digits from the deviations.
        first = x
        for axis in axes:
            first = ir.narrow(first, axis, 0, 1)
        origin = rows.at(first)
        origin = rows.let(f.stop_gradient(f.where(f.is_finite(origin), origin, 0)))
        rest = rows.let(rows.sum(deviation - origin) / count)
        size = rows.max(abs(deviation - origin))
        deviation, mean = deviation - origin - rest, origin + rest
    # A power of two keeps large squares in range. Any that still overflow give NaN, not zeros.
    most = np.finfo(exact).maxexp
    unit = rows.let(f.where(f.greater(size, 2.0 ** (most // 3)), 2.0 ** -(most * 9 // 16), 1))
    scaled = rows.let(rows.sum((deviation * unit) ** 2) / count)
    total = scaled + rows.at(parameter(eps, "eps", exact)) * unit * unit
    inverse = rows.let(unit * rows.let(f.where(f.is_finite(scaled), 1 / f.sqrt(total), math.nan)))
    variance = scaled / unit / unit
    y = deviation * (inverse * (rows.at(scale) if scale else ONE))
    y += rows.at(bias) if bias else ZERO
    statistics = [RowResult(each, exact, False) for each in (mean, variance, inverse)]
    dtype = inexact(real(x.dtype, "x")) if dtype is None else dtype
    return Standardized(*rows.arrays(RowResult(y, dtype), *statistics))


def by_rows(
    x: Array, axis: int, scale: Array, bias: Array, eps: float, *options: Any
) -> Standardized:
    """`standardize` over the axes from `axis` on. As one axis, they need only one kernel."""

    def flat(name: str, y: Array) -> Array:
        if broadcast_shapes({"x": x.shape, name: y.shape}) != x.shape:
            raise BadValue(f"{name} has shape {y.shape}, but must broadcast to {x.shape}")
        before = y.shape[: max(y.ndim - x.ndim + axis, 0)]
        whole = y.broadcast((*before, *x.shape[axis:]))
        return ir.reshape(whole, (*before, math.prod(x.shape[axis:])))

    rows, scale, bias = (y and flat(n, y) for n, y in [("x", x), ("scale", scale), ("bias", bias)])
    y, *statistics = standardize(rows, [axis], scale, bias, eps, *options)
    kept = (*x.shape[:axis], *[1] * (x.ndim - axis))
    return Standardized(ir.reshape(y, x.shape), *[ir.reshape(each, kept) for each in statistics])


def by_groups(x: Array, axis: int, groups: int, scale: Array, bias: Array, eps: float) -> Array:
    """The scale and the bias have an entry for each channel, or for each group."""
    if x.shape[axis] % (groups := integer(groups, "groups", 1)):
        channels = plural(x.shape[axis], "channel")
        raise BadValue(f"groups is {groups}, but must divide the {channels} of x")
    before, after = math.prod(x.shape[1:axis]), math.prod(x.shape[axis + 1 :])
    scale, bias = (y and ir.reshape(y, (groups, y.size // groups, 1)) for y in (scale, bias))
    apart = ir.reshape(x, (x.shape[0], before, groups, x.shape[axis] // groups, after))
    return ir.reshape(standardize(apart, (1, 3, 4), scale, bias, eps).y, x.shape)


def inverse_deviation(variance: Array, eps: float, dtype: DType) -> Array:
    arrays = {"variance": variance, "eps": parameter(eps, "eps", dtype)}
    return pointwise(lambda variance, eps: 1 / f.sqrt(variance + eps), arrays, dtype)


def normalize(
    x: Array, mean: Array, variance: Array, scale: Array, bias: Array, eps: float
) -> Array:
    """By given statistics."""
    factor = inverse_deviation(variance, eps, exact_dtype(x))
    factor = evaluated(Formula.__mul__, inverse=factor, scale=scale) if scale else factor
    arrays = {"x": x, "mean": mean, "factor": factor} | ({"bias": bias} if bias else {})
    dtype = inexact(real(x.dtype, "x"))
    return pointwise(lambda x, mean, factor, bias=ZERO: (x - mean) * factor + bias, arrays, dtype)


def affine_gradients(
    grad: Array, x: Array, mean: Array, inverse: Array, shape: Sequence[int]
) -> tuple[Array, Array]:
    """Those of a scale and a bias of the given shape, from saved statistics."""
    arrays, exact = {"grad": grad, "x": x, "mean": mean, "inverse": inverse}, exact_dtype(x)
    of_scale = summed(lambda g, x, mean, r: g * (x - mean) * r, arrays, shape, exact)
    return of_scale, summed(lambda g: g, {"grad": grad}, shape, exact)


def input_gradient(
    grad: Array,
    x: Array,
    axes: Collection[int],
    mean: Array,
    inverse: Array,
    scale: Array,
    sums: Arrays = (),
) -> Array:
    """That of `x`, from its own statistics as they were saved.

    `sums` are the `affine_gradients` in their shape, for a scale that is constant where they are.
    """
    rows, count = _rows(x, axes)
    g, deviation, r = rows.at(grad), rows.at(x) - rows.at(mean), rows.at(inverse)
    s = rows.at(scale) if scale else ONE
    along, level = [rows.at(y) * s for y in sums] or map(rows.sum, [g * s * deviation * r, g * s])
    slope = (g * s - deviation * rows.let(r * along / count) - rows.let(level / count)) * r
    return rows.arrays(RowResult(slope, real(x.dtype, "x")))[0]


def by_neighbours(
    x: Array, axis: int, reach: tuple[int, int], bias: float, alpha: float, beta: float
) -> tuple[Array, Array]:
    """Local response norm, with a reach before and after each place. Also gives the base."""
    shape, exact = tuple(x.shape), exact_dtype(x)
    channels, (before, after) = shape[axis], [min(each, shape[axis]) for each in reach]
    squares = pointwise(lambda x: x * x, {"x": x}, exact)
    lines = math.prod(shape[:axis]), channels, math.prod(shape[axis + 1 :])
    window = Geometry((Axis(channels, channels, before + after + 1, 1, 1, before, after),), True)
    (sums,) = ir.apply(Resample(window, "sum", False, exact), (ir.reshape(squares, lines),))
    arrays = {"sums": ir.reshape(sums, shape)}
    arrays |= {n: parameter(v, n, exact) for n, v in [("alpha", alpha), ("bias", bias)]}

    def base(sums: Formula, alpha: Formula, bias: Formula) -> Formula:
        return sums * alpha + bias

    y = pointwise(
        lambda x, power, *terms: x / base(*terms) ** f.exponent(beta, power),
        {"x": x, "beta": parameter(beta, "beta", exact)} | arrays,
        inexact(real(x.dtype, "x")),
    )
    return y, pointwise(base, arrays, exact)
