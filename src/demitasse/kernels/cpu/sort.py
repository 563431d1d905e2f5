"""A stable radix sort of positions by id, and the segments that sorted ids make.

Each pass counts one digit in each part of the input, turns the counts into places, and moves
the entries. Skipped positions take the key `bound`, so they come last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from demitasse.jit.builder import Kernel, Variable
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.types import I32, I64, VectorShape
from demitasse.jit.values import Int, KernelValue, where
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.walk import Lookup

_GROUP, _RUN = 4, 16
_QUEUE = _RUN + _GROUP


class Keys(NamedTuple):
    lookup: Lookup
    #: False for keys that an earlier kernel wrote.
    unchecked: bool = False
    #: A position that this skips is skipped too.
    veto: Lookup | None = None

    def read(self, k: Kernel, position: Int) -> KernelValue:
        lookup = self.lookup
        key = lookup.read(k, position) if self.unchecked else lookup.pointer[position].to(I64)
        if lookup.skip is not None:
            key = where(key == lookup.skip, lookup.bound, key)
        if self.veto is not None and self.veto.skip is not None:
            key = where(self.veto.pointer[position].to(I64) == self.veto.skip, lookup.bound, key)
        return key


class Digit(NamedTuple):
    shift: Int
    mask: Int
    buckets: Int
    #: For each part, a count for each bucket; later, the next free place.
    table: Pointer

    def of(self, key: KernelValue) -> KernelValue:
        return key >> self.shift & self.mask

    def cell(self, part: KernelValue, bucket: KernelValue) -> Pointer:
        return self.table + part * self.buckets + bucket


def count_digits(k: Kernel, cut: Partition, keys: Keys, digit: Digit) -> None:
    with k.tasks() as part:
        with k.range(0, digit.buckets) as bucket:
            digit.table[part * digit.buckets + bucket] = 0
        with k.range(*cut.share(k, part)) as i:
            digit.cell(part, digit.of(keys.read(k, i)))[0] += 1


def place_digits(k: Kernel, parts: Int, digit: Digit) -> None:
    place = k.var(k.value(0, digit.table.type))
    with k.range(0, digit.buckets) as bucket, k.range(0, parts) as part:
        cell = digit.table + part * digit.buckets + bucket
        count = cell[0]
        cell[0] = place.value
        place.value += count


def bound_buckets(k: Kernel, digit: Digit, count: Int, offsets: Pointer) -> None:
    """Where one digit is the whole key, the first part's places are the segments' offsets."""
    with k.range(0, count + 1) as bucket:
        offsets[bucket] = digit.table[bucket]


def _in_groups(
    k: Kernel, start: KernelValue, stop: KernelValue, move: Callable[[list[KernelValue]], None]
) -> None:
    """A few positions at a time, so that no load waits to see where the stores before it go."""
    rest = stop - (stop - start) % _GROUP
    with k.range(start, rest, _GROUP) as i:
        move([i + more for more in range(_GROUP)])
    with k.range(rest, stop) as i:
        move([i])


def move_singly(
    k: Kernel,
    cut: Partition,
    keys: Keys,
    digit: Digit,
    keys_out: Pointer | None,
    order_out: Pointer,
    prefetches: Int,
) -> None:
    """For a lone pass, in which a part has few entries for each of many buckets."""

    def move(positions: list[KernelValue]) -> None:
        entries, places = [(keys.read(k, i), i) for i in positions], []
        for key, i in entries:
            cell = digit.cell(part, digit.of(key))
            places.append(place := cell[0])
            k.require(place.to(I64) < cut.total, i)  # In case another thread is changing the ids.
            cell[0] = place + 1
        stores = [
            (out + place, value)
            for place, entry in zip(places, entries, strict=True)
            for out, value in zip((keys_out, order_out), entry, strict=True)
            if out is not None
        ]
        with k.when(prefetches > 0):  # The hardware follows fewer streams than there are buckets.
            for pointer, _ in stores:
                pointer.bytes_on(k.target.cache_line).prefetch(far=True)
        for pointer, value in stores:
            pointer[0] = value

    with k.tasks() as part:
        _in_groups(k, *cut.share(k, part), move)


def queue_bytes(buckets: int, outs: Sequence[Pointer]) -> int:
    return buckets * (I32.size + _QUEUE * sum(out.type.size for out in outs))


def move_in_runs(
    k: Kernel,
    cut: Partition,
    keys: Keys,
    digit: Digit,
    order: Pointer | None,
    outs: tuple[Pointer, Pointer],
    private: Private,
) -> None:
    """Software write-combining: a bucket's keys and positions wait until they make a run.

    Buckets of one size, as a regular graph has, would otherwise all write to the same cache sets.
    """
    waiting, sizes = private.mine(k).cast(I32), [_QUEUE * out.type.size for out in outs]

    def queues(bucket: KernelValue) -> tuple[Pointer, Pointer]:
        first = (waiting + digit.buckets).bytes_on(bucket * sum(sizes))
        return first.cast(outs[0].type), first.bytes_on(sizes[0]).cast(outs[1].type)

    def flush(bucket: KernelValue, count: KernelValue | None = None) -> None:
        """Write so many, or else a whole run, whose place those that are left over then take."""
        cell = digit.cell(part, bucket)
        place = cell[0].to(I64)
        end = place + (_RUN if count is None else count.to(I64))
        k.require(end <= cut.total, start)  # In case another thread is changing the ids.
        cell[0] = end
        for out, queue in zip(outs, queues(bucket), strict=True):
            form = VectorShape(lanes := k.target.lanes(out.type), _RUN // lanes)
            mask = None if count is None else k.iota(form, I32) < count
            (out + place).store(queue.load(form), mask)
            if count is None:
                (out + (end + _RUN - 1)).prefetch(far=True)
                queue.store((queue + _RUN).load(VectorShape(_GROUP)))

    def move(positions: list[KernelValue]) -> None:
        entries = [(keys.read(k, i), i if order is None else order[i]) for i in positions]
        slots = []
        for key, _ in entries:
            slots.append((bucket := digit.of(key), slot := waiting[bucket]))
            waiting[bucket] = slot + 1
        for (bucket, slot), entry in zip(slots, entries, strict=True):
            for queue, value in zip(queues(bucket), entry, strict=True):
                queue[slot.to(I64)] = value
        for bucket, slot in slots:
            with k.when(slot == _RUN - 1, rarely=True):
                waiting[bucket] -= _RUN
                flush(bucket)

    with k.tasks() as part:
        start, stop = cut.share(k, part)
        with k.range(0, digit.buckets) as bucket:
            waiting[bucket] = 0
        _in_groups(k, start, stop, move)
        with k.range(0, digit.buckets) as bucket:
            flush(bucket, waiting[bucket])


def bound_sorted(
    k: Kernel, cut: Partition, keys: Keys, offsets: Pointer, unsorted: Pointer | None
) -> None:
    """The offsets of the segments that sorted keys make. At a fall, set `unsorted` and stop."""
    count = keys.lookup.bound
    with k.tasks() as task:
        start, stop = cut.share(k, task)
        previous = _key_before(k, keys, start)
        if unsorted is not None:
            # Look at a few keys before filling any gap between them, which may be vast.
            with k.range(k.max(start, 1), k.min(start + 16, stop)) as i:
                with k.when(keys.read(k, i - 1) > keys.read(k, i)):
                    unsorted[0] = 1
        with k.range(start, stop) as i:
            key = keys.read(k, i)
            with k.when(key != previous.value):
                if unsorted is not None:
                    with k.when(
                        (key < previous.value) | (unsorted.load_atomic() != 0), rarely=True
                    ):
                        unsorted[0] = 1
                        k.leave()
                with k.range(previous.value + 1, key + 1) as segment:
                    offsets[segment] = i
                previous.value = key
        is_last = stop == cut.total
        is_last = is_last if unsorted is None else is_last & (unsorted.load_atomic() == 0)
        with k.when(is_last), k.range(previous.value + 1, count + 1) as segment:
            offsets[segment] = stop


def _key_before(k: Kernel, keys: Keys, start: KernelValue) -> Variable:
    previous = k.var(-1)
    with k.when(start > 0):
        previous.value = keys.read(k, start - 1)
    return previous


def _kept(k: Kernel, keys: Keys, start: Int, stop: Int) -> KernelValue:
    """Where the sorted keys of positions that are skipped begin."""
    return k.search(start, stop, lambda i: keys.read(k, i) >= keys.lookup.bound)


def _found_before(k: Kernel, counts: Pointer, part: KernelValue) -> Variable:
    found = k.var(0)
    with k.range(0, part) as earlier:
        found.value += counts[earlier]
    return found


def count_distinct(k: Kernel, cut: Partition, keys: Keys, counts: Pointer) -> None:
    with k.tasks() as part:
        start, stop = cut.share(k, part)
        found, previous = k.var(0), _key_before(k, keys, start)
        with k.range(start, _kept(k, keys, start, stop)) as i:
            key = keys.read(k, i)
            found.value += (key != previous.value).to(I64)
            previous.value = key
        counts[part] = found.value


def bound_distinct(
    k: Kernel,
    cut: Partition,
    keys: Keys,
    counts: Pointer,
    distinct: Pointer,
    offsets: Pointer,
    count: Pointer,
) -> None:
    """The distinct values of sorted keys, where each starts, and how many there are.

    `distinct` and `offsets` have room for one entry more than there are keys.
    """
    with k.tasks() as part:
        start, stop = cut.share(k, part)
        found, previous = _found_before(k, counts, part), _key_before(k, keys, start)
        end = _kept(k, keys, start, stop)
        with k.when(end > start):
            # Every key is written, to spare a branch. So none may follow the last that is new.
            last = keys.read(k, end - 1)
            end_of_new = k.search(start, end, lambda i: keys.read(k, i) >= last) + 1
            with k.when(last != previous.value), k.range(start, end_of_new) as i:
                key = keys.read(k, i)
                distinct[found.value], offsets[found.value] = key, i
                found.value += (key != previous.value).to(I64)
                previous.value = key
        with k.when(stop == cut.total):
            offsets[found.value], count[0] = _kept(k, keys, 0, stop), found.value


def rank_keys(
    k: Kernel, cut: Partition, keys: Keys, counts: Pointer, order: Pointer, ranks: Pointer
) -> None:
    """For each position, how many distinct keys are below its own; -1 if it is skipped."""
    with k.tasks() as part:
        start, stop = cut.share(k, part)
        found, previous = _found_before(k, counts, part), _key_before(k, keys, start)
        with k.range(start, stop) as i:
            key = keys.read(k, i)
            found.value += (key != previous.value).to(I64)
            ranks[order[i].to(I64)] = where(key < keys.lookup.bound, found.value - 1, -1)
            previous.value = key


def check_rising(k: Kernel, cut: Partition, lookup: Lookup) -> None:
    """Fail at the first index that is out of range or not above the one before."""
    with k.tasks() as task, k.range(*cut.share(k, task)) as i:
        previous = where(i == 0, -1, lookup.pointer[k.max(i - 1, 0)].to(I64))
        k.require(lookup.read(k, i) > previous, i)
