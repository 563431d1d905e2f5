"""`dm.QuantizedRows`."""

from __future__ import annotations

from typing import Any

from demitasse import ir
from demitasse.errors import BadType, BadValue, error_context
from demitasse.ir.arguments import integer
from demitasse.ir.containers import PackedTable, Packing
from demitasse.ir.dtypes import UINT8, NumPyArray
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ops.registry import op
from demitasse.primitives.quantize import dequantizing
from demitasse.runtime.arrays import as_array


class QuantizedRows(PackedTable):
    """A table quantized row by row, to use as `data` or `table`. It reads as float32.

    `quantize_rows` makes one. The constructor wraps bytes that are packed already, such as a
    memory-mapped file or PyTorch's prepacked weights. It copies them only if the bytes of a
    row are not consecutive.

    Args:
        data: uint8, `[rows, bytes]`. A row is its codes, low bits first, then its scale and its
            minimum: float32 beside 8-bit codes, float16 otherwise. This is Caffe2's fused format.
        bits: 8, 4 or 2.
        width: The number of columns, if the last byte of codes is not full.
    """

    __module__ = "demitasse"
    __slots__ = ()

    def __init__(self, data: ArrayLike, bits: int = 8, width: int | None = None) -> None:
        with error_context("QuantizedRows"):
            data = as_array(data, "data")
            packing = packing_of(data, bits, width)
        # A view of its own, so that no one can change its shape under the packing.
        self._bytes = data.view() if data.strides[1] == 1 else data.copy()
        self._packing = packing

    @property
    def data(self) -> NumPyArray:
        """The packed bytes."""
        view: NumPyArray = self._bytes.view()
        return view

    @property
    def bits(self) -> int:
        """The size of a code."""
        return self._packing.bits

    @property
    def shape(self) -> tuple[int, int]:
        """That of the table it stands for."""
        return len(self._bytes), self._packing.width

    def dequantize(self) -> NumPyArray:
        """The whole table as float32."""
        with error_context("QuantizedRows.dequantize"):
            table: NumPyArray = _dequantized(self)
            return table

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._bytes, self.bits, self._packing.width)

    def __repr__(self) -> str:
        return f"QuantizedRows(shape={self.shape}, bits={self.bits})"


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


def checked_table(data: Array, packing: Packing) -> PackedTable:
    """Quantized rows from bytes and a format that nothing has yet compared."""
    table: PackedTable = PackedTable._of(data, packing_of(data, packing.bits, packing.width))
    return table


def dense_rows(data: Any, name: str) -> Array:
    """An array, from one or from quantized rows."""
    if not isinstance(data, PackedTable):
        return ir.array(data, name)
    packed = ir.integers(data._bytes, name)
    return ir.apply(dequantizing(packed.shape[0], data._packing), (packed, None, None, None))[0]


@op(public=False)
def _dequantized(table: ArrayLike) -> Array:
    return dense_rows(table, "data")
