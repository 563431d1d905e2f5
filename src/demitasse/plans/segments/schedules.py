"""The choice of kernels, blocks and tasks for reducing and spreading ragged rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from demitasse.ir.dtypes import counting, working
from demitasse.ir.ragged import Grouping, Ragged
from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import all_positive, exceeds, is_open, isqrt, maximum, minimum
from demitasse.jit.types import F64, I64, Type
from demitasse.jit.values import known
from demitasse.kernels.cpu import reduce, scatter, spread
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import POSITION, SEGMENT, Operand, Space, Tile
from demitasse.kernels.cpu.reducers import ADD, MULTIPLY, Reducer
from demitasse.kernels.cpu.summaries import Field, PartialsBuffer
from demitasse.kernels.cpu.tasks import Grid, Partition
from demitasse.kernels.cpu.walk import Walk
from demitasse.kernels.formula import Formula, term
from demitasse.plans.layout import grid_for
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor
from demitasse.plans.segments.walks import LONG, Ordering, Walker

#: The terms that one lane adds in a row. With 128, a float32 sum errs by 4e-6 at the very worst.
_BLOCK = 128
#: The rough cost of an element that needs an exponential or two passes, beside one that does not.
COSTLY = 4
#: The bytes of summaries that make a part worth sharing among threads.
_SHARED = 16 * TASK_ELEMENTS


def reduce_rows(
    walker: Walker, reducer: Reducer, summand: Summand, out: Tensor, fill: float | None
) -> None:
    """Reduce each segment into `out`."""
    if out.size == 0:
        walker.check_only()
        return
    parts = _scatter_parts(walker, reducer, summand, out)
    if parts == 1:  # So few rows that it does not pay to see whether they are sorted.
        _scatter(walker, reducer, summand, out, fill, parts)
        return
    for ordering in walker.orderings(unless_unsorted=parts > 0):
        if ordering is None:
            _scatter(walker, reducer, summand, out, fill, parts)
        else:
            _reduce_in_order(
                walker, ordering, reducer, summand, [out], lambda to: reduce.Result(to[0], fill)
            )


def summarise_rows(
    walker: Walker, reducer: Reducer, summand: Summand, outs: Sequence[Tensor]
) -> None:
    """Reduce each segment as far as its summary, with an output for each field. Not for ids."""
    _reduce_in_order(walker, walker.given_ordering(), reducer, summand, outs, reduce.Unfinished)


def _is_costly(summand: Summand) -> bool:
    return any(term.is_costly for term in summand.terms)


def _reduce_in_order(
    walker: Walker,
    ordering: Ordering,
    reducer: Reducer,
    summand: Summand,
    outs: Sequence[Tensor],
    outcome: Callable[[tuple[Operand, ...]], reduce.Outcome],
) -> None:
    plan, costly = walker.plan, reducer.is_costly or _is_costly(summand)
    views = [walker.view(out, SEGMENT) for out in outs]
    walk, operands, _ = walker.layout(ordering, views, summand.type, costly=costly)
    blocking, result = blocking_for(walker, walk, reducer, summand), outcome(tuple(operands))
    for tasks, *arguments in piece_launches(walk, blocking, costly):
        plan.launch(
            reduce.reduce_segments, tasks, *arguments, reducer, summand, result,
            faults=walker.faults,
        )  # fmt: skip
    merge_pieces(walker, walk, blocking, reducer, result)


def piece_length(walker: Walker, walk: Walk, summary_size: int = 1) -> int:
    """Long enough to be a task, and to keep the shelf to a few words for each row."""
    least = TASK_ELEMENTS // 2 if walk.space.tile.along else 1024
    return maximum(least, math.prod(walker.ragged.kept) * summary_size)


def piece_grid(walk: Walk, piece: int, weight: int) -> Grid:
    rows, segments = known(walk.positions), known(walk.offsets.count)
    run = minimum(rows // maximum(segments, 1), piece)
    return grid_for(walk.space, rows + segments, run=run, weight=weight)


def piece_launches(
    walk: Walk, blocking: reduce.Blocking, costly: bool
) -> Iterator[tuple[int, Walk, Grid, reduce.Blocking]]:
    """The tasks and first arguments of a kernel that reduces pieces.

    The vectors in a tile of rows decide the order of a sum. So where an open length decides those,
    there is a launch for short rows and one for long, and only one of them has tasks.
    """
    grid = piece_grid(walk, known(blocking.piece), COSTLY if costly else 1)
    tile, length, is_long = walk.space.tile, known(walk.offsets.length), 1
    if costly and tile.along and tile.parts > 1 and is_open(length):
        is_long = exceeds(length, LONG * tile.lanes - 1)
        short = walk._replace(space=walk.space._replace(tile=replace(tile, parts=1)))
        yield grid.size * (1 - is_long), short, grid, blocking
    yield grid.size * is_long, walk, grid, blocking


def shelf_slots(walk: Walk, piece: int) -> int:
    """How many pieces may need a slot: none, if no segment can be long enough to cut."""
    slots, length = known(walk.positions) // piece, known(walk.offsets.length)
    if walk.offsets.table is not None:
        return slots
    if _is_cut_by_size(walk):
        return slots * exceeds(length, 2 * piece - 1)
    return slots if length >= 2 * piece else 0


def _is_cut_by_size(walk: Walk) -> bool:
    """Open lengths often reach a piece of wide rows, so the kernels for that are compiled first."""
    return is_open(walk.offsets.length) and not walk.space.tile.along


def blocking_for(walker: Walker, walk: Walk, reducer: Reducer, summand: Summand) -> reduce.Blocking:
    piece, tile = piece_length(walker, walk), walk.space.tile
    block = maximum(_BLOCK * (tile.lanes * tile.parts if tile.along else 1), isqrt(2 * piece))
    shelf = _shelf(walker, walk, reducer, summand, summand.type, shelf_slots(walk, piece), True)
    return reduce.Blocking(block, piece, shelf, walker.plan.flag())


def if_cut(plan: Plan, walk: Walk, blocking: reduce.Blocking) -> AbstractContextManager[None]:
    return nullcontext() if _is_cut_by_size(walk) else plan.when(blocking.was_cut)


def merge_pieces(
    walker: Walker,
    walk: Walk,
    blocking: reduce.Blocking,
    reducer: Reducer,
    result: reduce.Outcome | None,
) -> None:
    grid = grid_for(walk.space, shelf_slots(walk, known(blocking.piece)), weight=16)
    with if_cut(walker.plan, walk, blocking):
        walker.plan.launch(
            reduce.merge_pieces, grid.size, bare(walk), grid, blocking, reducer, result
        )


def bare(walk: Walk) -> Walk:
    """For kernels that read no rows, so that they have fewer variants."""
    return walk._replace(operands=(), order=None, lookups=(), limits=None)


def _sites(space: Space) -> int:
    tiles = Partition.of(known(space.width), space.tile.form.size).tasks
    return math.prod(map(known, space.batch)) * tiles


def _shelf(
    walker: Walker,
    walk: Walk,
    reducer: Reducer,
    summand: Summand,
    type: Type,
    slots: int,
    counts: bool,
) -> PartialsBuffer:
    sites, columns = _sites(walk.space), walk.space.tile.form.size

    def field(type: Type, wide: bool) -> Field:
        return Field(walker.plan.scratch(type, slots * sites * (columns if wide else 1)), wide)

    def varies(numbers: Sequence[int]) -> bool:
        operands = [walk.limits, *(walk.operands[number] for number in numbers)]
        return any(operand is not None and operand.column != "same" for operand in operands)

    weights = sorted(summand.weight.operands()) if summand.weight else []
    fields = [
        field(
            summand.position_type if role == "position" else type,
            role != "weight" or varies(weights),
        )
        for role in reducer.fields
    ]
    return PartialsBuffer(
        tuple(fields), field(summand.position_type, varies([])) if counts else None, sites
    )


def _scatter_type(reducer: Reducer, summand: Summand) -> Type:
    """Sums that cannot be blocked are kept in float64."""
    return F64 if summand.type.is_float and reducer.monoid in (ADD, MULTIPLY) else summand.type


def _summary_bytes(ragged: Ragged, reducer: Reducer, summand: Summand) -> int:
    return math.prod(ragged.kept) * len(reducer.fields) * _scatter_type(reducer, summand).size


def _scatter_parts(walker: Walker, reducer: Reducer, summand: Summand, out: Tensor) -> int:
    """The number of parts to scatter unsorted rows in, or 0 if it is better to sort them."""
    if not walker.must_sort or not reducer.merges_rows or _is_costly(summand):
        return 0
    ragged, target = walker.ragged, walker.plan.target
    rows, segments = ragged.rows, ragged.segments
    summary = _summary_bytes(ragged, reducer, summand)
    part_bytes = segments * (summary + 4)
    is_small = rows * maximum(summary // 8, 1) <= TASK_ELEMENTS
    row_bytes = math.prod(ragged.shape[ragged.axis + 1 :]) * summand.type.size
    if row_bytes > target.cache_line:
        # A sort costs about as much for each row as updating two cache lines that are far away, or
        # six that are near. A widened sum pays for its conversions too, and each part for clearing
        # and merging every segment.
        halves = 2 if _scatter_type(reducer, summand) is summand.type else 5
        is_narrow = row_bytes * len(reducer.fields) * halves <= 12 * target.cache_line
        excess = part_bytes - target.l2_bytes
        if not is_small:  # One guard for both, so that they make no variants of the same plan.
            excess = maximum(excess, 4 * segments - rows) if is_narrow else 1
        if excess > 0:
            return 0
    if ragged.is_mostly_empty:  # Clearing them is most of the work.
        return int(summary <= 16 and part_bytes <= 4 * out.size * out.dtype.itemsize)
    room = (32 * rows + (2 << 20)) // maximum(part_bytes, 1)
    if room < 2 - is_small:
        return 0
    if is_small:
        return 1
    # Each part must be cleared and merged, so it should hold several rows for each segment.
    wanted = maximum(minimum(rows // maximum(16 * segments, 4096), 64), 2)
    return 1 << minimum(wanted, room).bit_length() - 1


def _scatter(
    walker: Walker,
    reducer: Reducer,
    summand: Summand,
    out: Tensor,
    fill: float | None,
    parts: int,
) -> None:
    plan, ragged = walker.plan, walker.ragged
    type = _scatter_type(reducer, summand)
    walk, (operand,), _ = walker.layout(
        None, [walker.view(out, SEGMENT)], type, costly=False, most_parts=8
    )
    counts = reducer.counts or (fill is not None and reducer.fields == ("value",))
    shelf = _shelf(walker, walk, reducer, summand, type, parts * ragged.segments, counts)
    each = maximum((ragged.rows + parts - 1) // parts, 1)
    grid = grid_for(walk.space, each + ragged.segments, run=each)
    grid = grid._replace(rows=Partition(ragged.rows, each, parts))
    size = _summary_bytes(ragged, reducer, summand)
    # Buckets take some three times the work, and two words for each row at each site.
    rooms = plan.threads - 4 * grid.size + 1, each * size - _SHARED, 5 - _sites(walk.space)
    if plan.threads > 4 and all_positive(*rooms):
        buckets = _buckets(walker, walk, reducer, summand, grid)
        tasks, arguments = grid.size * buckets.chunks.tasks, (walk, grid, buckets, reducer, summand)
        plan.launch(scatter.fill_buckets, tasks, *arguments, faults=walker.faults)
        plan.launch(scatter.scatter_buckets, grid.size * known(buckets.number), *arguments, shelf)
    else:
        is_distant = 2 * ragged.segments * size > plan.target.l2_bytes * (1 if size > 16 else 4)
        how = shelf, reducer, summand, is_distant
        plan.launch(scatter.scatter_rows, grid.size, walk, grid, *how, faults=walker.faults)
    grid, result = grid_for(walk.space, ragged.segments, weight=parts), reduce.Result(operand, fill)
    plan.launch(scatter.merge_parts, grid.size, bare(walk), grid, shelf, parts, reducer, result)


def _buckets(
    walker: Walker, walk: Walk, reducer: Reducer, summand: Summand, grid: Grid
) -> scatter.Buckets:
    plan, rows, segments = walker.plan, walker.ragged.rows, walker.ragged.segments
    ways, each = 4 * plan.threads // maximum(grid.size, 1), known(grid.rows.each)
    # With few buckets, each count would wait for the one before.
    most = minimum(maximum(2 * ways, scatter.MOST_BUCKETS // 2), scatter.MOST_BUCKETS)
    shift = (maximum(segments - 1, 0) // most).bit_length()
    number = -(-segments // (1 << shift))
    sites = _sites(walk.space)
    kept: Buffer | PartialsBuffer
    if (size := len(reducer.fields) * walk.space.tile.form.size * summand.type.size) <= 8:
        kept = _shelf(walker, walk, reducer, summand, summand.type, rows, False)
    else:
        kept, size = plan.scratch(counting(rows), sites * rows), 4
    # What a chunk writes stays in cache.
    chunks = Partition.of(each, minimum(-(-each // ways), plan.target.l2_bytes // (8 + 2 * size)))
    ids = plan.scratch(counting(segments), sites * rows)
    offsets = plan.scratch(I64, grid.rows.tasks * chunks.tasks * sites * (number + 1))
    return scatter.Buckets(chunks, shift, number, sites, kept, ids, offsets)


def spread_rows(walker: Walker, formula: Formula, type: Type, out: Tensor) -> None:
    """Write a formula at each position, summed over the axes in which `out` has size 1."""
    plan, ragged = walker.plan, walker.ragged
    if out.size == 0:
        walker.check_only()
        return
    if 0 in ragged.kept:  # Empty sums.
        fill_with(plan, out, 0)
        return
    ordering = None if walker.ids is not None else walker.given_ordering()
    summand = Summand((formula,), type, walker.position_type)
    view, weight = walker.view(out, POSITION), COSTLY if formula.is_costly else 1
    counts_rows = any(step.operation == "is_position" for step in formula.steps())
    walk, (operand,), summed = walker.layout(
        ordering, [view], type, costly=formula.is_costly, most_parts=plan.target.registers // 4,
        columns="tiles or rows" if walker.is_elementwise and not counts_rows else "tiles",
    )  # fmt: skip
    space = walk.space
    sums_columns = known(space.width) > 1 and operand.column == "same"
    if not summed and not sums_columns:
        grid = grid_for(space, known(walk.positions), weight=weight)
        plan.launch(
            spread.spread_rows, grid.size, walk, grid, summand, operand, faults=walker.faults
        )
        return
    kept = space._replace(batch=space.batch[: len(space.batch) - len(summed)])
    if sums_columns:
        kept, weight = kept._replace(width=1, tile=Tile(1, 1)), weight * known(space.width)
    grid = grid_for(kept, ragged.rows, weight=weight * math.prod(summed))
    plan.launch(
        spread.spread_sums, grid.size, walk, grid, summand, operand, summed, sums_columns,
        faults=walker.faults,
    )  # fmt: skip


def fill_with(plan: Plan, out: Tensor, value: float) -> None:
    walker = Walker(plan, Ragged(out.shape, 0, 0, Grouping("whole", 1)), (None, None, None))
    spread_rows(walker, term(value), working(out.dtype), out)
