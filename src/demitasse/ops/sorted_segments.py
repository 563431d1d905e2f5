"""`dm.Segments`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from demitasse import ir
from demitasse.errors import BadType, BadValue, error_context
from demitasse.ir.arguments import integer
from demitasse.ir.containers import SortedSegments
from demitasse.ir.dtypes import NumPyArray, counting, dtype_of, require_integers
from demitasse.ir.primitive import Array, ArrayLike, Count, Indices
from demitasse.ir.ragged import Grouping, Kind, Ragged
from demitasse.ops.grouping import group
from demitasse.ops.registry import op
from demitasse.primitives.segments.sorting import CountRows, LabelRows, MakeOffsets, SortIds
from demitasse.runtime.arrays import as_integers

#: A binding adds a function that gives `Segments` for an array whose values it cannot read yet.
DEFERRALS: list[Callable[..., Segments | None]] = []


class Segments(SortedSegments):
    """Segments that are checked and sorted once, to pass as `segments=` in many calls.

    It is immutable and picklable, and keeps its own copy of what it was made from.
    """

    __module__ = "demitasse"
    __slots__ = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise BadType("Segments: use from_lengths, from_offsets, from_starts or from_ids")

    @classmethod
    def from_lengths(cls, lengths: ArrayLike) -> Segments:
        """From the number of rows in each segment."""
        if (later := _deferred("lengths", lengths)) is not None:
            return later
        with error_context("Segments.from_lengths"):
            return cls._in_order("lengths", _integers(lengths, "lengths"))

    @classmethod
    def from_offsets(cls, offsets: ArrayLike) -> Segments:
        """From where each segment starts, and then the number of rows."""
        if (later := _deferred("offsets", offsets)) is not None:
            return later
        with error_context("Segments.from_offsets"):
            return cls._in_order("offsets", _integers(offsets, "offsets"))

    @classmethod
    def from_starts(cls, starts: ArrayLike, total: int) -> Segments:
        """From where each segment starts, as PyTorch's `offsets`, and the number of rows."""
        if (later := _deferred("starts", starts, total=total)) is not None:
            return later
        with error_context("Segments.from_starts"):
            starts, total = _integers(starts, "starts"), integer(total, "total", 0)
            require_integers(starts.dtype, "starts")
            if starts.ndim != 1:
                raise BadValue(f"starts has shape {starts.shape}, but must be 1-D")
            if len(starts) == 0 and total:
                raise BadValue(f"total is {total}, but starts is empty and so holds no rows")
            if len(starts) and starts[0] != 0:
                raise BadValue(f"starts[0] is {starts[0]}, but must be 0")
            if (falls := starts[1:] < starts[:-1]).any():
                i = int(falls.argmax()) + 1
                rule = f"starts[{i - 1}] is {starts[i - 1]} and starts cannot fall"
                raise BadValue(f"starts[{i}] is {starts[i]}, but {rule}")
            if len(starts) and int(starts[-1]) > total:
                raise BadValue(f"starts[{len(starts) - 1}] is {starts[-1]}, but total is {total}")
            return cls._in_order("offsets", np.append(starts.astype(np.int64), total))

    @classmethod
    def from_ids(
        cls, ids: ArrayLike, num_segments: int | None = None, *, ignore_id: int | None = None
    ) -> Segments:
        """From the segment of each row, in any order. Rows with `ignore_id` are in none."""
        if (
            later := _deferred("ids", ids, num_segments=num_segments, ignore_id=ignore_id)
        ) is not None:
            return later
        with error_context("Segments.from_ids"):
            given = _integers(ids, "ids").copy()
            offsets, order = _sorted(given, num_segments, ignore_id)
        skipped = order[offsets[-1] :]
        if not len(skipped) and (given[1:] >= given[:-1]).all():
            return cls._of(len(given), offsets)
        own = given.astype(dtype_of(counting(len(offsets) - 1)), copy=False)
        own[skipped] = -1
        return cls._of(len(given), offsets, order, own)

    @classmethod
    def _in_order(cls, kind: Kind, bounds: NumPyArray) -> Segments:
        return cls._of(*_offsets(kind, bounds))

    @classmethod
    def _of(cls, rows: int, offsets: NumPyArray, order: Any = None, ids: Any = None) -> Segments:
        self = object.__new__(cls)
        fields = {"_rows": rows, "_offsets": offsets, "_order": order, "_ids": ids, "_copies": {}}
        for name, value in {**fields, "_ignored": bool(offsets[-1] < rows)}.items():
            object.__setattr__(self, name, value)
        return self

    @property
    def num_segments(self) -> int:
        """Empty ones included."""
        return len(self._offsets) - 1

    @property
    def num_rows(self) -> int:
        """The number of rows that it describes, ignored ones included."""
        return self._rows

    @property
    def lengths(self) -> NumPyArray:
        """The number of rows in each segment, as a new array."""
        return np.array(np.diff(self._offsets), np.int64)

    @property
    def ids(self) -> NumPyArray:
        """The segment of each row, or -1 for an ignored one, as a new array."""
        ids = self._ids
        if ids is None:
            with error_context("Segments.ids"):
                ids = _labels(self)
        return np.array(ids, np.int64)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("Segments is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("Segments is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle is a call of a public constructor, so it is checked again when it is read."""
        if self._order is None:
            return type(self).from_offsets, (self._offsets.copy(),)
        return partial(type(self).from_ids, ignore_id=-1), (self._ids.copy(), self.num_segments)

    def __repr__(self) -> str:
        return f"Segments(num_segments={self.num_segments}, num_rows={self.num_rows})"


def _deferred(kind: str, array: Any, **options: Any) -> Segments | None:
    for defer in DEFERRALS:
        if (found := defer(kind, array, **options)) is not None:
            return found
    return None


def _integers(value: Any, name: str) -> NumPyArray:
    """It keeps a copy in the CPU's memory anyway, so a CUDA tensor will do."""
    return as_integers(value.cpu() if getattr(value, "is_cuda", False) else value, name)


@op(public=False)
def _sorted(ids: Indices, num_segments: Count | None, ignore_id: int | None) -> Sequence[Array]:
    grouping, _ = group(None, None, ids, None, num_segments, ignore_id)
    return ir.apply(SortIds(Ragged.checked((ids.size,), 0, 1, grouping, ids)), [ids])


@op(public=False)
def _offsets(kind: Kind, bounds: Indices) -> tuple[int, Array]:
    """With the number of rows first."""
    rows = ir.count(CountRows(grouping := Grouping(kind)), [bounds])
    return rows, *ir.apply(MakeOffsets(Ragged.checked((rows,), 0, 1, grouping, bounds)), [bounds])


@op(public=False)
def _labels(segments: SortedSegments) -> Array:
    grouping, (_, offsets, _) = group(None, None, None, segments, None, None)
    return ir.apply(LabelRows(Ragged((segments._rows,), 0, 1, grouping)), [None, offsets])[0]
