"""A recurrent layer over a whole sequence. A task keeps one direction's weights in its cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.types import I32, VectorShape
from demitasse.jit.values import Int, KernelValue, where
from demitasse.kernels.cpu.evaluate import evaluate
from demitasse.kernels.cpu.operands import Fixed
from demitasse.kernels.cpu.register_tile import Accumulators, RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula


class Sequences(NamedTuple):
    """An array, with the bytes of a step along each of its axes but the consecutive units."""

    pointer: Pointer
    time: Int
    item: Int
    direction: Int

    def at(self, time: Int, item: Int, direction: Int) -> Pointer:
        offset = time * self.time + item * self.item + direction * self.direction
        return self.pointer.bytes_on(offset)


@dataclass(frozen=True)
class CellTile:
    """As in `Recurrence`. A panel of the weights has each gate's share for the units of `form`."""

    formulas: tuple[Formula, ...]
    gates: int
    form: VectorShape
    tile: RegisterTile


class LayerBuffers(NamedTuple):
    steps: Int
    units: Int
    #: The number of the first direction that goes backward.
    forward: Int
    items: Partition
    #: By direction, panel, unit of the state, gate and unit of the panel.
    weights: Pointer
    shares: Sequences
    active: Sequences | None
    vectors: tuple[Sequences, ...]
    #: They start as the first states, and are updated in place.
    states: tuple[Sequences, ...]
    out: Sequences
    products: Private


def recur(k: Kernel, cell: CellTile, layer: LayerBuffers) -> None:
    units, tile, width = layer.units, cell.tile, cell.form.size
    panels, products = (units + width - 1) // width, layer.products.mine(k)
    columns = width * cell.gates
    single = replace(tile, rows=1, form=VectorShape(tile.form.lanes, columns // tile.form.lanes))
    with k.tasks() as task:
        direction = task // layer.items.shares
        start, stop = layer.items.share(k, task % layer.items.shares)

        def product(item: Int, panel: Int) -> Pointer:
            return products + ((item - start) * panels + panel) * columns

        def multiply(tile: RegisterTile, first: Int, panel: KernelValue) -> None:
            items = [k.min(first + i, stop - 1) for i in range(tile.rows)]
            a = [layer.states[0].at(0, item, direction) for item in items]
            b = layer.weights + (direction * panels + panel) * units * columns
            with k.range(0, columns, tile.form.size) as column:
                totals = Accumulators(k, tile)
                totals.add(a, "next", b + column, Fixed(columns * tile.type.size), units)
                totals.store([product(item, panel) + column for item in items])

        with k.range(0, layer.steps) as turn:
            time = where(direction < layer.forward, turn, layer.steps - 1 - turn)
            with k.range(0, panels) as number:
                # To and fro, so that each step starts with what is still in the nearest cache.
                panel = where((turn & 1) == 0, number, panels - 1 - number)
                with k.range(start, stop, tile.rows) as first:
                    with k.when(stop - first <= tile.rows // 3), k.range(first, stop) as item:
                        multiply(single, item, panel)
                    with k.otherwise():
                        multiply(tile, first, panel)
            with k.range(start, stop) as item, k.range(0, panels) as panel:
                place, first = (time, item, direction), panel * width
                with k.when(first + width <= units):
                    _step(k, cell, layer, place, first, product(item, panel), None)
                with k.otherwise():
                    mask = k.iota(cell.form, I32) < (units - first).to(I32)
                    _step(k, cell, layer, place, first, product(item, panel), mask)


def _step(
    k: Kernel,
    cell: CellTile,
    layer: LayerBuffers,
    place: tuple[Int, Int, Int],
    first: KernelValue,
    products: Pointer,
    mask: KernelValue | None,
) -> None:
    form, type, gates = cell.form, cell.tile.type, range(cell.gates)
    states = [x.at(*place) + first for x in layer.states]
    pointers = [layer.shares.at(*place) + (gate * layer.units + first) for gate in gates]
    pointers += states + [x.at(*place) + first for x in layer.vectors]
    operands = [(products + gate * form.size).load(form) for gate in gates]
    operands += [pointer.load(form, mask) for pointer in pointers]
    known: dict[Formula, KernelValue] = {}
    out = layer.out.at(*place) + first
    with k.when(True if layer.active is None else layer.active.at(*place).load()):
        results = [evaluate(k, x, type, operands.__getitem__, known=known) for x in cell.formulas]
        for pointer, value in zip([out, *states], [results[0], *results], strict=True):
            pointer.store(value.spread(form), mask)
    with k.otherwise():
        out.store(k.value(0, type).spread(form), mask)
