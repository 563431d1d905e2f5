"""Products of any size, a register tile at a time.

Neither A nor B has to be a matrix in memory: the rows of A start anywhere, and the depth is a list
of *runs*, each at an offset of its own. So the windows of a convolution are read where they lie.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.types import I64
from demitasse.jit.values import Int, KernelValue, where
from demitasse.kernels.cpu.evaluate import evaluate_together
from demitasse.kernels.cpu.operands import Stride, span, unravel
from demitasse.kernels.cpu.register_tile import Accumulators, RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula

#: The most terms, and so the most runs, in a block.
MOST_TERMS = 640
#: How many terms ahead a task prefetches the B that it packs.
_STAGED_AHEAD = 8
#: How many vectors go through a costly formula side by side. More would not fit in registers.
_CHAINS = 4
#: The words that describe a run.
_RUN = 4


class Matrices(NamedTuple):
    """The first of a batch of matrices, and the bytes from one to the next on each batch axis."""

    pointer: Pointer
    batch: tuple[Int, ...]

    def at(self, item: Sequence[Int]) -> Pointer:
        return self.pointer.bytes_on(sum(i * s for i, s in zip(item, self.batch, strict=True)))


class Nest(NamedTuple):
    """Some axes, the outermost first, and for each of some arrays the bytes of a step on each."""

    sizes: tuple[Int, ...]
    steps: tuple[tuple[Int, ...], ...]

    @classmethod
    def of(cls, sizes: Sequence[int], steps: Sequence[Sequence[int]]) -> Nest:
        return cls(tuple(sizes), tuple(map(tuple, steps)))


class _Odometer:
    """Goes through a nest in row-major order, and divides only to find where it starts."""

    def __init__(self, k: Kernel, nest: Nest, first: KernelValue) -> None:
        self._nest, self.places = nest, [*map(k.var, unravel(first, nest.sizes))]

    def offsets(self) -> list[Int]:
        places = [place.value for place in self.places]
        return [sum(map(operator.mul, places, steps)) for steps in self._nest.steps]

    def advance(self, carry: KernelValue) -> None:
        """By 1 or 0."""
        for place, size in zip(self.places[:0:-1], self._nest.sizes[:0:-1], strict=True):
            at = place.value + carry
            place.value, carry = where(at == size, 0, at), (at == size).to(I64)
        self.places[0].value += carry


class Rows(NamedTuple):
    cut: Partition
    #: Of A, C and the extras that have rows.
    nest: Nest
    #: The bytes of each row of the next tile that a panel prefetches: 0 for an A in the cache.
    ahead: Int | None


class Extra(NamedTuple):
    """An operand of the formula that finishes each sum."""

    matrices: Matrices
    has_rows: bool
    has_columns: bool


class Depth(NamedTuple):
    #: Where the runs start in A and in B. The last axis counts the `pieces`.
    runs: Nest
    #: The terms that are evenly spaced, a run to each share.
    pieces: Partition
    #: The runs, in blocks whose share of B stays in cache.
    blocks: Partition
    #: The blocks, in parts that each have a C of their own, `part_step` bytes apart.
    parts: Partition
    part_step: Int
    a_step: Stride
    b_step: Stride
    #: Each term of A is in another cache line, so the lines of later rows are prefetched.
    is_far_apart: bool


class PrivatePanels(NamedTuple):
    """Each task packs its own block of B, to where `Depth` and `Panels` look for it."""

    packed: Private
    #: The bytes from one term to the next in B itself.
    step: Int


class Panels(NamedTuple):
    """The columns of B and C, a tile's width at a time."""

    cut: Partition
    columns: Int
    b_step: Int
    #: B may be read to the end of its last tile.
    padded: bool
    #: For a B that comes from memory: the bytes of a panel's block, and how many of the next
    #: block's each tile of rows should prefetch for each term, which may be 0.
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
    staging: PrivatePanels | None
    c: Matrices
    bias: Matrices | None
    bias_along: Literal["rows", "columns"]
    adds: bool
    finish: Formula | None
    extras: tuple[Extra, ...]


def multiply(k: Kernel, p: Product) -> None:
    rows, depth, panels, height = p.rows, p.depth, p.panels, p.tile.rows
    table, listed = k.stack(I64, _RUN * MOST_TERMS), k.var(-1)
    offsets = k.stack(I64, len(rows.nest.steps) * height)
    with k.tasks() as task:
        cuts = p.items, depth.parts, panels.cut, rows.cut
        numbers = unravel(task, [cut.shares for cut in cuts])
        items, blocks, columns, (start, stop) = map(lambda c, n: c.share(k, n), cuts, numbers)
        with k.range(*items) as number, k.range(*blocks) as block:
            first, end = depth.blocks.share(k, block)
            runs = _Runs(table, end - first)
            with k.when(block != listed.value):
                _list_runs(k, p, runs, first)
                listed.value = block
            item = unravel(number, p.batch)
            c = p.c.at(item).bytes_on(numbers[1] * depth.part_step)
            corners = [p.a.at(item), c, *(x.matrices.at(item) for x in p.extras if x.has_rows)]
            b = p.b.at(item)
            if p.staging is not None:
                b = _stage(k, p, p.staging, b, runs, columns)
            odometer = _Odometer(k, rows.nest, start)
            with k.range(start, stop, height) as row:
                with k.range(0, height) as i:
                    for n, offset in enumerate(odometer.offsets()):
                        offsets[n * height + i] = offset
                    odometer.advance((row + i + 1 < stop).to(I64))  # Rows past the last repeat it.
                found = [
                    [corner.bytes_on(offsets[n * height + i]) for i in range(height)]
                    for n, corner in enumerate(corners)
                ]
                with k.range(*columns) as panel:
                    is_first = block == blocks[0]
                    spot = _Spot(item, block, runs, is_first, row, row - start, panel, b, found)
                    if rows.ahead is not None:
                        _prefetch_rows(k, p, spot, (panel - columns[0]) * rows.ahead, rows.ahead)
                    left = panels.columns - panel * p.tile.form.size
                    p.tile.fit(k, k.value(left), partial(_multiply_tile, k, p, spot))


def multiply_words(k: Kernel, p: Product) -> None:
    """For a tile that has `terms`."""
    multiply(k, p)


multiply_words.uses_dots = True  # type: ignore[attr-defined]


class _Runs(NamedTuple):
    """For each of a block's: its start in A and in B, its length, and its start before staging."""

    table: Pointer
    count: KernelValue  # type: ignore[assignment]

    def at(self, number: Int) -> Pointer:
        return self.table + _RUN * number


class _Spot(NamedTuple):
    item: Sequence[Int]
    block: KernelValue
    runs: _Runs
    is_first: KernelValue
    row: KernelValue
    rows_done: KernelValue
    panel: KernelValue
    b: Pointer
    #: Those of the tile in A, in C, and in each extra that has rows.
    rows: Sequence[Sequence[Pointer]]


def _list_runs(k: Kernel, p: Product, runs: _Runs, first: KernelValue) -> None:
    odometer, terms = _Odometer(k, p.depth.runs, first), k.var(0)
    with k.range(0, runs.count) as number:
        run, (a, b) = runs.at(number), odometer.offsets()
        start, stop = p.depth.pieces.share(k, odometer.places[-1].value)
        run[0], run[1], run[2] = a, b, stop - start
        if p.staging is not None:
            run[1], run[3] = span(terms.value, p.depth.b_step, p.b.pointer), b
            terms.value += stop - start
        odometer.advance(k.value(1))


def _stage(
    k: Kernel,
    p: Product,
    staging: PrivatePanels,
    b: Pointer,
    runs: _Runs,
    panels: tuple[KernelValue, KernelValue],
) -> Pointer:
    """Pack some panels of a block. Gives where panel 0 would be."""
    width, step = p.tile.form.size, p.panels.b_step
    packed = staging.packed.mine(k).bytes_on(-panels[0] * step)
    with k.range(0, runs.count) as number:
        run = runs.at(number)
        start = run[3]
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
    with k.when(k.value(count) > 0):
        run = spot.runs.at(spot.runs.count - 1)
        onward = run[0] + p.tile.rows * p.rows.nest.steps[0][-1]
        stop = k.min(start + count, run[2] * p.tile.type.size)
        with k.range(start, stop, k.target.cache_line) as place:
            for row in spot.rows[0]:
                row.bytes_on(onward + place).prefetch()


def _multiply_tile(k: Kernel, p: Product, spot: _Spot, tile: RegisterTile) -> None:
    depth, column = p.depth, spot.panel * p.tile.form.size
    mask, c_rows = tile.present(k, p.panels.columns - column), [c + column for c in spot.rows[1]]
    biases: list[KernelValue] = []
    if p.bias is not None and p.bias_along == "columns":
        biases = [(p.bias.at(spot.item) + column).load(tile.form, mask)] * tile.rows
    elif p.bias is not None:
        rows = [k.min(spot.row + i, p.rows.cut.total - 1) for i in range(tile.rows)]
        biases = [p.bias.at(spot.item)[row] for row in rows]
    totals = Accumulators(k, tile, [where(spot.block == 0, bias, 0) for bias in biases])
    lines = range(0, tile.form.size * tile.type.size, k.target.cache_line)
    for row, line in itertools.product(itertools.chain(*spot.rows[1:]), lines):
        (row + column).bytes_on(line).prefetch()

    b = spot.b.bytes_on(spot.panel * p.panels.b_step)
    with k.range(0, spot.runs.count) as number:
        run, b_mask = spot.runs.at(number), None if p.panels.padded else mask
        a = [row.bytes_on(run[0]) for row in spot.rows[0]]
        ahead = _ahead(p, spot, b, run)
        if depth.is_far_apart and ahead is None:
            ahead = a[-1].bytes_on(k.target.cache_line), span(1, depth.a_step, a[0])
        totals.add(a, depth.a_step, b.bytes_on(run[1]), depth.b_step, run[2], b_mask, ahead)
    sums = [row.cast(tile.type) for row in c_rows]  # Integers wait in a C of floats as bits.
    with k.when(True if p.adds else ~spot.is_first):
        totals.add_rows(sums, mask)
    if (formula := p.finish) is None:
        totals.store(sums, mask)
        return
    with k.when(spot.block + 1 < depth.blocks.shares):
        totals.store(sums, mask)
    with k.otherwise():
        extras = _extras(p, spot, lambda row: (row + column).load(tile.form, mask))
        together = max(_CHAINS // tile.form.parts, 1) if formula.is_costly else 1
        for first in range(0, tile.rows, together):
            group = range(first, min(first + together, tile.rows))
            operands = [[totals.row(i), *extras(i)] for i in group]
            values = evaluate_together(k, formula, p.c.pointer.type, tile.form, operands)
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
        rows, values = iter(spot.rows[2:]), iter(shared)
        return [read(x, next(rows)[number]) if x.has_rows else next(values) for x in p.extras]

    return at
