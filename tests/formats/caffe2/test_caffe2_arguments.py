"""A program's arguments are never ignored, and a saved net's mean what they do to Caffe2."""

import re

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, optimizer, utils, workspace

import demitasse as dm
from demitasse.caffe2.building.spelling import offering

IMAGE = np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("ReduceMean", {"axes": 1}, "axes is 1, but must be a list: write axes=[1]"),
        ("ReduceSum", {"axes": np.int64(1)}, "write axes=[1]"),
        ("ReduceMax", {"axes": 0}, "write axes=[0]"),
        ("ReduceSum", {"axis": 1}, "no argument axis: did you mean axes?"),
        ("ReduceFrontSum", {"num_reduce_dims": 2}, "did you mean num_reduce_dim?"),
        ("Load", {"dbs": "a.db"}, "write db='a.db'"),
        ("Conv", {"kernel": 3, "strides": 2}, "strides is 2, but must be a list: write stride=2"),
        ("Conv", {"kernel": (3, 2)}, "write kernels=[3, 2]"),
        ("Conv", {"kernel": 3, "stride_h": 2}, "add stride_w=1"),
        ("Conv", {"kernel_w": 3}, "add kernel_h"),
        ("Conv", {"kernel": 3, "pad_h": 1}, "write pad_t and pad_b"),
        ("Conv", {"kernel": 3, "pad_t": 1, "pad_b": 1}, "add pad_l=0, pad_r=0"),
        ("Conv", {"kernel": 3, "pad": 1, "pad_b": 0}, "pad_b is 0, but pad is 1"),
        ("Conv", {"kernel": 3, "no_bias": True}, "'c' is its bias"),
        ("ConvGradient", {"kernel": 3, "dilation_w": 2}, "add dilation_h=1"),
        ("ConvTranspose", {"kernel": 3, "adj_w": 1}, "add adj_h=0"),
        ("MaxPool", {"kernel": 2, "kernels": [2, 3]}, "kernel is 2, but kernels is [2, 3]"),
        ("MaxPool", {"kernels": [2, 3], "kernel_h": 2, "kernel_w": 2}, "kernel_w is 2, but"),
        ("MaxPool", {"kernel": 2.5}, "kernel is 2.5, but must be an integer"),
        ("MaxPool", {"kernel": 2, "ceil_mode": 1}, "no argument ceil_mode"),
        ("Im2Col", {"kernel": 2, "pad_l": 1}, "add pad_t=0, pad_b=0, pad_r=0"),
        ("Add", {"axis": 0}, "axis counts only with broadcast=1"),
        ("Softmax", {"axis": [1]}, "axis is a list, but must be an integer"),
        ("Softmax", {"dim": 1}, "no argument dim: it takes axis"),
        ("Relu", {"alpha": 0.1}, "it takes none"),
        ("Scale", {"scale": "2"}, "must be a number"),
        ("Scale", {"scale": 1e40}, "scale is 1e+40, which float32 cannot hold"),
        ("GivenTensorDoubleFill", {"values": [1, 1e300]}, "values[1] is 1e+300"),
        ("GivenTensorFill", {"values": np.array([-1e39])}, "values[0] is -1e+39"),
        ("ConstantFill", {"values": 1.0}, "did you mean value?"),
        ("GaussianFill", {"dtype": core.DataType.DOUBLE}, "no argument dtype"),
        ("SortedSegmentSum", {"num_segments": 5}, "no argument num_segments"),
        ("Adagrad", {"weight_decay_": 0.1}, "did you mean weight_decay?"),
        ("LearningRate", {"step_size": 1}, "did you mean stepsize?"),
        ("LearningRate", {"sub_policy_0_gama": 1}, "no argument sub_policy_0_gama"),
        ("Softmax", {"axis": 1, "arg": [utils.MakeArgument("axis", 2)]}, "both as a keyword"),
    ],
)
def test_a_program_is_told_what_to_write(kind, arguments, message):
    net = core.Net("refused")
    with pytest.raises(dm.Error, match=f"^{kind}: .*{re.escape(message)}") as caught:
        getattr(net, kind)(["a", "b", "c"], "y", **arguments)
    assert isinstance(caught.value, RuntimeError)
    assert not net.Proto().op
    assert not net.Proto().external_input


def test_helpers_and_optimizers_refuse_what_they_would_pass_on():
    model = model_helper.ModelHelper("helped")
    with pytest.raises(dm.Error, match="write stride=2"):
        brew.conv(model, "x", "conv", 1, 1, 3, strides=2)
    model.AddGradientOperators([brew.fc(model, "x", "y", 1, 1)])
    with pytest.raises(dm.Error, match="momentom"):
        optimizer.build_sgd(model, 0.1, momentom=0.9)


def test_integers_do_not_wrap_in_an_argument():
    with pytest.raises(dm.Error, match=rf"values\[1\] is {2**63}"):
        utils.MakeArgument("values", np.uint64([1, 2**63]))


def result_of(op):
    workspace.blobs.update(x=IMAGE, w=np.ones((1, 1, 2, 2), np.float32))
    workspace.RunOperatorOnce(op)
    return workspace.FetchBlob("y")


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "shape"),
    [
        ("Conv", "xw", {"kernel": 2, "stride_h": 1, "pad_t": 0, "no_bias": 1}, (1, 1, 2, 2)),
        ("Conv", "xw", {"kernel": 2, "kernels": [2, 2], "pad": 1, "pad_l": 1}, (1, 1, 4, 4)),
        ("Conv", "xw", {"kernel": 2, "exhaustive_search": 1, "shared_buffer": 1}, (1, 1, 2, 2)),
        ("Relu", "x", {"order": "NCHW", "use_cudnn": True, "is_test": 1}, (1, 1, 3, 3)),
        ("Clip", "x", {"min": -np.inf, "max": 1e300}, (1, 1, 3, 3)),
        ("GaussianFill", "x", {"dtype": "float"}, (1, 1, 3, 3)),
        ("Im2Col", "x", {"kernel": 2, "stride_w": 2}, (1, 4, 2, 1)),
        ("Im2Col", "x", {"kernel": 2, "kernel_h": 3}, (1, 6, 1, 2)),
        ("ReduceFrontSum", "x", {"num_reduce_dims": 1}, (1, 3, 3)),
        ("ReduceSum", "x", {"axes": 0, "keepdims": 0}, (1, 3, 3)),
    ],
)
def test_arguments_that_lose_nothing_are_taken(kind, inputs, arguments, shape):
    assert result_of(core.CreateOperator(kind, list(inputs), "y", **arguments)).shape == shape


def test_the_adagrad_of_dlrm_keeps_its_whole_history():
    workspace.blobs.update(
        {k: np.float32([x]) for k, x in {"w": 0, "h": 9, "g": 4, "r": 5}.items()}
    )
    idle = {"epsilon": 0.0, "decay_": 0.0, "weight_decay_": 0.0}
    workspace.RunOperatorOnce(core.CreateOperator("Adagrad", [*"whgr"], [*"wh"], **idle))
    np.testing.assert_allclose(workspace.FetchBlobs([*"wh"]), [[4], [25]], 1e-6)


def test_a_keyword_for_every_layer_need_only_suit_some_operator():
    with offering(["epsilon", "epsilom"]):
        assert result_of(core.CreateOperator("Relu", "x", "y", epsilon=0.1)).sum() == 36
        with pytest.raises(dm.Error, match="epsilom"):
            core.CreateOperator("Relu", "x", "y", epsilom=0.1)
    with pytest.raises(dm.Error, match="epsilon"):
        core.CreateOperator("Relu", "x", "y", epsilon=0.1)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments", "shape"),
    [
        ("Conv", "xw", {"kernel": 2, "pad_t": 1, "pad_b": 1}, (1, 1, 2, 2)),
        ("Conv", "xw", {"kernel": 2, "strides": 2, "pad_h": 1}, (1, 1, 2, 2)),
        ("MaxPool", "x", {"kernel": 2, "stride_w": 2}, (1, 1, 2, 2)),
        ("PadImage", "x", {"pads": [1, 1, 1, 1], "pad": 0}, (1, 1, 5, 5)),
        ("ReduceSum", "x", {"axes": 0}, (1, 1, 1, 1)),
        ("ReduceBackSum", "x", {"num_reduce_dims": 2}, (1, 1, 3)),
    ],
)
def test_a_saved_net_is_read_as_in_caffe2(tmp_path, kind, inputs, arguments, shape):
    stored = [utils.MakeArgument(*each) for each in arguments.items()]
    op = caffe2_pb2.OperatorDef(type=kind, input=inputs, output=["y"], arg=stored)
    assert result_of(op).shape == shape
    assert result_of(core.CreateOperator(kind, op.input, "y", arg=op.arg)).shape == shape
    net = core.Net(caffe2_pb2.NetDef(op=[op])).Clone("copy")
    net.AddGradientOperators(["y"])
    workspace.RunNetOnce(net)
    (path := tmp_path / "net.pb").write_bytes(caffe2_pb2.NetDef(op=[op]).SerializeToString())
    assert dm.load(path).run({x: workspace.FetchBlob(x) for x in inputs})["y"].shape == shape
