"""Bags whose rows have several owners: dealing the indices out, and merging what comes back.

Row `i` is row `i // owners` of owner `i % owners`. A bag's indices at one owner are a *share*.
Shares that are not empty are numbered by owner and then by bag, which is the order they travel in.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import F64, I64, U64
from demitasse.jit.values import Int, KernelValue, Number, where
from demitasse.kernels.cpu.operands import Columns, each_run
from demitasse.kernels.cpu.reduce import finished
from demitasse.kernels.cpu.reducers import PartialResult, Reducer
from demitasse.kernels.cpu.summaries import Field
from demitasse.kernels.cpu.tasks import Offsets, Partition
from demitasse.kernels.cpu.walk import Lookup


@dataclass(frozen=True)
class Owners:
    """Fixed at compile time, so that a division by their number is a multiplication."""

    count: int


class Bags(NamedTuple):
    cut: Partition
    offsets: Offsets
    order: Pointer | None
    indices: Lookup
    owners: Owners

    @contextmanager
    def entries(
        self, k: Kernel, bag: KernelValue
    ) -> Iterator[tuple[KernelValue, KernelValue, KernelValue]]:
        """The position, the owner and the owner's row of each index that counts."""
        owners, skip = self.owners.count, self.indices.skip
        with k.range(self.offsets.at(bag), self.offsets.at(bag + 1)) as slot:
            position = slot if self.order is None else self.order[slot].to(I64)
            index = self.indices.read(k, position)
            with k.when(skip is None or index != skip):
                yield position, (index.view(U64) % owners).view(I64), index.view(U64) // owners


class _Counters:
    """An integer for each owner, `step` apart in memory, to use within a `with` block.

    A few are kept in registers. In memory, the CPU could not foresee which of them are the same.
    """

    def __init__(self, k: Kernel, memory: Pointer, step: int, owners: Owners) -> None:
        self._cells = [memory + owner * step for owner in range(owners.count * (owners.count <= 4))]
        self._memory, self._step = memory, step
        self._registers = [k.var(cell.load().to(I64)) for cell in self._cells]

    def __enter__(self) -> _Counters:
        return self

    def __exit__(self, *error: object) -> None:
        for cell, register in zip(self._cells, self._registers, strict=True):
            cell.store(register.value)

    def advance(self, owner: KernelValue) -> KernelValue:
        """Add 1 to an owner's, and give what it was."""
        if not self._registers:
            before = self._memory[owner * self._step]
            self._memory[owner * self._step] = before + 1
            return before
        before = self._registers[0].value
        for number, register in enumerate(self._registers):
            before = where(owner == number, register.value, before)
            register.value += (owner == number).to(I64)
        return before


class Dealt(NamedTuple):
    #: For each index, its row at its owner.
    rows: Pointer
    #: For each share, its number of indices and its bag.
    lengths: Pointer
    bags: Pointer
    #: `[bags, owners]`: the numbers of each bag's shares, and then -1.
    shares: Pointer
    #: For each index, its position in the batch.
    positions: Pointer | None = None


def count_shares(k: Kernel, bags: Bags, lengths: Pointer, tallies: Pointer) -> None:
    """Fill `lengths[bag, owner]`, and `tallies[task, owner]` with its indices and its shares."""
    owners = bags.owners.count
    with k.tasks() as task:
        tally = tallies + task * (2 * owners)
        with k.range(0, 2 * owners) as i:
            tally[i] = 0
        with k.range(*bags.cut.share(k, task)) as bag:
            counts = lengths + bag * owners
            with k.range(0, owners) as owner:
                counts[owner] = 0
            with _Counters(k, counts, 1, bags.owners) as counters:
                with bags.entries(k, bag) as (_, owner, _):
                    counters.advance(owner)
            with k.range(0, owners) as owner:
                tally[2 * owner] += counts[owner].to(I64)
                tally[2 * owner + 1] += (counts[owner] > 0).to(I64)


def place_shares(k: Kernel, tasks: Int, owners: Int, tallies: Pointer, totals: Pointer) -> None:
    """Turn the tallies into first places, and give each owner's total of them."""
    for kind in range(2):
        place = k.var(0)
        with k.range(0, owners) as owner:
            first = place.value
            with k.range(0, tasks) as task:
                cell = tallies + 2 * (task * owners + owner) + kind
                count = cell[0]
                cell[0] = place.value
                place.value += count
            totals[2 * owner + kind] = place.value - first


def deal_indices(k: Kernel, bags: Bags, tallies: Pointer, total: Int, out: Dealt) -> None:
    """`out.shares` starts as the lengths that `count_shares` gave."""
    owners = bags.owners.count
    with k.tasks() as task, k.range(*bags.cut.share(k, task)) as bag:
        places, shares = tallies + task * (2 * owners), out.shares + bag * owners
        found = k.var(0)
        with k.range(0, owners) as owner:
            length = shares[owner]
            shares[owner] = -1
            with k.when(length > 0):
                share = places[2 * owner + 1]
                places[2 * owner + 1] = share + 1
                out.lengths[share], out.bags[share], shares[found.value] = length, bag, share
                found.value += 1
        with _Counters(k, places, 2, bags.owners) as counters:
            with bags.entries(k, bag) as (position, owner, row):
                place = counters.advance(owner)
                k.require(place < total, position)  # In case another thread changes the indices.
                out.rows[place] = row
                if out.positions is not None:
                    out.positions[place] = position


class Partials(NamedTuple):
    """A summary for each share: its reducer's fields as matrices, and its length."""

    fields: tuple[Field, ...]
    lengths: Pointer
    width: Int

    def load(self, share: KernelValue, columns: Columns) -> PartialResult:
        start = share * self.width + columns.first
        fields = [
            p[share] if not wide else (p + start).load(columns.form) for p, wide in self.fields
        ]
        return PartialResult(fields, self.lengths[share].to(I64))


def _combined(reducer: Reducer, a: PartialResult, b: PartialResult) -> PartialResult:
    """A reducer takes the rows of `a` to come first, but the rows of shares are interleaved."""
    if "position" in reducer.fields:
        pairs, at = list(zip(a.fields, b.fields, strict=True)), reducer.fields.index("position")
        in_order = a.fields[at] < b.fields[at]
        a = a._replace(fields=[where(in_order, x, y) for x, y in pairs])
        b = b._replace(fields=[where(in_order, y, x) for x, y in pairs])
    return reducer.combine(a, b)


def merge_shares(
    k: Kernel,
    cut: Partition,
    shares: Pointer,
    owners: Int,
    partials: Partials,
    reducer: Reducer,
    fill: Number,
    out: Pointer,
) -> None:
    """Merge the summaries of each bag's shares in the order of their owners, and finish them."""
    lanes = k.target.lanes(partials.fields[0].pointer.type if partials.fields else out.type)
    with k.tasks() as task, k.range(*cut.share(k, task)) as bag:
        own, row = shares + bag * owners, out + bag * partials.width

        def clear(columns: Columns) -> None:
            value = k.value(fill, F64 if out.type.is_float else out.type)
            (row + columns.first).store(value.spread(columns.form))

        def merge(columns: Columns) -> None:
            fields, count = partials.load(own[0].to(I64), columns)
            totals, counted = [k.var(field) for field in fields], k.var(count)

            def so_far() -> PartialResult:
                return PartialResult([total.value for total in totals], counted.value)

            with k.range(1, owners) as number:
                k.leave_if((share := own[number].to(I64)) < 0)
                fields, counted.value = _combined(reducer, so_far(), partials.load(share, columns))
                for total, field in zip(totals, fields, strict=True):
                    total.value = field
            value = finished(k, reducer, so_far(), fill, out.type)
            (row + columns.first).store(value.spread(columns.form))

        with k.when(own[0] < 0):
            each_run(k, 0, partials.width, lanes, clear)
        with k.otherwise():
            each_run(k, 0, partials.width, lanes, merge)
