"""All memory for results, arenas and scratch.

Fresh pages cost more to map than to fill, so a large array takes over the memory of one that has
gone out of use.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from demitasse.errors import TooLarge
from demitasse.ir.dtypes import UINT8, DType, NumPyArray
from demitasse.jit.chain import Chain
from demitasse.jit.machine import Machine
from demitasse.jit.program import ALIGNMENT
from demitasse.jit.sizes import example_of
from demitasse.runtime.arrays import address_of

#: The C library keeps smaller blocks by itself, and kernels gain little by their alignment.
_LEAST_BYTES = 1 << 17
#: The limit on all the memory that is kept for later.
MOST_IDLE_BYTES = 1 << 30
#: Between runs, a machine keeps its blocks if they are no larger than this.
KEPT_BYTES = 16 << 20
#: A block up to this size may serve a far smaller array. It is likely to be in cache still.
_CACHED_BYTES = 4 << 20
_MOST_BLOCKS, _MOST_MACHINES = 32, 8


class _Block(np.ndarray):
    """NumPy lets a view skip the arrays between it and its memory, but only those of its class."""

    __slots__ = ("home", "start")
    home: CachingAllocator
    #: Of its first cache line.
    start: int


class _Loan(np.ndarray):
    """Every view of the array keeps this alive, so its end shows that the memory is free."""

    __slots__ = ()

    def __del__(self) -> None:
        if type(block := self.base) is not _Block:  # A copy or a slice of a result's `base`.
            return
        (idle := block.home.idle).append(block)
        while sum(map(len, tuple(idle))) > block.home.most_idle_bytes:
            with suppress(IndexError):
                idle.popleft()


class CachingAllocator:
    """Each step is atomic, so threads and finalizers need no lock."""

    def __init__(self, most_idle_bytes: int) -> None:
        self.most_idle_bytes = most_idle_bytes
        self.idle: deque[_Block] = deque(maxlen=_MOST_BLOCKS)

    def allocate(self, shape: Sequence[int], dtype: DType) -> NumPyArray:
        needed = math.prod(shape) * dtype.itemsize + ALIGNMENT
        if needed < _LEAST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        idle, outgrown = self.idle, False
        most = min(8 * needed, _CACHED_BYTES) if 2 * needed < _CACHED_BYTES else 2 * needed
        try:
            for _ in range(len(idle)):
                if needed <= len(block := idle.pop()) <= most:
                    return np.ndarray(shape, dtype, block.view(_Loan), block.start)
                if outgrown or not needed * 3 // 4 < len(block) < needed:
                    idle.appendleft(block)
                else:  # Sizes that keep growing would otherwise leave a trail of blocks.
                    outgrown = True
        except IndexError:  # Another thread has taken the last.
            pass
        spare = needed // 2 if outgrown else needed // 8  # Pages cost nothing until they are used.
        block = _Block(needed + spare, UINT8)
        block.home, block.start = self, -address_of(block) % ALIGNMENT
        return np.ndarray(shape, dtype, block.view(_Loan), block.start)

    def block(self, size: int) -> NumPyArray:
        """At least so many bytes, which start on a cache line."""
        return self.allocate((max(size + size // 8, _LEAST_BYTES),), UINT8)


shared = CachingAllocator(MOST_IDLE_BYTES - 2 * _MOST_MACHINES * KEPT_BYTES)
machines: deque[Machine] = deque(maxlen=_MOST_MACHINES)


def allocate(shape: tuple[int, ...], dtype: DType) -> NumPyArray:
    return shared.allocate(shape, dtype)


def allocate_aligned(shape: tuple[int, ...], dtype: DType) -> NumPyArray:
    """For an array that will stay. NumPy's own alignment would split wide stores over two lines."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, UINT8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def borrow_machine(chain: Chain | None = None) -> Machine:
    try:
        machine = machines.pop()
    except IndexError:
        machine = Machine(lambda size: shared.block(size))
    return machine.fit(chain) if chain and len(machine.registers) < chain.registers else machine


def give_back(machine: Machine) -> None:
    if machine.largest > KEPT_BYTES:
        machine.release()
    machines.append(machine)


def room_for(fresh: Sequence[tuple[tuple[int, ...], DType]], most: int | None = None) -> None:
    """Raise unless new arrays of these shapes and dtypes can fit."""
    for shape, dtype in fresh:
        # NumPy too counts a size of 0 as 1 when it checks a shape.
        if math.prod(size or 1 for size in shape) * dtype.itemsize >= 1 << 62:
            raise too_large(fresh)
    if sum(math.prod(shape) * dtype.itemsize for shape, dtype in fresh) > (most or _memory()):
        raise too_large(fresh)


def room_beside(fresh: Sequence[tuple[tuple[int, ...], DType]], scratch: int) -> None:
    if scratch + sum(math.prod(shape) * dtype.itemsize for shape, dtype in fresh) > _memory():
        raise too_large(fresh, scratch)


def too_large(fresh: Sequence[tuple[Any, DType]], scratch: int = 0) -> TooLarge:
    needed = example_of(scratch + sum(math.prod(shape) * dtype.itemsize for shape, dtype in fresh))
    result = f"a result of shape {fresh[0][0]}" if fresh else "the call"
    size = f"it needs {needed / 2**30:,.1f} GiB" if needed else "its sizes overflow"
    return TooLarge(f"{result} is too large for memory: {size}")


if sys.platform == "win32":

    def _physical_memory() -> int:
        # A MEMORYSTATUSEX, which starts with its own size and has `ullTotalPhys` as its next word.
        status = (ctypes.c_uint64 * 8)(64)
        if not ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return int(status[1])

else:

    def _physical_memory() -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@cache
def _memory() -> int:
    """The most memory that this process could fill without being killed.

    Systems that overcommit grant more than that, so a failed allocation cannot be relied on.
    """
    limits = [1 << 62]
    with suppress(ValueError, OSError):
        limits.append(_physical_memory())
    for file in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_bytes()))
    return min(limit for limit in limits if limit > 0)
