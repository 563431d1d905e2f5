"""The k best of each row, in order.

Values become integer *keys* that rank as they do. A vector scan keeps only the keys that reach a
threshold. When too many do, a radix selection prunes them to k and raises the threshold.
Candidates stay in the order of their positions until a stable sort, so the first of equals wins.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.types import I32, I64, SIGNED, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, is_nan, lowest_bit, maximum, where
from demitasse.kernels.cpu.operands import Columns, Operand, unravel
from demitasse.kernels.cpu.tasks import Partition

#: The scan takes this many vectors at a time.
PARTS = 4
RADIX = 256
#: How many bytes ahead the scan prefetches.
_AHEAD = 2048


def _flipped(bits: KernelValue) -> KernelValue:
    """From the bits of floats to integers in the same order, or back."""
    return bits ^ bits >> bits.type.bits - 1 & int(bits.type.highest)


@dataclass(frozen=True)
class Order:
    #: What values are compared as.
    type: Type
    largest: bool
    #: k is so large that sorting by digits beats comparing every pair.
    by_digits: bool

    @property
    def key_type(self) -> Type:
        return SIGNED[self.type.size]

    def key(self, value: KernelValue) -> KernelValue:
        value, type = value.to(self.type), self.key_type
        key = (value + 0).view(type)  # Which makes -0.0 equal to 0.0.
        if self.type.is_float:
            key = where(is_nan(value), type.highest, _flipped(key))
        elif self.type.kind == "uint":
            key ^= int(type.lowest)
        return key if self.largest else ~key

    def may_reach(self, values: KernelValue, key: KernelValue) -> KernelValue:
        """False only for values whose keys are lower. For floats it costs far less than those."""
        if not self.type.is_float:
            return self.key(values) >= key
        key, values = key if self.largest else ~key, values.to(self.type)
        bar = _flipped(key).view(self.type)
        return ~(values < bar if self.largest else values > bar)


class Selection(NamedTuple):
    order: Order
    batch: tuple[Int, ...]
    #: Each row is cut into `pieces` of `length`, and the last takes what remains of `size`.
    size: Int
    pieces: Int
    length: Int
    k: Int
    data: Operand
    #: What to give in place of each position, laid out as `data`.
    labels: Operand | None
    #: A piece's results follow those of the piece before.
    values: Operand
    positions: Operand
    #: The first threshold is the k-th of the maxima of so many groups, among `sample` elements.
    groups: Int
    sample: Int
    #: Two lists of `room` keys and positions, and the counts of a sort.
    work: Private
    room: Int


class _Candidates:
    def __init__(self, k: Kernel, s: Selection) -> None:
        self._k, self._type = k, s.order.key_type
        self._form, work = VectorShape(k.target.lanes(self._type)), s.work.mine(k)
        self.positions, self._spare_positions = work, work + s.room
        self._counts = work + 2 * s.room
        self.keys = (self._counts + RADIX).cast(self._type)
        self._spare_keys = self.keys + s.room
        self.size = k.var(0)

    def _count(self, size: Int, holds: Callable[[KernelValue], KernelValue]) -> KernelValue:
        k = self._k
        count = k.var(k.value(0, self._type).spread(self._form))
        with k.range(0, size, self._form.size) as i:
            count.value += holds((self.keys + i).load(self._form)).to(self._type)
        return count.value.across(operator.add).to(I64)

    def threshold(self, size: Int, wanted: Int) -> KernelValue:
        """A key that `wanted` of the first `size` reach and no more pass, found bit by bit."""
        k, lowest = self._k, self._k.value(self._type.lowest, self._type)
        (self.keys + size).store(lowest.spread(self._form))
        found = k.var(lowest)
        with k.range(0, self._type.bits) as step:
            trial = found.value + (lowest.like(1) << (self._type.bits - 1 - step).to(self._type))
            count = self._count(size, lambda keys: keys >= trial)
            found.value = where(count >= wanted, trial, found.value)
            k.leave_if(count == wanted)
        return found.value

    def prune(self, wanted: Int) -> KernelValue:
        """Keep the best so many, and give the key that a later one must pass."""
        k, size = self._k, self.size.value
        bar = self.threshold(size, wanted)
        equals = k.var(wanted - self._count(size, lambda keys: keys > bar))
        self.size.value = k.value(0)
        with k.range(0, size) as i:
            key, kept = self.keys[i], self.size.value
            self.keys[kept], self.positions[kept] = key, self.positions[i]
            self.size.value += ((key > bar) | (key == bar) & (equals.value > 0)).to(I64)
            equals.value -= (key == bar).to(I64)
        return bar

    def sorted_by_pairs(self) -> Pointer:
        k, size, form = self._k, self.size.value, self._form
        with k.range(0, size, form.size) as first:
            keys = (self.keys + first).load(form)
            numbers = k.iota(form, self._type) + first.to(self._type)
            ranks = k.var(numbers & 0)
            with k.range(0, size) as i:
                other, is_earlier = self.keys[i], i.to(self._type) < numbers
                ranks.value += where(is_earlier, other >= keys, other > keys).to(self._type)
            (self._spare_keys + first).store(ranks.value)
        with k.range(0, size) as i:
            self._spare_positions[self._spare_keys[i]] = self.positions[i]
        return self._spare_positions

    def sorted_by_digits(self) -> Pointer:
        lists = (self.keys, self.positions), (self._spare_keys, self._spare_positions)
        with self._k.range(0, self._type.bits, 16) as shift:
            self._move(shift, *lists[0], *lists[1])
            self._move(shift + 8, *lists[1], *lists[0])
        return self.positions

    def _move(
        self, shift: KernelValue, keys: Pointer, positions: Pointer, to_keys: Pointer, to: Pointer
    ) -> None:
        k, counts = self._k, self._counts

        def cell(i: KernelValue) -> Pointer:
            falling = keys[i] ^ int(self._type.highest)
            return counts + (falling >> shift.to(self._type) & RADIX - 1)

        with k.range(0, RADIX) as digit:
            counts[digit] = 0
        with k.range(0, self.size.value) as i:
            cell(i)[0] += 1
        place = k.var(0)
        with k.range(0, RADIX) as digit:
            counts[digit], place.value = place.value, place.value + counts[digit]
        with k.range(0, self.size.value) as i:
            free = cell(i)
            at = free[0]
            to_keys[at], to[at], free[0] = keys[i], positions[i], at + 1


def select_rows(k: Kernel, cut: Partition, s: Selection) -> None:
    """The cut counts the pieces of all rows. A piece has at least k elements."""
    best, one = _Candidates(k, s), Columns(VectorShape())
    with k.tasks() as task, k.range(*cut.share(k, task)) as number:
        item, piece = unravel(number // s.pieces, s.batch), number % s.pieces
        start = piece * s.length
        stop = where(piece == s.pieces - 1, s.size, start + s.length)
        _scan(k, s, best, s.data.locate(item, [0], one), start, stop)
        ranked = best.sorted_by_digits() if s.order.by_digits else best.sorted_by_pairs()
        with k.range(0, best.size.value) as rank:
            position, slot = ranked[rank], [piece * s.k + rank]
            s.values.locate(item, slot, one).store(s.data.locate(item, [position], one).load())
            if s.labels is not None:
                position = s.labels.locate(item, [position], one).load()
            s.positions.locate(item, slot, one).store(position)


def _scan(
    k: Kernel, s: Selection, best: _Candidates, row: Pointer, start: KernelValue, stop: KernelValue
) -> None:
    type = s.order.key_type
    form, lowest = VectorShape(k.target.lanes(type), PARTS), k.value(type.lowest, type)
    bar, keys, at = k.var(lowest), k.stack(type, form.size), k.var(start)
    with k.when(s.sample > 0):
        with k.range(0, s.groups, form.size) as group:
            largest = k.var(lowest.spread(form))
            with k.range(start + group, start + s.sample, s.groups) as i:
                largest.value = maximum(largest.value, s.order.key((row + i).load(form)))
            (best.keys + group).store(largest.value)
        bar.value = best.threshold(s.groups, s.k)

    def offer(mask: KernelValue | None) -> None:
        values = (row + at.value).load(form, mask)
        for line in range(0, form.size * row.type.size, k.target.cache_line):
            (row + at.value).bytes_on(_AHEAD + line).prefetch()
        with k.when(s.order.may_reach(values, bar.value).any()):
            keys.store(some := s.order.key(values))
            passes = some >= bar.value if mask is None else (some >= bar.value) & mask
            lanes = k.var(passes.bitmask())
            with k.loop():
                k.leave_if(lanes.value == 0)
                lane, size = lowest_bit(lanes.value), best.size.value
                best.keys[size], best.positions[size] = keys[lane], at.value + lane
                best.size.value = size + 1
                lanes.value &= lanes.value - 1
        at.value += form.size

    best.size.value = k.value(0)
    with k.loop():
        with k.loop():
            k.leave_if((at.value + form.size > stop) | (best.size.value > s.room - 3 * form.size))
            offer(None)
        with k.when(at.value + form.size > stop):
            offer(k.iota(form, I32) < (stop - at.value).to(I32))
        worst = best.prune(s.k)
        k.leave_if((at.value >= stop) | (worst == type.highest))
        bar.value = worst + 1
