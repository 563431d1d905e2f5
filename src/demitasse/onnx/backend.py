"""The interface of `onnx.backend`, as a class and as the functions of this module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, defs, helper
from onnx.backend import base

from demitasse.errors import BadType, BadValue, Error
from demitasse.ir.source import listing
from demitasse.onnx.lowering import lower
from demitasse.runtime.model import Model

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, model: Model, outputs: Sequence[str]) -> None:
        self._model, self._outputs = model, outputs
        self._results: Any = base.namedtupledict("Outputs", outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by place or by name. Give a dict of inputs, a list, or the only one."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(names := self._model.inputs):
                raise BadValue(f"the model takes {listing(names)}, but got {len(arrays)} arrays")
            inputs = dict(zip(names, arrays, strict=True))
        results = self._model.run(inputs)
        outputs: tuple[Any, ...] = self._results(*map(results.get, self._outputs))
        return outputs


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if not isinstance(model, ModelProto):
            raise BadType(f"model is a {type(model).__name__}, but must be an onnx.ModelProto")
        if not cls.supports_device(device):
            raise BadValue(f"device is {device!r}, but must be 'CPU'")
        graph = lower(model, f"the model {model.graph.name!r}")
        return _Prepared(Model(graph), [each.name for each in model.graph.output])

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version` is by default the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise BadValue(f"the node takes {listing(names)}, but got {len(inputs)} arrays")
            inputs = dict(zip(names, map(np.asarray, inputs), strict=True))
        given, results = (
            [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(side) if name]
            for side in (names, node.output)
        )
        version = kwargs.get("opset_version", defs.onnx_opset_version())
        graph = helper.make_graph([node], node.op_type, given, results)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device).run(inputs)


is_compatible, prepare, supports_device = (
    Backend.is_compatible,
    Backend.prepare,
    Backend.supports_device,
)
run_model, run_node = Backend.run_model, Backend.run_node
