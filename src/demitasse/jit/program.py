"""A list of kernel launches, with the arithmetic of their sizes, to run on any buffers."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from demitasse.jit import compiler, pool
from demitasse.jit.builder import Kernel
from demitasse.jit.code import Code
from demitasse.jit.compiler import Buffer, KernelFunction, Variant
from demitasse.jit.instructions import ZERO, Assembler, Local, Op, Resource
from demitasse.jit.memory import Pointer
from demitasse.jit.runtime import TURN
from demitasse.jit.sizes import Scope, maximum, minimum, varies
from demitasse.jit.target import Target
from demitasse.jit.types import I64, Type
from demitasse.jit.values import Int

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

#: Of the memory that a run is given, and of each piece of scratch in it.
ALIGNMENT = 64
#: Estimates of work can be far too low, so a thread takes at most this many tasks in a turn.
_MOST_ROUNDS = 512

_ZERO, _SELF, _SCRATCH, _PRIVATE, _THREADS, _GIVEN = map(int, Local)


class Private(NamedTuple):
    """Uninitialised memory that each thread has to itself, for the length of one step."""

    first: Pointer
    stride: Int

    def mine(self, k: Kernel) -> Pointer:
        return self.first.bytes_on(k.worker * self.stride)


class Step(NamedTuple):
    variant: Variant
    tasks: int
    #: For each word of the argument block, a register and an offset.
    words: list[int]
    #: The register of the flag that gates it, and whether that must be set.
    gate: tuple[int, bool] | None


class Program:
    """Built once by `launch`, then run any number of times, from any number of threads.

    A run gives it an address for each slot, and then a value for each input of its scope.
    """

    def __init__(self, target: Target, slots: int, scope: Scope | None = None) -> None:
        self.target, self.slots, self.scope = target, slots, scope or Scope()
        self.steps: list[Step] = []
        self.scratch_bytes = 0
        #: What each thread of a run needs, beyond that.
        self.private_bytes = 0
        #: About the number of multiply-adds that would take as long as a run. If it is None,
        #: nothing may interrupt a run, and so all its kernels are loaded beforehand.
        self.work: int | None = 0
        self._code = Assembler(self.scope, _GIVEN + slots + len(self.scope.inputs))
        self._threads = 0
        self._flags: list[int] = []
        self._gate: tuple[int, bool] | None = None
        self._tables: list[NDArray[Any]] = []
        self._kernels: list[Code] = []
        #: Where the instruction of each step is.
        self._places: dict[int, int] = {}

    @property
    def threads(self) -> int:
        """Their number, rounded up to a power of two. A program that asks serves no other.

        It may decide how tasks are cut, but never the order of a sum.
        """
        self._threads = self._threads or pool.get_width()
        return self._threads

    def accepts(self, sizes: Sequence[int]) -> bool:
        return self.scope.accepts(sizes) and self._threads in (0, pool.get_width())

    def buffer(self, slot: int, type: Type, swapped: bool = False) -> Buffer:
        """The memory whose address a run gives at this place in its list."""
        return Buffer(_GIVEN + slot, 0, type, swapped)

    def slot_of(self, buffer: Buffer) -> int:
        return buffer.slot - _GIVEN

    def scratch(self, type: Type, count: int) -> Buffer:
        """Uninitialised memory for the length of one run."""
        start = self.scratch_bytes
        self.scratch_bytes += aligned(count * type.size)
        return Buffer(_SCRATCH, start, type)

    def private(self, type: Type, count: int) -> Private:
        """A step may use one of these: they all start at the same place."""
        size = aligned(count * type.size)
        self.private_bytes = maximum(self.private_bytes, size)
        return Private(Buffer(_PRIVATE, 0, type), size)

    def constant(self, type: Type, values: ArrayLike) -> Buffer:
        """A table that lives as long as the program."""
        self._tables.append(table := np.array(values, type.name, order="C"))
        return Buffer(_ZERO, table.ctypes.data, type)

    def flag(self) -> Buffer:
        """A word that starts each run as 0, for a kernel to set to 1."""
        self._flags.append(self._code.register())
        return Buffer(_SELF, 8 * self._flags[-1], I64)

    @contextmanager
    def when(self, flag: Buffer, is_set: bool = True) -> Iterator[None]:
        """Launches in this block run only if an earlier one left the flag so.

        They are compiled when first reached. In nested blocks, only the innermost flag is tested.
        """
        outer, self._gate = self._gate, (flag.offset // 8, is_set)
        yield
        self._gate = outer

    def launch(self, kernel: KernelFunction, tasks: int, *arguments: Any) -> int:
        """Add a step and give its number. One that never has tasks is not compiled."""
        words: list[int] = []
        variant = Variant(kernel, compiler.separate(arguments, words), self.target)
        self.steps.append(Step(variant, tasks, words, self._gate))
        return len(self.steps) - 1

    def slots_used(self) -> set[int]:
        return {slot - _GIVEN for step in self.steps for slot in step.words[::2] if slot >= _GIVEN}

    def signature(self) -> Hashable:
        """The same for programs that do the same to their slots. No size may vary."""
        tables = {table.ctypes.data: table.tobytes() for table in self._tables}
        return tuple([(*x[:2], x.gate, *[tables.get(n, n) for n in x.words]) for x in self.steps])

    def finish(self) -> None:
        """Write the code, and load the kernels that no flag gates."""
        code, scope, work = self._code, self.scope, self.work
        code.atoms = {atom: _GIVEN + self.slots + n for n, atom in enumerate(scope.inputs)}
        steps = {n: x for n, x in enumerate(self.steps) if varies(x.tasks) or x.tasks}
        most_tasks = maximum(1, *[step.tasks for step in steps.values()])
        weight = 0 if work is None else minimum(TURN, work // most_tasks + TURN // _MOST_ROUNDS)
        scope.is_closed = True
        code.guards()
        if self._threads:
            width = code.computed(Op.LOAD, (0, ctypes.addressof(pool.width)), (0, I64.size))
            code.emit(Op.WITHIN, self._threads, width, (0, self._threads))
        code.emit(Op.REQUIRE, _THREADS, code.operand(most_tasks), (0, Resource.THREADS))
        shared = total = code.operand(self.scratch_bytes)
        if varies(self.private_bytes) or self.private_bytes:
            private = code.computed(Op.MULTIPLY, (_THREADS, 0), code.operand(self.private_bytes))
            total = code.computed(Op.ADD, shared, private)
        code.emit(Op.REQUIRE, _SCRATCH, total, (0, Resource.SCRATCH))
        code.emit(Op.ADD, _PRIVATE, (_SCRATCH, 0), shared)
        for flag in self._flags:
            code.emit(Op.ADD, flag)
        # An overflow passes the run to another program, so all arithmetic precedes the launches.
        operands = {
            number: [*map(code.operand, [x.tasks, weight, *x.words[1::2]], [0, 0, *x.words[::2]])]
            for number, x in steps.items()
        }
        block = code.register(max([len(step.words) // 2 for step in steps.values()], default=0))
        for number, (tasks, each, *words) in operands.items():
            with self._gated(gate := steps[number].gate):
                self._places[number] = code.emit(Op.LAUNCH, 0, tasks, each)
                code.words.extend([number, block, len(words), *[x for y in words for x in y]])
            if gate is None or work is None:
                self.load(number)
        code.emit(Op.RETURN)
        self.address, self.register_bytes = code.address, 8 * code.registers

    def _gated(self, gate: tuple[int, bool] | None) -> Any:
        if gate is None:
            return nullcontext()
        flag, is_set = (gate[0], 0), gate[1]
        return self._code.unless(ZERO, flag) if is_set else self._code.unless(flag, (0, 1))

    def load(self, step: int) -> None:
        self._kernels.append(kernel := compiler.load(self.steps[step].variant))
        self._code.words[self._places[step] + 1] = kernel.addresses[0]


def aligned(size: int) -> int:
    return size + ALIGNMENT - 1 & -ALIGNMENT
