"""`Graph`: what a trace records, and the passes rewrite."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from demitasse.ir.constants import Constant, Store
from demitasse.ir.dtypes import DType, NumPyArray
from demitasse.ir.nodes import Node
from demitasse.ir.numbers import Function
from demitasse.ir.primitive import Array, Arrays, Primitive
from demitasse.ir.values import Value
from demitasse.jit.sizes import Scope, example_of
from demitasse.jit.trees import sizes_in


class Evaluates(Protocol):
    """What a graph needs in order to compute values before it is compiled."""

    def array(self, value: Any, name: str) -> Array: ...
    def integers(self, value: Any, name: str) -> Array: ...
    def run(self, node: Node, slots: Any) -> None:
        """Fill the slots of a node's outputs. It has no `Size`."""


class Graph:
    """Each element of a slot is written once, before it is read, but by a node that is in place."""

    def __init__(self, evaluator: Evaluates, scope: Scope, store: Store) -> None:
        self.evaluator, self.scope, self.store = evaluator, scope, store
        #: The whole of each slot.
        self.slots: list[Value] = []
        self.nodes: list[Node] = []
        #: The slot of each array that a run is given, or None for one that is absent.
        self.inputs: list[int | None] = []
        #: The strides of the inputs that are not row-major. Until `fold_views`, no value has them.
        self.strides: dict[int, tuple[int, ...]] = {}
        self.outputs: list[Value] = []
        #: The outputs, by number, that may be views of an input.
        self.aliases: set[int] = set()
        self.constants: dict[int, Constant] = {}
        #: Slots that follow from a model's inputs, and so are constants only for some sizes.
        self.derived: set[int] = set()
        #: The guards on numbers: functions, and what each must give.
        self.conditions: list[tuple[Function, Any]] = []

    def new(self, shape: Sequence[Any], dtype: DType) -> Value:
        self.slots.append(Value.filling(len(self.slots), shape, dtype))
        return self.slots[-1]

    def constant(self, array: NumPyArray) -> Value:
        value = self.new(array.shape, array.dtype)
        self.constants[value.slot] = self.store.given(array)
        return value

    def node(self, primitive: Primitive, inputs: Arrays, origin: tuple[Any, ...] = ()) -> Node:
        """One that fills new slots. It is not yet among the nodes."""
        outputs = [self.new(spec.shape, spec.dtype) for spec in primitive.shapes(inputs)]
        return Node(primitive, list(inputs), outputs, origin)

    def varies(self, tree: Any) -> bool:
        """Whether it holds a `Size`."""
        return bool(self.scope.atoms and sizes_in(tree))

    def is_whole(self, value: Value) -> bool:
        whole = self.slots[value.slot]
        return value is whole or value.elements == whole.elements

    def makers(self) -> dict[int, Node]:
        return {x.slot: node for node in self.nodes for x in node.outputs}

    def readers(self) -> dict[int, set[int]]:
        """By slot, the `id` of each node that reads it, and 0 if it is an output."""
        readers = defaultdict[int, set[int]](set, {x.slot: {0} for x in self.outputs})
        for node in self.nodes:
            for value in filter(None, node.inputs):
                readers[value.slot].add(id(node))
        return readers

    def is_constant(self, value: Value | None) -> bool:
        return value is None or (value.slot in self.constants and not self.varies(value))

    def is_weight(self, value: Value | None) -> bool:
        """Whether it is a constant at any sizes. Only such may change how a result is rounded."""
        return value is None or (self.is_constant(value) and value.slot not in self.derived)

    def array(self, constant: Value) -> NumPyArray:
        return constant.among({constant.slot: self.constants[constant.slot].array()})

    def private(self) -> set[int]:
        """The slots that only one node reads, and only as they are."""
        readers: dict[int, set[int]] = defaultdict(set)
        for number, node in enumerate(self.nodes):
            for value in filter(None, node.inputs):
                readers[value.slot] |= {number} if self.is_whole(value) else {number, -1}
        given_out = {value.slot for value in self.outputs}
        return {slot for slot, nodes in readers.items() if len(nodes) == 1} - given_out

    def __str__(self) -> str:
        def name(x: Value | None) -> str:
            if x is None:
                return "None"
            view = f"[{x.offset}:{x.shape}:{x.strides}]" * (not self.is_whole(x))
            return f"{'const' if x.slot in self.constants else 'v'}{x.slot}{view}"

        def declared(values: Iterable[Value]) -> str:
            def size(n: int) -> str:
                return f"{example_of(n)}{'?' * self.varies(n)}"

            return ", ".join(
                f"{name(x)}: {x.dtype}[{', '.join(map(size, x.shape))}]" for x in values
            )

        lines = [f"graph({declared(self.slots[n] for n in self.inputs if n is not None)}):"]
        for node in self.nodes:
            call = f"{type(node.primitive).__name__}({', '.join(map(name, node.inputs))})"
            lines.append(f"  {declared(node.outputs)} = {call}" if node.outputs else f"  {call}")
        return "\n".join([*lines, f"  return {', '.join(map(name, self.outputs))}"])


def needed_by(nodes: Sequence[Node], values: Iterable[Value], effects: bool = True) -> list[Node]:
    """The nodes that some values need; with `effects`, also those that check, read or update."""
    wanted, kept = {value.slot for value in values}, []
    for node in reversed(nodes):
        if (effects and node.has_effect) or any(value.slot in wanted for value in node.outputs):
            wanted.update([value.slot for value in node.inputs if value is not None])
            kept.append(node)
    return kept[::-1]


def together(*nodes: Node) -> tuple[Any, ...]:
    """The origin of a node that does the work of several."""
    return tuple({id(each): each for node in nodes for each in node.origin}.values())
