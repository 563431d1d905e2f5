"""Calls of the operators of detection nets."""

import numpy as np

from tests.formats.caffe2.caffe2_cases import UNRECORDED, case, f, flat, i32, positive


def boxes(count, size=20):
    near = positive(count, 2) * size / 4
    return np.concatenate([near, near + positive(count, 2) * size / 2], 1)


def rois(images, size=20):
    return np.c_[np.float32(images), boxes(len(images), size)]


# One is within a pixel, and one is partly outside.
ROIS = np.float32([[1, 0.6, 1.2, 7.4, 5.4], [0, 2.2, 2.2, 2.4, 2.4], [1, -6.6, 3.4, 17.6, 14.4]])
BINS = {"pooled_h": 2, "pooled_w": 3, "spatial_scale": 0.5}
case("RoIAlign", f(2, 2, 4, 5), ROIS, **BINS)
case("RoIAlign", f(2, 2, 4, 5), ROIS, sampling_ratio=2, aligned=1, **BINS)
flat("RoIAlign", f(1, 4, 5, 2), ROIS[:, 1:], order="NHWC", **BINS)
flat("RoIPool", f(2, 2, 4, 5) * 9, ROIS, outputs=2, **BINS)
# Caffe2 has it only for a GPU. test_caffe2_slopes.py runs it.
UNRECORDED.add("RoIPoolGradient")

IMAGES = np.float32([[40, 56, 1], [36, 50, 1.5]])
ANCHORS = np.float32([[-8, -4, 15, 11], [-2, -10, 9, 17]])
for _settings in (
    {"pre_nms_topN": 20, "post_nms_topN": 6, "nms_thresh": 0.3, "min_size": 9.0},
    {"pre_nms_topN": 0, "nms_thresh": 0.2, "min_size": 2.0, "legacy_plus_one": 0},
):
    _inputs = f(2, 2, 3, 5), f(2, 8, 3, 5) / 4, IMAGES, ANCHORS
    flat("GenerateProposals", *_inputs, outputs=2, spatial_scale=0.125, **_settings)
flat("BBoxTransform", rois([0, 1, 1]), f(3, 8), IMAGES, outputs=2, weights=[10.0, 8.0, 5.0, 4.0])
flat("BBoxTransform", boxes(3), f(3, 8) * 3, IMAGES[1:], apply_scale=0, legacy_plus_one=0)

_scores, _boxes, _splits = positive(9, 3) / 2, boxes(27).reshape(9, 12), np.float32([5, 0, 4])
flat("BoxWithNMSLimit", _scores, _boxes, outputs=3, score_thresh=0.3)
flat("BoxWithNMSLimit", _scores, _boxes, _splits, outputs=6, nms=0.5, detections_per_im=4)
_soft = {"soft_nms_enabled": 1, "soft_nms_min_score_thres": 0.1, "outputs": 6}
flat("BoxWithNMSLimit", _scores, _boxes, _splits, detections_per_im=7, **_soft)
flat(
    "BoxWithNMSLimit",
    _scores,
    _boxes[:, :4],
    soft_nms_method="gaussian",
    cls_agnostic_bbox_reg=1,
    input_boxes_include_bg_cls=0,
    output_classes_include_bg_cls=0,
    legacy_plus_one=0,
    **_soft,
)

_proposals = rois([0, 1, 0, 1]), rois([1, 0, 0], 70), f(4), f(3)
_collection = {"rpn_min_level": 3, "rpn_max_level": 4, "rpn_post_nms_topN": 6}
_distribution = {"roi_canonical_scale": 24, "roi_canonical_level": 3, "roi_max_level": 4}
flat("CollectRpnProposals", *_proposals, **_collection)
flat("DistributeFpnProposals", np.concatenate(_proposals[1::-1]), outputs=4, **_distribution)
flat("CollectAndDistributeFpnRpnProposals", *_proposals, outputs=5, **_collection, **_distribution)
case("BatchPermutation", f(3, 2), i32(2, 0, 1))
flat("HeatmapMaxKeypoint", f(2, 3, 4, 4), boxes(2), should_output_softmax=1)

case("AffineChannel", f(2, 3, 2, 2), f(3), f(3))
case("AffineChannel", f(2, 2, 2, 3), f(3), f(3), order="NHWC", is_learnable=1)
case("GroupNorm", f(2, 6, 2, 2), f(6), f(6), outputs=3, group=3)
case("GroupNorm", f(2, 1, 3, 4), f(4), f(4), outputs=3, group=2, order="NHWC", epsilon=0.1)

# test_caffe2_int8.py runs these, whose blobs are no plain tensors.
_RECTIFIED = [
    f"{x}{end}" for x in ("Conv", "Sum", "Add", "MaxPool", "AveragePool") for end in ("", "Relu")
]
UNRECORDED.update(
    f"Int8{name}"
    for name in (
        *("Quantize", "Dequantize", "GivenTensorFill", "GivenIntTensorFill", "FC", "Relu"),
        *("ResizeNearest", "Softmax", "RoIAlign", *_RECTIFIED),
    )
)
