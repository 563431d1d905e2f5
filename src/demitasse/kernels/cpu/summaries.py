"""From rows to summaries, and summaries kept in scratch until they can be merged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from demitasse.jit.builder import Kernel, Variable
from demitasse.jit.memory import Pointer
from demitasse.jit.types import F64, I32, I64, SCALAR, VectorShape
from demitasse.jit.values import Int, KernelValue, accumulate_in_place, maximum, minimum, where
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.reducers import ADD, Monoid, PartialResult, Reducer
from demitasse.kernels.cpu.tasks import TileRef
from demitasse.kernels.cpu.walk import Row, Segment


class RowBlock:
    """Consecutive slots of a segment, as a reducer sees them."""

    def __init__(
        self, segment: Segment, summand: Summand, start: KernelValue, stop: KernelValue, peels: bool
    ) -> None:
        self.summand, self._peels = summand, peels
        self._segment, self._start, self._stop = segment, start, stop
        self._count: KernelValue | None = None
        if segment.walk.limits is not None:
            rows = minimum(segment.load(segment.walk.limits).to(I64), stop) - start
            self._count = maximum(rows, 0)
        elif not segment.walk.may_skip:
            self._count = stop - start

    @property
    def count(self) -> KernelValue:
        if self._count is None:
            raise RuntimeError("rows are counted by the first fold")
        return self._count

    def fold(
        self, monoid: Monoid, terms: Callable[[Row], Sequence[KernelValue]], *, main: bool = True
    ) -> list[KernelValue]:
        k = self._segment.k
        declare = k.vars_from_here()
        totals: list[tuple[Monoid, Variable]] = []
        has_bytes = any(x.codes and x.codes.bits == 8 for x in self._segment.walk.operands)

        def add_row(row: Row) -> None:
            if main:
                row.prefetch()
            steps = [(monoid, term) for term in terms(row)]
            if self._count is None:
                steps.append((ADD, k.value(1, I32)))
            active = row.active()
            for number, (how, term) in enumerate(steps):
                identity = how.identity(term.type)
                term = term if active is None else where(active, term, identity)
                if number == len(totals):
                    totals.append((how, declare(term, identity)))
                total = totals[number][1]
                is_wide = term.form.lanes * term.type.size == k.target.register_bytes > 16
                step = accumulate_in_place if has_bytes and is_wide and how is ADD else how.step
                total.value = step(total.value, term)

        self._segment.each_row(self._start, self._stop, add_row, peels=self._peels)
        along = self._segment.walk.space.tile.along
        results = [total.value.across(how.step) if along else total.value for how, total in totals]
        if self._count is None:
            self._count = results.pop().to(I64)
        return results


def summarise(
    segment: Segment,
    reducer: Reducer,
    summand: Summand,
    start: KernelValue,
    stop: KernelValue,
    block: Int,
) -> PartialResult:
    """Reduce slots `block` at a time, so that rounding errors do not pile up in a long sum."""
    k, limits = segment.k, segment.walk.limits
    if limits is not None and (limit := segment.load(limits)).form == SCALAR:
        stop = k.max(start, k.min(stop, limit))
        segment = replace(segment, walk=segment.walk._replace(limits=None))
    # Masks are most of light work, and segments of one length leave no further branch to miss.
    walk, first = segment.walk, k.var(start)
    is_light = not (reducer.is_costly or any(term.is_costly for term in summand.terms))
    is_plain = walk.offsets.table is None and walk.order is None and not walk.lookups
    peels = is_light and is_plain and not k.target.masks_freely
    with k.loop():
        end = k.min(first.value + block, stop)
        rows = RowBlock(segment, summand, first.value, end, peels)
        values = [*reducer.summarise(rows), rows.count]
        current = [k.var(value) for value in values]
        # In memory, not registers, as most segments end in their first block.
        earlier = [k.spare(value) for value in values]
        with k.when(first.value > start, rarely=True):
            merged = reducer.combine(_summary([cell.value for cell in earlier]), _summary(values))
            for cell, value in zip(current, [*merged.fields, merged.count], strict=True):
                cell.value = value
        k.leave_if(end >= stop)
        for spare, latest in zip(earlier, current, strict=True):
            spare.value = latest.value
        first.value = end
    return _summary([cell.value for cell in current])


def _summary(values: Sequence[KernelValue]) -> PartialResult:
    return PartialResult(values[:-1], values[-1])


class Field(NamedTuple):
    pointer: Pointer
    #: It has a lane for each column, not one for all.
    wide: bool


class PartialsBuffer(NamedTuple):
    """Scratch that holds a summary for each site of each slot, one array to a field."""

    fields: tuple[Field, ...]
    #: None if no one will ask for the count.
    count: Field | None  # type: ignore[assignment]
    sites: Int

    def _cells(self, slot: Int, site: TileRef) -> list[tuple[Pointer, VectorShape]]:
        cell = slot * self.sites + site.number
        fields = self.fields if self.count is None else (*self.fields, self.count)
        forms = [site.columns.form if field.wide else SCALAR for field in fields]
        return [(f.pointer + cell * form.size, form) for f, form in zip(fields, forms, strict=True)]

    def load(self, k: Kernel, slot: Int, site: TileRef) -> PartialResult:
        values = [pointer.load(form) for pointer, form in self._cells(slot, site)]
        count = k.value(1) if self.count is None else values.pop().to(I64)
        return PartialResult(values, count)

    def store(self, slot: Int, site: TileRef, summary: PartialResult) -> None:
        values = [*summary.fields, summary.count]
        for (pointer, form), value in zip(self._cells(slot, site), values, strict=False):
            pointer.store(value.spread(form))

    def prefetch(self, slot: Int, site: TileRef) -> None:
        for pointer, form in self._cells(slot, site):
            for offset in range(0, form.size * pointer.type.size, pointer.target.cache_line):
                pointer.bytes_on(offset).prefetch()

    def merged(
        self,
        k: Kernel,
        reducer: Reducer,
        site: TileRef,
        start: KernelValue,
        stop: Int,
        step: Int = 1,
    ) -> PartialResult:
        """Merge a range of slots in order. Floats merge as float64: there may be very many."""

        def wide(slot: Int) -> PartialResult:
            fields, count = self.load(k, slot, site)
            return PartialResult([f.to(F64) if f.type.is_float else f for f in fields], count)

        fields, count = wide(start)
        totals = [k.var(value) for value in (*fields, count)]
        with k.range(start + step, stop, step) as slot:
            fields, count = reducer.combine(_summary([t.value for t in totals]), wide(slot))
            for total, value in zip(totals, (*fields, count), strict=True):
                total.value = value
        return _summary([total.value for total in totals])
