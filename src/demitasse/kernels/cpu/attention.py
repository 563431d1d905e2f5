"""Attention, a block of keys at a time, so that the scores never leave the first-level cache.

Lanes run along the queries. So keys and values are read where they lie, one element at a time, and
the softmax needs no step across lanes. For a single query the lanes run along its features.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from demitasse.jit.builder import Kernel
from demitasse.jit.math import exp_nonpositive
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.shuffles import transposed
from demitasse.jit.types import I32, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, fma, is_nan, maximum, where
from demitasse.kernels.cpu.evaluate import evaluate, gap
from demitasse.kernels.cpu.operands import Fixed, unravel
from demitasse.kernels.cpu.product import Matrices
from demitasse.kernels.cpu.register_tile import Accumulators, RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula

#: The keys of a block, which the height of every tile divides.
KEYS = 96

#: What a query gets if all its scores are -inf: NaN, or 0, or 0 as it does for a score of NaN too.
Blind: TypeAlias = Literal["nan", "zero", "guarded"]


class Rows(NamedTuple):
    """A batch of matrices whose rows are consecutive."""

    matrices: Matrices
    step: Int
    width: Int

    def at(self, item: Sequence[Int], row: Int) -> Pointer:
        return self.matrices.at(item).bytes_on(row * self.step)


class Extra(NamedTuple):
    """An operand of the scores' formula. It is consecutive along the lanes, or the same."""

    matrices: Matrices
    key_step: Int
    has_lanes: bool


class Attend(NamedTuple):
    type: Type
    batch: tuple[Int, ...]
    queries: Partition
    keys: Int
    #: Query i sees no key after i + reach.
    reach: Int | None
    q: Rows
    k: Rows
    v: Rows
    out: Rows
    #: Of the dot product and the extras.
    score: Formula
    extras: tuple[Extra, ...]
    blind: Blind
    memory: Private


def tile_rows(width: int, value_width: int, lanes: int) -> tuple[int, int]:
    """The rows that a tile keeps of its queries, and of its sums."""
    return (width + lanes - 1) // lanes * lanes, (value_width + lanes - 1) // lanes * lanes


def _below(k: Kernel, form: VectorShape, count: Int) -> KernelValue:
    return k.iota(form, I32) < k.min(count, form.size).to(I32)


def _divisor(a: Attend, peak: KernelValue, total: KernelValue) -> tuple[KernelValue, KernelValue]:
    """Where the result is 0 whatever the sums, and what they are divided by elsewhere."""
    is_blind = (peak == -math.inf) & ~is_nan(total)
    if a.blind == "nan":
        return is_blind & ~is_blind, where(is_blind, math.nan, total)
    return is_blind | is_nan(total) if a.blind == "guarded" else is_blind, total


class _Tile(NamedTuple):
    """Some queries. Each of its arrays has a row of lanes for each feature."""

    item: Sequence[Int]
    first: KernelValue
    stop: KernelValue
    queries: Pointer
    sums: Pointer
    peak: Pointer
    total: Pointer


def attend(k: Kernel, a: Attend, tile: RegisterTile, second: RegisterTile) -> None:
    """The tiles are those of the two products."""
    form, width = tile.form, tile.form.size
    own, sums = tile_rows(a.q.width, a.v.width, form.lanes)  # type: ignore[arg-type]
    scores = a.memory.mine(k)

    def tile_at(first: KernelValue) -> _Tile:
        queries = scores + (KEYS * width + (first - start) * (own + sums + 2))
        peak = queries + (own + sums) * width
        return _Tile(item, first, stop, queries, queries + own * width, peak, peak + width)

    with k.tasks() as task:
        item = unravel(task // a.queries.shares, a.batch)
        start, stop = a.queries.share(k, task % a.queries.shares)
        with k.range(start, stop, width) as first:
            _begin(k, a, tile_at(first), form, sums)
        with k.range(0, a.keys, KEYS) as key, k.range(start, stop, width) as first:
            end = k.min(key + KEYS, a.keys)
            end = end if a.reach is None else k.min(end, first + width + a.reach)
            with k.when(end > key):
                factor = _weigh(k, a, tile_at(first), tile, key, end, scores)
                _add_values(k, a, tile_at(first), second, key, end, scores, factor)
        with k.range(start, stop, width) as first:
            _finish(k, a, tile_at(first), form)


def _begin(k: Kernel, a: Attend, t: _Tile, form: VectorShape, sums: Int) -> None:
    """Lanes beyond the last query repeat it."""
    vector, zeros = VectorShape(form.lanes), k.value(0, a.type).spread(form)
    with k.range(0, form.size, form.lanes) as lane, k.range(0, a.q.width, form.lanes) as column:
        mask, places = _below(k, vector, a.q.width - column), range(form.lanes)
        rows = [a.q.at(t.item, k.min(t.first + lane + i, t.stop - 1)) + column for i in places]
        for i, each in enumerate(transposed([row.load(vector, mask) for row in rows])):
            (t.queries + ((column + i) * form.size + lane)).store(each)
    with k.range(0, sums) as row:
        (t.sums + row * form.size).store(zeros)
    t.peak.store(zeros - math.inf)
    t.total.store(zeros)


def _weigh(
    k: Kernel,
    a: Attend,
    t: _Tile,
    tile: RegisterTile,
    key: KernelValue,
    end: KernelValue,
    scores: Pointer,
) -> KernelValue:
    """Leave the block's weights in `scores`, and give what the earlier sums must shrink by."""
    form, before = tile.form, t.peak.load(tile.form)
    peak, mask = k.var(before), _below(k, form, t.stop - t.first)
    with k.range(key, end, tile.rows) as first:
        places = [k.min(first + i, end - 1) for i in range(tile.rows)]
        dots, step = Accumulators(k, tile), Fixed(form.size * a.type.size)
        dots.add([a.k.at(t.item, place) for place in places], "next", t.queries, step, a.q.width)
        dots.store([scores + (first - key + i) * form.size for i in range(tile.rows)])
    with k.range(key, end) as place:
        row = scores + (place - key) * form.size
        score = _score(k, a, t.item, row.load(form), place, t.first, mask)
        if a.reach is not None:
            score = where(_below(k, form, k.max(place - a.reach - t.first, 0)), -math.inf, score)
        row.store(score)
        peak.value = maximum(score, peak.value)
    after, total = peak.value, k.var(k.value(0, a.type).spread(form))
    with k.range(0, end - key) as place:
        row = scores + place * form.size
        row.store(weight := exp_nonpositive(gap(row.load(form), after)))
        total.value += weight
    factor = exp_nonpositive(gap(before, after))
    t.peak.store(after)
    t.total.store(fma(t.total.load(form), factor, total.value))
    return factor


def _score(
    k: Kernel,
    a: Attend,
    item: Sequence[Int],
    dots: KernelValue,
    key: Int,
    lane: Int,
    mask: KernelValue,
) -> KernelValue:
    def load(number: int) -> KernelValue:
        if not number:
            return dots
        extra = a.extras[number - 1]
        row = extra.matrices.at(item).bytes_on(key * extra.key_step)
        return (row + lane).load(dots.form, mask) if extra.has_lanes else row.load()

    return evaluate(k, a.score, a.type, load).spread(dots.form)


def _add_values(
    k: Kernel,
    a: Attend,
    t: _Tile,
    tile: RegisterTile,
    key: KernelValue,
    end: KernelValue,
    weights: Pointer,
    factor: KernelValue,
) -> None:
    """The last tile of features steps back, and changes none that the one before has done."""
    form, values = tile.form, a.v.at(t.item, key)
    with k.range(0, a.v.width, tile.rows) as fresh:
        first, sums = k.min(fresh, a.v.width - tile.rows), Accumulators(k, tile)
        columns, step = (
            [values + first + i for i in range(tile.rows)],
            Fixed(form.size * a.type.size),
        )
        sums.add(columns, a.v.step, weights, step, end - key)
        for i in range(tile.rows):
            with k.when(first + i >= fresh):
                row = t.sums + (first + i) * form.size
                row.store(fma(row.load(form), factor, sums.row(i)))


def _finish(k: Kernel, a: Attend, t: _Tile, form: VectorShape) -> None:
    vector, places = VectorShape(form.lanes), range(form.lanes)
    with k.range(0, k.min(t.stop - t.first, form.size), form.lanes) as lane:
        is_zero, total = _divisor(a, (t.peak + lane).load(vector), (t.total + lane).load(vector))
        with k.range(0, a.v.width, form.lanes) as column:
            sums = [(t.sums + ((column + i) * form.size + lane)).load(vector) for i in places]
            rows = transposed([where(is_zero, 0, each / total) for each in sums])
            mask = _below(k, vector, a.v.width - column)
            for i in reversed(places):  # The last query's own row is written after its repeats.
                row = a.out.at(t.item, k.min(t.first + lane + i, t.stop - 1))
                (row + column).store(rows[i], mask)


def attend_once(k: Kernel, a: Attend) -> None:
    """For one query, whose scores are all kept."""
    vector = VectorShape(k.target.lanes(a.type))
    lanes, scores, zeros = vector.lanes, a.memory.mine(k), k.value(0, a.type).spread(vector)
    count = k.value(a.keys) if a.reach is None else k.min(a.keys, a.reach + 1)
    with k.tasks() as task:
        item, peak, total = unravel(task, a.batch), k.var(zeros - math.inf), k.var(zeros)
        with k.range(0, count, lanes) as first:
            rows = [a.k.at(item, k.min(first + i, count - 1)) for i in range(lanes)]
            dots, mask = _dots(k, a, a.q.at(item, 0), rows), _below(k, vector, count - first)
            score = where(mask, _score(k, a, item, dots, 0, first, mask), -math.inf)
            (scores + first).store(score)
            peak.value = maximum(score, peak.value)
        highest = peak.value.across(maximum)
        with k.range(0, count, lanes) as first:
            weights = exp_nonpositive(gap((scores + first).load(vector), highest))
            (scores + first).store(weights)
            total.value += where(_below(k, vector, count - first), weights, 0)
        is_zero, divisor = _divisor(a, highest, total.value.across(operator.add))
        tile = RegisterTile(a.type, 1, VectorShape(lanes, 4), 4, exact=False)
        with k.range(0, a.v.width, tile.form.size) as column:
            mask, sums = (
                _below(k, tile.form, a.v.width - column),
                k.var(zeros.lane(0).spread(tile.form)),
            )
            with k.range(0, count, KEYS) as key:
                block, values = Accumulators(k, tile), a.v.at(item, key) + column
                block.add([scores + key], "next", values, a.v.step, k.min(count - key, KEYS), mask)
                sums.value += block.row(0)
            (a.out.at(item, 0) + column).store(where(is_zero, 0, sums.value / divisor), mask)


def _dots(k: Kernel, a: Attend, query: Pointer, rows: Sequence[Pointer]) -> KernelValue:
    """A lane for each row."""
    vector = VectorShape(len(rows))
    sums = [k.var(k.value(0, a.type).spread(vector)) for _ in rows]
    with k.range(0, a.q.width, vector.lanes) as column:
        mask = _below(k, vector, a.q.width - column)
        features = (query + column).load(vector, mask)
        for each, row in zip(sums, rows, strict=True):
            each.value = fma(features, (row + column).load(vector, mask), each.value)
    first, *others = transposed([each.value for each in sums])
    return sum(others, start=first)
