"""Telling whether an array, or the rows that are gathered from it, changed since an earlier look.

NumPy counts no writes, and a copy would cost more time and all of the memory again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demitasse.eager import execution
from demitasse.eager.arrays import NumPyArray
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Spec
from demitasse.jit.sizes import maximum, minimum, pin
from demitasse.jit.types import UNSIGNED
from demitasse.kernels.cpu import fingerprint as kernels
from demitasse.kernels.cpu.operands import Tile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans.layout import rows_ahead
from demitasse.plans.plan import Plan, Tensor

#: So few bytes are their own fingerprint.
_SMALL_BYTES = 1 << 16
#: An array in one piece is read as rows of this size.
_ROW_BYTES = 1 << 12
_TASK_BYTES = 1 << 17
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
    return execution.run(_FINGERPRINT, (rows, indices))[0].tobytes()


@dataclass(frozen=True)
class Fingerprint(Movement):
    """Inputs: a matrix whose rows are consecutive bytes, and the indices of some rows or None."""

    def _rows(self, inputs: Arrays) -> tuple[Partition, int, int, int]:
        """The cut of the rows that are read, and in bytes their step, size and last start."""
        matrix, indices = inputs
        count, size = matrix.shape[0], matrix.shape[1] * matrix.dtype.itemsize
        step, last = matrix.strides[0], (count - 1) * matrix.strides[0]
        if count == 1 and indices is None:
            step = minimum(size, _ROW_BYTES)
            count, size, last = (size + step - 1) // step, step, size - step
        count = count if indices is None else indices.shape[0]
        return Partition.of(count, _TASK_BYTES // maximum(size, 64)), step, size, last

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec((self._rows(inputs)[0].tasks, kernels.SUMS), np.uint64)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (matrix, indices), (cut, step, size, last) = inputs, self._rows(inputs)
        width = pin(minimum(1 << size.bit_length() - 1, plan.target.vector_bytes))
        first = matrix.buffer.cast(UNSIGNED[min(width, 8)])
        words = Tile(max(width // 8, 1), 1)
        ahead = rows_ahead(plan.target, words, size, far=True, scattered=True)
        rows = kernels.Rows(first, step, size, last, indices and indices.buffer, ahead)
        plan.launch(kernels.fingerprint, cut.tasks, cut, rows, words, outputs[0].buffer)


_FINGERPRINT = Fingerprint()
