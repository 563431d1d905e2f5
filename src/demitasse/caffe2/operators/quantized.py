"""Half precision and quantized rows

A fused row holds its codes, then its scale and its minimum. The last axis is the row.
For 4 and 2 bits, `engine="GREEDY"` narrows each row's range where that lowers its error.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import column, converted_to, fitted, matrix, with_rank
from demitasse.caffe2.operators.indexing import chosen
from demitasse.caffe2.operators.lengths import vector_of_integers
from demitasse.caffe2.operators.segments import reduce_segments, weights_gradient
from demitasse.caffe2.runtime.backward import Backward, lacks, stops, through
from demitasse.caffe2.runtime.schema import OperatorContext, operator, register
from demitasse.errors import BadType, BadValue
from demitasse.ir.containers import PackedTable, Packing
from demitasse.ir.dtypes import FLOAT32, UINT8, DType, NumPyArray, floating
from demitasse.ir.ragged import HAS_ROWS
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import reduce_axes
from demitasse.ops.elementwise import evaluated, pointwise
from demitasse.ops.movement import check_numerics, check_range, concatenate, full, take
from demitasse.ops.quantize import fuse_rows, unfuse_rows
from demitasse.ops.reductions import segment_reduce

_HALF = np.dtype("float16")


def _half_gradient(backward: Backward) -> None:
    if backward.argument("clip"):
        y, dy = (backward.step("HalfToFloat", blob) for blob in backward.blobs("y dy"))
        backward.step(
            "ClipGradient", y, dy, into=backward.input_gradient(), min=-65504.0, max=65504.0
        )
    else:
        backward.emit("HalfToFloat", "dy", "dx")


@operator("FloatToHalf", gradient=_half_gradient)
def _to_half(x: Value, *, clip: bool = False) -> Any:
    """Round to float16. Values beyond its range become infinite, or with `clip` its largest."""
    return pointwise(lambda x: f.clip(x, -65504, 65504) if clip else x, {"x": x}, _HALF)


@operator("HalfToFloat", gradient=through("FloatToHalf", "dy", inherits=False))
def _to_float(x: Value) -> Any:
    """Widen float16 to float32."""
    return pointwise(lambda x: x, {"x": x}, FLOAT32)


def _packing(rows: Value, bits: int, is_compact: bool = False) -> Packing:
    with_rank(rows, "data", 1)
    if rows.dtype != UINT8:
        raise BadType(f"data has dtype {rows.dtype}, but fused rows are uint8")
    if (codes := rows.shape[-1] - Packing(bits, 0, is_compact).row_bytes) < 0:
        raise BadValue(f"data has shape {rows.shape}, which leaves no room for scale and minimum")
    return Packing(bits, codes * 8 // bits, is_compact)


def _consecutive(rows: Value) -> Value:
    """Kernels read a row's bytes as they lie, and in a model it may be a view with other steps."""
    return rows if rows.strides[-1] == 1 else ir.copy(rows)


def _dequantize(data: Value, bits: int, is_compact: bool, dtype: DType) -> Value:
    packing, rows = _packing(data, bits, is_compact), matrix(data, -1)
    y: Value = unfuse_rows(_consecutive(rows), packing, dtype)
    return ir.reshape(y, (*data.shape[:-1], packing.width))


def _register_conversions(bits: int, is_compact: bool, name: str, dtype: DType) -> None:
    def quantize(x: Value, *, site: OperatorContext) -> Value:
        with_rank(x, "x", 1)
        if x.shape[-1] * bits % 8:
            raise BadValue(f"x has shape {x.shape}, but {bits}-bit codes must fill whole bytes")
        searches = bits < 8 and site.proto.engine == "GREEDY"
        rows: Value = fuse_rows(matrix(x, -1), bits, is_compact, searches)
        return ir.reshape(rows, (*x.shape[:-1], rows.shape[1]))

    def dequantize(data: Value) -> Value:
        return _dequantize(data, bits, is_compact, result)

    result = FLOAT32 if is_compact else dtype  # Whatever its name says, as in Caffe2.
    fused = f"Fused{bits}BitRowwiseQuantized" + "HalfScaleBias" * is_compact
    what = f"rows of {bits}-bit codes with a {Packing(bits, 0, is_compact).trailer.name} scale"
    register(f"{name}To{fused}", quantize, doc=f"From {dtype} to {what}.", gradient=stops)
    register(f"{fused}To{name}", dequantize, doc=f"To {result} from {what}.", gradient=stops)


def _register_fake(bits: int, name: str) -> None:
    def spread(rows: NumPyArray, width: int) -> NumPyArray:
        codes = rows[:, :-4, None] >> np.arange(0, 8, bits, dtype=UINT8) & (2**bits - 1)
        codes = codes.reshape(len(rows), math.prod(codes.shape[1:]))[:, :width]
        return np.hstack([codes, rows[:, -4:].copy().view(_HALF).astype(FLOAT32).view(UINT8)])

    def quantize(x: Value, *, site: OperatorContext) -> Value:
        with_rank(x, "x", 2, 2)
        (count, width), rows = x.shape, fuse_rows(x, bits, False, site.proto.engine == "GREEDY")
        return ir.host(spread, [rows], (count, width + 8), UINT8, sizes=[width])

    doc = f"The values of fused {bits}-bit rows, stored as fused 8-bit rows."
    register(f"{name}ToFused{bits}BitFakeRowwiseQuantized", quantize, doc=doc, gradient=stops)


def _remapped(indices: Value, places: Value) -> Value:
    """The rows of a pruned table. A mapping of just one 0 says that nothing was pruned."""
    vector_of_integers(indices, "indices")
    vector_of_integers(places, "places")
    if places.size != 1:
        return take(places, indices)
    rows: Value = evaluated(lambda i, to: f.where(f.same(to, 0), i, to), indices=indices, to=places)
    return rows


def _register_pruned(bits: int, reducer: str) -> None:
    def definition(data: Value, *others: Value) -> Value:
        *weights, indices, lengths, places = others
        with_rank(data, "data", 2, 2)
        packing, rows = _packing(data, bits), _remapped(indices, places)
        check_range(rows, "places[indices]", data.shape[0], "data" + HAS_ROWS, -1)
        data = data if data.shape[0] else full(ir.constant(0, UINT8), (1, data.shape[1]))
        each = fitted(weights[0], rows.shape, "weights") if weights else ir.constant(1, FLOAT32)
        kept = evaluated(lambda w, row: f.where(f.same(row, -1), 0, w), weights=each, rows=rows)
        rows = evaluated(lambda row: f.maximum(row, 0), rows=rows)
        table = PackedTable._of(_consecutive(data), packing)
        y = reduce_segments("sum", table, weights=kept, indices=rows, lengths=lengths)
        return _averaged(y, lengths) if reducer == "Mean" else y

    register(
        f"SparseLengths{reducer}{bits}BitRowwiseSparse",
        definition,
        inputs=f"data {'weights' * (reducer == 'WeightedSum')} indices lengths places",
        doc=f"`SparseLengths{reducer}` of pruned {bits}-bit rows. A place of -1 stands for zeros.",
        gradient=lacks("weights") if reducer == "WeightedSum" else stops,
    )


def _averaged(sums: Value, lengths: Value) -> Value:
    counts = column(lengths, sums.ndim)
    means: Value = evaluated(lambda y, n: y / f.maximum(n, 1), sums=sums, lengths=counts)
    return means


def _register_bag(bits: int, reducer: str) -> None:
    names = "data " + "weights " * (reducer == "WeightedSum") + "indices lengths"

    def definition(data: Value, *others: Value) -> Value:
        with_rank(data, "data", 2, 2)
        table = PackedTable._of(_consecutive(data), _packing(data, bits))
        named = dict(zip(names.split()[1:], others, strict=True))
        return reduce_segments(reducer.removeprefix("Weighted").lower(), table, **named)

    def of_weights(backward: Backward) -> None:
        rows = backward.step("Gather", *backward.blobs("data indices"))
        weights_gradient(backward, backward.step(f"Fused{bits}BitRowwiseQuantizedToFloat", rows))

    gradient = of_weights if "weights" in names else stops
    doc = f"`SparseLengths{reducer}` of a table of fused {bits}-bit rows."
    name = f"SparseLengths{reducer}Fused{bits}BitRowwise"
    register(name, definition, inputs=names, doc=doc, gradient=gradient)


for _bits, _is_compact in (8, False), (8, True), (4, False), (2, False):
    _register_conversions(_bits, _is_compact, "Float", FLOAT32)
    _register_conversions(_bits, _is_compact, "HalfFloat" if _bits == 8 else "Half", _HALF)
for _pair in itertools.product([8, 4, 2], ["Sum", "Mean", "WeightedSum"]):
    _register_bag(*_pair)
    _register_pruned(*_pair)
for _pair in itertools.product([4, 2], ["Float", "Half"]):
    _register_fake(*_pair)


@operator("GatherFused8BitRowwise", gradient=stops)
def _gather(data: Value, indices: Value) -> Value:
    """Rows of a fused 8-bit table, as float32."""
    with_rank(data, "data", 2, 2)
    return _dequantize(take(data, indices), 8, False, FLOAT32)


@operator("SparseLengthsSumSparseLookup", "ids count kept?", gradient=lacks("weights"))
def _lookup(
    indices: Value, lengths: Value, places: Value, weights: Value | None = None
) -> list[Value]:
    """The indices, lengths and weights of bags in a pruned table, without the pruned rows."""
    rows = _remapped(indices, places)
    mask = pointwise(lambda row: f.where(f.same(row, -1), 0, 1), {"rows": rows}, np.dtype(bool))
    kept, sizes = chosen(mask), segment_reduce(mask, lengths=lengths, dtype=lengths.dtype)
    more = [take(fitted(weights, rows.shape, "weights"), kept)] if weights else []
    return [converted_to(take(rows, kept), indices.dtype), sizes, *more]


# Codes with their scales and minima in a second array


@operator("FloatToRowwiseQuantized8Bits", "codes scale_bias", gradient=lacks("x"))
def _to_codes(x: Value) -> list[Value]:
    """8-bit codes for each item of the first axis, and its scale and minimum."""
    with_rank(x, "x", 1)
    rows = check_numerics(converted_to(matrix(x), FLOAT32))
    low, high = (reduce_axes(rows, end, [1]) for end in ("min", "max"))
    scale = evaluated(
        lambda a, b: f.where(f.greater(b - a, 1e-10), (b - a) / 255, 1), low=low, high=high
    )
    terms = {"x": rows, "low": low, "scale": scale}
    codes = pointwise(
        lambda x, a, s: f.clip(f.floor((x - a) * (1 / s) + 0.5), 0, 255), terms, UINT8
    )
    return [ir.reshape(codes, x.shape), concatenate([scale, low], 1)]


def _scales(codes: Value, scale_bias: Value) -> list[Value]:
    with_rank(codes, "codes", 1)
    if codes.dtype != UINT8:
        raise BadType(f"codes has dtype {codes.dtype}, but must be uint8")
    floating(scale_bias.dtype, "scale_bias")
    return [fitted(scale_bias, (codes.shape[0], 2), "scale_bias").picked(1, n) for n in (0, 1)]


@operator("Rowwise8BitQuantizedToFloat", gradient=lacks("scale_bias"))
def _from_codes(codes: Value, scale_bias: Value) -> Any:
    """`codes * scale + minimum`, as float32."""
    scale, low = (column(x, codes.ndim) for x in _scales(codes, scale_bias))
    return pointwise(lambda x, s, a: x * s + a, {"codes": codes, "s": scale, "a": low}, FLOAT32)


def _register_coded_bag(weighted: str, reducer: str) -> None:
    def definition(codes: Value, *others: Value) -> Value:
        *weights, indices, lengths, scale_bias = others
        vector_of_integers(indices, "indices")
        scales, lows = (take(x, indices) for x in _scales(codes, scale_bias))
        for each in weights:
            w = fitted(each, indices.shape, "weights")
            scales, lows = (evaluated(Formula.__mul__, x=x, weights=w) for x in (scales, lows))
        sums = segment_reduce(
            codes, indices=indices, lengths=lengths, weights=scales, dtype=FLOAT32
        )
        floors = column(segment_reduce(lows, lengths=lengths), codes.ndim)
        y: Value = evaluated(Formula.__add__, sums=sums, floors=floors)
        return _averaged(y, lengths) if reducer == "Mean" else y

    register(
        f"SparseLengths{weighted}{reducer}8BitsRowwise",
        definition,
        inputs=f"codes {'weights' * bool(weighted)} indices lengths scale_bias",
        doc=f"The {(weighted + ' ' + reducer).strip().lower()} of each bag of 8-bit rows.",
        gradient=lacks("weights " * bool(weighted) + "scale_bias"),
    )


for _names in itertools.product(["", "Weighted"], ["Sum", "Mean"]):
    _register_coded_bag(*_names)
