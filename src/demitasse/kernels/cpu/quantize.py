"""Rows to codes of 8, 4 or 2 bits, each row followed by its scale and its minimum."""

from __future__ import annotations

import math

from demitasse.jit import halves
from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import F16, F32, I32, U8, Form, Type
from demitasse.jit.values import Int, Value, maximum, minimum, where
from demitasse.kernels.cpu.operands import Codes, Columns, Operand, each_run
from demitasse.kernels.cpu.reducers import LARGEST, SMALLEST
from demitasse.kernels.cpu.tasks import Cut


def quantize_rows(
    k: Kernel,
    cut: Cut,
    table: Operand,
    width: Int,
    codes: Codes,
    trailer_type: Type,
    flattens: bool,
    out: Pointer,
    row_bytes: Int,
) -> None:
    """Fails at a row whose scale or minimum cannot be stored."""
    form, top = Form(k.target.lanes(F32)), (1 << codes.bits) - 1
    with k.tasks() as task, k.range(*cut.share(k, task)) as row:

        def load(columns: Columns) -> Value:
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
        low, scale, inverse = (
            _grid8(low, high, flattens) if codes.bits == 8 else _grid(k, low, high, top)
        )
        limit = 65520 if trailer_type is F16 else math.inf
        k.require((abs(low) < limit) & (abs(scale) < limit), row)
        packed = out.bytes_on(row * row_bytes)
        trailer = (packed + (width * codes.bits + 7 >> 3)).cast(trailer_type)
        trailer[0], trailer[1] = scale, low

        def encode(columns: Columns) -> None:
            level = minimum(maximum((load(columns) - low) * inverse, 0), top)
            # The low bits of this sum are the level, rounded to the nearest even.
            _store_codes(k, packed, columns, (level + 2.0**23).view(I32) & top, codes.bits)

        each_run(k, 0, width, form.lanes, encode)


def _grid8(low: Value, high: Value, flattens: bool) -> tuple[Value, Value, Value]:
    span = high - low
    # Caffe2 adds 1e-8 to the span. That gives its bytes, but would flatten a row of tiny values.
    return (
        low,
        span / 255,
        255 / (span + 1e-8 if flattens else where(span < 1e-4, span, span + 1e-8)),
    )


def _grid(k: Kernel, low: Value, high: Value, top: int) -> tuple[Value, Value, Value]:
    """Codes are chosen for the scale and minimum as stored, which is in float16."""

    def stored(x: Value) -> Value:
        return halves.widen(halves.narrow(x, F16, k.target), F16, k.target)

    low = stored(low)
    scale = stored((high - low) / top)
    scale = where(scale == 0, 1, scale)
    return low, scale, 1 / scale


def _store_codes(k: Kernel, packed: Pointer, columns: Columns, codes: Value, bits: int) -> None:
    per_byte, first = 8 // bits, k.value(columns.first)
    while bits < 8 and (lanes := codes.form.lanes) > 1:
        codes = codes.shuffle(range(0, lanes, 2)) | codes.shuffle(range(1, lanes, 2)) << bits
        bits *= 2
    byte = packed + first // per_byte
    if bits < 8:  # The last few columns fill only part of a byte.
        filled = (first % per_byte * (8 // per_byte)).to(I32)
        codes = codes << filled | byte[0].to(I32) & (k.value(1, I32) << filled) - 1
    byte.store(codes.to(U8))
