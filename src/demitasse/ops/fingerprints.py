"""Telling whether an array, or the rows that are gathered from it, changed since an earlier look.

NumPy counts no writes, and a copy would cost more time and all of the memory again.
"""

from __future__ import annotations

import numpy as np

from demitasse.ir.dtypes import NumPyArray
from demitasse.primitives.fingerprint import Fingerprint
from demitasse.runtime.evaluator import EVALUATOR

#: So few bytes are their own fingerprint.
_SMALL_BYTES = 1 << 16
#: Finding a row takes about as long as reading so many bytes in order.
_SEEK_BYTES = 128


def fingerprint(array: NumPyArray, indices: NumPyArray | None = None, axis: int = 0) -> bytes:
    """Equal for equal bytes. With `indices`, places along `axis` that they lack may not count."""
    if indices is not None and _are_few(indices.size, array, axis):
        rows, indices = np.moveaxis(array, axis, 0) if axis else array, indices.reshape(-1)
        if rows[:1].flags.c_contiguous and rows.strides[0] > 0:
            return _hashed(rows.reshape(len(rows), -1), np.ascontiguousarray(indices))
        array = rows[np.clip(indices.astype(np.int64), 0, len(rows) - 1)]
    if array.nbytes <= _SMALL_BYTES:
        return array.tobytes()
    if not array.flags.c_contiguous:
        array = _in_memory_order(array)
    if array.flags.c_contiguous or not array[:1].flags.c_contiguous:
        return _hashed(array.reshape(1, -1), None)
    return _hashed(array.reshape(len(array), -1), None)


def _are_few(count: int, array: NumPyArray, axis: int) -> bool:
    """Whether it costs less to read so many rows than the whole array."""
    size: int = array.nbytes
    return size > _SMALL_BYTES and count * (size // array.shape[axis] + _SEEK_BYTES) < size


def _in_memory_order(array: NumPyArray) -> NumPyArray:
    """A view of the same elements, each once, whose strides are positive and fall."""
    steps = [
        slice(0, 1) if n == 0 else slice(None, None, 1 if n > 0 else -1) for n in array.strides
    ]
    array = np.atleast_1d(array[tuple(steps)].squeeze())
    return array.transpose(np.argsort(array.strides)[::-1])


def _hashed(rows: NumPyArray, indices: NumPyArray | None) -> bytes:
    if rows.strides[1] != rows.itemsize:
        rows = np.ascontiguousarray(rows) if rows.shape[1] > 1 else rows
    return EVALUATOR.apply(_FINGERPRINT, (rows, indices))[0].tobytes()


_FINGERPRINT = Fingerprint()
