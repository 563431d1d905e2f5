"""`Executable`: a graph with its kernels planned and its memory laid out, for all its sizes.

A run is a few *stages*. One works out sizes and tests guards, one runs consecutive kernels as a
single native call, and one runs a node in Python. Only slots that Python sees are arrays. The rest
lie in an arena, where they take turns.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from demitasse.errors import Error
from demitasse.ir.control import Enter, Leave
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.graph import Graph
from demitasse.ir.nodes import Empty, GuardFailure, Node, Require
from demitasse.ir.numbers import Number
from demitasse.ir.source import blaming, culprit_of
from demitasse.ir.values import Value
from demitasse.jit import llvm
from demitasse.jit.chain import Chain, Section
from demitasse.jit.instructions import ZERO, Op, Operand, Resource
from demitasse.jit.machine import Halt, Machine
from demitasse.jit.runtime import Stop
from demitasse.jit.sizes import LIMIT, Size, Terms, stage_of, terms_of, value_of
from demitasse.jit.trees import map_sizes, sizes_in
from demitasse.runtime import allocator
from demitasse.runtime.arena import Life, arrange
from demitasse.runtime.arrays import address_of
from demitasse.runtime.frames import Backend, Frame
from demitasse.runtime.planning import Planner, packed
from demitasse.runtime.requests import Request

#: Given the items of some long work and its name, yields them and shows progress.
Tracker = Callable[[Sequence[Any], str], Iterable[Any]]

_SIZES, _KERNELS, _PYTHON = range(3)


def silently(items: Sequence[Any], doing: str) -> Iterable[Any]:
    return items


class Options(NamedTuple):
    #: It owns its constants and so may pack them, its sizes are open, and errors name its nodes.
    is_model: bool = False
    backend: Backend | None = None
    #: Each node is a stage of its own.
    apart: bool = False
    track: Tracker = silently


class Stage(NamedTuple):
    kind: int
    nodes: Sequence[Node]
    #: For Python, whether the node holds sizes or numbers.
    section: Any
    #: The arrays to allocate: a slot, a shape or else its operands, and a dtype.
    fresh: list[tuple[int, Any, Any, Any]]
    #: The slots whose addresses its section takes, and those that are not needed after it.
    taken: list[int]
    ends: list[int]


class _Site(NamedTuple):
    planner: Planner
    #: The address of each array, and the value of each atom that the node depends on.
    addresses: list[Operand]
    atoms: list[Operand]
    #: By their places among its arrays, with an offset.
    constants: dict[int, Any]


class Executable:
    """It may be run from several threads at once."""

    def __init__(self, graph: Graph, sizes: Sequence[int], options: Options) -> None:
        """A run gives the graph's outputs, and then the values of `sizes`."""
        self._options, self._store, self._conditions = options, graph.store, graph.conditions
        self._chain, self._sites = Chain(graph.scope), list[_Site]()
        #: Where the sizes that Python needs will be.
        self._operands: dict[Terms, Operand] = {}
        self.stages: list[Stage] = []
        builder = _Builder(self, graph, options)
        self._outputs = [(x.slot, None if builder.is_as_made(x) else x) for x in graph.outputs]
        builder.build([self._outputs, list(sizes)])
        self._sizes = [self._operands[terms_of(size)] for size in sizes]
        self._read = [(n, slot) for n, slot in enumerate(graph.inputs) if slot in builder.seen]
        fixed = {slot: x.array() for slot, x in graph.constants.items() if slot in builder.seen}
        self._frame = options.backend(fixed) if options.backend else partial(Frame, fixed)
        self._chain.finish()
        self._is_native = any(stage.kind != _PYTHON for stage in self.stages)
        #: The stages of a run that Python has no part in, but to allocate the results.
        self._head, self._lone = None, None
        kinds, last = [x.kind for x in self.stages], self.stages[-1:]
        is_lone = kinds in ([_KERNELS], [_SIZES, _KERNELS]) and not self._conditions
        if is_lone and [(x[0], None) for x in last[0].fresh] == self._outputs:
            self._head, self._lone = self.stages[0].section if kinds[1:] else None, last[0]
        examples = [atom.example for atom in graph.scope.atoms]
        for number, site in enumerate(options.track(self._sites, "Compiling")):
            self._bind(number, [examples[atom] for atom in site.planner.atoms])

    def run(self, request: Request) -> list[Any]:
        """It may raise `GuardFailure`."""
        if (lone := self._lone) is None:
            return self.run_stages(request)
        # Most calls need only this much of `run_stages`, and a tiny one would feel the rest.
        chain, results, words = self._chain, [], [*request.addresses]
        machine = allocator.borrow_machine(chain)
        if self._head and machine.run(chain, self._head, request.sizes):
            allocator.give_back(machine)
            raise GuardFailure
        try:
            for _, shape, operands, dtype in lone.fresh:
                if operands:
                    registers = machine.registers
                    shape = tuple([registers[r] + more for r, more in operands])
                results.append(result := allocator.shared.allocate(shape, dtype))
                words.append(address_of(result))
            if halt := machine.run(chain, lone.section, words):
                self._attend(halt, machine, lone.section, words)
        except MemoryError as error:
            self._fail(error, lone, machine)
        if self._sizes:
            results += map(machine.value, self._sizes)
        allocator.give_back(machine)
        return results

    def run_stages(
        self, request: Request, after: Callable[[Stage], None] | None = None
    ) -> list[Any]:
        sizes: Sequence[int] = request.sizes
        addresses: Sequence[int] = request.addresses
        numbers, arrays = request.numbers, request.arrays
        for function, outcome in self._conditions:
            if function(numbers) != outcome:
                raise GuardFailure
        machine: Any = allocator.borrow_machine(self._chain) if self._is_native else None
        frame, chain, allocate = self._frame(), self._chain, allocator.shared.allocate
        for number, slot in self._read:
            frame[slot] = arrays[number]
        try:
            for stage in self.stages:
                kind, nodes, section, fresh, taken, ends = stage
                if kind == _KERNELS:
                    for slot, shape, operands, dtype in fresh:
                        if shape is None:
                            registers = machine.registers
                            shape = tuple([registers[r] + more for r, more in operands])
                        frame[slot] = allocate(shape, dtype)
                    words = [*addresses, *[address_of(frame[slot]) for slot in taken]]
                    if halt := machine.run(chain, section, words):
                        self._attend(halt, machine, section, words)
                    addresses = ()
                elif kind == _SIZES:
                    if machine.run(chain, section, sizes):
                        raise GuardFailure
                else:
                    node = self._settled(nodes[0], machine, numbers) if section else nodes[0]
                    sizes = frame.run(node)
                    if sizes and max(map(abs, sizes)) > LIMIT:
                        raise GuardFailure
                for slot in ends:
                    del frame[slot]
                if after:
                    after(stage)
        except GuardFailure:
            if machine:
                allocator.give_back(machine)
            raise
        except Exception as error:
            self._fail(error, stage, machine)
        results = [
            frame[slot] if view is None else frame.result(self._settled(view, machine, ()))
            for slot, view in self._outputs
        ]
        if self._sizes:
            results += map(machine.value, self._sizes)
        if machine:
            allocator.give_back(machine)
        return results

    def rehearse(self, sizes: Sequence[int], numbers: Sequence[Any]) -> None:
        """Do all planning and compiling that a run would. It must read no sizes from arrays."""
        scope = self._chain.scope
        if not (scope.accepts(sizes) and all(f(numbers) == x for f, x in self._conditions)):
            raise GuardFailure
        atoms = scope.values(sizes)
        for number, site in enumerate(self._sites):
            values = [atoms[atom] for atom in site.planner.atoms]
            with llvm.lock:
                if not any(x.scope.accepts(values) for x in self._chain.programs(number)):
                    self._bind(number, values)

    def _settled(self, tree: Any, machine: Machine, numbers: Sequence[Any]) -> Any:
        """With this run's sizes and numbers."""

        def settle(leaf: Any) -> Any:
            if type(leaf) is Number:
                return leaf.function(numbers)
            return machine.value(self._operands.get(leaf.terms, ZERO))

        return map_sizes(settle, tree, (Size, Number)) if self._operands or numbers else tree

    def _fail(self, error: Exception, stage: Stage, machine: Machine) -> NoReturn:
        if stage.kind == _PYTHON and self._options.is_model:
            with blaming(lambda: culprit_of(stage.nodes[0].origin)):
                raise error
        if isinstance(error, MemoryError) and not isinstance(error, Error):
            made = [
                ((*map(machine.value, x),) if x else shape, dtype)
                for _, shape, x, dtype in stage.fresh
            ]
            raise allocator.too_large(made) from None
        raise error

    def _blamed(self, site: _Site, function: Callable[[], Any]) -> Any:
        if not self._options.is_model:
            return function()
        with blaming(lambda: culprit_of(site.planner.node.origin)):
            return function()

    def _bind(self, number: int, values: Sequence[int]) -> None:
        site, tried = self._sites[number], self._chain.programs(number)
        planned = self._blamed(site, partial(site.planner.planned, values, tried))
        operands = [*site.addresses, *[ZERO] * (planned.plan.slots - len(site.addresses))]
        kept = []
        for place, (constant, offset) in packed(planned, site.constants, self._store).items():
            kept.append((constant, array := self._blamed(site, constant.array)))
            operands[place] = 0, address_of(array) + offset
        self._chain.bind(number, planned.plan, [*operands, *site.atoms], kept)

    def _attend(self, halt: Any, machine: Machine, section: Section, words: Sequence[int]) -> None:
        """Plan what is missing and go on, or raise."""
        while halt:
            if halt.stop == Stop.REFUSED:
                raise GuardFailure
            site = self._sites[halt.site]
            values = [*map(machine.value, site.atoms)]
            if halt.stop == Stop.FAILED:
                self._blamed(site, partial(self._refuse, site, values, halt, machine))
            with llvm.lock:
                if self._chain.head(halt.site) == halt.head:  # Or another thread has been first.
                    self._bind(halt.site, values)
            halt = machine.run(self._chain, section._replace(start=-1), words)

    def _refuse(self, site: _Site, values: Sequence[int], halt: Halt, machine: Machine) -> NoReturn:
        atoms, kept = dict(zip(site.planner.atoms, values, strict=True)), []

        def read(value: Value) -> NumPyArray:
            place = site.planner.arrays.index(value)
            address = machine.value(site.addresses[place])
            if place in site.constants:
                kept.append(site.constants[place][0].array())
                address = address_of(kept[-1]) + site.constants[place][1]
            view = Value(0, value.shape, value.dtype, value.strides)
            return map_sizes(partial(value_of, atoms=atoms), view).at(address)

        raise site.planner.explain(values, halt, read)


class _Builder:
    """Lays the slots out, and writes the chain and the stages."""

    def __init__(self, executable: Executable, graph: Graph, options: Options) -> None:
        self._made, self._graph, self._options = executable, graph, options
        self._chain = executable._chain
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

    def _is_kernel(self, node: Node) -> bool:
        return node.has_kernel and self._options.backend is None

    def _is_empty(self, node: Node) -> bool:
        return isinstance(node.primitive, Empty) and self._options.backend is None

    def is_as_made(self, output: Value) -> bool:
        """Its array is allocated in the output's own shape."""
        return output.slot not in self.seen and self._options.backend is None

    def build(self, results: Any) -> None:
        """A node that reads sizes ends an *epoch*, and the next has its own guards and arena."""
        nodes, scope = self._nodes, self._graph.scope
        starts = [0, *[n + 1 for n, node in enumerate(nodes) if node.late_sizes]]
        epochs = [range(*pair) for pair in itertools.pairwise([*starts, len(nodes)])]
        arenas = list(map(self._arena, epochs))
        scope.is_closed = True
        late = [n for n in scope.inputs if scope.atoms[n].stage == 0]
        for epoch, arena in zip(epochs, arenas, strict=True):
            if epoch.start:
                late = [size.atom for size in nodes[epoch.start - 1].late_sizes]
            if late:
                self._sizes(late, epoch, arena, results if epoch is epochs[-1] else ())
            self._epoch(epoch, *arena)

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

    def _sizes(self, atoms: Sequence[int], epoch: range, arena: Any, results: Any) -> None:
        chain, scope = self._chain, self._graph.scope
        stage = scope.atoms[atoms[0]].stage
        with chain.section(len(atoms)) as (section, first):
            chain.atoms |= {atom: first + number for number, atom in enumerate(atoms)}
            chain.guards(stage)
            nodes = [self._nodes[number] for number in epoch]
            python = [x for x in nodes if not self._is_kernel(x)]
            made = {y.slot for x in nodes for y in x.outputs} - arena[0].keys()
            shapes = [(self._graph.slots[slot].shape, self._results.get(slot)) for slot in made]
            for size in sizes_in([python, shapes, results]):
                if stage_of(size) <= stage:
                    self._made._operands[size.terms] = chain.operand(size)
            # An overflow must be found before anything is written.
            for size in sizes_in([x for x in nodes if x.in_place]):
                chain.operand(size)
        self._made.stages.append(Stage(_SIZES, [], section, [], [], []))

    def _epoch(self, epoch: range, offsets: dict[int, int], total: int) -> None:
        depth = outermost = 0

        def group(number: int) -> int:
            nonlocal depth, outermost
            node, outermost = self._nodes[number], outermost if depth else number
            depth += isinstance(node.primitive, Enter) - isinstance(node.primitive, Leave)
            return -1 if self._is_kernel(node) and not self._options.apart else outermost

        arena = self._chain.register()
        self._bases |= {slot: (arena, offset) for slot, offset in offsets.items()}
        for _, members in itertools.groupby(epoch, group):
            numbers = list(members)
            nodes = [self._nodes[number] for number in numbers]
            slots = {x.slot: None for node in nodes for x in node.values if x.slot in self._lives}
            if self._is_kernel(nodes[0]):
                stage = self._kernels(nodes, [*slots], (arena, total) if offsets else None)
            else:
                stage = Stage(_PYTHON, nodes, bool(sizes_in(nodes, (Size, Number))), [], [], [])
                self._present.update(slots)
            stage.ends.extend(
                slot
                for slot in slots
                if self._lives[slot].last <= numbers[-1]
                and not (slot in offsets or slot in self._results or slot in self._graph.inputs)
            )
            self._made.stages.append(stage)

    def _kernels(self, nodes: Sequence[Node], slots: Sequence[int], arena: Any) -> Stage:
        chain, graph = self._chain, self._graph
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
        return Stage(_KERNELS, nodes, section, fresh, taken, [])

    def _block(self, nodes: Iterator[Node]) -> None:
        """Take nodes up to the end of the block that they are in."""
        chain = self._chain
        for node in itertools.takewhile(lambda x: not isinstance(x.primitive, Leave), nodes):
            if not isinstance(enter := node.primitive, Enter):
                self._call(node)
                continue
            counter = chain.atoms[enter.counter.atom] = chain.register()
            with chain.loop(counter, chain.operand(enter.count)):
                if enter.wanted is not None:
                    chain.leave_if(self._address(node.inputs[0]), not enter.wanted)
                self._block(nodes)

    def _call(self, node: Node) -> None:
        chain, graph, is_model = self._chain, self._graph, self._options.is_model
        arrays = [*node.inputs, *node.outputs]
        constants = {
            place: (graph.constants[x.slot], x.offset)
            for place, x in enumerate(arrays)
            if x and graph.is_constant(x)
        }
        addresses = [ZERO if n in constants else self._address(x) for n, x in enumerate(arrays)]
        planner = Planner(node, constants if is_model else (), is_model, bool(graph.scope.inputs))
        atoms = [chain.atom(atom) for atom in planner.atoms]
        chain.call()
        self._made._sites.append(_Site(planner, addresses, atoms, constants))

    def _address(self, value: Value | None) -> Operand:
        if value is None:
            return ZERO
        if value.slot in self._graph.constants:  # Of which this run sees a part.
            self._chain.kept.append(array := self._graph.constants[value.slot].array())
            register, offset = self._chain.operand(value.offset)
            return register, offset + address_of(array)
        base, offset = self._bases[value.slot]
        return self._chain.operand(offset + value.offset, base)
