"""From a graph to the *stages* of its run, and the chain that its kernels are called from.

One stage works out sizes and tests guards, one runs consecutive kernels as a single native call,
and one runs a node in Python. Only slots that Python sees are arrays. The rest lie in an arena,
where they take turns.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from demitasse.ir.control import Enter, Leave
from demitasse.ir.dtypes import INT32, INT64
from demitasse.ir.graph import Graph
from demitasse.ir.nodes import Empty, Node, ReadSize, Require
from demitasse.ir.numbers import Number
from demitasse.ir.values import Value
from demitasse.jit.chain import Chain
from demitasse.jit.instructions import ZERO, Op, Operand, Resource
from demitasse.jit.sizes import Size, Terms, stage_of
from demitasse.jit.trees import sizes_in, substitution
from demitasse.runtime import allocator
from demitasse.runtime.arena import Life, arrange
from demitasse.runtime.arrays import address_of
from demitasse.runtime.frames import Backend
from demitasse.runtime.planning import Planner

#: Given the items of some long work and its name, yields them and shows progress.
Tracker = Callable[[Sequence[Any], str], Iterable[Any]]

SIZES, KERNELS, PYTHON = range(3)


def silently(items: Sequence[Any], doing: str) -> Iterable[Any]:
    return items


class BuildOptions(NamedTuple):
    #: It owns its constants and so may pack them, its sizes are open, and errors name its nodes.
    is_model: bool = False
    backend: Backend | None = None
    #: Each node is a stage of its own.
    apart: bool = False
    track: Tracker = silently
    #: In place of the usual ones.
    passes: Sequence[Callable[[Graph], None]] = ()


class Stage(NamedTuple):
    kind: int
    nodes: Sequence[Node]
    #: For Python, what gives the node with the sizes and numbers of a run.
    section: Any
    #: The arrays to allocate: a slot, a shape or else its operands, and a dtype.
    fresh: list[tuple[int, Any, Any, Any]]
    #: The slots whose addresses its section takes, and those that are not needed after it.
    taken: list[int]
    ends: list[int]


class CallSite(NamedTuple):
    planner: Planner
    #: The address of each array, and the value of each atom that the node depends on.
    addresses: list[Operand]
    atoms: list[Operand]
    #: By their places among its arrays, with an offset.
    constants: dict[int, Any]


Settler: TypeAlias = Callable[[Any, Sequence[Any]], Any]


def _is_native_read(graph: Graph, node: Node) -> bool:
    if not (isinstance(node.primitive, ReadSize) and 0 < len(node.late_sizes) <= 64):
        return False
    (x,) = node.inputs
    return x.dtype in (INT32, INT64) and not (x.is_view or x.slot in graph.constants)


class Staging:
    """Lays the slots out, and writes the chain and the stages."""

    def __init__(self, graph: Graph, sizes: Sequence[int], options: BuildOptions) -> None:
        """`sizes` are wanted at the end of a run."""
        self._graph, self._options = graph, options
        self.chain, self.sites, self.stages = Chain(graph.scope), list[CallSite](), list[Stage]()
        #: Where the sizes that Python needs will be.
        self.operands: dict[Terms, Operand] = {}
        nodes = [x for x in graph.nodes if type(x.primitive) is not Require]
        #: The slots that Python reads or fills.
        self.seen = {
            x.slot
            for node in nodes
            if not (self._is_kernel(node) or self._is_empty(node))
            for x in node.values
        }
        filled = {x.slot for node in nodes if self._is_kernel(node) for x in node.outputs}
        self._nodes = [x for x in nodes if not self._is_empty(x) or x.outputs[0].slot not in filled]
        self.seen |= {x.outputs[0].slot for x in self._nodes if self._is_empty(x)}
        self._results = {x.slot: x for x in graph.outputs}
        self.seen |= self._results.keys() & set(graph.inputs)
        #: The register that holds the address of a slot or its arena, and an offset from that.
        self._bases: dict[int, tuple[int, int]] = {}
        self._lives: dict[int, Life] = {}
        for number, node in enumerate(self._nodes):
            for slot in {x.slot for x in node.values} - graph.constants.keys():
                first = self._lives[slot].first if slot in self._lives else number
                self._lives[slot] = Life(graph.slots[slot].nbytes, first, number)
        self._present = {slot for slot in graph.inputs if slot is not None}
        self._has_inputs = False
        self._build([graph.outputs, list(sizes)])
        self.chain.finish()

    def _is_kernel(self, node: Node) -> bool:
        return (node.has_kernel or _is_native_read(self._graph, node)) and not self._options.backend

    def _is_empty(self, node: Node) -> bool:
        return isinstance(node.primitive, Empty) and self._options.backend is None

    def view_of(self, output: Value) -> Settler | None:
        """None if its array is allocated in the output's own shape."""
        is_as_made = output.slot not in self.seen and self._options.backend is None
        return None if is_as_made else self._settler(output)

    def _settler(self, tree: Any) -> Settler:
        def of(leaf: Any) -> Settler:
            if type(leaf) is Number:
                return lambda _, numbers: leaf.function(numbers)
            # The sizes that a node gives are not yet known when it runs.
            operand = self.operands.get(leaf.terms, ZERO)
            return lambda machine, _: machine.value(operand)

        return substitution(of, tree, (Size, Number)) or (lambda *_: tree)

    def _build(self, results: Any) -> None:
        """A node that reads sizes ends an *epoch*, and the next has its own guards and arena."""
        nodes, scope = self._nodes, self._graph.scope
        starts = [0, *[n + 1 for n, node in enumerate(nodes) if node.late_sizes]]
        epochs = [range(*pair) for pair in itertools.pairwise([*starts, len(nodes)])]
        arenas = list(map(self._arena, epochs))
        scope.is_closed = True
        heads = [
            partial(self._sizes, epoch, arena, results if epoch is epochs[-1] else ())
            for epoch, arena in zip(epochs, arenas, strict=True)
        ]
        for number, (epoch, arena) in enumerate(zip(epochs, arenas, strict=True)):
            if not epoch.start:
                self._head([n for n in scope.inputs if scope.atoms[n].stage == 0], heads[0])
            elif not self._is_kernel(reader := nodes[epoch.start - 1]):
                self._head([size.atom for size in reader.late_sizes], heads[number])
            #: What follows a native read of sizes, in the same section.
            self._then = heads[min(number + 1, len(heads) - 1)]
            self._epoch(epoch, *arena)
        del self._then  # This cycle would keep the graph, and so a dropped model's weights.

    def _head(self, atoms: Sequence[int], write: Callable[[], None]) -> None:
        """A stage that takes sizes from Python."""
        if atoms:
            with self.chain.section(len(atoms)) as (section, first):
                self.chain.atoms |= {atom: first + number for number, atom in enumerate(atoms)}
                write()
            self.stages.append(Stage(SIZES, [], section, [], [], []))

    def _arena(self, epoch: range) -> tuple[dict[int, int], int]:
        graph, outside = self._graph, self.seen | self._present | self._results.keys()
        born = {s: x for s, x in self._lives.items() if x.first in epoch and s not in self._present}
        inside = {s: x for s, x in born.items() if s not in outside and x.last in epoch}
        offsets, total = arrange(inside)
        if self._options.backend is None:
            for slot in sorted(born, key=self._results.__contains__, reverse=True):
                # The sizes of an array whose shape is late are not at hand yet, and it exists.
                if not self._nodes[born[slot].first].late_sizes:
                    allocator.room_for([(graph.slots[slot].shape, graph.slots[slot].dtype)])
            fresh = [(x.shape, x.dtype) for slot, x in self._results.items() if slot in born]
            allocator.room_beside([] if graph.scope.inputs else fresh, total)
        return offsets, total

    def _sizes(self, epoch: range, arena: Any, results: Any) -> None:
        """Test the guards of an epoch, and work out the sizes that Python needs in it."""
        chain, nodes = self.chain, [self._nodes[number] for number in epoch]
        stage = stage_of(self._nodes[epoch.start - 1].late_sizes[0]) if epoch.start else 0
        chain.guards(stage)
        python = [x for x in nodes if not self._is_kernel(x)]
        made = {y.slot for x in nodes for y in x.outputs} - arena[0].keys()
        shapes = [(self._graph.slots[slot].shape, self._results.get(slot)) for slot in made]
        for size in sizes_in([python, shapes, results]):
            if stage_of(size) <= stage:
                self.operands[size.terms] = chain.operand(size)
        # An overflow must be found before anything is written.
        for size in sizes_in([x for x in nodes if x.in_place]):
            if stage_of(size) <= stage:
                chain.operand(size)

    def _epoch(self, epoch: range, offsets: dict[int, int], total: int) -> None:
        depth = outermost = 0

        def group(number: int) -> int:
            nonlocal depth, outermost
            node, outermost = self._nodes[number], outermost if depth else number
            depth += isinstance(node.primitive, Enter) - isinstance(node.primitive, Leave)
            return -1 if self._is_kernel(node) and not self._options.apart else outermost

        arena = self.chain.register()
        self._bases |= {slot: (arena, offset) for slot, offset in offsets.items()}
        for _, members in itertools.groupby(epoch, group):
            numbers = list(members)
            nodes = [self._nodes[number] for number in numbers]
            slots = {x.slot: None for node in nodes for x in node.values if x.slot in self._lives}
            if self._is_kernel(nodes[0]):
                stage = self._kernels(nodes, [*slots], (arena, total) if offsets else None)
            else:
                stage = Stage(PYTHON, nodes, self._settler(nodes[0]), [], [], [])
                self._present.update(slots)
            stage.ends.extend(
                slot
                for slot in slots
                if self._lives[slot].last <= numbers[-1]
                and not (slot in offsets or slot in self._results or slot in self._graph.inputs)
            )
            self.stages.append(stage)

    def _kernels(self, nodes: Sequence[Node], slots: Sequence[int], arena: Any) -> Stage:
        chain, graph = self.chain, self._graph
        given = [] if self._has_inputs else graph.inputs
        taken = [slot for slot in slots if slot not in self._bases and slot not in given]
        order = {slot: number for number, slot in enumerate(self._results)}
        taken.sort(key=lambda slot: order.get(slot, -1))
        fresh = []
        for slot in taken:
            if slot not in self._present:
                whole = graph.slots[slot]
                shape = (whole if slot in self.seen else self._results.get(slot, whole)).shape
                operands = [*map(chain.operand, shape)] if graph.varies(shape) else None
                fresh.append((slot, None if operands else shape, operands, whole.dtype))
        self._present.update(taken)
        self._has_inputs = True
        with chain.section(len(given) + len(taken)) as (section, first):
            numbered = enumerate([*given, *taken], first)
            self._bases |= {x: (register, 0) for register, x in numbered if x is not None}
            if arena:
                chain.emit(Op.REQUIRE, arena[0], chain.operand(arena[1]), (0, Resource.ARENA))
            self._block(iter(nodes))
        return Stage(KERNELS, nodes, section, fresh, taken, [])

    def _block(self, nodes: Iterator[Node]) -> None:
        """Take nodes up to the end of the block that they are in."""
        chain = self.chain
        for node in itertools.takewhile(lambda x: not isinstance(x.primitive, Leave), nodes):
            if not isinstance(enter := node.primitive, Enter):
                (self._call if node.has_kernel else self._read)(node)
                continue
            counter = chain.atoms[enter.counter.atom] = chain.register()
            with chain.loop(counter, chain.operand(enter.count)):
                if enter.wanted is not None:
                    chain.leave_if(self._address(node.inputs[0]), not enter.wanted)
                self._block(nodes)

    def _read(self, node: Node) -> None:
        chain, (x,) = self.chain, node.inputs
        for number, size in enumerate(node.late_sizes):
            address = self._address(replace(x, offset=x.offset + number * x.dtype.itemsize))
            chain.atoms[size.atom] = chain.register()
            chain.emit(Op.LOAD, chain.atoms[size.atom], address, (0, x.dtype.itemsize))
        self._then()

    def _call(self, node: Node) -> None:
        chain, graph, is_model = self.chain, self._graph, self._options.is_model
        arrays = [*node.inputs, *node.outputs]
        constants = {
            place: (graph.constants[x.slot], x.offset)
            for place, x in enumerate(arrays)
            if x and graph.is_weight(x)
        }
        addresses = [ZERO if n in constants else self._address(x) for n, x in enumerate(arrays)]
        planner = Planner(node, constants if is_model else (), is_model, bool(graph.scope.inputs))
        atoms = [chain.atom(atom) for atom in planner.atoms]
        chain.call()
        self.sites.append(CallSite(planner, addresses, atoms, constants))

    def _address(self, value: Value | None) -> Operand:
        if value is None:
            return ZERO
        if value.slot in self._graph.constants:  # Of which this run sees a part.
            self.chain.kept.append(array := self._graph.constants[value.slot].array())
            register, offset = self.chain.operand(value.offset)
            return register, offset + address_of(array)
        base, offset = self._bases[value.slot]
        return self.chain.operand(offset + value.offset, base)
