"""Workspaces, executors, plans, messages, and starting a program."""

import logging
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, utils, workspace
from google.protobuf import text_format

import demitasse as dm
from demitasse.caffe2 import register_operator
from demitasse.runtime import counters

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def run(kind, inputs, outputs, **arguments):
    workspace.RunOperatorOnce(core.CreateOperator(kind, inputs, outputs, **arguments))


def test_a_script_runs_unchanged(tmp_path):
    (tmp_path / "helper.py").write_text("SIZE = 3", encoding="utf-8")
    (tmp_path / "script.py").write_text(
        "import sys, helper, caffe2.python.workspace\n"
        "from caffe2.python import core\n"
        "op = core.CreateOperator('ConstantFill', [], 'x', shape=[helper.SIZE])\n"
        "caffe2.python.workspace.RunOperatorOnce(op)\n"
        "print(__name__, sys.argv[1:], core.workspace.FetchBlob('x'))\n"
        "sys.exit(4)",
        encoding="utf-8",
    )
    command = [sys.executable, "-m", "demitasse.caffe2"]
    done = subprocess.run(
        [*command, tmp_path / "script.py", "--flag"], capture_output=True, text=True
    )
    assert (done.stdout, done.returncode) == ("__main__ ['--flag'] [0. 0. 0.]\n", 4)
    done = subprocess.run([*command, "absent.py"], capture_output=True, text=True)
    assert (done.stderr, done.returncode) == ("there is no file absent.py\n", 2)


WORKERS = """
import multiprocessing, caffe2
from caffe2.python import workspace

def doubled(number):
    workspace.FeedBlob("x", [number])
    return int(workspace.FetchBlob("x")[0]) * 2

if __name__ == "__main__":
    for method in {"spawn", "forkserver"} & {*multiprocessing.get_all_start_methods()}:
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply_async(doubled, [21]).get(120) == 42
    print("done")
"""


def test_workers_that_start_afresh_find_caffe2(tmp_path):
    (tmp_path / "pooled.py").write_text(WORKERS, encoding="utf-8")
    command = [sys.executable, "-m", "demitasse.caffe2", tmp_path / "pooled.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "done\n", done.stderr[-2000:]


def test_only_what_exists_can_be_imported():
    import demitasse.caffe2.python.core as ours

    assert core is ours
    for name in "caffe2.python.absent", "caffe2.runtime":
        with pytest.raises(ModuleNotFoundError):
            __import__(name)


def test_messages():
    text = 'op { type: "Relu" arg { name: "a" floats: 1.5 } device_option { device_type: 1 } }'
    net = text_format.Parse(text, caffe2_pb2.NetDef())
    assert net.SerializeToString() == b'\x12\x14"\x04Relu*\x08\n\x01a-\x00\x00\xc0?2\x02\x08\x01'
    assert pickle.loads(pickle.dumps(net)) == net == utils.TryReadProtoWithClass(type(net), text)
    assert caffe2_pb2.TensorProto.DataType.Name(caffe2_pb2.TensorProto().data_type) == "FLOAT"


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "i8", "f2", "f4", ">f8", "U"])
def test_blobs_are_copies_that_survive_serialization(dtype):
    given = (X - 2).astype(np.int64).astype(dtype).T
    workspace.FeedBlob("x", given)
    expected = given.astype("S").astype(object) if dtype == "U" else given.copy()
    given[:] = workspace.FetchBlob("x")[:] = 1
    workspace.DeserializeBlob("y", workspace.SerializeBlob("x"))
    assert workspace.FetchBlob("y").tolist() == expected.tolist()
    assert workspace.FetchBlob("y").dtype == expected.dtype.newbyteorder("=")


def test_blobs_of_other_objects():
    workspace.FeedBlob("text", "é")
    run("CreateMutex", [], "mutex")
    assert workspace.FetchBlobs(["text", "mutex"]) == ["é".encode(), b"mutex, a lock"]
    with pytest.raises(RuntimeError, match=r"x must be a tensor\n  x: blob 'mutex', a lock"):
        run("Relu", "mutex", "y")
    for refused in (
        lambda: workspace.FeedBlob("z", [1j]),
        lambda: workspace.DeserializeBlob("z", b"?"),
    ):
        with pytest.raises(RuntimeError, match="the blob 'z'"):
            refused()
    assert "z" not in workspace.blobs


def test_named_and_child_workspaces():
    workspace.FeedBlob("x", X)
    with workspace.WorkspaceGuard("other"):
        assert (workspace.CurrentWorkspace(), workspace.Blobs()) == ("other", [])
    with pytest.raises(RuntimeError, match="workspace 'absent' does not exist"):
        workspace.SwitchWorkspace("absent")
    child = workspace.C.Workspace(workspace.C.Workspace.current)
    child.run(core.CreateOperator("Scale", "x", "x", scale=2.0))
    child.run(core.CreateOperator("Copy", "x", "own"))
    assert (workspace.Blobs(), sorted(child.blobs)) == (["x"], ["own", "x"])
    assert workspace.FetchBlob("x").tolist() == (2 * X).tolist()


def test_an_alias_shares_memory_until_its_size_changes():
    workspace.FeedBlob("x", X)
    run("Alias", "x", "y")
    run("Negative", "x", "x")
    assert workspace.FetchBlob("y").tolist() == (-X).tolist()
    workspace.FeedBlob("x", X[0])
    assert workspace.FetchBlob("y").shape == X.shape


def test_errors_name_the_operator_its_place_and_its_blobs():
    net = core.Net("lookup")
    net.SparseLengthsSum([net.Relu("table", "rows"), "ids", "lengths"], "bags")
    workspace.blobs.update(table=X, ids=np.array([0, 1]), lengths=np.array([2]))
    workspace.CreateNet(net)
    workspace.RunNet(net)
    workspace.FeedBlob("ids", np.array([0, 2]))
    with pytest.raises(RuntimeError) as caught:
        workspace.RunNet(net)
    assert isinstance(caught.value, dm.Error)
    assert str(caught.value).splitlines()[:3] == [
        f"SparseLengthsSum, operator 1 of net '{net}': indices[1] is 2, but data has 2 rows",
        "  data: blob 'rows', float32 (2, 3)",
        "  indices: blob 'ids', int64 (2,)",
    ]
    assert workspace.RunNet(net, allow_fail=True) is False
    assert workspace.FetchBlob("bags").tolist() == [[3, 5, 7]]
    workspace.FeedBlob("ids", np.array([0, 0]))
    assert workspace.RunNet(net)
    assert workspace.FetchBlob("bags").tolist() == [[0, 2, 4]]


def test_a_net_that_cannot_be_created_says_why_and_changes_nothing():
    ops = [core.CreateOperator(kind, "x", "y") for kind in ("Relu", "Sofmax", "Quux", "Quux")]
    with pytest.raises(
        RuntimeError, match=r"Sofmax \(did you mean Softmax.*1\n  Quux: operator 2 and 1 more"
    ):
        workspace.CreateNet(caffe2_pb2.NetDef(name="n", op=ops))
    with pytest.raises(RuntimeError, match="the input blob 'x' does not exist"):
        workspace.CreateNet(caffe2_pb2.NetDef(name="n", op=ops[:1]))
    with pytest.raises(AttributeError, match="did you mean Relu"):
        core.Net("n").relu  # noqa: B018
    assert workspace.Blobs() == workspace.Nets() == []


def test_an_operator_is_prepared_once_for_each_shape():
    before = counters.traces
    net = core.Net("once")
    net.Reshape(["x", "shape"], ["y", "old"], engine="CUDNN")
    workspace.CreateNet(net, input_blobs=["x", "shape"])
    for x, shape in [(X, [3, 2])] * 3 + [(X, [1, 6])] * 3 + [(X.T, [1, 6]), (X, [1, 6])]:
        workspace.blobs.update(x=x, shape=shape)
        workspace.RunNet(net)
        assert workspace.FetchBlob("y").tolist() == x.reshape(shape).tolist()
    assert counters.traces - before <= 3


@pytest.mark.parametrize("kind", ["dag", "async_scheduling"])
def test_dag_gives_the_bits_of_simple(kind):
    rng, net, names = np.random.default_rng(0), core.Net("random"), list("abcdef")
    for _ in range(60):
        step = rng.choice(["Sub", "MatMul", "Sum"])
        net.Tanh(getattr(net, step)(list(rng.choice(names, 2)), 1), str(rng.choice(names)))
    found = []
    for net.Proto().type in "simple", kind:
        net.Proto().num_workers = 4
        workspace.blobs.update(
            zip(names, np.random.default_rng(1).normal(size=(6, 200, 200)), strict=True)
        )
        workspace.CreateNet(net, overwrite=True)
        workspace.RunNet(net, 3)
        found.append(np.stack(workspace.FetchBlobs(names)).tobytes())
    assert found[0] == found[1]


def test_dag_runs_independent_operators_at_once_and_raises_the_first_error():
    barrier = threading.Barrier(2, timeout=60)
    register_operator("TestMeet", lambda x: x + 0 * barrier.wait(), replace=True)
    net = core.Net("together")
    net.Proto().type = "dag"
    net.Sum([net.TestMeet("x"), net.TestMeet("x")], "y")
    workspace.FeedBlob("x", X)
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("y").tolist() == (2 * X).tolist()
    net.Squeeze("y", 1, dims=[0])
    net.Squeeze("x", 1, dims=[1])
    with pytest.raises(RuntimeError, match="Squeeze, operator 3 "):
        workspace.RunNetOnce(net)


def counting(name):
    net = core.Net(name)
    workspace.FeedBlob(name, 0)
    net.Add([name, net.Const(1, dtype=np.int64)], name)
    return net


def test_plans():
    first, second, report = counting("first"), counting("second"), counting("report")
    stop = first.GE(["first", first.Const(3, dtype=np.int64)], "stop")
    loop = core.execution_step("loop", [first, second], should_stop_blob=stop)
    beside = core.execution_step("beside", counting("third"), num_iter=4, create_workspace=True)
    options = {"report_net": report, "report_interval": 1000, "concurrent_substeps": True}
    workspace.RunPlan(core.execution_step("both", [loop, beside], **options))
    assert workspace.FetchBlobs(["first", "second", "third", "report"]) == [3, 2, 4, 1]
    assert not any(name.startswith(f"{beside.Nets()[0]}/") for name in workspace.Blobs())


def test_a_failing_step_stops_those_beside_it():
    register_operator("TestNap", lambda: time.sleep(0.001), inputs=[], outputs=[], replace=True)
    endless, failing = core.Net("endless"), core.Net("failing")
    endless.TestNap([], [])
    failing.NanCheck(failing.Const(np.nan))
    forever = core.execution_step("forever", endless, should_stop_blob=core.BlobReference("never"))
    with pytest.raises(RuntimeError, match="NanCheck"):
        workspace.RunPlan(core.execution_step("both", [forever, failing], concurrent_substeps=True))


def test_predictor():
    model = model_helper.ModelHelper("predictor")
    brew.fc(model, "x", "y", 3, 1, weight_init=("ConstantFill", {"value": 1.0}))
    model.AddGradientOperators([model.AveragedLoss("y", "loss")])
    net, parameters = model_helper.ExtractPredictorNet(model.Proto(), ["x"], ["y"])
    predictor = workspace.Predictor(model.InitProto().SerializeToString(), net)
    assert (parameters, predictor.run([X])[0].tolist()) == (["y_w", "y_b"], [[3], [12]])
    assert predictor.run({"x": X[:1]})[0].tolist() == [[3]]
    assert workspace.Blobs() == []


def test_inference_needs_no_values_and_follows_constants():
    model = model_helper.ModelHelper("inference")
    x = brew.conv(model, "x", "conv", 3, 4, 3)
    flat, _ = model.Reshape(brew.concat(model, [x, x], "joined"), ["flat", "old"], shape=[0, -1])
    model.AddGradientOperators([flat])
    model.Unique(model.FlattenToVec(flat), "unknown")
    nets = [model.param_init_net, model.net]
    shapes, types = workspace.InferShapesAndTypes(nets, {"x": [2**30, 3, 5, 5]})
    assert (shapes["flat"], shapes["conv_w_grad"]) == ([2**30, 72], [4, 3, 3, 3])
    assert (types["old"], "unknown" in shapes) == (core.DataType.INT64, False)


@pytest.mark.parametrize(
    ("table", "index", "read"), [("f4", "i4", 692), ("f4", "i8", 732), ("f2", "i4", 372)]
)
def test_costs_count_true_bytes(table, index, read):
    workspace.blobs.update(t=np.ones((100, 16), table), i=np.ones(10, index), n=np.int32([3, 3, 4]))
    op = core.CreateOperator("SparseLengthsSum", ["t", "i", "n"], "y")
    assert workspace.GetOperatorCost(op, op.input) == (160, 192, read)
    op = core.CreateOperator("Gather", ["t", "i"], "y", wrap_indices=0)
    assert workspace.GetOperatorCost(op, op.input) == (0, 160 * int(table[1]), read - 12)


def test_the_cost_of_a_layer():
    workspace.blobs.update(x=X, w=np.ones((4, 3), "f"), b=np.ones(4, "f"))
    op = core.CreateOperator("FC", ["x", "w", "b"], "y")
    assert workspace.GetOperatorCost(op, op.input) == (2 * 4 * (2 * 3 + 1), 32, 24 + 48 + 16)


def test_the_log_level_is_pythons():
    log = logging.getLogger("demitasse.caffe2")
    try:
        for level, expected in (-1, logging.DEBUG), (0, logging.INFO), (2, logging.ERROR):
            workspace.GlobalInit(["caffe2", f"--caffe2_log_level={level}", "--other"])
            assert log.level == expected
    finally:
        log.setLevel(logging.NOTSET)


@pytest.mark.usefixtures("plain_allocations")
def test_large_results_take_over_memory_only_once_nothing_views_it():
    net, seen = core.Net("large"), set()
    net.Scale("x", "x", scale=2.0)
    workspace.FeedBlob("x", np.ones(2**21, np.float32))
    workspace.CreateNet(net)
    workspace.RunNet(net)
    blob = workspace.C.Workspace.current.blobs["x"]
    view = blob.value[5:7]
    for _ in range(40):
        workspace.RunNet(net)
        seen.add(blob.value.ctypes.data)
    assert (view.tolist(), blob.value[0]) == ([2, 2], 2.0**41)
    assert len(seen) <= 9


@pytest.mark.parametrize(("kind", "options"), [("Conv", {"kernel": 1}), ("Sum", {})])
def test_a_blob_that_holds_nothing_is_no_absent_input(kind, options):
    workspace.FeedBlob("x", np.ones((1, 1, 1, 1), np.float32))
    workspace.CreateBlob("empty")
    with pytest.raises(RuntimeError, match="must be a tensor"):
        workspace.RunOperatorOnce(core.CreateOperator(kind, ["x", "x", "empty"], "y", **options))
