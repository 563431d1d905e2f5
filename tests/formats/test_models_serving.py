"""What a server does with a model: it loads it from memory, copies it and asks what it takes."""

import copy
import gc
import io
import pickle
import tarfile
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest
from caffe2.python import core
from google.protobuf import text_format
from onnx import helper, numpy_helper

import demitasse as dm
from demitasse import loading
from demitasse.runtime import prepacks
from tests.formats.onnx.onnx_models import assert_close, floats, parsed, saved

LAYER = "g (float[batch,?,64] x) => (float[batch,?,32] y) { y = MatMul(x, w) }"
W, X = floats(64, 32), floats(2, 3, 64)


def archived(data):
    """A member of an archive, whose name is that of no file."""
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("net.onnx")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return tarfile.TarFile(fileobj=io.BytesIO(whole.getvalue())).extractfile("net.onnx")


def copies(model):
    return pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)


def caffe2_pair():
    init, net = core.Net("init"), core.Net("net")
    init.GaussianFill([], "w", shape=[32, 64])
    init.ConstantFill([], "b", shape=[32])
    net.FC(["x", "w", "b"], "y", axis=2)
    return init.Proto(), net.Proto()


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO, archived])
def test_onnx_from_memory(form):
    model = dm.load(form(parsed(LAYER, w=W).SerializeToString()))
    assert_close(model.run({"x": X})["y"], X @ W)


def test_a_message_is_left_as_it_was():
    model = dm.load(proto := parsed(LAYER, w=W))
    assert proto == parsed(LAYER, w=W)
    proto.graph.initializer[0].raw_data = bytes(W.nbytes)
    assert_close(model.run({"x": X})["y"], X @ W)


def test_external_data_is_found_beside_an_open_file_and_nowhere_for_bytes(tmp_path, monkeypatch):
    onnx.save(parsed(LAYER, w=W), path := tmp_path / "net.onnx", save_as_external_data=True)
    monkeypatch.chdir(tmp_path)
    with path.open("rb") as file:
        assert_close(dm.load(file).run({"x": X})["y"], X @ W)
    with pytest.raises(dm.Error, match="must be loaded from its file"):
        dm.load(path.read_bytes())


@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: x.SerializeToString(), lambda x: text_format.MessageToBytes(x)],
)
def test_caffe2_from_memory(form):
    init, net = caffe2_pair()
    found = dm.load(form(net), form(init)).run({"x": X}, ["y", "w"])
    assert_close(found["y"], X @ found["w"].T)
    with pytest.raises(dm.Error, match="the two are swapped"):
        dm.load(form(init), form(net))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "the model is empty"),
        (b"net.onnx", "neither an ONNX model nor a Caffe2 net"),
        (b"\x08\x07\x12\xff", "cut off"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (io.StringIO("op {}"), "opened as 'rb'"),
        (7, "is a int, but must be a path, bytes"),
    ],
)
def test_what_is_no_model(given, message):
    with pytest.raises(dm.Error, match=message):
        dm.load(given)


def test_copies_need_no_files_and_hold_each_weight_once(tmp_path):
    text = """g (float[2,3,64] x, bool c) => (float[2,3,32] y) {
        k = Constant<value = float[1] {0}>() a = MatMul(x, w) b = MatMul(x, k)
        y = If(c) <then_branch = t () => (float[] p) { p = MatMul(x, v) },
                   else_branch = e () => (float[] q) { q = Add(a, b) }> }"""
    proto = parsed(text, w=W)
    proto.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(2 * W))
    proto.graph.node[3].attribute[0].g.initializer.append(numpy_helper.from_array(-W, "v"))
    options = {"save_as_external_data": True, "convert_attribute": True}
    onnx.save(proto, tmp_path / "net.onnx", **options)
    model = dm.load(tmp_path)
    for file in tmp_path.iterdir():
        file.unlink()
    model.run({"x": X, "c": True})
    assert 3 * W.nbytes < len(pickle.dumps(model)) < 3 * W.nbytes + 2048
    for each in (*copies(model), *copies(copies(model)[0])):
        assert (repr(each), each.axes) == (repr(model), model.axes)
        for is_taken, weights in (True, -W), (False, 3 * W):
            assert_close(each.run({"x": X, "c": is_taken})["y"], X @ weights)


def test_a_copy_has_the_weights_that_were_drawn():
    init, net = caffe2_pair()
    expected = (model := dm.load(net, init)).run({"x": X})["y"]
    for each in copies(model):
        assert each.inputs == {"x": None}
        np.testing.assert_array_equal(each.run({"x": X})["y"], expected)


def test_the_stored_form():
    """Pickles call `restore` so. Later releases must open them."""
    proto = parsed(LAYER)
    weights = proto.graph.initializer.add(name="w", dims=W.shape, data_type=1, data_location=1)
    weights.external_data.add(key="held", value="0")
    stored = "the model", "onnx", proto.SerializeToString(), [W]
    assert_close(loading.restore(*stored).run({"x": X})["y"], X @ W)
    assert b"cdemitasse.loading\nrestore\n" in pickle.dumps(dm.load(parsed(LAYER, w=W)), 2)
    with pytest.raises(dm.Error, match="its data is not in the model"):
        dm.load(proto)
    parameters = {"w": W.T.copy(), "b": np.zeros(32, "f")}
    stored = "net", "caffe2", caffe2_pair()[1].SerializeToString(), ["x"], parameters
    assert_close(loading.restore(*stored).run({"x": X})["y"], X @ W)


def test_metadata_and_axes():
    helper.set_model_props(proto := parsed(LAYER, w=W), {"rate": "16000", "letters": "aé\nß"})
    model = dm.load(proto)
    assert model.axes == {"x": ("batch", None, 64), "y": ("batch", None, 32)}
    model.metadata.clear()
    assert model.metadata == {"rate": "16000", "letters": "aé\nß"}
    assert dm.load(proto.SerializeToString().replace(b"16000", b"16\xff00")).metadata == {
        "rate": "16\\xff00",
        "letters": "aé\nß",
    }


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_weight_that_is_packed_is_held_once_and_can_be_had_back(dtype, tmp_path):
    kind = "float" if dtype is np.float32 else "double"
    weights = {name: floats(300, 203, seed=n).astype(dtype) for n, name in enumerate("wv")}
    text = f"""g ({kind}[n,300] x, int64[2] rows) => ({kind}[n,203] y) {{
        y = MatMul(x, w) picked = Gather(w, rows)
        part = Slice(v, zero, some, one) z = MatMul(x, part)
    }}"""
    path = saved(tmp_path, text, **weights, zero=[0], one=[1], some=[200])
    model, x = dm.load(path), floats(7, 300).astype(dtype)
    path.write_bytes(b"")
    originals = {name: weakref.ref(model._graph.weights[name].array()) for name in weights}
    assert_close(model.run({"x": x})["y"], x @ weights["w"])
    assert_close(model.run({"x": x}, ["z"])["z"], x @ weights["v"][:, :200])
    assert originals["w"]() is None
    for each in model, *copies(model):
        found = each.run({"x": x[:1], "rows": [0, 299]}, ["picked", "w", "v", "y"])
        assert_close(found["y"], x[:1] @ weights["w"])
        for name, expected in (weights | {"picked": weights["w"][[0, 299]]}).items():
            np.testing.assert_array_equal(found[name], expected)


@pytest.mark.parametrize(("axis", "cuts"), [(1, [100, 103]), (0, [150, 150])])
def test_so_is_one_that_is_used_in_slices(axis, cuts, tmp_path):
    w = floats(300, 203)
    text = f"""g (float[n,k] x) => (float[] y, float[] z) {{
        a, b = Split<axis={axis}>(w, cuts) y = MatMul(x, a) z = MatMul(x, b)
    }}"""
    model, halves = dm.load(saved(tmp_path, text, w=w, cuts=cuts)), np.split(w, cuts[:1], axis)
    original, x = weakref.ref(model._graph.weights["w"].array()), floats(7, len(halves[0]))
    for name, half in zip("yz", halves, strict=True):
        assert original() is not None
        assert_close(model.run({"x": x}, [name])[name], x @ half)
    assert original() is None
    for each in model, *copies(model):
        np.testing.assert_array_equal(each.run({}, ["w"])["w"], w)


def test_a_packed_slice_goes_with_the_last_graph_that_reads_it(tmp_path, monkeypatch):
    packs, run = [], prepacks._run
    monkeypatch.setattr(prepacks, "_run", lambda *x: packs.append(weakref.ref(y := run(*x))) or y)
    text = "g (x) => (y) { part = Slice(w, zero, some, zero) y = MatMul(x, part) }"
    model = dm.load(saved(tmp_path, text, w=floats(300, 203), zero=[0], some=[100]))
    model.run({"x": floats(7, 100)})
    assert [pack() is None for pack in packs] == [False]
    model._compiler.cache.clear()
    gc.collect()
    assert packs[0]() is None


def test_and_one_of_bytes_for_winograds_transform(tmp_path):
    w = np.random.default_rng(0).integers(-64, 64, (100, 96, 3, 3), np.int8)
    model = dm.load(saved(tmp_path, "g (x) => (y) { y = ConvInteger(x, w) }", w=w))
    original = weakref.ref(model._graph.weights["w"].array())
    y = model.run({"x": np.ones((1, 96, 4, 4), np.uint8)})["y"]
    np.testing.assert_array_equal(y[0, :, 1, 1], w.sum((1, 2, 3)))
    assert original() is None
    np.testing.assert_array_equal(model.run({}, ["w"])["w"], w)


@pytest.mark.parametrize(
    ("dtype", "zero", "depth"),
    [(np.uint8, 3, 300), (np.uint8, 128, 301), (np.int8, 0, 300), (np.float16, None, 300)],
)
def test_so_is_a_weight_that_is_converted(dtype, zero, depth, tmp_path, each_target):
    rng = np.random.default_rng(0)
    w, x = rng.integers(0, 60, (depth, 403)), rng.integers(0, 2, (7, depth))
    if zero is None:
        text, given = "g (float16[n,k] x) => (float16[n,403] y) { y = MatMul(x, w) }", {}
    else:
        text = "g (uint8[n,k] x) => (int32[n,403] y) { y = MatMulInteger(x, w, , zero) }"
        w, given = w + zero - 3, {"zero": dtype(zero)}
    model = dm.load(saved(tmp_path, text, w=w.astype(dtype), **given))
    original = weakref.ref(model._graph.weights["w"].array())
    feed = {"x": x.astype(np.float16 if zero is None else np.uint8)}
    for each in model, *copies(model):
        expected = (x @ (w - (zero or 0))).astype(model.outputs["y"].dtype)
        np.testing.assert_array_equal(each.run(feed)["y"], expected)
        assert original() is None
    for each in model, *copies(model):
        np.testing.assert_array_equal(each.run(feed, ["w"])["w"], w.astype(dtype), strict=True)


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_in_such_a_weight_comes_back_with_no_warning(tmp_path):
    w = np.ones((300, 403), ml_dtypes.bfloat16)
    w.view(np.uint16)[5, 7] = 0x7F81
    text = "g (bfloat16[n,k] x) => (bfloat16[n,403] y) { y = MatMul(x, w) }"
    model, feed = dm.load(saved(tmp_path, text, w=w)), {"x": np.ones((7, 300), w.dtype)}
    model.run(feed)
    found = pickle.loads(pickle.dumps(model)).run(feed, ["w"])["w"].astype(np.float32)
    assert np.isnan(found[5, 7])
    assert (found == 1).sum() == w.size - 1


def test_a_model_that_is_dropped_frees_its_weights_with_no_collection(tmp_path):
    text = "g (float[n,k] x) => (float[n,403] y) { y = MatMul(x, w) }"
    model = dm.load(saved(tmp_path, text, w=floats(300, 403)))
    weight = weakref.ref(model._graph.weights["w"])
    gc.disable()
    try:
        for rows in 7, 9:
            model.run({"x": floats(rows, 300)})
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_file_that_is_cut_off_within_a_large_weight(tmp_path):
    data = parsed(LAYER, w=W, unread=floats(300, 203)).SerializeToString()
    assert_close(dm.load(data).run({"x": X})["y"], X @ W)
    for end in len(data) // 2, len(data) - 60:
        with pytest.raises(dm.Error, match="cut off"):
            dm.load(data[:end])
