"""Plans for sums of products of two labelled arrays: the tiles, packing, blocks and tasks.

A label that only A and C have counts rows, one that C lacks is summed over, one label of B and C
counts columns, and the rest are batch axes.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

from demitasse.jit.dots import PAIRS, Terms
from demitasse.jit.sizes import all_positive, exceeds, is_open, maximum, minimum, pin
from demitasse.jit.target import Target
from demitasse.jit.types import Type, VectorShape
from demitasse.jit.values import known
from demitasse.kernels.cpu import product
from demitasse.kernels.cpu.operands import Fixed
from demitasse.kernels.cpu.product import Matrices, Nest
from demitasse.kernels.cpu.register_tile import RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import operand
from demitasse.plans.epilogues import Epilogue, finish_in_place
from demitasse.plans.plan import Plan
from demitasse.plans.strided import (
    Sizes,
    Strided,
    copy,
    laid_out,
    merged,
    summed_parts,
    writable,
)

#: The terms of one block. A tile's rows of A then stay in the first-level cache.
_KC = 512
#: Vector multiply-adds that make a task worth claiming.
_LEAST_WORK = 1 << 14
#: Enough to keep threads level: so many at least, and so many for each.
_TASKS, _ROUNDS = 64, 12
#: With no more rows than this, a model waits for its weights unless they are prefetched.
_FEW_ROWS = 256
#: Tasks that pack their own B should take all the rows, so the columns must make so many.
_STAGED_TASKS = 16
#: The multiply-adds of a product that is worth the longer compilation of unrolling and prefetching.
_LARGE = 1 << 24

#: B is read as it lies, or is packed beforehand, or each task packs its share for itself.
PanelForm: TypeAlias = Literal["plain", "packed", "staged"]


def _tile_for_any(target: Target, type: Type) -> RegisterTile:
    form = VectorShape(target.lanes(type), target.registers // 8)
    return RegisterTile(type, 6, form, None, exact=False)


def register_tile(target: Target, type: Type, columns: int, may_open: bool = True) -> RegisterTile:
    """A wide tile needs few loads and few pointers, but a last panel of one vector is slow."""
    lanes, most = target.lanes(type), target.registers // 8
    if may_open and is_open(columns):
        return _tile_for_any(target, type)
    lanes = pin(minimum(lanes, maximum(1 << (columns - 1).bit_length(), 4 * exceeds(columns, 1))))
    vectors = -(-columns // lanes)
    parts = pin(_either(exceeds(vectors, 3 * most), most, evenly(vectors, most)))
    if parts == 2 and all_positive(vectors % 2, (vectors - 1) % 3, 16 - vectors):
        parts = 3
    rows, form = min(target.registers * 3 // 4 // parts, 8), VectorShape(lanes, parts)
    if target.masks(type) and vectors >= 32 * most - 32:  # A whole last panel then wastes little.
        return RegisterTile(type, rows, form, parts, exact=columns % form.size == 0)
    last = pin((vectors - 1) % parts + 1)
    return RegisterTile(type, rows, form, last, exact=columns % lanes == 0)


def fitted_rows(tile: RegisterTile, count: int) -> int:
    """A lower tile, if that wastes fewer rows. With under 8 sums it would wait for each."""
    choices = [n for n in range(4, tile.rows) if n * tile.form.parts >= 8]

    def cost(rows: int) -> int:
        return -(-count // rows) * (4 * rows + 1)

    if is_open(count) and choices:  # A second kernel is only for the few counts that gain much.
        return choices[0] if 5 * cost(choices[0]) < 4 * cost(tile.rows) else tile.rows
    return min([tile.rows, *choices], key=cost)


def of_words(target: Target, tile: RegisterTile, terms: Terms | None) -> RegisterTile:
    """With no more sums than stay in registers, beside the vectors that their products need."""
    if terms is None:
        return tile
    most = min(target.registers * 3 // 4, target.registers - 5 * terms.is_small)
    if terms == PAIRS and target.vector_bytes == 16:
        most = target.registers // 2
    return replace(tile, terms=terms, rows=min(tile.rows, most // tile.form.parts))


def unrolled(tile: RegisterTile, *lengths: int) -> RegisterTile:
    """For runs of these lengths. It is a little faster, and takes longer to compile."""
    return replace(tile, unroll=next(n for n in (4, 3, 1) if not any(x % n for x in lengths)))


class PanelArray(NamedTuple):
    """B, with its columns in consecutive tiles along the label "panel"."""

    array: Strided
    column: str
    tile: RegisterTile
    form: PanelForm


def pack(
    plan: Plan,
    type: Type,
    sizes: Sizes,
    b: Strided,
    column: str,
    order: list[str],
    tile: RegisterTile | None = None,
) -> PanelArray:
    """Copy each tile of columns apart, with the other labels in order. The last is filled up."""
    plan, tile = plan.prepack(b.buffer), tile or register_tile(plan.target, type, sizes[column])
    width = tile.form.size
    whole, rest = divmod(sizes[column], width)
    tiled = {**sizes, column: width, "panel": -(-sizes[column] // width)}
    packed = Strided.scratch(plan, type, ["panel", *order, column], tiled)
    b = b.also({"panel": width * b.stride(column)})
    if is_ragged := tile.last is None or rest > 0:
        last = packed.at({"panel": tiled["panel"] - 1}).without(["panel"])
        copy(plan, tiled, Strided(plan.constant(type, [0]), {}), last)
    copy(plan, tiled | {"panel": whole}, b, packed)
    if is_ragged:
        loose = column if tile.last is None or whole > 3 else None
        copy(plan, tiled | {column: rest}, b.at({"panel": whole}), last, loose)
    return PanelArray(packed, column, tile, "packed")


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
    words: Terms | None = None,
) -> None:
    """`C = sum(A * B) + bias`, in any layout. A must hold the type, and no size may be 0.

    With `words`, A and B hold those in int32, and C holds int32 or float32.
    """
    depth = [label for label in a.order() if label not in c.strides]
    rows = math.prod(sizes[label] for label in c.strides if label not in b.strides)
    terms = math.prod(sizes[label] for label in depth)
    # The tile decides what is copied, and a copy can join axes of the depth, and so move blocks.
    may_open = len(depth) < 2 or terms <= _KC
    # For a vector times a transpose, the copy takes the time, and its columns are often a batch.
    is_packed = not (plan.is_fixed(b.buffer) or b.is_consecutive(column, sizes))
    if is_general := may_open and is_packed and rows == 1:
        tile = _tile_for_any(plan.target, type)
    else:
        tile = register_tile(plan.target, type, sizes[column], may_open)
    if _is_turned(plan.target, sizes, a, depth, sizes[column] // tile.form.size):
        a = laid_out(plan, type, [*a.without(depth).order(), *depth], sizes, a)
    batch = [label for label in b.order() if label in c.strides and label != column]
    form = _form_of(plan, tile, sizes, b, column, batch, depth, -(-rows // tile.rows))
    if form == "packed":
        panels = pack(plan, type, sizes, b, column, batch + depth, tile if is_general else None)
    else:
        panels = PanelArray(b.also({"panel": tile.form.size * type.size}), column, tile, form)
    panels = panels._replace(tile=of_words(plan.target, panels.tile, words))

    # A deep sum is shared out by its terms, or else every task would read all of B from memory.
    results = math.prod(sizes[label] for label in c.strides)
    room = maximum(plan.target.l2_bytes // type.size, terms * sizes[column])
    limits = terms // (4 * _KC), _TASKS, room // results
    if all_positive(*[limit - 1 for limit in limits]):
        blocks, parts = _runs(sizes, a, panels.array, depth).blocks.tasks, minimum(*limits)
        parts = Partition.of(blocks, -(-blocks // parts)).tasks
        with summed_parts(plan, type, column, sizes, parts, c) as each:
            multiply(plan, sizes, a, panels, each, bias, parts=parts)
        finish_in_place(plan, sizes, c, then)
    else:
        if words and not c.holds(type):
            type, then = c.buffer.type, then or Epilogue(operand(0), [])
        with writable(plan, type, column, sizes, c) as result:
            multiply(plan, sizes, a, panels, result, bias, then)


def _is_turned(target: Target, sizes: Sizes, a: Strided, depth: list[str], panels: int) -> bool:
    """A's terms lie so far apart that they crowd the cache, and a copy of it would be no larger."""
    steps = [abs(a.stride(label)) for label in depth if sizes[label] > 1] or [0]
    size = math.prod(sizes[label] for label in a.strides) * a.buffer.type.size
    extent = maximum(0, *[sizes[label] * abs(step) for label, step in a.strides.items()])
    gaps = [step + 1 - 8 * target.cache_line for step in steps]
    return all_positive(*gaps, panels - 3, size - target.l2_bytes // 4, extent + 1 - size)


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
    if not all_positive(size - plan.target.l2_bytes // 4, row_tiles - 4, columns - tile.form.size):
        return "plain"
    panels = math.prod(sizes[label] for label in batch) * columns // tile.form.size
    if all_positive(65 - row_tiles, panels + 1 - _STAGED_TASKS):
        return "staged"
    skews = [b.stride(label) % 1024 for label in depth[-1:]]  # With none, it crowds a few sets.
    return "plain" if all_positive(*skews, 33 - row_tiles) else "packed"


class _Runs(NamedTuple):
    """The parts of a `product.Depth` that follow from the strides."""

    nest: Nest
    pieces: Partition
    blocks: Partition
    a_step: int
    b_step: int


def _runs(sizes: Sizes, a: Strided, b: Strided, depth: list[str]) -> _Runs:
    shape, strides = merged(depth, sizes, a, b)
    length, *steps = (each.pop() if each else 1 for each in (shape, *strides))
    pieces = Partition.of(length, each := evenly(length, _KC))
    strides = [[*outer, each * step] for outer, step in zip(strides, steps, strict=True)]
    count = math.prod(shape) * pieces.tasks
    blocks = Partition.of(count, evenly(count, product.MOST_TERMS // each))
    return _Runs(Nest.of([*shape, pieces.tasks], strides), pieces, blocks, *steps)


def multiply(
    plan: Plan,
    sizes: Sizes,
    a: Strided,
    panels: PanelArray,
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
    count, nest = math.prod(shape), Nest.of(shape or [1], [x or [0] for x in strides])
    is_fixed = plan.is_fixed(b.buffer)
    tile = replace(
        tile, rows=1 if count == 1 else fitted_rows(tile, count) if is_fixed else tile.rows
    )

    runs, pieces, blocks, a_run, b_run = _runs(sizes, a, b, depth)
    terms, width = math.prod(sizes[label] for label in depth), tile.form.size * tile.type.size
    cache, line = plan.target.l2_bytes, plan.target.cache_line
    is_far = exceeds(count * abs(known(nest.steps[0][-1])), cache)
    excess = maximum(math.prod(batch_sizes) * count * sizes[column] * terms + 1 - _LARGE, is_far)
    is_large = is_fixed or is_open(excess) or excess > 0
    if is_fixed:
        tile = unrolled(tile, known(pieces.total), known(pieces.each))
    elif is_large:
        # With a line to each vector, B outruns the hardware's prefetch. Models gain nothing by it.
        leads = tile.rows > 1 and plan.target.vector_bytes == line
        tile = replace(tile, unroll=4, has_rest=True, lead=8 * leads)
    items, row_cut, panel_cut = _tasks(
        plan, tile, math.prod(batch_sizes), count, sizes[column], terms // parts, parts
    )
    staging, panel_step = None, b.stride("panel")
    block_bytes = known(blocks.each * pieces.each) * width
    if form == "staged":
        items, tasks = Partition.of(known(items.total), 1), max(_STAGED_TASKS, 6 * plan.threads)
        panel_step, total = block_bytes + line, known(panel_cut.total)
        shares = -(-plan.threads // (items.tasks * total))
        row_cut = Partition.of(count, -(-count // (shares * tile.rows)) * tile.rows)
        most = minimum(cache // 2 // panel_step, items.tasks * total // tasks)
        panel_cut = Partition.of(total, evenly(total, maximum(most, 1)))
        packed = plan.private(tile.type, known(panel_cut.each) * panel_step // tile.type.size)
        staging, b_run = product.PrivatePanels(packed, b_run), width
    part_cut = Partition.of(blocks.tasks, -(-blocks.tasks // parts))
    ahead = rows_ahead = None
    if is_fixed and tile.rows > 1 and not batch_sizes and (is_open(count) or count <= _FEW_ROWS):
        pace = -(-width * tile.rows // known(row_cut.each))
        ahead = block_bytes, pace * exceeds(_FEW_ROWS + 1, count)
    if is_large and a_run == tile.type.size:
        lines = -(-known(pieces.each) * a_run // (known(panel_cut.each) * line))
        rows_ahead = lines * line * is_far
    p = product.Product(
        tile,
        tuple(batch_sizes),
        items,
        product.Rows(row_cut, nest, rows_ahead),
        product.Depth(
            runs,
            pieces,
            blocks,
            part_cut,
            part_step,
            "next" if a_run == tile.type.size else a_run,
            Fixed(width) if not is_open(b_run) and b_run == width else b_run,
            is_far_apart=all_positive(abs(a_run) - line, terms * abs(a_run) - cache),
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
    kernel = product.multiply_words if tile.terms else product.multiply
    plan.launch(kernel, items.tasks * row_cut.tasks * panel_cut.tasks * part_cut.tasks, p)


def _tasks(
    plan: Plan, tile: RegisterTile, items: int, rows: int, columns: int, terms: int, parts: int
) -> tuple[Partition, Partition, Partition]:
    """Cut the batch, the rows and the panels, so that a task's block of B stays in cache."""
    row_tiles, panels = -(-rows // tile.rows), -(-columns // tile.form.size)
    tile_work = tile.rows * tile.form.parts * (terms + 8)
    all_tiles = items * row_tiles * panels * parts
    target, tasks = plan.target, max(_TASKS, _ROUNDS * plan.threads)
    budget = maximum(all_tiles // tasks, _LEAST_WORK // tile_work, 1)
    block_bytes = minimum(terms, _KC) * tile.form.size * tile.type.size
    # If all of B stays in cache, tasks take whole rows and share no lines of C. Otherwise rows
    # come first, as each new tile of them uses B again.
    spills = exceeds(panels * terms * tile.form.size * tile.type.size, target.l2_bytes // 2)
    few = minimum(target.l2_bytes // 2 // block_bytes, budget // minimum(row_tiles, 16), 16)
    panels_each = evenly(panels, maximum(_either(spills, few, budget), 1))
    # Several tiles of rows should share a pass over B, unless that leaves threads idle.
    sharing = minimum(2 + 2 * spills, maximum(all_tiles // (panels_each * 4 * plan.threads), 1))
    rows_each = evenly(row_tiles, minimum(maximum(budget // panels_each, sharing), 64))
    items_each = minimum(budget, 256) // (rows_each * panels_each)
    return (
        Partition.of(items, items_each),
        Partition.of(rows, rows_each * tile.rows),
        Partition.of(panels, panels_each),
    )


def _either(condition: int, yes: int, no: int) -> int:
    """For a condition of 1 or 0, with no guard."""
    return no + condition * (yes - no)


def evenly(total: int, most: int) -> int:
    """The size of the fewest equal shares that are no larger than `most`."""
    return -(-total // -(-total // most))
