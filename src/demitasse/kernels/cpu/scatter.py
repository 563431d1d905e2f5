"""Reduction by unsorted ids without a sort, for narrow rows.

The rows are dealt into a few consecutive parts. Each part streams its rows into a summary of
its own for every segment, and the parts are then merged in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from demitasse.jit.builder import Kernel
from demitasse.jit.types import I64
from demitasse.jit.values import Int, KernelValue
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.reduce import Result
from demitasse.kernels.cpu.reducers import LARGEST, SMALLEST, Monoid, PartialResult, Reducer
from demitasse.kernels.cpu.summaries import PartialsBuffer
from demitasse.kernels.cpu.tasks import Grid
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
) -> None:
    """The last lookup of the walk holds the ids."""
    ids, types = walk.lookups[-1], [field.pointer.type for field in shelf.fields]
    blank = PartialResult(list(map(k.value, reducer.blank(types), types)), k.value(0))
    kept = shelf._replace(count=None) if _marks(reducer, shelf) else shelf
    with grid.tasks(k, walk.space) as task, task.items() as item, task.sites(item) as site:
        first = task.start // grid.rows.each * ids.bound
        with k.range(first, first + ids.bound) as slot:
            shelf.store(slot, site, blank)

        def add(row: Row) -> None:
            row.prefetch()
            if site.columns.form.size == 1:  # Then the ids are most of what is read.
                (ids.pointer + row.slot + _IDS_AHEAD).prefetch()
            if prefetches_shelf:
                ahead = k.min(row.slot + _SHELF_AHEAD, task.stop - 1)
                kept.prefetch(first + ids.pointer[ahead].to(I64), site)
            slot = first + row.entries[0].rows[ids.name]
            fields = reducer.summarise(_SingleRow(row, summand, k.value(1)))
            one = PartialResult([f.to(t) for f, t in zip(fields, types, strict=True)], k.value(1))
            total = reducer.combine(kept.load(k, slot, site), one)
            kept.store(slot, site, total)
            if kept is not shelf:
                with k.when(_is_blank(reducer, total), rarely=True):
                    shelf.store(slot, site, total._replace(count=k.value(1)))

        Segment(k, walk, site, k.value(0)).each_row(task.start, task.stop, add)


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
