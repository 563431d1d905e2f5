"""The steps from a detector's scores and offsets to its boxes, for many groups of boxes at once.

Boxes are held as *corners*, `[near or far, x or y, ...]`, so that they lie along vectors. A box
that is dropped keeps its place and gets a score of NaN, so only the last step has a size to read.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from demitasse import ir
from demitasse.ir.dtypes import FLOAT64, INT64
from demitasse.ir.ragged import Grouping, Ragged
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import evaluated, parameter, pointwise
from demitasse.ops.movement import take
from demitasse.ops.selection import top_k
from demitasse.ops.series import arange
from demitasse.primitives.boxes import Fading as Fading
from demitasse.primitives.boxes import SuppressInGroups
from demitasse.primitives.segments.sorting import SortIds

#: A side grows at most from 16 pixels to 1,000.
_MOST_GROWTH = math.log(1000 / 16)


def corners_of(boxes: Value, axis: int) -> Value:
    """From an array that has `(x1, y1, x2, y2)` along an axis."""
    first = boxes.permuted([axis, *(n for n in range(boxes.ndim) if n != axis)])
    return ir.reshape(first, (2, 2, *first.shape[1:]))


def rows_of(corners: Value) -> Value:
    """With `(x1, y1, x2, y2)` along the last axis."""
    return ir.reshape(corners, (4, *corners.shape[2:])).permuted([*range(1, corners.ndim - 1), 0])


def pair(values: Sequence[float], like: Value, rank: int) -> Value:
    """Two numbers, along the first of so many axes."""
    return ir.reshape(ir.constant(values, like.dtype), (2, *[1] * (rank - 1)))


def moved(corners: Value, deltas: Value, limits: Value, extra: int) -> Value:
    """Boxes shifted by parts of their sides, grown by logarithms, and clipped to some limits.

    A side is `extra` longer than the distance between its corners.
    """

    def corner(*terms: Formula) -> Formula:
        near, far, shift, growth, limit, is_far, extra = terms
        side = far - near + extra
        centre, grown = (
            shift * side + (near + side * 0.5),
            f.exp(f.minimum(growth, _MOST_GROWTH)) * side,
        )
        return f.maximum(
            f.minimum(centre + (is_far - 0.5) * grown - is_far * extra, limit - extra), 0
        )

    terms = {"near": corners.picked(0, 0), "far": corners.picked(0, 1)}
    terms |= {"shift": deltas.picked(0, 0), "growth": deltas.picked(0, 1), "limits": limits}
    result: Value = evaluated(
        corner, **terms, is_far=pair([0, 1], deltas, deltas.ndim), extra=extra
    )
    return result


def grouped(groups: Value, count: int, scores: Value | None = None) -> tuple[Value, Value]:
    """The offsets of `count` groups, and an order that sorts by group, with the dropped last."""
    if scores is not None:
        terms = {"groups": groups, "scores": scores, "count": parameter(count, "count", FLOAT64)}
        groups = pointwise(lambda group, x, n: f.where(f.is_nan(x), n, group), terms, INT64)
    ragged = Ragged(groups.shape, 0, 1, Grouping("ids", count + 1))
    offsets, order = ir.apply(SortIds(ragged), (groups,))
    return ir.narrow(offsets, 0, 0, count + 1), order


def ranked(groups: Value, count: int, scores: Value) -> tuple[Value, Value]:
    """As `grouped`, with each group in order of falling score."""
    falling, places = top_k(scores, scores.size)
    offsets, order = grouped(take(groups, places), count, falling)
    return offsets, take(places, order)


def remaining(offsets: Value, order: Value) -> Value:
    """An order without the dropped."""
    (count,) = ir.read_sizes(ir.narrow(offsets, 0, offsets.size - 1, offsets.size))
    kept: Value = ir.first(order, count)
    return kept


def best(groups: Value, count: int, scores: Value, most: int) -> tuple[Value, Value]:
    """The order of `ranked`, and the scores in it, of which at most so many of a group are left."""
    offsets, order = ranked(groups, count, scores)
    terms = {"scores": take(scores, order), "place": arange(order.size)}
    terms |= {"start": take(offsets, take(groups, order)), "most": ir.constant(most, FLOAT64)}

    def limited(score: Formula, place: Formula, start: Formula, most: Formula) -> Formula:
        return f.where(f.greater(most, place - start), score, math.nan)

    return order, pointwise(limited, terms, scores.dtype)


def suppressed(
    corners: Value, scores: Value, offsets: Value, threshold: float, rule: int | Fading, extra: int
) -> Any:
    """The scores that non-max suppression leaves, of groups that are each in order.

    The rule is the most to keep of a group, or how scores fade. A box that is inside out is empty.
    """
    outer = evaluated(
        lambda corner, near, is_far, extra: f.maximum(corner + is_far * extra, near),
        corners=corners,
        near=corners.picked(0, 0),
        is_far=pair([0, 1], corners, 3),
        extra=extra,
    )
    return ir.apply(SuppressInGroups(threshold, rule), (rows_of(outer), scores, offsets))[0]
