"""Arrays that lie against memory that cannot be touched, in every layout that a caller may use."""

import contextlib
import ctypes
import functools
import math
import mmap
import sys
from unittest import mock

import numpy as np

PAGE = mmap.PAGESIZE


def _forbid(address):
    if sys.platform == "win32":
        old = ctypes.c_ulong()
        done = ctypes.windll.kernel32.VirtualProtect(
            ctypes.c_void_p(address), ctypes.c_size_t(PAGE), 1, ctypes.byref(old)
        )
    else:
        done = _LIBC.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), 0) == 0
    assert done, "the system gives no more guard pages"


_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)


def _fenced(room):
    private = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE}
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE, **private), np.uint8)
    _forbid(memory.ctypes.data)
    _forbid(memory.ctypes.data + PAGE + room)
    return memory


#: Linux allows a process about 65,000 mappings, and one call can give more empty arrays than that.
_shared_fence = functools.cache(_fenced)


def garbage(shape, dtype, at_end=True):
    """An array whose bytes are all 0xFE (huge, or negative), with a guard page either side."""
    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    room = -(-max(size, 1) // PAGE) * PAGE
    memory = _fenced(room) if size else _shared_fence(room)
    start = PAGE + (room - size if at_end else 0)
    memory[start : start + size] = 0xFE
    return memory[start : start + size].view(dtype).reshape(shape)


def guarded(array, at_end=True):
    array = np.asarray(array)
    copy = garbage(array.shape, array.dtype, at_end)
    copy[...] = array
    return copy


LAYOUTS = ("end", "start", "fortran", "stepped", "reversed", "swapped", "unaligned")


def laid_out(array, layout):
    """The same values in another layout."""
    array = np.asarray(array)
    if layout == "fortran":
        return guarded(array.T).T
    if layout == "reversed" and array.ndim:
        return np.flip(guarded(np.flip(array), at_end=False))
    if layout == "swapped" and array.dtype.name != "bfloat16":
        return guarded(array.astype(array.dtype.newbyteorder()))
    if layout == "stepped" and array.ndim:
        view = garbage([2 * size for size in array.shape], array.dtype)
        view = view[(slice(1, None, 2),) * array.ndim]
    elif layout == "unaligned":
        view = garbage(array.nbytes + 1, np.uint8)[:-1].view(array.dtype).reshape(array.shape)
    else:
        return guarded(array, at_end=layout != "start")
    view[...] = array
    return view


def guard_allocations(assign=setattr, make=garbage):
    """Results, arenas and scratch then start as garbage, and end against a guard page."""
    from demitasse.runtime import allocator

    assign(
        allocator.shared,
        "allocate",
        lambda shape, dtype: np.empty(shape, dtype) if dtype.hasobject else make(shape, dtype),
    )
    assign(allocator.shared, "block", lambda size: make((size,), np.dtype(np.uint8)))
    assign(allocator, "allocate_aligned", make)
    assign(allocator, "KEPT_BYTES", 0)
    allocator.machines.clear()


def allocating_with(make):
    """A context in which each array takes its own size, and nothing is kept for later."""

    def assign(owner, name, value):
        stack.enter_context(mock.patch.object(owner, name, value))

    stack = contextlib.ExitStack()
    guard_allocations(assign, make)
    return stack
