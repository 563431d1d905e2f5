"""The code that the native interpreter runs, and an assembler that writes sizes into it.

An instruction is six 64-bit words: an operation, a target, and two operands. An operand is a
register and a number to add to it. Register 0 holds 0, so a constant needs no instruction.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Any, TypeAlias

from demitasse.jit.sizes import LIMIT, Monomial, Scope, Size, Terms, stage_of

Operand: TypeAlias = tuple[int, int]
ZERO: Operand = (0, 0)
INSTRUCTION = 6


class Op(IntEnum):
    # These set the target register. A result that is undefined or past `LIMIT` fails, as a guard.
    ADD = 0
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    SHIFT = auto()
    SHIFT_DOWN = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    BIT_LENGTH = auto()
    ISQRT = auto()
    #: The integer of `b` bytes at address `a`. A single byte has no sign.
    LOAD = auto()
    #: Guards: `b <= a <= target`, and `a != b`.
    WITHIN = auto()
    DIFFERS = auto()
    #: If `a >= b`, go on by `target` words.
    JUMP = auto()
    #: Fill `a` registers, from `target` on, with what the caller gives.
    TAKE = auto()
    #: Stop for Python unless `Resource` `b` amounts to `a`. Then set the target register to it.
    REQUIRE = auto()
    #: Run the first program whose guards hold, in the list of entries at `a`. Its site is `target`.
    CALL = auto()
    #: Run `a` tasks of the kernel at `target`, each of weight `b`. The words of `Launch` follow.
    LAUNCH = auto()
    RETURN = auto()


class Launch(IntEnum):
    STEP = INSTRUCTION
    #: The register at which the argument block is put together.
    BLOCK = auto()
    COUNT = auto()
    OPERANDS = auto()


class EntryWord(IntEnum):
    """One program that a `CALL` may run. The operands fill its registers from `Local.GIVEN` on."""

    NEXT, CODE, REGISTER_BYTES, COUNT, OPERANDS = range(5)


class Local(IntEnum):
    """The first registers of a program."""

    ZERO = 0
    #: Their own address, through which kernels reach the flags.
    SELF = 1
    SCRATCH = 2
    #: The address of the scratch that threads have to themselves.
    PRIVATE = 3
    THREADS = 4
    GIVEN = 5


class Resource(IntEnum):
    """Blocks of memory, which have an address and a size; and threads, for a number of tasks."""

    THREADS, REGISTERS, LOCALS, SCRATCH, ARENA = range(5)


class Assembler:
    """Each expression is worked out once, just before it is first needed."""

    def __init__(self, scope: Scope, registers: int = 1) -> None:
        self.scope, self.registers = scope, registers
        self.words = array("q")
        #: The register of each input and counter.
        self.atoms: dict[int, int] = {}
        self._known: dict[Hashable, int] = {}

    @property
    def address(self) -> int:
        """It moves while instructions are added."""
        return self.words.buffer_info()[0]

    def register(self, count: int = 1) -> int:
        self.registers += count
        return self.registers - count

    def emit(self, op: Op, target: int = 0, a: Operand = ZERO, b: Operand = ZERO) -> int:
        """Gives the place of its first word."""
        self.words.extend((op, target, *a, *b))
        return len(self.words) - INSTRUCTION

    def computed(self, op: Op, a: Operand, b: Operand = ZERO) -> Operand:
        if max(abs(a[1]), abs(b[1])) > LIMIT:
            raise OverflowError
        if (key := (op, a, b)) not in self._known:
            self.emit(op, self._known.setdefault(key, self.register()), a, b)
        return self._known[key], 0

    def operand(self, size: Any, base: int = 0) -> Operand:
        """A size, plus what the register `base` holds."""
        if type(size) is not Size:
            return base, size
        if size.scope is not self.scope:
            raise TypeError("this size belongs to another trace")
        shift, terms = size.split()
        if abs(shift) > LIMIT:
            raise OverflowError
        if terms not in self._known:
            self._known[terms] = self._sum(terms)[0]
        register = self._known[terms]
        return self.computed(Op.ADD, (base, 0), (register, 0))[0] if base else register, shift

    def _sum(self, terms: Terms) -> Operand:
        total = ZERO
        for monomial, factor in sorted(terms, key=lambda term: term[1] == -1):
            term = self._product(monomial)
            if abs(factor) != 1:
                term = self.computed(Op.MULTIPLY, term, (0, factor))
            if factor == -1 or total != ZERO:
                term = self.computed(Op.SUBTRACT if factor == -1 else Op.ADD, total, term)
            total = term
        return total

    def _product(self, monomial: Monomial) -> Operand:
        *others, number = monomial
        if others:
            return self.computed(Op.MULTIPLY, self._product((*others,)), self.atom(number))
        return self.atom(number)

    def atom(self, number: int) -> Operand:
        if number in self.atoms:
            return self.atoms[number], 0
        pending = [number]  # The offsets in a large arena make a chain too long for recursion.
        while pending:
            if pending[-1] in self._known:
                pending.pop()
                continue
            name, a, b, *_ = self.scope.atoms[pending[-1]]
            read = [n for x in (a, b) if type(x) is Size for atoms, _ in x.terms for n in atoms]
            if missing := [n for n in read if n not in self._known and n not in self.atoms]:
                pending += reversed(missing)
                continue
            op = Op[name.upper()]
            if op == Op.DIVIDE and type(b) is int and not b & (b - 1):
                op, b = Op.SHIFT_DOWN, b.bit_length() - 1
            self._known[pending.pop()] = self.computed(op, self.operand(a), self.operand(b))[0]
        return self._known[number], 0

    def guards(self, stage: int = 0) -> None:
        """Test those that can first be tested at this stage."""
        for guard in self.scope.guards.values():
            if stage_of(guard.size) == stage:
                value = self.operand(guard.size)
                low, high = int(max(guard.low, -LIMIT)), int(min(guard.high, LIMIT))
                self.emit(Op.WITHIN, high, value, (0, low))
                for hole in guard.holes:
                    if abs(hole) <= LIMIT:
                        self.emit(Op.DIFFERS, 0, value, (0, hole))

    @contextmanager
    def unless(self, a: Operand, b: Operand) -> Iterator[None]:
        """The block is skipped if `a >= b`, so what it works out is forgotten after it."""
        jump, known = self.emit(Op.JUMP, 0, a, b), dict(self._known)
        yield
        self.words[jump + 1] = len(self.words) - jump
        self._known = known
