"""A formula at every position: broadcasts, and gradients with a row for each row reduced."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from demitasse.jit.builder import Kernel
from demitasse.jit.types import F64
from demitasse.jit.values import Int, KernelValue, where
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import Operand, Tile, unravel
from demitasse.kernels.cpu.tasks import Grid, Task, TileRef, stretches
from demitasse.kernels.cpu.walk import Row, Segment, Walk, both


def _each_position(
    k: Kernel, walk: Walk, task: Task, item: Int, write: Callable[[Row, bool], None]
) -> None:
    """Call `write(row, counts)` for the task's rows. It moves the row to the sites it needs."""
    nowhere = TileRef(unravel(item, task.space.batch), walk.space.columns(k, 0), 0, 0)
    with stretches(task, walk.offsets) as (number, start, stop):
        Segment(k, walk, nowhere, number).each_row(
            start, stop, lambda row: write(row, True), lambda row: write(row, False)
        )


def _value(row: Row, summand: Summand, keep: KernelValue | None = None) -> KernelValue:
    row.prefetch()
    value, keep = summand.value(row), both(row.active(), keep)
    return value if keep is None else where(keep, value, 0)


def spread_rows(k: Kernel, walk: Walk, grid: Grid, summand: Summand, out: Operand) -> None:
    """Rows that are skipped, or past their limit, get 0."""
    with grid.tasks(k, walk.space) as task, task.items() as item:

        def write(row: Row, counts: bool) -> None:
            with task.sites(item) as site:
                row = row.at(site)
                row.store(out, _value(row, summand) if counts else k.value(0, summand.type))

        _each_position(k, walk, task, item, write)


def spread_sums(
    k: Kernel,
    walk: Walk,
    grid: Grid,
    summand: Summand,
    out: Operand,
    summed: tuple[Int, ...],
    sums_columns: bool,
) -> None:
    """As `spread_rows`, summed over the last batch axes (of sizes `summed`), or the columns too.

    The grid counts only the items, and tiles, that the output has.
    """
    space = walk.space
    kept = space._replace(batch=space.batch[: len(space.batch) - len(summed)])
    form = space.tile.form
    if sums_columns:
        kept = kept._replace(width=1, tile=Tile(1, 1))

    def total_at(row: Row, site: TileRef) -> KernelValue:
        declare = k.vars_from_here()
        tiles = (space.width + form.size - 1) // form.size if not space.tile.single else 1
        first, end = (0, tiles) if sums_columns else (site.tile, site.tile + 1)
        with k.range(0, math.prod(summed)) as inner, k.range(first, end) as tile:
            item = (*site.item, *unravel(inner, summed))
            here = row.at(TileRef(item, space.columns(k, tile), tile, 0))
            value = _value(here, summand, space.fresh(k, tile) if sums_columns else None)
            if sums_columns:
                value = value.spread(form).across(operator.add)
            total = declare(value.to(F64), 0)
            total.value += value.to(F64)
        return total.value

    with grid.tasks(k, kept) as task, task.items() as item:

        def write(row: Row, counts: bool) -> None:
            with task.sites(item) as site:
                total = total_at(row, site) if counts else k.value(0, F64)
                row.at(site._replace(item=(*site.item, *[0] * len(summed)))).store(out, total)

        _each_position(k, walk, task, item, write)
