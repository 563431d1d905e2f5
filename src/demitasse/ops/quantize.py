"""Quantizing a table row by row, and back."""

from __future__ import annotations

from demitasse import ir
from demitasse.ir import pin
from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import DType
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ir.spec import Spec
from demitasse.ops.quantized_rows import QuantizedRows, code_bits
from demitasse.ops.registry import op
from demitasse.primitives.quantize import Quantize, dequantizing


@op
def quantize_rows(table: ArrayLike, bits: int = 8) -> QuantizedRows:
    """Quantize each row of a table to codes of 8, 4 or 2 bits.

    >>> dm.quantize_rows([[0.0, 1, 2, 3]], bits=2).dequantize()
    array([[0., 1., 2., 3.]], dtype=float32)

    Codes are evenly spaced from the row's minimum to its maximum. Values must be finite, and
    for 4 and 2 bits the minimum and the step must fit in float16.

    Args:
        table: `[rows, width]`.
        bits: The size of a code.

    Returns:
        `QuantizedRows` with the shape of `table`, which read as float32.
    """
    table, bits = ir.array(table, "table"), code_bits(bits)
    (packed,) = ir.apply(Quantize(bits), (table,))
    rows: QuantizedRows = QuantizedRows._of(packed, Packing(bits, pin(table.shape[1])))
    return rows


def fuse_rows(table: Array, bits: int, is_compact: bool, searches: bool) -> Array:
    """The bytes that Caffe2 makes of a matrix. A search may narrow the range of a row."""
    return ir.apply(Quantize(bits, is_compact, as_caffe2=True, searches=searches), [table])[0]


def unfuse_rows(packed: Array, packing: Packing, dtype: DType) -> Array:
    primitive = dequantizing(packed.shape[0], packing)
    primitive = primitive._replace(out=Spec(primitive.out.shape, dtype))
    return ir.apply(primitive, (packed, None, None, None))[0]
