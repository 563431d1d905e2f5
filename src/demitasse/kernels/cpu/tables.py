"""Bags of many tables in one launch: their lookup, and their gradients.

A lookup leaves an *entry* for each index: its row in the high half, and its bag in the low. The
other kernels read only those, and trust them. Sorted, the entries of one row make a *run*.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.types import I64, U64, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, bit_length, fma
from demitasse.kernels.cpu.draw import split_mix
from demitasse.kernels.cpu.operands import POSITION, Columns, Operand, Space, Tile, each_run
from demitasse.kernels.cpu.update import TABLE, Reviser, Rule, Varies
from demitasse.kernels.cpu.walk import distances

_BAG = (1 << 32) - 1
#: How many entries ahead a bag's gradient is prefetched. It is seldom further than a cache.
_NEAR = 8


class Fields(NamedTuple):
    """Of one table. Each counts elements."""

    number: Int
    rows: Int
    width: Int
    column: Int
    start: Int
    row_start: Int


class Group(NamedTuple):
    """Tables whose rows take the same tile. Each is cut into `shares` tasks."""

    tile: Tile
    #: To compute in.
    type: Type
    fields: Pointer
    shares: Int
    batch: Int
    offsets: Pointer
    #: How many entries ahead to prefetch.
    ahead: Int


class Entries(NamedTuple):
    pairs: Pointer
    #: What each row is multiplied by in its bag, unless that is 1.
    scales: Pointer | None


class Share:
    """One task's share of one table."""

    def __init__(self, k: Kernel, group: Group, task: KernelValue) -> None:
        self.k, self.group, self._part = k, group, task % group.shares
        count, tile = len(Fields._fields), group.tile
        table = Fields(*[group.fields[task // group.shares * count + n] for n in range(count)])
        self.table = table._replace(width=tile.form.size) if tile.single and tile.exact else table
        self.space = Space((), (table.rows,), self.table.width, tile)
        #: Where each of the table's bags starts.
        self.offsets = group.offsets + table.number * group.batch

    def cut(self, start: Int, stop: Int) -> tuple[KernelValue, KernelValue]:
        k, shares = self.k, self.group.shares
        each = k.value(stop - start + shares - 1) // shares
        first = k.min(each * self._part + start, stop)
        return first, k.min(first + each, stop)

    def rows_in(self, flat: Pointer) -> Operand:
        size = self.table.width * flat.type.size
        return Operand(flat + self.table.start, TABLE, (), (size,), "next")

    def part_of(self, result: Operand) -> Operand:
        """The table's columns of a result, or of its gradient."""
        first = Columns(VectorShape(), self.table.column)
        return result._replace(pointer=result.locate((), (0,), first))

    @contextmanager
    def tiles(self) -> Iterator[Columns]:
        tile = self.group.tile
        count = 1 if tile.single else (self.table.width + tile.form.size - 1) // tile.form.size
        with self.k.range(0, count) as number:
            yield self.space.columns(self.k, number)

    def zeros(self) -> KernelValue:
        return self.k.value(0, self.group.type).spread(self.group.tile.form)

    def load(self, operand: Operand, row: Int, columns: Columns) -> KernelValue:
        return operand.load(operand.locate((), (row,), columns), columns).to(self.group.type)

    def fetcher(
        self, operands: list[Operand], row: Callable[[Int], Int], start: Int, stop: Int
    ) -> Callable[[Int], None]:
        """Prefetch the rows of the first positions. The result keeps as far ahead of another."""
        k, ahead = self.k, self.group.ahead
        size = self.table.rows * self.table.width * operands[0].pointer.type.size
        is_large = k.value(size) > distances(k.target)[0] // 4

        def fetch(position: Int) -> None:
            with k.when(is_large & (position < stop)), self.tiles() as columns:
                for operand in operands:
                    located = operand.locate((), (row(position),), columns)
                    operand.prefetch(located, columns, far=True)

        with k.range(start, k.min(start + ahead, stop)) as position:
            fetch(position)
        return lambda position: fetch(position + ahead)

    def whole_runs(self, pairs: Pointer) -> tuple[KernelValue, KernelValue]:
        """The positions of the runs that start in the share."""
        k, first, end = self.k, self.offsets[0], self.offsets[self.group.batch]

        def boundary(position: KernelValue) -> KernelValue:
            row = k.var(-1)
            with k.when(position > first):
                row.value = pairs[position - 1] >> 32
            return k.search(position, end, lambda i: pairs[i] >> 32 > row.value)

        start, stop = self.cut(first, end)
        return boundary(start), boundary(stop)


@contextmanager
def _each_share(k: Kernel, group: Group) -> Iterator[Share]:
    with k.tasks() as task:
        yield Share(k, group, task)


def pool_bags(
    k: Kernel,
    group: Group,
    flat: Pointer,
    indices: Pointer,
    weights: Operand | None,
    is_mean: bool,
    out: Operand,
    entries: Entries | None,
) -> None:
    """Fails at an index that its table does not have."""
    with _each_share(k, group) as share:
        table, offsets, result = share.rows_in(flat), share.offsets, share.part_of(out)
        first, end = share.cut(0, group.batch)
        fetch = share.fetcher([table], lambda i: indices[i].to(I64), offsets[first], offsets[end])
        with k.range(first, end) as bag, share.tiles() as columns:
            start, stop, total = offsets[bag], offsets[bag + 1], k.var(share.zeros())
            length = k.max(stop - start, 1).to(group.type) if is_mean else k.value(1, group.type)
            with k.range(start, stop) as i:
                with k.when(k.value(columns.first) == 0):
                    fetch(i)
                index, weight = indices[i].to(I64), k.value(1, group.type)
                k.require(index.view(U64) < k.value(share.table.rows, U64), i)
                if weights is not None:
                    weight = share.load(weights, i, Columns(VectorShape()))
                total.value = fma(share.load(table, index, columns), weight, total.value)
                if entries is not None:
                    entries.pairs[i] = index << 32 | bag
                    if entries.scales is not None:
                        entries.scales[i] = weight / length
            result.store(result.locate((), (bag,), columns), columns, total.value / length)


@contextmanager
def _each_row_read(
    share: Share, flat: Pointer, pairs: Pointer
) -> Iterator[tuple[KernelValue, Pointer]]:
    """Each position of the share, and the row that was read there."""
    table = share.rows_in(flat)
    start, stop = share.cut(share.offsets[0], share.offsets[share.group.batch])
    fetch = share.fetcher([table], lambda i: pairs[i] >> 32, start, stop)
    with share.k.range(start, stop) as i:
        fetch(i)
        yield i, table.pointer + (pairs[i] >> 32) * share.table.width


def copy_rows(
    k: Kernel, group: Group, flat: Pointer, pairs: Pointer, out: Pointer, stride: Int
) -> None:
    with _each_share(k, group) as share, _each_row_read(share, flat, pairs) as (i, row):

        def copy(run: Columns) -> None:
            (out + i * stride + run.first).store((row + run.first).load(run.form))

        each_run(k, 0, share.table.width, group.tile.lanes, copy)


def weigh_rows(
    k: Kernel,
    group: Group,
    source: Pointer,
    stride: Int | None,
    pairs: Pointer,
    grad: Operand,
    is_mean: bool,
    out: Pointer,
) -> None:
    """The gradient of each weight. With a `stride`, the source is what `copy_rows` gave."""
    with _each_share(k, group) as share, _each_row_read(share, source, pairs) as (i, row):
        row = row if stride is None else source + i * stride
        bag, lanes, zero = pairs[i] & _BAG, group.tile.lanes, k.value(0, group.type)
        vector, tail = k.var(zero.spread(VectorShape(lanes))), k.var(zero)

        def add(run: Columns) -> None:
            values = (row + run.first).load(run.form)
            slopes = share.load(share.part_of(grad), bag, run)
            if run.form.lanes == lanes:
                vector.value = fma(values, slopes, vector.value)
            else:
                tail.value += (values * slopes).across(operator.add)

        each_run(k, 0, share.table.width, lanes, add)
        dot = vector.value.across(operator.add) + tail.value
        length = share.offsets[bag + 1] - share.offsets[bag]
        out[i] = dot / length.to(group.type) if is_mean else dot


@contextmanager
def _each_sum(
    share: Share, entries: Entries, grad: Operand, fetched: list[Operand], out: Operand
) -> Iterator[tuple[KernelValue, KernelValue]]:
    """The first position and the row of each run, with its gradient in `out`."""
    k, (pairs, scales), grad = share.k, entries, share.part_of(grad)
    start, stop = share.whole_runs(pairs)
    fetch = share.fetcher(fetched, lambda i: pairs[i] >> 32, start, stop) if fetched else None
    position = k.var(start)
    with k.loop():
        first = position.value
        k.leave_if(first >= stop)
        row = pairs[first] >> 32
        with share.tiles() as columns:
            total, position.value = k.var(share.zeros()), first
            with k.loop():
                i = position.value
                if fetch is not None:
                    with k.when(k.value(columns.first) == 0):
                        fetch(i)
                soon = pairs[k.min(i + _NEAR, stop - 1)] & _BAG
                grad.prefetch(grad.locate((), (soon,), columns), columns, far=False)
                slopes = share.load(grad, pairs[i] & _BAG, columns)
                total.value = fma(slopes, 1 if scales is None else scales[i], total.value)
                position.value = i + 1
                k.leave_if(i + 1 >= stop)
                k.leave_if(pairs[i + 1] >> 32 != row)
            out.store(out.locate((), (0,), columns), columns, total.value)
        yield first, row


def _one_row(pointer: Pointer) -> Operand:
    return Operand(pointer, POSITION, (), ("same",), "next")


def descend_tables(
    k: Kernel,
    group: Group,
    entries: Entries,
    grad: Operand,
    rule: Rule,
    targets: tuple[Pointer, ...],
    numbers: tuple[Pointer, ...],
    step: Pointer,
    private: Private,
) -> None:
    """The rule's operands are the targets, a row's gradient, the numbers, and the width."""
    total, width = _one_row(private.mine(k)), k.stack(I64, 1)
    settings = [Operand(x, POSITION, (), ("same",), "same") for x in (*numbers, width)]
    key = split_mix(step[0].to(U64), k.value(0, U64))
    with _each_share(k, group) as share:
        table, width[0] = share.table, share.table.width
        operands = [
            share.rows_in(flat)
            if varies == Varies.BY_ELEMENT
            else Operand(flat + table.row_start, TABLE, (), ("next",), "same")
            for flat, varies in zip(targets, rule.varies, strict=False)
        ]
        reviser = Reviser(k, share.space, rule, [*operands, total, *settings])
        with _each_sum(share, entries, grad, operands, total) as (_, row):
            reviser.places[TABLE] = row
            reviser.revise(0, table.width, split_mix(key, (row + table.row_start).view(U64)))


def count_runs(k: Kernel, group: Group, pairs: Pointer, ranks: Pointer, counts: Pointer) -> None:
    """For each position, how many runs of its table came before. A task takes a whole table."""
    with _each_share(k, group) as share:
        count, previous = k.var(0), k.var(-1)
        with k.range(share.offsets[0], share.offsets[group.batch]) as i:
            count.value += (pairs[i] >> 32 != previous.value).to(I64)
            ranks[i], previous.value = count.value - 1, pairs[i] >> 32
        counts[share.table.number] = count.value


def place_runs(
    k: Kernel, tables: Int, widths: Pointer, counts: Pointer, starts: Pointer, totals: Pointer
) -> None:
    """Where each table's rows start among those of all, and where its values do."""
    rows, values = k.var(0), k.var(0)
    with k.range(0, tables) as n:
        starts[2 * n], starts[2 * n + 1] = rows.value, values.value
        rows.value += counts[n]
        values.value += counts[n] * widths[n]
    totals[0], totals[1] = rows.value, values.value


def sum_runs(
    k: Kernel,
    group: Group,
    entries: Entries,
    grad: Operand,
    ranks: Pointer,
    starts: Pointer,
    rows: Pointer,
    values: Pointer,
    private: Private,
) -> None:
    total = private.mine(k)
    with _each_share(k, group) as share:
        mine, width = starts + 2 * share.table.number, share.table.width
        with _each_sum(share, entries, grad, [], _one_row(total)) as (first, row):
            rank = ranks[first].to(I64)
            rows[mine[0] + rank], out = row, values + mine[1] + rank * width

            def copy(run: Columns) -> None:
                (out + run.first).store((total + run.first).load(run.form))

            each_run(k, 0, width, group.tile.lanes, copy)


#: A pass of the sort has at most so many bits of a row.
MOST_BITS = 11


def sort_entries(
    k: Kernel, group: Group, given: Entries, spare: Entries, out: Entries, private: Private
) -> None:
    """A stable radix sort by row. A task takes a whole table, whose entries stay in its cache."""
    places = private.mine(k)
    with _each_share(k, group) as share:
        start, stop = share.offsets[0], share.offsets[group.batch]
        needed = k.max(bit_length(k.value(share.table.rows - 1)), 1)
        most = k.min(k.max(bit_length(stop - start), 4), MOST_BITS)
        passes = (needed + most - 1) // most
        bits = (needed + passes - 1) // passes
        buckets = k.value(1) << bits
        with k.range(0, passes) as number:
            is_spare, shift = passes - number & 1 == 0, number * bits + 32
            moves = [
                (a.unless(~is_spare, b).unless(number == 0, c), a.unless(is_spare, b))
                for a, b, c in zip(out, spare, given, strict=True)
                if a is not None and b is not None and c is not None
            ]

            def cell(i: KernelValue) -> Pointer:
                return places + (moves[0][0][i] >> shift & buckets - 1)

            with k.range(0, buckets) as bucket:
                places[bucket] = 0
            with k.range(start, stop) as i:
                cell(i)[0] += 1
            place = k.var(start)
            with k.range(0, buckets) as bucket:
                places[bucket], place.value = place.value, place.value + places[bucket]
            with k.range(start, stop) as i:
                values, mine = [source[i] for source, _ in moves], cell(i)
                mine[0] = (to := mine[0]) + 1
                for (_, target), value in zip(moves, values, strict=True):
                    target[to] = value
