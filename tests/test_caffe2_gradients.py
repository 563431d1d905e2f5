"""`AddGradientOperators`: versions, accumulation and sparse gradients."""

import numpy as np
import pytest
from caffe2.python import core, workspace
from caffe2.python.gradient_checker import NetGradientChecker


@pytest.mark.parametrize("seed", range(40))
def test_random_nets_that_overwrite_their_blobs(seed):
    """Gradients that are passed on share blobs, which later ones must not overwrite."""
    rng, net, names = np.random.default_rng(seed), core.Net("random"), ["a", "b", "c"]
    for name in names:
        net.Scale(["x", "y"][name == "b"], name, scale=rng.normal())
    for _ in range(8):
        kind = rng.choice(["Sum", "Scale"])
        target, *others = map(str, rng.choice(names, 1 if kind == "Scale" else 2))
        getattr(net, kind)([target, *others], target, scale=0.5 if kind == "Scale" else None)
    net.Tanh(net.Sum(names, "total"), "loss")
    values = {name: rng.normal(size=3) / 8 for name in "xy"}
    for name in values:
        NetGradientChecker.Check(net, ["loss"], values, name, threshold=1e-4)


def test_a_passed_on_gradient_is_not_overwritten():
    net = core.Net("residual")
    net.Scale("x", "a", scale=2.0)
    net.Scale("y", "b", scale=3.0)
    net.Scale("b", "b", scale=5.0)
    grads = net.AddGradientOperators([net.Sum(["a", "b"], "b")])
    workspace.blobs.update(x=np.float32(1), y=np.float32(1))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlobs([grads["x"], grads["y"]]) == [2, 15]


def test_sparse_and_dense_gradients_add_up():
    net = core.Net("mixed")
    rows = [net.Gather(["table", name], 1) for name in "ij"]
    losses = [*rows, net.Scale("table", 1, scale=10.0)]
    workspace.blobs.update(table=np.ones((3, 1), "f"), i=[0, 0], j=[2])
    only_sparse = net.Clone("sparse")
    sparse, dense = (
        only_sparse.AddGradientOperators(rows)["table"],
        net.AddGradientOperators(losses)["table"],
    )
    merged = only_sparse.DeduplicateGradientSlices(sparse)
    workspace.RunNetOnce(only_sparse)
    assert [each.tolist() for each in workspace.FetchBlobs(merged)] == [[0, 2], [[2], [1]]]
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(dense).tolist() == [[12], [10], [11]]


def test_gradients_that_stop_or_are_zero():
    net = core.Net("stops")
    net.ZeroGradient("unused", [])
    first, _ = net.Split(net.Add([net.StopGradient("x", "fixed"), "y"]), 2, axis=0)
    grads = net.AddGradientOperators({first: "dY"})
    workspace.blobs.update(dict.fromkeys(["unused", "x", "y"], np.ones(2, "f")), dY=np.float32([3]))
    workspace.RunNetOnce(net)
    assert "x" not in grads
    assert [workspace.FetchBlob(grads[name]).tolist() for name in ("unused", "y")] == [
        [0, 0],
        [3, 0],
    ]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([("Sin", "x", "y"), ("Relu", "x", "x")], "needs version 0 of 'x'"),
        ([("Relu", "x", "y"), ("Scale", "y", "y")], "needs version 0 of 'y'"),
        ([("Sin", "y", "y")], "needs the blob 'y', which it overwrites in place"),
        ([("SumSqrElements", "x", "y")], "SumSqrElements, from x to y: it has no gradient"),
        ([("Relu", "x", "t"), ("Gather", ["t", "i"], "y")], "has a sparse one"),
        ([("Mul", "x", "y")], "its schema has 2"),
    ],
)
def test_gradients_that_cannot_be_built(ops, message):
    with pytest.raises(RuntimeError, match=message):
        core.GradientRegistry.GetBackwardPass([core.CreateOperator(*op) for op in ops], ["y"])


def test_a_registered_rule_takes_the_place_of_the_schemas(monkeypatch):
    monkeypatch.setattr(core.GradientRegistry, "gradient_registry_", {})

    @core.GradientRegistry.RegisterGradient("Max")
    def halves(op, given):
        grads = [f"{name}_grad" for name in op.input]
        return [core.CreateOperator("Scale", given, grad, scale=0.5) for grad in grads], grads

    net = core.Net("registered")
    grads = net.AddGradientOperators([net.Max(["x", "x"], "y")])
    workspace.FeedBlob("x", np.float32(1))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(grads["x"]) == 1
