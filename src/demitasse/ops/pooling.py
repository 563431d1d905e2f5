"""`max_pool`, `avg_pool` and `lp_pool`."""

from __future__ import annotations

from typing import Any

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import bounded, choice, flag
from demitasse.ir.dtypes import INT64, inexact, real
from demitasse.ir.geometry import (
    Geometry,
    Layout,
    Padding,
    PerAxis,
    Window,
    geometry_of,
)
from demitasse.ir.numbers import pinned
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ops.registry import op
from demitasse.primitives.segments.reduce import over_axes
from demitasse.primitives.segments.reductions import TIES, Ties
from demitasse.primitives.windows.pools import (
    LpPool,
    MaxPool,
)
from demitasse.primitives.windows.resample import Resample


@op(batching="first", keeps_format=True, more_results_if="return_indices")
def max_pool(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_first",
    return_indices: bool = False,
    ties: Ties = "first",
) -> Array | tuple[Array, Array]:
    """The largest value in each window. Padding never wins, and NaN always does.

    >>> dm.max_pool([[[1, 5, 2, 0, 4]]], 2, ceil_mode=True)
    array([[[5, 2, 4]]])

    Args:
        x: A batch of images with 1, 2 or 3 spatial axes.
        kernel: One size, or one for each spatial axis; and so for `stride` and `dilation`.
        stride: By default, the kernel.
        padding: As in `conv`. No window may lie wholly in it.
        dilation: The step between a window's elements.
        ceil_mode: Add a last, overhanging window if it starts before the input ends.
        layout: As in `conv`.
        return_indices: Also give each winner's position, flat over the spatial axes.
        ties: Who gets the gradient among equals: first, split or all.

    Returns:
        Images with the channels, layout and dtype of `x`, and the spatial sizes that `Window`
        gives. With `return_indices`, those and int64 positions of the same shape.
    """
    x = ir.array(x, "x")
    choice(ties, "ties", TIES)
    geometry = _geometry(x, layout, kernel, stride, padding, dilation, ceil_mode)
    if flag(return_indices, "return_indices"):
        return tuple(ir.apply(MaxPool(geometry, ties, (INT64,)), (x,)))
    if geometry.is_global:
        axis, rank = 1 if geometry.channels_last else 2, len(geometry.axes)
        (peaks,) = ir.apply(over_axes("max", axis, rank, ties), (x, *[None] * 5))
        return ir.reshape(peaks, (*x.shape[:axis], *[1] * rank, *x.shape[axis + rank :]))
    return ir.apply(MaxPool(geometry, ties, ()), (x,))[0]


@op(batching="first", keeps_format=True)
def avg_pool(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_first",
    count_include_pad: bool = False,
) -> Array:
    """The mean of each window.

    >>> dm.avg_pool([[[1.0, 5, 2, 0]]], 2)
    array([[[3., 1.]]])

    Args:
        count_include_pad: Count the padding as zeros. Overhang beyond it never counts.
        ...: As in `max_pool`.

    Returns:
        Images of the shape that `max_pool` gives, in the dtype of `x`, or float64 for integers.
    """
    x, is_padded = ir.array(x, "x"), flag(count_include_pad, "count_include_pad")
    geometry = _geometry(x, layout, kernel, stride, padding, dilation, ceil_mode)
    dtype = inexact(real(x.dtype, "x"))
    primitive = Resample(geometry, "padded mean" if is_padded else "mean", False, dtype)
    return ir.apply(primitive, (x,))[0]


@op(batching="first", keeps_format=True)
def lp_pool(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_first",
    p: float = 2,
) -> Array:
    """`sum(abs(x)**p)**(1/p)` over each window, with no overflow on the way.

    >>> dm.lp_pool([[[3.0, 4, 0, -2]]], 2)
    array([[[5., 2.]]])

    A window of zeros has gradient 0.

    Args:
        p: Any real number from 1 up.
        ...: As in `max_pool`.

    Returns:
        Images of the shape that `max_pool` gives, in the dtype of `x`, or float64 for integers.
    """
    x = ir.array(x, "x")
    geometry = _geometry(x, layout, kernel, stride, padding, dilation, ceil_mode)
    return ir.apply(
        LpPool(geometry, pinned(bounded(p, "p", 1)), inexact(real(x.dtype, "x"))), (x,)
    )[0]


def _geometry(x: Array, layout: Any, kernel: Any, stride: Any, *more: Any) -> Geometry:
    options = dict(zip(("padding", "dilation", "ceil_mode"), more, strict=True))
    window = Window(kernel, stride=kernel if stride is None else stride, **options)
    geometry = geometry_of(window, shape := x.shape, layout)
    for number, axis in enumerate(geometry.axes):
        if axis.has_empty_window():
            raise BadValue(
                f"padding is {(axis.before, axis.after)} on spatial axis {number} of x (shape "
                f"{shape}, {layout}), but a window of kernel {axis.kernel} then lies wholly in it"
            )
    return geometry
