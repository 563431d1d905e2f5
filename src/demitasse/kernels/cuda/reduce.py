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
from demitasse.kernels.cuda.walk import corner, follow, load_all, store, within_limits


class Listed(NamedTuple):
    """Spans from each of `bounds` to the next, or to its entry in `stops`."""

    count: Any
    bounds: Any
    stops: Any
    #: The segment of each, or None if that is its number.
    segments: Any
    #: Longer ones are left to another launch, unless this is None.
    longest: Any
    is_even: Any = tl.constexpr(False)


class Even(NamedTuple):
    """Segments of one length, each in so many parts."""

    count: Any
    length: Any
    parts: Any
    piece: Any
    is_even: Any = tl.constexpr(True)


class PartialsBuffer(NamedTuple):
    """Arrays of `[spans, columns]` for the fields of summaries."""

    value: Any
    extra: Any
    count: Any
    #: A summary goes to the row of its segment, not of its span.
    by_segment: Any
    is_final: Any = tl.constexpr(False)


class Result(NamedTuple):
    out: Any
    #: The bits of a float64 or an int64, whichever `out` is nearer to.
    fill: Any
    is_final: Any = tl.constexpr(True)


@triton.jit
def _spans(spans: tl.tuple, first: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """The number of each span in a tile, its segment, its rows, and whether it is one at all."""
    number = first * tile.segments + tl.arange(0, tile.segments)[:, None, None]
    exists = number < spans.count
    if spans.is_even:
        segment = number // spans.parts
        skipped = (number % spans.parts) * spans.piece
        start = segment * spans.length + skipped
        length = tl.minimum(spans.length - skipped, spans.piece)
    else:
        start = tl.load(spans.bounds + number, exists, 0).to(tl.int64)
        if spans.stops is None:
            length = tl.load(spans.bounds + number + 1, exists, 0) - start
        else:
            length = tl.load(spans.stops + number, exists, 0) - start
        segment = number
        if spans.segments is not None:
            segment = tl.load(spans.segments + number, exists, 0).to(tl.int64)
        if spans.longest is not None:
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
        slot = (segment if to.by_segment else number) * walk.columns.count + column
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
    """Here the rows of a span are those of the shelf."""
    first, column = corner(walk.columns.count, tile)
    span = _spans(spans, first, tile)
    summary = blank(reducer, tile, tl.zeros((tile.segments, tile.rows, tile.columns), tl.int64))
    lane, longest, done = tl.arange(0, tile.rows)[None, :, None], tl.max(span[3]), 0
    while done < longest:
        live = (done + lane < span[3]) & (column < walk.columns.count)
        slot = (span[2] + done + lane) * walk.columns.count + column
        value, extra = tl.load(shelf.value + slot, live).to(reducer.lanes), summary[1]
        if shelf.extra is not None:
            extra = tl.load(shelf.extra + slot, live).to(extra.dtype)
        piece = value, extra, tl.load(shelf.count + slot, live).to(tl.int64)
        summary = merge(reducer, summary, masked(reducer, piece, live))
        done += tile.rows
    _deliver(walk, reducer, collapse(reducer, summary), span, column, to)


@triton.jit
def softmax_spans(
    walk: tl.tuple,
    program: tl.tuple,
    reducer: tl.tuple,
    spans: tl.tuple,
    out: tl.tuple,
    tile: tl.tuple,
) -> None:
    """For whole segments, each of which is written while its rows are still in cache."""
    first, column = corner(walk.columns.count, tile)
    span = _spans(spans, first, tile)
    peak, total, _ = _summarise(walk, program, reducer, span, column, tile)
    is_masked = peak == -float("inf")  # Such a segment has nothing to share out.
    if reducer.result == "log_softmax":
        factor = tl.log(total) + tl.where(is_masked, float("inf"), 0.0)
    else:
        factor = divide(tl.where(is_masked, 0.0, 1.0).to(total.dtype), total)
    lane, longest, done = tl.arange(0, tile.rows)[None, :, None], tl.max(span[3]), 0
    while done < longest:
        step = tl.multiple_of(done, tile.rows) + lane
        position, linked, live = follow(walk, span[2] + step, step < span[3])
        at = position, span[1], linked
        below = gap(evaluate(program, load_all(walk, at, column, live), position)[0], peak)
        share = below - factor if reducer.result == "log_softmax" else tl.exp(below) * factor
        store(walk, out, at, column, live, share)
        done += tile.rows
