"""`If`, `While` and `Do`: in a workspace, with gradients, and compiled as a whole."""

import logging

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, workspace
from caffe2.python.net_builder import NetBuilder, ops
from caffe2.python.predictor import mobile_exporter

import demitasse as dm
from demitasse.runtime import counters
from tests.formats.onnx.onnx_models import steps_of

X, W = np.float32([0.5, -1, 2]), np.float32([0.9, 1.1, -0.7])


def op(kind, inputs, outputs, **arguments):
    return core.CreateOperator(kind, inputs.split(), outputs.split(), **arguments)


def net(*operators, inputs="", outputs=""):
    return caffe2_pb2.NetDef(
        name="net", op=operators, external_input=inputs.split(), external_output=outputs.split()
    )


def branch(condition, yes, no=None):
    """It lists none of the blobs that its nets use."""
    return op("If", condition, "", then_net=net(*yes), else_net=no and net(*no))


def counted(*body):
    """While `i < n`."""
    step = op("Add", "i one", "i")
    return op("While", "go", "", cond_net=net(op("LT", "i n", "go")), loop_net=net(*body, step))


def counting():
    return [
        op("ConstantFill", "", "i", value=0),
        op("ConstantFill", "", "one", value=1),
        op("LT", "i n", "go"),
    ]


def results(proto, names, **blobs):
    workspace.blobs.update({name: np.array(value) for name, value in blobs.items()})
    workspace.RunNetOnce(proto)
    return workspace.FetchBlobs(names.split() if isinstance(names, str) else names)


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, 2e-5, 1e-6)


@pytest.mark.parametrize("kind", ["simple", "dag"])
def test_a_net_waits_for_blobs_that_a_branch_does_not_list(kind):
    slow = [op("Add", "y y", "y")] * 30
    proto = net(op("Copy", "x", "y"), branch("c", slow), op("Negative", "y", "z"))
    proto.type = kind
    close(results(proto, "z", x=X, c=True)[0], -X * 2**30)
    close(results(proto, "z", c=False)[0], -X)


def test_a_body_keeps_its_own_blobs():
    with NetBuilder(initial_scope=["x", "y", "c"], _use_control_ops=True) as builder:
        with ops.IfNet("c"):
            ops.Negative(ops.Add(["x", "x"], "own"), "y")
        with ops.Else():
            ops.Copy("x", "y")
    close(results(*builder.get(), "y", x=X, c=True)[0], -2 * X)
    close(results(*builder.get(), "y", c=False)[0], X)
    assert not workspace.HasBlob("own")


def test_brew_has_loops_and_branches_in_a_name_scope():
    model, body, test, big = (model_helper.ModelHelper(name) for name in "abcd")
    with core.NameScope("s"):
        body.net.Add(["y", "y"], "y")
        test.net.LT(["y", "limit"])
        big.net.Negative("y", "z")
        brew.loop(model, "go", ["y"], body, test)
        brew.cond(model, model.net.Not("go"), ["z"], big)
    given = {"s/y": np.float32(3), "s/limit": np.float32(20)}
    assert results(model.net, "s/y s/z", **given) == [24, -24]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (branch("x", []), "a condition is one bool"),
        (op("If", "c", ""), "then_net must be given"),
        (op("If", "c", "", then_net=3), "then_net must be a net"),
        (branch("c", [op("Relu", "absent", "y")]), "'absent' does not exist"),
        (branch("c", [op("Rellu", "x", "y")]), r"Rellu \(did you mean Relu(?s:.*)compatibility.md"),
        (branch("c", [op("Gather", "x x", "y")]), "If, .*Gather, operator 0"),
        (op("Do", "x", "x", net=net()), "must be a scope"),
        (op("Do", "x c", "c", net=net(), inner_blobs=["a"], outer_blobs_idx=[1]), "below 1"),
    ],
)
def test_bad_control_operators(bad, message):
    with pytest.raises(dm.Error, match=message):
        results(net(bad), "", x=X, c=True)
    assert workspace.FetchBlob("x").tolist() == X.tolist()


def test_blocks_out_of_place():
    with NetBuilder(_use_control_ops=True):
        with ops.IfNet(ops.Const(True)):
            pass
        ops.Const(1)
        with pytest.raises(dm.Error, match="right after an IfNet"):
            ops.Else()
        with pytest.raises(dm.Error, match="needs a Condition"), ops.WhileNet():
            pass
        with pytest.raises(dm.Error, match="a single net has no steps"):
            ops.stop()


def test_the_gradient_that_caffe2_makes_for_do_reads_the_frames_backward():
    def do(inputs, outputs, body, names, places, **more):
        names = {"inner_blobs": names.split(), "outer_blobs_idx": places}
        return op("Do", f"{inputs} s", f"{outputs} s", net=net(*body), **names, **more)

    forward = do("x", "x", [op("Copy", "a", "old"), op("Mul", "a a", "a")], "a", [0])
    backward = do("g", "g", [op("Mul", "d old", "d"), op("Add", "d d", "d")], "d", [0])
    backward.is_gradient_op = True
    asking = op("HasScope", "s", "more")
    loop = op("While", "more", "", cond_net=net(asking), loop_net=net(backward))
    proto = net(op("CreateScope", "", "s"), forward, forward, asking, loop)
    close(results(proto, "g", x=X, g=np.ones(3, "f"))[0], 4 * X**3)
    with pytest.raises(dm.Error, match="its scope is empty"):
        workspace.RunOperatorOnce(backward)


# Gradients


def gradients(operators, names, wanted=(), **blobs):
    """Of the sum of `y`."""
    whole = core.Net(net(*operators))
    grads = whole.AddGradientOperators(["y"], wanted=wanted)
    return results(whole, [grads[name] for name in names.split()], **blobs)


@pytest.mark.parametrize("turns", [0, 1, 3])
def test_a_loop_has_the_gradient_of_its_turns_written_out(turns):
    """`h` reaches the loss only through a later turn, and `w` changes before the gradient."""
    turn = [op("Mul", "y h", "y"), op("Mul", "h w", "t"), op("Tanh", "t", "h")]
    start = [op("Copy", "x", "y"), op("Sqr", "x", "h"), op("Copy", "v", "w")]
    after = op("ScatterAssign", "w at new", "w")
    given = {"x": X, "v": W, "n": turns, "at": [0], "new": np.float32([7])}
    looped = [*start, *counting(), counted(*turn), op("Copy", "w", "seen"), after]
    looped += [op("ZeroGradient", "v", "")]
    flat = [*start, *turn * turns, op("ZeroGradient", "v", "")]
    for ours, theirs in zip(*(gradients(x, "x v", **given) for x in (looped, flat)), strict=True):
        close(ours, theirs)


def test_a_blob_that_a_branch_leaves_alone_passes_its_gradient_on():
    operators = [op("Sqr", "x", "y"), branch("c", [op("Mul", "w w", "y")])]
    close(gradients(operators, "x w", x=X, w=W, c=False), [2 * X, 0 * W])
    close(gradients(operators, "x w", c=True), [0 * X, 2 * W])


def test_nested_blocks_and_a_condition_that_changes_the_result():
    with NetBuilder(initial_scope=["x", "w", "n"], _use_control_ops=True) as builder:
        i, one, y = ops.Const(0), ops.Const(1), ops.Copy("x", "y")
        with ops.WhileNet():
            with ops.Condition():
                ops.Mul([y, "w"], y)
                ops.LE([ops.Add([i, one], i), "n"])
            with ops.IfNet(ops.EQ([i, one])):
                ops.Sqr(y, y)
            with ops.Else():
                ops.Add([y, "x"], y)
    (whole,) = builder.get()
    grads = whole.AddGradientOperators([y])
    for _ in range(2):  # y = (x²w³ + x) w
        value, dx, dw = results(whole, [y, grads["x"], grads["w"]], x=X, w=W, n=2)
        close([value, dx, dw], [X**2 * W**4 + X * W, 2 * X * W**4 + W, 4 * X**2 * W**3 + X])


def test_the_gradient_sees_the_random_numbers_of_each_turn():
    turn = op("Dropout", "y", "y mask", ratio=0.5, is_test=0)
    operators, x = [op("Copy", "x", "y"), *counting(), counted(turn)], np.ones(200, "f")
    (dx,) = gradients(operators, "x", x=x, n=2)
    assert {*dx.tolist()} == {0, 4}
    close(dx, workspace.FetchBlob("y"))


def test_sparse_and_optional_gradients_within_a_body():
    body = [op("Gather", "table ids", "rows"), op("LengthsWeightedSum", "rows k lengths", "y")]
    given = {"table": X[:, None], "ids": [2, 2, 0], "k": W, "lengths": np.int32([3]), "c": True}
    dtable, dk = gradients([branch("c", body)], "table k", ["k"], **given)
    close([dtable[:, 0], dk], [[W[2], 0, W[0] + W[1]], X[[2, 2, 0]]])


def test_conditional_sends_each_row_its_gradient():
    mask = np.array([True, False, True])
    operators = [op("Conditional", "mask x w", "t"), op("Sqr", "t", "y")]
    close(gradients(operators, "x w", mask=mask, x=X, w=W), [2 * X * mask, 2 * W * ~mask])


def test_a_clone_renames_the_blobs_of_bodies_and_tapes():
    whole = core.Net(net(op("Copy", "x", "y"), *counting(), counted(op("Mul", "y x", "y"))))
    grads = whole.AddGradientOperators(["y"])
    clone, names = core.clone_and_bind_net(whole, "clone", "p/", {"x": "z"})
    close(results(clone, [names[str(grads["x"])]], z=X, n=2)[0], 3 * X**2)
    assert {name for name in workspace.Blobs() if name[:2] != "p/"} == {"z", "n"}


# Compiled


@pytest.fixture
def load(tmp_path):
    def load(proto, init=None):
        (path := tmp_path / "predict_net.pb").write_bytes(proto.SerializeToString())
        if init is not None:
            (tmp_path / "init_net.pb").write_bytes(init.SerializeToString())
        return dm.load(path if init is None else tmp_path)

    return load


def settles(model, *calls):
    for _ in range(3):
        before = counters.traces
        for inputs, expected in calls:
            np.testing.assert_allclose(model.run(inputs)["y"], expected, 1e-6, strict=True)
    assert counters.traces == before


def test_a_loaded_loop_and_branch_are_native(load):
    with NetBuilder(initial_scope=["x", "n", "c"], _use_control_ops=True) as builder:
        i, y = ops.Const(0), ops.Copy("x", "y")
        with ops.WhileNet():
            with ops.Condition():
                ops.LT([i, "n"])
            ops.Add([i, ops.Const(1)], i)
            with ops.IfNet("c"):
                ops.Add([y, y], y)
            with ops.Else():
                ops.Negative(y, y)
        ops.AddExternalOutput(y)
    model, cases = load(builder.get()[0].Proto()), [(3, True, 8), (0, True, 1), (5, False, -1)]
    settles(model, *[({"x": X, "n": n, "c": c}, X * factor) for n, c, factor in cases])
    assert sorted(model.inputs) == ["c", "n", "x"]
    steps = steps_of(model)
    assert "Enter" in steps
    assert steps.count("HostCall") == 1  # After the loop, it checks the limit on turns.


def test_branches_of_different_shapes(load, caplog):
    """As in Mask R-CNN2Go, an empty branch leaves a placeholder, and the other changes an input."""
    masks = [op("Mul", "x x", "t"), op("Concat", "t x", "y sizes", axis=0), op("Sqr", "t", "x")]
    start = [op("ConstantFill", "", "y", shape=[1]), op("IsEmpty", "x", "none")]
    choice = op("If", "c", "", then_net=net(), else_net=net(*masks))
    proto = net(*start, op("Or", "none skip", "c"), choice, inputs="x skip", outputs="y x")
    calls = [(X, False, np.r_[X * X, X]), (X, True, 0 * X[:1]), (X[:0], False, 0 * X[:1])]
    settles(load(proto), *[({"x": x, "skip": skip}, y) for x, skip, y in calls])
    predictor = workspace.Predictor(net(), proto)
    with caplog.at_level(logging.WARNING):
        for x, skip, y in calls:
            ours = predictor.run([x, np.array(skip)])
            close(ours[0], y)
            close(ours[1], x if skip else x**4)
    assert not caplog.records


def test_a_loaded_loop_whose_shapes_change(load):
    grow = op("Concat", "y x", "y sizes", axis=0)
    model = load(net(op("Copy", "x", "y"), *counting(), counted(grow), outputs="y"))
    settles(model, *[({"x": X, "n": n}, np.tile(X, n + 1)) for n in (2, 0, 4)])


def test_a_blob_that_only_a_body_makes(load):
    model = load(
        net(*counting(), counted(op("Add", "x x", "x"), op("Copy", "x", "y")), outputs="y")
    )
    close(model.run({"x": X, "n": 3})["y"], 8 * X)
    with pytest.raises(dm.Error, match="'y' is not a tensor"):
        model.run({"x": X, "n": 0})


def test_a_loaded_loop_that_never_ends_is_refused(load):
    endless = op("While", "c", "", loop_net=net(op("Negative", "y", "y")))
    model = load(net(op("Copy", "x", "y"), endless, outputs="y"))
    with pytest.raises(dm.Error, match="limit of 100,000 steps"):
        model.run({"x": X, "c": True})


def test_a_loaded_body_may_not_touch_files(load):
    saving = op("Save", "x", "", db="stolen", db_type="minidb")
    with pytest.raises(dm.Error, match="may not read or write files"):
        load(net(branch("c", [saving]), op("Copy", "x", "y")))


def test_a_loaded_step_net_may_not_hide_files_or_wait(load):
    saving = net(op("Save", "x", "", db="stolen", db_type="minidb"))
    twofold = op("RecurrentNetwork", "x", "y scratch", step_net=net())
    twofold.arg[0].s = str(saving).encode()
    replay = op("TapeGradient", "tape", "dx", nets=[saving])
    replay.arg[0].n.name = "harmless"
    waiting = net(op("CreateBlobsQueue", "", "q"), op("DequeueBlobs", "q", "y"))
    for bad, message in [
        (twofold, "read or write files"),
        (op("RecurrentNetwork", "x", "y scratch", step_net=net(replay)), "read or write files"),
        (op("RecurrentNetwork", "x", "y scratch", step_net=waiting), "have a queue"),
    ]:
        with pytest.raises(dm.Error, match=f"may not {message}"):
            load(net(bad))


def choosing(is_listed):
    """`y` is `x * w` or `x + w`."""
    yes, no = op("Mul", "x w", "y"), op("Add", "x w", "y")
    if not is_listed:
        return net(branch("c", [yes], [no]))
    model, first, second = (model_helper.ModelHelper(name) for name in "abc")
    first.net.extend_ops([yes]), second.net.extend_ops([no])
    brew.cond(model, "c", ["y"], first, second)
    return model.net.Proto()


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_net_that_ends_in_a_branch_is_exported_and_loaded(load, is_listed):
    workspace.FeedBlob("w", W)
    init, proto = mobile_exporter.Export(workspace, choosing(is_listed), ["w"])
    assert (proto.external_input, proto.external_output) == (["c", "x", "w"], ["y"])
    given = {"x": X, "c": np.array(False)}
    close(workspace.Predictor(init, proto).run(given), [X + W])
    close(load(choosing(is_listed)).run(given | {"w": W})["y"], X + W)
    close(load(proto, init).run(given)["y"], X + W)


@pytest.mark.parametrize("is_listed", [True, False])
def test_an_extracted_predictor_has_its_scopes_and_counters(is_listed):
    whole = net(*choosing(is_listed).op, *counting(), counted(op("Add", "y y", "y")))
    extracted, others = model_helper.ExtractPredictorNet(whole, ["x", "c"], ["y"])
    assert sorted(others) == ["n", "one", "w"]
    for _ in range(2):
        close(results(extracted, "y", x=X, w=W, c=True, n=2, one=1)[0], 4 * X * W)


def test_an_init_net_fills_the_counter_and_the_weights_of_a_loop(load):
    fills = [("i", [1], 0.0), ("n", [1], 3.0), ("one", [1], 1.0), ("w", [1, 1], 2.0)]
    init = [op("ConstantFill", "", x, shape=shape, value=value) for x, shape, value in fills]
    proto = net(op("LT", "i n", "go"), counted(op("FC", "y w b", "y")), inputs="y", outputs="y")
    with pytest.raises(dm.Error, match="the weight 'b' is missing"):
        load(proto, net(*init))
    model = load(proto, net(*init, op("ConstantFill", "", "b", shape=[1, 1])))
    assert list(model.inputs) == ["y"]
    close(model.run({"y": X[:, None]})["y"], 8 * X[:, None])


def test_an_init_net_is_found_by_what_only_a_body_reads(load):
    init = net(op("GivenTensorFill", "", "w", shape=[3], values=W))
    proto = net(op("ConstantFill", "", "c", value=True, dtype=5), *choosing(False).op)
    close(load(proto, init).run({"x": X})["y"], X * W)
