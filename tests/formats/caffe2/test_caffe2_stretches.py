"""A net that has run often joins its small operators, which must not show but in the work."""

import sys

import numpy as np
import pytest
from caffe2.python import brew, core, model_helper, optimizer, workspace

import demitasse as dm
from demitasse.caffe2.runtime import stretches

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(stretches, "RUNS_BEFORE_JOINING", 1)


def warmed(net, **blobs):
    workspace.blobs.update(blobs)
    workspace.CreateNet(net)
    workspace.RunNet(net, 2)


def calls(net):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        workspace.RunNet(net)
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.usefixtures("plain_allocations")
def test_each_operator_takes_few_calls_of_python():
    net = core.Net("chain")
    for n in range(50):
        net.Add([f"x{n}", "x0"], f"x{n + 1}")
    warmed(net, x0=np.float32([1, 2]))
    workspace.FeedBlob("x0", np.float32([3, 4]))
    assert calls(net) < 3 * 50
    assert [workspace.FetchBlob(f"x{n}")[1] for n in range(51)] == [*range(4, 208, 4)]


def test_training_gives_the_same_bits(monkeypatch):
    model = model_helper.ModelHelper("small")
    turned = model.Transpose(model.Transpose("x"))
    hidden = brew.relu(model, brew.fc(model, turned, "hidden", 5, 7), "hidden")
    scaled = model.Scale(model.Mul([hidden, model.Copy(hidden)]), scale=0.3)
    model.AddGradientOperators([model.AveragedLoss(model.Flatten(scaled))])
    optimizer.build_adagrad(model, 0.1)
    model.param_init_net.set_rand_seed(1)
    batches, found = [RANDOM.random((n, 5), "f") for n in (3, 3, 3, 4, 3)], []
    for runs in 1, 99:
        monkeypatch.setattr(stretches, "RUNS_BEFORE_JOINING", runs)
        workspace.ResetWorkspace()
        workspace.RunNetOnce(model.param_init_net)
        workspace.CreateNet(model.net, input_blobs=["x"])
        for x in batches:
            workspace.FeedBlob("x", x)
            work = calls(model.net)
        blobs = {name: bytes(workspace.FetchBlob(name)) for name in workspace.Blobs()}
        found.append((blobs, work))
    assert found[0][0] == found[1][0]
    assert found[0][1] < found[1][1]


def test_a_failure_is_that_of_the_operator_at_fault():
    net = core.Net("lookup")
    net.Negative(net.Gather([net.Negative("x", "table"), "ids"], "rows"), "y")
    warmed(net, x=np.float32([[1], [2]]), ids=np.int32([1]))
    workspace.blobs.update(x=np.float32([[3], [4]]), ids=np.int32([2]))
    with pytest.raises(dm.Error, match=r"^Gather, operator 1 of net"):
        workspace.RunNet(net)
    assert [x.tolist() for x in workspace.FetchBlobs(["table", "y"])] == [[[-3], [-4]], [[2]]]


def test_an_alias_made_later_is_still_written():
    net = core.Net("aliased")
    net.Add([net.Negative("x", "y"), "other"], "z")
    warmed(net, x=np.float32([1]), other=np.float32([0]))
    workspace.RunOperatorOnce(core.CreateOperator("Alias", "y", "other"))
    workspace.FeedBlob("x", np.float32([5]))
    workspace.RunNet(net)
    assert workspace.FetchBlob("z") == -10
