import ctypes
import gc
import struct
import sys
from pathlib import Path

import pytest

from demitasse.jit import linker, llvm, target
from demitasse.jit.code import Code

#: Past a page of other constants, so that both parts of an address count.
TABLES = """
@filler = private constant [5000 x i8] zeroinitializer
@table = private constant [3 x i64] [i64 11, i64 22, i64 33]
define i64 @other(i64 %i) nounwind {
  %p = getelementptr i8, ptr @filler, i64 %i
  %x = load volatile i64, ptr %p
  ret i64 %x
}
define i64 @entry(i64 %i) nounwind {
  %p = getelementptr i64, ptr @table, i64 %i
  %x = load volatile i64, ptr %p
  ret i64 %x
}
"""
LARGE_FRAME = """
define i64 @entry(i64 %i) nounwind {
  %frame = alloca [8000 x i64]
  %p = getelementptr i64, ptr %frame, i64 %i
  store volatile i64 %i, ptr %p
  %x = load volatile i64, ptr %p
  ret i64 %x
}
"""


def loaded(source):
    code = Code(llvm.emit_object(source, target.host()), ["entry"])
    return code, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(*code.addresses)


def test_code_finds_its_constants():
    _code, entry = loaded(TABLES)
    assert [entry(i) for i in range(3)] == [11, 22, 33]


def test_a_frame_of_many_pages_can_be_used():
    _code, entry = loaded(LARGE_FRAME)
    assert (entry(0), entry(7999)) == (0, 7999)


def test_arm_code_is_pointed_at_its_constants():
    code, symbols = linker.link(llvm.emit_object(TABLES, target.NEON.on("aarch64-linux")), {})
    page, within = struct.unpack_from("<II", code, start := symbols["entry"])
    assert (page & 0x9F000000, within >> 22) == (0x90000000, 0x244)  # adrp, add
    pages = (start >> 12) + (page >> 5 & 0x7FFFF) * 4 + (page >> 29 & 3)
    assert pages > 0
    assert struct.unpack_from("<3q", code, 4096 * pages + (within >> 10 & 4095)) == (11, 22, 33)


@pytest.mark.parametrize("level", [target.AVX2.on("x86_64"), target.NEON.on("aarch64")])
def test_on_windows_a_large_frame_reaches_the_probe(level):
    elf = llvm.emit_object(LARGE_FRAME, level.on(f"{level.triple}-pc-windows-msvc-elf"))
    code, symbols = linker.link(elf, {"__chkstk": 0x1122334455667788})
    assert code.endswith(struct.pack("<Q", 0x1122334455667788))
    stub = symbols["__chkstk"]
    if level.is_x86:
        calls = {n: struct.pack("<Bi", 0xE8, stub - n - 5) for n in range(stub)}
    else:
        calls = {n: struct.pack("<I", 0x94000000 + (stub - n) // 4) for n in range(0, stub, 4)}
    assert sum(code.startswith(call, n) for n, call in calls.items()) == 1


def test_code_with_state_is_refused():
    source = TABLES.replace("@table = private constant", "@table = dso_local global")
    with pytest.raises(RuntimeError, match="cannot be linked"):
        loaded(source)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_code_cannot_be_written_and_is_freed():
    def executable():
        lines = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
        spans = [x[0].split(b"-") for x in lines if x[1] == b"r-xp" and len(x) == 5]
        return [range(int(start, 16), int(end, 16)) for start, end in spans]

    elf = llvm.emit_object(TABLES, target.host())
    codes = [Code(elf, ["entry"]) for _ in range(100)]
    assert all(any(x.addresses[0] in span for span in executable()) for x in codes[::20])
    before = sum(map(len, executable()))
    del codes
    gc.collect()
    Code(elf, [])
    assert sum(map(len, executable())) <= before - 99 * 8192
