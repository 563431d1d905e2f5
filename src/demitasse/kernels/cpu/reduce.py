"""Reduction of segments whose rows are known in order: by offsets, or through a sort."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from demitasse.jit.builder import Kernel
from demitasse.jit.compiler import Buffer
from demitasse.jit.types import F64, Type
from demitasse.jit.values import Int, KernelValue, Number, where
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import Operand
from demitasse.kernels.cpu.reducers import PartialResult, Reducer
from demitasse.kernels.cpu.summaries import PartialsBuffer, summarise
from demitasse.kernels.cpu.tasks import Grid, Piece, Pieces, long_segments
from demitasse.kernels.cpu.walk import Segment, Walk


def finished(
    k: Kernel, reducer: Reducer, summary: PartialResult, fill: Number | None, type: Type
) -> KernelValue:
    """A summary's result, to store as `type`."""
    value = reducer.finish(summary)
    if fill is None:
        return value
    value = value if value.type.is_float else value.to(F64 if type.is_float else type)
    return where(reducer.is_defined(summary), value, k.value(fill, value.type))


class Result(NamedTuple):
    out: Operand
    #: For segments without a result; None where the reducer gives the right value unasked.
    fill: Number | None

    def store(self, segment: Segment, reducer: Reducer, summary: PartialResult) -> None:
        type = self.out.pointer.type
        segment.store(self.out, finished(segment.k, reducer, summary, self.fill, type))


class Unfinished(NamedTuple):
    """Keeps the fields of each summary, to merge with others later."""

    outs: tuple[Operand, ...]

    def store(self, segment: Segment, reducer: Reducer, summary: PartialResult) -> None:
        for out, field in zip(self.outs, summary.fields, strict=True):
            segment.store(out, field)


Outcome: TypeAlias = Result | Unfinished


class Blocking(NamedTuple):
    """How long segments are cut, and where the summaries of their pieces wait."""

    block: Int
    piece: Int
    shelf: PartialsBuffer
    #: Set by a kernel that leaves a summary on the shelf.
    was_cut: Buffer

    def shelve(self, segment: Segment, piece: Piece, summary: PartialResult) -> None:
        self.shelf.store(piece.start // self.piece, segment.site, summary)
        self.was_cut[0] = 1


@contextmanager
def each_piece(k: Kernel, walk: Walk, grid: Grid, length: Int) -> Iterator[tuple[Segment, Piece]]:
    with grid.runs(k, walk.space) as task:
        pieces = Pieces(task, walk.offsets, length)
        with task.items() as item, pieces.each() as piece, task.sites(item) as site:
            yield Segment(k, walk, site, piece.segment), piece


def reduce_segments(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    blocking: Blocking,
    reducer: Reducer,
    summand: Summand,
    result: Outcome,
) -> None:
    """Finish each segment that is one piece, and shelve a summary of every other piece."""
    with each_piece(k, walk, grid, blocking.piece) as (segment, piece):
        summary = summarise(segment, reducer, summand, piece.start, piece.stop, blocking.block)
        with k.when(~piece.whole, rarely=True):
            blocking.shelve(segment, piece, summary)
        with k.otherwise():
            result.store(segment, reducer, summary)


def merge_pieces(
    k: Kernel, walk: Walk, grid: Grid, blocking: Blocking, reducer: Reducer, result: Outcome | None
) -> None:
    """Finish the segments that were cut, or else leave each one's summary in its first slot."""
    with grid.tasks(k, walk.space) as task:
        with long_segments(task, walk.offsets, blocking.piece) as (number, first, end):
            with task.items() as item, task.sites(item) as site:
                summary = blocking.shelf.merged(k, reducer, site, first, end)
                if result is None:
                    blocking.shelf.store(first, site, summary)
                else:
                    result.store(Segment(k, walk, site, number), reducer, summary)
