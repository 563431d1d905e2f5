"""Weights of four bits, low bits first. Each block of a row has a scale and a zero point."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.shuffles import interleaved
from demitasse.jit.types import F32, I32, VectorShape
from demitasse.jit.values import Int, KernelValue, fma
from demitasse.kernels.cpu.tasks import Partition

#: How many bytes ahead of their use codes are prefetched.
_AHEAD = 2048


@dataclass(frozen=True)
class Tile:
    #: The bytes that are unpacked at once, which divide those of a block.
    lanes: int
    rows: int
    columns: int


class Weights(NamedTuple):
    """All are row-major."""

    cut: Partition
    blocks: Int
    block_bytes: Int
    codes: Pointer
    scales: Pointer
    zeros: Pointer

    def unpacked(self, block: Int, place: Int, lanes: int) -> tuple[KernelValue, KernelValue]:
        """The weights at even places and at odd ones. Blocks are counted through all rows."""
        codes = (self.codes + (block * self.block_bytes + place)).load(VectorShape(lanes)).to(I32)
        zero, scale = self.zeros[block].to(F32), self.scales[block]
        return ((codes & 15).to(F32) - zero) * scale, ((codes >> 4).to(F32) - zero) * scale


def multiply_few(k: Kernel, w: Weights, tile: Tile, rows: Int, a: Pointer, out: Pointer) -> None:
    """`out = a @ w.T`. In each run of two vectors of `a`, the even places come first."""
    vector, zeros = VectorShape(tile.lanes), k.value(0, F32).spread(VectorShape(tile.lanes))
    with k.tasks() as task, k.range(*w.cut.share(k, task), tile.columns) as first:
        columns = [k.min(first + j, w.cut.total - 1) for j in range(tile.columns)]
        with k.range(0, rows, tile.rows) as top:
            places = [k.min(top + i, rows - 1) for i in range(tile.rows)]
            sums = [[k.var(zeros) for _ in places] for _ in columns]
            with k.range(0, w.blocks) as block:
                for column in columns:
                    (w.codes + ((column * w.blocks + block) * w.block_bytes + _AHEAD)).prefetch()
                with k.range(0, w.block_bytes, tile.lanes) as byte:
                    terms = [
                        a + 2 * ((i * w.blocks + block) * w.block_bytes + byte) for i in places
                    ]
                    for column, totals in zip(columns, sums, strict=True):
                        even, odd = w.unpacked(column * w.blocks + block, byte, tile.lanes)
                        for total, row in zip(totals, terms, strict=True):
                            half = fma(row.load(vector), even, total.value)
                            total.value = fma((row + tile.lanes).load(vector), odd, half)
            for column, totals in zip(columns, sums, strict=True):
                for place, total in zip(places, totals, strict=True):
                    out[place * w.cut.total + column] = total.value.across(operator.add)


def unpack(k: Kernel, w: Weights, tile: Tile, out: Pointer) -> None:
    with k.tasks() as task:
        start, stop = w.cut.share(k, task)
        with k.range(start * w.blocks, stop * w.blocks) as block:
            with k.range(0, w.block_bytes, tile.lanes) as byte:
                both = interleaved(w.unpacked(block, byte, tile.lanes))
                (out + 2 * (block * w.block_bytes + byte)).store(both)
