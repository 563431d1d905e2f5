"""`Executable`: a graph with its kernels planned and its memory laid out, for all its sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from demitasse.errors import Error
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.graph import Graph
from demitasse.ir.nodes import GuardFailure
from demitasse.ir.source import blaming, culprit_of
from demitasse.ir.values import Value
from demitasse.jit import llvm
from demitasse.jit.chain import Section
from demitasse.jit.instructions import ZERO
from demitasse.jit.machine import Halt, Machine
from demitasse.jit.runtime import Stop
from demitasse.jit.sizes import LIMIT, terms_of, value_of
from demitasse.jit.trees import map_sizes
from demitasse.runtime import allocator
from demitasse.runtime.arrays import address_of
from demitasse.runtime.frames import Frame
from demitasse.runtime.prepacks import packed
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import (
    KERNELS,
    PYTHON,
    SIZES,
    BuildOptions,
    CallSite,
    Stage,
    Staging,
)

_machines = allocator.machines
#: After so many different sizes, a call is planned ahead.
_CHANGING = 8


class Executable:
    """It may be run from several threads at once."""

    def __init__(self, graph: Graph, sizes: Sequence[int], options: BuildOptions) -> None:
        """A run gives the graph's outputs, and then the values of `sizes`."""
        self._options, self._store, self._conditions = options, graph.store, graph.conditions
        staging = Staging(graph, sizes, options)
        self._chain, self._sites, self.stages = staging.chain, staging.sites, staging.stages
        self._outputs = [(x.slot, staging.view_of(x)) for x in graph.outputs]
        self._sizes = [staging.operands[terms_of(size)] for size in sizes]
        self._read = [(n, slot) for n, slot in enumerate(graph.inputs) if slot in staging.seen]
        fixed = {slot: x.array() for slot, x in graph.constants.items() if slot in staging.seen}
        self._frame = options.backend(fixed) if options.backend else partial(Frame, fixed)
        self._is_native = any(stage.kind != PYTHON for stage in self.stages)
        #: The stages of a run that Python has no part in, but to allocate the results.
        self._head, self._lone = None, None
        kinds, last = [x.kind for x in self.stages], self.stages[-1:]
        is_lone = kinds in ([KERNELS], [SIZES, KERNELS])
        if is_lone and [(x[0], None) for x in last[0].fresh] == self._outputs:
            self._head, self._lone = self.stages[0].section if kinds[1:] else None, last[0]
        reads_sizes = any(node.late_sizes for node in graph.nodes)
        is_watched = self._head and not (options.is_model or reads_sizes)
        #: The different sizes of its runs, until they show that they will keep changing.
        self._met = set[tuple[int, ...]]() if is_watched else None
        examples = [atom.example for atom in graph.scope.atoms]
        for number, site in enumerate(options.track(self._sites, "Compiling")):
            self._bind(number, [examples[atom] for atom in site.planner.atoms])

    def run(self, request: Request) -> list[Any]:
        """It may raise `GuardFailure`."""
        for function, outcome in self._conditions:
            if function(request.numbers) != outcome:
                raise GuardFailure
        if (lone := self._lone) is None:
            return self.run_stages(request)
        # Most calls need only this much of `run_stages`. It is written out, because kernels push
        # Python out of the caches, and then each function that is called takes a microsecond.
        results: list[Any] = []
        chain, head, words = self._chain, self._head, [*request.addresses]
        try:
            machine = _machines.pop()
        except IndexError:
            machine = allocator.borrow_machine()
        if len(registers := machine.registers) < chain.registers:
            registers = machine.fit(chain).registers
        if head and machine.execute(
            machine.address, head[1](chain.start + head[0], 0, 1, 1, *request.sizes)
        ):
            _machines.append(machine)
            raise GuardFailure
        try:
            for _, shape, operands, dtype in lone.fresh:
                if operands:
                    shape = []
                    for register, more in operands:
                        shape.append(registers[register] + more)
                results.append(result := allocator.shared.allocate(shape, dtype))
                words.append(address_of(result))
            if halt := machine.run(chain, lone.section, words):
                self._attend(halt, machine, lone.section, words)
        except MemoryError as error:
            self._fail(error, lone, machine)
        if self._sizes:
            results += map(machine.value, self._sizes)
        if machine.largest > allocator.KEPT_BYTES:
            machine.release()
        _machines.append(machine)
        if (met := self._met) is not None:
            met.add((*request.sizes,))
            if len(met) >= _CHANGING:
                self._look_around([*met])
        return results

    @property
    def can_refill(self) -> bool:
        """Whether it is one native call, for fixed sizes and numbers."""
        return self._lone is not None and not (self._head or self._sizes or self._conditions)

    def refill(self, addresses: Sequence[int]) -> None:
        """Run again, given the addresses of the inputs and then of an earlier run's results."""
        section, machine = self.stages[-1].section, allocator.borrow_machine(self._chain)
        if halt := machine.run(self._chain, section, addresses):
            self._attend(halt, machine, section, addresses)
        allocator.give_back(machine)

    def _look_around(self, met: Sequence[Sequence[int]]) -> None:
        self._met, values = None, [*map(self._chain.scope.values, met)]
        with llvm.lock:
            for planner in [site.planner for site in self._sites]:
                planner.look_around([[each[atom] for atom in planner.atoms] for each in values])

    def run_stages(
        self, request: Request, after: Callable[[Stage], None] | None = None
    ) -> list[Any]:
        sizes: Sequence[int] = request.sizes
        addresses: Sequence[int] = request.addresses
        numbers, arrays = request.numbers, request.arrays
        machine: Any = allocator.borrow_machine(self._chain) if self._is_native else None
        frame, chain, allocate = self._frame(), self._chain, allocator.shared.allocate
        for number, slot in self._read:
            frame[slot] = arrays[number]
        try:
            for stage in self.stages:
                kind, _, section, fresh, taken, ends = stage
                if kind == KERNELS:
                    for slot, shape, operands, dtype in fresh:
                        if shape is None:
                            registers = machine.registers
                            shape = tuple([registers[r] + more for r, more in operands])
                        frame[slot] = allocate(shape, dtype)
                    words = [*addresses, *[address_of(frame[slot]) for slot in taken]]
                    if halt := machine.run(chain, section, words):
                        self._attend(halt, machine, section, words)
                    addresses = ()
                elif kind == SIZES:
                    if not machine.accepts(chain, section, sizes):
                        raise GuardFailure
                else:
                    sizes = frame.run(section(machine, numbers))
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
            frame[slot] if view is None else frame.result(view(machine, numbers))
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
                if not any(x.accepts(values) for x in self._chain.programs(number)):
                    self._bind(number, values)

    def _fail(self, error: Exception, stage: Stage, machine: Machine) -> NoReturn:
        if stage.kind == PYTHON and self._options.is_model:
            with blaming(lambda: culprit_of(stage.nodes[0].origin)):
                raise error
        if isinstance(error, MemoryError) and not isinstance(error, Error):
            made = [
                ((*map(machine.value, x),) if x else shape, dtype)
                for _, shape, x, dtype in stage.fresh
            ]
            raise allocator.too_large(made) from None
        raise error

    def _blamed(self, site: CallSite, function: Callable[[], Any]) -> Any:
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
            kept.append((constant, array := self._blamed(site, constant.keep)))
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

    def _refuse(
        self, site: CallSite, values: Sequence[int], halt: Halt, machine: Machine
    ) -> NoReturn:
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
