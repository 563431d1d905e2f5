"""Softmax within segments: each is written while its rows are still in cache."""

from __future__ import annotations

import math

from demitasse.jit.builder import Kernel
from demitasse.jit.math import exp_nonpositive, log
from demitasse.jit.values import Value, where
from demitasse.kernels.cpu.evaluate import Summand, gap
from demitasse.kernels.cpu.operands import Operand
from demitasse.kernels.cpu.reduce import Blocking, each_piece
from demitasse.kernels.cpu.reducers import LogSumExp, Summary
from demitasse.kernels.cpu.summaries import summarise
from demitasse.kernels.cpu.tasks import Grid, Piece
from demitasse.kernels.cpu.walk import Row, Segment, Walk


def _normalise(
    segment: Segment, piece: Piece, summand: Summand, summary: Summary, out: Operand, in_logs: bool
) -> None:
    peak, total = summary.fields
    # A segment that is -inf throughout has nothing to share out.
    masked = peak == -math.inf
    factor = (
        log(total) + where(masked, peak.like(math.inf), 0) if in_logs else _share(masked, total)
    )

    def write(row: Row) -> None:
        below = gap(summand.value(row), peak)
        row.store(out, below - factor if in_logs else exp_nonpositive(below) * factor)

    segment.each_row(piece.start, piece.stop, write)


def _share(masked: Value, total: Value) -> Value:
    return (~masked).to(total.type) / total


def softmax_segments(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    blocking: Blocking,
    summand: Summand,
    out: Operand,
    in_logs: bool,
) -> None:
    """Finish each segment that is one piece, and shelve a summary of every other piece."""
    with each_piece(k, walk, grid, blocking.piece) as (segment, piece):
        summary = summarise(segment, LogSumExp(), summand, piece.start, piece.stop, blocking.block)
        with k.when(~piece.whole, rarely=True):
            blocking.shelve(segment, piece, summary)
        with k.otherwise():
            _normalise(segment, piece, summand, summary, out, in_logs)


def softmax_pieces(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    blocking: Blocking,
    summand: Summand,
    out: Operand,
    in_logs: bool,
) -> None:
    """Finish the segments that were cut, once their summaries are merged."""
    with each_piece(k, walk, grid, blocking.piece) as (segment, piece), k.when(~piece.whole):
        slot = walk.offsets.at(piece.segment) // blocking.piece
        _normalise(
            segment, piece, summand, blocking.shelf.load(k, slot, segment.site), out, in_logs
        )
