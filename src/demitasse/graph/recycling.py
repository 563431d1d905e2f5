"""Large results that take over the memory of those that went out of use.

A net replaces its blobs at every run, and fresh pages cost more to map than to fill.
"""

from __future__ import annotations

import math
from collections import deque
from contextlib import suppress

import numpy as np

from demitasse.eager import execution
from demitasse.eager.arrays import NumPyArray, address_of
from demitasse.jit.program import ALIGNMENT
from demitasse.ops.dtypes import DType

#: Below this, the C library keeps freed memory by itself.
_LEAST_BYTES = 4 << 20
_MOST_IDLE_BYTES = 1 << 30
_idle: deque[NumPyArray] = deque(maxlen=8)


class _Loan:
    """Every view of the array keeps this alive, so its end shows that the memory is free."""

    def __init__(self, memory: NumPyArray, size: int) -> None:
        self._memory, self._home = memory, _idle
        start = address_of(memory) + ALIGNMENT - 1 & -ALIGNMENT
        self.__array_interface__ = {
            "data": (start, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        self._home.append(self._memory)
        while sum(map(len, tuple(self._home))) > _MOST_IDLE_BYTES:
            with suppress(IndexError):
                self._home.popleft()


def allocate(shape: tuple[int, ...], dtype: DType) -> NumPyArray:
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_BYTES:
        return execution.allocate_aligned(shape, dtype)
    return np.asarray(_Loan(_memory_for(size + ALIGNMENT), size)).view(dtype).reshape(shape)


def _memory_for(size: int) -> NumPyArray:
    """Each step is atomic, so threads and finalizers need no lock."""
    with suppress(IndexError):
        for _ in range(len(_idle)):
            if size <= len(memory := _idle.pop()) <= size * 1.25:
                return memory
            _idle.appendleft(memory)
    return np.empty(size, np.uint8)
