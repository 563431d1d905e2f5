"""The k largest rows of each segment, column by column. NaN is largest; of equals, the first."""

from __future__ import annotations

from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import BOOL, I64, Type
from demitasse.jit.values import Int, KernelValue, is_nan, lowest_bit, where
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import Operand
from demitasse.kernels.cpu.reduce import each_piece
from demitasse.kernels.cpu.tasks import Grid, Piece, long_segments
from demitasse.kernels.cpu.walk import Row, Segment, Walk

#: Up to this k, a sorted list of vectors beats a heap for each column.
LONGEST_LIST = 32


def beats(a: KernelValue, b: KernelValue) -> KernelValue:
    return (a > b) | is_nan(a) & ~is_nan(b)


class Ranking(NamedTuple):
    """Values and positions, with `k` consecutive rows for each segment or slot."""

    values: Operand
    positions: Operand


class Rankings(NamedTuple):
    k: Int
    out: Ranking
    #: The length of the pieces of long segments, and a ranking for each piece.
    piece: Int
    shelf: Ranking
    was_cut: Pointer

    def destination(self, kernel: Kernel, piece: Piece) -> tuple[Ranking, KernelValue]:
        """The ranking that a piece fills, and its first row. The shelf is laid out as `out`."""
        with kernel.when(~piece.whole, rarely=True):
            self.was_cut[0] = 1
        operands = [
            out._replace(pointer=shelf.pointer.unless(piece.whole, out.pointer))
            for out, shelf in zip(self.out, self.shelf, strict=True)
        ]
        return Ranking(*operands), where(
            piece.whole, piece.segment, piece.start // self.piece
        ) * self.k


def _pad(segment: Segment, ranking: Ranking, start: KernelValue, stop: KernelValue) -> None:
    k = segment.k
    with k.range(start, stop) as row:
        segment.store(ranking.values, k.value(0), row)
        segment.store(ranking.positions, k.value(-1), row)


def rank_by_insertion(k: Kernel, walk: Walk, grid: Grid, summand: Summand, top: Rankings) -> None:
    """Keeps a sorted list for a vector of columns at once."""
    form, types = walk.space.tile.form, (summand.type, summand.position_type)
    values, positions = (k.stack(type, (LONGEST_LIST + 1) * form.size) for type in types)

    def entry(rank: Int) -> tuple[Pointer, Pointer]:
        return values + rank * form.size, positions + rank * form.size

    with each_piece(k, walk, grid, top.piece) as (segment, piece):
        size = k.var(0)

        def insert(row: Row) -> None:
            row.prefetch()
            new = summand.value(row).spread(form), row.position(types[1]).spread(form)
            last = entry(k.max(size.value - 1, 0))[0].load(form)
            with k.when((size.value < top.k) | beats(new[0], last).any()):
                carried = [k.var(value) for value in new]
                displaced = k.var(k.value(0, BOOL).spread(form))
                with k.range(0, size.value) as rank:
                    held = [pointer.load(form) for pointer in entry(rank)]
                    displaced.value |= beats(new[0], held[0])
                    for pointer, old, moving in zip(entry(rank), held, carried, strict=True):
                        pointer.store(where(displaced.value, moving.value, old))
                        moving.value = where(displaced.value, old, moving.value)
                for pointer, moving in zip(entry(size.value), carried, strict=True):
                    pointer.store(moving.value)
                size.value = k.min(size.value + 1, top.k)

        segment.each_row(piece.start, piece.stop, insert)
        ranking, first = top.destination(k, piece)
        with k.range(0, size.value) as rank:
            for operand, pointer in zip(ranking, entry(rank), strict=True):
                segment.store(operand, pointer.load(form), first + rank)
        _pad(segment, ranking, first + size.value, first + top.k)


class _Heap:
    """The best entries of one column so far, the worst of them on top. It lives in a ranking."""

    def __init__(
        self, segment: Segment, ranking: Ranking, first: KernelValue, size: KernelValue, type: Type
    ) -> None:
        self._segment, self._ranking, self._first = segment, ranking, first
        self._size, self._type = size, type
        k = segment.k
        worst = k.value(ranking.values.pointer.type.lowest, type), k.value(I64.highest)
        with k.range(0, size) as rank:
            self._put(rank, *worst)

    def get(self, rank: Int) -> tuple[KernelValue, KernelValue]:
        value, position = (self._segment.load(o, self._first + rank) for o in self._ranking)
        return value.to(self._type), position

    def _put(self, rank: Int, *entry: KernelValue) -> None:
        for operand, value in zip(self._ranking, entry, strict=True):
            self._segment.store(operand, value, self._first + rank)

    def offer(self, *entry: KernelValue) -> None:
        with self._segment.k.when(_outranks(entry, self.get(0))):
            self._sink(entry, self._size)

    def _sink(self, entry: tuple[KernelValue, ...], size: KernelValue) -> None:
        """Put an entry in the top's place, and let it sink below all that are worse."""
        k = self._segment.k
        hole = k.var(0)
        with k.loop():
            left = 2 * hole.value + 1
            k.leave_if(left >= size)
            right = k.min(left + 1, size - 1)
            child = where(_outranks(self.get(left), self.get(right)), right, left)
            worse = self.get(child)
            k.leave_if(~_outranks(entry, worse))
            self._put(hole.value, *worse)
            hole.value = child
        self._put(hole.value, *entry)

    def sort(self) -> None:
        with self._segment.k.range(1, self._size) as done:
            last = self._size - done
            entry = self.get(last)
            self._put(last, *self.get(0))
            self._sink(entry, last)


def _outranks(a: tuple[KernelValue, ...], b: tuple[KernelValue, ...]) -> KernelValue:
    return beats(a[0], b[0]) | ~beats(b[0], a[0]) & (a[1] < b[1])


def rank_by_heap(k: Kernel, walk: Walk, grid: Grid, summand: Summand, top: Rankings) -> None:
    """For one column. A vector of rows is compared with the heap's worst, and most end there."""
    tile = walk.space.tile
    values, positions = (k.stack(t, tile.lanes * tile.parts) for t in (summand.type, I64))
    with each_piece(k, walk, grid, top.piece) as (segment, piece):
        ranking, first = top.destination(k, piece)
        size = k.min(top.k, piece.stop - piece.start)
        heap = _Heap(segment, ranking, first, size, summand.type)

        def scan(rows: Row) -> None:
            value, (threshold, holder) = summand.value(rows), heap.get(0)
            promising = beats(value, threshold) | (holder == I64.highest)
            lanes = k.var(rows.among(promising).bitmask())
            with k.when(lanes.value != 0):
                values.store(value)
                positions.store(rows.position(I64))
                with k.loop():
                    lane = lowest_bit(lanes.value)
                    heap.offer(values[lane], positions[lane])
                    lanes.value &= lanes.value - 1
                    k.leave_if(lanes.value == 0)

        segment.each_row(piece.start, piece.stop, scan)
        heap.sort()
        _pad(segment, ranking, first + size, first + top.k)


def merge_rankings(k: Kernel, walk: Walk, grid: Grid, type: Type, top: Rankings) -> None:
    """Rank the segments that were cut, one column at a time. A piece has at least k rows."""
    with grid.tasks(k, walk.space) as task:
        with long_segments(task, walk.offsets, top.piece) as (number, first, end):
            with task.items() as item, task.sites(item) as site:
                segment = Segment(k, walk, site, number)
                heap = _Heap(segment, top.out, number * top.k, k.value(top.k), type)
                with k.range(first * top.k, end * top.k) as row:
                    value, position = (segment.load(operand, row) for operand in top.shelf)
                    heap.offer(value.to(type), position)
                heap.sort()
