"""A formula at every position: gathers, broadcasts and the gradients of reductions."""

from __future__ import annotations

import triton
import triton.language as tl

from demitasse.kernels.cuda.evaluate import evaluate
from demitasse.kernels.cuda.values import constant
from demitasse.kernels.cuda.walk import corner, follow, load_all, store, within_limits


@triton.jit
def spread_rows(
    walk: tl.tuple,
    program: tl.tuple,
    length: tl.tensor,
    out: tl.tuple,
    tile: tl.tuple,
) -> None:
    """Segments have one `length`, or else are a link. A row that does not count gets 0."""
    first, column = corner(walk.columns.count, tile)
    row = first * tile.rows + tl.arange(0, tile.rows)[None, :, None]
    position, linked, live = follow(walk, row, row < walk.rows.count)
    at = position, position // length, linked
    value = evaluate(program, load_all(walk, at, column, live), position)[0]
    value = tl.where(within_limits(walk, at, column, live), value, constant(0, program.lanes))
    store(walk, out, at, column, row < walk.rows.count, value)


@triton.jit
def spread_sums(
    walk: tl.tuple,
    program: tl.tuple,
    length: tl.tensor,
    out: tl.tuple,
    terms: tl.tensor,
    type: tl.constexpr,
    tile: tl.tuple,
) -> None:
    """As `spread_rows`, but each run of so many columns is summed, in this type."""
    number, sums = tl.program_id(0).to(tl.int64), walk.columns.count // terms
    first = (number % sums) * terms
    row = (number // sums) * tile.rows + tl.arange(0, tile.rows)[None, :, None]
    position, linked, live = follow(walk, row, row < walk.rows.count)
    at = position, position // length, linked
    totals, done = tl.zeros((1, tile.rows, tile.columns), type), tl.zeros((), tl.int64)
    while done < terms:
        step = tl.multiple_of(done, tile.columns) + tl.arange(0, tile.columns)[None, None, :]
        column = first + step
        value = evaluate(program, load_all(walk, at, column, live), position)[0]
        totals += tl.where(within_limits(walk, at, column, live) & (step < terms), value, 0)
        done += tile.columns
    column = first + tl.zeros((1, 1, 1), tl.int64)
    store(walk, out, at, column, row < walk.rows.count, tl.sum(totals, 2, keep_dims=True))
