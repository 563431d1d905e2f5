"""Quantizing a table row by row, and back."""

from __future__ import annotations

from typing import Any

from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.containers import PackedTable, Packing
from demitasse.ir.dtypes import UINT8
from demitasse.ir.primitive import Array, ArrayLike, Front
from demitasse.primitives.quantize import Quantize, dequantizing


def quantize_rows(front: Front, /, table: ArrayLike, bits: int = 8) -> Any:
    """Quantize each row of a 2-D table to codes of 8, 4 or 2 bits, giving `QuantizedRows`.

    >>> dm.quantize_rows([[0.0, 1, 2, 3]], bits=2).dequantize()
    array([[0., 1., 2., 3.]], dtype=float32)

    Codes are evenly spaced from the row's minimum to its maximum. Values must be finite, and
    for 4 and 2 bits the minimum and the step must fit in float16.
    """
    table, bits = front.array(table, "table"), code_bits(bits)
    (packed,) = front.apply(Quantize(bits), (table,))
    return front.packed_table(packed, Packing(bits, table.shape[1]))


def code_bits(bits: Any) -> int:
    if (bits := integer(bits, "bits")) not in (8, 4, 2):
        raise BadValue(f"bits is {bits}, but must be 8, 4 or 2")
    return int(bits)


def packing_of(data: Array, bits: Any, width: Any) -> Packing:
    """The format of packed rows, checked against their bytes. A `width` of None fills them."""
    bits = code_bits(bits)
    if data.dtype != UINT8:
        raise BadType(f"data has dtype {data.dtype}, but must be uint8")
    trailer = Packing(bits, 0).row_bytes
    if len(data.shape) != 2 or data.shape[1] < trailer:
        rule = f"must be 2-D with {trailer} bytes or more a row"
        raise BadValue(f"data has shape {data.shape}, but {rule}")
    full = (data.shape[1] - trailer) * 8 // bits
    packing = Packing(bits, full if width is None else integer(width, "width", 0))
    if packing.row_bytes != data.shape[1]:
        needs = f"needs {packing.row_bytes} bytes a row"
        raise BadValue(f"width is {width}, which {needs}, but data has {data.shape[1]}")
    return packing


def dense_rows(front: Front, data: Any, name: str) -> Array:
    """An array, from one or from quantized rows."""
    if not isinstance(data, PackedTable):
        return front.array(data, name)
    packed = front.integers(data._bytes, name)
    return front.apply(dequantizing(packed.shape[0], data._packing), (packed, None, None, None))[0]
