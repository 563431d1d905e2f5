"""Linear quantization. A stored integer less its zero point is a *level*.

A trace remembers where each quantized and dequantized array came from. So levels pass from layer to
layer in float32, in the formulas that finish each product, and the bytes between are never made.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.ir.dtypes import FLOAT32, INT32, UINT8, DType, working
from demitasse.ir.values import Value, alike
from demitasse.kernels import formula as f
from demitasse.ops.axes import reduce_axes, summed
from demitasse.ops.convolution import conv_primitive
from demitasse.ops.elementwise import pointwise
from demitasse.ops.linear import matmul_primitive
from demitasse.primitives.integer_products import IntegerConvolve, IntegerEinsum, quads
from demitasse.primitives.rows import RowFormulas, RowResult

#: Float32 holds any sum of so many products of two levels of bytes.
_EXACT_TERMS = (1 << 24) // 255**2
#: And int32 any sum of so many.
SAFE_TERMS = (1 << 31) // 255**2


class Levels(NamedTuple):
    values: Value
    zero: Value
    #: The integers that they came from, in any shape.
    stored: Value


class _Quantized(dict[int, Levels]):
    """By the slot of the stored integers."""


class _Dequantized(dict[int, tuple[Levels, Value]]):
    """Levels and their scale, by the slot of their product."""


def _mapped(formula: Callable[..., f.Formula], dtype: Any, *inputs: Value) -> Value:
    arrays = {f"input {place}": x for place, x in enumerate(inputs)}
    result: Value = pointwise(formula, arrays, np.dtype(dtype))
    return result


def quantized(steps: Value, zero: Value, limits: tuple[int, int] | None = None) -> Value:
    """`steps` rounded and added to `zero`, within some limits or those of its dtype."""
    low, high = limits or (np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)

    def formula(steps: f.Formula, zero: f.Formula) -> f.Formula:
        return f.round_within(steps, f.term(low) - zero, f.term(high) - zero)

    levels = _mapped(formula, FLOAT32, steps, zero)
    stored = _mapped(f.Formula.__add__, zero.dtype, levels, zero)
    ir.tracer().memo(_Quantized)[stored.slot] = Levels(levels, zero, stored)
    return stored


def fitted(x: Value) -> tuple[Value, Value]:
    """The scale and the zero point by which unsigned bytes just cover 0 and all of `x` but NaN."""
    ends = (
        [x, x]
        if x.size and x.ndim
        else [ir.reshape(x, [1]) if x.size else ir.constant([0], x.dtype)] * 2
    )
    if x.size and x.ndim > 3:  # This suits images in either layout.
        ends = [
            ir.reshape(reduce_axes(x, how, range(2, x.ndim)), x.shape[:2]) for how in ("min", "max")
        ]
    rows = RowFormulas(ends[0].shape, [ends[0].ndim - 1], working(FLOAT32))
    least = rows.at(ends[0])
    sides = -least, least if ends[0] is ends[1] else rows.at(ends[1])
    ends = [*rows.arrays(*[RowResult(rows.max(side), FLOAT32, False) for side in sides])]
    rows = RowFormulas([ends[0].size], [0], working(FLOAT32))
    below, above = (rows.max(f.maximum(rows.at(ir.reshape(y, [y.size])), 0)) for y in ends)
    step = (above + below) / 255
    step = rows.let(f.where(f.same(step, 0), 1, step))
    zero = RowResult(f.round_within(below / step, 0, 255), UINT8, False)
    scale, point = rows.arrays(RowResult(step, FLOAT32, False), zero)
    return ir.reshape(scale, ()), ir.reshape(point, ())


def levels_of(stored: Value, zero: Value) -> Levels:
    known = ir.tracer().memo(_Quantized).get(stored.slot)
    if known and _is_one_number(known.zero, zero):
        return Levels(alike(stored, known.values), zero, stored)
    return Levels(_mapped(f.Formula.__sub__, FLOAT32, stored, zero), zero, stored)


def _is_one_number(a: Value, b: Value) -> bool:
    if a.shape or b.shape:
        return False
    is_fixed = ir.is_fixed(a) and ir.is_fixed(b)
    return bool(ir.read(a) == ir.read(b) if is_fixed else a.elements == b.elements)


def dequantized(levels: Levels, scale: Value, dtype: DType = FLOAT32) -> Value:
    result = _mapped(f.Formula.__mul__, dtype, levels.values, scale)
    if levels.zero.dtype.itemsize == 1 and dtype == scale.dtype == FLOAT32:
        ir.tracer().memo(_Dequantized)[result.slot] = levels, scale
    return result


def _factored(x: Value, axis: int | None = None) -> tuple[Levels, Value] | None:
    """A dequantized array as levels of bytes, and a scale for all or for each place on an axis."""
    if (known := ir.tracer().memo(_Dequantized).get(x.slot)) is None:
        return None
    whole, scale = known
    if (values := x.through(whole.values)) is None:  # The levels may be a view themselves.
        return None
    levels = whole._replace(values=values)
    if not scale.shape:
        return levels, scale
    spread = None if axis is None else x.through(scale.broadcast(whole.values.shape))
    if spread is None or axis is None or not x.size:
        return None
    for other in reversed(range(x.ndim)):
        if other != axis % x.ndim:
            if spread.strides[other] and spread.shape[other] > 1:
                return None
            spread = spread.picked(other, 0)
    return levels, spread


def as_integers(a: Value, b: Value, axis: int) -> tuple[Levels, Levels, Value] | None:
    """Dequantized activations and weights as levels, and the scales of their product's columns.

    The weights have their columns on `axis`: -1 for a matrix, and 0 for a convolution's.
    """
    first, second = _factored(a), _factored(b, axis) if ir.tracer().is_weight(b) else None
    if first is None or second is None:
        return None
    terms = b.shape[-2] if axis == -1 else math.prod(b.shape[1:])
    if terms > SAFE_TERMS:
        return None
    return first[0], second[0], _mapped(f.Formula.__mul__, FLOAT32, first[1], second[1])


def _lowest_byte(a: Levels, b: Levels) -> int | None:
    """If the target multiplies bytes that `b` is known to fit, where those of `a` must start."""
    terms, middle = quads(), np.iinfo(b.zero.dtype).min + 128
    if terms is None or a.zero.shape or not (ir.is_fixed(b.stored) and ir.is_fixed(b.zero)):
        return None
    if (ir.read(b.zero) != middle).any():
        return None
    if terms.is_small:
        stored = ir.read(b.stored)
        if stored.min(initial=middle) < middle - 64 or stored.max(initial=middle) > middle + 64:
            return None
    return int(terms.a.lowest)


def _difference(levels: Value) -> list[Any] | None:
    """The integers that they are the difference of, so that no floats need be made on the way."""
    maker = ir.tracer().makers.get(levels.slot)
    if maker is None or getattr(maker.primitive, "formula", 0) != f.operand(0) - f.operand(1):
        return None
    terms = [alike(levels, x).through(x.broadcast(maker.outputs[0].shape)) for x in maker.inputs]
    return None if None in terms else terms


def _narrowed(b: Levels, dtype: Any, last: int) -> Value:
    """With one axis innermost in memory."""
    order = [*(n for n in range(b.values.ndim) if n != last), last]
    terms = [x.permuted(order) for x in _difference(b.values) or [b.values]]
    narrow = _mapped(lambda x, zero=f.ZERO: x - zero, dtype, *terms)
    return narrow.permuted([order.index(axis) for axis in range(len(order))])


def _shifted(a: Levels, b: Value, column: int, lowest: int) -> tuple[Value, Value, Value]:
    """Levels that fit the target's bytes, the bias that makes up for their shift, and the shift."""
    shift = _mapped(lambda x: x + (lowest - np.iinfo(a.zero.dtype).min), INT32, a.zero)
    shape = [size if axis == column else 1 for axis, size in enumerate(b.shape)]
    sums = ir.reshape(summed(lambda x: x, {"b": b}, shape, INT32), [b.shape[column]])
    bias = _mapped(lambda x, shift: -(x * shift), INT32, sums, shift)
    # Images are copied to be padded anyway, so they may stay floats, which a product can finish.
    dtype = FLOAT32 if b.ndim > 2 else np.int8 if lowest else UINT8
    if (
        dtype == FLOAT32
        and ir.is_fixed(a.zero)
        and ir.read(a.zero) == np.iinfo(a.zero.dtype).min - lowest
    ):
        return a.values, bias, shift
    return _mapped(f.Formula.__add__, dtype, a.values, shift), bias, shift


def matmul(a: Levels, b: Levels, dtype: DType = FLOAT32) -> Value:
    """Of the levels of bytes. The sums are exact in int32, and `dtype` is that or float32."""
    plain = matmul_primitive(a.values.shape, b.values.shape, FLOAT32, FLOAT32)
    plain.shapes([a.values, b.values])
    lowest = _lowest_byte(a, b) if b.values.ndim == 2 else None
    inputs = [a.values, _narrowed(b, np.int16 if lowest is None else np.int8, plain.b.index("k"))]
    if lowest is not None:
        shifted, bias, _ = _shifted(a, inputs[1], 1, lowest)
        inputs = [shifted, inputs[1], bias]
    result: Value = ir.apply(IntegerEinsum(*plain._replace(dtype=dtype)), inputs)[0]
    return result


def conv(
    x: Levels, w: Levels, dtype: DType = FLOAT32, is_last: bool = False, **options: Any
) -> Value:
    """As `matmul`. The options are those of `dm.conv`, but that `is_last` places the channels."""
    rank = x.values.ndim
    first = x.values.permuted([0, rank - 1, *range(1, rank - 1)]) if is_last else x.values
    plain = conv_primitive(first, w.values, **options)
    plain = plain._replace(geometry=plain.geometry._replace(channels_last=is_last))
    if plain.counts[2] == 1 and math.prod(w.values.shape[2:]) <= _EXACT_TERMS:  # Depthwise.
        (sums,) = ir.apply(plain._replace(may_transform=False), [x.values, w.values, None])
        return sums if dtype == FLOAT32 else _mapped(lambda x: x, dtype, sums)
    lowest = _lowest_byte(x, w)
    inputs: Sequence[Any] = x.values, _narrowed(w, np.int16 if lowest is None else np.int8, 1), None
    if lowest is not None:
        shifted, bias, shift = _shifted(x, inputs[1], 0, lowest)
        inputs = shifted, inputs[1], bias, ir.reshape(shift, (1,) * shifted.ndim)
    result: Value = ir.apply(IntegerConvolve(*plain._replace(dtype=dtype)), inputs)[0]
    return result


def as_floats(sums: Value) -> Value | None:
    """Those of one of these products, as it can give them itself."""
    maker = ir.tracer().makers.get(sums.slot)
    if maker is None or not isinstance(maker.primitive, IntegerEinsum | IntegerConvolve):
        return None
    return alike(sums, ir.apply(maker.primitive._replace(dtype=FLOAT32), maker.inputs)[0])
