"""`non_max_suppression` and `crop_and_resize`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demitasse.errors import BadValue
from demitasse.jit.types import F64
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.boxes import suppress_boxes
from demitasse.kernels.cpu.operands import POSITION, Operand
from demitasse.kernels.formula import Formula
from demitasse.ops.along import Take
from demitasse.ops.arguments import bounded, choice, integer, per_axis, plural, scalar
from demitasse.ops.dense.top_k import TopK
from demitasse.ops.dtypes import FLOAT64, INT64, inexact, real
from demitasse.ops.elementwise import pointwise
from demitasse.ops.integers import CheckRange, Link
from demitasse.ops.operator import Array, ArrayLike, Arrays, Front, Movement
from demitasse.ops.plan import Plan, Tensor
from demitasse.ops.segments.functions import weighted_bags
from demitasse.ops.spec import Cost, Spec, bytes_of


def non_max_suppression(
    front: Front,
    /,
    boxes: ArrayLike,
    scores: ArrayLike,
    max_output_size: int | None = None,
    *,
    iou_threshold: float = 0.5,
) -> Array:
    """The indices of boxes by falling score, without those that overlap an earlier one too much.

    >>> dm.non_max_suppression([[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]], [0.5, 0.9, 0.1])
    array([1, 2])

    A box is `(y1, x1, y2, x2)`, with its corners in either order. It is dropped if its
    intersection over union with a kept one is above the threshold. A box without area overlaps
    nothing.
    """
    boxes, scores = front.integers(boxes, "boxes"), front.integers(scores, "scores")
    count = _count(boxes, scores, "scores")
    most = count if max_output_size is None else integer(max_output_size, "max_output_size", 0)
    if (threshold := bounded(iou_threshold, "iou_threshold", 0)) > 1:
        raise BadValue(f"iou_threshold is {threshold}, but must be from 0 to 1")
    _, order = front.apply(TopK(count, 0, largest=True), (scores,))
    return front.first(*front.apply(Suppress(min(most, count), threshold), (boxes, order)))


def crop_and_resize(
    front: Front,
    /,
    images: ArrayLike,
    boxes: ArrayLike,
    box_indices: ArrayLike,
    crop_size: int | Sequence[int],
    *,
    mode: str = "linear",
    fill_value: float = 0,
) -> Array:
    """Sample a grid of `crop_size` from each box, giving `[boxes, height, width, channels]`.

    Args:
        images: `[batch, height, width, channels]`.
        boxes: `(y1, x1, y2, x2)` for each, where 0 and 1 are the first and the last pixel. The
            grid runs from corner to corner; a single row or column takes the centre.
        box_indices: The image of each box.
        crop_size: One size, or a height and a width.
        mode: linear or nearest.
        fill_value: The result for a point outside its image.
    """
    images, boxes = front.array(images, "images"), front.array(boxes, "boxes")
    which = front.integers(box_indices, "box_indices")
    count, dtype = _count(boxes, which, "box_indices"), inexact(real(images.dtype, "images"))
    if len(images.shape) != 4:
        raise BadValue(f"images has shape {images.shape}, but must be 4-D with channels last")
    (batch, *sizes, channels), crop = images.shape, per_axis(crop_size, "crop_size", 2, 1)
    is_linear = choice(mode, "mode", ("linear", "nearest")) == "linear"
    link = Link("box_indices", batch, None, f"images holds {plural(batch, 'image')}")
    front.apply(CheckRange(link), (which,))

    # Axes: box, row, column, and the neighbours of a point. Each point is then a weighted bag.
    def constant(values: ArrayLike, *shape: int) -> Array:
        return front.integers(np.reshape(values, shape), "crop_size")

    def coordinate(axis: int) -> Array:
        ends = {}
        for name, column in ("start", axis), ("stop", axis + 2):
            (end,) = front.apply(Take(1, FLOAT64), (boxes, constant([column] * count, count, 1)))
            ends[name] = front.reshape(end, [count, 1, 1, 1])
        shares = np.linspace(0, 1, crop[axis]) if crop[axis] > 1 else [0.5]
        ends["share"] = constant(shares, -1, *[1] * (2 - axis))
        ends["last"] = constant(float(sizes[axis] - 1))
        return pointwise(front, lambda a, b, t, last: (a + t * (b - a)) * last, ends, FLOAT64)

    if count * math.prod(crop) >= 1 << 40:
        raise BadValue(f"crop_size is {crop}, which is too large for memory")
    sides = np.array(list(itertools.product([0.0, 1.0][: 1 + is_linear], repeat=2)))
    points = {"y": coordinate(0), "x": coordinate(1)}
    points |= {"down": constant(sides[:, 0], -1), "right": constant(sides[:, 1], -1)}

    def pixel(at: Formula, is_later: Formula) -> Formula:
        return f.where(f.same(is_later, 1), -f.floor(-at), f.floor(at if is_linear else at + 0.5))

    def index(*terms: Formula) -> Formula:
        y, x, down, right, image, height, width = terms
        flat = (image * height + pixel(y, down)) * width + pixel(x, right)
        for at, size in (y, height), (x, width):  # Which NaN fails too.
            flat = f.where(f.greater(f.ZERO, at), -1, f.where(f.greater(at, size - 1), -1, flat))
        return f.where(f.is_finite(y + x), flat, -1)

    def weight(y: Formula, x: Formula, down: Formula, right: Formula) -> Formula:
        def share(at: Formula, is_later: Formula) -> Formula:
            part = f.where(f.is_finite(at), at - f.floor(at), 0)
            return f.where(f.same(is_later, 1), part, f.ONE - part)

        return share(y, down) * share(x, right) if is_linear else f.ONE

    more = {"image": front.reshape(which, [count, 1, 1, 1])}
    more |= {"height": constant(sizes[0]), "width": constant(sizes[1])}
    bags = [count * math.prod(crop), len(sides)]
    indices = front.reshape(pointwise(front, index, points | more, INT64), bags)
    weights = front.reshape(pointwise(front, weight, points, FLOAT64), [math.prod(bags)])
    table = front.reshape(images, [batch * math.prod(sizes), channels])
    samples = weighted_bags(front, table, indices, weights, scalar(fill_value, "fill_value"), dtype)
    return front.reshape(samples, [count, *crop, channels])


def _count(boxes: Array, each: Array, name: str) -> int:
    real(boxes.dtype, "boxes")
    real(each.dtype, name)
    if len(boxes.shape) != 2 or boxes.shape[1] != 4:
        raise BadValue(f"boxes has shape {boxes.shape}, but must have shape (boxes, 4)")
    if each.shape != boxes.shape[:1]:
        raise BadValue(f"{name} has shape {each.shape}, but must have shape {boxes.shape[:1]}")
    return int(boxes.shape[0])


@dataclass(frozen=True)
class Suppress(Movement):
    """Inputs: boxes, and their order from `TopK`. Outputs: the kept ones, and their number."""

    most: int
    threshold: float

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(self.most, INT64), Spec((), INT64)]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(None, bytes_of(*inputs), None)

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        boxes, order = inputs
        operand = Operand(boxes.buffer, POSITION, (), boxes.strides[:1], boxes.strides[1])
        shelf = plan.scratch(F64, 5 * (self.most + plan.target.lanes(F64)))
        arguments = operand, order.buffer, order.size, self.threshold, self.most, shelf
        plan.launch(suppress_boxes, 1, *arguments, *(output.buffer for output in outputs))
