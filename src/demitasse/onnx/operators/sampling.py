"""Images at places that an array gives. Each result is a weighted bag of pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, integer, per_axis
from demitasse.ir.dtypes import FLOAT64, INT64, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import along, at_least, converted, counting, mapped, shaped
from demitasse.onnx.operators.windows import window_of
from demitasse.onnx.registry import operator
from demitasse.ops import regions
from demitasse.ops.convolution import conv, conv_primitive
from demitasse.ops.elementwise import rounded
from demitasse.ops.reductions import embedding_bag
from demitasse.ops.series import arange

#: The first of the pixels that each mode reads, from the one below the place, and their number.
_TAPS = {"nearest": (0, 1), "linear": (0, 2), "cubic": (-1, 4)}


def _cubic(x: Formula) -> Formula:
    near, far = (x * 1.25 - 2.25) * x * x + 1, ((x * -0.75 + 3.75) * x - 6) * x + 3
    return f.where(f.greater(x, 1), far, near)


def _reflected(x: Formula, low: Formula, span: Formula) -> Formula:
    rest = (x - low) - f.floor((x - low) / (span * 2)) * (span * 2)
    return f.where(f.greater(span, 0), span - abs(rest - span) + low, 0)


def _taps(
    place: Value, size: Value, taps: Value, mode: str, padding: str, aligns: bool
) -> Sequence[Value]:
    """For one axis: each tap's pixel, which is -1 if it lies outside, and its weight."""

    def inside(x: Formula, size: Formula) -> Formula:
        if padding == "reflection":
            x = _reflected(x, f.term(0 if aligns else -0.5), size - aligns)
        return x if padding == "zeros" else f.clip(x, 0, size - 1)

    def pixel(start: Formula, tap: Formula, size: Formula) -> Formula:
        at = inside(start + tap, size)
        return f.where(f.greater(size, at), f.where(f.greater(at, -1), at, -1), -1)

    def weight(place: Formula, start: Formula, tap: Formula) -> Formula:
        distance = abs(place - start - tap)
        return (
            f.ONE
            if mode == "nearest"
            else _cubic(distance)
            if mode == "cubic"
            else f.ONE - distance
        )

    place = place if mode == "cubic" else mapped(inside, None, [place, size])
    start = mapped(rounded if mode == "nearest" else f.floor, None, [place])
    return mapped(pixel, None, [start, taps, size], INT64), mapped(
        weight, None, [place, start, taps]
    )


def _sampled(
    x: Value, places: Sequence[Value], mode: str, padding: str = "zeros", aligns: bool = False
) -> Value:
    """`[batch, points, channels]`, from a `[batch, points]` of places in pixels for each axis."""
    (batch, channels, *image), (first, count) = x.shape, _TAPS[mode]
    rank, points, dtype = x.ndim, places[0].shape[1], places[0].dtype
    rows, weights = counting(batch, 0, rank), ir.constant(1, dtype)

    def onward(row: Formula, size: Formula, pixel: Formula) -> Formula:
        return f.where(f.greater(f.ZERO, f.minimum(row, pixel)), -1, row * size + pixel)

    for axis, (size, place) in enumerate(zip(image, places, strict=True), 2):
        taps = along(arange(count, first, 1, dtype), axis, rank)
        place = ir.reshape(place, (batch, points, *[1] * len(image)))
        pixels, shares = _taps(place, ir.constant(size, dtype), taps, mode, padding, aligns)
        rows = mapped(onward, None, [rows, ir.constant(size, INT64), pixels])
        weights = mapped(Formula.__mul__, None, [weights, shares], dtype)
    table = regions.by_pixel(x if is_float(x.dtype) else converted(x, FLOAT64))
    rows, weights = (ir.reshape(y, (batch * points, count ** len(image))) for y in (rows, weights))
    found = embedding_bag(table, rows, "sum", weights=weights, padding_idx=-1)
    return ir.reshape(converted(found, x.dtype), (batch, points, channels))


@operator("GridSample")
def _grid_sample(
    x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str
) -> Value:
    mode = choice(mode.removeprefix("bi"), "mode", tuple(_TAPS))
    padding = choice(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    batch, channels, *image = at_least(x, 3).shape
    shaped(grid, (batch, *at_least(grid, x.ndim).shape[1 : x.ndim - 1], len(image)), "grid")
    lines = ir.reshape(grid, (batch, math.prod(grid.shape[1:-1]), len(image)))

    def in_pixels(x: Formula, size: Formula) -> Formula:
        return (x + 1) * 0.5 * (size - 1) if align_corners else ((x + 1) * size - 1) * 0.5

    places = [
        mapped(in_pixels, None, [lines.picked(2, -1 - axis), ir.constant(size, grid.dtype)])
        for axis, size in enumerate(image)
    ]
    found = _sampled(x, places, mode, padding, bool(align_corners))
    found = ir.reshape(found, (*grid.shape[:-1], channels))
    return found.permuted([0, x.ndim - 1, *range(1, x.ndim - 1)])


@operator("DeformConv")
def _deform_conv(
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Any = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = 1,
) -> Value:
    """The windows are sampled, and then a convolution of one tap multiplies them."""
    window = window_of(x, weight, "NOTSET", group, dilations, kernel_shape, pads, strides)
    axes = conv_primitive(x, weight, **window).geometry.axes
    (batch, channels, *image), rank = x.shape, len(axes)
    if channels % (sets := integer(offset_group, "offset_group", 1)):
        raise BadValue(f"offset_group is {sets}, but must divide the {channels} channels")
    kernel, counts = weight.shape[2:], [axis.count for axis in axes]
    taps, windows, images = math.prod(kernel), math.prod(counts), batch * sets
    shaped(offset, (batch, sets * taps * rank, *counts), "offset")
    shifts, places = ir.reshape(offset, (images, *kernel, rank, *counts)), []
    for number, axis in enumerate(axes):
        tap = arange(axis.kernel, 0, axis.dilation, offset.dtype)
        start = arange(axis.count, -axis.before, axis.stride, offset.dtype)
        terms = [
            along(tap, 1 + number, 1 + 2 * rank),
            along(start, 1 + rank + number, 1 + 2 * rank),
        ]
        place = mapped(lambda a, b, c: a + b + c, None, [*terms, shifts.picked(1 + rank, number)])
        places.append(ir.reshape(place, (images, taps * windows)))
    found = _sampled(ir.reshape(x, (images, channels // sets, *image)), places, "linear")
    if mask is not None:
        shaped(mask, (batch, sets * taps, *counts), "mask")
        found = mapped(
            Formula.__mul__, None, [found, ir.reshape(mask, (images, taps * windows, 1))]
        )
    columns = ir.reshape(found.permuted([0, 2, 1]), (batch, channels * taps, windows))
    flat = ir.reshape(weight, (weight.shape[0], weight.shape[1] * taps, 1))
    y: Any = conv(columns, flat, bias, groups=group)
    result: Value = ir.reshape(y, (batch, weight.shape[0], *counts))
    return result


@operator("RoiAlign")
def _roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    shaped(rois, (shaped(images, [images.size], "batch_indices").size, 4), "rois")
    bins = integer(output_height, "output_height", 1), integer(output_width, "output_width", 1)
    rules, ratio = ("output_half_pixel", "half_pixel"), integer(sampling_ratio, "sampling_ratio", 0)
    is_shifted = choice(coordinate_transformation_mode, "the transformation", rules) == rules[1]
    is_max = choice(mode, "mode", ("avg", "max")) == "max"
    boxes = regions.Regions(rois, images, bins, spatial_scale)
    return regions.align(x, boxes, ratio, is_shifted, is_max)


@operator("MaxRoiPool")
def _max_roi_pool(x: Value, rois: Value, *, pooled_shape: Any, spatial_scale: float) -> Value:
    shaped(rois, (at_least(rois, 2).shape[0], 5), "rois")
    bins = per_axis(pooled_shape, "pooled_shape", 2, 1)
    return regions.largest(x, regions.Regions(*regions.split(rois), bins, spatial_scale))[0]
