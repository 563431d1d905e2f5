"""Which nodes of a graph for a GPU the CPU must run. This needs no GPU, nor PyTorch."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from demitasse.ir.graph import Graph, needed_by
from demitasse.ir.nodes import HostCall, Node
from demitasse.ir.values import Value
from demitasse.primitives.boxes import SuppressInGroups
from demitasse.primitives.quantize import Quantize


def runs_on_host(node: Node) -> bool:
    """The search for a row's best range is so sensitive that only one order of sums will do."""
    is_search = isinstance(node.primitive, Quantize) and node.primitive.searches
    has_strings = any(value.dtype.hasobject for value in node.values)
    return is_search or has_strings or isinstance(node.primitive, HostCall | SuppressInGroups)


def needs_the_cpu(graph: Graph, outputs: Sequence[Value], counters: Collection[int]) -> bool:
    """Whether the CPU does any of the work, but for that on sizes and on `counters`, its own."""

    def is_its_own(node: Node) -> bool:
        if node.inputs:
            return all(x and x.slot in counters for x in node.inputs)
        return not node.primitive.is_random and node.outputs[0].ndim < 2

    nodes = filter(runs_on_host, needed_by(graph.nodes, outputs, effects=False))
    return any(x.dtype.hasobject for x in graph.slots) or not all(map(is_its_own, nodes))
