"""Reduction by unsorted ids without a sort, for narrow rows.

The rows are dealt into a few consecutive parts. Each part streams its rows into a summary of
its own for every segment, and the parts are then merged in order. If threads outnumber the parts,
each part's segments are shared among several `Owners`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from demitasse.jit.builder import Kernel
from demitasse.jit.types import I64
from demitasse.jit.values import Int, KernelValue
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.cpu.owners import Owners, owning
from demitasse.kernels.cpu.reduce import Result
from demitasse.kernels.cpu.reducers import LARGEST, SMALLEST, Monoid, PartialResult, Reducer
from demitasse.kernels.cpu.summaries import PartialsBuffer
from demitasse.kernels.cpu.tasks import Grid, Task
from demitasse.kernels.cpu.walk import Row, Segment, Walk

_IDS_AHEAD, _SHELF_AHEAD = 256, 32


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


def scatter_rows(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    shelf: PartialsBuffer,
    reducer: Reducer,
    summand: Summand,
    prefetches_shelf: bool,
    owners: Int | None,
) -> None:
    """The last lookup of the walk holds the ids."""
    ids, types = walk.lookups[-1], [field.pointer.type for field in shelf.fields]
    blank = PartialResult(list(map(k.value, reducer.blank(types), types)), k.value(0))
    kept = shelf._replace(count=None) if _marks(reducer, shelf) else shelf

    def add(first: KernelValue, row: Row) -> None:
        slot, site = first + row.entries[0].rows[ids.name], row.segment.site
        fields = reducer.summarise(_SingleRow(row, summand, k.value(1)))
        one = PartialResult([f.to(t) for f, t in zip(fields, types, strict=True)], k.value(1))
        total = reducer.combine(kept.load(k, slot, site), one)
        kept.store(slot, site, total)
        if kept is not shelf:
            with k.when(_is_blank(reducer, total), rarely=True):
                shelf.store(slot, site, total._replace(count=k.value(1)))

    def take_all(task: Task, part: Segment, first: KernelValue) -> None:
        def visit(row: Row) -> None:
            row.prefetch()
            if part.site.columns.form.size == 1:  # Then the ids are most of what is read.
                (ids.pointer + row.slot + _IDS_AHEAD).prefetch()
            if prefetches_shelf:
                ahead = k.min(row.slot + _SHELF_AHEAD, task.stop - 1)
                kept.prefetch(first + ids.pointer[ahead].to(I64), part.site)
            add(first, row)

        with k.range(first, first + ids.bound) as slot:
            shelf.store(slot, part.site, blank)
        part.each_row(task.start, task.stop, visit)

    def take_own(some: Owners, task: Task, part: Segment, first: KernelValue) -> None:
        def prefetch(position: KernelValue) -> None:
            rows = {x.name: x.pointer[position].to(I64) for x in walk.lookups} | {
                POSITION: position
            }
            for x in walk.operands:
                x.prefetch(part.locate(x, rows[x.place]), part.site.columns, far=False)

        def visit(position: KernelValue) -> None:
            part.each_row(position, position + 1, partial(add, first))

        with some.each_row(first, first + ids.bound) as slot:
            shelf.store(slot, part.site, blank)
        some.each_position(ids.pointer, (task.start, task.stop), prefetch, visit, first)

    def run(number: KernelValue, take: Callable[[Task, Segment, KernelValue], None]) -> None:
        task = grid.task(k, walk.space, number)
        with task.items() as item, task.sites(item) as site:
            take(task, Segment(k, walk, site, k.value(0)), task.start // grid.rows.each * ids.bound)

    if owners is None:
        with k.tasks() as number:
            run(number, take_all)
        return
    with owning(k, owners) as (number, some):
        with k.when(some.are_all):
            run(number, take_all)
        with k.otherwise():
            run(number, partial(take_own, some))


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
