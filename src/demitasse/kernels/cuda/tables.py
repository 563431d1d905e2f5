"""Bags of many tables in one launch: their lookup, and their gradients.

An *entry* has its row in the high half and its bag in the low. Sorted, the entries of one row make
a *run*. Each lane of a tile finds its own table, so tables of any widths share a launch.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from demitasse.kernels.cuda.evaluate import evaluate
from demitasse.kernels.cuda.values import constant, convert, divide
from demitasse.kernels.cuda.walk import search

#: The fields of a table. Its width, its first column in a result and its start count `unit`s.
ROWS, WIDTH, COLUMN, START, ROW_START, IS_CHOSEN, FIELDS = map(tl.constexpr, range(7))
#: So many entries of one run are summed beforehand, so that a hot row is shared among programs.
BLOCK = tl.constexpr(128)
_BAG = tl.constexpr((1 << 32) - 1)


class Layout(NamedTuple):
    fields: Any
    tables: Any
    batch: Any
    offsets: Any
    entries: Any
    pairs: Any
    #: A power of two that divides all widths, which lets rows be read as vectors.
    unit: Any
    #: The type to compute in.
    lanes: Any


class Slopes(NamedTuple):
    """What the gradient of a run is summed from."""

    grad: Any
    #: Its strides.
    down: Any
    across: Any
    #: What each row was multiplied by in its bag, or None.
    scales: Any
    #: For each block of entries that lies in one run, its sum. They are `widest` apart.
    blocks: Any
    widest: Any


@triton.jit
def _field(layout: tl.tuple, table: tl.tensor, live: tl.tensor, field: tl.constexpr) -> tl.tensor:
    value = tl.load(layout.fields + table * FIELDS + field, live, 0)
    if field >= WIDTH and field <= START:
        value = value * layout.unit
    return value


@triton.jit
def _read(pointer: tl.tensor, live: tl.tensor, type: tl.constexpr) -> tl.tensor:
    return tl.where(live, convert(tl.load(pointer, live), type), 0.0)


@triton.jit
def _write(pointer: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    tl.store(pointer, convert(value, pointer.dtype.element_ty), live)


@triton.jit
def _columns(done: tl.tensor, tile: tl.tuple) -> tl.tensor:
    return tl.multiple_of(done, tile.columns) + tl.arange(0, tile.columns)[None, None, :]


@triton.jit
def label_entries(
    layout: tl.tuple,
    indices: tl.tensor,
    weights: tl.tensor,
    offsets: tl.tensor,
    scales: tl.tensor,
    faults: tl.tensor,
    is_mean: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Copy the offsets and make the entries. Each program tells whether it has met a fault."""
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    bags = (layout.batch + tl.zeros((), tl.int64)) * layout.tables
    bound = tl.load(layout.offsets + at, at <= bags, 0).to(tl.int64)
    before = tl.load(layout.offsets + at - 1, (at > 0) & (at <= bags), 0)
    is_bad = ((at <= bags) & (bound < before)) | ((at == 0) & (bound != 0))
    is_bad = is_bad | ((at == bags) & (bound != layout.entries))
    tl.store(offsets + at, bound, at <= bags)
    bag = search(layout.offsets, 1, bags, at)
    live, table = (at < layout.entries) & (bag < bags), bag // tl.maximum(layout.batch, 1)
    row = tl.load(indices + at, live, 0).to(tl.int64)
    is_bad = is_bad | (live & ((row < 0) | (row >= _field(layout, table, live, ROWS))))
    tl.store(layout.pairs + at, (row << 32) | (bag - table * layout.batch), live)
    if scales is not None:
        scale = tl.full((block,), 1, layout.lanes)
        if weights is not None:
            scale = _read(weights + at, live, layout.lanes)
        if is_mean:
            scale = divide(scale, _length(layout, bag, live).to(layout.lanes))
        tl.store(scales + at, scale, live)
    tl.store(faults + tl.program_id(0), tl.max(is_bad.to(tl.int32)))


@triton.jit
def _length(layout: tl.tuple, bag: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(layout.offsets + bag + 1, live, 0) - tl.load(layout.offsets + bag, live, 0)


@triton.jit
def pool_bags(
    layout: tl.tuple,
    flat: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    is_mean: tl.constexpr,
    tile: tl.tuple,
) -> None:
    bag = tl.program_id(0).to(tl.int64) * tile.segments + tl.arange(0, tile.segments)[:, None, None]
    table = bag // layout.batch
    exists = table < layout.tables
    width, start = _field(layout, table, exists, WIDTH), _field(layout, table, exists, START)
    out += (bag - table * layout.batch) * stride + _field(layout, table, exists, COLUMN)
    first, length = tl.load(layout.offsets + bag, exists, 0), _length(layout, bag, exists)
    widest, longest, done = tl.max(width), tl.max(length), 0
    while done < widest:
        column, taken = _columns(done, tile), tl.zeros((), tl.int64)
        totals = tl.zeros((tile.segments, tile.rows, tile.columns), layout.lanes)
        while taken < longest:
            step = taken + tl.arange(0, tile.rows)[None, :, None]
            row = tl.load(layout.pairs + first + step, step < length, 0) >> 32
            live = (step < length) & (column < width)
            terms = _read(flat + start + row * width + column, live, layout.lanes)
            if weights is not None:
                terms *= _read(weights + first + step, step < length, layout.lanes)
            totals += terms
            taken += tile.rows
        total = tl.sum(totals, 1, keep_dims=True)
        if is_mean:
            total = divide(total, tl.maximum(length, 1).to(layout.lanes))
        _write(out + column, total, column < width)
        done += tile.columns


@triton.jit
def _entries(layout: tl.tuple, tile: tl.tuple) -> tl.tuple:
    """A program's positions, whether each exists, its table and its entry."""
    at = tl.program_id(0).to(tl.int64) * tile.rows + tl.arange(0, tile.rows)[None, :, None]
    table, live = search(layout.offsets, layout.batch, layout.tables, at), at < layout.entries
    return at, live, table, tl.load(layout.pairs + at, live, 0)


@triton.jit
def copy_rows(
    layout: tl.tuple, flat: tl.tensor, out: tl.tensor, stride: tl.tensor, tile: tl.tuple
) -> None:
    at, live, table, pair = _entries(layout, tile)
    width, done = _field(layout, table, live, WIDTH), 0
    rows = flat + _field(layout, table, live, START) + (pair >> 32) * width
    while done < tl.max(width):
        column = _columns(done, tile)
        tl.store(out + at * stride + column, tl.load(rows + column, column < width), column < width)
        done += tile.columns


@triton.jit
def _slope(
    layout: tl.tuple, slopes: tl.tuple, pair: tl.tensor, column: tl.tensor, live: tl.tensor
) -> tl.tensor:
    place = (pair & _BAG) * slopes.down + column * slopes.across
    return _read(slopes.grad + place, live, layout.lanes)


@triton.jit
def weigh_rows(
    layout: tl.tuple,
    source: tl.tensor,
    stride: tl.tensor,
    slopes: tl.tuple,
    out: tl.tensor,
    is_mean: tl.constexpr,
    tile: tl.tuple,
) -> None:
    """The gradient of each weight. With a `stride`, the source is what `copy_rows` gave."""
    at, live, table, pair = _entries(layout, tile)
    width, first = _field(layout, table, live, WIDTH), _field(layout, table, live, COLUMN)
    if stride is None:
        rows = source + _field(layout, table, live, START) + (pair >> 32) * width
    else:
        rows = source + at * stride
    totals, done = tl.zeros((1, tile.rows, tile.columns), layout.lanes), 0
    while done < tl.max(width):
        column = _columns(done, tile)
        values = _read(rows + column, column < width, layout.lanes)
        totals += values * _slope(layout, slopes, pair, first + column, column < width)
        done += tile.columns
    total = tl.sum(totals, 2, keep_dims=True)
    if is_mean:
        length = _length(layout, table * layout.batch + (pair & _BAG), live)
        total = divide(total, length.to(layout.lanes))
    tl.store(out + at, total, live)


@triton.jit
def sum_blocks(layout: tl.tuple, slopes: tl.tuple, tile: tl.tuple) -> None:
    """A tile's rows are one whole block of sorted entries."""
    at, live, table, pair = _entries(layout, tile)
    key = (table << 32) | (pair >> 32)
    if tl.min(key) == tl.max(key):
        width, first = _field(layout, table, live, WIDTH), _field(layout, table, live, COLUMN)
        out, done = slopes.blocks + tl.program_id(0).to(tl.int64) * slopes.widest, 0
        while done < tl.max(width):
            column = _columns(done, tile)
            terms = _slope(layout, slopes, pair, first + column, column < width)
            if slopes.scales is not None:
                terms *= tl.load(slopes.scales + at)
            tl.store(out + column, tl.sum(terms, 1, keep_dims=True), column < tl.max(width))
            done += tile.columns


@triton.jit
def _runs(layout: tl.tuple, tile: tl.tuple) -> tl.tuple:
    """For a program's entries: position, whether it starts a run, table, row, and width or 0."""
    at, live, table, pair = _entries(layout, tile)
    has_earlier = live & (at > tl.load(layout.offsets + table * layout.batch, live, 0))
    live = live & (pair >> 32 != tl.load(layout.pairs + at - 1, has_earlier, -1) >> 32)
    live = live & (_field(layout, table, live, IS_CHOSEN) != 0)
    return at, live, table, pair >> 32, _field(layout, table, live, WIDTH)


@triton.jit
def _run_sums(layout: tl.tuple, slopes: tl.tuple, runs: tl.tuple, column: tl.tensor) -> tl.tensor:
    at, live, table, row, width = runs
    end = tl.load(layout.offsets + (table + 1) * layout.batch, live, 0)
    first, inside = _field(layout, table, live, COLUMN), column < width
    total = tl.zeros(inside.shape, layout.lanes)
    while tl.max(live.to(tl.int32)) > 0:
        jumps = live & (at % BLOCK == 0) & (at + BLOCK <= end)
        jumps = jumps & (tl.load(layout.pairs + at + (BLOCK - 1), jumps, -1) >> 32 == row)
        steps = live & ~jumps
        pair = tl.load(layout.pairs + at, steps, 0)
        terms = _slope(layout, slopes, pair, first + column, steps & inside)
        if slopes.scales is not None:
            terms *= _read(slopes.scales + at, steps, layout.lanes)
        block = slopes.blocks + at // BLOCK * slopes.widest
        total += terms + _read(block + column, jumps & inside, layout.lanes)
        at += tl.where(jumps, BLOCK, 1)
        live = live & (tl.load(layout.pairs + at, live & (at < end), -1) >> 32 == row)
    return total


@triton.jit
def sum_runs(
    layout: tl.tuple,
    slopes: tl.tuple,
    ranks: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    tile: tl.tuple,
) -> None:
    runs = _runs(layout, tile)
    at, live, table, row, width = runs
    rank, done = tl.load(ranks + at, live, 0), 0
    tl.store(rows + tl.load(starts + 2 * table, live, 0) + rank, row, live)
    values += tl.load(starts + 2 * table + 1, live, 0) + rank * width
    while done < tl.max(width):
        column = _columns(done, tile)
        _write(values + column, _run_sums(layout, slopes, runs, column), column < width)
        done += tile.columns


@triton.jit
def _split_mix(seed: tl.tensor, number: tl.tensor) -> tl.tensor:
    """As on the CPU. The factors are written as the signed numbers that have their bits."""
    z = seed + (number + 1).to(tl.uint64) * constant(0x9E3779B97F4A7C15 - (1 << 64), tl.uint64)
    z = (z ^ (z >> 30)) * constant(0xBF58476D1CE4E5B9 - (1 << 64), tl.uint64)
    z = (z ^ (z >> 27)) * constant(0x94D049BB133111EB - (1 << 64), tl.uint64)
    return z ^ (z >> 31)


@triton.jit
def _dithered(x: tl.tensor, type: tl.constexpr, seed: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A float32 whose nearest half is one of the two around `x`, by the CPU's random bits."""
    z = column.to(tl.uint32) * constant(0x9E3779B1 - (1 << 32), tl.uint32) + seed.to(tl.uint32)
    bits: tl.constexpr = 16 if type == tl.bfloat16 else 13
    noise = ((z ^ (z >> 16)) * constant(0x85EBCA6B - (1 << 32), tl.uint32)) >> (32 - bits)
    word = ((x.to(tl.uint32, bitcast=True) + noise) >> bits) << bits
    rounded = word.to(tl.float32, bitcast=True)
    if type == tl.float16:  # Subnormals are evenly spaced.
        shift = (noise.to(tl.float32) - 4095.5) * 2.0**-37
        rounded = tl.where(tl.abs(x) < 2.0**-14, x + shift, rounded)
    return tl.where(x != x, x, rounded)


@triton.jit
def _operands(
    layout: tl.tuple,
    rule: tl.tuple,
    targets: tl.tuple,
    runs: tl.tuple,
    column: tl.tensor,
    slope: tl.tensor,
) -> tl.tuple:
    """The places of the targets, and the values of those and of the gradient."""
    _, live, table, row, width = runs
    places, values = (), ()
    for number in tl.static_range(len(targets)):
        if number > 0 and len(rule.rows) > 0:
            places += (targets[number] + _field(layout, table, live, ROW_START) + row,)
            values += (_read(places[number], live, layout.lanes),)
        else:
            start = _field(layout, table, live, START)
            places += (targets[number] + start + row * width + column,)
            values += (_read(places[number], column < width, layout.lanes),)
    values += (slope,)
    return places, values


@triton.jit
def descend_tables(
    layout: tl.tuple,
    slopes: tl.tuple,
    rule: tl.tuple,
    targets: tl.tuple,
    settings: tl.tensor,
    count: tl.constexpr,
    tile: tl.tuple,
) -> None:
    """The rule's operands are the targets, a row's gradient, so many settings, and the width."""
    runs = _runs(layout, tile)
    at, live, table, row, width = runs
    rest = ()
    for number in tl.static_range(count):
        rest += (tl.load(settings + number + tl.zeros((1, 1, 1), tl.int32)),)
    rest += (width,)
    sums = ()
    for number in tl.static_range(len(rule.across.results)):
        totals, done = tl.zeros((1, tile.rows, tile.columns), tl.float64), 0
        while done < tl.max(width):
            column = _columns(done, tile)
            slope = _run_sums(layout, slopes, runs, column)
            given = _operands(layout, rule, targets, runs, column, slope)[1] + rest
            totals += tl.where(column < width, evaluate(rule.across, given, at)[number], 0)
            done += tile.columns
        sums += (tl.sum(totals, 2, keep_dims=True),)
    step = tl.load(settings + count + tl.zeros((1, 1, 1), tl.int32)).to(tl.uint64)
    key = _split_mix(step, tl.zeros((1, 1, 1), tl.int64))
    seed, done = _split_mix(key, row + _field(layout, table, live, ROW_START)), 0
    while done < tl.max(width):
        column = _columns(done, tile)
        slope = _run_sums(layout, slopes, runs, column)
        places, old = _operands(layout, rule, targets, runs, column, slope)
        new = evaluate(rule.by_element, old + rest + sums, at)
        tl.debug_barrier()  # Several threads may read an element that one of them writes.
        for number in tl.static_range(len(rule.elements)):
            place, value = places[rule.elements[number]], new[number]
            if place.dtype.element_ty.primitive_bitwidth == 16:
                value = _dithered(value, place.dtype.element_ty, seed, column)
            _write(place, value, column < width)
        done += tile.columns
    if len(rule.rows) > 0:
        zero = tl.zeros((1, 1, 1), tl.int64)
        homes, olds = _operands(layout, rule, targets, runs, zero, zero)
        news = evaluate(rule.by_row, olds + rest + sums, at)
        tl.debug_barrier()
        for number in tl.static_range(len(rule.rows)):
            _write(homes[rule.rows[number]], news[number], live)
