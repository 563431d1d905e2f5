"""A detector's head as a whole, with any number of boxes; and boxes that make no sense."""

import numpy as np
import pytest
from caffe2.python import core, workspace

import demitasse as dm
from demitasse.runtime import counters
from tests.formats.caffe2.cases_detection import ANCHORS, IMAGES

NAN, INF = np.nan, np.inf


def run(kind, *inputs, outputs=1, **arguments):
    names, results = [f"x{n}" for n in range(len(inputs))], [f"y{n}" for n in range(outputs)]
    arrays = [x if isinstance(x, np.ndarray) else np.float32(x) for x in inputs]
    workspace.blobs.update(zip(names, arrays, strict=True))
    workspace.RunOperatorOnce(core.CreateOperator(kind, names, results, **arguments))
    return workspace.FetchBlobs(results)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def test_a_model_follows_a_workspace_as_its_boxes_come_and_go(tmp_path):
    net, outputs = core.Net("head"), ["rois", "score", "box", "class"]
    inputs = ["objectness", "deltas", "im_info", "anchors"]
    net.GenerateProposals(
        inputs, ["rois", "odds"], spatial_scale=0.125, nms_thresh=0.3, min_size=9.0
    )
    net.Flatten(net.RoIAlign(["objectness", "rois"], "bins", spatial_scale=0.125), "scores")
    net.Flatten(net.RoIAlign(["deltas", "rois"], "more_bins", spatial_scale=0.125), "moves")
    net.BBoxTransform(["rois", "moves", "im_info"], ["boxes", "splits"])
    net.BoxWithNMSLimit(["scores", "boxes", "splits"], outputs[1:], score_thresh=0.5)
    (path := tmp_path / "head.pb").write_bytes(net.Proto().SerializeToString())
    model, rng, counts, work = dm.load(path), np.random.default_rng(0), set(), []
    for _ in range(7):
        arrays = rng.random((2, 2, 5, 7), "f"), rng.random((2, 8, 5, 7), "f") - 0.5, IMAGES, ANCHORS
        feeds = dict(zip(inputs, arrays, strict=True))
        before, found = (counters.traces, counters.plans), model.run(feeds, outputs)
        work.append(before != (counters.traces, counters.plans))
        counts.add((len(found["rois"]), len(found["box"])))
    assert len(counts) > 5
    assert not any(work[3:])
    workspace.blobs.update(feeds)
    workspace.RunNetOnce(net)
    for name in outputs:
        np.testing.assert_allclose(found[name], workspace.FetchBlob(name), 1e-5, 1e-5)


def test_many_boxes_in_each_class_go_as_they_would_alone():
    rng = np.random.default_rng(0)
    near = rng.random((300, 3, 2), "f") * 50
    boxes, scores = (
        np.dstack([near, near + 5 + rng.random(near.shape, "f") * 20]),
        rng.random((300, 3), "f"),
    )
    *_, keeps, sizes = run(
        "BoxWithNMSLimit",
        scores,
        boxes.reshape(300, 12),
        [100, 200],
        outputs=6,
        score_thresh=-1.0,
        detections_per_im=0,
        legacy_plus_one=0,
    )
    want = [
        dm.non_max_suppression(boxes[rows, kind], scores[rows, kind], iou_threshold=0.3)
        for rows in (slice(100), slice(100, None))
        for kind in (1, 2)
    ]
    assert keeps.tolist() == np.concatenate(want).tolist()
    assert sizes[:, 1:].ravel().tolist() == list(map(len, want))


@pytest.mark.parametrize("soft", [0, 1])
def test_nan_is_dropped_and_empty_boxes_hide_nothing(soft):
    boxes = [[0, 0, 9, 9], [3, 3, 3, 3], [7, 7, 7, 7], [9, 9, 0, 0], [0, 0, 9, 9]]
    scores = np.float32([[0, NAN], [0, 0.9], [0, 0.8], [0, 0.7], [0, 0.6]])
    options = {"cls_agnostic_bbox_reg": 1, "legacy_plus_one": 0, "soft_nms_enabled": soft}
    found = run("BoxWithNMSLimit", scores, boxes, outputs=5, **options)
    assert (found[0].tolist(), found[4].tolist()) == (scores[1:, 1].tolist(), [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("kind", "inputs", "shapes"),
    [
        ("RoIAlign", [zeros(1, 2, 3, 3), zeros(0, 5)], [(0, 2, 1, 1)]),
        ("RoIPool", [zeros(1, 2, 3, 3), zeros(0, 5)], [(0, 2, 1, 1)] * 2),
        ("BBoxTransform", [zeros(0, 5), zeros(0, 8), IMAGES], [(0, 8), (2,)]),
        ("BoxWithNMSLimit", [zeros(0, 2), zeros(0, 8)], [(0,), (0, 4), (0,), (1,), (0,), (1, 2)]),
        ("BoxWithNMSLimit", [zeros(3, 2), zeros(3, 8)], [(0,), (0, 4), (0,)]),
        (
            "GenerateProposals",
            [zeros(0, 2, 3, 3), zeros(0, 8, 3, 3), zeros(0, 3), ANCHORS],
            [(0, 5), (0,)],
        ),
        ("DistributeFpnProposals", [zeros(0, 5)], [(0, 5)] * 4 + [(0,)]),
    ],
)
def test_no_boxes(kind, inputs, shapes):
    assert [y.shape for y in run(kind, *inputs, outputs=len(shapes))] == shapes


IMAGE = np.ones((1, 1, 3, 3), np.float32)


def test_a_box_beyond_the_image_gives_zeros():
    rois = [[0, 1e30, 1e30, 2e30, 2e30], [0, -3e38, -3e38, 3e38, 3e38], [0, 7, 7, 9, 9]]
    assert run("RoIAlign", IMAGE, rois, sampling_ratio=2)[0].ravel().tolist() == [0, 0, 0]
    values, places = run("RoIPool", IMAGE, rois[::2], outputs=2)
    assert (values.ravel().tolist(), places.ravel().tolist()) == ([0, 0], [-1, -1])


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("RoIAlign", [IMAGE, [[1, 0, 0, 1, 1]]], {}, "the batch holds 1 image"),
        ("RoIPool", [IMAGE, [[NAN, 0, 0, 1, 1]]], {}, "cannot be negative"),
        ("RoIAlign", [IMAGE, [[0, 0, 0, INF, 1]]], {}, "rois must be finite"),
        ("RoIAlign", [IMAGE, [[0, 0, 0, 1e9, 1e30]]], {}, "over 67,108,864 samples"),
        ("RoIAlign", [IMAGE, zeros(1, 5)], {"sampling_ratio": 2**40}, "over 67,108,864 samples"),
        ("RoIPool", [IMAGE, zeros(1, 5)], {"pooled_h": 2**40}, "over 67,108,864 bins"),
        ("RoIPoolGradient", [IMAGE, zeros(1, 5), np.int32([[[[9]]]]), [[[[1]]]]], {}, "9 pixels"),
        ("BBoxTransform", [[[2, 0, 0, 1, 1]], zeros(1, 4), IMAGES], {}, "holds 2 images"),
        ("BBoxTransform", [zeros(1, 6), zeros(1, 5), IMAGES], {"rotated": 1}, "only upright"),
        ("BoxWithNMSLimit", [zeros(3, 2), zeros(3, 8), [1, 1]], {"outputs": 3}, "3 rows"),
        ("BoxWithNMSLimit", [zeros(3, 2), zeros(3, 8), [NAN, 4]], {"outputs": 3}, "-1"),
        ("DistributeFpnProposals", [zeros(1, 5)], {"outputs": 3}, "outputs for 2 levels"),
        ("BatchPermutation", [[1, 2], np.int32([0, 2])], {}, "is 2"),
    ],
)
def test_a_clear_error(kind, inputs, arguments, message):
    with pytest.raises(RuntimeError, match=f"{kind}: .*{message}"):
        run(kind, *inputs, **arguments)
