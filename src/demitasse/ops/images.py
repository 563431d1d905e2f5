"""Resizing images, and laying their windows out."""

from __future__ import annotations

from typing import Any, Literal

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, per_axis
from demitasse.ir.dtypes import DType, inexact, real, widened
from demitasse.ir.geometry import (
    Axis,
    Counts,
    Geometry,
    Layout,
    Padding,
    PerAxis,
    Window,
    axes_of,
    geometry_of,
    hashable,
    is_channels_last,
)
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ops.registry import op
from demitasse.primitives.windows.columns import Unfold
from demitasse.primitives.windows.resample import Resample


@op(batching="first", keeps_format=True)
def upsample(
    x: ArrayLike,
    factor: PerAxis,
    *,
    layout: Layout = "channels_first",
    mode: Literal["nearest", "linear"] = "nearest",
) -> Array:
    """Enlarge each spatial axis by a whole factor.

    >>> dm.upsample([[[0.0, 4]]], 2, mode="linear")
    array([[[0., 1., 3., 4.]]])

    Args:
        factor: One integer, or one for each spatial axis.
        mode: nearest, or linear with half-pixel centres (PyTorch's `align_corners=False`).
        ...: As in `conv`.

    Returns:
        Images with the channels, layout and dtype of `x`. For linear, integers give float64.
    """
    x = ir.array(x, "x")
    return ir.apply(_upsampling(x.shape, x.dtype, hashable(factor), layout, mode), (x,))[0]


def _upsampling(
    shape: tuple[int, ...], dtype: DType, factor: Any, layout: Any, mode: Any
) -> Resample:
    rank, dtype = len(shape) - 2, real(dtype, "x")
    last, axes = is_channels_last(layout, rank, "x", shape), []
    is_linear = choice(mode, "mode", ("nearest", "linear")) == "linear"
    for size, times in zip(shape[2 - last :], per_axis(factor, "factor", rank, 1), strict=False):
        margin = times // 2 * is_linear  # Each element is a window over the result.
        axes.append(Axis(size * times, size, times + 2 * margin, times, 1, margin, margin))
    if is_linear:
        return Resample(Geometry(tuple(axes), last), "linear", True, inexact(dtype))
    return Resample(Geometry(tuple(axes), last), "sum", True, dtype)


@op(batching="first")
def im2col(
    x: ArrayLike,
    kernel: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    layout: Layout = "channels_first",
) -> Array:
    """The elements of every window, as columns.

    >>> dm.im2col([[[1, 2, 3]]], 2).tolist()
    [[[[1, 2], [2, 3]]]]

    Args:
        kernel: One size, or one for each spatial axis.
        ...: As in `conv`.

    Returns:
        `[batch, channels, kernel..., windows...]` for either layout, in the dtype of `x`.
    """
    x = ir.array(x, "x")
    window = Window(kernel, stride=stride, padding=padding, dilation=dilation)
    primitive = Unfold(geometry_of(window, x.shape, layout), False, real(x.dtype, "x"))
    return ir.apply(primitive, (x,))[0]


@op(batching="first")
def col2im(
    columns: ArrayLike,
    output_size: Counts,
    *,
    kernel: PerAxis | None = None,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    layout: Layout = "channels_first",
) -> Array:
    """The adjoint of `im2col`: images of the given spatial size, in which overlaps add.

    >>> dm.col2im([[[[1, 2], [2, 3]]]], 3)
    array([[[1, 4, 3]]])

    Args:
        columns: `[batch, channels, kernel..., windows...]`.
        output_size: One size, or one for each spatial axis.
        kernel: The columns tell it; one that is given must agree.
        ...: As in `im2col`.

    Returns:
        Images in `layout`, with the dtype of `columns`, or 64-bit for integers.
    """
    columns = ir.array(columns, "columns")
    shape = tuple(columns.shape)
    rank = 0 if len(shape) % 2 else len(shape) // 2 - 1
    if rank not in (1, 2, 3):
        rule = "must be [batch, channels, kernel..., windows...] for 1 to 3 spatial axes"
        raise BadValue(f"columns has shape {shape}, but {rule}")
    last = is_channels_last(layout, rank, "columns", shape)
    kernel = shape[2 : 2 + rank] if kernel is None else kernel
    window = Window(kernel, stride=stride, padding=padding, dilation=dilation)
    size = per_axis(hashable(output_size), "output_size", rank, 0)
    axes = axes_of(window, size, "output_size")
    if shape != (wanted := (*shape[:2], *(a.kernel for a in axes), *(a.count for a in axes))):
        raise BadValue(f"columns has shape {shape}, but output_size {size} needs {wanted}")
    primitive = Unfold(Geometry(axes, last), True, widened(real(columns.dtype, "columns")))
    return ir.apply(primitive, (columns,))[0]
