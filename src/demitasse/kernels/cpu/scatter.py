"""Reduction by unsorted ids without a sort, for narrow rows.

The rows are dealt into a few consecutive parts. Each part streams its rows into a summary of
its own for every segment, and the parts are then merged in order. If threads far outnumber the
parts, the rows are first put into buckets by id, each of which is a task. That changes no sum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import I64, U64
from demitasse.jit.values import Int, KernelValue, join
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.cpu.reduce import Result
from demitasse.kernels.cpu.reducers import LARGEST, SMALLEST, Monoid, PartialResult, Reducer
from demitasse.kernels.cpu.summaries import PartialsBuffer
from demitasse.kernels.cpu.tasks import Grid, Partition, Task, TileRef
from demitasse.kernels.cpu.walk import OneRow, Row, Segment, Walk

_IDS_AHEAD, _SHELF_AHEAD, _GROUP = 256, 32, 4
MOST_BUCKETS = 256


@dataclass(frozen=True)
class _SingleRow:
    row: Row
    summand: Summand
    count: KernelValue

    def fold(
        self, monoid: Monoid, terms: Callable[[Row], Sequence[KernelValue]], *, main: bool = True
    ) -> list[KernelValue]:
        return list(terms(self.row))


def _is_blank(reducer: Reducer, summary: PartialResult) -> KernelValue:
    first = summary.fields[0].lane(0)
    return first == reducer.folded_by.identity(first.type)


def _marks(reducer: Reducer, shelf: PartialsBuffer) -> bool:
    """An extreme shows by itself that it has seen a row, unless it is the identity.

    So its count, which only tells empty segments, need be marked in that rare case alone.
    """
    return shelf.count is not None and reducer.monoid in (LARGEST, SMALLEST)


def _summary(k: Kernel, reducer: Reducer, summand: Summand, row: Row) -> PartialResult:
    return PartialResult(reducer.summarise(_SingleRow(row, summand, k.value(1))), k.value(1))


class _Totals:
    """The summaries of one part's segments, at one site."""

    def __init__(
        self, k: Kernel, shelf: PartialsBuffer, reducer: Reducer, first: Int, site: TileRef
    ) -> None:
        self._k, self._shelf, self._reducer = k, shelf, reducer
        self._first, self._site = first, site
        self._types = [field.pointer.type for field in shelf.fields]
        self._kept = shelf._replace(count=None) if _marks(reducer, shelf) else shelf

    def clear(self, start: Int, stop: Int) -> None:
        k, types = self._k, self._types
        blank = PartialResult(list(map(k.value, self._reducer.blank(types), types)), k.value(0))
        with k.range(self._first + start, self._first + stop) as slot:
            self._shelf.store(slot, self._site, blank)

    def prefetch(self, segment: KernelValue) -> None:
        self._kept.prefetch(self._first + segment, self._site)

    def add(self, segment: KernelValue, row: PartialResult) -> None:
        k, slot, site, kept = self._k, self._first + segment, self._site, self._kept
        # No longer products, or a sum would round them unlike those that waited in a bucket.
        fields = [join([f.to(t)]) for f, t in zip(row.fields, self._types, strict=True)]
        total = self._reducer.combine(kept.load(k, slot, site), row._replace(fields=fields))
        kept.store(slot, site, total)
        if kept is not self._shelf:
            with k.when(_is_blank(self._reducer, total), rarely=True):
                self._shelf.store(slot, site, total._replace(count=k.value(1)))


def scatter_rows(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    shelf: PartialsBuffer,
    reducer: Reducer,
    summand: Summand,
    prefetches_shelf: bool,
) -> None:
    """The last lookup of the walk holds the ids."""
    ids = walk.lookups[-1]
    with grid.tasks(k, walk.space) as task, task.items() as item, task.sites(item) as site:
        totals = _Totals(k, shelf, reducer, task.start // grid.rows.each * ids.bound, site)

        def visit(row: Row) -> None:
            row.prefetch()
            if site.columns.form.size == 1:  # Then the ids are most of what is read.
                (ids.pointer + row.slot + _IDS_AHEAD).prefetch()
            if prefetches_shelf:
                totals.prefetch(ids.pointer[k.min(row.slot + _SHELF_AHEAD, task.stop - 1)].to(I64))
            totals.add(row.entries[0].rows[ids.name], _summary(k, reducer, summand, row))

        totals.clear(0, ids.bound)
        Segment(k, walk, site, k.value(0)).each_row(task.start, task.stop, visit)


class Buckets(NamedTuple):
    """The rows of each chunk of a part, in a stable order by `id >> shift`."""

    #: Of one part's rows.
    chunks: Partition
    shift: Int
    number: Int
    sites: Int
    #: Their summaries if those are small, or else their positions.
    rows: PartialsBuffer | Pointer
    #: Like the positions, as [site, row].
    ids: Pointer
    #: For each chunk at each site, where its buckets start and the last one ends.
    offsets: Pointer

    def offsets_of(self, task: Task, site: TileRef, chunk: Int) -> Pointer:
        chunk += task.start // task.grid.rows.each * self.chunks.shares
        return self.offsets + (chunk * self.sites + site.number) * (self.number + 1)


@contextmanager
def _shared(k: Kernel, walk: Walk, grid: Grid, ways: Int) -> Iterator[tuple[Task, TileRef, Int]]:
    """Each site of a grid's tasks, which are each cut so many ways."""
    with k.tasks() as number:
        task = grid.task(k, walk.space, number // ways)
        with task.items() as item, task.sites(item) as site:
            yield task, site, number % ways


def _in_groups(
    part: Segment, start: KernelValue, stop: KernelValue, body: Callable[[Sequence[Row]], None]
) -> None:
    """A few rows at a time, so that no load waits to see where the stores before it go."""
    if not part.walk.may_skip:
        rest = stop - (stop - start) % _GROUP
        with part.k.range(start, rest, _GROUP) as first:
            body([OneRow(part, first + n, (part.entry(first + n),)) for n in range(_GROUP)])
        start = rest
    part.each_row(start, stop, lambda row: body([row]))


def fill_buckets(
    k: Kernel, walk: Walk, grid: Grid, buckets: Buckets, reducer: Reducer, summand: Summand
) -> None:
    """A counting sort of each chunk."""
    ids, places = walk.lookups[-1], k.stack(I64, MOST_BUCKETS)
    with _shared(k, walk, grid, buckets.chunks.shares) as (task, site, chunk):
        start, stop = (k.min(task.start + x, task.stop) for x in buckets.chunks.share(k, chunk))
        part, offsets = Segment(k, walk, site, k.value(0)), buckets.offsets_of(task, site, chunk)

        first_row, kept = site.number * walk.positions, buckets.rows

        def count(rows: Sequence[Row]) -> None:
            """Meanwhile it fetches the memory that they will move to."""
            (ids.pointer + rows[0].slot + _IDS_AHEAD).prefetch()
            (buckets.ids + first_row + rows[0].slot).prefetch(far=True)
            if isinstance(kept, PartialsBuffer):
                kept.prefetch(rows[0].slot, site)
            for row in rows:
                places[row.entries[0].rows[ids.name] >> buckets.shift] += 1

        def move(rows: Sequence[Row]) -> None:
            values: list[Any] = [row.slot for row in rows]
            if isinstance(kept, PartialsBuffer):
                for row in rows if walk.lookups[1:] else rows[:1]:
                    row.prefetch()
                values = [_summary(k, reducer, summand, row) for row in rows]
            moves = []
            for row, value in zip(rows, values, strict=True):
                segment = row.entries[0].rows[ids.name]
                place = places[segment >> buckets.shift]
                k.require(place < stop, row.slot)  # In case another thread is changing the ids.
                places[segment >> buckets.shift] = place + 1
                moves.append((place, segment, value))
            for place, segment, value in moves:
                buckets.ids[first_row + place] = segment
                if isinstance(kept, PartialsBuffer):
                    kept.store(place, site, value)
                else:
                    kept[first_row + place] = value

        if isinstance(kept, Pointer):  # Those that skipped rows leave over are read ahead too.
            with k.range(start, stop) as position:
                kept[first_row + position] = position
        with k.range(0, buckets.number) as bucket:
            places[bucket] = 0
        _in_groups(part, start, stop, count)
        offsets[0] = start
        with k.range(0, buckets.number) as bucket:
            first = offsets[bucket]
            offsets[bucket + 1], places[bucket] = first + places[bucket], first
        _in_groups(part, start, stop, move)


def scatter_buckets(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    buckets: Buckets,
    reducer: Reducer,
    summand: Summand,
    shelf: PartialsBuffer,
) -> None:
    """As it takes a bucket's rows in one chunk, it prefetches those in the next."""
    (*lookups, link), kept = walk.lookups, buckets.rows

    def add_kept(summaries: PartialsBuffer) -> None:
        summaries.prefetch(later, site)
        totals.add(segment, summaries.load(k, place, site))

    def add_found(positions: Pointer) -> None:
        part = Segment(k, walk._replace(lookups=tuple(lookups)), site, k.value(0))
        position = positions[k.min(later, task.stop - 1)].to(I64)
        rows = {x.name: x.pointer[position].to(I64) for x in lookups} | {POSITION: position}
        for x in walk.operands:
            if x.place in rows:
                x.prefetch(part.locate(x, rows[x.place]), site.columns, far=True)

        def add(row: Row) -> None:
            entry = row.entries[0]._replace(rows=row.entries[0].rows | {link.name: segment})
            totals.add(segment, _summary(k, reducer, summand, replace(row, entries=(entry,))))

        part.each_row(position := positions[place].to(I64), position + 1, add)

    with _shared(k, walk, grid, buckets.number) as (task, site, bucket):
        totals = _Totals(k, shelf, reducer, task.start // grid.rows.each * link.bound, site)
        ids, first = buckets.ids + site.number * walk.positions, k.value(bucket) << buckets.shift
        size = k.min(k.value(1) << buckets.shift, link.bound - first)
        totals.clear(first, first + size)
        with k.range(0, buckets.chunks.shares) as chunk:
            offsets = buckets.offsets_of(task, site, chunk) + bucket
            following = buckets.offsets_of(task, site, k.min(chunk + 1, buckets.chunks.shares - 1))
            onward = following[bucket] - (start := offsets[0])
            with k.range(start, offsets[1]) as place:
                (ids + (later := place + onward)).prefetch(far=True)
                segment = ids[place].to(I64)
                k.require((segment - first).view(U64) < size.view(U64), place)
                if isinstance(kept, PartialsBuffer):
                    add_kept(kept)
                else:
                    add_found(kept + site.number * walk.positions)


def merge_parts(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    shelf: PartialsBuffer,
    parts: Int,
    reducer: Reducer,
    result: Result,
) -> None:
    segments = grid.rows.total
    with grid.tasks(k, walk.space) as task, task.items() as item:
        with k.range(task.start, task.stop) as number, task.sites(item) as site:
            summary = shelf.merged(k, reducer, site, number, parts * segments, step=segments)
            if _marks(reducer, shelf):
                seen = (~_is_blank(reducer, summary)).to(I64)
                summary = summary._replace(count=summary.count + seen)
            result.store(Segment(k, walk, site, number), reducer, summary)
