"""Products of any size, a register tile at a time.

Neither A nor B has to be a matrix in memory: the rows of A start anywhere, and the depth is a list
of *runs*, each at an offset of its own. So the windows of a convolution are read where they lie.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.values import Int, KernelValue, where
from demitasse.kernels.cpu.evaluate import evaluate_together
from demitasse.kernels.cpu.operands import Stride, span, unravel
from demitasse.kernels.cpu.register_tile import Accumulators, RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula

#: How many terms ahead a task prefetches the B that it packs.
_STAGED_AHEAD = 8
#: How many vectors go through a costly formula side by side. More would not fit in registers.
_CHAINS = 4


class Matrices(NamedTuple):
    """The first of a batch of matrices, and the bytes from one to the next on each batch axis."""

    pointer: Pointer
    batch: tuple[Int, ...]

    def at(self, item: Sequence[Int]) -> Pointer:
        return self.pointer.bytes_on(sum(i * s for i, s in zip(item, self.batch, strict=True)))


class Rows(NamedTuple):
    """The rows of A, C and the extras that have any, in lines of evenly spaced ones."""

    cut: Partition
    per_line: Int
    #: For each line, where it starts in each of those arrays.
    lines: Pointer
    steps: tuple[Int, ...]
    #: For an A beyond the cache, the bytes of each row of the next tile that a panel prefetches.
    ahead: Int | None


class Extra(NamedTuple):
    """An operand of the formula that finishes each sum."""

    matrices: Matrices
    has_rows: bool
    has_columns: bool


class Depth(NamedTuple):
    #: For each run: where it starts in A and in B, and its length.
    runs: Pointer
    #: The runs, in blocks whose share of B stays in cache.
    blocks: Partition
    #: The blocks, in parts that each have a C of their own, `part_step` bytes apart.
    parts: Partition
    part_step: Int
    a_step: Stride
    b_step: Stride
    #: Each term of A is in another cache line, so the lines of later rows are prefetched.
    is_far_apart: bool


class Staging(NamedTuple):
    """Each task packs its own block of B, to where `Depth` and `Panels` look for it."""

    packed: Private
    #: Where each run starts in B itself, and the bytes from one term to the next there.
    starts: Pointer
    step: Int


class Panels(NamedTuple):
    """The columns of B and C, a tile's width at a time."""

    cut: Partition
    columns: Int
    b_step: Int
    #: B may be read to the end of its last tile.
    padded: bool
    #: For a B that comes from memory: the bytes of a panel's block, and how many of the next
    #: block's each tile of rows should prefetch for each term.
    ahead: tuple[Int, Int] | None


class Product(NamedTuple):
    """`C = A @ B`, plus a bias or what C held; then any formula of that and of the extras."""

    tile: RegisterTile
    batch: tuple[Int, ...]
    items: Partition
    rows: Rows
    depth: Depth
    panels: Panels
    a: Matrices
    b: Matrices
    staging: Staging | None
    c: Matrices
    bias: Matrices | None
    bias_along: Literal["rows", "columns"]
    adds: bool
    finish: Formula | None
    extras: tuple[Extra, ...]


def multiply(k: Kernel, p: Product) -> None:
    rows, depth, panels = p.rows, p.depth, p.panels
    with k.tasks() as task:
        cuts = p.items, depth.parts, panels.cut, rows.cut
        numbers = unravel(task, [cut.shares for cut in cuts])
        items, blocks, columns, (start, stop) = map(lambda c, n: c.share(k, n), cuts, numbers)
        with k.range(*items) as number, k.range(*blocks) as block:
            item = unravel(number, p.batch)
            c = p.c.at(item).bytes_on(numbers[1] * depth.part_step)
            corners = [p.a.at(item), c, *(x.matrices.at(item) for x in p.extras if x.has_rows)]
            b = p.b.at(item)
            if p.staging is not None:
                b = _stage(k, p, p.staging, b, block, columns)
            line, place = k.var(start // rows.per_line), k.var(start % rows.per_line)
            with k.range(start, stop, p.tile.rows) as row:
                found: list[list[Pointer]] = [[] for _ in corners]
                for i in range(p.tile.rows):  # Rows past the last repeat it.
                    starts, at = rows.lines + len(corners) * line.value, place.value
                    for n, corner in enumerate(corners):
                        found[n].append(corner.bytes_on(starts[n] + at * rows.steps[n]))
                    at += (row + i + 1 < stop).to(at.type)
                    line.value += (at == rows.per_line).to(at.type)
                    place.value = where(at == rows.per_line, 0, at)
                with k.range(*columns) as panel:
                    is_first, (a_rows, c_rows, *others) = block == blocks[0], found
                    spot = _Spot(
                        item, block, is_first, row, row - start, panel, b, a_rows, c_rows, others
                    )
                    if rows.ahead is not None:
                        _prefetch_rows(k, p, spot, (panel - columns[0]) * rows.ahead, rows.ahead)
                    left = panels.columns - panel * p.tile.form.size
                    p.tile.fit(k, k.value(left), partial(_multiply_tile, k, p, spot))


class _Spot(NamedTuple):
    item: Sequence[Int]
    block: KernelValue
    is_first: KernelValue
    row: KernelValue
    rows_done: KernelValue
    panel: KernelValue
    b: Pointer
    a_rows: Sequence[Pointer]
    c_rows: Sequence[Pointer]
    extra_rows: Sequence[Sequence[Pointer]]


def _stage(
    k: Kernel,
    p: Product,
    staging: Staging,
    b: Pointer,
    block: KernelValue,
    panels: tuple[KernelValue, KernelValue],
) -> Pointer:
    """Pack some panels of a block. Gives where panel 0 would be."""
    width, step = p.tile.form.size, p.panels.b_step
    packed = staging.packed.mine(k).bytes_on(-panels[0] * step)
    with k.range(*p.depth.blocks.share(k, block)) as number:
        run = p.depth.runs + 3 * number
        start = staging.starts[number]
        with k.range(0, run[2]) as term, k.range(*panels) as panel:
            source = b.bytes_on(start + term * staging.step) + panel * width
            target = packed.bytes_on(panel * step + run[1]) + term * width
            left = k.value(p.panels.columns - panel * width)
            for line in range(0, width * b.type.size, k.target.cache_line):
                source.bytes_on(_STAGED_AHEAD * staging.step + line).prefetch(far=True)

            def copy(tile: RegisterTile) -> None:
                target.store(source.load(tile.form, tile.present(k, left)))

            p.tile.fit(k, left, copy)
    return packed


def _prefetch_rows(k: Kernel, p: Product, spot: _Spot, start: KernelValue, count: Int) -> None:
    """From the block's last run, as in a convolution the others were read for earlier rows."""
    run = p.depth.runs + 3 * (p.depth.blocks.share(k, spot.block)[1] - 1)
    onward, stop = (
        run[0] + p.tile.rows * p.rows.steps[0],
        k.min(start + count, run[2] * p.tile.type.size),
    )
    with k.range(start, stop, k.target.cache_line) as place:
        for row in spot.a_rows:
            row.bytes_on(onward + place).prefetch()


def _multiply_tile(k: Kernel, p: Product, spot: _Spot, tile: RegisterTile) -> None:
    depth, column = p.depth, spot.panel * p.tile.form.size
    mask, c_rows = tile.present(k, p.panels.columns - column), [c + column for c in spot.c_rows]
    biases: list[KernelValue] = []
    if p.bias is not None and p.bias_along == "columns":
        biases = [(p.bias.at(spot.item) + column).load(tile.form, mask)] * tile.rows
    elif p.bias is not None:
        rows = [k.min(spot.row + i, p.rows.cut.total - 1) for i in range(tile.rows)]
        biases = [p.bias.at(spot.item)[row] for row in rows]
    totals = Accumulators(k, tile, [where(spot.block == 0, bias, 0) for bias in biases])
    lines = range(0, tile.form.size * tile.type.size, k.target.cache_line)
    for row, line in itertools.product(itertools.chain(spot.c_rows, *spot.extra_rows), lines):
        (row + column).bytes_on(line).prefetch()

    b = spot.b.bytes_on(spot.panel * p.panels.b_step)
    with k.range(*depth.blocks.share(k, spot.block)) as number:
        run, b_mask = depth.runs + 3 * number, None if p.panels.padded else mask
        a = [row.bytes_on(run[0]) for row in spot.a_rows]
        ahead = _ahead(p, spot, b, run)
        if depth.is_far_apart and ahead is None:
            ahead = a[-1].bytes_on(k.target.cache_line), span(1, depth.a_step, a[0])
        totals.add(a, depth.a_step, b.bytes_on(run[1]), depth.b_step, run[2], b_mask, ahead)
    with k.when(True if p.adds else ~spot.is_first):
        totals.add_rows(c_rows, mask)
    if (formula := p.finish) is None:
        totals.store(c_rows, mask)
        return
    with k.when(spot.block + 1 < depth.blocks.shares):
        totals.store(c_rows, mask)
    with k.otherwise():
        extras = _extras(p, spot, lambda row: (row + column).load(tile.form, mask))
        together = max(_CHAINS // tile.form.parts, 1) if formula.is_costly else 1
        for first in range(0, tile.rows, together):
            group = range(first, min(first + together, tile.rows))
            operands = [[totals.row(i), *extras(i)] for i in group]
            values = evaluate_together(k, formula, tile.type, tile.form, operands)
            for i, value in zip(group, values, strict=True):
                c_rows[i].store(value, mask)


def _ahead(p: Product, spot: _Spot, b: Pointer, run: Pointer) -> tuple[Pointer, Int] | None:
    """This tile's share of the same run in the next block, or else in the next task's panels."""
    if p.panels.ahead is None:
        return None
    (block_bytes, pace), is_last = p.panels.ahead, spot.block + 1 == p.depth.blocks.shares
    onward = p.panels.cut.each * p.panels.b_step - spot.block * block_bytes
    share = spot.rows_done // p.tile.rows * pace * run[2]
    return b.bytes_on(run[1] + where(is_last, onward, block_bytes) + share), pace


def _extras(
    p: Product, spot: _Spot, load: Callable[[Pointer], KernelValue]
) -> Callable[[int], list[KernelValue]]:
    """Gives their values for a row of the tile. Those that all rows share are loaded once."""

    def read(extra: Extra, row: Pointer) -> KernelValue:
        return load(row) if extra.has_columns else row.load()

    shared = [read(x, x.matrices.at(spot.item)) for x in p.extras if not x.has_rows]

    def at(number: int) -> list[KernelValue]:
        rows, values = iter(spot.extra_rows), iter(shared)
        return [read(x, next(rows)[number]) if x.has_rows else next(values) for x in p.extras]

    return at
