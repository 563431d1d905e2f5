"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, integer, per_axis
from demitasse.ir.dtypes import INT64
from demitasse.ir.values import Value
from demitasse.onnx.operators.common import (
    along,
    at_least,
    counting,
    filled,
    mapped,
    numbers,
    shaped,
    sizes,
)
from demitasse.onnx.registry import NodeContext, operator
from demitasse.ops import convolution as functions
from demitasse.ops import images as columns
from demitasse.ops import levels
from demitasse.ops import pooling as pools
from demitasse.ops.movement import check_range, padded
from demitasse.ops.series import scatter_rows

_AUTO_PADS = {"NOTSET": None, "VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def _padding(auto_pad: str, pads: Sequence[int] | None, rank: int) -> Any:
    if named := _AUTO_PADS[choice(auto_pad or "NOTSET", "auto_pad", tuple(_AUTO_PADS))]:
        return named
    if len(pads := pads or [0] * 2 * rank) != 2 * rank:
        raise BadValue(f"pads is {pads}, but must have two entries for each of {rank} axes")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _rank(x: Value, weight: Value, kernel: Sequence[int] | None) -> int:
    if at_least(x, 3).ndim != weight.ndim or (kernel and tuple(kernel) != weight.shape[2:]):
        raise BadValue(f"the weights do not fit the input, or the kernel_shape {kernel}")
    return x.ndim - 2


def window_of(
    x: Value,
    weight: Value,
    auto_pad: str,
    group: int,
    dilations: Any,
    kernel: Any,
    pads: Any,
    strides: Any,
) -> dict[str, Any]:
    """The options of `conv`."""
    padding = _padding(auto_pad, pads, _rank(x, weight, kernel))
    return {"stride": strides, "padding": padding, "dilation": dilations, "groups": group}


@operator("Conv")
def _conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Any = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = 1,
) -> Any:
    window = window_of(x, weight, auto_pad, group, dilations, kernel_shape, pads, strides)
    if (found := levels.as_integers(x, weight, 0)) is None:
        return functions.conv(x, weight, bias, **window)
    terms = [levels.conv(*found[:2], **window), along(found[2], 1, x.ndim)]
    if bias is None:
        return mapped(lambda sums, scale: sums * scale, None, terms)
    terms.append(along(shaped(bias, weight.shape[:1], "B"), 1, x.ndim))
    return mapped(lambda sums, scale, bias: sums * scale + bias, None, terms)


@operator("ConvTranspose")
def _conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Any = 1,
    kernel_shape: Any = None,
    output_padding: Any = 0,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = 1,
) -> Any:
    padding = _padding(auto_pad, pads, rank := _rank(x, weight, kernel_shape))
    strides, dilations = (
        per_axis(strides, "strides", rank, 1),
        per_axis(dilations, "dilations", rank, 1),
    )
    extras = per_axis(output_padding, "output_padding", rank, 0)
    axes = list(zip(x.shape[2:], weight.shape[2:], strides, dilations, strict=True))
    natural = [(size - 1) * stride + (taps - 1) * step + 1 for size, taps, stride, step in axes]
    if output_shape and len(output_shape) < rank:
        raise BadValue(f"output_shape must have a size for each of {rank} axes, not {output_shape}")
    if output_shape or padding in ("same", "same_lower"):
        wanted = output_shape[-rank:] if output_shape else [a[0] * a[2] for a in axes]
        totals = [a + b - c for a, b, c in zip(natural, extras, wanted, strict=True)]
        firsts = [max(total + (padding != "same"), 0) // 2 for total in totals]
        padding = [(first, total - first) for first, total in zip(firsts, totals, strict=True)]
    padding = [(0, 0)] * rank if padding == "valid" else padding
    # What lies beyond the last window holds only the bias.
    ends = [after - extra for (_, after), extra in zip(padding, extras, strict=True)]
    options: dict[str, Any] = {"stride": strides, "dilation": dilations, "groups": group}
    options["padding"] = [(pair[0], max(end, 0)) for pair, end in zip(padding, ends, strict=True)]
    beyond = [max(-end, 0) for end in ends]
    if all(more < stride for more, stride in zip(beyond, strides, strict=True)):
        return functions.conv_transpose(x, weight, bias, output_padding=beyond, **options)
    y = functions.conv_transpose(x, weight, **options)
    margins = {axis: (0, more) for axis, more in enumerate(beyond, 2)}
    y = padded(y, margins, "constant", ir.constant(0, y.dtype))
    return mapped(lambda a, b: a + b, None, [y, along(bias, 1, y.ndim)]) if bias else y


def _pool(
    pool: Any,
    x: Value,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = 1,
    p: float = 2,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = 1,
    site: NodeContext,
) -> Any:
    padding = _padding(auto_pad, pads, at_least(x, 3).ndim - 2)
    window = {"stride": strides, "padding": padding, "dilation": dilations}
    window["ceil_mode"] = bool(ceil_mode) and not isinstance(padding, str)
    if pool is pools.avg_pool:
        return pool(x, kernel_shape, count_include_pad=bool(count_include_pad), **window)
    if pool is pools.lp_pool:
        return pool(x, kernel_shape, p=p, **window)
    y = pool(x, kernel_shape, **window)
    if not any(site.wanted[1:]):
        return y
    places, image = pool(x, kernel_shape, return_indices=True, **window)[1], x.shape[2:]
    if storage_order:

        def by_columns(places: Any, *image: int) -> Any:
            return np.ravel_multi_index(np.unravel_index(places, image), image, order="F")

        places = ir.host(by_columns, [places], places.shape, INT64, sizes=image)
    planes = ir.reshape(counting(math.prod(x.shape[:2])), x.shape[:2] + (1,) * len(image))
    terms = [planes, ir.constant(math.prod(image), INT64), places]
    return y, mapped(lambda plane, area, place: plane * area + place, None, terms)


@operator("MaxUnpool")
def _max_unpool(
    x: Value,
    places: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Any = None,
    strides: Any = 1,
) -> Value:
    rank = at_least(x, 3).ndim - 2
    axes = zip(
        x.shape[2:],
        per_axis(kernel_shape, "kernel_shape", rank, 1),
        per_axis(strides, "strides", rank, 1),
        _padding("NOTSET", pads, rank),
        strict=True,
    )
    least = *x.shape[:2], *[(n - 1) * stride + taps - sum(pad) for n, taps, stride, pad in axes]
    shape = [integer(n, "a size", 0) for n in (sizes(output_shape) if output_shape else least)]
    if len(shape) != x.ndim:
        raise BadValue(f"output_shape is {shape}, but must have {x.ndim} sizes")
    places = ir.reshape(shaped(places, x.shape, "I"), [x.size])
    check_range(places, "I", math.prod(shape), "the result has {bound} elements")
    zeros = filled(0, [math.prod(shape)], x.dtype)
    flat = scatter_rows(zeros, places, ir.reshape(x, [x.size]), lambda _, y: y)
    result: Value = ir.reshape(flat, shape)
    return result


def _global_pool(pool: Any, x: Value) -> Any:
    return pool(x, at_least(x, 3).shape[2:])


for _kind, _function in ("Average", pools.avg_pool), ("Max", pools.max_pool), ("Lp", pools.lp_pool):
    operator(f"{_kind}Pool")(partial(_pool, _function))
    operator(f"Global{_kind}Pool")(partial(_global_pool, _function))


@operator("GlobalLpPool")
def _global_lp_pool(x: Value, *, p: float) -> Any:
    return _global_pool(partial(pools.lp_pool, p=p), x)


@operator("Col2Im")
def _col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Any = 1,
    pads: Any = None,
    strides: Any = 1,
) -> Any:
    rank = len(image := sizes(image_shape))
    kernel, strides, dilations = (
        per_axis(each, name, rank, 1)
        for name, each in [
            ("block_shape", numbers(block_shape)),
            ("strides", strides),
            ("dilations", dilations),
        ]
    )
    padding = _padding("NOTSET", pads, rank)
    axes = zip(image, padding, kernel, strides, dilations, strict=True)
    counts = [(size + sum(pair) - (k - 1) * d - 1) // s + 1 for size, pair, k, s, d in axes]
    shape = at_least(x, 3).shape[0], x.shape[1] // math.prod(kernel), *kernel, *counts
    window = {"stride": strides, "padding": padding, "dilation": dilations}
    return columns.col2im(ir.reshape(x, shape), image, **window)
