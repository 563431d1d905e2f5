"""One replay for many row counts, so that ragged batches do not prepare a node at every run.

Arrays with a row for each position are padded to one of a few sizes. The spare rows make up one
more segment, their indices are 0, and their results are cut off. Updates in place stop before them.
No segment's result depends on its neighbours, so the bits are those of the exact shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demitasse.caffe2.runtime.schema import Ports, Schema
from demitasse.eager.arrays import NumPyArray, address_of
from demitasse.errors import Error
from demitasse.graph.steps import Stale
from demitasse.graph.trace import Replay, Trace
from demitasse.graph.values import Value
from demitasse.ir.dtypes import INT32, INT64

#: A node is prepared for this many exact shapes first, as most never see more.
_PATIENCE = 2
#: Shapes that come again so many times running, which chance will not do, need no more padding.
_SETTLED = 16
#: How many padded shapes it stays prepared for.
_REPLAYS = 64
#: To copy or to work on more spare bytes than these takes longer than to prepare.
_MOST_BYTES = 4 << 20


class PaddedTrace(Trace):
    #: The last input: how many of the rows are not spare.
    rows: Value


def rows_given(front: Trace) -> Value | None:
    """How many positions an update in place may visit, unless it is all."""
    return front.rows if isinstance(front, PaddedTrace) else None


def _capacity(rows: int) -> int:
    """There are 16 sizes from each power of two to the next, but no two closer than 8."""
    step = 1 << max(rows.bit_length() - 5, 3)
    return -(-rows // step) * step


def _numbers(ports: Ports, count: int, names: str) -> list[int]:
    """The places of those names that the ports have. Of a list, the first of each pair."""
    return [
        n for name in names.split() if name in ports.names for n in ports.numbers(name, count)[::2]
    ]


def _extended(array: NumPyArray, rows: int, fill: int) -> NumPyArray:
    longer = np.empty((rows, *array.shape[1:]), array.dtype)
    longer[: len(array)], longer[len(array) :] = array, fill
    return longer


def _in_place(array: NumPyArray, rows: int) -> NumPyArray | None:
    """The array with whatever follows it in its memory, if it was cut from a longer one."""
    base = array.base
    if type(base) is not np.ndarray or not base.flags.c_contiguous:
        return None
    start = address_of(array) - address_of(base)
    if not 0 <= start < (stop := start + array.nbytes // len(array) * rows) <= base.nbytes:
        return None
    memory = base.reshape(-1).view(np.uint8)[start:stop]
    return memory.view(array.dtype).reshape(rows, *array.shape[1:])


class Padding:
    """Runs a node on padded inputs, by its schema's `per_row` and `per_segment`."""

    def __init__(self, schema: Schema, proto: Any) -> None:
        inputs, outputs = (schema.inputs, len(proto.input)), (schema.outputs, len(proto.output))
        self._rows, self._segments = (
            _numbers(*inputs, names) for names in (schema.per_row, schema.per_segment)
        )
        self._row_results, self._segment_results = (
            _numbers(*outputs, names) for names in (schema.per_row, schema.per_segment)
        )
        self._indices, self._lengths = _numbers(*inputs, "indices"), _numbers(*inputs, "lengths")
        self._replays: dict[Any, Replay] = {}
        self._calls = self._repeats = 0
        self._last: Any = None

    @classmethod
    def of(cls, schema: Schema, proto: Any, keywords: dict[str, Any]) -> Padding | None:
        """Rows must lie along the first axis, and no padded input be one that is also written."""
        if not schema.per_row or keywords.get("axis"):
            return None
        padding, names = cls(schema, proto), list(proto.input)
        padded = [names[n] for n in padding._rows + padding._segments + padding._lengths]
        return None if any(names.count(x) > 1 and x in proto.output for x in padded) else padding

    def run(
        self, key: Any, arrays: list[Any], prepare: Callable[[list[Any], Trace], Replay]
    ) -> list[NumPyArray] | None:
        """The results, or None if the exact shapes are to be prepared. Then nothing has changed."""
        self._calls += 1
        if self._calls <= _PATIENCE or {*map(type, arrays)} != {np.ndarray}:
            return None
        if not (rows := self._count(arrays)):
            return None
        self._repeats = self._repeats + 1 if self._last == (key, rows) else 0
        self._last = key, rows
        if self._repeats >= _SETTLED or (padded := self._padded(arrays, rows)) is None:
            return None
        # Where only the lengths tell the number of rows, the shapes do not.
        key = _capacity(rows), *[(array.shape, array.dtype) for array in padded]
        try:
            if (replay := self._replays.get(key)) is None:
                replay = prepare(padded, front := PaddedTrace())
                if len(self._replays) >= _REPLAYS:
                    self._replays.clear()
                if front.is_reusable:
                    self._replays[key] = replay
            results = replay(padded)
        except Stale:
            self._replays.pop(key, None)
            return None
        except Error:  # The exact shapes will give the right words.
            return None
        for number in self._row_results:
            results[number] = results[number][:rows]
        for number in self._segment_results:
            results[number] = results[number][:-1]
        return results

    def _count(self, arrays: Sequence[Any]) -> int:
        """The number of rows, or 0 if the inputs differ on it. The replay checks the lengths."""
        for n in self._indices + self._lengths:
            if arrays[n].ndim != 1 or arrays[n].dtype not in (INT32, INT64):
                return 0
        for n in self._segments:
            if arrays[n].shape[:1] != arrays[self._lengths[0]].shape:
                return 0
        if not self._rows:
            return max(int(arrays[self._lengths[0]].sum()), 0)
        counts = {arrays[n].shape[:1] for n in self._rows}
        return sum(counts.pop()) if len(counts) == 1 else 0

    def _padded(self, arrays: list[Any], rows: int) -> list[Any] | None:
        capacity, padded = _capacity(rows), [*arrays, np.array(rows, np.int64)]
        room = _MOST_BYTES - (capacity - rows) * max([x.strides[0] for x in arrays if x.ndim])
        for n in self._rows + self._segments + self._lengths:
            array, size = arrays[n], capacity if n in self._rows else len(arrays[n]) + 1
            if room < 0 or array.dtype.hasobject:
                return None
            if n in self._rows and n not in self._indices:
                padded[n] = _in_place(array, size)
                if padded[n] is not None:
                    continue
            if (room := room - array.nbytes) < 0:
                return None
            padded[n] = _extended(array, size, capacity - rows if n in self._lengths else 0)
        return padded
