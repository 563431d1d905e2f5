"""Reduction by unsorted ids without a sort, for narrow rows.

The rows are dealt into a few consecutive parts. Each part streams its rows into a summary of
its own for every segment, and the parts are then merged in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from demitasse.jit.builder import Kernel
from demitasse.jit.values import Int, Value
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.reduce import Result
from demitasse.kernels.cpu.reducers import Monoid, Reducer, Summary
from demitasse.kernels.cpu.summaries import Shelf
from demitasse.kernels.cpu.tasks import Grid
from demitasse.kernels.cpu.walk import Row, Segment, Walk


@dataclass(frozen=True)
class _SingleRow:
    row: Row
    summand: Summand
    count: Value

    def fold(
        self, monoid: Monoid, terms: Callable[[Row], Sequence[Value]], *, main: bool = True
    ) -> list[Value]:
        return list(terms(self.row))


def scatter_rows(
    k: Kernel, walk: Walk, grid: Grid, shelf: Shelf, reducer: Reducer, summand: Summand
) -> None:
    """The last lookup of the walk holds the ids."""
    ids = walk.lookups[-1]
    types = [field.pointer.type for field in shelf.fields]
    nothing = Summary([k.value(reducer.folded_by.identity(t), t) for t in types], k.value(0))
    with grid.tasks(k, walk.space) as task, task.items() as item, task.sites(item) as site:
        first = task.start // grid.rows.each * ids.bound
        with k.range(first, first + ids.bound) as slot:
            shelf.store(slot, site, nothing)

        def add(row: Row) -> None:
            row.prefetch()
            slot = first + row.entries[0].rows[ids.name]
            fields = reducer.summarise(_SingleRow(row, summand, k.value(1)))
            one = Summary([f.to(t) for f, t in zip(fields, types, strict=True)], k.value(1))
            shelf.store(slot, site, reducer.combine(shelf.load(k, slot, site), one))

        Segment(k, walk, site, k.value(0)).each_row(task.start, task.stop, add)


def merge_parts(
    k: Kernel, walk: Walk, grid: Grid, shelf: Shelf, parts: Int, reducer: Reducer, result: Result
) -> None:
    segments = grid.rows.total
    with grid.tasks(k, walk.space) as task, task.items() as item:
        with k.range(task.start, task.stop) as number, task.sites(item) as site:
            summary = shelf.merged(k, reducer, site, number, parts * segments, step=segments)
            result.store(Segment(k, walk, site, number), reducer, summary)
