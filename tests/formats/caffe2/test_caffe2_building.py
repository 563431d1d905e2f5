"""Copies of nets, and the values that their fillers are given."""

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, workspace

import demitasse as dm

KINDS = core.DataType


def chain():
    net = core.Net("chain")
    net.Split(net.Negative("x", "a"), ["b", "c"], axis=0)
    net.Relu("b", "b")
    net.AddExternalOutput("a", net.Add(["b", "c"], "d"))
    return net


@pytest.mark.parametrize(
    ("mask", "inputs", "outputs"),
    [
        ([0, 1], "x", "abc"),
        ([1, 2], "a", "cb"),
        ([2], "b", "b"),
        ([3], "bc", "d"),
        (None, "x", "ad"),
    ],
)
def test_a_masked_clone_declares_what_it_reads_and_leaves(mask, inputs, outputs):
    part = chain().Clone("part", op_id_mask=mask, update_external_list=True).Proto()
    assert (part.external_input, part.external_output) == (list(inputs), list(outputs))


def test_a_clone_has_attributes_of_its_own():
    (net := chain()).add_attribute("note", 1)
    (copy := net.Clone("copy")).add_attribute("note", 2)
    assert (net.get_attributes("note"), copy.get_attributes("note")) == ([1], [1, 2])


def test_a_partial_clone_updates_the_blob_that_it_reads():
    net = core.Net("counting")
    net.Negative(net.Add(["total", "x"], "total"), "y")
    part, (y,) = net.ClonePartial("part", {"x": "z"}, ["y"])
    workspace.blobs.update(total=np.float32(1), z=np.float32(2))
    workspace.RunNetOnce(part)
    assert workspace.FetchBlobs([y, "total"]) == [-3, 3]


def test_a_partial_clone_may_not_overwrite_its_input():
    with pytest.raises(dm.Error, match="Split, which writes the input 'c'"):
        chain().ClonePartial("part", ["c"], ["d"])
    with pytest.raises(dm.Error, match="does not define 'typo'"):
        chain().ClonePartial("part", ["x"], ["typo"])


def result(kind, *inputs, **arguments):
    names = [f"x{n}" for n in range(len(inputs))]
    workspace.blobs.update(zip(names, inputs, strict=True))
    workspace.RunOperatorOnce(core.CreateOperator(kind, names, "y", **arguments))
    return workspace.FetchBlob("y")


HALF = np.ones((1, 1, 1, 1), np.float16)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments"),
    [
        ("ConstantFill", [], {"shape": [1], "value": 2**31, "dtype": KINDS.INT32}),
        ("ConstantFill", [], {"shape": [1], "value": -1, "dtype": KINDS.UINT8}),
        ("ConstantFill", [], {"shape": [1], "value": 1.5, "dtype": KINDS.INT64}),
        ("ConstantFill", [], {"shape": [1], "value": 2.0**63, "dtype": KINDS.INT64}),
        ("ConstantFill", [], {"shape": [1], "value": np.nan, "dtype": KINDS.INT32}),
        ("ConstantFill", [], {"shape": [1], "value": 2, "dtype": KINDS.BOOL}),
        ("ConstantFill", [HALF, np.int64([300])], {"dtype": KINDS.INT8}),
        ("Float16ConstantFill", [], {"shape": [1], "value": 1e5}),
        ("DiagonalFill", [], {"shape": [2, 2], "value": 128, "dtype": KINDS.INT8}),
        ("GivenTensorIntFill", [], {"shape": [2], "values": [0, -(2**31) - 1]}),
        ("GivenTensorInt16Fill", [], {"shape": [1], "values": [40000]}),
        ("GivenTensorFill", [], {"shape": [1], "values": [256], "dtype": KINDS.UINT8}),
        ("LengthsPad", [np.uint8([1]), np.int32([1])], {"target_length": 2}),
        ("PadImage", [HALF], {"pad": 1, "value": 1e5}),
        ("ReplaceNaN", [HALF], {"value": -1e5}),
        ("SequenceMask", [HALF], {"mode": "upper", "fill_val": -1e9}),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(kind, inputs, arguments):
    with pytest.raises(dm.Error, match=r"which \w+ cannot hold"):
        result(kind, *inputs, **arguments)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**63 - 1, "int64"),
        (-(2**31), "int32"),
        (255.0, "uint8"),
        (-np.inf, "float16"),
        (1, "bool"),
    ],
)
def test_the_ends_of_a_dtype_are_filled_exactly(value, dtype):
    assert result("ConstantFill", shape=[], value=value, dtype=dtype).item() == value


def test_a_constant_must_fit_its_dtype():
    with pytest.raises(dm.Error, match=r"array\[1\] is 4294967296, which int32 cannot hold"):
        core.Net("constant").Const(np.int64([1, 2**32]), dtype=np.int32)


@pytest.mark.parametrize("values", [[2**24 + 1, 0.1, -np.pi * 1e20, np.inf], 1 / 3, [0.5]])
def test_a_float64_constant_keeps_all_its_bits(values):
    net = core.Net("constant")
    net.Const(values, "y", dtype=np.float64)
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("y").tolist() == values


def test_a_fill_of_no_numbers_or_of_too_many_is_refused():
    with pytest.raises(dm.Error, match="must hold numbers"):
        result("GivenTensorIntFill", shape=[1], values=[caffe2_pb2.TensorProto()])
    net = core.Net("huge")
    net.ConstantFill([], "y", shape=[2**62, 1])
    with pytest.raises(dm.Error, match="too large"):
        workspace.InferShapesAndTypes([net])


def test_a_range_wider_than_float32_is_filled_evenly():
    values = result("UniformFill", shape=[400], min=-3e38, max=3e38, random_seed=0)
    assert 150 < np.count_nonzero(values < 0) < 250


def test_helpers_hand_on_their_keywords():
    model = model_helper.ModelHelper(arg_scope={"epsilon": 1e-3})
    brew.conv_transpose(model, brew.relu(model, "x", "y"), "z", 1, 1, 2, no_bias=True)
    assert model.params == ["z_w"]
    with pytest.raises(dm.Error, match="did you mean top_k"):
        brew.accuracy(model, ["z", "labels"], "share", topk=5)
    with pytest.raises(dm.Error, match="no argument num_chanels"):
        brew.prelu(model, "z", "w", num_chanels=3)
