"""Convolution

With `order="NHWC"` the input channels come last in a filter. The rank follows from `x`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.caffe2.operators.common import holding, is_nhwc, pullback, with_rank
from demitasse.caffe2.operators.geometry import WindowArguments, spelt
from demitasse.caffe2.runtime.arguments import Ints
from demitasse.caffe2.runtime.backward import Backward, through
from demitasse.caffe2.runtime.schema import operator, register
from demitasse.errors import BadValue
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.ops.convolution import conv, conv_transpose, locally_connected
from demitasse.ops.images import col2im, im2col


class Adjustment(NamedTuple):
    """What a transposed convolution adds to the end of its result."""

    adj: int | None = None
    adj_h: int | None = None
    adj_w: int | None = None
    adjs: Ints = ()


def conv_options(x: Value, w: Value, window: WindowArguments, leading: int = 0) -> dict[str, Any]:
    rank = len(window.image(x))
    floating(x.dtype, "x")
    with_rank(w, "w", leading + rank + 2, leading + rank + 2)
    kernel = w.shape[-rank - 1 : -1] if is_nhwc(window.order) else w.shape[-rank:]
    if (given := window.sizes("kernel", rank, None)) != kernel:
        raise BadValue(f"the kernel is {given}, but w has shape {w.shape} in order {window.order}")
    return window.options(x, kernel) | {"weight_layout": "OKI" if is_nhwc(window.order) else "OIK"}


def _conv(x: Value, w: Value, b: Value | None, window: WindowArguments, group: int) -> Any:
    return conv(x, w, b, groups=group, **conv_options(x, w, window))


def _local(x: Value, w: Value, b: Value | None, window: WindowArguments, group: int) -> Any:
    options = conv_options(x, w, window, x.ndim - 2)
    return locally_connected(x, w, b, groups=group, **options)


def _transpose(
    x: Value, w: Value, b: Value | None, window: WindowArguments, group: int, extra: Adjustment
) -> Any:
    options: Any = conv_options(x, w, window) | {"padding": window.margins(x.ndim - 2)}
    options["weight_layout"] = "IKO" if is_nhwc(window.order) else "IOK"
    added = spelt(extra, "adj", x.ndim - 2, 0)
    return conv_transpose(x, w, b, groups=group, output_padding=added, **options)


def _gradient(backward: Backward) -> None:
    outputs = "dw db" + " dx" * (not backward.argument("no_gradient_to_input"))
    arguments: Any = {} if backward.has("b") else {"no_bias": 1}
    backward.emit(f"{backward.op.type}Gradient", "x w dy", outputs, **arguments)


def _slopes(
    function: Callable[..., Any],
    x: Value,
    w: Value,
    dy: Value,
    no_bias: bool,
    *more: Any,
) -> list[Value]:
    with_rank(dy, "dy", x.ndim, x.ndim)
    channels = dy.shape[-1 if is_nhwc(more[0].order) else min(1, dy.ndim - 1)] if dy.ndim else 0
    shape = w.shape[: x.ndim - 1] if function is _local else [channels]
    b = None if no_bias else ir.placeholder(shape, w.dtype)
    return pullback(lambda w, b, x: function(x, w, b, *more), dy, w=w, b=b, x=x)


def _register(name: str, function: Callable[..., Any], doc: str) -> None:
    def forward(
        x: Value, w: Value, b: Value | None = None, *, window: WindowArguments, group: int = 1
    ) -> Any:
        return function(x, w, b, window, group)

    def backward(
        x: Value,
        w: Value,
        dy: Value,
        *,
        window: WindowArguments,
        group: int = 1,
        no_bias: bool = False,
    ) -> list[Value]:
        return _slopes(function, x, w, dy, no_bias, window, group)

    for rank in "", "1D", "2D", "3D":
        register(name + rank, forward, doc=doc, gradient=_gradient)
        register(f"{name}{rank}Gradient", backward, "dw db? dx?")


_register("Conv", _conv, "Convolve with filters of `[outputs, inputs / group, kernel...]`.")
_register("LC", _local, "As `Conv`, with a filter and a bias of its own at each output position.")


@operator("ConvTranspose", gradient=_gradient)
def _transposed(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    window: WindowArguments,
    extra: Adjustment,
    group: int = 1,
) -> Any:
    """The adjoint of `Conv`, with filters of `[inputs, outputs / group, kernel...]`."""
    return _transpose(x, w, b, window, group, extra)


@operator("ConvTransposeGradient", "dw db? dx?")
def _transposed_gradient(
    x: Value,
    w: Value,
    dy: Value,
    *,
    window: WindowArguments,
    extra: Adjustment,
    group: int = 1,
    no_bias: bool = False,
) -> list[Value]:
    return _slopes(_transpose, x, w, dy, no_bias, window, group, extra)


def _columns(
    x: Value, window: WindowArguments
) -> tuple[tuple[int, ...], dict[str, Any], list[int]]:
    """The kernel, the options, and the order in which NHWC has the axes of the columns."""
    kernel = window.sizes("kernel", rank := len(window.image(x)), None)
    order = [0, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank), 1]
    return kernel, window.options(x, kernel), order


@operator("Im2Col", gradient=through("Col2Im", "dy x"))
def _im2col(x: Value, *, window: WindowArguments) -> Value:
    """The elements of each window, as its channels."""
    kernel, options, order = _columns(x, window.axis_by_axis())
    columns: Value = im2col(x, kernel, **options)
    rank = len(kernel)
    batch, depth, places = x.shape[0], math.prod(columns.shape[1 : 2 + rank]), columns.shape[-rank:]
    if is_nhwc(window.order):
        return ir.reshape(columns.permuted(order), (batch, *places, depth))
    return ir.reshape(columns, (batch, depth, *places))


@operator("Col2Im", gradient=through("Im2Col", "dy", "dcolumns"))
def _col2im(columns: Value, like: Value, *, window: WindowArguments) -> Any:
    """The adjoint of `Im2Col`, for images of the shape of `like`."""
    kernel, options, order = _columns(like, window.axis_by_axis())
    shape = im2col(like, kernel, **options).shape
    if is_nhwc(window.order):
        laid_out = holding(columns, [shape[axis] for axis in order], "columns")
        columns = laid_out.permuted([order.index(axis) for axis in range(len(order))])
    return col2im(holding(columns, shape, "columns"), window.image(like), **options)
