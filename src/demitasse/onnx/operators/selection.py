"""Operators that choose elements by their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import INT64
from demitasse.ir.values import Value
from demitasse.onnx.operators.common import axis_in, one_size, shaped, single
from demitasse.onnx.registry import operator
from demitasse.ops.boxes import non_max_suppression
from demitasse.ops.movement import take
from demitasse.ops.selection import top_k


@operator("TopK")
def _top_k(
    x: Value, k: Any, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    return top_k(x, one_size(k, "k"), axis=axis, largest=bool(largest))


@operator("NonZero")
def _non_zero(x: Value) -> list[Value]:
    return ir.foreign(lambda x: [np.argwhere(x).T.astype(INT64)], [x])


@operator("Compress")
def _compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x = ir.reshape(x, [x.size]) if axis is None else x
    (kept,) = ir.foreign(
        lambda c: [np.flatnonzero(c)], [shaped(condition, [condition.size], "condition")]
    )
    return take(x, kept, axis_in(x, axis or 0))


@operator("Unique")
def _unique(x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    x = ir.reshape(x, [x.size]) if axis is None else x
    along = axis_in(x, axis or 0)

    def find(x: Any) -> list[Any]:
        _, first, inverse, counts = np.unique(x, True, True, True, along if x.ndim > 1 else None)
        order = np.arange(len(first)) if sorted else np.argsort(first)
        found = first[order], np.argsort(order)[inverse.ravel()], counts[order]
        return [each.astype(INT64) for each in found]

    first, inverse, counts = ir.foreign(find, [x])
    return [take(x, first, along), first, inverse, counts]


@operator("NonMaxSuppression")
def _suppress(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int,
) -> list[Value]:
    if scores.ndim != 3:
        raise BadValue(f"scores has shape {scores.shape}, but must have 3 axes")
    shaped(boxes, (scores.shape[0], scores.shape[2], 4), "boxes")
    settings = [
        single(most, "max_output_boxes_per_class") if most else ir.constant(0),
        single(overlap, "iou_threshold") if overlap else ir.constant(0),
        *([single(least, "score_threshold")] if least else []),
    ]

    def select(boxes: Any, scores: Any, most: Any, overlap: Any, floor: Any = None) -> list[Any]:
        count, threshold = max(most.item(), 0), overlap.item()
        if center_point_box:
            centres, halves = boxes[..., :2], boxes[..., 2:] / 2
            boxes = np.concatenate([centres - halves, centres + halves], -1)
        rows = []
        for image, kind in np.ndindex(scores.shape[:2]):
            each = scores[image, kind]
            places = np.arange(len(each)) if floor is None else np.flatnonzero(each > floor)
            kept = non_max_suppression(
                boxes[image, places], each[places], count, iou_threshold=threshold
            )
            rows += [(image, kind, place) for place in places[kept]]
        return [np.array(rows, INT64).reshape(-1, 3)]

    return ir.foreign(select, [boxes, scores, *settings])
