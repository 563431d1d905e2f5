"""Caffe2 nets with a CUDA `DeviceOption`, against what the real Caffe2 gave on its CPU."""

import logging
import re

import numpy as np
import pytest
from caffe2.python import core, workspace
from caffe2.python import hypothesis_test_util as hu

import demitasse.caffe2
from demitasse.caffe2.runtime import devices
from demitasse.cuda.arrays import DeviceArray
from tests.formats.caffe2.caffe2_cases import CASES
from tests.formats.caffe2.caffe2_training import TRAININGS
from tests.formats.caffe2.record_caffe2 import RECORDING, run
from tests.formats.caffe2.test_caffe2_operators import assert_as_recorded

GPU = core.DeviceOption(workspace.GpuDeviceType)
PAGE = (RECORDING.parents[3] / "docs" / "caffe2-operators.md").read_text(encoding="utf-8")
ON_THE_CPU = set(re.findall(r"(\w+)†", PAGE))


@pytest.fixture
def warnings(caplog):
    """Gives the operators that have warned."""
    devices.warn_of_operator.cache_clear()
    caplog.set_level(logging.WARNING, "demitasse.caffe2")
    return lambda: [text.split()[0] for text in caplog.messages if "no form for a GPU" in text]


def is_on_the_gpu(name):
    return type(workspace.C.Workspace.current.blob(name).value) is DeviceArray


def apply(kind, inputs, outputs, device=GPU, **arguments):
    op = core.CreateOperator(kind, inputs, outputs, device_option=device, **arguments)
    workspace.RunOperatorOnce(op)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, warnings):
    case = CASES[name]
    with core.DeviceScope(GPU):
        outputs, _, grads = run(case)
    assert_as_recorded(name, outputs, grads)
    if not any(x.dtype.kind in "OSU" for x in [*outputs, *map(np.asarray, case.inputs)]):
        assert set(warnings()) <= ON_THE_CPU
        assert is_on_the_gpu(case.outputs[0]) == (case.kind not in ("Iter", "EnsureCPUOutput"))


def test_feeding_fetching_and_copying():
    assert workspace.has_gpu_support
    assert workspace.NumGpuDevices() > 0
    x = np.float32([1, 2])
    workspace.FeedBlob("a", x, GPU)
    with core.DeviceScope(GPU):
        workspace.FeedBlob("b", x)
        workspace.FeedBlob("words", np.array([b"text"], object))
    workspace.FeedBlob("c", x)
    apply("CopyCPUToGPU", "c", "d")
    apply("CopyGPUToCPU", "a", "e")
    apply("Add", ["a", "c"], "f", device=core.DeviceOption(0))
    assert [name for name in workspace.Blobs() if is_on_the_gpu(name)] == ["a", "b", "d"]
    workspace.FetchBlob("a")[:] = 0
    assert np.array(workspace.FetchBlobs("abcdef")).tolist() == [[1, 2]] * 5 + [[2, 4]]
    assert workspace.SerializeBlob("a").replace(b"a", b"c") == workspace.SerializeBlob("c")


def test_a_copy_has_the_opposite_one_for_its_gradient():
    net = core.Net("there and back")
    with core.DeviceScope(GPU):
        loss = net.CopyGPUToCPU(net.Sqr(net.CopyCPUToGPU("x", "far"), "square"), "y")
    net.AddGradientOperators({loss: "dy"})
    workspace.blobs.update({"x": np.float32([3]), "dy": np.float32([2])})
    workspace.RunNetOnce(net)
    assert (workspace.FetchBlob("x_grad").tolist(), is_on_the_gpu("x_grad")) == ([12], False)
    assert is_on_the_gpu("square_grad")


def test_an_operator_without_a_form_warns_once_by_name(warnings):
    demitasse.caffe2.register_operator("TestTwice", lambda x: 2 * x, replace=True)
    workspace.FeedBlob("x", np.float32([8]), GPU)
    for kind in "Cbrt", "TestTwice", "Relu", "Cbrt", "TestTwice":
        apply(kind, "x", kind)
    assert warnings() == ["Cbrt", "TestTwice"]
    assert [workspace.FetchBlob(kind).item() for kind in warnings()] == [2, 16]
    assert all(map(is_on_the_gpu, warnings()))


def test_a_device_that_is_not_here_is_the_cpu(caplog):
    workspace.FeedBlob("x", np.float32([-1]))
    apply("Abs", "x", "y", core.DeviceOption(workspace.GpuDeviceType, 99))
    assert (workspace.FetchBlob("y").item(), is_on_the_gpu("y")) == (1, False)
    assert "no device 99" in caplog.text


def test_a_created_net_follows_its_blobs_from_side_to_side():
    net = core.Net("moving")
    net.Reshape([net.Scale("x", "y", scale=2.0), "shape"], ["z", "old"])
    for option in GPU, core.DeviceOption(0):
        net.Proto().device_option.CopyFrom(option)
        workspace.CreateNet(net, True, ["x", "shape"])
        for side, shape in (None, [2, 1]), (GPU, [2, 1]), (GPU, [1, 2]), (None, [1, 2]):
            workspace.FeedBlob("x", np.float32([1, 2]), side)
            workspace.FeedBlob("shape", np.int64(shape), side)
            workspace.RunNet(net)
            np.testing.assert_array_equal(workspace.FetchBlob("z"), np.reshape([2, 4], shape))


def test_repeated_indices_are_applied_in_turn_and_a_bad_one_changes_nothing(rng, small_tiles):
    given = {
        "w": rng.normal(size=(5, 12)).astype(np.float32),
        "h": rng.random(5).astype(np.float32),
        "i": np.array([3, 0, 3, 3, 4, 0, 3]),
        "g": rng.normal(size=(7, 12)).astype(np.float32),
        "lr": np.float32([-0.5]),
    }
    found = []
    for device in core.DeviceOption(0), GPU:
        for name, value in given.items():
            workspace.FeedBlob(name, value, device)
        apply("RowWiseSparseAdagrad", [*given], ["w", "h"], device, weight_decay=0.3)
        workspace.FeedBlob("i", np.array([0, 1, 2, 3, 4, 0, 5]), device)
        with pytest.raises(RuntimeError, match=r"indices\[6\] is 5"):
            apply("RowWiseSparseAdagrad", [*given], ["w", "h"], device)
        found.append(workspace.FetchBlobs("wh"))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_aliases_checkpoints_and_predictors(tmp_path):
    workspace.FeedBlob("x", np.float32([1, 2]), GPU)
    apply("Alias", "x", "y")
    apply("Scale", "y", "y", scale=3.0)
    place = {"db": str(tmp_path / "saved"), "db_type": "minidb", "absolute_path": 1}
    apply("Save", "x", [], **place)
    workspace.ResetWorkspace()
    apply("Load", [], "x", **place)
    assert (workspace.FetchBlob("x").tolist(), is_on_the_gpu("x")) == ([3, 6], True)

    start, net = core.Net("start"), core.Net("predict")
    start.ConstantFill([], "w", shape=[2], value=2.0)
    net.AddExternalOutput(net.Mul([net.AddExternalInput("x"), "w"], "y"))
    for each in start, net:
        each.RunAllOnGPU()
        assert workspace.Predictor(start, net).run([np.float32([1, 4])])[0].tolist() == [2, 8]


class TestKit(hu.HypothesisTestCase):
    def test_the_checks_run_on_every_device(self):
        assert hu.device_options == [hu.cpu_do, hu.gpu_do]
        inputs = [np.float32([[1], [2], [4]]), np.int32([2, 1])]
        op = core.CreateOperator("LengthsSum", ["x", "lengths"], "y")
        self.assertDeviceChecks(hu.device_options, op, inputs, [0])
        self.assertReferenceChecks(hu.gpu_do, op, inputs, lambda *_: [np.float32([[3], [4]])])
        self.assertGradientChecks(hu.gpu_do, op, inputs, 0, [0])

    def test_devices_that_disagree_are_noticed(self):
        from demitasse.cuda import formulas

        op = core.CreateOperator("Tanh", "x", "y")
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(formulas._OPERATIONS, "tanh", lambda x: x.sin())
            with pytest.raises(AssertionError, match="the devices disagree"):
                self.assertDeviceChecks(hu.device_options, op, [np.float32([2])], [0])


def losses(name, device, steps, on_step=lambda: None):
    """On the first items of each batch, since the interpreter is slow."""
    workspace.ResetWorkspace()
    with core.DeviceScope(device):
        model, batches = TRAININGS[name]()
        model.param_init_net.set_rand_seed(0)
        workspace.RunNetOnce(model.param_init_net)
        for _, batch in zip(range(steps), batches, strict=False):
            for blob, value in fewer(name, batch).items():
                workspace.FeedBlob(blob, value)
            on_step()
            workspace.RunNetOnce(model.net)
            on_step()
            yield workspace.FetchBlob("loss").item()


def fewer(name, batch):
    if name == "reverser":
        return {k: np.minimum(v[:2], 2) if v.ndim == 1 else v[:2, :2] for k, v in batch.items()}
    counts = {k: batch[k.replace("items", "lengths")][:5].sum() for k in batch if "items" in k}
    return {k: v[: counts.get(k, 5)] for k, v in batch.items()}


@pytest.mark.parametrize("name", ["digits", "recommender", "reverser"])
def test_the_examples_train_with_their_blobs_on_the_device(name, warnings, monkeypatch):
    expected = list(losses(name, core.DeviceOption(0), 2))
    fetched, marks, download = [], [], DeviceArray.download
    monkeypatch.setattr(DeviceArray, "download", lambda x: (fetched.append(x), download(x))[1])
    got = list(losses(name, GPU, 2, lambda: marks.append(len(fetched))))
    np.testing.assert_allclose(got, expected, rtol=1e-4)
    assert all(kind.endswith("Fill") for kind in warnings())
    # Only integers that decide a shape, and single numbers such as a norm, come back in a step.
    assert all(x.size == 1 or x.dtype.kind == "i" for x in fetched[marks[-2] : marks[-1]])
    blobs = workspace.C.Workspace.current.blobs
    left = [x.value for x in blobs.values() if type(x.value) is np.ndarray]
    assert max(x.size for x in left or [np.ones(1)]) <= 4
