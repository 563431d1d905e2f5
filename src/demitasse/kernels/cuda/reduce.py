"""Reductions and softmax over spans of rows.

A span is a whole segment, or a piece of a long one. Pieces leave their summaries on a shelf, and
a second launch merges those in a fixed order, so one huge segment is shared like any other rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from demitasse.kernels.cuda.evaluate import evaluate
from demitasse.kernels.cuda.reducers import blank, collapse, finish, masked, merge, of_rows
from demitasse.kernels.cuda.values import constant, convert, divide, gap
from demitasse.kernels.cuda.walk import corner, follow, load_all, search, store, within_limits

#: The probes that one program looks through for runs of pieces to merge.
PROBES = tl.constexpr(32)


class Listed(NamedTuple):
    """Spans from each of `bounds` to the next."""

    count: Any
    bounds: Any
    #: Longer ones are left to another launch.
    longest: Any
    kind: Any = tl.constexpr("listed")


class Probed(NamedTuple):
    """The pieces of the segments that are longer than `piece`, which the host need not know.

    A *probe* is a row whose number is a multiple of `piece`. If it lies in such a segment, a piece
    goes from there to the next probe. The segment's first piece takes its earlier rows too.
    """

    count: Any
    bounds: Any
    segments: Any
    piece: Any
    kind: Any = tl.constexpr("probed")


class Even(NamedTuple):
    """Segments of one length, each in so many parts."""

    count: Any
    length: Any
    parts: Any
    piece: Any
    kind: Any = tl.constexpr("even")


class PartialsBuffer(NamedTuple):
    """Arrays of `[spans, columns]` for the fields of summaries."""

    value: Any
    extra: Any
    count: Any
    is_final: Any = tl.constexpr(False)


class Result(NamedTuple):
    out: Any
    #: The bits of a float64 or an int64, whichever `out` is nearer to.
    fill: Any
    is_final: Any = tl.constexpr(True)


class Shares(NamedTuple):
    """The result of a softmax. Without its flags, segments whose peak is -inf or inf get NaN."""

    out: Any
    masks: Any
    limits: Any


@triton.jit
def _probe(spans: tl.tuple, number: tl.tensor) -> tl.tuple:
    """The segment at each probe, its bounds, whether it is long, and whether this is its first."""
    row = number * spans.piece
    segment = search(spans.bounds, 1, spans.segments, row)
    exists = (number < spans.count) & (segment < spans.segments)
    start = tl.load(spans.bounds + segment, exists, 0).to(tl.int64)
    stop = tl.load(spans.bounds + segment + 1, exists, 0).to(tl.int64)
    return segment, start, stop, stop - start > spans.piece, row - start < spans.piece


@triton.jit
def _spans(spans: tl.tuple, first: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """The number of each span in a tile, its segment, its rows, and whether it is one at all."""
    number = first * tile.segments + tl.arange(0, tile.segments)[:, None, None]
    exists = number < spans.count
    if spans.kind == "even":
        segment = number // spans.parts
        skipped = (number % spans.parts) * spans.piece
        start = segment * spans.length + skipped
        length = tl.minimum(spans.length - skipped, spans.piece)
    elif spans.kind == "probed":
        segment, start, stop, exists, is_first = _probe(spans, number)
        start = tl.where(is_first, start, number * spans.piece)
        length = tl.minimum((number + 1) * spans.piece, stop) - start
    else:
        segment, start = number, tl.load(spans.bounds + number, exists, 0).to(tl.int64)
        length = tl.load(spans.bounds + number + 1, exists, 0) - start
        exists = exists & (length <= spans.longest)
    return number, segment, start, tl.where(exists, length, 0), exists


@triton.jit
def _summarise(
    walk: tl.tuple,
    program: tl.tuple,
    reducer: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    tile: tl.tuple,
) -> tl.tuple:
    _, segment, start, length, _ = span
    wide: tl.constexpr = tile.columns if walk.limits is not None else 1
    summary = blank(reducer, tile, tl.zeros((tile.segments, tile.rows, wide), tl.int32))
    lane, longest, done = tl.arange(0, tile.rows)[None, :, None], tl.max(length), 0
    while done < longest:
        step = tl.multiple_of(done, tile.rows) + lane
        position, linked, live = follow(walk, start + step, step < length)
        at = position, segment, linked
        terms = evaluate(program, load_all(walk, at, column, live), position)
        live = within_limits(walk, at, column, live)
        summary = merge(reducer, summary, of_rows(reducer, terms, position, live))
        done += tile.rows
    return collapse(reducer, summary)


@triton.jit
def _deliver(
    walk: tl.tuple,
    reducer: tl.tuple,
    summary: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    to: tl.tuple,
) -> None:
    """To a `Result` or a `PartialsBuffer`."""
    number, segment, _, _, exists = span
    if to.is_final:
        type: tl.constexpr = to.out.pointer.dtype.element_ty
        value, stands = finish(reducer, summary)
        fill = constant(to.fill, tl.float64 if type.is_floating() else tl.int64)
        value = tl.where(stands, convert(value, type), convert(fill, type))
        store(walk, to.out, (segment, segment, ()), column, exists, value)
    else:
        slot = number * walk.columns.count + column
        for field in tl.static_range(3):
            if to[field] is not None:
                tl.store(to[field] + slot, summary[field], exists & (column < walk.columns.count))


@triton.jit
def reduce_spans(
    walk: tl.tuple,
    program: tl.tuple,
    reducer: tl.tuple,
    spans: tl.tuple,
    to: tl.tuple,
    tile: tl.tuple,
) -> None:
    first, column = corner(walk.columns.count, tile)
    span = _spans(spans, first, tile)
    summary = _summarise(walk, program, reducer, span, column, tile)
    _deliver(walk, reducer, summary, span, column, to)


@triton.jit
def merge_pieces(
    walk: tl.tuple,
    shelf: tl.tuple,
    reducer: tl.tuple,
    spans: tl.tuple,
    to: tl.tuple,
    tile: tl.tuple,
) -> None:
    """The spans are even runs of the shelf's rows, or the probes that filled it.

    If the summary of a run goes back to the shelf, it takes the run's first row.
    """
    first, column = corner(walk.columns.count, tile)
    if spans.kind == "even":
        _merge_run(walk, shelf, reducer, _spans(spans, first, tile), column, to, tile)
    else:
        number = first * PROBES + tl.arange(0, PROBES)[:, None, None]
        segment, _, stop, is_long, is_first = _probe(spans, number)
        pending, pieces = is_long & is_first, (stop - 1) // spans.piece + 1 - number
        while tl.max(pending.to(tl.int32)) > 0:
            start = tl.min(tl.where(pending, number, spans.count), 0, keep_dims=True)
            owner = tl.sum(tl.where(number == start, segment, 0), 0, keep_dims=True)
            length = tl.sum(tl.where(number == start, pieces, 0), 0, keep_dims=True)
            run = start, owner, start, length, length > 0
            _merge_run(walk, shelf, reducer, run, column, to, tile)
            pending = pending & (number != start)


@triton.jit
def _merge_run(
    walk: tl.tuple,
    shelf: tl.tuple,
    reducer: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    to: tl.tuple,
    tile: tl.tuple,
) -> None:
    summary = blank(reducer, tile, tl.zeros((tile.segments, tile.rows, tile.columns), tl.int64))
    lane, longest, done = tl.arange(0, tile.rows)[None, :, None], tl.max(span[3]), 0
    while done < longest:
        live = (done + lane < span[3]) & (column < walk.columns.count)
        slot = (span[2] + done + lane) * walk.columns.count + column
        value, extra = tl.load(shelf.value + slot, live).to(reducer.lanes), summary[1]
        if shelf.extra is not None:
            extra = tl.load(shelf.extra + slot, live).to(extra.dtype)
        count = live.to(tl.int64)
        if shelf.count is not None:
            count = tl.load(shelf.count + slot, live).to(tl.int64)
        piece = value, extra, count
        summary = merge(reducer, summary, masked(reducer, piece, live))
        done += tile.rows
    tl.debug_barrier()  # Every thread has read the row that one of them may now write.
    place = span[2], span[1], span[2], span[3], span[4]
    _deliver(walk, reducer, collapse(reducer, summary), place, column, to)


@triton.jit
def softmax_spans(
    walk: tl.tuple,
    program: tl.tuple,
    reducer: tl.tuple,
    spans: tl.tuple,
    to: tl.tuple,
    tile: tl.tuple,
) -> None:
    """For whole segments, each of which is written while its rows are still in cache."""
    first, column = corner(walk.columns.count, tile)
    span = _spans(spans, first, tile)
    peak, total, _ = _summarise(walk, program, reducer, span, column, tile)
    _share_out(walk, program, reducer, span, column, peak, total, to, tile)


@triton.jit
def softmax_pieces(
    walk: tl.tuple,
    program: tl.tuple,
    reducer: tl.tuple,
    spans: tl.tuple,
    to: tl.tuple,
    shelf: tl.tuple,
    tile: tl.tuple,
) -> None:
    """For the pieces of long segments, once their summaries are merged on the shelf."""
    first, column = corner(walk.columns.count, tile)
    span = _spans(spans, first, tile)
    if spans.kind == "even":
        row = span[1] * spans.parts
    else:
        start = tl.load(spans.bounds + span[1], span[4], 0).to(tl.int64)
        row = (start + spans.piece - 1) // spans.piece
    slot, live = row * walk.columns.count + column, span[4] & (column < walk.columns.count)
    peak, total = tl.load(shelf.value + slot, live), tl.load(shelf.extra + slot, live)
    _share_out(walk, program, reducer, span, column, peak, total, to, tile)


@triton.jit
def _share_out(
    walk: tl.tuple,
    program: tl.tuple,
    reducer: tl.tuple,
    span: tl.tuple,
    column: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    to: tl.tuple,
    tile: tl.tuple,
) -> None:
    is_masked = peak == -float("inf")  # Such a segment has nothing to share out.
    if reducer.result == "log_softmax":
        factor = tl.log(total) + tl.where(is_masked, float("inf"), 0.0)
    else:
        factor = divide(tl.where(is_masked, 0.0, 1.0).to(total.dtype), total)
    if not to.masks:
        factor = tl.where(is_masked, float("nan"), factor)
    if not to.limits:
        factor = tl.where(peak == float("inf"), float("nan"), factor)
    lane, longest, done = tl.arange(0, tile.rows)[None, :, None], tl.max(span[3]), 0
    while done < longest:
        step = tl.multiple_of(done, tile.rows) + lane
        position, linked, live = follow(walk, span[2] + step, step < span[3])
        at = position, span[1], linked
        below = gap(evaluate(program, load_all(walk, at, column, live), position)[0], peak)
        share = below - factor if reducer.result == "log_softmax" else tl.exp(below) * factor
        store(walk, to.out, at, column, live, share)
        done += tile.rows
