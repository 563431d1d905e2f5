"""Keeping each output's error small beside the magnitudes of its own terms.

The transforms mix all the pixels of a patch and all the taps of a kernel, so the largest of those
set the error of all 16 outputs. That is too much for an output whose own terms are far smaller.
Such an output is itself small, so only the small ones need a closer look. A square in which one
fails is marked, and made again by the plain sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.math import sqrt
from demitasse.jit.memory import Pointer
from demitasse.jit.types import BOOL, F32, VectorShape
from demitasse.jit.values import Int, KernelValue, maximum, minimum, where
from demitasse.kernels.cpu.operands import Fixed
from demitasse.kernels.cpu.register_tile import Accumulators, RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.winograd.operands import (
    InputImages,
    OutputImages,
    Weights,
    panel_vectors,
    peak_of,
)
from demitasse.kernels.cpu.winograd.transforms import OfFloats

SIDE = OfFloats.side
#: As shares of a square's scale, of which its errors are at most some 2e-7. An output is in doubt
#: below the first, or below the second if every channel has one so small, as then it is no chance.
#: It stands if the magnitudes of its terms add up to twice that. Each further doubt in a square is
#: less likely to be chance, and needs more, up to the third.
_LONE, _COMMON, _ENOUGH = 2.0**-16, 2.0**-11, 2.0**-9
#: A point that each pixel but the corners' reaches, and each tap that multiplies it.
_SAMPLED = (0, 3), (3, 0), (3, 3), (3, 5), (5, 3)


class Marks(NamedTuple):
    """Which squares must be summed plainly."""

    #: As [panel, square].
    each: Pointer
    any: Pointer


class Check:
    """Of one square's outputs in one panel, a vector of channels at a time."""

    def __init__(
        self,
        k: Kernel,
        source: InputImages,
        weights: Weights,
        place: Sequence[Int],
        panel: KernelValue,
    ) -> None:
        self._k, self._source, self._weights = k, source, weights
        self._place, self._panel, self._form = place, panel, source.vector.form
        self._magnitudes = k.stack(F32, SIDE * SIDE * self._form.lanes)
        self.is_failed = k.var(k.value(False, BOOL))

    @contextmanager
    def outputs(
        self,
        column: KernelValue,
        extent: Sequence[KernelValue],
        peak: KernelValue,
        product: Callable[[int, int], KernelValue],
    ) -> Iterator[Callable[[int, int, KernelValue], None]]:
        """Show it each sum that lies within `extent`.

        `peak` is the patch's times each channel's largest weight. `product` gives a point's sum.
        """
        k, failed, (channels, slices, _) = self._k, self.is_failed, self._source.slices
        least, total = (k.var(k.value(x, F32).spread(self._form)) for x in (math.inf, 0))
        # The channels' errors add up as a random walk does, or else in step, as the sums then show.
        walk = 3 * sqrt(k.value(channels * slices).to(F32)) * peak
        scale = maximum(walk, 8 * peak_of([product(*point) for point in _SAMPLED]))

        sums: dict[tuple[int, int], KernelValue] = {}

        def note(i: int, j: int, value: KernelValue) -> None:
            sums[i, j], size = value, abs(value)
            least.value, total.value = minimum(size, least.value), total.value + size

        yield note
        scale = maximum(scale, 8 * total.value)
        # The transforms spread an infinity or a NaN further than the plain sum.
        failed.value |= (~(scale < math.inf)).any()
        limit = where((least.value > _COMMON * scale).any(), scale.like(_LONE), _COMMON) * scale
        with k.when((least.value < limit).any() & ~failed.value):
            for place, value in sums.items():
                self._magnitude(*place).store(abs(value))
            needed = k.var(2 * limit)
            with k.range(0, extent[0]) as i, k.range(0, extent[1]) as j:
                is_small = self._magnitude(i, j).load(self._form) < limit
                with k.when(is_small.any() & ~failed.value, rarely=True):
                    failed.value = self._falls_short(i, j, column, where(is_small, needed.value, 0))
                    needed.value = minimum(4 * needed.value, _ENOUGH * scale)

    def _magnitude(self, i: Int, j: Int) -> Pointer:
        return self._magnitudes + (i * SIDE + j) * self._form.lanes

    def _falls_short(
        self, i: KernelValue, j: KernelValue, column: KernelValue, needed: KernelValue
    ) -> KernelValue:
        """Whether the magnitudes of an output's terms add up to less than is needed.

        An output that is small by chance shows that within a few terms.
        """
        k, weights, (channels, slices, _) = self._k, self._weights, self._source.slices
        missing, tap = k.var(needed), k.var(0)
        with k.loop():
            k.leave_if((tap.value == 9 * slices) | ~(missing.value > 0).any())
            depth, at = tap.value // 9, (tap.value + 4) % 9  # The centre is seldom padding.
            x = self._source.pixel(k, self._place, depth, i + at // 3, j + at % 3)
            w = weights.tap(self._panel, depth * channels, at // 3, at % 3) + column
            with k.range(0, channels - 3, 4) as first:
                a, b, c, d = (
                    abs(x[n] * w.bytes_on(n * weights.steps[1]).load(self._form))
                    for n in (first, first + 1, first + 2, first + 3)
                )
                missing.value -= (a + b) + (c + d)
                k.leave_if(~(missing.value > 0).any())
            tap.value += 1
        return (missing.value > 0).any()


class Plain(NamedTuple):
    #: It has a row for each output in a row of a square.
    tile: RegisterTile
    squares: Partition
    source: InputImages
    weights: Weights
    result: OutputImages
    marks: Pointer


def sum_marked(k: Kernel, p: Plain) -> None:
    """Make the marked squares again, by the plain sum. A task is some squares of one panel."""
    form, width, (channels, slices, _) = p.tile.form, p.tile.form.size, p.source.slices
    memory = k.stack(F32, SIDE * width)
    sums = [memory + j * width for j in range(SIDE)]
    with k.tasks() as task, k.range(*p.squares.share(k, task % p.squares.shares)) as square:
        panel = task // p.squares.shares
        with k.when(p.marks[panel * p.squares.total + square]):
            place = p.source.place(square)
            rows, columns = p.result.extent(k, place)
            with k.range(0, rows) as i:
                Accumulators(k, p.tile).store(sums)
                with k.range(0, 9 * slices) as tap:
                    depth, down, across = tap // 9, tap // 3 % 3, tap % 3
                    x = [p.source.pixel(k, place, depth, i + down, j + across) for j in range(SIDE)]
                    taps = p.weights.tap(panel, depth * channels, down, across)
                    totals = Accumulators(k, p.tile)
                    totals.add(x, "next", taps, Fixed(width * F32.size), channels)
                    totals.add_rows(sums)
                    totals.store(sums)
                with panel_vectors(k, p.tile, p.result, panel) as column:
                    write = p.result.writer(k, p.tile, place, panel * width + column)
                    with k.range(0, columns) as j:
                        write(i, j, (memory + j * width + column).load(VectorShape(form.lanes)))
