"""From shapes and strides to the loops and tiles of a kernel."""

from __future__ import annotations

import math
from typing import Literal

from demitasse.jit.compiler import Buffer
from demitasse.jit.target import Target
from demitasse.jit.types import Type
from demitasse.jit.values import known
from demitasse.kernels.cpu.operands import Space, Stride, Tile
from demitasse.kernels.cpu.tasks import Grid, Partition
from demitasse.plans.plan import TASK_ELEMENTS

#: Finding a row costs about as much as this many of its elements.
_ROW_OVERHEAD = 16


def stride_kind(stride: int, buffer: Buffer) -> Stride:
    return "next" if stride == buffer.type.size else "same" if stride == 0 else stride


def tile_across(target: Target, type: Type, width: int, most_parts: int) -> Tile:
    """The tile for rows of a width. Widths of the same number of vectors share their kernels."""
    lanes = min(target.lanes(type), 1 << max(width.bit_length() - 1, 0))
    vectors = max(-(-width // lanes), 1)
    tiles = -(-vectors // most_parts)
    parts = -(-vectors // tiles) if tiles <= 4 else most_parts
    return Tile(lanes, parts, single=tiles == 1, exact=width % (lanes * parts) == 0)


def distance(target: Target, extent: int) -> Literal["near", "far"] | None:
    """Whether memory of this size will be in the last-level cache, or beyond it, or nearer yet."""
    if extent <= target.l2_bytes // 2:
        return None
    return "near" if extent <= 16 * target.l2_bytes else "far"


def rows_ahead(target: Target, tile: Tile, row_bytes: int, far: bool, scattered: bool) -> int:
    """How far to prefetch: enough bytes to cover the wait, in no more lines than can pend."""
    if not scattered:  # About a segment ahead, for reducers that pass over one twice.
        return max((32768 if far else 16384) // row_bytes, 8)
    if far:  # Cores with a large second-level cache also keep more lines pending in it.
        return min(max((16384 if target.l2_bytes >= 1 << 20 else 4096) // row_bytes, 8), 96)
    return min(max((4096 if tile.single else 2048) // row_bytes, 4), 16)


def grid_for(space: Space, rows: int, *, run: int = 1, weight: int = 1, items: int = -1) -> Grid:
    """Cut rows, batch items and tiles into tasks of about equal work.

    `run` is how many rows usually go together, and `weight` the work for each element.
    """
    width, tile = known(space.width), space.tile.form.size
    items = math.prod(map(known, space.batch)) if items < 0 else items
    budget = max(TASK_ELEMENTS // weight, 1)
    tiles = -(-width // tile)
    # Narrower strips than 256 columns would waste what the memory system fetches.
    tiles_each = min(max(budget // max(run, 1), 256) // tile + 1, max(tiles, 1))
    columns = tiles_each * tile + (0 if space.tile.along else _ROW_OVERHEAD)
    rows_each = max(budget // columns, 1)
    items_each = budget // (columns * max(min(rows, rows_each), 1) + 8)
    return Grid(
        Partition.of(rows, rows_each),
        Partition.of(items, items_each),
        Partition.of(tiles, tiles_each),
    )
