"""Model files are data from strangers."""

import os
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

import demitasse as dm
from demitasse.onnx.lowering import lower
from tests.formats.onnx.onnx_models import compiled, floats, parsed, saved

LAYER = "g (float[N,3] x) => (float[N,2] y) { t = Gemm(x, w) y = Relu(t) }"
IDLE = "<body = b (int64 i, bool c, float[] a) => (bool c, float[] a) {}>"
W, X = floats(3, 2), floats(4, 3)


@pytest.mark.parametrize("name", ["net.onnx", "net.pb"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "ONNX model"),
        (b"\x80\x04\x95cos\nsystem\n", "ONNX model"),
        (None, "cannot be read"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(dm.Error, match=f"{name}.*{message}"):
        dm.load(tmp_path / name)


def test_a_file_cut_off_anywhere(tmp_path):
    model, path = parsed(LAYER, w=W), tmp_path / "net.onnx"
    del model.opset_import[1:]  # Without an opset that it does not use, a model is still whole.
    for size in range(len(data := model.SerializeToString())):
        path.write_bytes(data[:size])
        with pytest.raises(dm.Error, match=r"net\.onnx.*(cut off|empty)"):
            dm.load(path)


def test_damaged_bytes_give_a_result_or_our_error(tmp_path):
    text = """g (float[N,2,4,4] x) => (float[] y) {
        c = Conv<pads=[1,1,1,1], strides=[1,2]>(x, w) p = MaxPool<kernel_shape=[2,2]>(c)
        r = Reshape(p, s) t = Transpose<perm=[1,0]>(r) y = Gather<axis=1>(t, i) }"""
    path = saved(tmp_path, text, w=floats(1, 2, 2, 2), s=[-1, 2], i=[1, 0])
    data, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(400):
        changed = bytearray(data)
        changed[rng.integers(len(data))] = rng.choice([0, 1, 2, 3, 127, 255])
        path.write_bytes(changed)
        try:
            dm.load(path).run({"x": floats(1, 2, 4, 4)})
        except dm.Error:
            refused += 1
    assert 100 < refused < 400


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Gemm(x, v)", "weight or input 'v' is missing"),
        ("y = Add(x, b) b = Neg(a) a = Abs(b)", "cycle through (Neg|Abs)"),
        ("y = Neg(x) y = Abs(x)", "'y' is made twice"),
        (
            "a = StringSplit(x) b = StringSplit(a) y = my.Thing(b)",
            r"'StringSplit' \(2\), 'my.Thing' \(1\)",
        ),
        (
            "a = StringSplit(x) y = If(a)"
            " <then_branch = p () => (float[] u) { u = StringConcat(x) },"
            " else_branch = q () => (float[] v) { v = TfIdfVectorizer(x) }>",
            "'StringSplit' .*'StringConcat' .*'TfIdfVectorizer'",
        ),
        ("y = Relu(x, x)", "2 inputs, but must have at most 1"),
        ("y = Relu<alpha=1.0>(x)", "attribute 'alpha'"),
        ("y = Softmax<axis=1.5>(x)", "'axis' must be of type INT"),
        ("y = MaxPool(x)", "lacks the attribute 'kernel_shape'"),
        ('y = Add("", x)', "input A is left out"),
        ("y = Add(x, huge)", r"A is a tensor\(float\), but B is a tensor\(int64\)"),
        ("y = Add(x, w)", "Add 'y' of 'x', float32 .*must broadcast"),
        ("y = SequenceAt(x, many)", "SequenceAt"),
        ("y = Gather(x, huge)", "is 1000000, but data has 4 rows"),
        ("y = GatherND(x, huge)", "is 1000000, but the axis has size 4"),
        ("y = GatherND(x, low)", "is -5"),
        ("y = ScatterND(x, huge, one)", "is 1000000, but the axis has size 4"),
        ("y = Div(huge, zero)", "divided by 0"),
        ("y = ConstantOfShape(huge)", "limit of 4 GiB"),
        ("y = Expand(one, huge)", "limit of 4 GiB"),
        ("y = Range(zero, many, unit)", "limit of 4 GiB"),
        ("y = RandomNormal<shape=[1000000,1000000]>()", "limit of 4 GiB"),
        ('y = Resize(x, "", "", vast)', "limit of 4 GiB"),
        ("y = Tile(x, huge)", "limit of 4 GiB"),
        ("s = ConstantOfShape<value=int64[1] {1}>(long) y = Reshape(x, s)", "limit of 100,000"),
        ("a = ConstantOfShape(square) y = MatMul(a, a)", "limit of 100,000,000,000 FLOPs"),
        ("y = Reshape(one, ones)", "limit is 32"),
        (
            'y = Loop(many, "", x) ' + IDLE,
            "limit of 100,000 steps",
        ),
        (
            'y = Loop("", yes, x) ' + IDLE,
            "limit of 100,000 steps",
        ),
    ],
)
def test_a_graph_that_is_wrong(tmp_path, nodes, message):
    weights = {"w": W, "huge": [10**6] * 2, "vast": [10**10] * 2, "many": 10**12, "low": [-5]}
    weights |= {"zero": 0, "unit": 1, "one": np.float32(1), "ones": [1] * 33, "yes": True}
    weights |= {"long": [10**8], "square": [16000] * 2}
    path = saved(tmp_path, f"g (float[] x) => (float[] y) {{ {nodes} }}", **weights)
    with pytest.raises(dm.Error, match=rf"net\.onnx: .*{message}"):
        dm.load(path).run({"x": X})


@pytest.mark.parametrize(("calls", "message"), [(1, "deeper than the limit"), (8, "limit of")])
def test_functions_that_call_themselves(calls, message):
    body = " ".join(f"b{n or ''} = local.F(a)" for n in range(calls))
    function = f'<domain: "local", opset_import: ["local" : 1]> F (a) => (b) {{ {body} }}'
    with pytest.raises(dm.Error, match=message):
        compiled("g (float[] x) => (float[] y) { y = local.F(x) }" + function)


def test_a_model_is_not_made_from_a_path():
    with pytest.raises(dm.Error, match=r"demitasse\.load"):
        dm.Model("net.onnx")


def test_the_highest_version_of_a_domain_counts():
    """Before opset 13, a softmax is over all the axes from its own on."""
    model = parsed("g (float[] x) => (float[] y) { y = Softmax<axis=0>(x) }", 13)
    model.opset_import.add(domain="ai.onnx", version=11)
    assert dm.Model(lower(model, "net")).run({"x": X * 0})["y"].tolist() == [[0.25] * 3] * 4


def test_text_that_is_not_utf8(tmp_path):
    text = 'g (float[] x) => (float[] y) { y = MaxPool<kernel_shape=[1], auto_pad="VALID">(x) }'
    (path := saved(tmp_path, text)).write_bytes(path.read_bytes().replace(b"VALID", b"VAL\xffD"))
    with pytest.raises(dm.Error, match=r"'auto_pad' is b'VAL.xffD', but must be UTF-8"):
        dm.load(path)


def test_what_protobuf_lets_through_in_a_caffe2_net(tmp_path):
    """Its parser checks neither required fields nor that strings are UTF-8."""
    net = caffe2_pb2.NetDef(op=[core.CreateOperator("Relu", "x", "y")], partition_info=[{}])
    (path := tmp_path / "net.pb").write_bytes(data := net.SerializePartialToString())
    assert dm.load(tmp_path).run({"x": [-1.0, 2]})["y"].tolist() == [0, 2]
    path.write_bytes(data := data.replace(b"Relu", b"Rel\xff"))
    with pytest.raises(dm.Error, match="operator 0 has a name that is not UTF-8"):
        dm.load(path)
    with pytest.raises(RuntimeError, match=r"b'Rel.xff'.*: operator 0"):
        workspace.RunNetOnce(data)


def test_a_newer_opset():
    with pytest.raises(dm.Error, match="opset 99, but"):
        compiled(LAYER, 99, w=W)


@pytest.mark.parametrize("dims", [[10**6, 10**6], [-3, -2], [3]])
def test_a_weight_that_is_not_as_declared(tmp_path, dims):
    model = parsed(LAYER, w=W)
    model.graph.initializer[0].dims[:] = dims
    onnx.save(model, tmp_path / "net.onnx")
    with pytest.raises(dm.Error, match=r"net\.onnx: the weight 'w'"):
        dm.load(tmp_path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../secret"}, "outside the folder"),
        ({"location": "link"}, "outside the folder"),
        ({"location": "ABSOLUTE"}, "outside the folder"),
        ({"location": "gone"}, "gone cannot be read"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "data", "offset": "1"}, "data is cut off"),
        ({"location": "data", "offset": "-1"}, "data is cut off"),
        ({"location": "data", "offset": "x"}, "its offset is 'x', but must be an integer"),
        ({"location": "data", "length": "999999999999"}, "its shape takes 24"),
    ],
)
def test_external_data_stays_in_the_folder(tmp_path, entries, message):
    (folder := tmp_path / "model").mkdir()
    for path in tmp_path / "secret", folder / "data":
        path.write_bytes(W.tobytes())
    if entries["location"] == "link":
        with suppress(OSError):
            (folder / "link").symlink_to(tmp_path / "secret")
        if sys.platform == "win32" and not (folder / "link").is_symlink():
            pytest.skip("this Windows makes no links")
    getattr(os, "mkfifo", os.mkdir)(folder / "pipe")
    model = parsed(LAYER, w=W)
    (tensor := model.graph.initializer[0]).ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value.replace("ABSOLUTE", str(tmp_path / "secret")))
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(dm.Error, match=f"the weight 'w': .*{message}"):
        dm.load(folder / "net.onnx")


@pytest.mark.parametrize(
    ("inputs", "outputs", "kind", "message"),
    [
        ({"data": X}, None, ValueError, "no input 'data': it takes 'x'"),
        ({}, None, ValueError, "no array was given for the input 'x'"),
        ({"x": X.T}, None, ValueError, r"'x' has shape \(3, 4\), but must have shape \(None, 3\)"),
        (
            {"x": X.astype(float)},
            None,
            TypeError,
            "'x' has dtype float64, but must have dtype float32",
        ),
        ({"x": None}, None, TypeError, "the input 'x'"),
        (X, None, TypeError, "must be a dict for 'x'"),
        ({"x": X}, ["z"], ValueError, "no value called 'z'"),
        ({"x": X}, "y", TypeError, "must be a list of names"),
    ],
)
def test_a_wrong_call_leaves_the_model_whole(inputs, outputs, kind, message):
    model = compiled(LAYER, w=W)
    with pytest.raises(kind, match=f"net: .*{message}") as caught:
        model.run(inputs, outputs)
    assert isinstance(caught.value, dm.Error)
    np.testing.assert_allclose(model.run({"x": X})["y"], np.maximum(X @ W, 0), rtol=1e-5)
