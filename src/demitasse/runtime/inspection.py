"""The shapes and the work of each node, as far as they follow without running the graph."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from demitasse.ir.interpreter import using
from demitasse.ir.source import SourceGraph, SourceNode, begin, blaming, follow
from demitasse.ir.spec import Spec, total
from demitasse.ir.tracer import Tracer, Unknown
from demitasse.ir.values import Value
from demitasse.runtime.evaluator import EVALUATOR


class Facts(NamedTuple):
    """None stands for what is unknown."""

    node: SourceNode
    outputs: list[Spec | None]
    #: Work on constants alone is done once, and does not count.
    flops: int | None
    parameter_bytes: int


def inspect(graph: SourceGraph, inputs: Mapping[str, Spec]) -> list[Facts]:
    """Inputs whose specs are not given in full leave unknown whatever depends on them."""
    with using(Tracer(EVALUATOR)) as tracer:
        known = {
            n: tracer.input(x.shape, x.dtype) for n, x in inputs.items() if None not in x.shape
        }
        return _facts(graph, tracer, begin(graph, known))


def _facts(graph: SourceGraph, tracer: Tracer, values: dict[str, Any]) -> list[Facts]:
    found, nodes = [], tracer.graph.nodes
    for node in graph.nodes:
        before, flops, is_traced = len(nodes), None, False
        if node.define and all(name in values for name in node.inputs if name):
            with blaming(lambda: graph.source), suppress(Unknown):
                follow([node], values)
                added = [x for x in nodes[before:] if not all(map(tracer.is_fixed, x.outputs))]
                flops, is_traced = total(*[each.cost().flops for each in added]), True
        for name in () if is_traced else node.outputs:
            values.pop(name, None)
        outputs = [values.get(name) for name in node.outputs]
        specs = [Spec(x.shape, x.dtype) if isinstance(x, Value) else None for x in outputs]
        weights = [graph.weights[name] for name in set(node.inputs) if name in graph.weights]
        found.append(Facts(node, specs, flops, sum(each.nbytes for each in weights)))
    return found
