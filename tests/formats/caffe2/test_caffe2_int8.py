"""The Int8 operators, against what the real Caffe2 gave, in a workspace and as a whole model."""

import json

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

import demitasse as dm
from demitasse.ir.nodes import HostCall
from demitasse.primitives.integer_products import IntegerConvolve
from tests.formats.caffe2.record_int8 import (
    CALLS,
    DENSE,
    DEPTHWISE,
    RECORDING,
    WINDOW,
    X,
    filler,
    run,
    y,
)

RECORDED = json.loads(RECORDING.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", CALLS)
def test_results(name):
    (data, *numbers), (theirs, *their_numbers) = run(*CALLS[name]), RECORDED[name]
    assert (data.dtype, data.shape, numbers) == (np.uint8, np.shape(theirs), their_numbers)
    # Caffe2 takes the terms of a softmax from a table, and the weights of samples in 8 bits.
    np.testing.assert_allclose(data.astype(int), theirs, 0, atol=name in ("Softmax", "RoIAlign"))


def test_resizing_to_a_size():
    data, *numbers = run("Int8ResizeNearest", [X], {"output_size": [3, 5]})
    np.testing.assert_array_equal(data, X[0][:, [0, 1, 2]][:, :, [0, 0, 1, 1, 2]])
    assert numbers == [np.float32(0.05), 100]


def test_an_operator_that_only_moves_elements_keeps_their_meaning():
    data, *numbers = run("NHWC2NCHW", [X], {})
    np.testing.assert_array_equal(data, X[0].transpose(0, 3, 1, 2))
    assert numbers == [np.float32(0.05), 100]


def test_the_values_that_a_tensor_stands_for():
    workspace.RunOperatorsOnce([filler("x", X), core.CreateOperator("Int8Dequantize", "x", "y")])
    want = (X[0] - np.float32(100)) * np.float32(0.05)
    np.testing.assert_array_equal(workspace.FetchBlob("y"), want)
    np.testing.assert_array_equal(workspace.FetchInt8BlobRealVal("x"), want)
    with pytest.raises(dm.Error, match="'y' has dtype float32, but must be an Int8 tensor"):
        workspace.FetchInt8Blob("y")


def test_a_sum_too_long_for_int32_does_not_wrap():
    ones = np.full((1, 40_000), 255, np.uint8), 1.0, 0
    data, _, _ = run("Int8FC", [ones, ones, (np.int32([0]), 1.0, 0)], y(255.0 * 255 * 400, 0))
    assert data.tolist() == [[100]]


def test_a_model_gives_the_same_as_a_workspace_and_keeps_its_levels_between_layers(tmp_path):
    init, net = (
        caffe2_pb2.NetDef(
            op=[filler("w", DEPTHWISE[1]), filler("b", DEPTHWISE[2]), filler("v", DENSE[1])]
        ),
        core.Net("q"),
    )
    net.Int8Quantize("x", "q", **y(*X[1:]))
    net.Int8Conv(["q", "w", "b"], "d", group=4, **y(0.2, 128), **WINDOW)
    net.Int8ConvRelu(["d", "v"], "c", **y(0.4, 3), **WINDOW)
    net.AddExternalOutput(net.Int8Dequantize(net.Int8Sum(["c", "c"], "c", **y(0.9, 7)), "y"))
    for name, proto in ("init_net.pb", init), ("predict_net.pb", net.Proto()):
        (tmp_path / name).write_bytes(proto.SerializeToString())
    x = np.random.default_rng(0).normal(0, 3, (2, 24, 24, 4)).astype(np.float32)
    workspace.FeedBlob("x", x)
    workspace.RunNetOnce(init), workspace.RunNetOnce(net)
    want, model = workspace.FetchBlob("y"), dm.load(tmp_path)
    assert len(np.unique(want)) > 20
    np.testing.assert_array_equal(model.run({"x": x})["y"], want)
    np.testing.assert_array_equal(workspace.Predictor(init, net.Proto()).run({"x": x})[0], want)
    stored = model.run({"x": x}, ["c"])["c"].view(np.uint8)
    np.testing.assert_array_equal(stored, workspace.FetchInt8Blob("c").data)

    _, request, define = model._call({"x": x}, None)
    steps = [node.primitive for node in model._compiler.build(request, define)[0].graph.nodes]
    assert not any(isinstance(step, HostCall) for step in steps)
    assert any(IntegerConvolve.__name__ in repr(step) for step in steps)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "message"),
    [
        ("Int8Relu", [np.float32([1])], {}, "must be an Int8 tensor"),
        ("Int8Relu", [DENSE[2]], {}, "must be one of uint8"),
        ("Relu", [X], {}, "dtype"),
        ("Int8Quantize", [np.float32([1])], y(0.0, 0), "Y_scale is 0.0"),
        ("Int8Quantize", [np.float32([1])], y(1.0, 256), "Y_zero_point is 256"),
        ("Int8Conv", [*DENSE[:2], (DENSE[2][0], 0.5, 0)], WINDOW, "b has the scale 0.5"),
        ("Int8Conv", [*DENSE[:2], (np.int32([1]), 0.0005, 0)], WINDOW, "must have 3 elements"),
        ("Int8FC", DENSE, {}, "rows of 48"),
        ("Int8Sum", DENSE[:2], {}, "has shape"),
        ("Int8GivenTensorFill", [], {"values": b"abc", "shape": [2]}, "3 elements"),
    ],
)
def test_a_clear_error(kind, inputs, arguments, message):
    with pytest.raises(RuntimeError, match=f"{kind}: .*{message}"):
        run(kind, inputs, arguments)


def test_every_sum_of_two_bytes_is_rounded_as_in_fixed_point():
    (a, b), scales = np.indices((256, 256)), np.float32([0.0173, 0.0141, 0.0192774])
    inputs = (a.astype(np.uint8), scales[0], 120), (b.astype(np.uint8), scales[1], 131)
    factors = np.rint(scales[:2] / scales[2] * 2**22).astype(int)
    total = (a - 120) * factors[0] + (b - 131) * factors[1]
    want = np.sign(total) * (abs(total) + 2**21 >> 22) + 118
    np.testing.assert_array_equal(run("Int8Sum", inputs, y(scales[2], 118)).data, want.clip(0, 255))
