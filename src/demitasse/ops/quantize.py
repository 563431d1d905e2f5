"""Quantizing a table row by row, and back."""

from __future__ import annotations

from typing import Any

from demitasse import ir
from demitasse.ir import pin
from demitasse.ir.containers import Packing
from demitasse.ir.primitive import ArrayLike
from demitasse.ops.quantized_rows import QuantizedRows, code_bits
from demitasse.ops.registry import op
from demitasse.primitives.quantize import Quantize


@op
def quantize_rows(table: ArrayLike, bits: int = 8) -> Any:
    """Quantize each row of a 2-D table to codes of 8, 4 or 2 bits, giving `QuantizedRows`.

    >>> dm.quantize_rows([[0.0, 1, 2, 3]], bits=2).dequantize()
    array([[0., 1., 2., 3.]], dtype=float32)

    Codes are evenly spaced from the row's minimum to its maximum. Values must be finite, and
    for 4 and 2 bits the minimum and the step must fit in float16.
    """
    table, bits = ir.array(table, "table"), code_bits(bits)
    (packed,) = ir.apply(Quantize(bits), (table,))
    return QuantizedRows._of(packed, Packing(bits, pin(table.shape[1])))
