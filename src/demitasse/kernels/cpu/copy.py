"""Copies between any two layouts and types, and what goes with them."""

from __future__ import annotations

import math

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.shuffles import transposed
from demitasse.jit.types import F64, VectorShape
from demitasse.jit.values import Int
from demitasse.kernels.cpu.operands import Columns, Operand, Space, Tile, each_run, span, unravel
from demitasse.kernels.cpu.tasks import Grid, Partition


def copy_rows(k: Kernel, space: Space, grid: Grid, source: Operand, target: Operand) -> None:
    with grid.tasks(k, space) as task, task.items() as number:
        item = unravel(number, space.batch)
        with k.range(task.start, task.stop) as row, k.range(*task.tile_range) as tile:
            columns = space.columns(k, tile)
            value = source.load(source.locate(item, [row], columns), columns)
            target.store(target.locate(item, [row], columns), columns, value)


def copy_across(
    k: Kernel,
    space: Space,
    grid: Grid,
    source: Operand,
    target: Operand,
    block: Tile,
    places: Pointer | None,
) -> None:
    """For a source whose rows are consecutive elements, into a target whose columns are.

    It moves blocks of `block.lanes` rows and `block.parts` columns, and the grid counts rows in
    blocks. The last block of each axis overlaps the one before. `places`, if given, has the byte
    offset of each row of the target.
    """
    (rows,) = space.rows
    with grid.tasks(k, space) as task, task.items() as number:
        item = unravel(number, space.batch)
        with k.range(task.start, task.stop) as band, k.range(*task.tile_range) as tile:
            row, columns = k.min(band * block.lanes, rows - block.lanes), space.columns(k, tile)
            corner = source.locate(item, [row], columns)
            starts = [corner.bytes_on(span(i, source.column, corner)) for i in range(block.parts)]
            vectors = transposed([start.load(VectorShape(block.lanes)) for start in starts])
            for i, vector in enumerate(vectors):
                if places is None:
                    target.locate(item, [row + i], columns).store(vector)
                else:
                    target.locate(item, [0], columns).bytes_on(places[row + i]).store(vector)


def add_parts(k: Kernel, cut: Partition, parts: Int, data: Pointer) -> None:
    """Add consecutive arrays of `cut.total` elements, in order, into the first."""
    type = F64 if data.type.is_float else data.type

    def add(run: Columns) -> None:
        total = k.var(k.value(0, type).spread(run.form))
        with k.range(0, parts) as part:
            total.value += (data + part * cut.total + run.first).load(run.form).to(type)
        (data + run.first).store(total.value)

    with k.tasks() as task:
        each_run(k, *cut.share(k, task), k.target.lanes(data.type), add)


def check_finite(k: Kernel, cut: Partition, data: Pointer) -> None:
    def check(run: Columns) -> None:
        with k.when((~(abs((data + run.first).load(run.form)) < math.inf)).any(), rarely=True):
            with k.range(run.first, run.first + run.form.size) as i:
                k.require(abs(data[i]) < math.inf, i)

    with k.tasks() as task:
        each_run(k, *cut.share(k, task), 16, check)
