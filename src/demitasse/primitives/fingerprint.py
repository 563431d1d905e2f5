"""`Fingerprint`: a hash of the rows of a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Spec
from demitasse.jit.sizes import maximum, minimum, pin
from demitasse.jit.types import UNSIGNED
from demitasse.kernels.cpu import fingerprint as kernels
from demitasse.kernels.cpu.operands import Tile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans.layout import rows_ahead
from demitasse.plans.plan import Plan, Tensor

#: An array in one piece is read as rows of this size.
_ROW_BYTES = 1 << 12
_TASK_BYTES = 1 << 17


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
        rows = kernels.ByteRows(first, step, size, last, indices and indices.buffer, ahead)
        plan.launch(kernels.fingerprint, cut.tasks, cut, rows, words, outputs[0].buffer)
