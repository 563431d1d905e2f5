"""Half precision and quantized rows

A fused row holds its codes, then its scale and its minimum. The last axis is the row.
For 4 and 2 bits, `engine="GREEDY"` narrows each row's range where that lowers its error.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import matrix, with_rank
from demitasse.caffe2.operators.segments import reduce_segments, weights_gradient
from demitasse.caffe2.runtime.backward import Backward, stops, through
from demitasse.caffe2.runtime.schema import OperatorContext, operator, register
from demitasse.errors import BadType, BadValue
from demitasse.ir.containers import PackedTable, Packing
from demitasse.ir.dtypes import FLOAT32, UINT8, DType
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.ops.elementwise import pointwise
from demitasse.ops.movement import take
from demitasse.ops.quantize import fuse_rows, unfuse_rows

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


def _dequantize(data: Value, bits: int, is_compact: bool, dtype: DType) -> Value:
    packing, rows = _packing(data, bits, is_compact), matrix(data, -1)
    y: Value = unfuse_rows(rows, packing, dtype)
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


def _register_bag(bits: int, reducer: str) -> None:
    names = "data " + "weights " * (reducer == "WeightedSum") + "indices lengths"

    def definition(data: Value, *others: Value) -> Value:
        with_rank(data, "data", 2, 2)
        table = PackedTable._of(data, _packing(data, bits))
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


@operator("GatherFused8BitRowwise", gradient=stops)
def _gather(data: Value, indices: Value) -> Value:
    """Rows of a fused 8-bit table, as float32."""
    with_rank(data, "data", 2, 2)
    return _dequantize(take(data, indices), 8, False, FLOAT32)
