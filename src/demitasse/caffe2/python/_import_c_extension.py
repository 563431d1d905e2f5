"""What Caffe2 has in C++, as far as programs reach for it. It is also `workspace.C`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse.caffe2.python._databases import (
    DB,
    Cursor,
    Mode,
    Transaction,
    create_db,
    registered_dbs,
)
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.blobs import Tensor as TensorCPU
from demitasse.caffe2.runtime.errors import lacking
from demitasse.caffe2.runtime.nets import CreatedNet as Net
from demitasse.caffe2.runtime.predictor import Predictor
from demitasse.caffe2.runtime.schema import Argument, Ports, Schema, schemas
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.cuda.presence import device_count

__all__ = [
    "DB", "Blob", "Cursor", "Mode", "Net", "OpSchema", "Predictor", "TensorCPU", "Transaction",
    "Workspace", "create_db", "registered_dbs", "registered_operators",
]  # fmt: skip

has_hip_support = has_mkldnn = use_mkldnn = False
is_asan = has_fbgemm = define_caffe2_no_operator_schema = False


def __getattr__(name: str) -> bool:
    """These are found only when asked for, as that may import PyTorch."""
    if name not in ("has_gpu_support", "has_cuda_support"):
        lacking("workspace.C", name)
    return device_count() > 0


def registered_operators() -> list[str]:
    return sorted(schemas())


def benchmark_net(name: str, warmup_runs: int, main_runs: int, run_individual: bool) -> list[float]:
    return Workspace.current.net(name).benchmark(warmup_runs, main_runs, run_individual)


def _described(ports: Ports) -> list[tuple[str, str]]:
    pairs = zip(ports.names, ports.spelling, strict=True)
    return [
        (name, "A list." * ("..." in text) + "Optional." * ("?" in text)) for name, text in pairs
    ]


class OpSchema:
    Argument = Argument

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.doc, self.args = schema.doc, list(schema.args)
        self.min_input, self.max_input = schema.inputs.least, schema.inputs.most
        self.min_output, self.max_output = schema.outputs.least, schema.outputs.most
        self.input_desc, self.output_desc = _described(schema.inputs), _described(schema.outputs)

    @staticmethod
    def get(name: str) -> OpSchema | None:
        return OpSchema(schemas()[name]) if name in schemas() else None

    def num_inputs_allowed(self, count: int) -> bool:
        return self.min_input <= count <= self.max_input

    def num_outputs_allowed(self, count: int) -> bool:
        return self.min_output <= count <= self.max_output

    def num_inputs_outputs_allowed(self, inputs: int, outputs: int) -> bool:
        return self.num_inputs_allowed(inputs) and self.num_outputs_allowed(outputs)

    def inplace_enforced(self, read: int, written: int) -> bool:
        names: Sequence[Any] = self._schema.inputs.name(read), self._schema.outputs.name(written)
        return names[0] == names[1] and names[0] in self._schema.in_place.split()
