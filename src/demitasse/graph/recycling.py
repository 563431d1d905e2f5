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
from demitasse.ir.dtypes import DType
from demitasse.jit.program import ALIGNMENT


class _Loan:
    """Every view of the array keeps this alive, so its end shows that the memory is free."""

    def __init__(self, memory: NumPyArray, size: int, home: Recycler) -> None:
        self._memory, self._home = memory, home
        start = address_of(memory) + ALIGNMENT - 1 & -ALIGNMENT
        self.__array_interface__ = {
            "data": (start, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        self._home.take_back(self._memory)


class Recycler:
    """Each step is atomic, so threads and finalizers need no lock."""

    def __init__(
        self, least_bytes: int, most_blocks: int, most_idle_bytes: int, slack: float = 0
    ) -> None:
        """A new block is larger than it need be by the share `slack`, for sizes that vary."""
        self._slack = slack
        self._least_bytes, self._most_idle_bytes = least_bytes, most_idle_bytes
        self._idle: deque[NumPyArray] = deque(maxlen=most_blocks)

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> NumPyArray:
        size = math.prod(shape) * dtype.itemsize
        if size < self._least_bytes:
            return execution.allocate_aligned(shape, dtype)
        loan = _Loan(self._memory_for(size + ALIGNMENT), size, self)
        return np.asarray(loan).view(dtype).reshape(shape)

    def take_back(self, memory: NumPyArray) -> None:
        self._idle.append(memory)
        while sum(map(len, tuple(self._idle))) > self._most_idle_bytes:
            with suppress(IndexError):
                self._idle.popleft()

    def _memory_for(self, size: int) -> NumPyArray:
        with suppress(IndexError):
            for _ in range(len(self._idle)):
                if size <= len(memory := self._idle.pop()) <= size * 1.25:
                    return memory
                self._idle.appendleft(memory)
        return np.empty(size + int(size * self._slack), np.uint8)


#: Below 4 MB, the C library keeps freed memory by itself.
allocate = Recycler(least_bytes=4 << 20, most_blocks=8, most_idle_bytes=1 << 30).allocate
