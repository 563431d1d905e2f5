"""How ragged work is cut into tasks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.sizes import maximum
from demitasse.jit.types import BOOL, I64
from demitasse.jit.values import Int, KernelValue, known, where
from demitasse.kernels.cpu.operands import Columns, Space, unravel


class Partition(NamedTuple):
    """So many things, so many to a task."""

    total: Int
    each: Int
    shares: Int

    @classmethod
    def of(cls, total: int, each: int) -> Partition:
        each = maximum(each, 1)
        return cls(total, each, (total + each - 1) // each)

    @property
    def tasks(self) -> int:
        return known(self.shares)

    def share(self, k: Kernel, number: Int) -> tuple[KernelValue, KernelValue]:
        start = k.value(number * self.each)
        return start, k.min(start + self.each, self.total)


class TileRef(NamedTuple):
    """One tile of columns in one batch item."""

    item: tuple[Int, ...]
    columns: Columns
    tile: Int
    #: Counts all tiles of all items.
    number: Int


class Task(NamedTuple):
    """A range of rows (or of whatever the kernel counts), for some tiles of some items."""

    k: Kernel
    space: Space
    grid: Grid
    start: KernelValue
    stop: KernelValue
    item_range: tuple[Int, Int]
    tile_range: tuple[Int, Int]

    @contextmanager
    def items(self) -> Iterator[Int]:
        with self.k.range(*self.item_range) as item:
            yield item

    @contextmanager
    def sites(self, item: Int) -> Iterator[TileRef]:
        k, coordinates = self.k, unravel(item, self.space.batch)
        tiles = 1 if self.space.tile.single else self.grid.tiles.total
        with k.range(*self.tile_range) as tile:
            yield TileRef(coordinates, self.space.columns(k, tile), tile, item * tiles + tile)


class Grid(NamedTuple):
    rows: Partition
    items: Partition
    tiles: Partition

    @property
    def size(self) -> int:
        return self.rows.tasks * self.items.tasks * self.tiles.tasks

    @contextmanager
    def tasks(self, k: Kernel, space: Space) -> Iterator[Task]:
        with k.tasks() as number:
            yield self.task(k, space, number)

    @contextmanager
    def runs(self, k: Kernel, space: Space) -> Iterator[Task]:
        """Like `tasks`, but those of a call are joined if they differ only in their rows."""
        first, end = k.task_range
        ways = k.value(1 if space.tile.single else self.tiles.shares)
        ways *= self.items.shares if space.batch else 1
        count = where(ways == 1, k.max(end - first, 1), 1)
        with k.range(first, end, count) as number:
            task = self.task(k, space, number)
            yield task._replace(stop=k.min(task.start + count * self.rows.each, self.rows.total))

    def task(self, k: Kernel, space: Space, number: KernelValue) -> Task:
        ranges: list[tuple[Int, Int]] = []
        for cut, varies in (self.tiles, not space.tile.single), (self.items, space.batch):
            ranges.append(cut.share(k, number % cut.shares) if varies else (0, 1))
            number = number // cut.shares if varies else number
        return Task(k, space, self, *self.rows.share(k, number), ranges[1], ranges[0])


class Offsets(NamedTuple):
    """Where each of `count` segments starts, and the last one stops."""

    count: Int  # type: ignore[assignment]
    table: Pointer | None
    #: Without a table, the length of every segment.
    length: Int = 0

    def at(self, segment: Int) -> KernelValue:
        if self.table is not None:
            return self.table[segment].to(I64)
        start = segment * self.length
        if not isinstance(start, KernelValue):
            raise TypeError("offsets are read only inside a kernel")
        return start

    def holder(self, k: Kernel, row: Int) -> KernelValue:
        """The segment that holds a row, or `count` if none does."""
        return k.search(0, self.count, lambda segment: self.at(segment + 1) > row)


class Piece(NamedTuple):
    segment: KernelValue
    start: KernelValue
    stop: KernelValue
    #: The piece is all of its segment.
    whole: KernelValue


class Pieces:
    """The pieces of segments that a task of a reduction works on.

    A segment of twice `length` rows or more is cut into pieces of `length`, counted from its own
    start, and the last piece takes the remainder too. So a segment's result does not depend on
    its neighbours, and `start // length` gives each such piece a slot of its own.

    Tasks share out rows and segments together, so empty segments count as work. A piece goes
    to the task whose range holds `start + segment`.
    """

    def __init__(self, task: Task, offsets: Offsets, length: Int) -> None:
        k = self._k = task.k
        self._offsets, self._length = offsets, length
        self._end = k.min(task.stop, offsets.at(offsets.count) + offsets.count)
        segment = k.var(k.search(0, offsets.count, lambda s: offsets.at(s + 1) + s >= task.start))
        start = k.var(offsets.at(segment.value))
        behind = task.start - (start.value + segment.value)
        with k.when((behind > 0) & (segment.value < offsets.count)):
            start.value += (behind + length - 1) // length * length
            with k.when(start.value + length > offsets.at(segment.value + 1)):
                segment.value += 1
                start.value = offsets.at(segment.value)
        self._first = segment.value, start.value

    @contextmanager
    def each(self) -> Iterator[Piece]:
        k, offsets = self._k, self._offsets
        segment, start = map(k.var, self._first)
        with k.loop():
            s, first = segment.value, start.value
            k.leave_if(first + s >= self._end)
            segment.value, start.value = s + 1, offsets.at(s + 1)
            whole = k.var(first == offsets.at(s))
            # A branch, so that the next segment's bounds need not wait for this one's.
            with k.when(start.value - first >= 2 * self._length, rarely=True):
                segment.value, start.value = s, first + self._length
                whole.value = k.value(False, BOOL)
            yield Piece(s, first, start.value, whole.value)


@contextmanager
def long_segments(
    task: Task, offsets: Offsets, length: Int
) -> Iterator[tuple[KernelValue, KernelValue, KernelValue]]:
    """The cut segments whose first slot is in the task's range: number, first and end slot."""
    k = task.k
    with k.range(task.start, task.stop) as slot:
        segment = offsets.holder(k, (slot + 1) * length - 1)
        with k.when(segment < offsets.count):
            start = offsets.at(segment)
            pieces = (offsets.at(segment + 1) - start) // length
            with k.when((start >= slot * length) & (pieces > 1)):
                yield segment, slot, slot + pieces


@contextmanager
def stretches(
    task: Task, offsets: Offsets
) -> Iterator[tuple[KernelValue, KernelValue, KernelValue]]:
    """The task's rows, cut where segments end: segment, start and stop."""
    k = task.k
    with k.range(offsets.holder(k, task.start), offsets.count) as segment:
        start = k.max(offsets.at(segment), task.start)
        k.leave_if(start >= task.stop)
        yield segment, start, k.min(offsets.at(segment + 1), task.stop)
