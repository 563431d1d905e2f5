"""Images at places that an array gives. Each result is a weighted bag of pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadIndex, BadValue, TooLarge
from demitasse.ir.arguments import choice, integer
from demitasse.ir.dtypes import FLOAT64, INT64, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import along, at_least, converted, counting, mapped, shaped
from demitasse.onnx.registry import operator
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
    line: Value, size: Value, taps: Value, mode: str, padding: str, aligns: bool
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

    place = mapped(
        lambda x, size: (x + 1) * 0.5 * (size - 1) if aligns else ((x + 1) * size - 1) * 0.5,
        None,
        [line, size],
    )
    place = place if mode == "cubic" else mapped(inside, None, [place, size])
    start = mapped(rounded if mode == "nearest" else f.floor, None, [place])
    return mapped(pixel, None, [start, taps, size], INT64), mapped(
        weight, None, [place, start, taps]
    )


@operator("GridSample")
def _grid_sample(
    x: Value, grid: Value, *, align_corners: int, mode: str, padding_mode: str
) -> Value:
    mode = choice(mode.removeprefix("bi"), "mode", tuple(_TAPS))
    padding = choice(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    (batch, channels, *image), (first, count) = at_least(x, 3).shape, _TAPS[mode]
    shaped(grid, (batch, *at_least(grid, x.ndim).shape[1 : x.ndim - 1], len(image)), "grid")
    rank, points, dtype = 2 + len(image), math.prod(grid.shape[1:-1]), grid.dtype
    lines = ir.reshape(grid, (batch, points, *[1] * len(image), len(image)))
    rows, weights = counting(batch, 0, rank), ir.constant(1, dtype)

    def onward(row: Formula, size: Formula, pixel: Formula) -> Formula:
        return f.where(f.greater(f.ZERO, f.minimum(row, pixel)), -1, row * size + pixel)

    for axis, size in enumerate(image):
        taps, line = (
            along(arange(count, first, 1, dtype), 2 + axis, rank),
            lines.picked(rank, -1 - axis),
        )
        pixels, shares = _taps(
            line, ir.constant(size, dtype), taps, mode, padding, bool(align_corners)
        )
        rows = mapped(onward, None, [rows, ir.constant(size, INT64), pixels])
        weights = mapped(Formula.__mul__, None, [weights, shares], dtype)
    table = _by_pixel(x if is_float(x.dtype) else converted(x, FLOAT64))
    rows, weights = (ir.reshape(y, (batch * points, count ** len(image))) for y in (rows, weights))
    found = embedding_bag(table, rows, "sum", weights=weights, padding_idx=-1)
    found = ir.reshape(converted(found, x.dtype), (*grid.shape[:-1], channels))
    return found.permuted([0, x.ndim - 1, *range(1, x.ndim - 1)])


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
