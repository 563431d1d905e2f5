"""From an ELF object to an image that runs at the start of any page.

Kernels have no state and call no library, so all that is left to do is to point code at its
constants. Doing that here spares a process whose kernels are cached the loading of LLVM.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

_X86, _ARM = 62, 183
_SYMTAB, _RELA, _SHF_WRITE, _SHF_ALLOC = 2, 4, 1, 2
#: Each jumps to the address that follows it.
_STUBS = {_X86: bytes.fromhex("ff2500000000"), _ARM: bytes.fromhex("5000005800021fd6")}

#: R_X86_64_PC32, R_X86_64_PLT32 and R_AARCH64_PREL32.
_RELATIVE = {(_X86, 2), (_X86, 4), (_ARM, 261)}
_ADR_PREL_PG_HI21, _JUMP26, _CALL26 = 275, 282, 283
#: R_AARCH64_ADD_ABS_LO12_NC and its kin for loads, with the log of the unit that each counts in.
_LO12 = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class Image(NamedTuple):
    code: bytearray
    #: The offset of each symbol.
    symbols: dict[str, int]


def link(elf: bytes, imports: Mapping[str, int]) -> Image:
    """`imports` are the addresses of any functions outside it that it may call."""
    machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
    headers = struct.iter_unpack("<4xIQ8xQQIIQ8x", elf[table : table + 64 * count])
    sections, code, starts = list(map(_Section._make, headers)), bytearray(), dict[int, int]()

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    def append(part: bytes, alignment: int) -> int:
        code.extend(bytes(-len(code) % (alignment or 1)) + part)
        return len(code) - len(part)

    for number, section in enumerate(sections):
        if section.flags & (_SHF_ALLOC | _SHF_WRITE) == _SHF_ALLOC:
            starts[number] = append(contents(section), section.alignment)
    listing = next(section for section in sections if section.type == _SYMTAB)
    text, symbols = contents(sections[listing.link]), list[tuple[str, int | None]]()
    for at, home, value in struct.iter_unpack("<I2xHQ8x", contents(listing)):
        name = text[at : text.index(0, at)].decode()
        if name in imports:
            symbols.append((name, append(_STUBS[machine] + struct.pack("<Q", imports[name]), 8)))
        else:
            symbols.append((name, starts[home] + value if home in starts else None))
    for section in sections:
        if section.type == _RELA and section.info in starts:
            for offset, kind, number, addend in struct.iter_unpack("<QIIq", contents(section)):
                name, found = symbols[number]
                if found is None:
                    raise RuntimeError(f"a kernel refers to {name!r}, which cannot be linked")
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", code, place)
                word |= _field(machine, kind, place, found + addend)
                struct.pack_into("<I", code, place, word)
    return Image(code, {name: found for name, found in symbols if found is not None})


def _field(machine: int, kind: int, place: int, target: int) -> int:
    """The bits that a relocation sets in its word."""
    if (machine, kind) in _RELATIVE:
        return (target - place) % 2**32
    if machine == _ARM and kind == _ADR_PREL_PG_HI21:
        high, low = divmod(((target >> 12) - (place >> 12)) % 2**21, 4)
        return low << 29 | high << 5
    if machine == _ARM and kind in _LO12:
        return target % 4096 >> _LO12[kind] << 10
    if machine == _ARM and kind in (_JUMP26, _CALL26):
        return (target - place >> 2) % 2**26
    raise RuntimeError(f"a kernel has a relocation of type {kind}, which cannot be linked")
