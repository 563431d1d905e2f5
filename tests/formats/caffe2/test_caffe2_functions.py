"""`Net.Python`, and the tensors that its functions get."""

import pickle

import numpy as np
import pytest
from caffe2.proto import caffe2_pb2
from caffe2.python import core, workspace

import demitasse as dm

X = np.float32([1, 2, 3])


def product(inputs, outputs):
    outputs[0].reshape(inputs[0].shape)
    outputs[0].data[...] = inputs[0].data * inputs[1].data


def test_a_gradient_of_some_inputs_from_an_operator_in_place():
    def slope(inputs, outputs):
        x, _, _, dy = (each.data for each in inputs)
        outputs[0].feed(x * dy)

    net = core.Net("python")
    net.Python(product, slope, grad_input_indices=[1])(["x", "w"], "x", note="mine")
    grads = net.AddGradientOperators(["x"])
    workspace.blobs.update(x=X, w=X + 1)
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("x").tolist() == [2, 6, 12]
    assert workspace.FetchBlob(grads["w"]).tolist() == X.tolist()


def test_a_builder_is_called_for_each_created_net():
    def builder(start, *, step):
        counts = iter(range(start, 99, step))
        return lambda inputs, outputs, ws: ws.blobs["y"].feed(np.array(next(counts)))

    net = core.Net("built")
    net.Python((builder, [5], {"step": 2}), pass_workspace=True)([], "y")
    for runs in 3, 1:
        workspace.CreateNet(net, overwrite=True)
        workspace.RunNet(net, runs)
        assert workspace.FetchBlob("y") == 3 + 2 * runs


def test_a_function_that_fails_raises_its_own_error_and_changes_nothing():
    def failing(inputs, outputs):
        outputs[0].data[...] = 0
        raise KeyError("mine")

    workspace.FeedBlob("y", X)
    with pytest.raises(KeyError, match="mine"):
        workspace.RunOperatorOnce(core.CreatePythonOperator(failing, [], "y"))
    assert workspace.FetchBlob("y").tolist() == X.tolist()


def test_a_file_cannot_name_a_function(tmp_path):
    workspace.blobs.update(x=X, w=X)
    ours = core.CreatePythonOperator(product, ["x", "w"], "y")
    builder = pickle.dumps((dict, [], {}))
    for named, message in [
        ({"token": "product"}, "not from"),
        ({"pickled_builder": builder}, "pickle"),
    ]:
        with pytest.raises(dm.Error, match=message):
            workspace.RunOperatorOnce(core.CreateOperator("Python", ["x", "w"], "y", **named))
    (path := tmp_path / "net.pb").write_bytes(caffe2_pb2.NetDef(op=[ours]).SerializeToString())
    with pytest.raises(dm.Error, match="may not run Python"):
        dm.load(path)


def test_a_tensor_is_the_blob_itself():
    workspace.FeedBlob("x", np.int32([1, 2, 3, 4]))
    tensor = workspace.C.Workspace.current.blobs["x"].tensor()
    tensor.reshape((2, 2))
    tensor.data[1, 0] = 9
    assert workspace.FetchBlob("x").tolist() == [[1, 2], [9, 4]]
    tensor.init([1], core.DataType.DOUBLE)
    assert (tensor.shape, workspace.FetchBlob("x").dtype) == ((1,), np.float64)
