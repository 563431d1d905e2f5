"""Images at other sizes: weighted sums of a few taps, axis by axis."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from demitasse.torch.plain.shapes import (
    along,
    channels_first,
    chosen,
    counting,
    in_layout,
    per_axis,
    taken,
)


def upsample(x: Tensor, factor: Any, **options: Any) -> Tensor:
    fixed: dict[str, Any] = {"antialias": False, "exclude_outside": False, "cubic_coefficient": 0}
    return resize(
        x, None, factor, coordinates="half_pixel", rounding="round_prefer_ceil", **fixed, **options
    )


def resize(x: Tensor, size: Any, factor: Any, layout: str, **options: Any) -> Tensor:
    x, rank = channels_first(x, layout), x.ndim - 2
    for axis, given in enumerate(per_axis(size if factor is None else factor, rank), 2):
        old = x.shape[axis]
        if factor is None:
            count, ratio = given, (given, old)
        else:
            ratio = Fraction(str(given)).limit_denominator(1 << 24).as_integer_ratio()
            count = old * ratio[0] // ratio[1]
        x = _resized(x, axis, count, ratio, **options)
    return in_layout(x, layout)


def _places(x: Tensor, old: Any, count: Any, ratio: Any, coordinates: str) -> Tensor:
    """Each is one division of integers, so that a place halfway between two pixels is exact."""
    i = counting(count, x)
    old, count, up, down = ((i.new_zeros(()) + n).double() for n in (old, count, *ratio))
    i = i.double()
    if coordinates == "asymmetric":
        return torch.div(i * down, up)
    if coordinates == "align_corners":
        return torch.where(up == down, i, i * (old - 1) / (count - 1).clamp(min=1))
    shift = old * up - count * down if coordinates == "half_pixel_symmetric" else 0
    places: Tensor = ((2 * i + 1) * down - up + shift) / (2 * up)
    return chosen(count > 1, places, 0) if coordinates == "pytorch_half_pixel" else places


def _resized(
    x: Tensor, axis: int, count: Any, ratio: Any, mode: str, coordinates: str, **options: Any
) -> Tensor:
    old = x.shape[axis]
    at = _places(x, old, count, ratio, coordinates)
    if mode == "nearest":
        rounding = options["rounding"]
        half = 0.5 if rounding.startswith("round") else 0
        rounds_down = rounding in ("floor", "round_prefer_ceil")
        return x.index_select(
            axis, _within((at + half).floor() if rounds_down else (at - half).ceil(), old)
        )
    reach, width = 1 if mode == "linear" else 2, at.new_ones(())
    if options["antialias"]:
        reach, width = reach * (old // count + 1), (width * ratio[1] / ratio[0]).clamp(min=1)
    taps = at.floor()[:, None] + (counting(2 * reach, x) + 1 - reach)
    gap, a = (taps - at[:, None]).abs() / width, options["cubic_coefficient"]
    if mode == "linear":
        weights = (1 - gap).clamp(min=0)
    else:
        far = chosen(gap < 2, a * (((gap - 5) * gap + 8) * gap - 4), 0)
        weights = torch.where(gap < 1, ((a + 2) * gap - (a + 3)) * gap * gap + 1, far)
    if options["exclude_outside"]:
        weights = chosen(taps == _within(taps, old), weights, 0)
    totals = weights.sum(1, keepdim=True)
    weights = (weights / chosen(totals != 0, totals, 1)).to(x.dtype)
    return (taken(x, axis, _within(taps, old)) * along(weights, axis, x.ndim + 1)).sum(axis + 1)


def _within(places: Tensor, size: Any) -> Tensor:
    places = places.long().clamp(min=0)
    return torch.minimum(places, places.new_zeros(()) + (size - 1))


def crop_and_resize(
    images: Tensor, boxes: Tensor, box_indices: Tensor, crop_size: Any, mode: str, fill_value: Any
) -> Tensor:
    sides, insides, boxes = [], [], boxes.double()
    for axis, count in enumerate(per_axis(crop_size, 2)):
        size, start, stop = images.shape[1 + axis], boxes[:, axis, None], boxes[:, axis + 2, None]
        steps = counting(count, boxes).double() / (count - 1) if count > 1 else 0.5
        at = (start + steps * (stop - start)) * (size - 1)
        at = at[:, :, None, None] if axis == 0 else at[:, None, :, None]
        insides.append((at >= 0) & (at <= size - 1))
        low = (at + 0.5 * (mode == "nearest")).floor()
        taps = (
            [(low, torch.ones_like(at))]
            if mode == "nearest"
            else [(low, low + 1 - at), (low + 1, at - low)]
        )
        sides.append([(_within(places, size), share) for places, share in taps])
    pixels, firsts = images.flatten(0, 2), along(box_indices, 0, 4) * images.shape[1]
    total = images.new_zeros(())
    for row, down in sides[0]:
        for column, across in sides[1]:
            places = (firsts + row) * images.shape[2] + column
            total = total + taken(pixels, 0, places[..., 0]) * (down * across).to(images.dtype)
    return chosen(insides[0] & insides[1], total, fill_value)
