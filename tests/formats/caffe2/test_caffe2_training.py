"""Optimizers and recurrent nets: beside the real Caffe2's losses, and on their edges."""

import json
import subprocess
import sys
import weakref

import numpy as np
import pytest
from caffe2.python import brew, cnn, core, model_helper, optimizer, recurrent, rnn_cell, workspace
from caffe2.python.gradient_checker import NetGradientChecker
from caffe2.python.optimizer_context import UseOptimizer
from caffe2.python.predictor import mobile_exporter

from demitasse.caffe2.runtime.schema import schemas
from tests.formats.caffe2.caffe2_cases import CASES
from tests.formats.caffe2.caffe2_training import TRAININGS, followed
from tests.formats.caffe2.record_caffe2 import RECORDING, operator_of

RECORDED = json.loads(RECORDING.read_text(encoding="utf-8"))
SPARSE = [
    name
    for name, case in CASES.items()
    if case.kind.startswith(("Sparse", "RowWise")) and set(case.outputs) & set(case.names)
]


@pytest.fixture(autouse=True)
def _empty_workspace():
    workspace.ResetWorkspace()


def floats(*shape):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize("name", TRAININGS)
def test_ten_steps_follow_caffe2(name):
    params, losses = followed(name)
    assert params == RECORDED[name][0]
    np.testing.assert_allclose(losses, RECORDED[name][1], rtol=1e-3)


@pytest.mark.parametrize("index", [-1, 4, 2**40])
@pytest.mark.parametrize("name", SPARSE)
def test_a_bad_last_index_changes_nothing(name, index):
    case = CASES[name]
    given = dict(zip(case.names, case.inputs, strict=True))
    place = next(k for k, x in given.items() if x.dtype == np.int64 and x.shape == (3,))
    given[place] = np.array([1, 3, index])
    workspace.blobs.update(given)
    with pytest.raises(RuntimeError, match=f"is {index}"):
        workspace.RunOperatorOnce(operator_of(case))
    for blob, value in given.items():
        np.testing.assert_array_equal(workspace.FetchBlob(blob), value)


@pytest.mark.parametrize(
    "name", [x for x in SPARSE if "grad" in schemas()[CASES[x].kind].inputs.spelling]
)
def test_a_transposed_gradient_changes_nothing(name):
    case = CASES[name]
    given = dict(zip(case.names, case.inputs, strict=True))
    roles = dict(zip(schemas()[case.kind].inputs.names, case.names, strict=False))
    for role in {"indices", "weights", "grad", "lengths"} & set(roles):
        given[roles[role]] = np.concatenate([given[roles[role]]] * 2)  # So that it is not square.
    workspace.blobs.update(given)
    workspace.RunOperatorOnce(operator_of(case))
    given[roles["grad"]] = given[roles["grad"]].T
    workspace.blobs.update(given)
    with pytest.raises(RuntimeError, match=r"grad has shape .* as a row of param has"):
        workspace.RunOperatorOnce(operator_of(case))
    for blob, value in given.items():
        np.testing.assert_array_equal(workspace.FetchBlob(blob), value)


@pytest.mark.parametrize(
    ("kind", "state", "ids", "grad"),
    [
        ("SparseAdagrad", (5, 3), [[0, 1]], (1, 2, 3)),
        ("SparseAdagrad", (5, 3), [0, 1], (2, 1, 3)),
        ("SparseFtrl", (5, 3, 2), [0, 1], (6,)),
    ],
)
def test_a_gradient_may_have_the_shapes_that_caffe2_takes(kind, state, ids, grad):
    found = []
    for indices, shape in (ids, grad), ([0, 1], (2, 3)):
        given = {"w": floats(5, 3), "h": np.ones(state, np.float32), "ids": np.int32(indices)}
        given |= {"grad": floats(2, 3).reshape(shape), "lr": np.float32([0.5])}
        workspace.blobs.update(given)
        workspace.RunOperatorOnce(core.CreateOperator(kind, list(given), ["w", "h"]))
        found.append(workspace.FetchBlob("w"))
    np.testing.assert_array_equal(*found)
    assert (found[0] != floats(5, 3)).any(1).tolist() == [True, True, False, False, False]


def test_a_float16_table_stays_float16():
    given = {"w": np.ones((2, 2), np.float16), "h": np.zeros((2, 2), np.float16)}
    given |= {"ids": np.int32([1]), "grad": np.float32([[2, -4]]), "lr": np.float32([-0.5])}
    workspace.blobs.update(given)
    workspace.RunOperatorOnce(core.CreateOperator("SparseAdagrad", list(given), ["w", "h"]))
    w, h = workspace.FetchBlobs(["w", "h"])
    np.testing.assert_array_equal(w, np.float16([[1, 1], [0.5, 1.5]]), strict=True)
    np.testing.assert_array_equal(h, np.float32([[0, 0], [4, 16]]), strict=True)


#: The first case of each update.
UPDATES = {
    case.kind: case
    for case in reversed(CASES.values())
    if schemas()[case.kind].family.endswith(("adagrad", "optimizers")) and case.kind != "Lars"
}


@pytest.mark.parametrize("dtype", ["int64", "float16"])
@pytest.mark.parametrize("kind", UPDATES)
def test_state_that_is_too_narrow_becomes_float32(kind, dtype):
    case, schema, found = UPDATES[kind], schemas()[kind], []
    state = set(schema.outputs.names) - {"param", "grad", "dweights", "last_seen"}
    for each in dtype, "float32":
        for name, role, x in zip(case.names, schema.inputs.names, case.inputs, strict=False):
            workspace.FeedBlob(name, np.ones_like(x, each) if role in state else x)
        workspace.RunOperatorOnce(operator_of(case))
        found.append(workspace.FetchBlobs(case.outputs))
    for got, wanted in zip(*found, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_moment_in_half_precision_does_not_stall():
    given = {
        "w": np.zeros(1, "f"),
        "h": np.float16([2048]),
        "g": np.ones(1, "f"),
        "lr": np.ones(1, "f"),
    }
    workspace.blobs.update(given)
    workspace.RunOperatorMultiple(core.CreateOperator("Adagrad", list(given), ["w", "h"]), 9)
    assert workspace.FetchBlob("h") == 2057


def test_only_the_listed_parameters_are_updated():
    model = model_helper.ModelHelper()
    for name in "ab":
        model.AddParameter(model.param_init_net.ConstantFill([], name, shape=[1]))
    model.AddGradientOperators([model.Add(["a", "b"])])
    optimizer.build_adagrad(model, 1.0, parameters=["b"], epsilon=0.0)
    workspace.RunNetOnce(model.param_init_net), workspace.RunNetOnce(model.net)
    assert workspace.FetchBlobs(["a", "b"]) == [0, -1]


def _table_after(ids, steps, build, **settings):
    """From zeros, with a gradient of 1 for each element gathered, or without ids for all."""
    model = model_helper.ModelHelper("model")
    model.AddParameter(table := model.param_init_net.ConstantFill([], "table", shape=[2, 4]))
    rows = table if ids is None else model.Gather([table, model.net.Const(ids, dtype=np.int32)])
    model.AddGradientOperators([model.SumElements(rows, "loss")])
    build(model, 1.0, **settings)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, steps)
    return workspace.FetchBlob(table)


@pytest.mark.parametrize("ids", [[1, 1, 1, 1], [[1, 1], [1, 1]]])
@pytest.mark.parametrize(("limit", "step"), [(2.0, 1), (np.inf, 4)])
def test_clipping_adds_up_the_rows_of_a_repeated_index(ids, limit, step):
    table = _table_after(ids, 1, optimizer.build_sgd, max_gradient_norm=limit)
    np.testing.assert_allclose(table, [[0] * 4, [-step] * 4], 1e-6)


@pytest.mark.parametrize(("ids", "by_row"), [(None, False), ([0, 1], True)])
def test_every_form_of_adam_is_rectified_as_the_sparse_one_is(ids, by_row):
    sparse = _table_after([0, 1], 10, optimizer.build_adam, enableRAdam=True)
    table = _table_after(ids, 10, optimizer.build_adam, enableRAdam=True, rowWise=by_row)
    np.testing.assert_allclose(table, sparse, 1e-5)
    assert table.min() > -4  # Four steps by the momentum alone, and then small ones.


def test_sgd_ignores_weight_decay_as_caffe2_does(caplog):
    assert (_table_after(None, 3, optimizer.build_sgd, weight_decay=0.5) == -3).all()
    assert "SGD ignores weight_decay: call add_weight_decay" in caplog.text


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (optimizer.build_adam, "weight_decay", 0.5),
        (optimizer.build_yellowfin, "weight_decay", 0.5),
        (optimizer.build_yellowfin, "policy", "step"),
        (optimizer.build_yellowfin, "gamma", 0.5),
    ],
)
def test_other_optimizers_refuse_what_they_would_ignore(build, name, value):
    with pytest.raises(ValueError, match=f"no {name}"):
        _table_after(None, 1, build, **{name: value})


def test_each_name_scope_decays_only_its_own_weights():
    model, x, losses = model_helper.ModelHelper("towers"), core.BlobReference("x"), []
    for tower in "ab":
        with core.NameScope(tower):
            losses.append(brew.fc(model, x, "y", 1, 1, ("ConstantFill", {"value": 3.0})))
    model.AddGradientOperators(losses)
    for tower, decay in ("a", 1.0), ("b", 2.0):
        with core.NameScope(tower):
            brew.add_weight_decay(model, decay)
    workspace.FeedBlob(x, np.float32([[0]]))
    workspace.RunNetOnce(model.GetCompleteNet())
    assert workspace.FetchBlobs(["a/y_w_grad", "b/y_w_grad"]) == [3, 6]


def test_many_repeated_indices_are_applied_in_turn():
    ids = np.random.default_rng(0).integers(0, 100, 20000)
    w, m, grad = floats(100, 24), np.zeros((100, 24), np.float32), floats(20000, 24)
    workspace.blobs.update(w=w, m=m, g=grad, ids=ids, lr=np.float32([0.1]))
    names = ["g", "m", "lr", "w", "ids"], ["g", "m", "w"]
    workspace.RunOperatorOnce(core.CreateOperator("SparseMomentumSGDUpdate", *names, momentum=0.5))
    for place, row in enumerate(ids):
        grad[place] = m[row] = 0.5 * m[row] + 0.1 * grad[place]
        w[row] -= m[row]
    for name, expected in ("w", w), ("m", m), ("g", grad):
        np.testing.assert_allclose(workspace.FetchBlob(name), expected, atol=1e-5)


def test_a_fused_weighted_step_is_the_gradient_and_then_the_step():
    given = {"w": floats(5, 3), "h": np.ones((5, 3), np.float32), "weights": floats(4)}
    given |= {"ids": np.int64([1, 3, 1, 0]), "dy": floats(2, 3), "lr": np.float32([-0.5])}
    workspace.blobs.update(given | {"lengths": np.int32([1, 3])})
    kind = "SparseAdagradFusedWithSparseLengthsWeightedSumGradient"
    workspace.RunOperatorOnce(core.CreateOperator(kind, [*given, "lengths"], ["w", "h", "slopes"]))
    w, h, weights, ids, dy, _ = given.values()
    rows = dy[[0, 1, 1, 1]]
    np.testing.assert_allclose(workspace.FetchBlob("slopes"), (rows * w[ids]).sum(1), atol=1e-6)
    for row, grad in zip(ids, rows * weights[:, None], strict=True):
        h[row] += grad**2
        w[row] -= 0.5 * grad / (np.sqrt(h[row]) + 1e-5)
    np.testing.assert_allclose(workspace.FetchBlob("w"), w, atol=1e-6)


def test_a_residual_stack_has_the_right_gradient():
    model = model_helper.ModelHelper()
    cells = [rnn_cell.LSTMCell(3, 3, 0.0, False, name=f"cell{n}") for n in range(3)]
    stack = rnn_cell.MultiRNNCell(cells, residual_output_layers=[1, 2], name="stack")
    output, _ = stack.apply_over_sequence(model, "x", "lengths", None, [0, 4, 8])
    model.param_init_net.set_rand_seed(0)
    workspace.RunNetOnce(model.param_init_net)
    given = {"x": floats(4, 2, 3), "lengths": np.int32([4, 2])}
    NetGradientChecker.Check(model.net, [output], given, "x", step_size=1e-2, threshold=2e-4)


def summing_net(forward_only=False):
    """The state gains a row of `table`, times the input, at each step."""
    net, step = core.Net("outer"), core.Net("step")
    row, before = step.AddExternalInput("row", "before")
    after = step.Add([before, step.Mul([row, step.Gather(["table", "ids"], "picked")])], "after")
    links = [(row, "x")], [(before, "first")], {before: after}
    outputs = recurrent.recurrent_net(
        net, step, *links, scope="sum", outputs_with_grads=[0, 1], forward_only=forward_only
    )
    given = {"x": floats(3, 2, 4), "first": floats(4), "table": floats(5, 4)}
    return net, outputs, given | {"ids": np.int32([[4, 4]])}


@pytest.mark.parametrize("shape", [(4,), (2, 4), (1, 2, 4)])
@pytest.mark.parametrize("name", ["x", "first", "table"])
@pytest.mark.parametrize("loss", [0, 1])
def test_any_step_net_has_the_right_gradients(shape, name, loss):
    net, outputs, given = summing_net()
    given["first"] = floats(*shape)
    NetGradientChecker.Check(net, [outputs[loss]], given, name, step_size=1e-2, threshold=1e-3)


def test_an_empty_sequence_passes_the_state_and_its_gradient():
    net, (_, last), given = summing_net()
    grads = net.AddGradientOperators([last])
    workspace.blobs.update(given | {"x": floats(0, 2, 4)})
    workspace.RunNetOnce(net)
    np.testing.assert_array_equal(workspace.FetchBlob(last), [[given["first"]] * 2])
    assert workspace.FetchBlob(grads["first"]).tolist() == [2] * 4
    assert not workspace.FetchBlob(grads["table"]).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": floats(3, 4)}, "the batch has 2 items"),
        ({"first": floats(1, 1, 2, 4)}, "must be a tensor of 1 axes or more, up to 3"),
        ({"ids": np.int32([[0, 5]])}, "at step 0: Gather"),
        ({"first": floats(1)}, "'after' is float32"),
    ],
)
def test_a_bad_run_is_explained_and_the_next_works(change, message):
    net, (_, last), given = summing_net()
    workspace.blobs.update(given | change)
    workspace.CreateNet(net)
    with pytest.raises(RuntimeError, match=message):
        workspace.RunNet(net)
    workspace.blobs.update(given)
    workspace.RunNet(net)
    expected = given["first"] + given["x"].sum(0) * given["table"][4]
    np.testing.assert_allclose(workspace.FetchBlob(last)[0], expected, atol=1e-6)
    assert b"rnn_row2" in recurrent.retrieve_step_blobs(net)
    np.testing.assert_array_equal(workspace.FetchBlob("rnn_row2"), given["x"][2:])


def test_a_recurrence_that_keeps_no_steps_has_no_gradient():
    net, outputs, _ = summing_net(forward_only=True)
    with pytest.raises(RuntimeError, match="forward_only"):
        net.AddGradientOperators([outputs[0]])


def test_a_sequence_of_strings_has_no_gradient():
    net, step = core.Net("outer"), core.Net("step")
    row, before = step.AddExternalInput("row", "before")
    links = [(row, "words")], [(before, "first")], {before: step.Tanh(before)}
    net.AddGradientOperators(recurrent.recurrent_net(net, step, *links)[:1])
    workspace.blobs.update(words=np.array([["a"]], object), first=floats(2))
    with pytest.raises(RuntimeError, match="strings have no gradient"):
        workspace.RunNetOnce(net)


def test_a_clone_renames_within_the_step_net():
    net, (_, last), given = summing_net()
    workspace.blobs.update({f"my_{name}": value for name, value in given.items()})
    workspace.RunNetOnce(net.Clone("clone", {name: f"my_{name}" for name in given}))
    assert workspace.FetchBlob(last).shape == (1, 2, 4)


@pytest.mark.parametrize("drop_states", [False, True])
def test_a_basic_rnn_with_lengths_trains_and_unrolls(drop_states):
    given, nets, outputs = {"x": floats(3, 2, 4), "h": floats(1, 2, 5)}, [], []
    given["lengths"] = np.int32([3, 1])
    for steps in None, 3:
        model = model_helper.ModelHelper()
        options = {
            "activation": "tanh",
            "drop_states": drop_states,
            "static_rnn_unroll_size": steps,
        }
        outputs.append(rnn_cell.BasicRNN(model, "x", "lengths", ["h"], 4, 5, "rnn", **options))
        workspace.RunNetOnce(model.param_init_net)
        nets.append(model.net)
        assert len(model.params) == 4
    NetGradientChecker.Check(nets[0], outputs[0][:1], given, "x", step_size=1e-2, threshold=2e-3)
    NetGradientChecker.CompareNets(nets, outputs, [0], [*model.params, "h"], given, 1e-5)


GROWTH = """
import gc, sys, tracemalloc
import demitasse.caffe2
demitasse.caffe2.install()
from tests.formats.caffe2.caffe2_training import TRAININGS, workspace
model, batches = TRAININGS[sys.argv[1]]()
workspace.RunNetOnce(model.param_init_net)
workspace.blobs.update(batches[0])
workspace.CreateNet(model.net)
workspace.RunNet(model.net, 2)
tracemalloc.start()
for steps in 20, 1000:
    workspace.RunNet(model.net, steps)
    gc.collect()
    print(tracemalloc.get_traced_memory()[0])
"""


@pytest.mark.parametrize("name", ["adam", "lstm"])
def test_memory_is_flat_over_a_thousand_steps(name):
    """In a process of its own, as the count would include what the test runner's threads keep."""
    command = [sys.executable, "-c", GROWTH, name]
    ended = subprocess.run(command, cwd=RECORDING.parents[3], capture_output=True, check=True)
    before, after = map(int, ended.stdout.split())
    assert after - before < 16_000


@pytest.mark.parametrize("name", ["adam", "lstm"])
def test_a_reset_frees_the_parameters_at_once(name):
    model, batches = TRAININGS[name]()
    workspace.RunNetOnce(model.param_init_net)
    workspace.blobs.update(batches[0])
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, 2)
    arrays = [weakref.ref(workspace.C.Workspace.current.blob(x).value) for x in model.params]
    workspace.ResetWorkspace()
    assert [array() is None for array in arrays] == [True] * len(model.params)


def test_a_parameter_can_have_its_own_optimizer_and_the_rate_can_be_injected():
    model = model_helper.ModelHelper()
    with UseOptimizer({"BIAS": optimizer.SgdOptimizer(0.25)}):
        model.AddGradientOperators([brew.fc(model, "x", "y", 1, 1, ("ConstantFill", {}))])
    optimizer.build_sgd(model, 1.0, allow_lr_injection=True)
    workspace.RunNetOnce(model.param_init_net)
    optimizer.set_lr_injection(3)
    workspace.FeedBlob("x", np.float32([[2]]))
    workspace.RunNetOnce(model.net)
    assert [workspace.FetchBlob(name).item() for name in ("y_w", "y_b")] == [-6, -0.25]
    assert workspace.FetchBlob("optimizer_iteration").tolist() == [1]


def test_an_exported_model_predicts_the_same():
    model = cnn.CNNModelHelper("NHWC")
    model.Softmax(model.FC(model.Conv("x", "conv", 2, 3, 2), "scores", 12, 4), "odds")
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("x", x := floats(5, 3, 3, 2))
    workspace.RunNetOnce(model.net)
    nets = mobile_exporter.Export(workspace, model.net, model.params)
    (odds,) = workspace.Predictor(*(net.SerializeToString() for net in nets)).run([x])
    np.testing.assert_array_equal(odds, workspace.FetchBlob("odds"))
