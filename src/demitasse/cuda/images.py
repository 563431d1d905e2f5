"""Windows as strided views of padded images, which are `[batch, channels, spatial...]` here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from demitasse.ir.geometry import Geometry

#: An index of some taps, for windows as `[batch, channels, taps..., windows...]`.
Block = tuple[slice, ...]


def planar(geometry: Geometry, images: Tensor) -> Tensor:
    return images.movedim(-1, 1) if geometry.channels_last else images


def as_given(geometry: Geometry, images: Tensor) -> Tensor:
    return images.movedim(1, -1) if geometry.channels_last else images


def _moved(geometry: Geometry, images: Tensor, ranges: list[range], fill: Any) -> Tensor:
    """A range of each spatial axis, with `fill` where that lies outside."""
    sizes = images.shape[2:]
    inside = [
        range(max(r.start, 0), max(min(r.stop, size), r.start, 0))
        for r, size in zip(ranges, sizes, strict=True)
    ]
    part = images[_box(inside, [0] * len(inside))]
    if inside == ranges:
        return part
    result = _filled(geometry, images, [*map(len, ranges)], fill)
    if part.numel():
        result[_box(inside, [r.start for r in ranges])] = part
    return result


def _box(ranges: list[range], origins: list[int]) -> Block:
    pairs = zip(ranges, origins, strict=True)
    return slice(None), slice(None), *(slice(r.start - at, r.stop - at) for r, at in pairs)


def _filled(geometry: Geometry, like: Tensor, sizes: list[int], fill: Any) -> Tensor:
    batch, channels = like.shape[:2]
    shape = (batch, *sizes, channels) if geometry.channels_last else (batch, channels, *sizes)
    return planar(geometry, like.new_full(shape, fill))


def padded(geometry: Geometry, images: Tensor, fill: Any = 0) -> Tensor:
    """From the first element that a window reads to the last."""
    return _moved(geometry, images, [range(*axis.reach) for axis in geometry.axes], fill)


def unpadded(geometry: Geometry, images: Tensor) -> Tensor:
    """The adjoint of `padded`."""
    ranges = [range(axis.before, axis.before + axis.size) for axis in geometry.axes]
    return _moved(geometry, images, ranges, 0)


def windows(geometry: Geometry, images: Tensor) -> Tensor:
    """Padded images as `[batch, channels, taps..., windows...]`."""
    axes, steps = geometry.axes, images.stride()[2:]
    shape = (*images.shape[:2], *(a.kernel for a in axes), *(a.count for a in axes))
    taps = [axis.dilation * step for axis, step in zip(axes, steps, strict=True)]
    moves = [axis.stride * step for axis, step in zip(axes, steps, strict=True)]
    return images.as_strided(shape, (*images.stride()[:2], *taps, *moves))


def positions(geometry: Geometry, device: torch.device) -> Tensor:
    """The flat position that each tap of each window reads, or -1 in the padding."""
    sizes = [axis.size for axis in geometry.axes]
    dtype = torch.int32 if math.prod(sizes) < 1 << 31 else torch.int64
    flat = torch.arange(math.prod(sizes), dtype=dtype, device=device).reshape(1, 1, *sizes)
    return windows(geometry, padded(geometry, flat, -1))


def tap_axes(geometry: Geometry) -> tuple[int, ...]:
    return tuple(range(2, 2 + len(geometry.axes)))


def for_each_tap(geometry: Geometry, values: Tensor) -> Tensor:
    """A value for each window, in the shape of `windows`."""
    kernel, rank = [axis.kernel for axis in geometry.axes], len(geometry.axes)
    apart = values[(slice(None), slice(None), *[None] * rank)]
    return apart.expand(-1, -1, *kernel, *[-1] * rank)


def blocks(geometry: Geometry) -> Iterator[Block]:
    """Sets of taps in none of which two windows overlap, so none is larger than the images."""
    each_axis = []
    for axis in geometry.axes:
        step = axis.kernel if axis.count == 1 else -(-axis.stride // axis.dilation)
        each_axis.append([slice(tap, tap + step) for tap in range(0, axis.kernel, step)])
    return itertools.product([slice(None)], [slice(None)], *each_axis)


def gather_sums(geometry: Geometry, terms: Callable[[Block], Tensor]) -> Tensor:
    """For each window, the sum over its taps."""
    sums = (terms(block).sum(tap_axes(geometry)) for block in blocks(geometry))
    return sum(sums, start=next(sums))


def spread_sums(geometry: Geometry, terms: Callable[[Block], Tensor], start: float = 0) -> Tensor:
    """For each element, the sum over the taps that read it. Blocks take turns, so nothing races."""
    sums = None
    for block in blocks(geometry):
        values = terms(block)
        if sums is None:
            sums = _filled(geometry, values, [axis.reach.size for axis in geometry.axes], start)
        windows(geometry, sums)[block] += values
    return unpadded(geometry, sums)  # type: ignore[arg-type]
