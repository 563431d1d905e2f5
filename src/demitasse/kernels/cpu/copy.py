"""Copies between any two layouts and types, and what goes with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.shuffles import interleaved, transposed
from demitasse.jit.types import F64, I64, UNSIGNED, VectorShape
from demitasse.jit.values import Int, KernelValue
from demitasse.kernels.cpu.operands import Columns, Operand, Space, Tile, each_run, span, unravel
from demitasse.kernels.cpu.tasks import Grid, Partition

MOST_JOINED, LONGEST_PERIOD, _SHIFT = 1 << 28, 64, 34


class Carry(NamedTuple):
    """In rows that join several axes, the further bytes that the target moves after each period."""

    period: Int
    #: Exact for `MOST_JOINED` rows and the `LONGEST_PERIOD`.
    reciprocal: Int
    bytes: Int

    @classmethod
    def of(cls, period: int, bytes: int) -> Carry:
        return cls(period, -(-(1 << _SHIFT) // period), bytes)

    def periods(self, row: KernelValue) -> KernelValue:
        return row * self.reciprocal >> _SHIFT


def copy_rows(
    k: Kernel, space: Space, grid: Grid, source: Operand, target: Operand, is_loose: bool
) -> None:
    """`is_loose` rows may be narrower than the tile."""
    with grid.tasks(k, space) as task, task.items() as number:
        item = unravel(number, space.batch)
        with k.range(task.start, task.stop) as row:

            def move(columns: Columns) -> None:
                value = source.load(source.locate(item, [row], columns), columns)
                target.store(target.locate(item, [row], columns), columns, value)

            if is_loose:
                first, stop = (tile * space.tile.lanes for tile in task.tile_range)
                each_run(k, first, k.min(stop, space.width), space.tile.lanes, move)
            else:
                with k.range(*task.tile_range) as tile:
                    move(space.columns(k, tile))


def copy_across(
    k: Kernel,
    space: Space,
    grid: Grid,
    source: Operand,
    target: Operand,
    block: Tile,
    carries: tuple[Carry, ...],
    is_loose: bool,
    is_dense: bool,
) -> None:
    """For a source whose rows are consecutive elements, into a target whose columns are.

    It moves blocks of `block.lanes` rows and `block.parts` columns, and the grid counts rows in
    blocks. The last block of each axis overlaps the one before. If it `is_loose`, there may not be
    one whole block. If it `is_dense`, a block has all the columns, and is one run of the target.
    """
    (rows,) = space.rows
    if carries:  # The offsets of the rows repeat with the longest period, so those are listed.
        places, last = k.stack(I64, LONGEST_PERIOD + block.lanes), carries[-1]
        with k.range(0, last.period + block.lanes) as row:
            further = sum(carry.periods(row) * carry.bytes for carry in carries)
            places[row] = span(row, target.rows[0], target.pointer) + further
        step = places[last.period]

    def store(row: KernelValue, columns: Columns, values: Sequence[KernelValue]) -> None:
        if carries:
            base = target.locate(item, [0], columns).bytes_on(last.periods(row) * step)
            offsets = places + (row - last.periods(row) * last.period)
        for i, value in enumerate(values):
            at = base.bytes_on(offsets[i]) if carries else target.locate(item, [row + i], columns)
            at.store(value)

    with grid.tasks(k, space) as task, task.items() as number:
        item, (first, stop) = unravel(number, space.batch), task.tile_range
        fits = (k.value(rows) >= block.lanes) & (k.value(space.width) >= block.parts)
        with (
            k.when(fits if is_loose else True),
            k.range(task.start, task.stop) as band,
            k.range(first, stop) as tile,
        ):
            row, columns = k.min(band * block.lanes, rows - block.lanes), space.columns(k, tile)
            corner = source.locate(item, [row], columns)
            starts = [corner.bytes_on(span(i, source.column, corner)) for i in range(block.parts)]
            vectors = [start.load(VectorShape(block.lanes)) for start in starts]
            store(row, columns, [interleaved(vectors)] if is_dense else transposed(vectors))
        if is_loose:
            with (
                k.otherwise(),
                k.range(task.start * block.lanes, k.min(task.stop * block.lanes, rows)) as row,
                k.range(first * block.parts, k.min(stop * block.parts, space.width)) as column,
            ):
                columns = Columns(VectorShape(), column)
                store(row, columns, [source.locate(item, [row], columns).load()])


class Planes(NamedTuple):
    """Images with their channels first, and a thread's own copy of a block with them last."""

    pointer: Pointer
    #: From one image, block and channel to the next.
    steps: tuple[Int, ...]
    pixels: Int
    own: Private

    def turn(self, k: Kernel, place: Sequence[Int], channels: Int, lanes: int, back: bool) -> None:
        """`lanes` divides the channels, and there are so many pixels at least."""
        bits = UNSIGNED[self.pointer.type.size]
        block = self.pointer.cast(bits).bytes_on(
            place[0] * self.steps[0] + place[1] * self.steps[1]
        )
        with k.range(0, channels, lanes) as channel, k.range(0, self.pixels, lanes) as pixel:
            pixel = k.min(pixel, self.pixels - lanes)
            first, last = block + pixel, self.own.mine(k).cast(bits) + pixel * channels + channel
            planes = [first.bytes_on((channel + i) * self.steps[2]) for i in range(lanes)]
            pixels = [last + i * channels for i in range(lanes)]
            following = block.bytes_on(self.steps[1]) + channel * self.pixels + pixel * lanes
            for line in range(0, lanes * lanes * bits.size, k.target.cache_line):
                following.bytes_on(line).prefetch(far=True)
            sources, targets = (pixels, planes) if back else (planes, pixels)
            values = transposed([source.load(VectorShape(lanes)) for source in sources])
            for target, value in zip(targets, values, strict=True):
                target.store(value)


def store_reciprocal(k: Kernel, number: Int, out: Pointer) -> None:
    out[0] = 1 / k.value(number).to(F64)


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
