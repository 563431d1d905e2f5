"""Lowered nodes, and the graphs that are the bodies of branches, loops and functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import FLOAT32, NumPyArray
from demitasse.ir.source import SourceNode, Tensors, count_work, follow
from demitasse.ir.values import Value
from demitasse.onnx.precision import to_widen
from demitasse.onnx.registry import Definition, Stacked
from demitasse.onnx.signatures import Signature
from demitasse.onnx.sizes import worked_out
from demitasse.ops.halves import twin


class Subgraph(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    weights: Mapping[str, NumPyArray]
    nodes: Sequence[SourceNode]
    #: The names that it takes from the graphs around it.
    captures: Sequence[str]
    #: The spec of each output, or None.
    declared: Sequence[Any]


class Closure(NamedTuple):
    """A body with what it captures."""

    body: Subgraph
    outer: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        body = self.body
        if len(inputs) != len(body.inputs):
            raise BadValue(f"its body takes {len(body.inputs)} inputs, but gets {len(inputs)}")
        values = {**self.outer, **{name: ir.constant(x) for name, x in body.weights.items()}}
        values.update(zip(body.inputs, inputs, strict=True))
        count_work()
        follow(body.nodes, values)
        return [values[name] for name in body.outputs]


class NodeCall(NamedTuple):
    """What a node does. Its inputs are followed by what the bodies among its attributes capture."""

    kind: str
    definition: Definition
    signature: Signature
    attributes: Mapping[str, Any]
    captures: Sequence[str]

    def __call__(self, *values: Any) -> Sequence[Any]:
        inputs = values[: len(values) - len(self.captures)]
        self.signature.check_values(inputs)
        if (sizes := worked_out(self.kind, inputs, self.attributes)) is not None:
            return [sizes]
        if self.kind != "ConcatFromSequence":
            inputs = tuple([x.apart() if isinstance(x, Stacked) else x for x in inputs])
        outer = dict(zip(self.captures, values[len(inputs) :], strict=True))
        attributes = {
            name: Closure(each, outer) if isinstance(each, Subgraph) else each
            for name, each in self.attributes.items()
        }
        halves = to_widen(self.kind, inputs, attributes)
        inputs = tuple([twin(x, FLOAT32) if n in halves else x for n, x in enumerate(inputs)])
        given = self.definition(*inputs, **attributes)
        results: list[Any] = [given] if isinstance(given, Value | Tensors) else list(given)
        for place, y in enumerate(results if halves else ()):
            if (kin := self.signature.kin_of(place, halves)) is not None:
                results[place] = twin(y, halves[kin])
        return results
