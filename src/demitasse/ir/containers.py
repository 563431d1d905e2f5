"""What operators need to know of the objects that can stand in place of an array.

A front subclasses these to give them constructors and methods for its own arrays.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from demitasse.jit.types import F16, F32, Type


class Packing(NamedTuple):
    """The format of quantized rows: codes, low bits first, then a scale and a minimum."""

    bits: int
    width: int
    #: Scale and minimum are float16, as they always are beside codes of under 8 bits.
    is_compact: bool = False

    @property
    def trailer(self) -> Type:
        return F32 if self.bits == 8 and not self.is_compact else F16

    @property
    def code_bytes(self) -> int:
        return -(-self.width * self.bits // 8)

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + 2 * self.trailer.size


class PackedTable:
    __slots__ = ("_bytes", "_packing")
    _bytes: Any
    _packing: Packing


class SortedSegments:
    """Segments that are checked already. `_order` and `_ids` are None if the rows are in order."""

    __slots__ = ("_copies", "_ids", "_ignored", "_offsets", "_order", "_rows")
    _rows: int
    _offsets: Any
    _order: Any
    _ids: Any
    #: Some rows are in no segment. Their id is -1.
    _ignored: bool
    #: By device, what a GPU's front keeps of it.
    _copies: dict[Any, Any]


class SparseGradient:
    __slots__ = ("_indices", "_shape", "_values")
    _indices: Any
    _values: Any
    _shape: tuple[int, ...]
