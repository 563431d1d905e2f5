"""Shapes, types and costs, by tracing operators without running them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import schemas
from demitasse.errors import BadType
from demitasse.ir.graph import Graph, needed_by
from demitasse.ir.spec import Spec, bytes_of
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value


class OperatorCost(NamedTuple):
    flops: int
    bytes_written: int
    bytes_read: int


#: What a blob of unstated type is taken for, and how many choices are tried for one operator.
_GUESSES, _ATTEMPTS = ("float32", "int32", "uint8", "bool", "int64"), 5**4


def infer(
    nets: Iterable[Any], given: Mapping[str, Any], untyped: Collection[str] = ()
) -> dict[str, Any]:
    """A spec or an array for each blob that can be worked out from those given.

    Where a shape depends on values, those of given arrays and of constants are used.
    The `untyped` are floats, but for an operator that needs them to be indices, say.
    """
    known = {name: each for name, each in given.items() if isinstance(each, np.ndarray | Spec)}
    doubtful = set(untyped)
    for net in nets:
        for position, op in enumerate(net.op):
            found: list[Any] = []
            if op.type in schemas() and all(name in known for name in op.input):
                found = _outputs(NetOperator(op, net, position), known, doubtful)
            inherits = not doubtful.isdisjoint(op.input)
            doubtful.difference_update(op.output)
            for name in [*op.output, *subnets.uses(op).writes]:
                known.pop(name, None)
            for name, each in zip(op.output, found, strict=False):
                known[name] = each
                if inherits and isinstance(each, Spec) and each.dtype == np.float32:
                    doubtful.add(name)
    return known


def _trace(node: NetOperator, known: Mapping[str, Any], doubtful: Collection[str]) -> Any:
    choices = [
        [Spec(known[name].shape, dtype) for dtype in _GUESSES]
        if name in doubtful
        else [known[name]]
        for name in node.proto.input
    ]
    errors = []
    for inputs in itertools.islice(itertools.product(*choices), _ATTEMPTS):
        try:
            return node.trace(inputs)
        except BadType as error:
            errors.append(error)
    raise errors[0]


def _outputs(node: NetOperator, known: Mapping[str, Any], doubtful: Collection[str]) -> list[Any]:
    try:
        with node.explaining():
            tracer, outputs = _trace(node, known, doubtful)
    except Unknown:
        return []
    graph = tracer.graph
    return [graph.array(x) if graph.is_constant(x) else Spec(x.shape, x.dtype) for x in outputs]


def cost(op: Any, inputs: list[Any]) -> OperatorCost:
    node = NetOperator(op)
    try:
        with node.explaining():
            node.schema.inputs.check(len(inputs), "blobs")
            tracer, outputs = node.trace(inputs)
    except Unknown:
        raise node.error("it has no rule for its shapes, so its cost is not known") from None
    return _cost(tracer.graph, outputs)


def _cost(graph: Graph, outputs: Sequence[Value]) -> OperatorCost:
    """Each input counts once as read, but a gathered row every time that it is gathered."""
    flops, read, written, seen = 0, 0, 0, dict.fromkeys(graph.inputs, 0)
    nodes = needed_by(graph.nodes, outputs)
    for node in nodes:
        cost = node.cost()
        flops += cost.flops or 0
        given = bytes_of(*(x for x in node.inputs if x and x.slot in seen)) or 0
        read += max((cost.bytes_read or 0) - (bytes_of(*node.inputs) or 0), -given)
        written += (cost.bytes_written or 0) * node.in_place
    updated = {x.slot for node in nodes if node.in_place for x in node.outputs}
    copied = [value for value in outputs if value.slot not in updated]
    used = [*(value for node in nodes for value in node.inputs if value), *copied]
    for slot, _, size in {(x.slot, x.offset, x.nbytes) for x in used if x.slot in seen}:
        seen[slot] = min(seen[slot] + size, graph.slots[slot].nbytes)
    return OperatorCost(flops, written + (bytes_of(*copied) or 0), read + sum(seen.values()))
