"""Convolutions, pools and columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from demitasse.ir.geometry import Axis, paddings_of
from demitasse.torch.plain.shapes import (
    along,
    channels_first,
    counting,
    in_layout,
    larger,
    moved,
    per_axis,
    taken,
)


class _Windows(NamedTuple):
    axes: list[Axis]

    @classmethod
    def over(
        cls,
        sizes: Sequence[Any],
        kernel: Any,
        stride: Any,
        padding: Any,
        dilation: Any,
        ceil_mode: bool = False,
        **_: Any,
    ) -> _Windows:
        """As `axes_of`, with no test of a size."""
        rank, axes = len(sizes), []
        stride = kernel if stride is None else stride
        steps = [[*map(int, per_axis(x, rank))] for x in (kernel, stride, dilation)]
        for size, pad, k, s, d in zip(sizes, paddings_of(padding, rank), *steps, strict=True):
            extent = (k - 1) * d + 1
            before, after = _named(pad, size, s, extent) if isinstance(pad, str) else pad
            count = (size + before + after - extent + s) // s
            if ceil_mode and not isinstance(pad, str):
                most = (size + before + s - 1) // s
                up = (size + before + after - extent + 2 * s - 1) // s
                count = larger(count, up + most - larger(up, most))
            axes.append(Axis(size, count, k, s, d, before, after))
        return cls(axes)

    def each(self, field: str) -> list[Any]:
        return [getattr(axis, field) for axis in self.axes]

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        return _with_margins(x, [(a.before, a.after) for a in self.axes], value)

    def overhung(self, x: Tensor, value: float = 0) -> Tensor:
        """Padded images, as long as the last windows of `ceil_mode` reach."""
        ends = [larger(a.reach.stop - a.size - a.after, 0) for a in self.axes]
        return _with_margins(x, [(0, end) for end in ends], value)

    def columns(self, padded: Tensor) -> Tensor:
        """`[batch, channels, kernel..., windows...]`."""
        for number, a in reversed([*enumerate(self.axes)]):
            taps, starts = counting(a.kernel, padded) * a.dilation, counting(a.count, padded)
            padded = taken(padded, 2 + number, taps[:, None] + starts * a.stride)
        return padded.permute(0, 1, *range(2, padded.ndim, 2), *range(3, padded.ndim, 2))

    def taps(self, padded: Tensor) -> Tensor:
        """The same, with one axis for the kernel."""
        return self.columns(padded).flatten(2, 1 + len(self.axes))

    def means(self, padded: Tensor) -> Tensor:
        if {*self.each("dilation")} != {1}:
            return self.taps(padded).mean(2)
        pool = getattr(functional, f"avg_pool{len(self.axes)}d")
        return pool(padded, self.each("kernel"), self.each("stride"))  # type: ignore[no-any-return]

    def places(self, like: Tensor) -> Tensor:
        """For each tap of each window, the flat position that it reads, or -1."""
        sizes = self.each("size")
        image = counting(math.prod(sizes), like).reshape(1, 1, *sizes)
        return self.taps(self.overhung(self.padded(image, -1), -1))


def _named(name: str, size: Any, stride: int, extent: int) -> tuple[Any, Any]:
    if name == "causal":
        return extent - 1, 0
    total = extent - 1 if stride == 1 else (size - 1) // stride * stride + extent - size
    over, under = larger(total, 0), larger(-total, 0) if name == "same_centered" else 0
    before = (over + int(name == "same_lower")) // 2 - under // 2
    return before, over - under - before


def _with_margins(x: Tensor, margins: Sequence[Sequence[Any]], value: float = 0) -> Tensor:
    flat = [size for pair in margins[::-1] for size in pair]
    if all(type(size) is int and size == 0 for size in flat):
        return x
    return functional.pad(x, flat, value=value)


def _ordered(weight: Tensor, layout: str, order: str, rank: int) -> Tensor:
    lead = weight.ndim - rank - 2
    given, wanted = (
        [name for letter in letters for name in ("012"[:rank] if letter == "K" else letter)]
        for letters in (layout, order)
    )
    axes = [*range(lead), *[lead + given.index(name) for name in wanted]]
    return weight if layout == order else weight.permute(axes)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    groups: int,
    layout: str,
    weight_layout: Any,
    **window: Any,
) -> Tensor:
    x, rank = channels_first(x, layout), x.ndim - 2
    weight = _ordered(weight, weight_layout or "OIK", "OIK", rank)
    windows = _Windows.over(x.shape[2:], weight.shape[2:], **window)
    options = windows.each("stride"), 0, windows.each("dilation"), groups
    y = getattr(torch, f"conv{rank}d")(windows.padded(x), weight, bias, *options)
    return in_layout(y, layout)


def depthwise_conv(x: Tensor, weight: Tensor, weight_layout: Any, **options: Any) -> Tensor:
    channels = int(channels_first(x, options["layout"]).shape[1])
    weight = _ordered(weight, weight_layout or "OIK", "OIK", x.ndim - 2)
    weight = weight.transpose(0, 1).reshape(-1, 1, *map(int, weight.shape[2:]))
    return conv(x, weight, groups=channels, weight_layout="OIK", **options)


def separable_conv(x: Tensor, pointwise_weight: Tensor, bias: Any, **options: Any) -> Tensor:
    y, layouts = (
        depthwise_conv(x, bias=None, **options),
        (options["layout"], options["weight_layout"]),
    )
    return conv(y, pointwise_weight, bias, 1, *layouts, stride=1, padding=0, dilation=1)


def locally_connected(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    groups: int,
    layout: str,
    weight_layout: Any,
    **window: Any,
) -> Tensor:
    x, rank = channels_first(x, layout), x.ndim - 2
    weight = _ordered(weight, weight_layout or "OIK", "OIK", rank)
    windows = _Windows.over(x.shape[2:], weight.shape[-rank:], **window)
    shape = [*map(int, weight.shape)]
    places, outputs, terms = math.prod(shape[:rank]), shape[rank], math.prod(shape[rank + 1 :])
    columns = windows.columns(windows.padded(x)).reshape(-1, groups, terms, places)
    y = weight.reshape(places, groups, outputs // groups, terms) @ columns.permute(3, 1, 2, 0)
    y = moved(y.reshape(*shape[: rank + 1], -1), -1, 0)
    return in_layout(moved(y if bias is None else y + bias, -1, 1), layout)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    groups: int,
    layout: str,
    weight_layout: Any,
    **window: Any,
) -> Tensor:
    x, rank = channels_first(x, layout), x.ndim - 2
    weight, margins = _ordered(weight, weight_layout or "IOK", "IOK", rank), []
    strides, dilations, extras = (
        per_axis(window[name], rank) for name in ("stride", "dilation", "output_padding")
    )
    pads, kernel = paddings_of(window["padding"], rank), map(int, weight.shape[2:])
    for pad, k, s, d, extra in zip(pads, kernel, strides, dilations, extras, strict=True):
        extent = (k - 1) * d + 1
        if isinstance(pad, str):
            before = 0 if pad == "causal" else _named(pad, s, s, extent)[0]
            pad = before, extent - s - before
        margins.append((-pad[0], extra - pad[1]))
    y = getattr(torch, f"conv_transpose{rank}d")(x, weight, None, strides, 0, 0, groups, dilations)
    y = _with_margins(y, [[max(n, 0) for n in pair] for pair in margins])
    y = _with_margins(y, [[min(n, 0) for n in pair] for pair in margins])
    return in_layout(y if bias is None else y + along(bias, 1, y.ndim), layout)


def _pooling(x: Tensor, layout: str, value: float, **window: Any) -> tuple[_Windows, Tensor]:
    x = channels_first(x, layout)
    windows = _Windows.over(x.shape[2:], **window)
    x = windows.padded(x, value)
    return windows, windows.overhung(x, value) if window["ceil_mode"] else x


def max_pool(x: Tensor, layout: str, return_indices: bool, **window: Any) -> list[Tensor]:
    windows, x = _pooling(x if x.is_floating_point() else x.double(), layout, -math.inf, **window)
    pool = getattr(torch, f"max_pool{x.ndim - 2}d")
    results = [pool(x, windows.each("kernel"), windows.each("stride"), 0, windows.each("dilation"))]
    if return_indices:
        places = windows.places(x)
        wins = (windows.taps(x) == results[0].unsqueeze(2)) & (places >= 0)
        results.append(torch.where(wins, places, places.max()).amin(2))
    return [in_layout(each, layout) for each in results]


def avg_pool(x: Tensor, layout: str, count_include_pad: bool, **window: Any) -> Tensor:
    windows, x = _pooling(x, layout, 0, **window)
    counted = windows.padded(x.new_ones((1, 1, *windows.each("size"))), int(count_include_pad))
    counted = windows.overhung(counted) if window["ceil_mode"] else counted
    return in_layout(windows.means(x) / windows.means(counted), layout)


def lp_pool(x: Tensor, layout: str, p: float, **window: Any) -> Tensor:
    windows, x = _pooling(x, layout, 0, **window)
    sizes = windows.taps(x).abs()
    peaks = sizes.amax(2, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return in_layout(((sizes / peaks) ** p).sum(2) ** (1 / p) * peaks.squeeze(2), layout)


def im2col(x: Tensor, layout: str, **window: Any) -> Tensor:
    windows, x = _pooling(x, layout, 0, ceil_mode=False, **window)
    return windows.columns(x)


def col2im(columns: Tensor, output_size: Any, kernel: Any, layout: str, **window: Any) -> Tensor:
    rank, planes = columns.ndim // 2 - 1, columns.shape[:2]
    sizes, values = per_axis(output_size, rank), columns.flatten(2)
    places = _Windows.over(sizes, columns.shape[2 : 2 + rank], **window).places(columns) + 1
    sums = values.new_zeros((*planes, math.prod(sizes) + 1))
    sums = sums.scatter_add(2, places.flatten(2).expand_as(values), values)
    return in_layout(sums[:, :, 1:].reshape((*planes, *sizes)), layout)
