"""`Recording`: a forward graph that is kept, so that gradients can be traced from it later.

Its run also gives the *residuals*: the values on the way that a gradient will read. They are the
pullback's own, even where one is also a result, since results belong to the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from demitasse import ir
from demitasse.errors import BadValue, Error
from demitasse.ir.containers import PackedTable, arrays_in, map_arrays
from demitasse.ir.dtypes import is_float
from demitasse.ir.graph import needed_by
from demitasse.ir.interpreter import using
from demitasse.ir.nodes import HostCall, Node
from demitasse.ir.tracer import Tracer
from demitasse.ir.values import Value
from demitasse.passes import autodiff
from demitasse.primitives.segments.reduce import Reduce


class Read(NamedTuple):
    """An array that a gradient reads, by its number among those that are held."""

    array: int
    #: For a table: the indices that are gathered from it, and along which axis.
    indices: int | None = None
    axis: int = 0


class Replayed(NamedTuple):
    nodes: list[Node]
    arguments: dict[str, Value]
    result: Any


class Recording:
    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        arguments: Mapping[str, Value],
        result: Any,
    ) -> None:
        """Of the current trace. The `arguments` are those of its inputs that have gradients."""
        graph = ir.tracer().graph
        self._scope, self._slots = graph.scope, list(graph.slots)
        self._constants = {slot: x.array() for slot, x in graph.constants.items()}
        self._nodes = [node for node in nodes if node.outputs or not node.late_sizes]
        self.arguments, self.result = dict(arguments), result
        #: The slots whose arrays a pullback holds.
        self.held = [x.slot for x in inputs]
        #: The inputs of the scope that anything here depends on.
        self.symbols = self._symbols([self._nodes, self._slots, result])
        #: By argument, what its gradient reads.
        self.reads: dict[str, list[Read]] = {}

    def _symbols(self, tree: Any) -> list[Any]:
        atoms, found = self._scope.atoms, dict[int, Any]()
        pending = ir.sizes_in(tree) if atoms else []
        while pending:
            for number in {n for monomial, _ in pending.pop().terms for n in monomial} - {*found}:
                found[number] = self._scope.size_of(number)
                pending += ir.sizes_in([atoms[number].a, atoms[number].b])
        return [
            size for number, size in sorted(found.items()) if atoms[number].operation == "input"
        ]

    def key(self) -> Hashable:
        """The same for recordings that compute the same. It must have no `Size`."""

        def frozen(tree: Any) -> Hashable:
            if type(tree) is Value:
                return tree.elements, tree.dtype
            if isinstance(tree, PackedTable):
                return frozen(tree._bytes), tree._packing
            if isinstance(tree, dict | list | tuple):
                return type(tree), *map(frozen, tree.items() if isinstance(tree, dict) else tree)
            return tree  # type: ignore[no-any-return]

        nodes = [(type(x.primitive), x.primitive, frozen(x[1:])) for x in self._nodes]
        constants = [(slot, x.shape, x.dtype, x.tobytes()) for slot, x in self._constants.items()]
        return *nodes, *constants, frozen([self.held, self.arguments, self.result])

    def replay(
        self, values: Sequence[Value], sizes: Sequence[int], checks: bool = False
    ) -> Replayed:
        """Add it to the current trace, with values for what is held and for the symbols."""
        return self._replay(values, sizes, checks)[0]

    def _replay(
        self, values: Sequence[Value], sizes: Sequence[int], checks: bool = False
    ) -> tuple[Replayed, dict[int, Value]]:
        tracer, scope = ir.tracer(), self._scope
        given = {symbol.atom: x for symbol, x in zip(self.symbols, sizes, strict=True)}
        atoms = scope.values([given.get(n, scope.atoms[n].example) for n in scope.inputs])
        resize: Callable[[Any], Any] = partial(ir.map_sizes, partial(ir.value_of, atoms=atoms))
        homes = dict(zip(self.held, values, strict=True))
        if any(x.shape != resize(self._slots[slot].shape) for slot, x in homes.items()):
            raise BadValue("an argument has changed its shape since the call")
        ready = {x.slot for x in values}

        def moved(value: Value) -> Value:
            if value.slot not in homes:
                whole, array = self._slots[value.slot], self._constants.get(value.slot)
                is_new = array is None
                homes[value.slot] = (
                    tracer.new(resize(whole.shape), whole.dtype) if is_new else ir.constant(array)
                )
            resized: Value = resize(value)
            return replace(resized, slot=homes[value.slot].slot)

        nodes = []
        for node in [node for node in self._nodes if node.outputs or checks]:
            arrays = map_arrays(moved, [node.inputs, node.outputs, node.residuals])
            nodes.append(Node(resize(node.primitive), arrays[0], arrays[1], residuals=arrays[2]))
            # What is held is not computed again.
            outputs = [tracer.new(x.shape, x.dtype) if x.slot in ready else x for x in arrays[1]]
            tracer.add(nodes[-1]._replace(outputs=outputs))
        return Replayed(nodes, *map_arrays(moved, [self.arguments, self.result])), homes

    def keep_residuals(self) -> list[Value]:
        """Find what the gradients read, by tracing them for the example. Gives what to hold too."""
        graph, examples = ir.tracer().graph, partial(ir.map_sizes, lambda size: size.example)
        with using(Tracer(graph.evaluator, unknown="guess")) as tracer:
            given = [tracer.input(examples(x.shape), x.dtype) for x in self._wholes(self.held)]
            (nodes, arguments, result), homes = self._replay(given, examples(self.symbols))
            start, read = len(tracer.graph.nodes), dict[str, set[int]]()
            floats = [x for x in arrays_in(result) if is_float(x.dtype)]
            seeds = [(x, tracer.input(x.shape, x.dtype)) for x in floats]
            try:
                grads = autodiff.gradients(nodes, seeds, [*arguments.values()])
            except Error:  # The pullback will raise it, if it is asked for that gradient.
                self.reads = {name: [*map(Read, range(len(given)))] for name in arguments}
                grads = []
            for name, grad in zip(arguments, grads, strict=False):
                live = needed_by(tracer.graph.nodes[start:], arrays_in(grad))
                used = {x.slot for node in live for x in node.values}
                read[name] = {slot for slot, home in homes.items() if home.slot in used}
        self.reads |= {name: self._reads(slots) for name, slots in read.items()}
        # A call's own numbers are not at hand later, so all that is made of them is held.
        wanted = {x.slot for n in self._nodes if type(n.primitive) is HostCall for x in n.outputs}
        made = {x.slot for node in self._nodes for x in node.outputs}
        residuals = sorted(made & wanted.union(*read.values()) - {*self.held})
        self.held += residuals
        return self._wholes(residuals)

    def _wholes(self, slots: Sequence[int]) -> list[Value]:
        return [self._slots[slot] for slot in slots]

    def _reads(self, slots: set[int]) -> list[Read]:
        found = []
        for number, slot in enumerate(self.held):
            uses = [
                x for x in self._nodes if x.outputs and any(y and y.slot == slot for y in x.inputs)
            ]
            match uses:
                case [Node(Reduce() as reduce, [table, _, _, _, _, Value() as indices])] if (
                    table.slot == slot
                    and indices.slot in self.held
                    and not (table.is_view or indices.is_view)
                ):
                    each = Read(number, self.held.index(indices.slot), reduce.axis)
                case _:
                    each = Read(number)
            found += [each] * (slot in slots)
        return found
