"""Images at places that an array gives. Each result is a weighted bag of pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadIndex, BadValue, TooLarge
from demitasse.ir.arguments import choice, integer, per_axis
from demitasse.ir.dtypes import FLOAT64, INT64, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import along, at_least, converted, counting, mapped, shaped
from demitasse.onnx.operators.windows import window_of
from demitasse.onnx.registry import operator
from demitasse.ops.convolution import conv, conv_primitive
from demitasse.ops.elementwise import rounded
from demitasse.ops.movement import take
from demitasse.ops.reductions import embedding_bag, segment_reduce
from demitasse.ops.series import arange

#: The first of the pixels that each mode reads, from the one below the place, and their number.
_TAPS = {"nearest": (0, 1), "linear": (0, 2), "cubic": (-1, 4)}
_MOST_SAMPLES = 1 << 26


def _by_pixel(x: Value) -> Value:
    pixels = x.shape[0] * math.prod(x.shape[2:])
    return ir.reshape(x.permuted([0, *range(2, x.ndim), 1]), (pixels, x.shape[1]))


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
    table = _by_pixel(x if is_float(x.dtype) else converted(x, FLOAT64))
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


def _region_bags(
    boxes: Any, images: Any, shape: Sequence[int], bins: Sequence[int], ratio: int, is_shifted: bool
) -> list[Any]:
    """For each bin of each box: the pixels around its samples, their weights, and their number."""
    if ((images < 0) | (images >= shape[0])).any():
        raise BadIndex(f"batch_indices must be from 0 to {shape[0] - 1}")
    if not np.isfinite(boxes).all():
        raise BadValue("rois must be finite")
    starts, spans = boxes[:, 1::-1] - 0.5 * is_shifted, boxes[:, :1:-1] - boxes[:, 1::-1]
    steps = (spans if is_shifted else np.maximum(spans, 1)) / np.array(bins, boxes.dtype)
    grids = np.full_like(steps, ratio) if ratio else np.maximum(np.ceil(steps), 0)
    if max(grids.prod(1, float).sum() * math.prod(bins), grids.max(initial=0)) > _MOST_SAMPLES:
        raise TooLarge(f"the rois take over {_MOST_SAMPLES:,} samples")
    grids = grids.astype(INT64)
    counts = grids.prod(1).repeat(math.prod(bins))
    bag = np.arange(len(counts)).repeat(counts)
    box, *cells = np.unravel_index(bag, (len(boxes), *bins)) if len(bag) else [bag] * 3
    within = np.divmod(np.arange(len(bag)) - (counts.cumsum() - counts)[bag], grids[box, 1])
    rows, weights = images[box, None], np.ones((len(bag), 1), boxes.dtype)
    for axis, size in enumerate(shape[1:]):
        part = (cells[axis] + (within[axis] + 0.5) / grids[box, axis]).astype(boxes.dtype)
        place = starts[box, axis] + part * steps[box, axis]
        is_near, place = (place >= -1) & (place <= size), place.clip(0, size - 1)
        low = place.astype(INT64)
        pixels = np.stack([low, np.minimum(low + 1, size - 1)], 1)
        shares = np.stack([1 - (place - low), place - low], 1) * is_near[:, None]
        rows = (rows[:, :, None] * size + pixels[:, None]).reshape(len(bag), 2 << axis)
        weights = (weights[:, :, None] * shares[:, None]).reshape(len(bag), 2 << axis)
    return [rows.ravel(), weights.astype(boxes.dtype).ravel(), 4 * counts]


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
    if x.ndim != 4 or not math.prod(x.shape[2:]):
        raise BadValue(f"X has shape {x.shape}, but must be a batch of images that have pixels")
    shaped(rois, (shaped(images, [images.size], "batch_indices").size, 4), "rois")
    bins = integer(output_height, "output_height", 1), integer(output_width, "output_width", 1)
    if math.prod(bins) * max(images.size, 1) > _MOST_SAMPLES:
        raise TooLarge(f"the rois have over {_MOST_SAMPLES:,} bins")
    rules, ratio = ("output_half_pixel", "half_pixel"), integer(sampling_ratio, "sampling_ratio", 0)
    is_shifted = bool(
        rules.index(choice(coordinate_transformation_mode, "the transformation", rules))
    )

    def bags(rois: Any, images: Any, shape: Any) -> list[Any]:
        return _region_bags(rois * spatial_scale, images, shape.tolist(), bins, ratio, is_shifted)

    shape = ir.constant([x.shape[0], *x.shape[2:]], INT64)
    rows, weights, lengths = ir.foreign(bags, [rois, images, shape])
    if choice(mode, "mode", ("avg", "max")) == "max":
        terms = mapped(Formula.__mul__, None, [take(_by_pixel(x), rows), along(weights, 0, 2)])
        found = segment_reduce(terms, "max", lengths=lengths)
    else:
        sums = embedding_bag(_by_pixel(x), rows, "sum", lengths=lengths, weights=weights)
        found = mapped(lambda x, n: x * 4 / f.maximum(n, 1), None, [sums, along(lengths, 0, 2)])
    result: Value = ir.reshape(found, (images.size, *bins, x.shape[1])).permuted([0, 3, 1, 2])
    return result


def _bin_pixels(rois: Any, shape: Sequence[int], bins: Sequence[int], scale: float) -> list[Any]:
    """For each bin of each box, the pixels that it touches and their number."""
    if not np.isfinite(corners := rois[:, 1:] * np.float32(scale)).all():
        raise BadValue("rois must be finite")
    if not ((rois[:, 0] >= 0) & (rois[:, 0] < shape[0])).all():
        raise BadIndex(f"the batch index of a roi must be from 0 to {shape[0] - 1}")
    corners, edges = np.trunc(corners + np.copysign(np.float32(0.5), corners)), list[Any]()
    for axis, (size, count) in enumerate(zip(shape[1:], bins, strict=True)):
        start = corners[:, 1 - axis, None]
        step = np.maximum(corners[:, 3 - axis, None] - start + 1, 1) / np.float32(count)
        marks = np.arange(count + 1, dtype=np.float32) * step
        low, high = np.floor(marks[:, :-1]) + start, np.ceil(marks[:, 1:]) + start
        low, high = (np.expand_dims(y.clip(0, size).astype(INT64), 2 - axis) for y in (low, high))
        edges += low, np.maximum(high - low, 0)
    images = rois[:, 0, None, None].astype(INT64)
    images, top, height, left, width = map(np.ravel, np.broadcast_arrays(images, *edges))
    if (counts := height * width).sum(dtype=float) > _MOST_SAMPLES:
        raise TooLarge(f"the rois take over {_MOST_SAMPLES:,} pixels")
    bag = np.arange(len(counts)).repeat(counts)
    row, column = np.divmod(np.arange(len(bag)) - (counts.cumsum() - counts)[bag], width[bag])
    return [(images[bag] * shape[1] + top[bag] + row) * shape[2] + left[bag] + column, counts]


@operator("MaxRoiPool")
def _max_roi_pool(x: Value, rois: Value, *, pooled_shape: Any, spatial_scale: float) -> Value:
    if x.ndim != 4:
        raise BadValue(f"X has shape {x.shape}, but must be a batch of images")
    count = shaped(rois, (at_least(rois, 2).shape[0], 5), "rois").shape[0]
    if math.prod(bins := per_axis(pooled_shape, "pooled_shape", 2, 1)) * count > _MOST_SAMPLES:
        raise TooLarge(f"the rois have over {_MOST_SAMPLES:,} bins")
    rows, lengths = ir.foreign(
        lambda rois, shape: _bin_pixels(rois, shape.tolist(), bins, spatial_scale),
        [rois, ir.constant([x.shape[0], *x.shape[2:]], INT64)],
    )
    found = embedding_bag(_by_pixel(x), rows, "max", lengths=lengths)
    result: Value = ir.reshape(found, (count, *bins, x.shape[1])).permuted([0, 3, 1, 2])
    return result
