"""Nets whose blobs share or are freed must give the bits that they gave."""

import numpy as np
import pytest
from caffe2.python import brew, core, memonger, model_helper, rnn_cell, workspace
from caffe2.python.models import resnet


def blobs_of(proto):
    return {name for op in proto.op for name in [*op.input, *op.output]}


def residual():
    model = model_helper.ModelHelper()
    with core.NameScope("a"):
        x = core.ScopedBlobReference("x")
        for number in range(5):
            y = brew.fc(model, x, f"fc{number}", 3, 3)
            x = model.net.Sum([x, model.net.Tanh(y, y)], f"sum{number}")
        loss = model.net.AveragedLoss(x, "loss")
    workspace.FeedBlob("a/x", np.float32([[1, 2, -1], [0, 1, 3]]))
    return model, loss


def recurrent():
    model = model_helper.ModelHelper()
    x = model.net.Tanh(model.net.Tanh("x", "a"), "b")
    y = rnn_cell.LSTM(model, x, None, None, 2, 3, "lstm")[0]
    workspace.FeedBlob("x", np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 2, 2))
    return model, model.net.AveragedLoss(y, "loss")


WAYS = {
    "gradients": lambda net, kept: memonger.share_grad_blobs(net, [], kept, ""),
    "activations": lambda net, kept: memonger.share_grad_blobs(net, [], kept, "", None, True),
    "all": memonger.optimize_inference_fast,
    "freed": memonger.release_blobs_when_used,
}


@pytest.mark.parametrize("build", [residual, recurrent])
def test_the_same_bits_in_less_memory(build):
    model, loss = build()
    model.AddGradientOperators([loss])
    model.Proto().type, kept = "dag", [loss, *model.param_to_grad.values()]
    wanted = [name for each in kept for name in core.output_to_list(each)]
    workspace.RunNetOnce(model.param_init_net)
    inputs = dict(workspace.blobs)

    def run(net):
        workspace.ResetWorkspace()
        workspace.blobs.update(inputs)
        workspace.RunNetOnce(net)
        held = sum(map(workspace.GetBlobSizeBytes, workspace.Blobs()))
        return [x.tolist() for x in workspace.FetchBlobs(wanted)], held

    expected, most = run(model.net)
    for name, way in WAYS.items():
        got, held = run(way(model.net, kept))
        assert got == expected, name
        assert held < most or (build is recurrent and name != "freed"), name


def test_only_gradients_within_the_scope_are_shared():
    model, loss = residual()
    model.AddGradientOperators([loss])
    before, grads = blobs_of(model.Proto()), set(model.param_to_grad.values())
    assert memonger.share_grad_blobs(model.net, [loss], grads, "b") == model.Proto()
    shared = memonger.share_grad_blobs(model.net, [loss], grads, "a", ["a/fc2_grad"])
    gone = before - blobs_of(shared)
    assert "a/fc1_grad" in gone
    assert all("_grad" in name and name not in {*grads, "a/fc2_grad"} for name in gone)


def test_a_resnet_predicts_in_three_blobs():
    model = model_helper.ModelHelper(init_params=False)
    resnet.create_resnet50(model, "x", 3, 10, is_test=True)
    shared = memonger.optimize_inference_for_dag(model.net, ["x"])
    made = {name for op in shared.op for name in op.output}
    assert made == {"__m0_shared", "__m1_shared", "__m2_shared", "softmax"}


def test_blobs_that_count_by_name_keep_it():
    net, x = core.Net("chain"), "x"
    for name in "abcdefgh":
        x = net.Negative(x, name)
    net.Alias("a", "twin")
    net.Save("b", [], db="file", db_type="minidb")
    net.AddExternalOutput("c")
    result = memonger.optimize_interference(net, [])
    assert set(result.blob_assignments) == set("defg")
    workspace.blobs.update(dict.fromkeys("defg", np.zeros(2)))
    assert memonger.compute_statistics(result.assignments) == (64, 32)
    assert memonger.collect_blob_sizes(net)["d"] == 16
