"""`non_max_suppression` and `crop_and_resize`."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Literal

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import bounded, choice, integer, per_axis, scalar
from demitasse.ir.dtypes import FLOAT64, INT64, inexact, real
from demitasse.ir.geometry import PerAxis, hashable
from demitasse.ir.numbers import pinned
from demitasse.ir.primitive import Array, ArrayLike, Count, Indices
from demitasse.ir.ragged import IndexBounds
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import pointwise
from demitasse.ops.reductions import over_bags
from demitasse.ops.registry import op
from demitasse.primitives.boxes import NonMaxSuppression, Sample
from demitasse.primitives.segments.sorting import CheckRange
from demitasse.primitives.top_k import TopK

_LARGEST_CROP = 1 << 20


@op
def non_max_suppression(
    boxes: Indices,
    scores: Indices,
    max_output_size: Count | None = None,
    *,
    iou_threshold: float = 0.5,
) -> Array:
    """The indices of boxes by falling score, without those that overlap an earlier one too much.

    >>> dm.non_max_suppression([[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]], [0.5, 0.9, 0.1])
    array([1, 2])

    Args:
        boxes: `(y1, x1, y2, x2)` for each, with its corners in either order. A box without area
            overlaps nothing.
        scores: One for each box.
        max_output_size: The most to keep. By default there is no limit.
        iou_threshold: From 0 to 1. A box is dropped if its intersection over union with a kept one
            is above this.

    Returns:
        A vector of int64, whose size depends on the values. It has no gradient.
    """
    boxes, scores = ir.integers(boxes, "boxes"), ir.integers(scores, "scores")
    count = _own(_count(boxes, scores, "scores"))
    most = count if max_output_size is None else integer(max_output_size, "max_output_size", 0)
    if (threshold := bounded(iou_threshold, "iou_threshold", 0)) > 1:
        raise BadValue(f"iou_threshold is {threshold}, but must be from 0 to 1")
    _, order = ir.apply(TopK(count, 0, largest=True), (scores,))
    kept, number = ir.apply(
        NonMaxSuppression(ir.minimum(most, count), pinned(threshold)), (boxes, order)
    )
    return ir.first(kept, *ir.read_sizes(number))


@op
def crop_and_resize(
    images: ArrayLike,
    boxes: ArrayLike,
    box_indices: Indices,
    crop_size: PerAxis,
    *,
    mode: Literal["linear", "nearest"] = "linear",
    fill_value: float = 0,
) -> Array:
    """Sample a grid from each box of some images, with gradients for both.

    >>> image = np.arange(4.0).reshape(1, 2, 2, 1)
    >>> dm.crop_and_resize(image, [[0, 0, 1, 1]], [0], (1, 3)).ravel()
    array([1. , 1.5, 2. ])

    Args:
        images: `[batch, height, width, channels]`.
        boxes: `(y1, x1, y2, x2)` for each, where 0 and 1 are the first and the last pixel. The
            grid runs from corner to corner; a single row or column takes the centre.
        box_indices: The image of each box.
        crop_size: One size, or a height and a width.
        mode: linear, or nearest, which keeps the dtype of integers.
        fill_value: The result for a point outside its image.

    Returns:
        `[boxes, height, width, channels]` in the dtype of `images`. For linear, integers give
        float64.
    """
    images, boxes = ir.array(images, "images"), ir.array(boxes, "boxes")
    which = ir.integers(box_indices, "box_indices")
    count, dtype = _count(boxes, which, "box_indices"), real(images.dtype, "images")
    if len(images.shape) != 4:
        raise BadValue(f"images has shape {images.shape}, but must be 4-D with channels last")
    batch, channels = images.shape[0], images.shape[3]
    sizes = [_own(size) for size in images.shape[1:3]]
    crop = per_axis(hashable(crop_size), "crop_size", 2, 1)
    if max(crop) > _LARGEST_CROP:
        raise BadValue(f"crop_size is {crop}, but must be at most {_LARGEST_CROP}")
    is_linear = choice(mode, "mode", ("linear", "nearest")) == "linear"
    link = IndexBounds("box_indices", batch, None, "images holds {bound} {image|images}")
    ir.apply(CheckRange(link), (which,))

    # Axes: box, row, column, and the neighbours of a point. Each point is then a bag of pixels.
    def constant(values: ArrayLike, *shape: int) -> Array:
        return ir.integers(np.reshape(values, shape), "crop_size")

    both = ir.constant(sizes)
    extents = [ir.narrow(both, 0, axis, axis + 1) for axis in (0, 1)]

    def coordinate(axis: int) -> Array:
        terms = {
            name: ir.reshape(ir.narrow(boxes, 1, column, column + 1), [count, 1, 1, 1])
            for name, column in [("start", axis), ("stop", axis + 2)]
        }
        steps, total = (np.arange(crop[axis]), crop[axis] - 1) if crop[axis] > 1 else ([1], 2)
        terms["step"], terms["total"] = constant(steps, -1, *[1] * (2 - axis)), constant(total)
        terms["size"] = extents[axis]
        # The division comes last, so that a point that should fall on a pixel does.
        return pointwise(lambda a, b, i, n, m: (a * (n - i) + b * i) * (m - 1) / n, terms, FLOAT64)

    sides = np.array(list(itertools.product([0, 1][: 1 + is_linear], repeat=2)))
    points = {"y": coordinate(0), "down": constant(sides[:, 0], -1), "height": extents[0]}
    points |= {"x": coordinate(1), "right": constant(sides[:, 1], -1), "width": extents[1]}
    bags, fill = [count * math.prod(crop), len(sides)], pinned(scalar(fill_value, "fill_value"))
    located = {"image": ir.reshape(which, [count, 1, 1, 1])} | points
    pixels = ir.reshape(pointwise(partial(_pixel, is_linear), located, INT64), bags)
    table = ir.reshape(images, [batch * math.prod(sizes), channels])
    if is_linear:
        weights = ir.reshape(pointwise(_weight, points, FLOAT64), bags)
        arrays = {"pixels": pixels, "weights": weights}
        weighty = pointwise(lambda i, w: f.where(f.same(w, 0), -1, i), arrays, INT64)
        primitive = Sample(over_bags(bags[0], "sum", fill, inexact(dtype)))
        weights = ir.reshape(weights, [math.prod(bags)])
        (samples,) = ir.apply(primitive, (table, weights, None, None, None, weighty, pixels))
    else:
        primitive = Sample(over_bags(bags[0], "max", fill, dtype))
        (samples,) = ir.apply(primitive, (table, None, None, None, None, pixels, None))
    return ir.reshape(samples, [count, *crop, channels])


def _own(size: int) -> int:
    """The size of another library's tracer cannot become a value, and so is pinned."""
    return size if ir.varies(size) else int(size)


def _first_neighbour(at: Formula, size: Formula) -> Formula:
    """The last pixel counts as the end of the gap before it, so that it has a slope too."""
    return f.stop_gradient(f.clip(f.floor(at), 0, f.clip(size - 2, 0, size)))


def _pixel(is_linear: bool, flat: Formula, *axes: Formula) -> Formula:
    """From the image, and for each axis a coordinate, a side and a size: a pixel, or -1."""
    for at, side, size in axes[:3], axes[3:]:
        place = _first_neighbour(at, size) + side if is_linear else f.floor(at + 0.5)
        flat = flat * size + f.clip(place, 0, size - 1)
    for at, _, size in axes[:3], axes[3:]:
        inside = f.where(f.greater(f.ZERO, at), -1, f.where(f.greater(at, size - 1), -1, flat))
        flat = f.where(f.is_finite(at), inside, -1)
    return flat


def _weight(*axes: Formula) -> Formula:
    weight = f.ONE
    for at, side, size in axes[:3], axes[3:]:
        part = f.where(f.is_finite(at), f.clip(at - _first_neighbour(at, size), 0, 1), 0)
        weight *= f.where(f.same(side, 1), part, f.ONE - part)
    return weight


def _count(boxes: Array, each: Array, name: str) -> int:
    real(boxes.dtype, "boxes")
    real(each.dtype, name)
    if len(boxes.shape) != 2 or boxes.shape[1] != 4:
        raise BadValue(f"boxes has shape {boxes.shape}, but must have shape (boxes, 4)")
    if each.shape != boxes.shape[:1]:
        raise BadValue(f"{name} has shape {each.shape}, but must have shape {boxes.shape[:1]}")
    count: int = boxes.shape[0]
    return count
