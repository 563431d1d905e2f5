"""Where a pair of nets gets each blob from, in a `Predictor` and through `load`."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace
from caffe2.python.predictor import mobile_exporter

import demitasse as dm
from demitasse.caffe2 import register_operator
from demitasse.runtime import counters

TABLE = np.float32([[1, 2], [3, 4], [5, 6]])


def one(value):
    return np.float32([value])


def filling(**arrays):
    init = core.Net("init")
    for name, array in arrays.items():
        init.Const(array, name, array.dtype)
    return init.Proto()


def net_of(ops, inputs):
    ops = [
        core.CreateOperator(kind, read.split(), out, **dict(more)) for kind, read, out, *more in ops
    ]
    return caffe2_pb2.NetDef(op=ops, external_input=inputs.split(), external_output=ops[-1].output)


@pytest.fixture(params=["compiled", "plain"])
def adder(request):
    """Makes a predictor of `a + b`."""

    def make(init=None, out="y"):
        net = net_of([("Add", "a b", out)], "a b")
        if request.param == "plain":
            net.op.append(core.CreateOperator("Print", out, []))
        predictor = workspace.Predictor(init or filling(), net)
        assert (predictor._model is None) == (request.param == "plain")
        return lambda inputs: predictor.run(inputs)[0].item()

    return make


@pytest.mark.parametrize("out", ["y", "b"])
def test_a_missing_input_is_not_taken_from_an_earlier_call(adder, out):
    run = adder(out=out)
    for partial in {"a": one(1)}, [one(1)]:
        assert run([one(1), one(100)]) == 101
        with pytest.raises(dm.Error, match="no array was given for the input 'b'"):
            run(partial)


def test_a_call_that_fails_leaves_nothing(adder):
    run = adder()
    for bad in {"b": one(100), "a": object()}, {"b": np.ones(2, "f"), "a": np.ones(3, "f")}:
        with pytest.raises(dm.Error):
            run(bad)
        with pytest.raises(dm.Error, match="the input 'b'"):
            run([one(1)])


def test_a_weight_is_overridden_for_one_call(adder):
    init = filling(b=one(7))
    init.op.append(core.CreateOperator("Alias", "b", "same"))
    run = adder(init)
    with ThreadPoolExecutor(3) as pool:
        calls = [[one(n), one(100)][: 1 + n % 2] for n in range(60)]
        assert list(pool.map(run, calls)) == [n + [7, 100][n % 2] for n in range(60)]


def test_the_placeholder_of_an_exported_input_is_no_default():
    nets = mobile_exporter.Export(workspace, net_of([("Add", "a b", "y")], "a b"), [])
    with pytest.raises(dm.Error, match="the input 'b'"):
        workspace.Predictor(*nets).run([one(1)])


def test_state_is_kept_until_a_call_gives_its_own(adder):
    run = adder(filling(b=one(0)), "b")
    assert [run([one(2)]) for _ in range(3)] == [2, 4, 6]
    assert run([one(2), one(10)]) == 12
    with pytest.raises(dm.Error, match="the input 'b'"):
        run([one(2)])


def test_the_workspace_supplies_what_the_init_net_leaves_out(adder):
    workspace.blobs.update(a=one(-1), b=one(2), y=one(-1))
    run = adder()
    assert run([one(1)]) == 3
    workspace.FeedBlob("b", one(5))
    assert [run([one(1)]), run([one(1), one(100)]), run([one(1)])] == [6, 101, 6]
    assert workspace.FetchBlobs(["a", "b", "y"]) == [-1, 5, -1]
    workspace.ResetWorkspace()
    assert run([one(1)]) == 6


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_weight_written_in_the_workspace_replaces_the_init_nets(adder, is_trained):
    workspace.blobs.update(b=one(2), one=one(1), at=np.int32([0]))
    run = adder(filling(b=one(7)))
    with workspace.WorkspaceGuard("apart"):
        apart = adder(filling(b=one(7)))
    assert run([one(1)]) == 8
    for total in 3, 4:
        if is_trained:
            inputs = ["b", "one", "at", "one", "one"]
            workspace.RunOperatorOnce(core.CreateOperator("ScatterWeightedSum", inputs, "b"))
        else:
            workspace.FeedBlob("b", one(total))
        assert [run([one(1)]), apart([one(1)])] == [total + 1, 8]


def test_state_in_the_workspace_is_updated_there(adder):
    workspace.FeedBlob("b", one(1))
    run = adder(out="b")
    assert [run([one(2)]), run([one(2), one(100)]), run([one(2)])] == [3, 102, 5]
    assert workspace.FetchBlob("b") == 5


def test_an_init_net_reads_the_workspace_and_does_not_change_it(adder):
    workspace.FeedBlob("b", one(3))
    squared, seven = adder(net_of([("Sqr", "b", "b")], "b")), adder(filling(b=one(7)))
    assert [squared([one(1)]), seven([one(1)]), workspace.FetchBlob("b")] == [10, 8, 3]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_get_the_inputs_of_a_call_under_way():
    arrived, done, parent = threading.Event(), threading.Event(), os.getpid()

    def stalling(x):
        arrived.set()
        done.wait(60 * (os.getpid() == parent))
        return x

    register_operator("TestStall", stalling, replace=True)
    predictor = workspace.Predictor(filling(), net_of([("TestStall", "x", "y")], "x"))
    (thread := threading.Thread(target=predictor.run, args=[[one(1)]])).start()
    arrived.wait(60)
    if not (child := os.fork()):
        try:
            predictor.run([])
        except dm.Error:
            os._exit(0)
        finally:
            os._exit(1)
    done.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0


# Loaded nets


def loaded(folder, net, init, name="init_net.pb"):
    (folder / "predict_net.pb").write_bytes(net.SerializeToString())
    (folder / name).write_bytes(init if isinstance(init, bytes) else init.SerializeToString())
    return dm.load(folder)


GATHER, BAGS = ("Gather", "table ids", "rows"), ("SparseLengthsSum", "table ids lengths", "rows")
DENSE = [("FC", "x w b", "dense"), ("Add", "dense rows", "y")]
SAMPLES = {"table": TABLE, "ids": np.int32([0, 1]), "lengths": np.int32([1, 1])}
SAMPLES |= {"x": TABLE[:2], "w": TABLE[:2], "b": TABLE[0]}


@pytest.mark.parametrize(
    ("ops", "declared", "absent", "inputs"),
    [
        ([GATHER], "ids table", "", "ids"),
        ([GATHER], "table ids", "", "ids"),
        ([GATHER], "", "", "ids"),
        ([GATHER], "table ids", "table", "table"),
        ([(*GATHER, ("axis", 1))], "", "", "table"),
        ([BAGS, ("Mul", "b rows", "y")], "", "", "ids lengths"),
        ([BAGS], "", "ids", "ids"),
        ([BAGS, *DENSE], "", "", "x ids lengths"),
        ([BAGS, *DENSE], "", "x", "x ids lengths"),
        ([GATHER, *DENSE], "x ids table w b", "x", "x ids"),
        ([GATHER, *DENSE], "x table ids w b", "x", "x"),
        ([GATHER, *DENSE], "x table ids w b", "", "x"),
        ([("MatMul", "w x", "y")], "x w", "", "x"),
    ],
)
def test_inputs_are_told_from_weights_beside_samples(tmp_path, ops, declared, absent, inputs):
    init = filling(**{name: x for name, x in SAMPLES.items() if name != absent})
    assert list(loaded(tmp_path, net_of(ops, declared), init).inputs) == inputs.split()


def test_given_ids_replace_the_sample(tmp_path):
    model = loaded(tmp_path, net_of([GATHER], "table ids"), filling(**SAMPLES))
    assert model.run({"ids": np.int32([2])})["rows"].tolist() == [[5, 6]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("init_net.pb", b""),
        ("init_net.pb", caffe2_pb2.NetDef(name="init").SerializeToString()),
        ("init_net.pbtxt", b'# Nothing to fill.\nname: "init"\n'),
    ],
)
def test_an_init_net_may_have_no_operators(tmp_path, name, content):
    (tmp_path / "other_init.pb").write_bytes(filling(a=one(9)).SerializeToString())
    whole = loaded(tmp_path, net_of([("Sub", "a b", "y")], "a b"), content, name)
    net = tmp_path / "predict_net.pb"
    for model in whole, dm.load(net), dm.load(net, tmp_path / name):
        assert list(model.inputs) == ["a", "b"]
        assert model.run({"a": one(5), "b": one(2)})["y"] == 3
    with pytest.raises(dm.Error, match=r"is empty|has no operators"):
        dm.load(tmp_path / name)


def test_an_empty_file_does_not_pass_for_weights_or_a_predict_net(tmp_path):
    with pytest.raises(dm.Error, match=r"weight 'w', 'b' is missing from .*init_net\.pb"):
        loaded(tmp_path, net_of(DENSE[:1], ""), b"")
    with pytest.raises(dm.Error, match=r"predict_net\.pb is empty"):
        loaded(tmp_path, caffe2_pb2.NetDef(), filling(w=TABLE))


def test_a_comment_ends_at_a_carriage_return(tmp_path):
    text = b'op { type: "Relu" input: "x" output: "y" }\r# Then:\r'
    text += b'op { type: "Sqr" input: "y" output: "z" }'
    (path := tmp_path / "net.pbtxt").write_bytes(text)
    assert dm.load(path).run({"x": one(3)}) == {"z": 9}


def test_a_text_net_in_a_code_page_is_refused_with_the_cause(tmp_path):
    (path := tmp_path / "net.pbtxt").write_bytes(b'op { type: "Relu" }\n# caf\xe9\n')
    with pytest.raises(dm.Error, match=r"net\.pbtxt .*line 2 has the byte 0xe9"):
        dm.load(path)


def test_a_net_that_cannot_be_compiled_warns_once_and_is_not_tried_again(caplog):
    """Only a workspace lets the input of a layer differ in dtype from its weights."""
    predictor = workspace.Predictor(
        filling(w=TABLE, b=TABLE[:, 0]), net_of([("FC", "x w b", "y")], "x")
    )
    with pytest.raises(dm.Error, match="rows of 3"):
        predictor.run([np.ones((1, 3), "f")])
    assert not caplog.messages
    assert predictor.run([np.ones((1, 2))])[0].tolist() == [[4, 10, 16]]
    traces = counters.traces
    assert predictor.run([np.ones((1, 2))])[0].tolist() == [[4, 10, 16]]
    assert counters.traces == traces
    (message,) = caplog.messages
    assert "must have the dtype of the weights" in message


def test_an_output_that_no_branch_writes_is_an_error_and_no_earlier_result():
    net, body = core.Net("maybe"), core.Net("body")
    body.Negative("x", "y")
    net.If(["c", "x"], ["y"], then_net=body.Proto())
    net.Proto().external_output.append("y")
    predictor = workspace.Predictor(core.Net("init").Proto(), net.Proto())
    for _ in range(2):
        assert predictor.run({"c": np.array(True), "x": np.float32([1])})[0].tolist() == [-1]
        with pytest.raises(dm.Error, match="'y'"):
            predictor.run({"c": np.array(False), "x": np.float32([2])})
