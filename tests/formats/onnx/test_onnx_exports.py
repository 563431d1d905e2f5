"""Nets as PyTorch exports them, against PyTorch."""

import functools
import importlib.util
import logging
from pathlib import Path

import numpy as np
import pytest

import demitasse as dm
from tests.formats.onnx.onnx_models import (
    assert_close,
    executables,
    floats,
    steps_of,
    with_open_sizes,
)

torch = pytest.importorskip("torch")
nn = torch.nn
_SOURCE = Path(__file__).parents[3] / "benchmarks/models/architectures.py"
_SPEC = importlib.util.spec_from_file_location("architectures", _SOURCE)
_SPEC.loader.exec_module(nets := importlib.util.module_from_spec(_SPEC))

SMALL = {
    "ResNet": lambda: nets.resnet((1, 1, 1), is_bottleneck=True),
    "MobileNetV2": nets.mobilenet_v2,
    "EfficientNet": nets.efficientnet_b0,
    "SqueezeNet": nets.squeezenet,
    "DenseNet": lambda: nets.densenet((3, 2)),
    "U-Net": lambda: nets.unet((8, 16, 24)),
}


@pytest.fixture
def exported(tmp_path):
    """Exports a net, checks it, and gives the model."""

    def check(build, inputs, tolerance=1e-4, **options):
        expected = nets.export(build, inputs, path := tmp_path / "net.onnx", **options)
        assert_close((model := dm.load(path)).run(inputs)["y"], expected, tolerance)
        return model

    logging.disable(logging.WARNING)
    yield check
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("name", SMALL)
def test_architecture_runs_with_no_python_between_kernels(exported, name):
    model = exported(SMALL[name], inputs := {"x": floats(2, 3, 64, 64)})
    (plan,) = executables(model)
    assert len(plan.stages) == 1
    assert steps_of(model).count("Transpose") <= (name == "U-Net")
    assert with_open_sizes(model, inputs)[0]["y"].tobytes() == model.run(inputs)["y"].tobytes()


@pytest.mark.parametrize("opset", [9, 11, 13, 17])
def test_older_opsets(exported, opset):
    def build():
        layers = [nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6()]
        layers += [nn.Upsample(scale_factor=2), nn.AvgPool2d(3, 2, 1), nn.InstanceNorm2d(8)]
        return nn.Sequential(*layers, nn.PReLU(8), nn.Flatten(), nn.Linear(240, 5), nn.Softmax(1))

    exported(build, {"x": floats(2, 3, 5, 6)}, opset_version=opset, do_constant_folding=False)


def test_the_newer_exporter_with_external_data_and_an_open_batch(exported, tmp_path):
    options = {"dynamo": True, "verbose": False, "dynamic_shapes": ({0: "batch"},)}
    model = exported(SMALL["DenseNet"], {"x": (x := floats(3, 3, 32, 32))}, **options)
    assert (tmp_path / "net.onnx.data").exists()
    assert model.inputs == {"x": dm.Spec((None, 3, 32, 32), "float32")}
    assert_close(model.run({"x": x[:1]})["y"], model.run({"x": x})["y"][:1])


@pytest.mark.parametrize("options", [{"opset_version": 11}, {}, {"dynamo": True, "verbose": False}])
def test_dlrm_has_one_kernel_for_each_table_whatever_the_bags(exported, options):
    inputs = {"dense": floats(4, 13), "offsets": np.array([[0, 2, 2, 5]] * 3)}
    inputs = {"dense": 0, "indices": np.arange(27).reshape(3, 9) * 7 % 50} | inputs
    model = exported(functools.partial(nets.DLRM, ("sum", "mean", "max"), 50, 8), inputs, **options)
    (plan,) = executables(model)
    assert (len(plan.stages), steps_of(model).count("Reduce")) == (1, 3)
    model.run(inputs | {"offsets": np.array([[0, 0, 8, 9]] * 3)})
    assert list(executables(model)) == [plan]
    with pytest.raises(IndexError, match="50 rows"):
        model.run(inputs | {"indices": inputs["indices"] + 40})


@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_axes": {"dense": {0: "b"}, "indices": {1: "n"}, "offsets": {1: "b"}}},
        {"dynamo": True, "verbose": False, "dynamic_shapes": ({0: "b"}, {1: "n"}, {1: "b"})},
    ],
)
def test_dlrm_has_one_graph_for_all_batches_of_ragged_bags(exported, options):
    def request(bags, count):
        indices, starts = np.arange(3 * count).reshape(3, -1) * 7 % 50, np.arange(bags) ** 2 // bags
        return {"dense": floats(bags, 13), "indices": indices, "offsets": np.array([starts] * 3)}

    build = functools.partial(nets.DLRM, ("sum", "mean", "max"), 50, 8)
    model, net = exported(build, request(4, 9), **options), nets.settled(build, request(4, 9))
    for inputs in request(3, 11), request(9, 40), request(6, 6):
        expected = net(*map(torch.from_numpy, inputs.values())).detach().numpy()
        assert_close(model.run(inputs)["y"], expected, 1e-4)
    assert len(executables(model)) == 2
    assert [steps_of(model).count(x) for x in ("Reduce", "HostCall", "ReadSize")] == [3, 0, 0]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("ends", [False, True])
def test_weighted_bags(exported, dynamo, ends):
    build = functools.partial(nn.EmbeddingBag, 9, 4, mode="sum", include_last_offset=ends)
    inputs = {
        "i": np.array([1, 8, 0, 3, 3]),
        "o": np.array([0, 2, 2, 5][: 3 + ends]),
        "w": floats(5),
    }
    steps = steps_of(exported(build, inputs, dynamo=dynamo, verbose=False))
    assert (steps.count("Reduce"), steps.count("Guard"), steps.count("Gather")) == (1, 0, 0)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers(exported, kind):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = getattr(nn, kind)(3, 5, 2, bidirectional=True)

        def forward(self, x):
            return self.layer(x)[0]

    exported(Net, {"x": floats(4, 2, 3)})


def test_a_transformer_layer(exported):
    def build():
        return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu"))

    exported(build, {"x": floats(5, 2, 8)})


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("target", [{"scale_factor": 3}, {"size": (4, 11)}, {"scale_factor": 0.4}])
def test_interpolation(exported, mode, target):
    for corners in [None] if mode == "nearest" else [False, True]:
        build = functools.partial(nn.Upsample, mode=mode, align_corners=corners, **target)
        exported(build, {"x": floats(2, 3, 7, 5)})


@pytest.mark.parametrize("target", [{"scale_factor": 1 / 3}, {"size": 224}, {"size": 56}])
def test_nearest_places_that_fall_on_a_border(exported, target):
    exported(functools.partial(nn.Upsample, **target), {"x": floats(1, 1, 200)}, tolerance=0)


def test_an_average_in_ceil_mode_counts_the_padding_but_nothing_beyond(exported):
    exported(lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), {"x": floats(1, 2, 6, 8)})
