"""Machine code in executable memory, which is never writable at the same time."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from functools import partial
from typing import ClassVar

from demitasse.jit import cache, linker, llvm

if sys.platform == "win32":
    _system = ctypes.WinDLL("kernel32", use_last_error=True)
    _system.VirtualAlloc.restype = c_void_p
    _COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20
    #: A large stack frame is probed page by page.
    _IMPORTS = {"__chkstk": ctypes.cast(ctypes.WinDLL("ntdll")["__chkstk"], c_void_p).value or 0}

    def _map(code: bytearray) -> tuple[int, Callable[[], object]]:
        size, before = c_size_t(len(code)), ctypes.c_uint32()
        if not (address := _system.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)):
            raise ctypes.WinError(ctypes.get_last_error())
        ctypes.memmove(start := c_void_p(address), bytes(code), len(code))
        if not _system.VirtualProtect(start, size, _EXECUTE_READ, ctypes.byref(before)):
            raise ctypes.WinError(ctypes.get_last_error())
        _system.FlushInstructionCache(c_void_p(-1), start, size)  # That handle is this process.
        return address, partial(_system.VirtualFree, start, c_size_t(0), _RELEASE)

else:
    _system, _IMPORTS = ctypes.CDLL(None, use_errno=True), dict[str, int]()

    def _map(code: bytearray) -> tuple[int, Callable[[], object]]:
        memory = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
        memory.write(code)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        start, size = c_void_p(address), c_size_t(len(code))
        if _system.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
            error = ctypes.get_errno()
            raise OSError(error, f"memory cannot be made executable: {os.strerror(error)}")
        # On Arm, instructions are not fetched through the cache that they were written to.
        if sys.platform == "darwin":
            _system.sys_icache_invalidate(start, size)
        elif os.uname().machine != "x86_64":
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](start, c_void_p(address + len(code)))
        return address, partial(mmap.mmap.close, memory)


class Code:
    """It stays in memory as long as this object lives."""

    # Threads may still be in it when the interpreter shuts down, so only a later load frees it.
    _unused: ClassVar[list[Callable[[], object]]] = []

    def __init__(self, elf: bytes, symbols: Sequence[str]) -> None:
        with llvm.lock:
            while self._unused:
                self._unused.pop()()
        image = linker.link(elf, _IMPORTS)
        start, self._free = _map(image.code)
        self.addresses = [start + image.symbols[symbol] for symbol in symbols]

    def __del__(self) -> None:
        if hasattr(self, "_free"):
            self._unused.append(self._free)


def build(
    name: str, source: Callable[[], str], symbols: Sequence[str], target: llvm.Processor
) -> Code:
    """Load code from the disk cache, compiling it first if it is not there."""
    with llvm.lock:
        key = cache.key_for(f"{name} for {target}")
        elf = cache.read(key) if key else None
        if elf is None:
            elf = llvm.emit_object(source(), target)
            if key:
                cache.write(key, elf)
        return Code(elf, symbols)


def keep_forever(thing: object) -> None:
    """Exempt an object from collection, even at interpreter exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
