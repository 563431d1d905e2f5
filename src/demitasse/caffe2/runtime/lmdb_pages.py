"""The pages of an LMDB's file, read without LMDB, which trusts them and may crash."""

from __future__ import annotations

import re
import struct
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from demitasse.caffe2.runtime.records import label

#: Each of the first two pages has a header, from this mark on. Before it is what any page starts
#: with: 16 bytes up to LMDB 0.9, and 24 from 1.0.
_MARK, _HEADER = struct.pack("=I", 0xBEEFC0DE), struct.Struct("=24xI84xQQQ")
#: A node has the size of its value, flags, and the size of the key that follows. In a branch, the
#: first two are instead the number of a page.
_NODE = struct.Struct("=IHH")
_IS_BRANCH, _HAS_OWN_PAGES, _HAS_SEVERAL_VALUES = 1, 1, 4
#: How `lmdb.verify` names a place in the tree of records.
_PLACE = re.compile(r"main DB.*?page (\d+)(?: node (\d+))?")


class _Header(NamedTuple):
    page_size: int
    root: int
    last_page: int
    transaction: int


class _Damaged(Exception):
    pass


class Pages:
    """Those of a file whose two headers are whole."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._start = file, file.read(64).index(_MARK)
        headers = (first := self._header(0)), self._header(first.page_size)
        self._old, self._new = sorted(headers, key=lambda x: (x.transaction, x.last_page))
        self._count = file.seek(0, 2) // first.page_size

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def _header(self, offset: int) -> _Header:
        return _Header(*_HEADER.unpack(self._read(offset + self._start, _HEADER.size)))

    def headers_agree(self) -> bool:
        """LMDB goes by the one with the higher number, so a wrong number would hide records."""
        old, new = self._old, self._new
        is_unwritten = (new.transaction, new.last_page) == (0, old.last_page)
        is_next = new.transaction == old.transaction + 1
        return is_unwritten or (is_next and old.last_page <= new.last_page)

    def first_damage(self, faults: Iterable[str]) -> str:
        """The first record that the faults of `lmdb.verify` touch, if that can be known."""
        found = filter(None, map(_PLACE.match, faults))
        places = {tuple([int(x) for x in each.groups() if x]) for each in found}
        number, last = 0, b""
        try:
            for key, flags in self._keys(self._new.root, places, set()) if places else ():
                if flags & _HAS_SEVERAL_VALUES:
                    break
                number, last = number + 1, key
        except (_Damaged, struct.error, RecursionError):
            return label(number) + f", after the key {last[:80]!r}" * bool(number)
        return ""

    def _keys(
        self, number: int, places: Collection[tuple[int, ...]], seen: set[int]
    ) -> Iterator[tuple[bytes, int]]:
        """Those under a page, in order and with their flags, up to one of the places."""
        if (number,) in places or number in seen or number >= self._count:
            raise _Damaged
        seen.add(number)
        page = self._read(number * self._new.page_size, self._new.page_size)
        base = self._start if (is_from_1 := self._start == 24) else 0
        kind, end = struct.unpack_from("=HH", page, self._start - 6)
        for index, (offset,) in enumerate(struct.iter_unpack("=H", page[self._start : base + end])):
            if (number, index) in places:
                raise _Damaged
            low, flags, size = _NODE.unpack_from(page, base + offset)
            if kind & _IS_BRANCH:
                yield from self._keys(low + (flags << 32), places, seen)
                continue
            key = base + offset + _NODE.size
            value = key + size + (size % 2 if is_from_1 else 0)
            if flags & _HAS_OWN_PAGES:
                (first,) = struct.unpack_from("=Q", page, value)
                last = first + (self._start + low - 1) // len(page)
                if (first,) in places or last >= self._count:
                    raise _Damaged
            yield page[key : key + size], flags
