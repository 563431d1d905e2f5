"""Softmax within segments: each is written while its rows are still in cache."""

from __future__ import annotations

import math

from demitasse.jit.builder import Kernel
from demitasse.jit.math import exp_nonpositive, log
from demitasse.jit.values import KernelValue, where
from demitasse.kernels.cpu.evaluate import Summand, gap
from demitasse.kernels.cpu.operands import Operand
from demitasse.kernels.cpu.reduce import Blocking, each_piece
from demitasse.kernels.cpu.reducers import LARGEST_NUMBER, PartialResult, SumOf
from demitasse.kernels.cpu.summaries import RowBlock, summarise
from demitasse.kernels.cpu.tasks import Grid, Piece
from demitasse.kernels.cpu.walk import Row, Segment, Walk


def _normalise(
    segment: Segment,
    piece: Piece,
    summand: Summand,
    summary: PartialResult,
    out: Operand,
    in_logs: bool,
    masks: bool,
    limits: bool,
    has_exponentials: bool = False,
) -> None:
    peak, total = summary.fields
    masked = peak == -math.inf  # Such a segment has nothing to share out.
    if in_logs:
        factor = log(total) + where(masked, peak.like(math.inf), 0)
    else:
        factor = (~masked).to(total.type) / total
    if not masks:
        factor = where(masked, peak.like(math.nan), factor)
    if not limits:
        factor = where(peak == math.inf, peak.like(math.nan), factor)

    def write(row: Row) -> None:
        if has_exponentials:
            row.store(out, row.load(out) * factor)
        else:
            row.prefetch()
            below = gap(summand.value(row), peak)
            row.store(out, below - factor if in_logs else exp_nonpositive(below) * factor)

    segment.each_row(piece.start, piece.stop, write)


def softmax_segments(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    blocking: Blocking,
    summand: Summand,
    out: Operand,
    in_logs: bool,
    masks: bool,
    limits: bool,
) -> None:
    """Finish each segment that is one piece, and shelve a summary of every other piece."""
    # The exponentials wait in the result, if it can hold them exactly and give them back fast.
    keeps = out.pointer.type is summand.type and not in_logs
    keeps &= not walk.space.tile.along or walk.space.tile.parts > 1
    with each_piece(k, walk, grid, blocking.piece) as (segment, piece):
        rows = RowBlock(segment, summand, piece.start, piece.stop, peels=False)
        (peak,) = rows.fold(LARGEST_NUMBER, lambda row: [summand.value(row)], main=False)

        def exponential(row: Row) -> KernelValue:
            value = exp_nonpositive(gap(summand.value(row), peak))
            if keeps:
                with k.when(piece.whole):
                    row.store(out, value)
            return value

        (total,), count = summarise(
            segment, SumOf(exponential), summand, piece.start, piece.stop, blocking.block
        )
        summary = PartialResult([peak, total], count)
        with k.when(~piece.whole, rarely=True):
            blocking.shelve(segment, piece, summary)
        with k.otherwise():
            _normalise(segment, piece, summand, summary, out, in_logs, masks, limits, keeps)


def softmax_pieces(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    blocking: Blocking,
    summand: Summand,
    out: Operand,
    in_logs: bool,
    masks: bool,
    limits: bool,
) -> None:
    """Finish the segments that were cut, once their summaries are merged."""
    with each_piece(k, walk, grid, blocking.piece) as (segment, piece), k.when(~piece.whole):
        slot = walk.offsets.at(piece.segment) // blocking.piece
        summary = blocking.shelf.load(k, slot, segment.site)
        _normalise(segment, piece, summand, summary, out, in_logs, masks, limits)
