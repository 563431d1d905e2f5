"""Which nodes of a graph for a GPU the CPU must run. This needs no GPU, nor PyTorch."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from demitasse.ir.graph import needed_by
from demitasse.ir.nodes import HostCall, Node
from demitasse.ir.tracer import Tracer
from demitasse.ir.values import Value
from demitasse.primitives.quantize import Quantize


def runs_on_host(node: Node) -> bool:
    """The search for a row's best range is so sensitive that only one order of sums will do."""
    is_search = isinstance(node.primitive, Quantize) and node.primitive.searches
    has_strings = any(value.dtype.hasobject for value in node.values)
    return is_search or has_strings or isinstance(node.primitive, HostCall)


def needs_the_cpu(tracer: Tracer, outputs: Sequence[Value], counters: Collection[int]) -> bool:
    """Whether the CPU does any of the work, but for that on `counters`, which are its own."""
    graph = tracer.graph
    nodes = needed_by(graph.nodes, outputs)
    used = {x.slot for x in [*outputs, *(x for node in nodes for x in node.inputs if x)]}
    # NumPy may have worked these out from values that were read.
    derived = {x for x in graph.constants if x >= tracer.first_read and graph.slots[x].ndim}
    return bool(any(x.dtype.hasobject for x in graph.slots) or used & derived) or any(
        runs_on_host(node)
        and not (node.inputs and all(x and x.slot in counters for x in node.inputs))
        for node in nodes
    )
