"""`dm.QuantizedRows`."""

from __future__ import annotations

from typing import Any

from demitasse.eager import execution
from demitasse.eager.arrays import NumPyArray, as_array
from demitasse.errors import error_context
from demitasse.ir.containers import PackedTable
from demitasse.ir.primitive import ArrayLike
from demitasse.ops.quantize import packing_of
from demitasse.primitives.quantize import dequantizing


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
        return self._packing.bits

    @property
    def shape(self) -> tuple[int, int]:
        """That of the table it stands for."""
        return len(self._bytes), self._packing.width

    def dequantize(self) -> NumPyArray:
        """The whole table as float32."""
        with error_context("QuantizedRows.dequantize"):
            op = dequantizing(len(self._bytes), self._packing)
            return execution.run(op, (self._bytes, None, None, None))[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._bytes, self.bits, self._packing.width)

    def __repr__(self) -> str:
        return f"QuantizedRows(shape={self.shape}, bits={self.bits})"
