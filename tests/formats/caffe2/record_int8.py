"""Calls of the Int8 operators, and a record of what the real Caffe2 gives for them.

Run it as `record_caffe2.py` is run.
"""

import json
from pathlib import Path

import numpy as np
from caffe2.python import core, workspace

RECORDING = Path(__file__).with_name("caffe2_int8_recorded.json")
_random = np.random.RandomState(0)


def int8(shape, scale, zero):
    return _random.randint(0, 256, shape).astype(np.uint8), scale, zero


def bias(count, scale):
    return _random.randint(-9000, 9000, count).astype(np.int32), scale, 0


def y(scale, zero, **more):
    return {"Y_scale": scale, "Y_zero_point": zero, **more}


X, OTHER = int8((2, 4, 3, 4), 0.05, 100), int8((2, 4, 3, 4), 0.03, 140)
DENSE = X, int8((3, 3, 3, 4), 0.01, 120), bias(3, 0.0005)
DEPTHWISE = X, int8((4, 3, 3, 1), 0.02, 128), bias(4, 0.001)
GROUPED = X, int8((2, 1, 1, 2), 0.02, 128), bias(2, 0.001)
SMALL = (np.uint8([range(9)]).T, 1.0, 4), (np.uint8([[1]]), 1.0, 0), (np.int32([0]), 1.0, 0)
HALVES = np.float32([-90, -0.75, -0.25, 0.25, 0.3, 0.75, 1.25, 200])
ROIS = np.float32([[1, 0.3, 0.6, 2.7, 3.1], [0, 1, 1, 2, 2]])
WINDOW = {"order": "NHWC", "kernel": 3, "pad": 1}

#: For each, the operator, its inputs and its arguments.
CALLS = {
    "Quantize": ("Int8Quantize", [HALVES], y(0.5, 3)),
    "Conv": ("Int8Conv", DENSE, y(0.4, 130, stride=2, **WINDOW)),
    "ConvRelu": ("Int8ConvRelu", DEPTHWISE, y(0.3, 20, group=4, **WINDOW)),
    "grouped": ("Int8Conv", GROUPED, y(0.2, 128, group=2, kernel=1, order="NHWC")),
    "FC": ("Int8FC", [X, int8((5, 48), 0.01, 131), bias(5, 0.0005)], y(0.5, 90)),
    "halves": ("Int8FC", SMALL, y(4.0, 10)),
    "Sum": ("Int8Sum", [X, OTHER], y(0.07, 110)),
    "SumRelu": ("Int8SumRelu", [X, OTHER], y(0.07, 110)),
    "Add": ("Int8Add", [SMALL[0], SMALL[0]], y(4.0, 10)),
    "AddRelu": ("Int8AddRelu", [X, OTHER], y(0.07, 0)),
    "Relu": ("Int8Relu", [X], y(*X[1:])),
    "MaxPool": ("Int8MaxPool", [X], y(*X[1:], stride=2, **WINDOW)),
    "MaxPoolRelu": ("Int8MaxPoolRelu", [X], y(*X[1:], kernel=2, order="NHWC")),
    "AveragePool": ("Int8AveragePool", [X], y(0.03, 90, stride=2, **WINDOW)),
    "AveragePoolRelu": ("Int8AveragePoolRelu", [X], y(0.03, 9, global_pooling=1, order="NHWC")),
    "ResizeNearest": ("Int8ResizeNearest", [X], y(*X[1:], height_scale=1.0, width_scale=2.0)),
    "Softmax": ("Int8Softmax", [int8((3, 5), 0.02, 80)], y(1 / 256, 0)),
    "RoIAlign": ("Int8RoIAlign", [X, ROIS], y(0.04, 99, pooled_h=2, pooled_w=2, order="NHWC")),
}


def filler(name, given):
    if isinstance(given, np.ndarray):
        return core.CreateOperator("GivenTensorFill", [], name, values=given, shape=given.shape)
    data, scale, zero = given
    kind, values = ("", data.tobytes()) if data.dtype == np.uint8 else ("Int", data.tolist())
    arguments = y(scale, zero, values=values, shape=data.shape)
    return core.CreateOperator(f"Int8Given{kind}TensorFill", [], name, **arguments)


def run(kind, inputs, arguments):
    names = [f"x{number}" for number in range(len(inputs))]
    workspace.RunOperatorsOnce(list(map(filler, names, inputs)))
    workspace.RunOperatorOnce(core.CreateOperator(kind, names, "y", **arguments))
    return workspace.FetchInt8Blob("y")


if __name__ == "__main__":
    np.asscalar = lambda array: array.item()  # Caffe2 still calls it.
    results = {name: run(*call) for name, call in CALLS.items()}
    lines = [
        f'"{name}":{json.dumps([data.tolist(), *numbers], separators=",:")}'
        for name, (data, *numbers) in results.items()
    ]
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
