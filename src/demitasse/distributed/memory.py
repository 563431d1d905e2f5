"""A rank's memory. Steps reuse theirs, as fresh pages would cost more than the messages."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from demitasse.ir.dtypes import DType, NumPyArray
from demitasse.runtime import allocator
from demitasse.runtime.arrays import address_of

#: Large arrays are moved, read and written this much at a time.
CHUNK_BYTES = 4 << 20


def allocate(shape: tuple[int, ...], dtype: DType) -> NumPyArray:
    """For an array that will stay."""
    allocator.room_for([(shape, dtype)])
    return allocator.allocate_aligned(shape, dtype)


def borrow(shape: tuple[int, ...], dtype: DType) -> NumPyArray:
    """For one that will soon go."""
    allocator.room_for([(shape, dtype)])
    return allocator.allocate(shape, dtype)


def rows_of(array: NumPyArray, indices: NumPyArray) -> NumPyArray:
    """`array[indices]`, with any row for an index out of range."""
    out = borrow((*indices.shape, *array.shape[1:]), array.dtype)
    return array.take(indices, axis=0, out=out, mode="clip")


def raw(array: NumPyArray) -> NumPyArray:
    """The bytes of a row-major array. MPI and Python's buffers know no bfloat16."""
    return array.reshape(-1).view(np.uint8)


def chunks(rows: int, row_bytes: int) -> Iterator[slice]:
    step = max(CHUNK_BYTES // row_bytes, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def drop_pages(array: NumPyArray) -> None:
    """Unmap a part of a `np.memmap` that has been read, if its file has all that the pages hold."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)):
        return
    if whole.mode != "c" and sys.platform != "win32":
        first = address_of(array) - address_of(np.frombuffer(whole.base, np.uint8))
        spans = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
        # The system maps the neighbours of a page too, so some of the part before are back.
        start = max(first + sum(x for x in spans if x < 0) - CHUNK_BYTES, 0) & -mmap.PAGESIZE
        stop = first + sum(x for x in spans if x > 0) + array.itemsize
        with suppress(OSError):  # They may be locked.
            whole.base.madvise(mmap.MADV_DONTNEED, start, stop - start)
