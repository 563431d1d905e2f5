"""Where values really lie: the strides of inputs, copies that can be spared, and the outputs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from demitasse.errors import BadValue
from demitasse.ir.graph import Graph
from demitasse.ir.nodes import Copy, Node
from demitasse.ir.values import Value
from demitasse.jit.sizes import stage_of
from demitasse.primitives.movement import Transpose

#: A constant of so few bytes is not worth a kernel.
_FEW_BYTES = 1 << 12


def copying(source: Value, target: Value, origin: tuple[Any, ...] = ()) -> Node:
    is_opaque = source.dtype.hasobject or source.dtype.names
    primitive = Copy() if is_opaque else Transpose(tuple(range(source.ndim)))
    return Node(primitive, [source], [target], origin)


class Homes:
    """Slots whose elements lie elsewhere. One is filled after all if a view cannot do without."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._filled = graph, set[int]()
        self.moved: dict[int, Value] = {}
        #: The new nodes of the graph.
        self.nodes: list[Node] = []

    def find(self, value: Any) -> Any:
        if value is None or value.slot not in self.moved:
            return value
        view = value.through(home := self.moved[value.slot])
        if view is None and value.slot not in self._filled:
            self.nodes.append(copying(home, self._graph.slots[value.slot]))
            self._filled.add(value.slot)
        return view or value


def fold_views(graph: Graph) -> None:
    """Afterwards every value has its real strides, and every copy is a kernel's."""
    homes = Homes(graph)
    for number, slot in enumerate(graph.inputs):
        if slot is not None and slot in graph.strides:
            real = replace(graph.slots[slot], slot=len(graph.slots), strides=graph.strides[slot])
            real.is_view = True
            graph.slots.append(real)
            homes.moved[slot], graph.inputs[number] = real, real.slot
    for node in graph.nodes:
        inputs, outputs = list(map(homes.find, node.inputs)), node.outputs
        if node.in_place:
            outputs = list(map(homes.find, outputs))
            if any(x.slot in homes.moved for x in outputs):
                raise BadValue("an array to write to cannot take another shape in its strides")
        if not isinstance(node.primitive, Copy):
            homes.nodes.append(node._replace(inputs=inputs, outputs=outputs))
        elif node.primitive.is_lazy:
            homes.moved[outputs[0].slot] = inputs[0]
        else:
            homes.nodes.append(_copy(graph, inputs[0], outputs[0], node.origin))
    graph.outputs = list(map(homes.find, graph.outputs))
    graph.nodes, graph.strides = homes.nodes, {}


def _copy(graph: Graph, source: Value, target: Value, origin: tuple[Any, ...] = ()) -> Node:
    if graph.is_constant(source) and source.nbytes <= _FEW_BYTES:
        return Node(Copy(), [source], [target], origin)
    return copying(source, target, origin)


def own_outputs(graph: Graph) -> None:
    """Each output gets a row-major slot that holds nothing else."""
    inputs, taken = set(graph.inputs), set(graph.constants)
    for number, value in enumerate(graph.outputs):
        is_free = value.slot not in (taken if number in graph.aliases else taken | inputs)
        whole = graph.slots[value.slot]
        # The slot is allocated in the output's shape, which must be known by then.
        is_free &= max(map(stage_of, value.shape), default=0) <= stage_of(whole.size)
        if not (is_free and value.is_contiguous and value.size == whole.size):
            graph.outputs[number] = graph.new(value.shape, value.dtype)
            graph.nodes.append(_copy(graph, value, graph.outputs[number]))
        taken.add(graph.outputs[number].slot)
