"""The convolution itself: a band of squares is transformed, multiplied and transformed back."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.program import Private
from demitasse.jit.types import F32, I64, VectorShape
from demitasse.jit.values import Int, KernelValue, maximum, minimum, where
from demitasse.kernels.cpu.operands import Fixed, unravel
from demitasse.kernels.cpu.register_tile import Accumulators, RegisterTile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.winograd.operands import (
    Filters,
    InputImages,
    OutputImages,
    Prepared,
    Weights,
    panel_vectors,
)
from demitasse.kernels.cpu.winograd.rounding import Check, Marks
from demitasse.kernels.cpu.winograd.transforms import along_both


class Winograd(NamedTuple):
    """A third spatial axis is not transformed: each of its taps counts as more channels."""

    tile: RegisterTile
    #: The squares of outputs, in bands of whole register tiles.
    bands: Partition
    panels: Partition
    source: InputImages
    weights: Weights
    #: The channels of all those taps, in chunks that are summed apart, and transformed together.
    chunks: Partition
    #: Unless each task transforms its own.
    prepared: Prepared | None
    #: For weights that come from memory, the bytes to prefetch with each term.
    pace: Int | None
    result: OutputImages
    #: If it `is_shared`, the input of all the bands. Otherwise each task transforms its own.
    inputs: Pointer | None
    is_shared: Int
    #: For each point: a panel's products, then if need be a band's input and a chunk's weights.
    work: Private
    #: The elements from one point to the next: in the input, the products and the weights.
    point_steps: tuple[Int, Int, Int]
    #: Unless its sums are exact.
    marks: Marks | None


def transform_weights(
    k: Kernel, tile: RegisterTile, weights: Weights, prepared: Prepared, point_step: Int
) -> None:
    """A task is a group of one panel's channels."""
    groups, width = prepared.groups, tile.form.size
    with k.tasks() as task:
        panel, peaks = task // groups.shares, prepared.peaks + task * width
        filters = Filters(prepared.filters + panel * weights.way.points * point_step, point_step)
        peaks.store(k.value(0, F32).spread(tile.form))
        with k.range(*groups.share(k, task % groups.shares)) as channel:
            weights.transform(k, tile.form, panel, channel, filters.on(channel * width), peaks)


def transform_inputs(
    k: Kernel, cut: Partition, source: InputImages, each: Int, inputs: Pointer
) -> None:
    """The cut counts squares, of which a band has `each`."""
    with k.tasks() as task, k.range(*cut.share(k, task)) as square:
        band = inputs + square // each * source.rows * source.point_step
        source.transform(k, square, square % each, band)


def convolve_bands(k: Kernel, w: Winograd) -> None:
    products, form, width = w.work.mine(k), w.tile.form, w.tile.form.size
    points, peaks = w.source.way.points, k.stack(F32, width) if w.marks else None
    with k.tasks() as task:
        band, share = unravel(task, [w.bands.shares, w.panels.shares])
        start, stop = w.bands.share(k, band)
        inputs, is_own = products + points * w.point_steps[1], k.value(w.is_shared) == 0
        rest = inputs + is_own.to(I64) * w.source.rows * w.point_steps[0]
        if w.is_shared is not True:
            with k.when(is_own), k.range(start, stop) as square:
                w.source.transform(k, square, square - start, inputs)
        if w.inputs is not None:
            inputs = (w.inputs + band * w.source.rows * w.point_steps[0]).unless(is_own, inputs)
        with k.range(*w.panels.share(k, share)) as panel:
            if peaks is not None:
                peaks.store(k.value(0, F32).spread(form))
            if (prepared := w.prepared) is not None and peaks is not None:
                with k.range(0, prepared.groups.shares) as group:
                    found = prepared.peaks + (panel * prepared.groups.shares + group) * width
                    peaks.store(maximum(found.load(form), peaks.load(form)))
            with k.range(0, w.chunks.shares) as chunk:
                first, end = w.chunks.share(k, chunk)
                if prepared is None:
                    filters = rest
                    with k.range(first, end) as channel:
                        into = Filters(filters, w.point_steps[2]).on((channel - first) * width)
                        w.weights.transform(k, form, panel, channel, into, peaks)
                else:
                    filters = prepared.filters + panel * points * w.point_steps[2] + first * width
                arrays = inputs + first, products, filters
                multiply = partial(_multiply_band, k, w, stop - start, panel, first, end, arrays)
                w.tile.fit(k, k.value(w.result.sizes[2] - panel * width), multiply)
            both = None if peaks is None else (inputs + points * w.point_steps[0], peaks)
            _finish_band(k, w, start, stop, panel, products, both)


def _multiply_band(
    k: Kernel,
    w: Winograd,
    squares: KernelValue,
    panel: KernelValue,
    first: KernelValue,
    end: KernelValue,
    arrays: Sequence[Pointer],
    tile: RegisterTile,
) -> None:
    """One chunk of channels, for each point."""
    width = w.tile.form.size
    with k.range(0, w.source.way.points) as point, k.range(0, squares, tile.rows) as top:
        a, c, b = (array + point * step for array, step in zip(arrays, w.point_steps, strict=True))
        a_rows = [a + k.min(top + i, squares - 1) * w.chunks.total for i in range(tile.rows)]
        c_rows, totals = [c + (top + i) * width for i in range(tile.rows)], Accumulators(k, tile)
        ahead = _ahead(w, panel, first, end, point, top // tile.rows, b)
        totals.add(a_rows, "next", b, Fixed(width * tile.type.size), end - first, ahead=ahead)
        with k.when(first > 0):
            totals.add_rows(c_rows)
        totals.store(c_rows)


def _ahead(
    w: Winograd,
    panel: KernelValue,
    first: KernelValue,
    end: KernelValue,
    point: KernelValue,
    tile: KernelValue,
    b: Pointer,
) -> tuple[Pointer, Int] | None:
    """One tile's share of the weights that come next: of a later point, or of the next chunk."""
    if w.pace is None:
        return None
    if w.prepared is not None:
        return (b + 2 * w.point_steps[2]).bytes_on(tile * (end - first) * w.pace), w.pace
    each = w.source.way.points // 9  # So many points share the prefetching of a tap.
    steps, is_last, tap = w.weights.steps, end == w.chunks.total, minimum(point // each, 8)
    chunk = (panel + is_last.to(panel.type)) * steps[0] + where(is_last, 0, end) * steps[1]
    share = (tile * each + point % each) * (end - first) * w.pace
    return w.weights.pointer.bytes_on(
        chunk + tap // 3 * steps[2] + tap % 3 * steps[3] + share
    ), w.pace


def _finish_band(
    k: Kernel,
    w: Winograd,
    start: KernelValue,
    stop: KernelValue,
    panel: KernelValue,
    products: Pointer,
    peaks: tuple[Pointer, Pointer] | None,
) -> None:
    """The peaks are those of the band's patches and of the panel's columns."""
    way, form, width = w.source.way, VectorShape(w.tile.form.lanes), w.tile.form.size
    with k.range(start, stop) as square:
        place = w.source.place(square)
        extent = w.result.extent(k, place)
        check = w.marks and Check(k, w.source, w.weights, place, panel)
        with panel_vectors(k, w.tile, w.result, panel) as column, ExitStack() as checked:
            source, sums, note = products + (square - start) * width + column, {}, None

            def product(i: int, j: int) -> KernelValue:
                return (source + (i * way.patch + j) * w.point_steps[1]).load(form)

            along_both(way.of_products, way.patch, product, lambda *x: sums.update({x[:2]: x[2]}))
            write = w.result.writer(k, w.tile, place, panel * width + column)
            if check and peaks:
                peak = peaks[0][square - start] * (peaks[1] + column).load(form)
                note = checked.enter_context(check.outputs(column, extent, peak, product))
            for (i, j), value in sorted(sums.items()):
                with k.when((i < extent[0]) & (j < extent[1])):
                    write(i, j, way.scaled(value))
                    if note:
                        note(i, j, value)
        if check and w.marks:
            w.marks.each[panel * w.bands.total + square] = check.is_failed.value
            with k.when(check.is_failed.value, rarely=True):
                w.marks.any[0] = 1
