"""Rows to codes of 8, 4 or 2 bits, each row followed by its scale and its minimum."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from demitasse.jit import halves
from demitasse.jit.builder import Kernel
from demitasse.jit.math import nearest, sqrt
from demitasse.jit.memory import Pointer
from demitasse.jit.types import F16, F32, I32, U8, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, maximum, minimum, where
from demitasse.kernels.cpu.operands import Codes, Columns, Operand, each_run
from demitasse.kernels.cpu.reducers import LARGEST, SMALLEST
from demitasse.kernels.cpu.tasks import Partition


@dataclass(frozen=True)
class Style:
    trailer: Type
    #: Add 1e-8 to every span, as Caffe2 does. That flattens a row of tiny values.
    flattens: bool
    searches: bool


def quantize_rows(
    k: Kernel,
    cut: Partition,
    table: Operand,
    width: Int,
    codes: Codes,
    style: Style,
    out: Pointer,
    row_bytes: Int,
) -> None:
    """Fails at a row whose scale or minimum cannot be stored."""
    form, top = VectorShape(k.target.lanes(F32)), (1 << codes.bits) - 1
    with k.tasks() as task, k.range(*cut.share(k, task)) as row:

        def load(columns: Columns) -> KernelValue:
            value = table.load(table.locate((), [row], columns), columns)
            return value.to(F32).spread(columns.form)

        extremes = [
            (m, k.var(k.value(m.identity(F32), F32).spread(form))) for m in (SMALLEST, LARGEST)
        ]

        def measure(columns: Columns) -> None:
            x = load(columns)
            for monoid, best in extremes:
                best.value = monoid.step(best.value, x if x.form == form else x.across(monoid.step))

        each_run(k, 0, width, form.lanes, measure)
        low, high = (where(k.value(width) > 0, b.value.across(m.step), 0) for m, b in extremes)
        if style.searches:
            low, high = _best_range(k, low, high, lambda a, b: _error(k, load, width, a, b, top))
        low, scale, inverse = (
            _grid8(low, high, style.flattens) if style.trailer is F32 else _grid(k, low, high, top)
        )
        k.require((abs(low) < math.inf) & (abs(scale) < math.inf), row)
        packed = out.bytes_on(row * row_bytes)
        trailer = (packed + (width * codes.bits + 7 >> 3)).cast(style.trailer)
        trailer[0], trailer[1] = scale, low

        def encode(columns: Columns) -> None:
            level = minimum(maximum((load(columns) - low) * inverse, 0), top)
            # The low bits of this sum are the level, rounded to the nearest even.
            _store_codes(k, packed, columns, (level + 2.0**23).view(I32) & top, codes.bits)

        each_run(k, 0, width, form.lanes, encode)


def _grid8(
    low: KernelValue, high: KernelValue, flattens: bool
) -> tuple[KernelValue, KernelValue, KernelValue]:
    span = high - low
    return (
        low,
        span / 255,
        255 / (span + 1e-8 if flattens else where(span < 1e-4, span, span + 1e-8)),
    )


def _grid(
    k: Kernel, low: KernelValue, high: KernelValue, top: int
) -> tuple[KernelValue, KernelValue, KernelValue]:
    """Codes are chosen for the scale and minimum as stored, which is in float16."""

    def stored(x: KernelValue) -> KernelValue:
        return halves.widen(halves.narrow(x, F16, k.target), F16, k.target)

    low = stored(low)
    scale = stored((high - low) / top)
    scale = where(scale == 0, 1, scale)
    return low, scale, 1 / scale


def _error(
    k: Kernel,
    load: Callable[[Columns], KernelValue],
    width: Int,
    low: KernelValue,
    high: KernelValue,
    top: int,
) -> KernelValue:
    """The norm of what a row loses. It adds in one order on every target, as near ties matter."""
    low, scale, inverse = _grid(k, low, high, top)

    def square(columns: Columns) -> KernelValue:
        level = nearest(minimum(maximum(((x := load(columns)) - low) * inverse, 0), top))
        lost = x - (level * scale + low)
        return lost * lost

    form, whole = VectorShape(8), k.value(width) & -8
    lanes = k.var(k.value(0, F32).spread(form))
    with k.range(0, whole, 8) as column:
        lanes.value += square(Columns(form, column))
    total = k.var(sum(map(lanes.value.lane, range(1, 8)), lanes.value.lane(0)))
    with k.range(whole, width) as column:
        total.value += square(Columns(VectorShape(), column))
    return sqrt(total.value)


def _best_range(
    k: Kernel,
    low: KernelValue,
    high: KernelValue,
    error: Callable[[KernelValue, KernelValue], KernelValue],
) -> tuple[KernelValue, KernelValue]:
    """Trim whichever end costs less, a 200th at a time down to 84%, and take the deepest dip."""
    step = (high - low) / 200
    start, stop, here = k.var(low), k.var(high), k.var(error(low, high))
    best = [k.var(each) for each in (low, high, low.like(math.inf))]
    with k.range(0, 200):  # Steps may be too small to move the ends.
        k.leave_if(~(start.value + step * 168 < stop.value))
        left, right = error(start.value + step, stop.value), error(start.value, stop.value - step)
        with k.when((here.value < left) & (here.value < right) & (here.value < best[2].value)):
            for kept, now in zip(best, (start, stop, here), strict=True):
                kept.value = now.value
        start.value = where(left < right, start.value + step, start.value)
        stop.value = where(left < right, stop.value, stop.value - step)
        here.value = where(left < right, left, right)
    return best[0].value, best[1].value


def _store_codes(
    k: Kernel, packed: Pointer, columns: Columns, codes: KernelValue, bits: int
) -> None:
    per_byte, first = 8 // bits, k.value(columns.first)
    while bits < 8 and (lanes := codes.form.lanes) > 1:
        codes = codes.shuffle(range(0, lanes, 2)) | codes.shuffle(range(1, lanes, 2)) << bits
        bits *= 2
    byte = packed + first // per_byte
    if bits < 8:  # The last few columns fill only part of a byte.
        filled = (first % per_byte * (8 // per_byte)).to(I32)
        codes = codes << filled | byte[0].to(I32) & (k.value(1, I32) << filled) - 1
    byte.store(codes.to(U8))
