"""`Machine`: the memory of one run of a chain, and Python's part whenever that stops."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from demitasse.jit import pool, runtime
from demitasse.jit.chain import Chain, Section
from demitasse.jit.instructions import Launch, Operand, Resource
from demitasse.jit.program import Program
from demitasse.jit.runtime import State, Stop
from demitasse.jit.sizes import Scope

if TYPE_CHECKING:
    from numpy.typing import NDArray

_word_at = ctypes.c_int64.from_address


class Halt(NamedTuple):
    """Why a section has not run to its end."""

    #: `REFUSED`, `UNPLANNED` or `FAILED`.
    stop: Stop
    site: int = -1
    program: Any = None
    #: The step whose kernel refused its input, and the lowest position that it refused.
    step: int = -1
    position: int = -1
    #: If no program fits, what `Chain.head` was when they were tried.
    head: int = 0


class Machine:
    """One thread uses it at a time, for any number of runs."""

    def __init__(self, allocate: Callable[[int], NDArray[Any]]) -> None:
        """`allocate` gives at least so many bytes, aligned."""
        self._allocate, self.execute = allocate, runtime.load().execute
        self._state = (ctypes.c_int64 * State.SIZE)()
        self.address = ctypes.addressof(self._state)
        self.blocks: dict[int, Any] = {}
        self.registers: Any = ()
        #: The size of the largest block that `allocate` gave.
        self.largest = 0

    def provide(self, resource: int, size: int) -> None:
        """Replace a block, whose contents are lost."""
        self.drop(resource)
        if resource in (Resource.REGISTERS, Resource.LOCALS):
            block: Any = memoryview(bytearray(2 * size + 4096)).cast("q")
            address = ctypes.addressof(ctypes.c_char.from_buffer(block))
            self.registers = block if resource == Resource.REGISTERS else self.registers
        else:
            block = self._allocate(size)
            address, self.largest = block.ctypes.data, max(self.largest, block.nbytes)
        self.blocks[resource], self._state[State.ADDRESSES + resource] = block, address
        self._state[State.AMOUNTS + resource] = block.nbytes

    def drop(self, resource: int) -> None:
        self._state[State.AMOUNTS + resource] = 0
        self.blocks.pop(resource, None)

    def release(self) -> None:
        """Give up the blocks that were allocated."""
        self.drop(Resource.SCRATCH)
        self.drop(Resource.ARENA)
        self.largest = 0

    def value(self, operand: Operand) -> int:
        return int(self.registers[operand[0]] + operand[1])

    def fit(self, chain: Chain) -> Machine:
        if len(self.registers) < chain.registers:
            self.provide(Resource.REGISTERS, 8 * chain.registers)
        return self

    def accepts(self, chain: Chain, section: Section, sizes: Sequence[int]) -> bool:
        """Run a section that only works sizes out, and tell whether its guards hold."""
        return not self.execute(self.address, section[1](chain.start + section[0], 0, 1, 1, *sizes))

    def run(self, chain: Chain, section: Section, words: Sequence[int]) -> Halt | None:
        """With a section whose start is -1, go on after a halt. Call `fit` first."""
        (start, pack), era = section, chain.era
        start = 0 if start < 0 else chain.start + start
        while True:
            workers, threads = pool.crew(tasks) if (tasks := chain.most_tasks) > 1 else (0, 1)
            stop = self.execute(self.address, pack(start, workers, threads, tasks, *words))
            if not stop:
                return None
            if (halt := self._attend(Stop(stop), chain, era)) is not None:
                return halt
            start = 0

    def _attend(self, stop: Stop, chain: Chain, era: Any) -> Halt | None:
        state = self._state
        place, caller, needed = state[State.INSTRUCTION], state[State.CALLER], state[State.NEEDED]
        if stop == Stop.SHORT and state[State.SHORT] == Resource.THREADS:
            chain.most_tasks = max(chain.most_tasks, 1 << (needed - 1).bit_length())
        elif stop == Stop.SHORT:
            self.provide(state[State.SHORT], needed)
        elif stop in (Stop.UNLOADED, Stop.FAILED):
            site, step = _word_at(caller + 8).value, _word_at(place + 8 * Launch.STEP).value
            program = chain.program_at(state[State.ENTRY], site, era)
            if stop == Stop.FAILED:
                return Halt(stop, site, program, step, state[State.STATUS])
            program.load(step)
        elif stop == Stop.UNPLANNED:
            return Halt(stop, _word_at(place + 8).value, head=state[State.HEAD])
        elif stop == Stop.REFUSED:
            return Halt(stop)
        return None

    def run_alone(self, program: Program, words: Sequence[int]) -> Halt | None:
        """A finished program, with the addresses of its slots and then its sizes."""
        chain = Chain(Scope())
        with chain.section(len(words)) as (section, first):
            site = chain.call()
        chain.finish()
        chain.bind(site, program, [(first + number, 0) for number in range(len(words))])
        return self.fit(chain).run(chain, section, words)
