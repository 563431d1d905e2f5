"""`Model`, with ONNX's edge cases and Caffe2 nets as they are found."""

import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, model_helper, workspace
from google.protobuf import text_format

import demitasse as dm
from demitasse.onnx import backend
from demitasse.runtime.model import MOST_GRAPHS
from tests.formats.onnx.onnx_models import (
    assert_close,
    compiled,
    executables,
    floats,
    parsed,
    saved,
)

LAYER = "g (float[N,3] x) => (float[N,2] y) { t = Gemm(x, w) y = Relu(t) }"
W, IMAGES = floats(3, 2), floats(2, 3, 8, 8)


def test_inputs_outputs_and_inner_values(tmp_path):
    model, x = dm.load(saved(tmp_path, LAYER, w=W)), floats(4, 3)
    assert (model.inputs, model.outputs) == (
        {"x": dm.Spec((None, 3), "f")},
        {"y": dm.Spec((None, 2), "f")},
    )
    assert_close(model.run({"x": x})["y"], np.maximum(x @ W, 0))
    assert_close(model.run({"x": x}, outputs=["t"])["t"], x @ W)
    assert_close(model.run({"x": x, "w": -W}, ["t"])["t"], x @ -W)
    for same in np.asfortranarray(x), x.astype(">f4"), x.tolist():
        assert_close(dm.load(tmp_path).run({"x": same}, ["t"])["t"], x @ W)
    assert model.run({"x": x[:0]})["y"].shape == (0, 2)


def test_threads_share_a_model_which_needs_few_graphs():
    model = compiled(LAYER, w=W)

    def run(rows):
        assert_close(model.run({"x": (x := floats(rows, 3))}, ["t"])["t"], x @ W)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [1 + n * 7 % (MOST_GRAPHS + 5) for n in range(100)] + [*range(1, 30)]))
    assert len(executables(model)) <= 4


def test_a_loop_that_only_resembles_a_bag_stays_a_loop():
    text = """g (float[] t, int64[] i, int64[] o) => (float[] y) {
        s = Slice(o, zero, two) e = Slice(o, %s, four)
        y = Loop(count, yes) <body = b (int64 k, bool go) => (bool go, float[] r) {
            s1 = Gather(s, k) e1 = Gather(e, k) s2 = Unsqueeze(s1, zero) e2 = Unsqueeze(e1, zero)
            some = Slice(i, s2, e2, zero) rows = Gather(t, some)
            r = ReduceSum<keepdims=0>(rows, zero) }> }"""
    weights = {"zero": [0], "two": [2], "four": [4], "count": 2, "yes": True}
    inputs = {"t": W, "i": np.array([0, 1, 2, 2]), "o": np.array([0, 1, 3, 4])}
    y = compiled(text % "two", **weights).run(inputs)["y"]
    assert_close(y, np.stack([W.sum(0), W[1] + 2 * W[2]]))


def test_functions_of_the_model_take_attributes_and_nodes_come_in_any_order():
    model = compiled("""g (float[] x) => (float[] y) {
        y = local.Leak<slope=0.5>(t) t = local.Leak(x) }
        <domain: "local", opset_import: ["" : 18]>
        Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    assert model.run({"x": np.float32([-8, 1])})["y"].tolist() == [-1, 1]


def test_external_data_is_read_at_once(tmp_path):
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(parsed(LAYER, b=floats(5), w=W), tmp_path / "net.onnx", **options)
    model = dm.load(tmp_path / "net.onnx")
    (tmp_path / "weights.bin").write_bytes(b"")
    assert_close(model.run({"x": np.eye(3, dtype="f")}, ["t"])["t"], W)


@pytest.mark.parametrize("name", ["FLOAT16", "BFLOAT16", "DOUBLE", "UINT32", "INT8", "BOOL"])
def test_weights_that_are_listed(name):
    model, code = parsed("g () => (float[] y) { y = Identity(w) }"), getattr(onnx.TensorProto, name)
    model.graph.initializer.append(onnx.helper.make_tensor("w", code, [3, 1], [1, 0, 1]))
    (y,) = backend.run_model(model, [])
    assert (y.dtype, y.tolist()) == (onnx.helper.tensor_dtype_to_np_dtype(code), [[1], [0], [1]])


def test_a_second_process_reads_a_model_without_importing_onnx(tmp_path):
    path = str(saved(tmp_path, LAYER, w=W))
    code = f"import sys, demitasse as dm; print(*dm.load({path!r}).inputs, 'onnx' in sys.modules)"
    options = {"env": os.environ | {"DEMITASSE_CACHE_DIR": str(tmp_path / "cache")}, "text": True}
    printed = [subprocess.check_output([sys.executable, "-c", code], **options) for _ in range(2)]
    assert printed == ["x True\n", "x False\n"]


def test_a_model_loads_when_the_package_is_in_a_zip(tmp_path):
    path, package = str(saved(tmp_path, LAYER, w=W)), Path(dm.__file__).parent
    archive = shutil.make_archive(tmp_path / "app", "zip", package.parent, package.name)
    code = f"import demitasse as dm; print(dm.__file__, *dm.load({path!r}).inputs)"
    options = {"env": os.environ | {"PYTHONPATH": archive}, "text": True}
    origin, name = subprocess.check_output([sys.executable, "-c", code], **options).rsplit(" ", 1)
    assert (origin.startswith(archive), name) == (True, "x\n")


NAN, INF, BIG = math.nan, math.inf, 2**62 + 1
EDGES = [
    ("Erf(a)", [1e-20, 0.12, 0.13, -INF, 30], [math.erf(x) for x in (1e-20, 0.12, 0.13, -9, 9)]),
    ("Round(a)", [0.5, 1.5, -2.5, 0.49999997, 8388609, INF], [0, 2, -2, 0, 8388609, INF]),
    ("Sinh(a)", [1e-20, -89], [1e-20, math.sinh(-89)]),
    ("Sign(a)", [NAN, -3], [NAN, -1]),
    ("Relu(a)", [NAN, -INF], [NAN, 0]),
    ("Softmax<axis=0>(a)", [1e30, -1e30], [1, 0]),
    ("LogSoftmax(a)", [0, 0, -INF], [-math.log(2), -math.log(2), -INF]),
    ("ReduceLogSumExp(a)", [1000, 1000], [1000 + math.log(2)]),
    ("Pow(a, three)", [-2, 0], [-8, 0]),
    ("Pow(a, half)", [-2, 9], [NAN, 3]),
    ("Pow(a, minus)", [-2, 0], [-0.5, INF]),
    ("Equal(a, a)", [NAN, INF], [False, True]),
    ("LessOrEqual(a, half)", [NAN, 0.5, 1], [False, True, False]),
    ("Cast<to=9>(a)", [NAN, -0.0, 1e-40], [True, False, True]),
    ("Abs(a)", np.array([-BIG]), [BIG]),
    ("Greater(a, big)", np.array([BIG + 1, BIG]), [True, False]),
    ("Div(a, two)", np.array([-7, BIG]), [-3, BIG // 2]),
    ("ReduceMean(a)", np.int32([-7, 0]), [-3]),
    ("Add(a, a)", np.uint8([200]), [144]),
    ("Slice(a, far, far, zero, back)", [1, 2, 3], [1]),
    ("Gather(a, back)", np.array(["x", "é"], object), ["é"]),
    ("GlobalLpPool(a)", [[[3, 4]]], [[[5]]]),
    ("LRN<size=2, alpha=2.0, beta=1.0, bias=0.0>(a)", [[[1], [2]]], [[[0.2], [0.5]]]),
]


@pytest.mark.parametrize(("node", "given", "expected"), EDGES, ids=[x[0] for x in EDGES])
def test_edge(node, given, expected):
    weights = {"three": np.float32(3), "half": np.float32(0.5), "minus": np.float32(-1)}
    weights |= {"two": 2, "big": BIG, "far": [-9], "zero": [0], "back": [-1]}
    a = given if isinstance(given, np.ndarray) else np.float32(given)
    y = compiled(f"g (float[] a) => (float[] y) {{ y = {node} }}", **weights).run({"a": a})["y"]
    if y.dtype.kind == "f":
        np.testing.assert_allclose(y, expected, rtol=2e-6)
    else:
        assert y.tolist() == expected


def test_uniform_draws_take_the_shape_and_dtype_of_their_like():
    model = compiled(
        "g (double[] x) => (double[] y) { y = RandomUniformLike<low=2.0, high=3.0>(x) }"
    )
    y = model.run({"x": np.zeros((40, 50))})["y"]
    assert (y.shape, y.dtype) == ((40, 50), np.float64)
    assert 2 <= y.min() < 2.1 < 2.9 < y.max() <= 3


# Caffe2


@pytest.fixture
def pair():
    """An init net, a predict net with nothing declared, and its result by the plain runtime."""
    model = model_helper.ModelHelper("net")
    x = brew.spatial_bn(model, brew.conv(model, "data", "conv", 3, 4, 3), "bn", 4, is_test=True)
    x = brew.dropout(
        model,
        brew.max_pool(model, brew.relu(model, x, x), "pool", kernel=2, stride=2),
        "drop",
        is_test=True,
    )
    brew.softmax(model, brew.fc(model, x, "fc", 36, 5), "prob")
    workspace.RunNetOnce(model.param_init_net)
    init = core.Net("init")
    for name in workspace.Blobs():
        x = np.abs(floats(*workspace.FetchBlob(name).shape, seed=len(name))) / 5
        init.GivenTensorFill([], name, shape=x.shape, values=x)
    workspace.RunNetOnce(init)
    workspace.FeedBlob("data", IMAGES)
    workspace.RunNetOnce(model.net)
    del model.Proto().external_input[:]
    return init.Proto(), model.Proto(), workspace.FetchBlob("prob")


def written(folder, init, net, names=("init_net.pb", "predict_net.pb")):
    for name, each in zip(names, (init, net), strict=True):
        is_text = name.endswith("txt")
        data = text_format.MessageToString(each).encode() if is_text else each.SerializeToString()
        (folder / name).write_bytes(data)
    return [folder / name for name in names]


def assert_predicts(model, expected):
    assert (model.inputs, model.outputs) == ({"data": None}, {"prob": None})
    assert_close(model.run({"data": IMAGES})["prob"], expected)


@pytest.mark.parametrize(
    "names",
    [("init_net.pb", "predict_net.pb"), ("z.pb", "a.pbtxt"), ("w.pbtxt", "m.pb"), ("one", "two")],
)
def test_caffe2_nets_under_any_names(tmp_path, pair, names):
    init, net = written(tmp_path, *pair[:2], names)
    (tmp_path / "README").write_text("A net.", encoding="utf-8")
    for model in dm.load(tmp_path), dm.load(net, init), dm.load(str(net), init=str(init)):
        assert_predicts(model, pair[2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_net_from_a_windows_editor(tmp_path, pair, encoding):
    _, net = written(tmp_path, *pair[:2], ("init_net.pb", "predict_net.pbtxt"))
    net.write_bytes(
        ("# é\n" + net.read_text(encoding="utf-8")).replace("\n", "\r\n").encode(encoding)
    )
    assert_predicts(dm.load(net), pair[2])


def test_listed_weights_a_dummy_input_and_cuda_options(tmp_path, pair):
    init, net, expected = pair
    net.external_input.extend([*(op.output[0] for op in init.op), "data", "queue"])
    init.op.append(core.CreateOperator("ConstantFill", [], "data", shape=[1]))
    for op in [*init.op, *net.op]:
        op.device_option.device_type, op.engine = caffe2_pb2.CUDA, "CUDNN"
    assert_predicts(model := dm.load(written(tmp_path, init, net)[1]), expected)
    assert_close(
        model.run({"data": IMAGES, "queue": 0}, ["pool"])["pool"], workspace.FetchBlob("pool")
    )


def test_a_predictor_compiles_its_net(pair):
    init, net, expected = pair
    net.external_input.append("data"), net.external_output.append("prob")
    predictor = workspace.Predictor(init, net)
    assert_close(predictor.run([IMAGES])[0], expected)
    (plan,) = executables(predictor._model)
    assert len(plan.stages) == 1
    zeros = {"fc_w": np.zeros((5, 36), "f"), "fc_b": np.zeros(5, "f")}
    assert_close(predictor.run({"data": IMAGES[:1], **zeros})[0], np.full((1, 5), 0.2, "f"))
    assert_close(predictor.run([IMAGES])[0], expected)
    with pytest.raises(RuntimeError, match="Conv"):
        predictor.run([IMAGES[:, :2]])


def test_a_write_through_an_alias(tmp_path):
    init, net = core.Net("init"), core.Net("net")
    init.ConstantFill([], "w", shape=[1], value=1.0)
    net.Scale(net.Alias("w", "same"), "same", scale=2.0)
    net.AddExternalOutput(net.Copy("w", "y"))
    predictor = workspace.Predictor(init, net)
    assert [predictor.run({})[0][0] for _ in range(2)] == [2, 4]
    with pytest.raises(dm.Error, match="'w' changes through an Alias"):
        dm.load(written(tmp_path, init.Proto(), net.Proto())[1])


def test_caffe2_files_that_are_wrong(tmp_path, pair):
    def refused(message, init, net, swap=1):
        with pytest.raises(dm.Error, match=message):
            dm.load(*written(tmp_path, init, net)[::-swap])

    def plus(net, *ops):
        return caffe2_pb2.NetDef(op=[*net.op, *ops])

    init, net, _ = pair
    make = core.CreateOperator
    refused(r"init_net\.pb .* swapped", init, net, -1)
    nameless = caffe2_pb2.OperatorDef(type="Concat", input=["prob", ""], output=["both", "sizes"])
    refused("an input of 'Concat' has no name", init, plus(net, nameless))
    lacking = caffe2_pb2.NetDef(op=[op for op in init.op if op.output[0] != "fc_b"])
    refused(r"weight 'fc_b' is missing from .*init_net\.pb", lacking, net)
    refused("cycle: 'b'", init, plus(net, make("Add", ["prob", "b"], "a"), make("Relu", "a", "b")))
    odd = [caffe2_pb2.OperatorDef(type=kind, input=["prob"], output=["z"]) for kind in "ABA"]
    refused(r"'A' \(2\), 'B' \(1\)", init, plus(net, *odd))
    huge = make("ConstantFill", [], "fc_b", shape=[10**6, 10**6])
    refused(r"init_net\.pb.*limit of 4 GiB", plus(init, huge), net)
    target = {"db": str(tmp_path / "stolen"), "db_type": "minidb", "absolute_path": 1}
    for op in (
        make("Save", "fc_w", [], **target),
        make("Load", [], "q", **target),
        make("Print", "fc_w", [], to_file=1),
    ):
        refused("may not read or write files", plus(init, op), net)
        refused("may not read or write files", init, plus(net, op))
    paths = written(tmp_path, init, net)
    assert sorted(tmp_path.iterdir()) == paths
    paths[0].write_bytes(paths[0].read_bytes()[:-9])
    with pytest.raises(dm.Error, match=r"init_net\.pb .*cut off"):
        dm.load(tmp_path)
