"""When Winograd's transform pays, and its plan."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from demitasse.ir.geometry import Geometry
from demitasse.jit.dots import PAIRS
from demitasse.jit.sizes import all_positive, exceeds, is_open, maximum, minimum
from demitasse.jit.target import Target
from demitasse.jit.types import BOOL, F32, I16, Type
from demitasse.jit.values import known
from demitasse.kernels.cpu.operands import Tile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.winograd.bands import (
    Winograd,
    convolve_bands,
    transform_inputs,
    transform_weights,
)
from demitasse.kernels.cpu.winograd.operands import (
    Edges,
    Images,
    InputImages,
    OutputImages,
    Prepared,
    Weights,
)
from demitasse.kernels.cpu.winograd.rounding import Marks, Plain, sum_marked
from demitasse.kernels.cpu.winograd.transforms import OfFloats, OfPairs, Transform
from demitasse.plans import gemm
from demitasse.plans.epilogues import Epilogue
from demitasse.plans.plan import TASK_ELEMENTS, Plan
from demitasse.plans.strided import Sizes, Strided, laid_out, padded, writable
from demitasse.plans.windows.margins import margins, windows

#: The squares that share a pass over the weights, if those are transformed beforehand, if they
#: are not, and for integers.
_BAND, _FUSED_BAND, _EXACT_BAND = 24, 36, 144
#: Up to this many bands, each transforms the weights for itself, and they never leave the cache.
_FEW_BANDS = 3
#: Limits on scratch: for transformed weights, and for each thread's input, own or shared.
_MOST_FILTER_BYTES, _MOST_BAND_BYTES, _MOST_SHARED_BYTES = 16 << 20, 3 << 20, 3 << 20
#: Transforming the nine weights between two channels takes as long as so many multiply-adds.
_TRANSFORM_WORK = 260
#: The transforms magnify the error of a sum, so its blocks are short and it may not be very deep.
_CHUNK, _FUSED_CHUNK, _MOST_CHANNELS = 256, 64, 4096


def _squares(way: Transform, geometry: Geometry, sizes: Sizes) -> tuple[int, ...]:
    """Their number on each axis. Without a third spatial axis, there is one slice."""
    *outer, down, across = [axis.count for axis in geometry.axes]
    return sizes["n"], math.prod(outer), -(-down // way.side), -(-across // way.side)


def _fits(target: Target, geometry: Geometry, sizes: Sizes, most_channels: int) -> bool:
    axes, i, o = geometry.axes, sizes["i"], sizes["o"]
    fits = len(axes) > 1 and all(axis[2:5] == (3, 1, 1) for axis in axes[-2:])
    if not fits or axes[0].stride > 1 or sizes["g"] > 1:
        return False
    room = most_channels - i * math.prod(axis.kernel for axis in axes[:-2])
    return all_positive(room + 1, minimum(i, o) + 1 - target.lanes(F32))


def pays(target: Target, type: Type, geometry: Geometry, sizes: Sizes, is_fixed: bool) -> bool:
    if type is not F32 or not _fits(target, geometry, sizes, _MOST_CHANNELS):
        return False
    # In tenths of a multiply-add: the products, then the three transforms.
    i, o, squares = sizes["i"], sizes["o"], math.prod(_squares(OfFloats(), geometry, sizes))
    rows = minimum(*[-(-squares // n) * n for n in ((4, 5, 6) if is_fixed else (6,))])
    cost = OfFloats.points * (rows * (11 * i * o + 200 * (i + o)) + 60 * i * o)
    return cost < 90 * i * o * sizes["n"] * math.prod(axis.count for axis in geometry.axes)


def pays_for_pairs(target: Target, geometry: Geometry, sizes: Sizes, largest_term: int) -> bool:
    """The input's channels count words. No size of image enters, so one packing serves all."""
    return _fits(target, geometry, sizes, 2**31 // (4 * 9 * 2 * largest_term))


def _most_squares_unkept(target: Target) -> int:
    """Up to so many, a model is faster to transform its weights again than to read them so.

    Transformed, they are four times as large, and they come from memory at each run. A byte is
    reckoned at the multiply-adds that a core does meanwhile, if it is given about 8 GB a second.
    """
    byte_work = 4 + target.lanes(F32) // 4
    points = OfFloats.points
    return (points * F32.size * byte_work - _TRANSFORM_WORK) * 10 // (11 * points)


def convolve(
    plan: Plan,
    geometry: Geometry,
    sizes: Sizes,
    x: Strided,
    w: Strided,
    bias: Strided | None,
    y: Strided,
    then: Epilogue | None = None,
    way: Transform = OfFloats(),  # noqa: B008
) -> None:
    """The plain sum then makes again any square of floats that the transforms have spoilt.

    Integers come in words of two channels: int32, or for the weights also int16.
    """
    (*outer, down, across), type, points = geometry.axes, way.type, way.points
    is_exact = isinstance(way, OfPairs)
    # The kernel itself pads the last two axes.
    is_usable = x.holds(type) and x.is_consecutive("i", sizes)
    if not is_usable or margins(geometry._replace(axes=tuple(outer))):
        order = ["g", "n", *geometry.spatial("x"), "i"]
        x = padded(plan, type, order, sizes, x, margins(geometry))
    x = windows(geometry, x)
    # Without a third axis, its labels are for one slice and one tap.
    (k0, k1, k2), spatial = (["", *geometry.spatial(side)][-3:] for side in "ky")
    sizes = {**sizes, "": 1}
    tile = gemm.register_tile(plan.target, type, sizes["o"])
    stored = I16 if w.buffer.type is I16 and is_exact else type
    order, channels = ["g", k1, k2, *[k0] * bool(k0), "i"], sizes[k0] * sizes["i"]
    packed = gemm.pack(plan, stored, sizes, w, "o", order, tile).array
    weights = Weights(packed.buffer, tuple(map(packed.stride, ["panel", "i", k1, k2])), way)
    width, count = tile.form.size, -(-sizes["o"] // tile.form.size)

    row, squares = replace(tile, rows=way.side), _squares(way, geometry, sizes)
    tile = gemm.of_words(plan.target, tile, PAIRS if is_exact else None)
    if is_fixed := plan.is_fixed(packed.buffer):
        tile = replace(tile, rows=gemm.fitted_rows(tile, math.prod(squares)))
    row_tiles = -(-math.prod(squares) // tile.rows)
    filter_bytes, cache = points * width * F32.size, plan.target.l2_bytes
    size = count * channels * filter_bytes
    most = _FEW_BANDS * _FUSED_BAND
    if is_fixed and size <= _MOST_FILTER_BYTES:
        most = _most_squares_unkept(plan.target) * exceeds(size, cache)
    is_fused = is_exact or size > _MOST_FILTER_BYTES or math.prod(squares) <= most
    most = _EXACT_BAND if is_exact else _FUSED_BAND if is_fused else _BAND
    band = minimum(most, _MOST_BAND_BYTES // (points * channels * F32.size))
    # Smaller bands pass over the weights more often, which is still better than idle threads.
    level = -(-row_tiles * count // (plan.threads * (1 if is_fused else 2)))
    band = gemm.evenly(row_tiles, maximum(minimum(band // tile.rows, level), 1)) * tile.rows
    bands = Partition.of(math.prod(squares), band)
    # With few bands the panels are shared out too. The input is then transformed beforehand, or
    # if that would take too much scratch, by each share again.
    room = _MOST_SHARED_BYTES * plan.threads - bands.tasks * band * points * channels * F32.size
    shared = exceeds(minimum(8 * plan.threads - bands.tasks, count - 1, room + 1), 0)
    # Only a model's fixed size gets a kernel for one of the two ways.
    shared = shared if is_open(shared) or not is_fixed else bool(shared)
    most = gemm.evenly(count, maximum(count * bands.tasks // (4 * plan.threads), 2))
    shares = Partition.of(count, most * (1 - shared))
    chunk = min(cache // 2 // filter_bytes, _FUSED_CHUNK << is_exact) if is_fused else _CHUNK
    chunks = Partition.of(channels, gemm.evenly(channels, chunk))

    tile = gemm.unrolled(tile, channels, known(chunks.each)) if is_fixed else tile

    # A line more than each point needs keeps them from falling into the same sets of the cache.
    line = plan.target.cache_line // F32.size
    each = band * channels, band * width, (known(chunks.each) if is_fused else channels) * width
    inputs, sums, terms = (-(-size // line) * line + line for size in each)
    band_inputs = (points + 1) * inputs
    work = plan.private(type, points * (sums + terms * is_fused) + band_inputs * (1 - shared))
    prepared = transformed = None
    if not is_fused:
        ahead = plan.prepack(packed.buffer)
        filters, groups = ahead.scratch(F32, count * points * terms), Partition.of(channels, 32)
        tasks = count * groups.tasks
        prepared = Prepared(filters, ahead.scratch(F32, tasks * width), groups)
        ahead.launch(transform_weights, tasks, tile, weights, prepared, terms)

    def images(array: Strided) -> Images:
        return Images(array.buffer, tuple(map(array.stride, ["n", *spatial])))

    marks = any_marked = None
    if not is_exact:
        any_marked = plan.flag()
        marks = Marks(plan.scratch(BOOL, count * math.prod(squares)), any_marked)
    zeros = plan.constant(type, np.zeros(_MOST_CHANNELS))
    edges = Edges((down.before, across.before), (down.size, across.size), zeros)
    slices = sizes["i"], sizes[k0], x.stride(k0)
    source = InputImages(way, Tile(tile.form.lanes, 1), squares, images(x), edges, slices, inputs)
    if shared is not False:
        transformed = plan.scratch(type, bands.tasks * band_inputs * shared)
        cut = Partition.of(math.prod(squares), TASK_ELEMENTS // (2 * points * channels))
        plan.launch(transform_inputs, cut.tasks * shared, cut, source, band, transformed)
    extras = [] if then is None else then.readable(plan, sizes, "o")
    with writable(plan, None if is_exact else F32, "o", sizes, y) as out:
        result = OutputImages(
            way=way,
            y=images(out),
            sizes=(down.count, across.count, sizes["o"]),
            bias=None if bias is None else laid_out(plan, type, ["o"], sizes, bias).buffer,
            finish=None if then is None else then.formula,
            extras=tuple([(images(extra), "o" in extra.strides) for extra in extras]),
        )
        job = Winograd(
            tile=tile,
            bands=bands,
            panels=shares,
            source=source,
            weights=weights,
            chunks=chunks,
            prepared=prepared,
            pace=-(-width * stored.size * tile.rows // (band * (points // 9 if is_fused else 1)))
            if is_fixed
            else None,
            result=result,
            inputs=transformed,
            is_shared=shared,
            work=work,
            point_steps=(inputs, sums, terms),
            marks=marks,
        )
        plan.launch(convolve_bands, bands.tasks * shares.tasks, job)
        if marks and any_marked:
            cut = Partition.of(math.prod(squares), 8)
            plain = Plain(row, cut, source, weights, result, marks.each)
            with plan.when(any_marked):
                plan.launch(sum_marked, count * cut.tasks, plain)
