"""The processor of this process: its triple, and the features that it may use, by LLVM's names."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from typing import NamedTuple

from demitasse.jit import code

_EAX, _EBX, _ECX = range(3)
_EXTENDED = 0x8000_0000
#: The states that the system must save, as bits of XCR0.
_YMM, _ZMM = 0x06, 0xE6
#: The leaf and subleaf of `cpuid`, the register and bit of its answer, and the state it needs.
X86_FEATURES = {
    "fma": (1, 0, _ECX, 12, _YMM),
    "movbe": (1, 0, _ECX, 22, 0),
    "avx": (1, 0, _ECX, 28, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "bmi": (7, 0, _EBX, 3, 0),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "bmi2": (7, 0, _EBX, 8, 0),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512cd": (7, 0, _EBX, 28, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM),
    "avxvnni": (7, 1, _EAX, 4, _YMM),
    "lzcnt": (_EXTENDED + 1, 0, _ECX, 5, 0),
}
_OSXSAVE = 27
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20

_QUESTIONS = """
define void @cpuid(i32 %leaf, i32 %subleaf, ptr %answer) nounwind {
  %four = call {i32, i32, i32, i32} asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"
      (i32 %leaf, i32 %subleaf)
  store {i32, i32, i32, i32} %four, ptr %answer
  ret void
}
define i32 @xcr0() nounwind {
  %low = call i32 asm "xgetbv", "={ax},{cx},~{dx}"(i32 0)
  ret i32 %low
}
"""


class _AnyX86(NamedTuple):
    triple: str
    cpu: str = "x86-64"
    features: str = ""


def triple() -> str:
    """Code for Linux serves macOS too, as it is given only integers and calls no library."""
    if sys.platform == "win32":  # An emulated Python is told the machine's own architecture.
        name = "aarch64" if "(ARM64)" in sys.version else "x86_64"
        system = "pc-windows-msvc-elf"
    else:
        name, system = os.uname().machine, "unknown-linux-gnu"
    name = {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)
    return f"{name if sys.maxsize > 2**32 else 'a 32-bit process'}-{system}"


@cache
def features() -> frozenset[str]:
    if triple().startswith("x86_64"):
        return _x86_features()
    has_dots = sys.platform == "darwin"  # All of Apple's do.
    if sys.platform == "linux":
        has_dots = bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    return frozenset(["dotprod"] * has_dots)


def _x86_features() -> frozenset[str]:
    loaded = code.build("cpuid", lambda: _QUESTIONS, ["cpuid", "xcr0"], _AnyX86(triple()))
    word, (first, second) = ctypes.c_uint32, loaded.addresses
    cpuid = ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(first)

    def ask(leaf: int, subleaf: int, register: int) -> int:
        cpuid(leaf, subleaf, answer := (word * 4)())
        return int(answer[register])

    def exists(leaf: int, subleaf: int) -> bool:
        """A question past the last one gets the answer to another."""
        return leaf <= ask(leaf & _EXTENDED, 0, _EAX) and subleaf <= ask(leaf, 0, _EAX)

    saved = ctypes.CFUNCTYPE(word)(second)() if ask(1, 0, _ECX) >> _OSXSAVE & 1 else 0
    if sys.platform == "darwin" and saved & _YMM == _YMM:  # It saves the rest once they are used.
        saved |= _ZMM
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in X86_FEATURES.items()
        if saved & state == state
        and exists(leaf, subleaf)
        and ask(leaf, subleaf, register) >> bit & 1
    )
