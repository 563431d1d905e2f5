"""A net that has run often joins its small operators, which must not show but in the work."""

import itertools
import sys
import threading

import numpy as np
import pytest
from caffe2.python import brew, core, model_helper, optimizer, workspace

import demitasse as dm
from demitasse.caffe2.runtime import dag, stretches
from demitasse.caffe2.runtime.workspaces import Workspace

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


def with_sizes(net):
    """Operators that give sizes or views, and gradients that read those sizes."""
    both, _ = net.Concat(["x", "x"], ["both", "widths"])
    flat, _ = net.Reshape(both, ["flat", "old"], shape=[-1, 2])
    net.Concat([net.Shape("x", "shape"), "old"], ["shapes", "ranks"], axis=0)
    net.Reshape([flat, "asked"], ["turned", "older"])
    net.AddGradientOperators([net.AveragedLoss(net.Sqr(flat, "squares"), "loss")])


def snapshot():
    return {x: (y.shape, y.dtype, y.tobytes()) for x in workspace.Blobs() for y in [held(x)]}


def held(name):
    return Workspace.current.blob(name).value


@pytest.fixture
def brief(monkeypatch):
    """However long operators take on a busy machine."""
    monkeypatch.setattr(dag, "_WORTH_SHARING", 1e3)


@pytest.mark.usefixtures("plain_allocations", "brief")
@pytest.mark.parametrize("executor", ["simple", "dag"])
def test_python_has_no_call_for_each_operator(executor):
    found = []
    for count in 2, 20:
        net = core.Net("sizes")
        net.Proto().type = executor
        for n in range(count):
            both, widths = net.Concat(["x", "x"], [f"both{n}", f"widths{n}"])
            flat, old = net.Reshape(both, [f"flat{n}", f"old{n}"], shape=[-1])
            net.Split([net.Reshape([flat, old], 2)[0], widths], [f"a{n}", f"b{n}"])
        warmed(net, x=np.float32([[1, 2]]))
        workspace.RunNet(net, 2)
        found.append(calls(net))
    assert found[0] == found[1]
    assert [held(x).tolist() for x in ("b19", "old19", "widths19")] == [[[1, 2]], [1, 4], [2, 2]]


@pytest.mark.usefixtures("plain_allocations", "brief")
@pytest.mark.parametrize("executor", ["simple", "dag"])
def test_sizes_are_written_at_every_run_and_may_change(executor):
    net = core.Net("sizes")
    net.Proto().type = executor
    with_sizes(net)
    warmed(net, x=RANDOM.random((2, 3), "f"), asked=np.int64([3, -1]))
    for rows, first in (2, 3), (2, 3), (2, 3), (2, 2), (4, 3), (2, 3), (2, 3):
        given = {"x": RANDOM.random((rows, 3), "f"), "asked": np.int64([first, -1])}
        workspace.blobs.update(given)
        workspace.RunNet(net)
        found, arrays = snapshot(), [*map(held, workspace.Blobs())]
        assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))
        while arrays:
            arrays.pop()[...] = 77
        workspace.blobs.update(given)
        workspace.RunNetOnce(net)
        assert snapshot() == found
    assert calls(net) < 30


def test_sizes_that_an_operator_computes_are_read_anew():
    net = core.Net("computed")
    net.Negative(net.Reshape([net.Negative("x"), net.Negative("minus")], 2)[0], "y")
    warmed(net, x=np.zeros(6, "f"), minus=np.int32([-2, -3]))
    workspace.FeedBlob("minus", np.int32([-3, -2]))
    workspace.RunNet(net)
    assert held("y").shape == (3, 2)


@pytest.mark.usefixtures("plain_allocations")
def test_an_array_that_is_still_in_use_is_not_refilled():
    net = core.Net("counting")
    net.Negative(net.Add(["x", "one"], "x"), "y")
    warmed(net, x=np.float32([0, 0]), one=np.float32([1, 1]))
    workspace.RunNet(net, 3)
    view = held("y")[1:]
    workspace.RunNet(net, 4)
    held("y").resize((2, 1), refcheck=False)
    workspace.RunNet(net, 2)
    assert (view.tolist(), held("y").tolist()) == ([-5], [-11, -11])


@pytest.mark.usefixtures("plain_allocations", "brief")
@pytest.mark.parametrize("executor", ["simple", "dag"])
def test_an_operator_whose_result_is_overwritten_still_fails(executor):
    net = core.Net("overwritten")
    net.Proto().type = executor
    net.Negative("x", "y")
    net.Gather(["x", "ids"], "y")
    net.Copy("x", "y")
    warmed(net, x=np.float32([1, 2]), ids=np.int32([1]))
    workspace.RunNet(net, 3)
    workspace.FeedBlob("ids", np.int32([2]))
    with pytest.raises(dm.Error, match=r"^Gather, operator 1 of net"):
        workspace.RunNet(net)
    assert held("y").tolist() == [-1, -2]
    workspace.FeedBlob("ids", np.int32([0]))
    workspace.RunNet(net, 2)
    assert held("y").tolist() == [1, 2]


def test_joining_makes_no_operator_wait_for_one_that_blocks(monkeypatch):
    barrier, clock = threading.Barrier(2, timeout=20), threading.local()

    def meet(inputs, outputs):
        barrier.wait()
        outputs[0].feed(inputs[0].data)
        clock.now = getattr(clock, "now", 0) + 1

    # The clock stands still but in `meet`, so only that is worth sharing.
    monkeypatch.setattr(dag, "perf_counter", lambda: getattr(clock, "now", 0))
    net = core.Net("meeting")
    net.Proto().type, net.Proto().num_workers = "dag", 2
    for side in "ab":
        met = net.Python(meet)([net.Negative(net.Negative("x"))], [f"met_{side}"])
        net.Negative(net.Negative(met), side)
    warmed(net, x=np.float32([1]))
    workspace.RunNet(net, 3)
    assert held("a") == held("b") == 1


def test_operators_that_grow_run_side_by_side_again(monkeypatch):
    pace, shared = [0], []
    ticks = itertools.accumulate(pace[0] for _ in itertools.count())
    monkeypatch.setattr(dag, "perf_counter", ticks.__next__)
    monkeypatch.setattr(dag, "hand_over", shared.append)
    net = core.Net("growing")
    net.Proto().type, net.Proto().num_workers = "dag", 2
    net.Negative("x", "a")
    net.Negative("x", "b")
    warmed(net, x=np.float32([1]))
    shared.clear()
    workspace.RunNet(net, 5)
    assert not shared
    pace[0] = 1
    workspace.RunNet(net, 9)
    assert shared
