"""Sorting the arguments of a call into arrays, sizes, numbers, and the options that key a cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from demitasse.ir import LIMIT
from demitasse.ir.containers import PackedTable, SortedSegments, SparseGradient, StandIn
from demitasse.runtime.arrays import as_array, as_integers, check_writable
from demitasse.runtime.requests import Request

_PLAIN = frozenset([str, int, bool, type(None)])
#: A longer list is no option of any operator.
_LONGEST = 64


class Kind(Enum):
    """Of a parameter, by its annotation."""

    ARRAY = auto()
    INDICES = auto()
    WRITTEN = auto()
    ARRAY_OR_NUMBER = auto()
    ARRAYS = auto()
    LIST_OF_INDICES = auto()
    SIZE = auto()
    SIZES = auto()
    NUMBER = auto()
    ORDINAL = auto()


KINDS = {
    "ArrayLike": Kind.ARRAY,
    "Table": Kind.ARRAY,
    "Gradient": Kind.ARRAY,
    "Indices": Kind.INDICES,
    "Array": Kind.WRITTEN,
    "ArrayOrNumber": Kind.ARRAY_OR_NUMBER,
    "Sequence[ArrayLike]": Kind.ARRAYS,
    "Sequence[Indices]": Kind.LIST_OF_INDICES,
    "Count": Kind.SIZE,
    "Counts": Kind.SIZES,
    "Margins": Kind.SIZES,
    "float": Kind.NUMBER,
    "Ordinal": Kind.ORDINAL,
}
SINGLE = Kind.ARRAY, Kind.INDICES, Kind.WRITTEN, Kind.ARRAY_OR_NUMBER
LISTED = Kind.ARRAYS, Kind.LIST_OF_INDICES
# A global is quicker to find than an attribute, and every call looks for these.
_NUMPY, _WRITTEN, _SIZE, _NUMBER = np.ndarray, Kind.WRITTEN, Kind.SIZE, Kind.NUMBER


class Traced(Exception):
    """An argument stands for an array in a user's function that is being traced."""


class Arguments(Request):
    """Each has a *part* in the key: its name if it is an array, or else a tuple that starts so."""

    __slots__ = ("given", "is_keyed", "kept", "parts")

    def __init__(
        self, kinds: Mapping[str, Kind], given: Mapping[str, Any], kept: tuple[type, ...] = ()
    ) -> None:
        """Instances of the `kept` types count as arrays just as they are."""
        self.given, self.kept, self.is_keyed = given, kept, True
        self.parts: list[Any] = []
        self.arrays, self.sizes, self.numbers, self.kinds, self.addresses = [], [], [], [], []
        for name, value in given.items():
            kind, form = kinds.get(name), type(value)
            if form is _NUMPY and kind in SINGLE:
                self.arrays.append(value)
                self.parts.append(name)
            elif form in _PLAIN and (kind is None or value is None) and kind is not _WRITTEN:
                self.parts.append((name, form, value))
            elif form is int and kind is _SIZE and 0 <= value < LIMIT:
                self.sizes.append(value)
                self.parts.append((name, _take_size))
            elif form is float and kind is _NUMBER and 0 < abs(value) < math.inf:
                self.numbers.append(value)
                self.parts.append((name, _take_number, float))
            else:
                self.parts.append(self._part(name, kind, value))

    def _part(self, name: str, kind: Kind | None, value: Any) -> Any:
        is_number = type(value) is float or (type(value) is int and kind is not Kind.NUMBER)
        if kind is Kind.NUMBER and isinstance(value, np.floating):
            value, is_number = float(value), True
        if kind is Kind.SIZE and (size := _size(value)) is not None:
            self.sizes.append(size)
            return name, _take_size
        if kind is Kind.SIZES and (form := _form(value, sizes := list[int]())) is not None:
            self.sizes += sizes
            return name, _take_sizes, form
        if is_number and kind in (Kind.NUMBER, Kind.ORDINAL, Kind.ARRAY_OR_NUMBER):
            # 0.0 equals -0.0 and NaN nothing, so no guard could tell them.
            if value and abs(value) < math.inf:
                self.numbers.append(value)
                return name, _take_number, type(value)
        elif isinstance(value, SortedSegments) and name == "segments":
            held = [x for x in (value._offsets, value._order, value._ids) if x is not None]
            self.arrays += held
            self.sizes.append(value._rows)
            return name, _take_segments, len(held), value._ignored
        elif kind in LISTED and isinstance(value, list | tuple):
            self.arrays += [self._array(f"{name}[{n}]", kind, x) for n, x in enumerate(value)]
            return name, _take_list, len(value)
        elif kind is Kind.ARRAY and isinstance(value, PackedTable):
            self.arrays.append(value._bytes)
            return name, _take_table, value._packing
        elif kind is Kind.ARRAY and isinstance(value, SparseGradient):
            self.arrays += value._indices, value._values
            self.sizes += value._shape
            return name, _take_rows, len(value._shape)
        elif kind in SINGLE and not (value is None and name == "out"):
            self.arrays.append(self._array(name, kind, value))
            return name
        return name, *self._exact(value)

    def _array(self, name: str, kind: Kind, value: Any) -> Any:
        if isinstance(value, self.kept):
            return value
        if isinstance(value, StandIn):
            raise Traced(value)
        if kind is Kind.WRITTEN and not self.kept:
            check_writable(value, name)
        is_integral = kind in (Kind.INDICES, Kind.LIST_OF_INDICES)
        return as_integers(value, name) if is_integral else as_array(value, name)

    def _exact(self, value: Any, depth: int = 0) -> tuple[Any, ...]:
        """A key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
        form: Any = type(value)
        if form in _PLAIN or isinstance(value, np.dtype | type):
            return form, value
        if form is float:
            return form, value.hex()
        if isinstance(value, np.generic | np.ndarray) and value.size <= _LONGEST:
            self.is_keyed &= not value.dtype.hasobject
            return form, value.dtype, value.shape, value.tobytes()
        if isinstance(value, tuple | list | range) and depth < 3 and not value[_LONGEST:]:
            return form, *[self._exact(each, depth + 1) for each in value]
        self.is_keyed = False
        return (form,)

    def names(self) -> list[str]:
        """That of each array: a parameter, or an entry such as `arrays[2]`."""
        found = []
        for part in self.parts:
            if type(part) is str:
                found.append(part)
            elif part[1] is _take_list:
                found += [f"{part[0]}[{number}]" for number in range(part[2])]
            else:
                count = {_take_table: 1, _take_rows: 2}.get(part[1], 0)
                found += [part[0]] * (part[2] if part[1] is _take_segments else count)
        return found

    def joined(self, *sorts: Sequence[Any]) -> dict[str, Any]:
        """The same arguments, with other arrays, sizes and numbers."""
        arrays, sizes, numbers = map(iter, sorts)
        found = {}
        for part in self.parts:
            if type(part) is str:
                found[part] = next(arrays)
            elif part[1] in _TAKERS:
                found[part[0]] = part[1](arrays, sizes, numbers, *part[2:])
            else:
                found[part[0]] = self.given[part[0]]
        return found


def _size(value: Any) -> int | None:
    if type(value) is not int:
        if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
            return None
        try:
            value = operator.index(value)
        except TypeError:
            return None
    return value if 0 <= value < LIMIT else None


def _form(value: Any, sizes: list[int], depth: int = 0) -> Any:
    """How some sizes are nested, as tuples with 0 for each. None if any is not a size."""
    if type(value) in (tuple, list) and depth < 2 and not value[_LONGEST:]:
        forms = tuple([_form(each, sizes, depth + 1) for each in value])
        return None if None in forms else forms
    if (size := _size(value)) is None:
        return None
    sizes.append(size)
    return 0


def _take_sizes(arrays: Any, sizes: Iterator[Any], numbers: Any, form: Any) -> Any:
    return next(sizes) if form == 0 else [_take_sizes(arrays, sizes, numbers, x) for x in form]


def _take_size(arrays: Iterator[Any], sizes: Iterator[Any], numbers: Iterator[Any]) -> Any:
    return next(sizes)


def _take_number(arrays: Any, sizes: Any, numbers: Iterator[Any], kind: type) -> Any:
    return next(numbers)


def _take_list(arrays: Iterator[Any], sizes: Any, numbers: Any, count: int) -> Any:
    return [next(arrays) for _ in range(count)]


def _take_table(arrays: Iterator[Any], sizes: Any, numbers: Any, packing: Any) -> Any:
    return PackedTable._of(next(arrays), packing)


def _take_rows(arrays: Iterator[Any], sizes: Iterator[Any], numbers: Any, rank: int) -> Any:
    return SparseGradient._of(next(arrays), next(arrays), [next(sizes) for _ in range(rank)])


def _take_segments(arrays: Any, sizes: Any, numbers: Any, count: int, ignored: bool) -> Any:
    segments, held = SortedSegments(), [next(arrays) for _ in range(count)]
    segments._offsets, segments._order, segments._ids = [*held, None, None][:3]
    segments._rows, segments._ignored = next(sizes), ignored
    return segments


_TAKERS: set[Callable[..., Any]] = {
    _take_sizes,
    *(_take_size, _take_number, _take_list, _take_table, _take_rows, _take_segments),
}
