"""Exported predictors, models of the zoo, drawings, and the error for a missing module."""

import base64
import io
import json
import sys
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
from caffe2.python import core, net_drawer, visualize, workspace
from caffe2.python.predictor import mobile_exporter
from caffe2.python.predictor import predictor_exporter as exporter
from PIL import Image

#: What Caffe2 wrote for the model of `exported`, compressed.
THEIRS = (
    "eNqNkE1PwkAQhncLmDoQUpvWRBIPxXAhmuDRXrSli2nCR1OXg142lTbYZNMSWizcvOpP8Ve61I8EwsHDHmbmyc7zThMh"
    "9IkRMowRoRYbE8ocMoDmbq3Wszw0zSxfxsm8/VGBM9A8y7cEQ/wHZg8nNqOPHlFxAToo7tib0p32Gk7hZDKl+/2N+o5B"
    "93ziuH3K3LFLy5XlcAGNxTIK41l+FSdxrl6Kb1qo3einSZYHST6IOe8eQy17CRZRT+o2oPYa8FWki0hoS2/+TZt4bQqX"
    "ArR74WYN90wY1Oc8fQ74t4gBmmH8OE985tg+sRzii/BiYXWYBqF5EDjctXGh3oDye4O/pR2Qs1nAo5BdqwqICwqujFQZ"
    "rXgpXNh4UxX2XfGKi05vSxzRKMnSZetclhTckhF6uxXTuy0syeipKiNFWqMvwSh54Q=="
)


def scaling_net():
    workspace.FeedBlob("w", np.float32([1, 2]))
    (net := core.Net("scaled")).Mul(["x", "w"], "y")
    return net


def exported(path, kind="minidb"):
    meta = exporter.PredictorExportMeta(scaling_net(), ["w"], ["x"], ["y"], {"x": [2], "y": [2]})
    exporter.save_to_db(kind, path, meta)


def theirs(path):
    path.write_bytes(zlib.decompress(base64.b64decode(THEIRS)))


@pytest.mark.parametrize("kind", ["minidb", "lmdb", "theirs"])
def test_an_exported_model_predicts(tmp_path, kind):
    path = tmp_path / "model"
    theirs(path) if kind == "theirs" else exported(path, kind)
    workspace.ResetWorkspace()
    with core.NameScope("outer"):
        net = exporter.prepare_prediction_net(path, kind.replace("theirs", "minidb"))
    workspace.FeedBlob("x", np.float32([3, 4]))
    workspace.RunNet(net)
    assert workspace.FetchBlob("y").tolist() == [3, 8]


def test_our_description_is_caffe2s(tmp_path):
    found = []
    for make in exported, theirs:
        make(tmp_path / "model")
        found.append(exporter.load_from_db(tmp_path / "model", "minidb"))
        for entry in found[-1].nets:  # Names are numbered, and Caffe2 lists its reader twice.
            entry.value.ClearField("name")
            entry.value.external_input[:] = list(dict.fromkeys(entry.value.external_input))
    assert found[0] == found[1]


@pytest.mark.parametrize("make", [exported, theirs])
def test_a_cut_model_names_its_file_and_record(tmp_path, make):
    make(path := tmp_path / "model")
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(RuntimeError, match=r"model, as minidb: record 1 \(b'w#%0'\) is cut"):
        exporter.prepare_prediction_net(path, "minidb")


def test_what_cannot_be_exported_writes_nothing(tmp_path):
    with pytest.raises(RuntimeError, match=r"also inputs or outputs: \['w'\]"):
        exporter.PredictorExportMeta(scaling_net(), ["w"], ["x", "w"], ["y"])
    meta = exporter.PredictorExportMeta(scaling_net(), ["w"], ["x"], ["y"])
    with pytest.raises(RuntimeError, match=r"'x' is no tensor.*shapes"):
        exporter.save_to_db("minidb", tmp_path / "model", meta)
    assert not list(tmp_path.iterdir())


def test_a_zoo_model_is_imported_and_its_python_is_not_run(tmp_path, monkeypatch):
    (folder := tmp_path / "tinynet").mkdir()
    init_net, predict_net = mobile_exporter.Export(workspace, scaling_net(), ["w"])
    (folder / "init_net.pb").write_bytes(init_net.SerializeToString()[:-1])
    (folder / "predict_net.pb").write_bytes(predict_net.SerializeToString())
    (folder / "__init__.py").write_text("raise SystemExit", encoding="utf-8")
    with pytest.raises(ImportError, match="CAFFE2_MODELS"):
        from caffe2.python.models import tinynet
    monkeypatch.setenv("CAFFE2_MODELS", str(tmp_path))
    with pytest.raises(ValueError, match=r"init_net\.pb"):
        from caffe2.python.models import tinynet
    (folder / "init_net.pb").write_bytes(init_net.SerializeToString())
    from caffe2.python.models import tinynet

    del sys.modules[tinynet.__name__], sys.modules["caffe2.python.models"].tinynet
    workspace.ResetWorkspace()
    predictor = workspace.Predictor(tinynet.init_net, tinynet.predict_net)
    assert predictor.run([np.float32([3, 4])])[0].tolist() == [3, 8]


@pytest.mark.parametrize(
    "line",
    ["from caffe2.python import layers", "import caffe2.python.layers.fc", "import caffe2.x"],
)
def test_a_missing_module_says_where_that_is_listed(line):
    with pytest.raises(ModuleNotFoundError, match=r"no module caffe2.*caffe2-compatibility\.md"):
        exec(line)


def diamond():
    net = core.Net("a: net")
    net.Add([net.Relu("x", "a:b"), net.Relu("a:b", "c")], "x")
    return net


def edges(graph):
    return [(edge.get_source(), edge.get_destination()) for edge in graph.get_edges()]


def test_drawings_of_a_net(tmp_path):
    first, second, add = '"Relu (op#0)"', '"Relu (op#1)"', '"Add (op#2)"'
    minimal = net_drawer.GetPydotGraphMinimal
    assert edges(minimal(diamond())) == [(first, second), (first, add), (second, add)]
    assert edges(minimal(diamond(), minimal_dependency=True)) == [(first, second), (second, add)]
    whole = net_drawer.GetPydotGraph(diamond().Proto().op)
    labels = [node.get("label") for node in whole.get_nodes() if node.get("label")]
    assert labels == ['"x"', '"a:b"', '"c"', '"x"']
    net_drawer.GetGraphInJson(diamond(), tmp_path / "graph.json")
    described = json.loads((tmp_path / "graph.json").read_text(encoding="utf-8"))
    names = [node["label"] for node in described["nodes"]]
    pairs = [names[edge["source"]] + ">" + names[edge["target"]] for edge in described["edges"]]
    assert " ".join(pairs) == "x>Relu Relu>a:b a:b>Relu Relu>c a:b>Add c>Add Add>x"
    assert len(edges(whole)) == len(pairs)


def test_a_drawing_of_a_plan_and_one_that_fails():
    plan = core.Plan("plan")
    plan.AddStep(core.execution_step("loop", [diamond(), diamond()], num_iter=3))
    graph = net_drawer.GetPlanGraph(plan)
    assert edges(graph) == [("part0", "part1"), ("part1", "part2")]
    assert graph.get_nodes()[0].get("label") == '"loop\\n3 times"'
    assert [len(ops) for ops in net_drawer.GetOperatorMapForPlan(plan).values()] == [3, 3]
    blank = net_drawer.GetGraphPngSafe(net_drawer.GetPydotGraph, None)
    assert np.asarray(Image.open(io.BytesIO(blank))).tolist() == [[[0, 0, 0, 0]]]


def test_patches_are_shown_on_one_sheet(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", pyplot := Mock())
    patches = np.float32([1, 2, 6]).reshape(3, 1, 1, 1)
    for show, given in (
        (visualize.NCHW.ShowMultiple, patches),
        (visualize.NCHW.ShowChannels, patches[:, 0]),
    ):
        show(given)
        assert pyplot.imshow.call_args.args[0].tolist() == [[1, 3, 2], [3, 3, 3], [6, 3, 3]]
    colours = visualize.NHWC.ShowImages(np.arange(24).reshape(2, 12), ncols=1)
    assert (colours.shape, colours[0, 0, 0], colours[-1, -1, -1]) == ((5, 2, 3), 0, 1)
