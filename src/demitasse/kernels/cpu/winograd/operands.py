"""Where the weights, the patches and the squares lie."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import F32, U64, VectorShape
from demitasse.jit.values import Int, KernelValue, maximum
from demitasse.kernels.cpu.evaluate import evaluate
from demitasse.kernels.cpu.operands import Tile, unravel
from demitasse.kernels.cpu.register_tile import RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.winograd.transforms import Transform, along_both
from demitasse.kernels.formula import Formula


def peak_of(values: Iterable[KernelValue]) -> KernelValue:
    return reduce(maximum, map(abs, values))


class Weights(NamedTuple):
    """Packed weights, and their steps for the panel, the channel and the two taps."""

    pointer: Pointer
    steps: tuple[Int, ...]
    way: Transform

    def tap(self, panel: Int, channel: Int, i: Int, j: Int) -> Pointer:
        places = panel, channel, i, j
        return self.pointer.bytes_on(sum(n * s for n, s in zip(places, self.steps, strict=True)))

    def transform(
        self,
        k: Kernel,
        form: VectorShape,
        panel: Int,
        channel: Int,
        into: Filters,
        peaks: Pointer | None,
    ) -> None:
        """Also raises the `peaks` of the panel's columns to the magnitudes of these weights."""
        with k.range(0, form.size, form.lanes) as column:
            taps = {
                (i, j): self.way.load(self.tap(panel, channel, i, j) + column, form.lanes)
                for i, j in itertools.product(range(3), repeat=2)
            }
            if peaks is not None:
                before = (peaks + column).load(VectorShape(form.lanes))
                (peaks + column).store(maximum(peak_of(taps.values()), before))
            store = partial(_store, self.way, into.pointer + column, into.point_step)
            along_both(self.way.of_weights, 3, lambda i, j: taps[i, j], store)


def _store(way: Transform, first: Pointer, step: Int, i: int, j: int, value: KernelValue) -> None:
    (first + (i * way.patch + j) * step).cast(value.type).store(value)


class Filters(NamedTuple):
    """Transformed weights, as [panel, point, channel, column]."""

    pointer: Pointer
    point_step: Int

    def on(self, elements: Int) -> Filters:
        return self._replace(pointer=self.pointer + elements)


class Prepared(NamedTuple):
    """All the weights, transformed beforehand."""

    filters: Pointer
    #: The largest magnitude among the weights, as [panel, group of channels, column].
    peaks: Pointer
    groups: Partition


class Images(NamedTuple):
    """With consecutive channels. The steps are for the batch, the slice, the row and the column."""

    pointer: Pointer
    steps: tuple[Int, ...]

    def corner(self, place: Sequence[Int]) -> Pointer:
        return self.pointer.bytes_on(sum(i * s for i, s in zip(place, self.steps, strict=True)))

    def pixel(self, corner: Pointer, i: Int, j: Int) -> Pointer:
        return corner.bytes_on(i * self.steps[2] + j * self.steps[3])


class Edges(NamedTuple):
    """The rows and the columns of the input that exist. Any other pixel is read from `zeros`."""

    starts: tuple[Int, Int]
    sizes: tuple[Int, Int]
    zeros: Pointer

    def outside(self, k: Kernel, axis: int, corner: Int, i: Int) -> KernelValue:
        place = k.value(corner - self.starts[axis]) + i
        return place.view(U64) >= k.value(self.sizes[axis], U64)


class InputImages(NamedTuple):
    way: Transform
    vector: Tile
    #: The number of squares on each axis.
    squares: tuple[Int, ...]
    #: From the corner of its padding.
    x: Images
    edges: Edges
    #: The input's channels, the taps across slices, and the bytes between those.
    slices: tuple[Int, Int, Int]
    point_step: Int

    @property
    def rows(self) -> int:
        """Of a band's transformed input: one for each point, and one of the squares' peaks."""
        return self.way.points + 1

    def place(self, square: KernelValue) -> Sequence[Int]:
        """That of a square's first pixel."""
        *outer, down, across = unravel(square, self.squares)
        return *outer, self.way.side * down, self.way.side * across

    def pixel(self, k: Kernel, place: Sequence[Int], tap: Int, i: Int, j: Int) -> Pointer:
        """The channels at one place in a square's patch, in one of its slices."""
        outside = self.edges.outside(k, 0, place[2], i) | self.edges.outside(k, 1, place[3], j)
        corner = self.x.corner(place).bytes_on(tap * self.slices[2])
        return self.x.pixel(corner, i, j).unless(outside, self.edges.zeros)

    def transform(self, k: Kernel, square: KernelValue, row: KernelValue, band: Pointer) -> None:
        """Of floats it notes the peak, from the corner points: each pixel is in one of those."""
        way, form, (channels, taps, _) = self.way, self.vector.form, self.slices
        place, peak = self.place(square), k.var(k.value(0, F32).spread(form))
        with k.range(0, taps) as tap:
            pixels = {
                (i, j): self.pixel(k, place, tap, i, j)
                for i, j in itertools.product(range(way.patch), repeat=2)
            }
            with k.range(0, channels, form.lanes) as channel:
                channel = k.min(channel, channels - form.lanes)
                target = band + (row * taps + tap) * channels + channel

                def load(i: int, j: int) -> KernelValue:
                    return way.load(pixels[i, j] + channel, form.lanes)

                def store(i: int, j: int, value: KernelValue) -> None:
                    _store(way, target, self.point_step, i, j, value)
                    if way.type is F32 and {i, j} <= {0, way.patch - 1}:
                        peak.value = maximum(abs(value), peak.value)

                along_both(way.of_input, way.patch, load, store)
        if way.type is F32:
            band[way.points * self.point_step + row] = peak.value.across(maximum)


class OutputImages(NamedTuple):
    way: Transform
    y: Images
    #: Its height, width and channels.
    sizes: tuple[Int, Int, Int]
    bias: Pointer | None
    finish: Formula | None
    #: The formula's other operands, and whether each has channels.
    extras: tuple[tuple[Images, bool], ...]

    def extent(self, k: Kernel, place: Sequence[Int]) -> list[KernelValue]:
        """The rows and the columns of a square that lie within the result."""
        return [k.min(self.sizes[axis] - place[2 + axis], self.way.side) for axis in (0, 1)]

    def writer(
        self, k: Kernel, tile: RegisterTile, place: Sequence[Int], channel: KernelValue
    ) -> Callable[[Int, Int, KernelValue], None]:
        """Finishes and stores a vector of sums at a row and a column of a square."""
        form = VectorShape(tile.form.lanes)
        mask = replace(tile, form=form).present(k, self.sizes[2] - channel)
        bias = None if self.bias is None else (self.bias + channel).load(form, mask)
        corner = self.y.corner(place) + channel

        def write(i: Int, j: Int, value: KernelValue) -> None:
            value = value if bias is None else value + bias
            if self.finish is not None:
                pixels = [(x.pixel(x.corner(place), i, j), wide) for x, wide in self.extras]
                extras = [
                    (pixel + channel).load(form, mask) if wide else pixel.load()
                    for pixel, wide in pixels
                ]
                value = evaluate(k, self.finish, corner.type, [value, *extras].__getitem__)
            self.y.pixel(corner, i, j).store(value.spread(form), mask)
            self.y.pixel(corner, i, j + self.way.side).prefetch()  # For the next square.

        return write


@contextmanager
def panel_vectors(
    k: Kernel, tile: RegisterTile, result: OutputImages, panel: KernelValue
) -> Iterator[KernelValue]:
    """The first column of each vector in a panel."""
    width = tile.form.size
    with k.range(0, k.min(result.sizes[2] - panel * width, width), tile.form.lanes) as column:
        yield column
