"""What operators need to know of the objects that can stand in place of an array.

`ops/` subclasses these to give them constructors and methods.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from demitasse.ir.values import Value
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

    @classmethod
    def _of(cls, packed: Any, packing: Packing) -> Any:
        """With no check."""
        table = object.__new__(cls)
        table._bytes, table._packing = packed, packing
        return table


class SortedSegments:
    """Segments that are checked already. `_order` and `_ids` are None if the rows are in order."""

    __slots__ = ("_copies", "_ids", "_ignored", "_offsets", "_order", "_rows")
    _rows: int
    _offsets: Any
    _order: Any
    _ids: Any
    #: Some rows are in no segment. Their id is -1.
    _ignored: bool
    #: By device, what a GPU keeps of it.
    _copies: dict[Any, Any]


class Sparse(NamedTuple):
    """A sparse gradient, as a graph gives it."""

    indices: Any
    values: Any
    shape: tuple[int, ...]


class SparseGradient:
    __slots__ = ("_indices", "_shape", "_values")
    _indices: Any
    _values: Any
    _shape: tuple[int, ...]

    @classmethod
    def _of(cls, indices: Any, values: Any, shape: Sequence[int]) -> Any:
        """With no check."""
        rows = object.__new__(cls)
        rows._indices, rows._values, rows._shape = indices, values, tuple(shape)
        return rows


class StandIn:
    """A value of a trace, in the hands of a user's function."""

    __slots__ = ("_tracer", "_value")

    def __init__(self, tracer: Any, value: Any) -> None:
        self._tracer, self._value = tracer, value

    def _value_of(self, array: Any, name: str) -> Value:
        """What stands for any other argument in the same trace."""
        raise NotImplementedError


def map_arrays(function: Callable[[Any], Any], tree: Any, kind: type = Value) -> Any:
    """Over those in tuples, lists, dicts and quantized rows. Anything else stays as it is."""
    if isinstance(tree, dict):
        return {name: map_arrays(function, part, kind) for name, part in tree.items()}
    if isinstance(tree, tuple | list):
        parts = [map_arrays(function, part, kind) for part in tree]
        return parts if isinstance(tree, list) else tuple.__new__(type(tree), parts)
    if isinstance(tree, PackedTable):
        return tree._of(function(tree._bytes), tree._packing)
    return function(tree) if isinstance(tree, kind) else tree


def arrays_in(tree: Any) -> list[Value]:
    found: list[Value] = []
    map_arrays(found.append, tree)
    return found
