"""Plans for sums of products of two labelled arrays: the tiles, packing, blocks and tasks.

A label that only A and C have counts rows, one that C lacks is summed over, one label of B and C
counts columns, and the rest are batch axes.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from demitasse.jit.target import Target
from demitasse.jit.types import I64, Type, VectorShape
from demitasse.jit.values import known
from demitasse.kernels.cpu import product
from demitasse.kernels.cpu.operands import Fixed
from demitasse.kernels.cpu.product import Matrices
from demitasse.kernels.cpu.register_tile import RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans.epilogues import Epilogue, finish_in_place
from demitasse.plans.plan import Plan
from demitasse.plans.strided import (
    Sizes,
    Strided,
    copy,
    laid_out,
    merged,
    offsets,
    summed_parts,
    writable,
)

#: The terms of one block. A tile's rows of A then stay in the first-level cache.
_KC = 512
#: Vector multiply-adds that make a task worth claiming.
_LEAST_WORK = 1 << 14
#: Enough to keep many threads level.
_TASKS = 64
#: With no more rows than this, a model waits for its weights unless they are prefetched.
_FEW_ROWS = 256
#: Tasks that pack their own B take all the rows, so the columns must make at least so many.
_STAGED_TASKS = 16
#: The multiply-adds of a product that is worth the longer compilation of an unrolled loop.
_LARGE = 1 << 24

#: B is read as it lies, or is packed beforehand, or each task packs its share for itself.
PanelForm: TypeAlias = Literal["plain", "packed", "staged"]


def register_tile(target: Target, type: Type, columns: int) -> RegisterTile:
    """A wide tile needs few loads and few pointers, but a last panel of one vector is slow."""
    lanes = min(target.lanes(type), max(1 << (columns - 1).bit_length(), 4 * (columns > 1)))
    vectors, most = -(-columns // lanes), target.registers // 8
    parts = evenly(vectors, most) if vectors <= 3 * most else most
    if parts == 2 and vectors % 2 == 1 and vectors % 3 != 1 and vectors < 16:
        parts = 3
    rows = min(target.registers * 3 // 4 // parts, 8)
    last = (vectors - 1) % parts + 1
    return RegisterTile(type, rows, VectorShape(lanes, parts), last, exact=columns % lanes == 0)


def fitted_rows(tile: RegisterTile, count: int) -> int:
    """A lower tile, if that wastes fewer rows. With under 8 sums it would wait for each."""
    choices = [n for n in range(4, tile.rows) if n * tile.form.parts >= 8]
    return min([tile.rows, *choices], key=lambda n: -(-count // n) * (n + 0.25))


def unrolled(tile: RegisterTile, lengths: ArrayLike) -> RegisterTile:
    """For runs of these lengths. It is a little faster, and takes longer to compile."""
    return replace(tile, unroll=next(n for n in (4, 3, 1) if not np.any(np.mod(lengths, n))))


class Panels(NamedTuple):
    """B, with its columns in consecutive tiles along the label "panel"."""

    array: Strided
    column: str
    tile: RegisterTile
    form: PanelForm


def pack(plan: Plan, type: Type, sizes: Sizes, b: Strided, column: str, order: list[str]) -> Panels:
    """Copy each tile of columns apart, with the other labels in order. The last is filled up."""
    plan, tile = plan.prepack(b.buffer), register_tile(plan.target, type, sizes[column])
    width = tile.form.size
    whole, rest = divmod(sizes[column], width)
    tiled = {**sizes, column: width, "panel": whole + bool(rest)}
    packed = Strided.scratch(plan, type, ["panel", *order, column], tiled)
    b = b.also({"panel": width * b.stride(column)})
    copy(plan, {**tiled, "panel": whole}, b, packed)
    if rest:
        b, last = b.at({"panel": whole}), packed.at({"panel": whole})
        copy(plan, {**tiled, "panel": 1}, Strided(plan.constant(type, [0]), {}), last)
        copy(plan, {**tiled, "panel": 1, column: rest}, b, last)
    return Panels(packed, column, tile, "packed")


def plan(
    plan: Plan,
    type: Type,
    sizes: Sizes,
    a: Strided,
    b: Strided,
    c: Strided,
    column: str,
    bias: Strided | None = None,
    then: Epilogue | None = None,
) -> None:
    """`C = sum(A * B) + bias`, in any layout. A must hold the type, and no size may be 0."""
    depth = [label for label in a.order() if label not in c.strides]
    rows = math.prod(sizes[label] for label in c.strides if label not in b.strides)
    terms = math.prod(sizes[label] for label in depth)
    tile = register_tile(plan.target, type, sizes[column])
    if sizes[column] >= 4 * tile.form.size and _is_turned(plan.target, sizes, a, depth):
        a = laid_out(plan, type, [*a.without(depth).order(), *depth], sizes, a)
    batch = [label for label in b.order() if label in c.strides and label != column]
    form = _form_of(plan, tile, sizes, b, column, batch, depth, -(-rows // tile.rows))
    if form == "packed":
        panels = pack(plan, type, sizes, b, column, batch + depth)
    else:
        panels = Panels(b.also({"panel": tile.form.size * type.size}), column, tile, form)

    # A deep sum is shared out by its terms, or else every task would read all of B from memory.
    results = math.prod(sizes[label] for label in c.strides)
    room = max(plan.target.l2_bytes // type.size, terms * sizes[column])
    parts = min(terms // (4 * _KC), _TASKS, room // results)
    if parts > 1:
        blocks = _runs(sizes, a, panels.array, depth).blocks.tasks
        parts = Partition.of(blocks, -(-blocks // parts)).tasks
        with summed_parts(plan, type, column, sizes, parts, c) as each:
            multiply(plan, sizes, a, panels, each, bias, parts=parts)
        finish_in_place(plan, sizes, c, then)
    else:
        with writable(plan, type, column, sizes, c) as result:
            multiply(plan, sizes, a, panels, result, bias, then)


def _is_turned(target: Target, sizes: Sizes, a: Strided, depth: list[str]) -> bool:
    """A's terms lie so far apart that they crowd the cache, and a copy of it would be no larger."""
    steps = [abs(a.stride(label)) for label in depth if sizes[label] > 1]
    size = math.prod(sizes[label] for label in a.strides) * a.buffer.type.size
    extent = max((sizes[label] * abs(step) for label, step in a.strides.items()), default=0)
    return min(steps, default=0) >= 8 * target.cache_line and target.l2_bytes // 4 < size <= extent


def _form_of(
    plan: Plan,
    tile: RegisterTile,
    sizes: Sizes,
    b: Strided,
    column: str,
    batch: list[str],
    depth: list[str],
    row_tiles: int,
) -> PanelForm:
    """Packing pays if many tiles of rows would use B."""
    type, columns = tile.type, sizes[column]
    if not (b.holds(type) and b.is_consecutive(column, sizes)) or plan.is_fixed(b.buffer):
        return "packed"
    if not (tile.exact or plan.target.masks(type)):
        return "packed"
    size = math.prod(sizes[label] for label in depth) * columns * type.size
    if size <= plan.target.l2_bytes // 4 or row_tiles <= 4 or columns <= tile.form.size:
        return "plain"
    panels = math.prod(sizes[label] for label in batch) * columns // tile.form.size
    if row_tiles <= 64 and panels >= _STAGED_TASKS:
        return "staged"
    is_crowded = any(b.stride(label) % 1024 == 0 for label in depth[-1:])  # Into a few cache sets.
    return "packed" if is_crowded or row_tiles > 32 else "plain"


class _Runs(NamedTuple):
    """The parts of a `product.Depth` that follow from the strides."""

    table: NDArray[np.int64]
    blocks: Partition
    a_step: int
    b_step: int


def _runs(sizes: Sizes, a: Strided, b: Strided, depth: list[str]) -> _Runs:
    shape, strides = merged(depth, sizes, a, b)
    length, *steps = (each.pop() if each else 1 for each in (shape, *strides))
    each = evenly(length, _KC)
    lengths = np.minimum(np.arange(length, 0, -each), each)
    starts = [
        offsets([*shape, len(lengths)], [*outer, each * step])
        for outer, step in zip(strides, steps, strict=True)
    ]
    table = np.stack([*starts, np.tile(lengths, math.prod(shape))], 1)
    return _Runs(table, Partition.of(len(table), evenly(len(table), _KC * 5 // 4 // each)), *steps)


def multiply(
    plan: Plan,
    sizes: Sizes,
    a: Strided,
    panels: Panels,
    c: Strided,
    bias: Strided | None = None,
    then: Epilogue | None = None,
    *,
    adds: bool = False,
    parts: int = 1,
) -> None:
    """As `plan`, for a C that holds the type in consecutive columns."""
    b, column, tile, form = panels
    part_step, c = c.stride("part"), c.without(["part"])
    batch = [label for label in c.order() if label in b.strides and label != column]
    row_labels = [label for label in a.order() if label in c.strides and label not in b.strides]
    depth = [label for label in a.order() if label not in c.strides]

    is_by_row = bias is not None and column not in bias.strides
    if bias is not None:
        order = [label for label in batch if label in bias.strides]
        order += row_labels if is_by_row else [column]
        if not bias.holds(tile.type) or merged(order, sizes, bias)[1] != [[tile.type.size]]:
            bias = laid_out(plan, tile.type, order, sizes, bias)
    extras = [] if then is None else then.readable(plan, sizes, column)
    has_rows = [not x.strides.keys().isdisjoint(row_labels) for x in extras]
    arrays = [a, b, c, *extras, *([] if bias is None else [bias])]
    batch_sizes, strides = merged(batch, sizes, *arrays)
    matrices = [Matrices(x.buffer, tuple(s)) for x, s in zip(arrays, strides, strict=True)]

    shape, strides = merged(row_labels, sizes, a, c, *itertools.compress(extras, has_rows))
    count = math.prod(shape)
    per_line, *row_steps = (x.pop() if x else 1 for x in (shape, *strides))
    lines = np.stack([offsets(shape, each) for each in strides], 1)
    is_fixed = plan.is_fixed(b.buffer)
    tile = replace(
        tile, rows=1 if count == 1 else fitted_rows(tile, count) if is_fixed else tile.rows
    )

    runs, blocks, a_run, b_run = _runs(sizes, a, b, depth)
    terms, width = int(runs[:, 2].sum()), tile.form.size * tile.type.size
    if is_fixed or math.prod(batch_sizes) * count * sizes[column] * terms >= _LARGE:
        tile = unrolled(tile, runs[:, 2])
        # With a line to each vector, B outruns the hardware's prefetch. Models gain nothing by it.
        if not is_fixed and count > 1 and plan.target.vector_bytes == plan.target.cache_line:
            tile = replace(tile, lead=8)
    items, row_cut, panel_cut = _tasks(
        plan.target, tile, math.prod(batch_sizes), count, sizes[column], terms // parts, parts
    )
    staging, panel_step = None, b.stride("panel")
    if form == "staged":
        items, row_cut = Partition.of(known(items.total), 1), Partition.of(count, count)
        staging, panel_step, panel_cut = _stage(plan, tile, runs, blocks, b_run, items, panel_cut)
        b_run = width
    part_cut = Partition.of(blocks.tasks, -(-blocks.tasks // parts))
    ahead = None
    if is_fixed and 1 < count <= _FEW_ROWS and not batch_sizes:
        pace = -(-width * tile.rows // known(row_cut.each))
        ahead = int(runs[: known(blocks.each), 2].sum()) * width, pace
    rows_ahead, line = None, plan.target.cache_line
    if a_run == tile.type.size and count * abs(row_steps[0]) > plan.target.l2_bytes:
        rows_ahead = -(-int(runs[0, 2]) * a_run // (known(panel_cut.each) * line)) * line
    p = product.Product(
        tile,
        tuple(batch_sizes),
        items,
        product.Rows(row_cut, per_line, plan.constant(I64, lines), tuple(row_steps), rows_ahead),
        product.Depth(
            plan.constant(I64, runs),
            blocks,
            part_cut,
            part_step,
            "next" if a_run == tile.type.size else a_run,
            Fixed(width) if b_run == width else b_run,
            is_far_apart=abs(a_run) > line and terms * abs(a_run) > plan.target.l2_bytes,
        ),
        product.Panels(panel_cut, sizes[column], panel_step, form != "plain", ahead),
        matrices[0],
        matrices[1],
        staging,
        matrices[2],
        bias=None if bias is None else matrices[-1],
        bias_along="rows" if is_by_row else "columns",
        adds=adds,
        finish=None if then is None else then.formula,
        extras=tuple(
            map(product.Extra, matrices[3:], has_rows, [column in x.strides for x in extras])
        ),
    )
    plan.launch(product.multiply, items.tasks * row_cut.tasks * panel_cut.tasks * part_cut.tasks, p)


def _stage(
    plan: Plan,
    tile: RegisterTile,
    runs: NDArray[np.int64],
    blocks: Partition,
    step: int,
    items: Partition,
    panels: Partition,
) -> tuple[product.Staging, int, Partition]:
    """Point the runs at a task's own block. Gives the bytes of a panel there, and a new cut."""
    starts, width = plan.constant(I64, runs[:, 1]), tile.form.size * tile.type.size
    before, each = np.cumsum(runs[:, 2]) - runs[:, 2], known(blocks.each)
    runs[:, 1] = (before - before[np.arange(len(runs)) // each * each]) * width
    size = int((runs[:, 1] + runs[:, 2] * width).max()) + plan.target.cache_line
    count = known(panels.total)
    most = min(plan.target.l2_bytes // 2 // size, items.tasks * count // _STAGED_TASKS)
    share = evenly(count, max(most, 1))
    packed = plan.private(tile.type, share * size // tile.type.size)
    return product.Staging(packed, starts, step), size, Partition.of(count, share)


def _tasks(
    target: Target, tile: RegisterTile, items: int, rows: int, columns: int, terms: int, parts: int
) -> tuple[Partition, Partition, Partition]:
    """Cut the batch, the rows and the panels, so that a task's block of B stays in cache."""
    row_tiles, panels = -(-rows // tile.rows), -(-columns // tile.form.size)
    tile_work = tile.rows * tile.form.parts * (terms + 8)
    all_tiles = items * row_tiles * panels * parts
    budget = max(all_tiles // _TASKS, _LEAST_WORK // tile_work, 1)
    block_bytes = min(terms, _KC) * tile.form.size * tile.type.size
    if panels * terms * tile.form.size * tile.type.size <= target.l2_bytes // 2:
        # All of B stays in cache, so tasks take whole rows and share no lines of C.
        most, least_rows = budget, 2
    else:  # Rows come first, as each new tile of them uses B again.
        most = min(target.l2_bytes // 2 // block_bytes, budget // min(row_tiles, 16), 16)
        least_rows = 4
    panels_each = evenly(panels, max(most, 1))
    rows_each = evenly(row_tiles, min(max(budget // panels_each, least_rows), 64))
    items_each = min(budget, 256) // (rows_each * panels_each)
    return (
        Partition.of(items, items_each),
        Partition.of(rows, rows_each * tile.rows),
        Partition.of(panels, panels_each),
    )


def evenly(total: int, most: int) -> int:
    """The size of the fewest equal shares that are no larger than `most`."""
    return -(-total // -(-total // most))
