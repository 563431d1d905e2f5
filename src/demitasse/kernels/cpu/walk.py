"""Walking over the rows of a segment, wherever they lie.

Three numbers name a row. Its *slot* is its place when rows are sorted by segment; its
*position* is its place as the caller gave it (`order[slot]`); and a *lookup* at that position,
such as `indices`, gives its row in a table.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer, gather, scatter
from demitasse.jit.target import Target
from demitasse.jit.types import I32, I64, U64, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, pack
from demitasse.kernels.cpu.operands import POSITION, SEGMENT, Operand, Space, unravel
from demitasse.kernels.cpu.tasks import Offsets, TileRef


def distances(target: Target) -> tuple[int, int]:
    """The sizes of memory above which it is likely to be in the last-level cache, and beyond it."""
    return target.l2_bytes // 2, 16 * target.l2_bytes


class Lookup(NamedTuple):
    """For each position a number below `bound`, or `skip` to leave the position out."""

    name: str
    pointer: Pointer
    bound: Int
    skip: Int | None

    def is_valid(self, k: Kernel, index: KernelValue) -> KernelValue:
        inside = index.view(U64) < k.value(self.bound, U64)  # A negative one looks huge.
        return inside if self.skip is None else inside | (index == self.skip)

    def read(self, k: Kernel, position: Int) -> KernelValue:
        index = self.pointer[position].to(I64)
        k.require(self.is_valid(k, index), position)
        return index


class Walk(NamedTuple):
    space: Space
    operands: tuple[Operand, ...]
    offsets: Offsets
    order: Pointer | None
    lookups: tuple[Lookup, ...]
    #: For each item and column, the number of rows that count.
    limits: Operand | None
    positions: Int
    #: How many rows ahead to prefetch.
    ahead: Int

    @property
    def may_skip(self) -> bool:
        return any(lookup.skip is not None for lookup in self.lookups)

    def position(self, slot: KernelValue) -> KernelValue:
        return slot if self.order is None else self.order[slot].to(I64)


class Entry(NamedTuple):
    """One position: its row in each place, and whether it is left out."""

    rows: dict[str, KernelValue]
    skipped: KernelValue | None


@dataclass(frozen=True)
class Segment:
    """One segment at one site."""

    k: Kernel
    walk: Walk
    site: TileRef
    number: KernelValue

    def locate(self, operand: Operand, row: KernelValue) -> Pointer:
        coordinates = unravel(row, self.walk.space.rows)
        return operand.locate(self.site.item, coordinates, self.site.columns)

    def load(self, operand: Operand, row: KernelValue | None = None) -> KernelValue:
        row = self.number if row is None else row
        return operand.load(self.locate(operand, row), self.site.columns)

    def store(self, operand: Operand, value: KernelValue, row: KernelValue | None = None) -> None:
        row = self.number if row is None else row
        operand.store(self.locate(operand, row), self.site.columns, value)

    def entry(self, slot: KernelValue) -> Entry:
        position = self.walk.position(slot)
        rows, skipped = {SEGMENT: self.number, POSITION: position}, None
        for lookup in self.walk.lookups:
            index = rows[lookup.name] = lookup.read(self.k, position)
            if lookup.skip is not None:
                skipped = either(skipped, index == lookup.skip)
        return Entry(rows, skipped)

    def each_row(
        self,
        start: KernelValue,
        stop: KernelValue,
        body: Callable[[Row], None],
        if_skipped: Callable[[Row], None] | None = None,
        peels: bool = False,
    ) -> None:
        """Run `body` for the rows in a range of slots, one at a time or a vector at a time.

        In a vector, skipped rows are lanes that are not `active`. If it `peels`, whole vectors
        have a body of their own, which needs no masks.
        """
        k, tile = self.k, self.walk.space.tile
        if tile.along:
            form = VectorShape(tile.lanes, tile.parts)
            if peels:
                rest = stop - (stop - start & form.size - 1)
                with k.range(start, rest, form.size) as slot:
                    body(ManyRows(self, slot, (), form, k.value(form.size)))
                start = rest
            with k.range(start, stop, form.size) as slot:
                body(ManyRows.starting(self, slot, stop, form))
            return
        with k.range(start, stop) as slot:
            row = OneRow(self, slot, (self.entry(slot),))
            if (skipped := row.entries[0].skipped) is None:
                body(row)
                return
            with k.when(~skipped):
                body(row)
            if if_skipped is not None:
                with k.otherwise():
                    if_skipped(row)


def either(a: KernelValue | None, b: KernelValue) -> KernelValue:
    return b if a is None else a | b


def both(a: KernelValue | None, b: KernelValue | None) -> KernelValue | None:
    return a if b is None else b if a is None else a & b


@dataclass(frozen=True)
class Row:
    """What the body of a walk sees, whether the lanes hold columns or rows."""

    segment: Segment
    slot: KernelValue
    entries: tuple[Entry, ...]

    def at(self, site: TileRef) -> Row:
        """The same row at other columns."""
        return replace(self, segment=replace(self.segment, site=site))

    def load(self, operand: Operand) -> KernelValue:
        raise NotImplementedError

    def store(self, operand: Operand, value: KernelValue) -> None:
        """Write to an operand that has a row for each position."""
        raise NotImplementedError

    def position(self, type: Type) -> KernelValue:
        raise NotImplementedError

    def active(self) -> KernelValue | None:
        """The lanes that count, unless that is all of them."""
        limits = self.segment.walk.limits
        if limits is None:
            return None
        limit = self.segment.load(limits)
        return self.position(limit.type) < limit

    def among(self, lanes: KernelValue) -> KernelValue:
        """Those of some lanes that count."""
        active = self.active()
        return lanes if active is None else lanes & active

    def prefetch(self) -> None:
        """Sizes are tested here, as a branch that always goes one way costs less than a kernel."""
        k, walk = self.segment.k, self.segment.walk
        near, far = distances(k.target)
        if walk.order is not None and walk.lookups:  # These too are then read at random, and first.
            with k.when(walk.positions > near // I64.size), self._slots_ahead() as slot:
                later = walk.position(k.min(slot + walk.ahead, walk.positions - 1))
                for lookup in walk.lookups:
                    (lookup.pointer + later).prefetch()
        for operand in walk.operands:
            if operand.extent is None:
                continue
            # To ask for one line of a table costs less than the test.
            size = self.segment.site.columns.form.size * operand.pointer.type.size
            is_cheap = operand.place != POSITION and 16 <= size <= k.target.cache_line
            wanted = nullcontext() if is_cheap else k.when(operand.extent > near)
            with wanted, self._slots_ahead() as slot:
                position = walk.position(k.min(slot, walk.positions - 1))
                row = slot if walk.order is None else position
                for lookup in walk.lookups:
                    row = lookup.pointer[position].to(I64) if lookup.name == operand.place else row
                pointer, columns = self.segment.locate(operand, row), self.segment.site.columns
                with k.when(operand.extent > far, rarely=True):
                    operand.prefetch(pointer, columns, far=True)
                with k.otherwise():
                    operand.prefetch(pointer, columns, far=False)

    def _slots_ahead(self) -> AbstractContextManager[KernelValue]:
        first, count = self.slot + self.segment.walk.ahead, len(self.entries)
        return self.segment.k.range(first, first + count) if count > 1 else nullcontext(first)


class OneRow(Row):
    """A tile of the columns of one row."""

    def load(self, operand: Operand) -> KernelValue:
        return self.segment.load(operand, self.entries[0].rows[operand.place])

    def store(self, operand: Operand, value: KernelValue) -> None:
        self.segment.store(operand, value, self.entries[0].rows[POSITION])

    def position(self, type: Type) -> KernelValue:
        return self.entries[0].rows[POSITION].to(type)


@dataclass(frozen=True)
class ManyRows(Row):
    """The one column of consecutive rows. Lanes past the last row repeat it, or hold 0."""

    form: VectorShape
    #: How many of the lanes hold a row.
    count: KernelValue

    @classmethod
    def starting(
        cls, segment: Segment, slot: KernelValue, stop: KernelValue, form: VectorShape
    ) -> ManyRows:
        rows = cls(segment, slot, (), form, segment.k.min(stop - slot, form.size))
        walk = segment.walk
        return rows if walk.order is None and not walk.lookups else rows._with_entries()

    def _with_entries(self) -> ManyRows:
        if self.entries:
            return self
        k, last = self.segment.k, self.slot + self.count - 1
        slots = [k.min(self.slot + lane, last) for lane in range(self.form.size)]
        return replace(self, entries=tuple(map(self.segment.entry, slots)))

    def _present(self) -> KernelValue:
        return self.segment.k.iota(self.form, I32) < self.count.to(I32)

    def _is_consecutive(self, operand: Operand) -> bool:
        in_order = self.segment.walk.order is None and operand.place == POSITION
        return in_order and [isinstance(s, str) and s for s in operand.rows] == ["next"]

    def load(self, operand: Operand) -> KernelValue:
        segment, k = self.segment, self.segment.k
        if operand.place == SEGMENT:
            return segment.load(operand)
        # A table of which every row is skipped may have none to read.
        has_rows = operand.place == POSITION or not segment.walk.may_skip
        if has_rows and all(isinstance(s, str) and s == "same" for s in operand.rows):
            return segment.load(operand)
        if self._is_consecutive(operand):
            pointer = segment.locate(operand, self.slot)
            if k.target.masks(pointer.type):
                return pointer.load(self.form, self._present())
            declare = k.vars_from_here()
            with k.when(self.count == self.form.size):
                value = pointer.load(self.form)
                loaded = declare(value, 0)
                loaded.value = value
            with k.otherwise():
                loaded.value = pointer.load(self.form, self._present())
            return loaded.value
        pointers = []
        for rows, skipped in self._with_entries().entries:
            pointer = segment.locate(operand, rows[operand.place])
            if skipped is not None and operand.place != POSITION:
                nothing = k.stack(I64, 1)
                nothing[0] = 0
                pointer = pointer.unless(skipped, nothing)
            pointers.append(pointer)
        return gather(pointers, self.form)

    def store(self, operand: Operand, value: KernelValue) -> None:
        segment, k, value = self.segment, self.segment.k, value.spread(self.form)
        if not self._is_consecutive(operand):
            positions = [entry.rows[POSITION] for entry in self._with_entries().entries]
            scatter([segment.locate(operand, position) for position in positions], value)
            return
        pointer = segment.locate(operand, self.slot)
        with k.when(self.count == self.form.size):
            pointer.store(value)
        with k.otherwise():
            pointer.store(value, self._present())

    def position(self, type: Type) -> KernelValue:
        if self.segment.walk.order is None:
            return self.segment.k.iota(self.form, type) + self.slot.to(type)
        return pack([entry.rows[POSITION].to(type) for entry in self.entries], self.form)

    def active(self) -> KernelValue | None:
        active = both(self._present(), super().active())
        skipped = [entry.skipped for entry in self.entries if entry.skipped is not None]
        return both(active, ~pack(skipped, self.form)) if skipped else active
