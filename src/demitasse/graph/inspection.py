"""The shapes and the work of each node, as far as they follow without running the graph."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from demitasse.graph import tracing
from demitasse.graph.form import SourceGraph, SourceNode, blaming
from demitasse.graph.trace import Unknown
from demitasse.graph.values import Value
from demitasse.ir.spec import Spec


class Facts(NamedTuple):
    """None stands for what is unknown."""

    node: SourceNode
    outputs: list[Spec | None]
    #: Work on constants alone is done once, and does not count.
    flops: int | None
    parameter_bytes: int


def inspect(graph: SourceGraph, inputs: Mapping[str, Spec]) -> list[Facts]:
    """Inputs whose specs are not given in full leave unknown whatever depends on them."""
    front, values = tracing.begin(graph, {n: x for n, x in inputs.items() if None not in x.shape})
    found = []
    for node in graph.nodes:
        before, flops = len(front._steps), None
        if node.define and all(name in values for name in node.inputs if name):
            with blaming(lambda: graph.source), suppress(Unknown):
                front.follow([node], values)
                steps = [
                    x for x in front._steps[before:] if not all(map(front.is_fixed, x.outputs))
                ]
                flops = sum(step.cost().flops or 0 for step in steps)
        for name in node.outputs if flops is None else ():
            values.pop(name, None)
        outputs = [values.get(name) for name in node.outputs]
        specs = [Spec(x.shape, x.dtype) if isinstance(x, Value) else None for x in outputs]
        weights = [graph.weights[name] for name in set(node.inputs) if name in graph.weights]
        found.append(Facts(node, specs, flops, sum(each.nbytes for each in weights)))
    return found
