"""Whole ONNX models, against ONNX Runtime and OpenVINO."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

PEERS = ("onnxruntime", "openvino")
HEADLINES = "ResNet-18", "ResNet-50", "MobileNetV2", "SqueezeNet"
OTHERS = "EfficientNet-B0", "DenseNet-121", "U-Net", "ResNeXt-26", "GoogLeNet", "ViT-Ti", "DLRM"


class Case(NamedTuple):
    name: str
    batch: int
    variant: str = ""
    #: Where its files are, once it is prepared.
    folder: str = ""

    def __str__(self):
        return f"{self.name}, batch {self.batch}" + f", {self.variant}" * bool(self.variant)

    @property
    def group(self):
        return str(self)

    @property
    def path(self):
        return str(Path(self.folder, "model.onnx"))

    def inputs(self):
        rng = np.random.default_rng(0)
        if self.name != "DLRM":
            return {"x": rng.standard_normal((self.batch, 3, 224, 224), np.float32)}
        return {
            "dense": rng.standard_normal((self.batch, 13), np.float32),
            "indices": rng.integers(0, 100_000, (8, self.batch * 20)),
            "offsets": np.tile(np.arange(self.batch) * 20, (8, 1)),
        }


@functools.cache
def folder():
    atexit.register(shutil.rmtree, made := tempfile.mkdtemp(), ignore_errors=True)
    return made


def prepare(case):
    from benchmarks.models.architectures import ARCHITECTURES, export

    case = case._replace(folder=folder())
    export(ARCHITECTURES[case.name], case.inputs(), case.path)
    return case


def share_of_limit(case, seconds):
    return ""


def cases(seed, full):
    for name in HEADLINES + OTHERS * full:
        for batch in (16, 256) if name == "DLRM" else (1, 8):
            yield Case(name, batch)
