"""Shapes, types and costs, by tracing operators without running them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from demitasse.caffe2.runtime.nodes import Node
from demitasse.caffe2.runtime.schema import schemas
from demitasse.graph.trace import Unknown
from demitasse.ops.spec import Spec


class OperatorCost(NamedTuple):
    flops: int
    bytes_written: int
    bytes_read: int


def infer(nets: Iterable[Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A spec or an array for each blob that can be worked out from those given.

    Where a shape depends on values, those of given arrays and of constants are used.
    """
    known = {name: each for name, each in given.items() if isinstance(each, np.ndarray | Spec)}
    for net in nets:
        for position, op in enumerate(net.op):
            found: list[Any] = []
            if op.type in schemas() and all(name in known for name in op.input):
                found = _outputs(Node(op, net, position), [known[name] for name in op.input])
            for name in op.output:
                known.pop(name, None)
            known.update(zip(op.output, found, strict=False))
    return known


def _outputs(node: Node, inputs: list[Any]) -> list[Any]:
    try:
        with node.explaining():
            front, outputs = node.trace(inputs)
    except Unknown:
        return []
    fixed = zip(map(front.fixed, outputs), outputs, strict=True)
    return [Spec(x.shape, x.dtype) if array is None else array for array, x in fixed]


def cost(op: Any, inputs: list[Any]) -> OperatorCost:
    node = Node(op)
    try:
        with node.explaining():
            node.schema.inputs.check(len(inputs), "blobs")
            front, outputs = node.trace(inputs)
    except Unknown:
        raise node.error("it has no rule for its shapes, so its cost is not known") from None
    flops, read, written, _ = front.cost(outputs)
    return OperatorCost(flops or 0, written or 0, read or 0)
