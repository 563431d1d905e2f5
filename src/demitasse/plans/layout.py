"""From shapes and strides to the loops and tiles of a kernel."""

from __future__ import annotations

import math

from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import is_open, is_same, maximum, minimum, pin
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
    lanes = pin(minimum(target.lanes(type), 1 << maximum(width.bit_length() - 1, 0)))
    vectors = maximum(-(-width // lanes), 1)
    tiles = -(-vectors // most_parts)
    parts = pin(-(-vectors // tiles)) if tiles <= 4 else most_parts
    return Tile(lanes, parts, single=tiles == 1, exact=width % (lanes * parts) == 0)


def any_tile(target: Target, type: Type, width: int, most_parts: int) -> Tile:
    """As `tile_across`, for work whose bits do not depend on it. Open widths share a few."""
    lanes, parts = target.lanes(type), min(most_parts, 4)
    if not is_open(width):
        # The rare long row that tiles divide would gain nothing from a kernel of its own.
        if width > 16 * lanes * most_parts:
            return Tile(lanes, most_parts, single=False, exact=False)
        return tile_across(target, type, width, most_parts)
    if is_multiple(width, lanes):
        parts = max(n for n in range(1, parts + 1) if is_multiple(width, n * lanes))
    elif width < 4 * lanes * parts:  # The last tile may repeat nearly all of the one before.
        lanes, parts = next(n for n in (lanes, min(lanes, 4), 1) if n == 1 or width >= n), 1
    return Tile(lanes, parts, single=False, exact=is_multiple(width, lanes * parts))


def is_multiple(size: int, factor: int) -> bool:
    """At all sizes. It adds no guard."""
    return is_same(size % factor, 0)


def rows_ahead(target: Target, tile: Tile, row_bytes: int, far: bool, scattered: bool) -> int:
    """How far to prefetch: enough bytes to cover the wait, in no more lines than can pend."""
    if not scattered:  # About a segment ahead, for reducers that pass over one twice.
        return max((32768 if far else 16384) // row_bytes, 8)
    if far:  # Cores with a large second-level cache also keep more lines pending in it.
        return minimum(maximum((16384 if target.l2_bytes >= 1 << 20 else 4096) // row_bytes, 8), 96)
    return min(max((4096 if tile.single else 2048) // row_bytes, 4), 16)


def grid_for(space: Space, rows: int, *, run: int = 1, weight: int = 1) -> Grid:
    """Cut rows, batch items and tiles into tasks of about equal work.

    `run` is how many rows usually go together, and `weight` the work for each element.
    """
    tile, items = space.tile.form.size, math.prod(map(known, space.batch))
    budget = maximum(TASK_ELEMENTS // weight, 1)
    tiles, tiles_each = (known(space.width) + tile - 1) // tile, 1
    if not is_same(tiles, 1):
        # Narrower strips than 256 columns would waste what the memory system fetches.
        tiles_each = minimum(maximum(budget // maximum(run, 1), 256) // tile + 1, maximum(tiles, 1))
    columns = tiles_each * tile + (0 if space.tile.along else _ROW_OVERHEAD)
    rows_each = maximum(budget // columns, 1)
    items_each = 1
    if space.batch:
        items_each = budget // (columns * maximum(minimum(rows, rows_each), 1) + 8)
    return Grid(
        Partition.of(rows, rows_each),
        Partition.of(items, items_each),
        Partition.of(tiles, tiles_each),
    )
