"""`AddGradientOperators`: versions, accumulation and sparse gradients."""

import sys

import numpy as np
import pytest
from caffe2.python import brew, core, model_helper, optimizer, workspace
from caffe2.python.gradient_checker import NetGradientChecker

import demitasse as dm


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


def gradients(net, losses, wanted=(), **blobs):
    grads = net.AddGradientOperators(losses, wanted=wanted)
    workspace.ResetWorkspace()
    workspace.blobs.update({k: np.float32(x) if type(x) is list else x for k, x in blobs.items()})
    workspace.RunNetOnce(net)
    return {name: workspace.FetchBlob(grads[name]).tolist() for name in blobs if name in grads}


@pytest.mark.parametrize("seed", range(20))
def test_random_nets_that_overwrite_what_their_gradients_read(seed):
    rng, net, names = np.random.default_rng(seed), core.Net("random"), ["a", "b", "c"]
    for name in names:
        net.Scale(["x", "y"][name == "b"], name, scale=rng.normal())
    for _ in range(8):
        kind = rng.choice(["Sum", "Mul", "MatMul", "Sin", "Tanh"])
        target, *others = map(str, rng.choice(names, 1 if kind in ("Sin", "Tanh") else 2))
        getattr(net, kind)([target, *others], target)
    net.Sin(net.Sum(names, "total"), "loss")
    values = {name: rng.normal(size=(2, 2)) / 2 for name in "xy"}
    for name in values:
        NetGradientChecker.Check(net, ["loss"], values, name, threshold=1e-4)


def test_a_copy_goes_in_after_the_operators_that_are_skipped():
    net = core.Net("skipping")
    net.Negative("x", "h")
    grads = net.AddGradientOperators([net.Mul(["h", "w"], "h")], skip=1)
    workspace.blobs.update(x=np.float32([2, 3]), w=np.float32([5, 7]))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(grads["w"]).tolist() == [-2, -3]


def test_an_operator_alone_cannot_keep_a_factor():
    op = core.CreateOperator("Mul", ["h", "w"], "h")
    with pytest.raises(dm.Error, match="overwrites in place"):
        core.GradientRegistry.GetGradientForOp(op, ["h_grad"])


def test_a_change_through_an_alias_is_noticed():
    net = core.Net("aliased")
    net.Scale(net.Alias(net.Exp("x", "h"), "other"), "other", scale=3.0)
    net.Negative("h", "y")
    with pytest.raises(dm.Error, match="through an Alias"):
        net.Clone("both").AddGradientOperators(["y"])
    assert gradients(net, ["other"], x=[0]) == {"x": [3]}


def test_a_gradient_overwrites_no_blob_of_the_net():
    net = core.Net("named")
    net.Mul([net.Mul(["x", "h_grad"], "h"), "w"], "y")
    assert gradients(net, ["y"], x=[2], h_grad=[3], w=[5]) == {"x": [15], "h_grad": [10], "w": [6]}


def test_each_gradient_that_is_given_is_still_in_its_blob():
    net = core.Net("reused")
    net.Scale(net.Scale("x", "h", scale=2.0), "a", scale=3.0)
    net.Scale(net.Sum([net.Negative("a", "b")], "h"), "y", scale=5.0)
    grads = net.AddGradientOperators(["y"])
    workspace.FeedBlob("x", np.float32(1))
    workspace.RunNetOnce(net)
    right = {"y": 1, "b": 5, "a": -5, "h": -15, "x": -30}
    assert {"x", "a", "h"} <= set(grads)
    assert all(workspace.FetchBlob(grad) == right[name] for name, grad in grads.items())


@pytest.mark.parametrize(
    "ones",
    [
        lambda net, x: net.ConstantFill(x, value=1, dtype=core.DataType.INT32),
        lambda net, x: net.Dropout(x, 2, ratio=0.0)[1],
        lambda net, x: net.ResizeLike([net.Const([1, 1], dtype=np.int32), x]),
        lambda net, x: net.Gather([net.Const([1, 1], dtype=np.int32), net.TopK(x, 2, k=2)[1]]),
        lambda net, x: net.Cast(net.Exp(x), to=core.DataType.INT32),
    ],
)
def test_targets_that_take_only_shapes_or_places_from_a_model_need_no_gradient(ones):
    net = core.Net("targets")
    logits = net.Copy("x", "logits")
    loss = net.SigmoidCrossEntropyWithLogits([logits, net.Cast(ones(net, logits), to="float")])
    assert gradients(net, [loss], x=[0, 0]) == {"x": [-0.25, -0.25]}


def test_steps_that_are_flat_pass_no_gradient():
    net, kinds = core.Net("flat"), core.DataType
    whole = net.Cast("x", to=kinds.INT32, from_type=kinds.FLOAT)
    rounded = net.Cast(whole, to=kinds.FLOAT, from_type=kinds.INT32)
    clipped = net.HalfToFloat(net.FloatToHalf("x", clip=1))
    assert gradients(net, [rounded, clipped], x=[1.5, 1e6]) == {"x": [1, 0]}


def test_a_blob_does_not_tie_with_itself():
    net = core.Net("twice")
    assert gradients(net, [net.Max(["x", "y", "x"])], x=[2], y=[1]) == {"x": [1], "y": [0]}


BAG = {"table": [[2], [3]], "ids": np.int32([1, 0]), "lengths": np.int32([2])}


def bag(net, weights, **arguments):
    return net.SparseLengthsWeightedSum(["table", weights, "ids", "lengths"], **arguments)


def test_weights_have_a_gradient_if_it_is_wanted():
    grads = (net := core.Net("plain")).AddGradientOperators([bag(net, "w")])
    with pytest.raises(KeyError, match="list it in the argument wanted") as caught:
        grads["w"]
    assert isinstance(caught.value, dm.Error)
    grads = (net := core.Net("asked")).AddGradientOperators([bag(net, "w")], wanted=["w"])
    workspace.blobs.update(BAG | {"table": np.float32(BAG["table"]), "w": np.ones(2, "f")})
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob(grads["w"]).tolist() == [3, 2]


@pytest.mark.parametrize("declines", [False, True])
def test_a_parameter_behind_weights_is_trained(declines):
    model = model_helper.ModelHelper()
    weights = model.FlattenToVec(brew.fc(model, "features", "score", 1, 1))
    model.AddGradientOperators([bag(model.net, weights, grad_on_weights=0 if declines else None)])
    assert set(model.param_to_grad) == (set() if declines else {"score_w", "score_b"})


def test_one_optional_gradient_may_call_for_another():
    """The targets follow from `x`, and their gradient reaches `z`, which is labels elsewhere."""
    net = core.Net("chain")
    first = net.SigmoidCrossEntropyWithLogits(["x", net.Add(["x", "z"])])
    second = net.SigmoidCrossEntropyWithLogits(["y", "z"])
    assert gradients(net, [first, second], x=[2], y=[3], z=[0.5])["z"] == pytest.approx([-5])


def test_labels_that_nothing_trains_cost_nothing():
    model = model_helper.ModelHelper()
    labels = model.Cast("clicks", to=core.DataType.FLOAT)
    model.AddGradientOperators(
        [model.SigmoidCrossEntropyWithLogits([brew.fc(model, "x", "y", 1, 1), labels])]
    )
    assert len(model.Proto().op) == 6


def shared_weight(count):
    net, x = core.Net("shared"), "x"
    for _ in range(count):
        x = net.FC([x, "w", "b"], net.NextBlob())
    net.AddGradientOperators([x])


def in_place(count):
    net = core.Net("overwriting")
    for _ in range(count):
        net.Mul(["x", "w"], "x")
    net.AddGradientOperators(["x"])


def wide(count):
    net = core.Net("wide")
    net.AddGradientOperators(
        [net.Concat([*(net.Relu(f"x{n}") for n in range(count)), *["w"] * count], 2)[0]]
    )


def many_parameters(count):
    model, x = model_helper.ModelHelper(), "x"
    for number in range(count):
        x = brew.fc(model, x, f"fc{number}", 1, 1)
    model.AddGradientOperators([x])
    optimizer.add_weight_decay(model, 0.1)
    optimizer.build_adagrad(model, 0.1, weight_decay=0.1, max_gradient_norm=1.0)


def many_nets(count):
    for _ in range(count):
        core.ExecutionStep("", core.Net("one of many"))


@pytest.mark.parametrize("build", [shared_weight, in_place, wide, many_parameters, many_nets])
def test_building_takes_work_in_proportion_to_the_net(build):
    def calls(count):
        events, before = [], sys.getprofile()
        sys.setprofile(lambda *event: events.append(None))
        try:
            build(count)
        finally:
            sys.setprofile(before)
        return len(events)

    build(2)
    assert calls(120) < 4.2 * calls(30)
