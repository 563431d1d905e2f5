"""The native interpreter. It works sizes out, tests guards, takes loops and launches kernels.

Code never changes during a run, so threads can share it. All that belongs to one run is in its
`State` and in the blocks that this points to. Whenever the interpreter needs Python it gives a
`Stop`, and the next call goes on from the same instruction.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from enum import IntEnum, auto
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from demitasse.jit import workers
from demitasse.jit.builder import Function
from demitasse.jit.code import build, keep_forever
from demitasse.jit.instructions import INSTRUCTION, EntryWord, Launch, Local, Op, Resource
from demitasse.jit.memory import Pointer
from demitasse.jit.sizes import LIMIT
from demitasse.jit.target import Target, host
from demitasse.jit.types import F64, I32, I64, U8
from demitasse.jit.values import Int, KernelValue, bit_length, call, where

NO_FAILURE = (1 << 63) - 1
#: The weight of the tasks that a thread takes before Python gets control, to heed Ctrl-C.
#: A weight is about a number of multiply-adds, so this is about a tenth of a second.
TURN = 1 << 33


class Given(IntEnum):
    """The words that each call is given. Those for `Op.TAKE` follow."""

    #: The first instruction, or 0 to go on.
    START = 0
    POOL = auto()
    THREADS = auto()
    #: The most tasks that so many threads were chosen for.
    TASKS = auto()
    WORDS = auto()


class State(IntEnum):
    INSTRUCTION = 0
    #: Within a program, the `CALL` that runs it and its entry. Otherwise 0.
    CALLER = auto()
    ENTRY = auto()
    #: The first entry that the last `CALL` tried.
    HEAD = auto()
    NEXT_TASK = auto()
    #: The lowest position that a kernel has refused.
    STATUS = auto()
    #: The `Resource` that is short, and how much is needed.
    SHORT = auto()
    NEEDED = auto()
    #: For each `Resource`.
    ADDRESSES = 8
    AMOUNTS = ADDRESSES + len(Resource)
    SIZE = AMOUNTS + len(Resource)


class Stop(IntEnum):
    DONE = 0
    #: A guard has failed outside any program.
    REFUSED = auto()
    #: No program of a `CALL` is for these sizes.
    UNPLANNED = auto()
    #: A kernel has refused its input.
    FAILED = auto()
    UNLOADED = auto()
    SHORT = auto()
    TURN_OVER = auto()


_RUNNING = -1


class _Interpreter:
    """Writes the function `execute(state, given)`."""

    def __init__(self, f: Function) -> None:
        self.f = f
        self.state, self.given = state, given = [f.pointer(word, I64) for word in f.parameters]
        state[State.ADDRESSES + Resource.THREADS] = given[Given.THREADS]
        state[State.AMOUNTS + Resource.THREADS] = given[Given.TASKS]
        with f.when(given[Given.START] != 0):
            state[State.INSTRUCTION], state[State.STATUS] = given[Given.START], NO_FAILURE
            state[State.CALLER] = state[State.NEXT_TASK] = 0
        self.place, self.stop = f.var(state[State.INSTRUCTION]), f.var(_RUNNING)
        self.spent = f.var(0)
        with workers.default_rounding(f), f.loop():
            self.instruction()
            f.leave_if(self.stop.value != _RUNNING)
        state[State.INSTRUCTION] = self.place.value
        f.leave(self.stop.value)

    def block(self, resource: Int) -> Pointer:
        return self.f.pointer(self.state[State.ADDRESSES + resource], I64)

    def registers(self) -> Pointer:
        is_called = (self.state[State.CALLER] != 0).to(I64)
        return self.block(Resource.REGISTERS + is_called)

    def go_on(self, words: Int = INSTRUCTION) -> None:
        self.place.value += 8 * words

    def halt(self, stop: Stop) -> None:
        self.stop.value = self.f.value(int(stop))

    def fill(self, target: Pointer, count: Int, operands: Pointer, registers: Pointer) -> None:
        with self.f.range(0, count) as i:
            target[i] = registers[operands[2 * i]] + operands[2 * i + 1]

    def instruction(self) -> None:
        f, state, registers = self.f, self.state, self.registers()
        holds = f.var(f.value(0) == 0)
        with f.loop():  # Most instructions are arithmetic, and come in runs.
            here = f.pointer(self.place.value, I64)
            f.leave_if(here[0] > Op.DIFFERS)
            holds.value = self.arithmetic(here, registers)
            f.leave_if(~holds.value)
            self.go_on()
        here = f.pointer(self.place.value, I64)
        op, target = here[0], here[1]
        a, b = registers[here[2]] + here[3], registers[here[4]] + here[5]
        with f.when(op == Op.TAKE), f.range(0, a) as i:
            registers[target + i] = word = self.given[Given.WORDS + i]
            holds.value &= (word <= LIMIT) & (word >= -LIMIT)
        with f.when(op == Op.TAKE):
            self.go_on()
        with f.when(op == Op.JUMP):
            self.go_on(where(a >= b, target, INSTRUCTION))
            self.spent.value += 256  # So that even an empty loop yields.
            with f.when((target < 0) & (self.spent.value > TURN)):
                self.halt(Stop.TURN_OVER)
        with f.when(op == Op.REQUIRE), f.when(self.has(b, a)):
            registers[target] = state[State.ADDRESSES + b]
            self.go_on()
        with f.when(op == Op.LAUNCH):
            self.launch(here, registers, a, b)
        with f.when(op == Op.RETURN):
            with f.when(state[State.CALLER] == 0):
                self.halt(Stop.DONE)
            self.place.value, state[State.CALLER] = state[State.CALLER] + 8 * INSTRUCTION, 0
        with f.when(~holds.value & (state[State.CALLER] == 0)):
            self.halt(Stop.REFUSED)
        with f.otherwise(), f.when((op == Op.CALL) | ~holds.value):
            entry = f.var(a)
            state[State.HEAD] = where(holds.value, a, state[State.HEAD])
            with f.when(~holds.value):
                entry.value = f.pointer(state[State.ENTRY], I64)[EntryWord.NEXT]
                self.place.value, state[State.CALLER] = state[State.CALLER], 0
            self.enter(entry.value)

    def arithmetic(self, here: Pointer, registers: Pointer) -> KernelValue:
        """Gives whether the result is in range, or the guard holds."""
        f, op, target = self.f, here[0], here[1]
        a, b = registers[here[2]] + here[3], registers[here[4]] + here[5]
        result, invalid = f.var(0), LIMIT + 1

        def product(a: KernelValue, b: KernelValue) -> KernelValue:
            return where(abs(a.to(F64) * b.to(F64)) <= 2.0 * LIMIT, a * b, invalid)

        def quotient() -> KernelValue:
            top, bottom = where(b < 0, -a, a), f.max(abs(b), 1)
            whole = top // bottom
            return where(b == 0, invalid, whole - (whole * bottom > top).to(I64))

        def root() -> KernelValue:
            near = call("sqrt", abs(a).to(F64)).to(I64)
            near -= (near * near > a).to(I64)
            return where(a < 0, invalid, near + ((near + 1) * (near + 1) <= a).to(I64))

        def loaded() -> KernelValue:
            word = f.var(0)
            for type in U8, I32, I64:
                with f.when(b == type.size):
                    word.value = f.pointer(a, type).load().to(I64)
            return word.value

        rules: dict[Op, Callable[[], KernelValue]] = {
            Op.ADD: lambda: a + b,
            Op.SUBTRACT: lambda: a - b,
            Op.MULTIPLY: lambda: product(a, b),
            Op.DIVIDE: quotient,
            Op.SHIFT: lambda: where((b < 0) | (b > 60), invalid, a << (b & 63)),
            Op.SHIFT_DOWN: lambda: a >> b,
            Op.MINIMUM: lambda: f.min(a, b),
            Op.MAXIMUM: lambda: f.max(a, b),
            Op.BIT_LENGTH: lambda: bit_length(abs(a)),
            Op.ISQRT: root,
            Op.LOAD: loaded,
            Op.WITHIN: lambda: where((b <= a) & (a <= target), f.value(0), invalid),
            Op.DIFFERS: lambda: where(a != b, f.value(0), invalid),
        }
        with f.cases(op, len(rules)) as case:
            for number, rule in rules.items():
                with case(number):
                    result.value = rule()
        registers[where(op < Op.WITHIN, target, 0)] = where(op < Op.WITHIN, result.value, 0)
        return (result.value >= -LIMIT) & (result.value <= LIMIT)

    def has(self, resource: Int, amount: KernelValue) -> KernelValue:
        is_enough = amount <= self.state[State.AMOUNTS + resource]
        with self.f.when(~is_enough, rarely=True):
            self.state[State.SHORT], self.state[State.NEEDED] = resource, amount
            self.halt(Stop.SHORT)
        return is_enough

    def enter(self, address: KernelValue) -> None:
        f, state, entry = self.f, self.state, self.f.pointer(address, I64)
        with f.when(address == 0):
            self.halt(Stop.UNPLANNED)
        with f.otherwise(), f.when(self.has(Resource.LOCALS, entry[EntryWord.REGISTER_BYTES])):
            own, outer = self.block(Resource.LOCALS), self.block(Resource.REGISTERS)
            self.fill(own + Local.GIVEN, entry[EntryWord.COUNT], entry + EntryWord.OPERANDS, outer)
            own[Local.SELF] = own.as_integer()
            state[State.CALLER], state[State.ENTRY] = self.place.value, address
            self.place.value = entry[EntryWord.CODE]

    def launch(
        self, here: Pointer, registers: Pointer, tasks: KernelValue, weight: KernelValue
    ) -> None:
        f, state = self.f, self.state
        # Their number can be changed between turns, but not the scratch that they were given.
        threads = f.min(self.given[Given.THREADS], registers[Local.THREADS])
        first, code = state[State.NEXT_TASK], here[1]
        # Whole rounds of the threads, so that none is left idle at the end of a turn.
        rounds = f.var((tasks - first + threads - 1) // threads)
        with f.when(rounds.value.to(F64) * weight.to(F64) > float(TURN), rarely=True):
            rounds.value = f.max(f.value(TURN) // weight, 1)
        end, load = f.min(first + rounds.value * threads, tasks), rounds.value * weight
        with f.when((tasks > 0) & (code == 0), rarely=True):
            self.halt(Stop.UNLOADED)
        with f.when((self.spent.value > 0) & (load > 0) & (self.spent.value + load > TURN)):
            self.halt(Stop.TURN_OVER)
        with f.when(self.stop.value == _RUNNING):
            with f.when(tasks > 0):
                block = registers + here[Launch.BLOCK]
                self.fill(block, here[Launch.COUNT], here + Launch.OPERANDS, registers)
                job = code, block, (state + State.STATUS).as_integer()
                pool = f.pointer(self.given[Given.POOL], I64)
                workers.share_out(f, pool, threads, job, first, end)
                self.spent.value += load
            state[State.NEXT_TASK] = where(end < tasks, end, 0)
            with f.when(end >= tasks):
                with f.when(state[State.STATUS] != NO_FAILURE, rarely=True):
                    self.halt(Stop.FAILED)
                with f.otherwise():
                    self.go_on(Launch.OPERANDS + 2 * here[Launch.COUNT])


_FUNCTIONS: dict[str, tuple[Callable[[Function], object], int]] = {
    "execute": (_Interpreter, 2),
    "work": (workers.work, 1),
    "spin": (workers.spin, 1),
    "member": (workers.member, 1),
}


def source(target: Target) -> str:
    module = ir.Module()
    for name, (write, arity) in _FUNCTIONS.items():
        function = Function(module, target, name, arity)
        write(function)
        function.close()
    return str(module)


class Runtime(NamedTuple):
    execute: Callable[[int, bytes], int]
    work: int
    spin: Callable[[int], int]
    member: int


@cache
def load() -> Runtime:
    target = host().without_dots()
    code = build("runtime", lambda: source(target), list(_FUNCTIONS), target)
    keep_forever(code)  # Workers never leave it.
    execute, work, spin, member = code.addresses
    word = ctypes.c_int64
    return Runtime(
        ctypes.CFUNCTYPE(word, ctypes.c_void_p, ctypes.c_char_p)(execute),
        work,
        ctypes.CFUNCTYPE(word, word)(spin),
        member,
    )
