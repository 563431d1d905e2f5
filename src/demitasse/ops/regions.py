"""Pooling within boxes. Each box is cut into bins, and each bin is a bag of pixels.

Images have their channels first, in any strides. A box is `(x1, y1, x2, y2)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from demitasse import ir
from demitasse.errors import BadValue, TooLarge
from demitasse.ir.dtypes import FLOAT64, INT32, INT64, floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import ceil, evaluated, exact_dtype, parameter, pointwise
from demitasse.ops.lengths import row_labels, total_length
from demitasse.ops.movement import check_numerics, check_range, take
from demitasse.ops.reductions import embedding_bag, segment_reduce
from demitasse.ops.series import arange

_MOST_SAMPLES = 1 << 26


class Regions(NamedTuple):
    boxes: Value
    #: The image of each box, as integers.
    images: Value
    #: How many there are down and across.
    bins: Sequence[int]
    #: From the units of the boxes to pixels.
    scale: float


def by_pixel(x: Value) -> Value:
    """A row of channels for each pixel of each image."""
    pixels = x.shape[0] * math.prod(x.shape[2:])
    return ir.reshape(x.permuted([0, *range(2, x.ndim), 1]), (pixels, x.shape[1]))


def split(rois: Value) -> tuple[Value, Value]:
    """The boxes and the images of rows that are a box, with or without its image before it."""
    if rois.ndim != 2 or rois.shape[1] not in (4, 5):
        raise BadValue(f"rois has shape {rois.shape}, but must have rows of 4 or 5")
    floating(rois.dtype, "rois")
    if rois.shape[1] == 4:
        return rois, arange(rois.shape[0], 0, 0)

    def whole(x: Formula) -> Formula:
        return f.where(f.is_nan(x), -1, f.clip(f.floor(x), -(2**53), 2**53))

    return ir.narrow(rois, 1, 1, 5), pointwise(whole, {"rois": rois.picked(1, 0)}, INT64)


def check_images(images: Value, batch: int) -> None:
    check_range(images, "batch_indices", batch, "the batch holds {bound} {image|images}")


def _corners(x: Value, regions: Regions, shift: float) -> Value:
    """In pixels, as `[near or far, x or y, box]`. Everything is checked here."""
    boxes, images, bins, scale = regions
    if x.ndim != 4:
        raise BadValue(f"x has shape {x.shape}, but must be a batch of images")
    floating(x.dtype, "x"), floating(boxes.dtype, "rois")
    _limited(math.prod(bins) * ir.maximum(images.size, 1), "bins")
    check_images(images, x.shape[0])
    terms = {"rois": check_numerics(boxes, "rois must be finite").permuted([1, 0])}
    terms |= {n: ir.constant(v, exact_dtype(boxes)) for n, v in [("by", scale), ("less", shift)]}
    corners: Value = pointwise(lambda x, by, less: x * by - less, terms, exact_dtype(boxes))
    return ir.reshape(corners, (2, 2, images.size))


def _limited(count: int, what: str) -> int:
    if count > _MOST_SAMPLES:
        raise TooLarge(f"the rois take over {_MOST_SAMPLES:,} {what}")
    return count


def _divided(a: Formula, b: Formula) -> tuple[Formula, Formula]:
    """`divmod`, for whole numbers that are held in floats."""
    return (whole := f.floor(a / b)), a - whole * b


def _as_images(rows: Value, regions: Regions) -> Value:
    shape = regions.images.size, *regions.bins, rows.shape[1]
    return ir.reshape(rows, shape).permuted([0, 3, 1, 2])


def _place(*terms: Formula) -> Formula:
    """Along one axis, of a box's sample by its number. They are counted bin by bin."""
    start, step, grid, columns, rows, number, across, is_y = terms
    cell, within = _divided(number, rows * columns)
    whole, part = (
        f.where(f.same(is_y, 1), *_divided(*x)) for x in [(cell, across), (within, columns)]
    )
    return start + (whole + (part + 0.5) / grid) * step


def _neighbour(image: Formula, *axes: Formula) -> Formula:
    """From a place, a side and a size for each axis: a pixel, or -1 if it is far outside."""
    pixel = image
    for at, side, size in axes[:3], axes[3:]:
        pixel = pixel * size + f.clip(f.floor(f.clip(at, 0, size)) + side, 0, size - 1)
    for at, _, size in axes[:3], axes[3:]:
        pixel = f.where(f.same(f.clip(at, -1, size), at), f.where(f.is_nan(at), -1, pixel), -1)
    return pixel


def _share(*axes: Formula) -> Formula:
    share = f.ONE
    for at, side, size in axes[:3], axes[3:]:
        inside = f.clip(at, 0, size - 1)
        part = inside - f.floor(inside)
        share *= f.where(f.same(side, 1), part, f.ONE - part)
    return share


def align(x: Value, regions: Regions, ratio: int, is_shifted: bool, is_max: bool = False) -> Value:
    """The mean of a grid of linear samples in each bin, or the largest of their terms.

    The grid has `ratio` places each way, or for 0 one for each pixel. If `is_shifted`, pixels have
    their centres at halves; if not, a box covers one pixel at least.
    """
    corners, bins = _corners(x, regions, 0.5 * is_shifted), math.prod(regions.bins)
    if not math.prod(x.shape[2:]):
        raise BadValue(f"x has shape {x.shape}, but its images must have pixels")
    near, count = corners.picked(0, 0), regions.images.size
    steps = evaluated(
        lambda near, far, least, bins: f.maximum(far - near, least) / bins,
        near=near,
        far=corners.picked(0, 1),
        least=-math.inf if is_shifted else 1,
        bins=ir.constant([[regions.bins[1]], [regions.bins[0]]], corners.dtype),
    )

    def grid(step: Formula, ratio: Formula) -> Formula:
        wanted = f.where(f.is_nan(step), math.inf, f.clip(ceil(step), 0, math.inf))
        return f.minimum(f.where(f.greater(ratio, 0), ratio, wanted), 2 * _MOST_SAMPLES)

    def samples(factor: int) -> Value:
        terms = {
            "x": grids.picked(0, 0),
            "y": grids.picked(0, 1),
            "n": ir.constant(factor, FLOAT64),
        }
        found: Value = pointwise(
            lambda x, y, n: f.minimum(x * y, _MOST_SAMPLES + 1) * n, terms, INT64
        )
        return found

    grids = evaluated(grid, steps=steps, ratio=ratio)
    in_boxes = samples(bins)
    total = _limited(count * bins * ratio**2 if ratio else total_length(in_boxes), "samples")
    box = row_labels(in_boxes, total)
    terms = {n: take(y, box, 1) for n, y in [("start", near), ("step", steps), ("grid", grids)]}
    each = {"columns": terms["grid"].picked(0, 0), "rows": terms["grid"].picked(0, 1)}
    terms |= each | {"number": row_labels(in_boxes, total, within=True)}
    terms |= {"across": ir.constant(regions.bins[1]), "is_y": ir.constant([[0], [1]])}
    places = pointwise(_place, terms, FLOAT64)

    # The samples lie along the last axis, where they fill vectors, until they become bags.
    height, width = (parameter(size, "size", FLOAT64) for size in x.shape[2:])
    axes = {"y": places.picked(0, 1), "down": ir.constant([[0], [0], [1], [1]]), "height": height}
    axes |= {"x": places.picked(0, 0), "right": ir.constant([[0], [1], [0], [1]]), "width": width}
    pixels = pointwise(_neighbour, {"image": take(regions.images, box)} | axes, INT64)
    weights = (
        pointwise(_share, axes, exact_dtype(x))
        if is_max
        else pointwise(lambda m, n, *axes: _share(*axes) / (m * n), each | axes, exact_dtype(x))
    )
    pixels, weights = (ir.reshape(y.permuted([1, 0]), [4 * total]) for y in (pixels, weights))
    lengths = ir.reshape(
        ir.reshape(samples(4), (count, 1)).broadcast((count, bins)), [count * bins]
    )
    if is_max:
        rows, weights = take(by_pixel(x), pixels, skip=-1), ir.reshape(weights, (4 * total, 1))
        found = segment_reduce(
            evaluated(Formula.__mul__, x=rows, w=weights), "max", lengths=lengths
        )
    else:
        found = embedding_bag(
            by_pixel(x),
            pixels,
            "sum",
            lengths=lengths,
            weights=weights,
            padding_idx=-1,
            dtype=x.dtype,
        )
    return _as_images(found, regions)


def _edge(*terms: Formula) -> Formula:
    """Along one axis, where a bin starts or else ends. The corners go to the nearest pixels."""
    near, far = (f.sign(x) * f.floor(abs(x) + 0.5) for x in terms[:2])
    cell, is_end, bins, size = terms[2:]
    mark = (cell + is_end) * (f.maximum(far - near + 1, 1) / bins)
    edge = f.where(f.same(is_end, 1), ceil(mark), f.floor(mark)) + near
    return f.where(f.is_nan(edge), 0, f.clip(edge, 0, size))


def largest(x: Value, regions: Regions) -> tuple[Value, Value]:
    """The max of the pixels that each bin touches, and its place in its image; or 0 and -1."""
    corners, count = _corners(x, regions, 0), regions.images.size
    edges = dict[str, Value]()
    for axis, names in enumerate([("top", "bottom"), ("left", "right")]):
        near, far = (
            ir.reshape(corners.picked(0, n).picked(0, 1 - axis), (count, 1)) for n in (0, 1)
        )
        bins, ends = regions.bins[axis], ir.constant([[[0]], [[1]]], corners.dtype)
        cells, size = arange(bins, dtype=corners.dtype), x.shape[2 + axis]
        both = evaluated(_edge, near=near, far=far, cell=cells, is_end=ends, bins=bins, size=size)
        both = pointwise(lambda x: x, {"edges": both}, INT64)
        shape = (count, 1, bins) if axis else (count, bins, 1)
        edges |= {name: ir.reshape(both.picked(0, n), shape) for n, name in enumerate(names)}
    height, width = (parameter(size, "size", FLOAT64) for size in x.shape[2:])
    bags, images = count * math.prod(regions.bins), ir.reshape(regions.images, (count, 1, 1))

    def each_bin(function: Callable[..., Formula], **more: Value) -> Value:
        found: Value = pointwise(function, edges | more, INT64)
        return ir.reshape(found, [bags])

    lengths = each_bin(lambda t, b, left, right: f.maximum(b - t, 0) * f.maximum(right - left, 0))
    total = _limited(total_length(lengths), "pixels")
    firsts = each_bin(lambda t, b, x, _, n, h, w: (n * h + t) * w + x, n=images, h=height, w=width)
    bag = row_labels(lengths, total)
    terms = {"first": take(firsts, bag), "number": row_labels(lengths, total, within=True)}
    terms |= {"across": take(each_bin(lambda t, b, left, right: right - left), bag), "width": width}
    pixels = pointwise(lambda a, n, m, w: a + n + f.floor(n / m) * (w - m), terms, INT64)
    values, best = (
        embedding_bag(by_pixel(x), pixels, how, lengths=lengths) for how in ("max", "argmax")
    )

    def in_image(best: Formula, pixel: Formula, height: Formula, width: Formula) -> Formula:
        area = height * width
        return f.where(f.greater(best, -1), pixel - f.floor(pixel / area) * area, -1)

    terms = {"best": best, "pixel": take(pixels, best, skip=-1), "height": height, "width": width}
    return _as_images(values, regions), _as_images(pointwise(in_image, terms, INT32), regions)
