"""Programs that run in turn, in branches and in loops, with no Python between them."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from demitasse.jit.instructions import INSTRUCTION, ZERO, Assembler, Op, Operand
from demitasse.jit.program import Program
from demitasse.jit.runtime import Given
from demitasse.jit.sizes import Scope

#: A call tries no more programs than this. One more makes it start afresh.
_MOST_ENTRIES = 64
#: The word of a `CALL` that points to its first entry.
_HEAD = 3


class Section(NamedTuple):
    """A place at which Python enters a chain."""

    start: int
    #: Puts the words of a call together.
    pack: Callable[..., bytes]


class ChainEntry(NamedTuple):
    words: array[int]
    program: Program
    #: Whatever the words point to.
    kept: Any


class _Era:
    """Keeps the entries that were dropped during it, for the runs that may be using them."""

    dropped: Sequence[ChainEntry] = ()
    following: _Era | None = None


class Chain(Assembler):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        #: The most tasks that any launch has had, rounded up. No more threads than that are asked.
        self.most_tasks = 1
        #: A run holds on to the one in which it starts, and through that to all later ones.
        self.era = _Era()
        #: Whatever its own words point to.
        self.kept: list[Any] = []
        self._calls: list[int] = []
        #: The jumps that leave the innermost loop.
        self._exits: list[int] = []
        self._entries: list[list[ChainEntry]] = []

    @contextmanager
    def section(self, given: int) -> Iterator[tuple[Section, int]]:
        """One that takes so many words, and the register of the first."""
        first, pack = self.register(given), struct.Struct(f"{Given.WORDS + given}q").pack
        yield Section(8 * self.emit(Op.TAKE, first, (0, given)), pack), first
        self.emit(Op.RETURN)

    def finish(self) -> None:
        """After this, programs may be bound but no instruction added."""
        self.start = self.address

    def call(self) -> int:
        """Add a site that runs one of the programs which are bound to it, and give its number."""
        self._calls.append(self.emit(Op.CALL, len(self._calls)))
        self._entries.append([])
        return len(self._calls) - 1

    def bind(
        self, site: int, program: Program, operands: Sequence[Operand], kept: Any = ()
    ) -> None:
        """It is tried first from now on. Other threads may be running, but not binding."""
        head, entries = self._calls[site] + _HEAD, self._entries[site]
        following = self.words[head] if len(entries) < _MOST_ENTRIES else 0
        words = array("q", [following, program.address, program.register_bytes, len(operands)])
        words.extend([x for operand in operands for x in operand])
        if entries and not following:
            self.era.dropped, self.era.following = entries, _Era()
            self._entries[site] = entries = []
        entries.append(ChainEntry(words, program, kept))
        self.words[head] = words.buffer_info()[0]
        self.era = self.era.following or self.era

    def head(self, site: int) -> int:
        """It changes whenever a program is bound."""
        return self.words[self._calls[site] + _HEAD]

    def programs(self, site: int) -> list[Program]:
        return [entry.program for entry in self._entries[site]]

    def program_at(self, entry: int, site: int, era: _Era | None) -> Program:
        """That of the entry at an address, for a run that started in some era."""
        entries = list(self._entries[site])
        while era is not None:
            entries += era.dropped
            era = era.following
        return next(x.program for x in entries if x.words.buffer_info()[0] == entry)

    @contextmanager
    def loop(self, counter: int, count: Operand) -> Iterator[None]:
        """Repeat the block, with the turn in a register. Afterwards that holds their number."""
        self.emit(Op.ADD, counter)
        start = len(self.words)
        with self.unless((counter, 0), count):
            outer, self._exits = self._exits, []
            yield
            self.emit(Op.ADD, counter, (counter, 1))
            self.emit(Op.JUMP, start - len(self.words))
        for jump in self._exits:
            self.words[jump + 1] = len(self.words) - jump
        self._exits = outer

    def leave_if(self, address: Operand, is_true: bool) -> None:
        """Leave the innermost loop, depending on a byte."""
        self.emit(Op.LOAD, value := self.register(), address, (0, 1))
        pair = ((value, 0), (0, 1)) if is_true else (ZERO, (value, 0))
        self._exits.append(self.emit(Op.JUMP, INSTRUCTION, *pair))
