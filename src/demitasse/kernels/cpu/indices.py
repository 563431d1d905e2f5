"""Checking and reshaping the integers that describe segments."""

from __future__ import annotations

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import BOOL, I64, U64, VectorShape
from demitasse.jit.values import Int, KernelValue, maximum, where
from demitasse.kernels.cpu.operands import Columns, each_run, unravel
from demitasse.kernels.cpu.tasks import Offsets, Partition
from demitasse.kernels.cpu.walk import Lookup


def widen_integers(
    k: Kernel,
    cut: Partition,
    source: Pointer,
    sizes: tuple[Int, ...],
    strides: tuple[Int, ...],
    out: Pointer,
) -> None:
    """Copy integers of any type and layout to flat int64. A uint64 too large stays too large."""
    with k.tasks() as task, k.range(*cut.share(k, task)) as i:
        offset = sum(c * stride for c, stride in zip(unravel(i, sizes), strides, strict=True))
        value = source.bytes_on(offset).load()
        out[i] = where(value > I64.highest, I64.highest - 1, value) if value.type is U64 else value


def check_lookup(k: Kernel, cut: Partition, lookup: Lookup) -> None:
    with k.tasks() as task:
        start, stop = cut.share(k, task)

        def check(columns: Columns) -> None:
            first = columns.first
            indices = (lookup.pointer + first).load(columns.form).to(I64)
            with k.when((~lookup.is_valid(k, indices)).any(), rarely=True):
                with k.range(first, first + columns.form.size) as position:
                    lookup.read(k, position)

        each_run(k, start, stop, 8, check)


def largest_ids(k: Kernel, cut: Partition, ids: Pointer, ignore: Int | None, out: Pointer) -> None:
    """For each task, its largest id that is not ignored."""
    form = VectorShape(k.target.lanes(ids.type))
    with k.tasks() as task:
        largest = k.var(k.value(-1, ids.type).spread(form))

        def visit(columns: Columns) -> None:
            some = (ids + columns.first).load(columns.form)
            some = some if ignore is None else where(some.to(I64) == ignore, -1, some)
            some = some if some.form == form else some.across(maximum)
            largest.value = maximum(largest.value, some)

        each_run(k, *cut.share(k, task), form.lanes, visit)
        out[task] = largest.value.across(maximum)


def _is_length(k: Kernel, length: KernelValue, room: Int) -> KernelValue:
    return length.view(U64) <= k.value(room, U64)


def total_lengths(k: Kernel, cut: Partition, lengths: Pointer, rows: Int, totals: Pointer) -> None:
    """Each task's sum of lengths. Only a sum of bad lengths can be wrong, and it is not used."""
    with k.tasks() as task:
        total = k.var(0)
        with k.range(*cut.share(k, task)) as i:
            total.value += lengths[i].to(I64)
        totals[task] = where(_is_length(k, total.value, rows), total.value, rows)


def sum_lengths(
    k: Kernel, cut: Partition, lengths: Pointer, rows: Int, totals: Pointer, offsets: Pointer
) -> None:
    """Offsets from lengths, given the totals of all tasks but the last.

    Fails at the first length that is negative or runs past `rows`, or after the last if they
    fall short.
    """
    with k.tasks() as task:
        total = k.var(0)
        with k.range(0, task) as earlier:
            total.value = k.min(total.value + totals[earlier], rows)
        start, stop = cut.share(k, task)
        with k.range(start, stop) as i:
            length = lengths[i].to(I64)
            k.require(_is_length(k, length, rows - total.value), i)
            offsets[i] = total.value
            total.value += length
        with k.when(stop == cut.total):
            k.require(total.value == rows, stop)
            offsets[stop] = rows


def check_offsets(k: Kernel, cut: Partition, source: Pointer, rows: Int, offsets: Pointer) -> None:
    """Copy the starts of segments, which must rise from 0 and stay within `rows`."""
    with k.tasks() as task:
        start, stop = cut.share(k, task)

        def read(first: Int, form: VectorShape) -> tuple[KernelValue, KernelValue]:
            offset, previous = ((source + first + back).load(form).to(I64) for back in (0, -1))
            return offset, _is_length(k, offset, rows) & (offset >= previous)

        def visit(run: Columns) -> None:
            offset, is_valid = read(run.first, run.form)
            with k.when((~is_valid).any(), rarely=True):
                with k.range(run.first, run.first + run.form.size) as i:
                    k.require(read(i, VectorShape())[1], i)
                k.require(k.value(False, BOOL), run.first)  # Another thread has changed them.
            (offsets + run.first).store(offset)

        with k.when(task == 0):
            k.require(source[0] == 0, 0)
            offsets[0] = 0
        each_run(k, k.max(start, 1), stop, k.target.lanes(I64), visit)
        with k.when(stop == cut.total):
            k.require(source[stop - 1].to(I64) == rows, stop - 1)


def check_runs(k: Kernel, cut: Partition, ids: Pointer, last: Pointer) -> None:
    """Fail unless ids start at 0 and rise by 0 or 1. Give the last, or -1 if there is none."""
    form = VectorShape(k.target.lanes(ids.type))
    with k.tasks() as task:
        start, stop = cut.share(k, task)
        with k.when(task == 0):
            last[0] = -1
            with k.when(stop > 0):
                k.require(ids[0] == 0, 0)
                last[0] = ids[cut.total - 1]

        def visit(run: Columns) -> None:
            here = ids + run.first
            rise = here.load(run.form) - here.bytes_on(-ids.type.size).load(run.form)
            k.require(~(rise & ~1 != 0).any(), run.first)

        each_run(k, k.min(k.max(start, 1), stop), stop, form.lanes, visit)


def label_rows(k: Kernel, cut: Partition, offsets: Offsets, ids: Pointer, within: bool) -> None:
    """The segment of each row, or else its place `within` that."""
    form = VectorShape(k.target.lanes(ids.type))
    with k.tasks() as task:
        start, stop = cut.share(k, task)
        with k.range(offsets.holder(k, start), offsets.count) as segment:
            origin = offsets.at(segment)
            first, end = k.max(origin, start), k.min(offsets.at(segment + 1), stop)
            k.leave_if(first >= stop)
            # Whole vectors may run over into later segments, which then overwrite them.
            safe = k.max(first, k.min(end, stop - form.size))
            with k.range(first, safe, form.size) as row:
                labels = (row - origin if within else segment).to(ids.type).spread(form)
                (ids + row).store(labels + k.iota(form, ids.type) if within else labels)
            with k.range(safe, end) as row:
                ids[row] = row - origin if within else segment


def claimed_rows(k: Kernel, lengths: Pointer, count: Int, out: Pointer) -> None:
    """The sum of some lengths, or 0 if one is negative or the sum overflows."""
    total, signs = k.var(0), k.var(0)
    with k.range(0, count) as i:
        length = lengths[i].to(I64)
        total.value += length
        signs.value |= length | total.value
    out[0] = where(signs.value < 0, 0, total.value)
