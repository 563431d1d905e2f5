"""`Shard`: what one rank holds of a table, and the ways to fill it or put it together again."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

from demitasse.distributed.claims import Claims
from demitasse.distributed.collective import Collective
from demitasse.distributed.memory import allocate, chunks, drop_pages
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import bounded, choice, integer
from demitasse.ir.dtypes import DType, NumPyArray, as_dtype, floating
from demitasse.primitives.draw import DISTRIBUTIONS, DrawRows
from demitasse.runtime.arrays import as_array
from demitasse.runtime.evaluator import EVALUATOR


@dataclass
class Shard:
    #: That of the whole table.
    shape: tuple[int, int]
    table: NumPyArray
    optimizer: str | None = None
    #: The optimizer's arrays for these rows, under the names of its parameters.
    state: dict[str, NumPyArray] = field(default_factory=dict)
    step: int = 0
    claims: Claims = field(default_factory=Claims)


def owned(rows: int, rank: int, size: int) -> range:
    """Rows are dealt in turn, so that tables sorted by frequency spread their load too."""
    return range(rank, rows, size)


def cut_from(call: Collective, table: Any) -> Shard:
    table = as_array(table, "table")
    shape, dtype = _checked(call, table.shape, table.dtype)
    source = table[call.rank :: call.size]
    own = allocate(source.shape, dtype)
    for rows in chunks(len(own), max(abs(source.strides[0]), shape[1] * dtype.itemsize)):
        own[rows] = source[rows]
        drop_pages(source[rows])  # Or the other ranks' rows would count as this one's memory.
    return Shard(shape, own)


def drawn(
    call: Collective, shape: Any, seed: Any, distribution: Any, scale: Any, dtype: Any
) -> Shard:
    if not isinstance(shape, tuple | list):
        raise BadType(f"shape is {shape!r}, but must be a pair of integers")
    sizes = tuple([integer(size, "a size of shape", 0) for size in shape])
    shape, dtype = _checked(call, sizes, as_dtype(dtype, "dtype"))
    seed, scale = integer(seed, "seed", 0), bounded(scale, "scale", 0)
    distribution = choice(distribution, "distribution", DISTRIBUTIONS)
    call.agree(seed=seed, distribution=distribution, scale=scale)
    call.vote()
    op = DrawRows(owned(shape[0], call.rank, call.size), shape[1], dtype, seed, distribution, scale)
    return Shard(shape, EVALUATOR.apply(op, [])[0])


def assembled(call: Collective, shard: Shard) -> NumPyArray:
    """The whole table."""
    size, whole = call.size, allocate(shard.shape, shard.table.dtype)
    for rows in chunks(-(-len(whole) // size), size * whole.shape[1] * whole.itemsize):
        parts = [whole[rank::size][rows] for rank in range(size)]
        counts = list(map(len, parts))
        joined = call.concatenate(shard.table[rows], counts)
        for part, end in zip(parts, itertools.accumulate(counts), strict=True):
            part[...] = joined[end - len(part) : end]
    return whole


def _checked(
    call: Collective, shape: tuple[int, ...], dtype: DType
) -> tuple[tuple[int, int], DType]:
    if len(shape) != 2 or not shape[1]:
        raise BadValue(f"table has shape {shape}, but must be 2-D and have columns")
    dtype = floating(dtype, "table")
    call.agree(shape=shape, dtype=dtype)
    return (shape[0], shape[1]), dtype
