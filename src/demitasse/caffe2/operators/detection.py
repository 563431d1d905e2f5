"""Detection

A box is `(x1, y1, x2, y2)`, and a row of `rois` has the number of its image before that. A row of
`im_info` is the height, the width and the scale of an image. With `legacy_plus_one`, a box includes
its far pixels. Of equal scores the first wins, and a score of NaN is dropped. Boxes are upright:
rotated ones are an error.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.caffe2.operators.common import holding, listed, of_one_dtype, with_rank
from demitasse.caffe2.runtime.arguments import is_list
from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING
from demitasse.caffe2.runtime.schema import OperatorContext, operator
from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.arguments import bounded, choice
from demitasse.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops import detections, regions
from demitasse.ops.detections import Fading, corners_of, pair, rows_of
from demitasse.ops.elementwise import evaluated, parameter, pointwise
from demitasse.ops.lengths import row_labels
from demitasse.ops.movement import concatenate, put_along, take, take_along
from demitasse.ops.reductions import reduce_back, segment_reduce
from demitasse.ops.selection import top_k
from demitasse.ops.series import arange


class BoxKind(NamedTuple):
    legacy_plus_one: bool = True
    rotated: bool = False
    correct_transform_coords: bool = True
    angle_bound_on: bool = True
    angle_bound_lo: int = -90
    angle_bound_hi: int = 90
    clip_angle_thresh: float = 1.0

    def extra(self, **arrays: Value) -> int:
        """What a side has beyond the distance of its corners. It checks the arrays' dtypes too."""
        if self.rotated:
            raise BadValue(f"rotated is set, but only upright boxes are taken; {WHAT_IS_MISSING}")
        of_one_dtype(**arrays)
        if (dtype := next(iter(arrays.values())).dtype) not in (FLOAT32, FLOAT64):
            raise BadType(f"{' and '.join(arrays)} have dtype {dtype}, not float32 or float64")
        return int(self.legacy_plus_one)


def _shaped(x: Value, name: str, *shape: int) -> Value:
    if x.shape != shape:
        raise BadValue(f"{name} has shape {x.shape}, but must have shape {shape}")
    return x


def _converted(x: Value, dtype: Any) -> Value:
    result: Value = pointwise(lambda x: x, {"x": x}, dtype)
    return result


def _at_most(limit: int, count: int) -> int:
    """A limit that is not positive is none."""
    return ir.minimum(limit, count) if limit > 0 else count


def _extents(im_info: Value) -> Value:
    """The widths and then the heights."""
    return im_info.permuted([1, 0]).sliced(0, slice(1, None, -1))


def _sizeable(score: Formula, *terms: Formula) -> Formula:
    """NaN for a box that is too small, or whose centre is outside its image."""
    *axes, scale, least, extra = terms
    for near, far, limit in axes[:3], axes[3:]:
        side = far - near + extra
        score = f.where(f.greater(least * scale, side), math.nan, score)
        score = f.where(f.greater(limit, near + side * 0.5), score, math.nan)
    return score


@operator("GenerateProposals", "rois scores")
def _propose(
    scores: Value,
    deltas: Value,
    im_info: Value,
    anchors: Value,
    *,
    spatial_scale: float = 0.0625,
    pre_nms_topN: int = 6000,
    post_nms_topN: int = 300,
    nms_thresh: float = 0.7,
    min_size: float = 16.0,
    kind: BoxKind,
) -> list[Value]:
    """Move each anchor at each pixel by its deltas. Keep the best that no better one overlaps."""
    extra = kind.extra(scores=scores, deltas=deltas, im_info=im_info, anchors=anchors)
    with_rank(scores, "scores", 4, 4)
    batch, shapes, height, width = scores.shape
    _shaped(anchors, "anchors", shapes, 4), _shaped(im_info, "im_info", batch, 3)
    _shaped(deltas, "deltas", batch, 4 * shapes, height, width)
    if not spatial_scale > 0:
        raise BadValue(f"spatial_scale is {spatial_scale}, but must be above 0")
    placed = evaluated(
        lambda corner, is_y, y, x, step: corner + f.where(f.same(is_y, 1), y, x) * step,
        anchors=ir.reshape(corners_of(anchors, 1), (2, 2, 1, shapes, 1, 1)),
        is_y=pair([0, 1], anchors, 5),
        y=ir.reshape(arange(height, dtype=anchors.dtype), (height, 1)),
        x=arange(width, dtype=anchors.dtype),
        step=1 / spatial_scale,
    )
    deltas = corners_of(ir.reshape(deltas, (batch, shapes, 4, height, width)), 2)
    limits, total = _extents(im_info), shapes * height * width
    corners = detections.moved(placed, deltas, ir.reshape(limits, (2, batch, 1, 1, 1)), extra)

    count = _at_most(pre_nms_topN, total)
    scores, places = top_k(ir.reshape(scores, (batch, total)), count)
    corners = ir.reshape(corners, (2, 2, batch, total))
    corners = take_along(corners, places.broadcast((2, 2, batch, count)), 3)
    terms = {"scores": scores}
    for axis, name in enumerate("xy"):
        terms |= {f"{name}{n + 1}": corners.picked(0, n).picked(0, axis) for n in (0, 1)}
        terms[f"limit of {name}"] = ir.narrow(im_info, 1, 1 - axis, 2 - axis)
    terms["scale"] = ir.narrow(im_info, 1, 2, 3)
    scores = ir.reshape(evaluated(_sizeable, **terms, least=min_size, extra=extra), [batch * count])
    corners, offsets = ir.reshape(corners, (2, 2, scores.size)), arange(batch + 1, 0, count)
    most = _at_most(post_nms_topN, count)
    scores = detections.suppressed(corners, scores, offsets, nms_thresh, most, extra)

    images = ir.reshape(arange(batch), (batch, 1)).broadcast((batch, count))
    images = ir.reshape(images, [scores.size])
    kept = detections.remaining(*detections.grouped(images, batch, scores))
    numbers = ir.reshape(_converted(images, scores.dtype), (scores.size, 1))
    return [take(concatenate([numbers, rows_of(corners)], 1), kept), take(scores, kept)]


@operator("BBoxTransform", "boxes batch_splits?")
def _transform(
    rois: Value,
    deltas: Value,
    im_info: Value,
    *,
    weights: Any = (1.0, 1.0, 1.0, 1.0),
    apply_scale: bool = True,
    kind: BoxKind,
) -> list[Value]:
    """Move each box by the deltas of each class, divided by `weights`, and count each image's.

    The boxes are those of the image before it was scaled, unless `apply_scale` is set.
    """
    extra, (boxes, images) = (
        kind.extra(rois=rois, deltas=deltas, im_info=im_info),
        regions.split(rois),
    )
    with_rank(deltas, "deltas", 2, 2)
    with_rank(im_info, "im_info", 2, 2)
    count, classes, batch = images.size, deltas.shape[1] // 4, im_info.shape[0]
    _shaped(deltas, "deltas", count, 4 * classes)
    _shaped(im_info, "im_info", batch if rois.shape[1] == 5 else 1, 3)
    if not (is_list(weights) and [isinstance(x, int | float) for x in weights] == [True] * 4):
        raise BadValue(f"weights is {brief(weights)}, but must be four numbers")
    regions.check_images(images, batch)
    own = take(im_info, images)
    scale, limits = ir.narrow(own, 1, 2, 3), ir.reshape(_extents(own), (2, count, 1))
    corners = detections.moved(
        evaluated(Formula.__truediv__, x=corners_of(ir.reshape(boxes, (count, 1, 4)), 2), by=scale),
        evaluated(
            Formula.__truediv__,
            deltas=corners_of(ir.reshape(deltas, (count, classes, 4)), 2),
            weights=ir.reshape(ir.constant(list(weights), deltas.dtype), (2, 2, 1, 1)),
        ),
        evaluated(lambda size, scale: f.floor(size / scale + 0.5), limits=limits, scale=scale),
        extra,
    )
    corners = evaluated(Formula.__mul__, x=corners, by=scale) if apply_scale else corners
    splits = segment_reduce(images, "count", ids=images, num_segments=batch)
    return [ir.reshape(rows_of(corners), deltas.shape), _converted(splits, deltas.dtype)]


class SoftNMS(NamedTuple):
    soft_nms_enabled: bool = False
    soft_nms_method: str = "linear"
    soft_nms_sigma: float = 0.5
    soft_nms_min_score_thres: float = 0.001

    def fading(self) -> Fading:
        if choice(self.soft_nms_method, "soft_nms_method", ("linear", "gaussian")) == "linear":
            return Fading(None, self.soft_nms_min_score_thres)
        return Fading(
            bounded(self.soft_nms_sigma, "soft_nms_sigma", 0), self.soft_nms_min_score_thres
        )


def _lengths(batch_splits: Value | None, count: int) -> Value:
    """How many boxes each image has. Whoever uses that checks it."""
    if batch_splits is None:
        alone: Value = arange(1, count)
        return alone
    with_rank(batch_splits, "batch_splits", 1, 1)

    def whole(x: Formula) -> Formula:
        return f.where(f.greater(x, -1), f.minimum(x, 2**31), -1)

    lengths: Value = pointwise(whole, {"batch_splits": batch_splits}, INT64)
    return lengths


@operator("BoxWithNMSLimit", "scores boxes classes batch_splits? keeps? keeps_size?")
def _select(
    scores: Value,
    boxes: Value,
    batch_splits: Value | None = None,
    *,
    score_thresh: float = 0.05,
    nms: float = 0.3,
    detections_per_im: int = 100,
    cls_agnostic_bbox_reg: bool = False,
    input_boxes_include_bg_cls: bool = True,
    output_classes_include_bg_cls: bool = True,
    soft: SoftNMS,
    kind: BoxKind,
) -> list[Value]:
    """Suppress within each class but the background, and keep the best of each image.

    The results go by image, class and falling score. `keeps` has their rows within their images,
    and `keeps_size` their number for each image and class.
    """
    extra = kind.extra(scores=scores, boxes=boxes)
    with_rank(scores, "scores", 2)
    with_rank(boxes, "boxes", 2)
    (count, classes), first = scores.shape[:2], int(input_boxes_include_bg_cls)
    if (kinds := classes - 1) < 0:
        raise BadValue(f"scores has shape {scores.shape}, but must have a background class")
    each = 1 if cls_agnostic_bbox_reg else kinds + first
    _shaped(boxes, "boxes", count, 4 * each, *[1] * (boxes.ndim - 2))
    boxes = ir.reshape(boxes, (count, each, 4))
    boxes = boxes if cls_agnostic_bbox_reg else ir.narrow(boxes, 1, first, each)
    boxes = ir.reshape(boxes.broadcast((count, kinds, 4)), (total := count * kinds, 4))
    scores = ir.narrow(holding(scores, (count, classes), "scores"), 1, first, first + kinds)
    scores = evaluated(
        lambda x, low: f.where(f.greater(x, low), x, math.nan), x=scores, low=score_thresh
    )

    # Each class of each image is a group.
    lengths = _lengths(batch_splits, count)
    batch, owners = lengths.size, row_labels(lengths, count, subject="scores")
    size, scores = parameter(classes, "classes", FLOAT64), ir.reshape(scores, [total])
    terms = {"image": ir.reshape(owners, (count, 1)), "kind": arange(kinds, 1), "classes": size}
    groups = ir.reshape(pointwise(lambda i, kind, n: i * n + kind, terms, INT64), [total])
    offsets, order = detections.ranked(groups, batch * classes, scores)
    rule = soft.fading() if soft.soft_nms_enabled else _at_most(detections_per_im, count)
    corners = corners_of(take(boxes, order), 1)
    scores = detections.suppressed(corners, take(scores, order), offsets, nms, rule, extra)

    images = pointwise(
        lambda i, n: f.floor(i / n), {"groups": take(groups, order), "classes": size}, INT64
    )
    most = detections_per_im if detections_per_im > 0 else 2**53
    places, scores = detections.best(images, batch, scores, most)
    order = take(order, places)
    offsets, places = detections.grouped(take(groups, order), batch * classes, scores)
    places = detections.remaining(offsets, places)
    kept = take(order, places)

    rows = pointwise(lambda i, n: f.floor(i / (n - 1)), {"kept": kept, "classes": size}, INT64)
    terms = {"kept": kept, "rows": rows, "classes": size}
    terms["first"] = ir.constant(output_classes_include_bg_cls, FLOAT64)
    labels = pointwise(lambda i, row, n, first: i - row * (n - 1) + first, terms, scores.dtype)
    ends = {
        n: ir.narrow(offsets, 0, at, at + batch * classes) for n, at in [("to", 1), ("from", 0)]
    }
    sizes = ir.reshape(pointwise(Formula.__sub__, ends, INT32), (batch, classes))
    return [
        take(scores, places),
        take(boxes, kept),
        labels,
        _converted(reduce_back(sizes), scores.dtype),
        _converted(take(row_labels(lengths, count, within=True), rows), INT32),
        sizes,
    ]


class Collection(NamedTuple):
    rpn_min_level: int = 2
    rpn_max_level: int = 6
    rpn_post_nms_topN: int = 2000


class Distribution(NamedTuple):
    roi_min_level: int = 2
    roi_max_level: int = 5
    roi_canonical_scale: int = 224
    roi_canonical_level: int = 4
    legacy_plus_one: bool = True


@operator("CollectRpnProposals", "rois", inputs="proposals...")
def _collect(*proposals: Value, collection: Collection) -> Value:
    """The best rois of all levels. The inputs are each level's rois, and then each one's scores."""
    levels = collection.rpn_max_level - collection.rpn_min_level + 1
    if len(proposals) != 2 * levels:
        raise BadValue(f"it has {len(proposals)} inputs, but {levels} levels need {2 * levels}")
    BoxKind().extra(**listed("proposals", proposals))
    rois, scores = proposals[:levels], [ir.reshape(x, [x.size]) for x in proposals[levels:]]
    for number, (each, own) in enumerate(zip(rois, scores, strict=True)):
        _shaped(each, f"proposals[{number}]", own.size, 5)
    joined = concatenate(scores, 0)
    _, order = top_k(joined, _at_most(collection.rpn_post_nms_topN, joined.size))
    return take(concatenate(rois, 0), order)


def _level(*terms: Formula) -> Formula:
    """Counted from the lowest. It rises by one as the sides double."""
    x1, y1, x2, y2, extra, usual_side, usual_level, last = terms
    side = f.sqrt((x2 - x1 + extra) * (y2 - y1 + extra))
    level = f.floor(usual_level + f.log(side / usual_side + 1e-6) / math.log(2))
    return f.where(f.greater(level, 0), f.minimum(level, last), 0)


def _by_level(rois: Value, how: Distribution, outputs: int) -> Sequence[Value]:
    if (levels := how.roi_max_level - how.roi_min_level + 1) < 1 or outputs != levels + 1:
        given = f"it has outputs for {outputs - 1} levels"
        raise BadValue(f"{given}, but they go from {how.roi_min_level} to {how.roi_max_level}")
    boxes, _ = regions.split(rois)
    terms = {f"side {n}": boxes.picked(1, n) for n in range(4)}
    numbers = (
        how.legacy_plus_one,
        how.roi_canonical_scale,
        how.roi_canonical_level - how.roi_min_level,
    )
    terms |= {f"number {n}": ir.constant(x, FLOAT64) for n, x in enumerate([*numbers, levels - 1])}
    offsets, order = detections.grouped(pointwise(_level, terms, INT64), levels)
    ordered, bounds = take(rois, order), ir.read_sizes(offsets)
    restore = put_along(arange(order.size, dtype=INT32), order, 0, order.size)
    return [*(ir.narrow(ordered, 0, *ends) for ends in itertools.pairwise(bounds)), restore]


@operator("DistributeFpnProposals", "levels...")
def _distribute(rois: Value, *, how: Distribution, site: OperatorContext) -> Sequence[Value]:
    """The rois of each level, by their areas. A last output has the place of each among those."""
    return _by_level(rois, how, site.outputs)


@operator("CollectAndDistributeFpnRpnProposals", "rois levels...", inputs="proposals...")
def _collect_and_distribute(
    *proposals: Value, collection: Collection, how: Distribution, site: OperatorContext
) -> list[Value]:
    """`CollectRpnProposals`, and then `DistributeFpnProposals`."""
    rois = _collect(*proposals, collection=collection)
    return [rois, *_by_level(rois, how, site.outputs - 1)]


@operator("BatchPermutation")
def _permute(x: Value, indices: Value) -> Value:
    """`x[indices]`, with an index for each row."""
    with_rank(x, "x", 1)
    return take(x, _shaped(indices, "indices", x.shape[0]))


@operator("BatchPermutationGradient", "dx")
def _permute_gradient(indices: Value, dy: Value) -> Any:
    with_rank(dy, "dy", 1)
    ids = _shaped(indices, "indices", dy.shape[0])
    return segment_reduce(dy, ids=ids, num_segments=ids.size, dtype=dy.dtype)
