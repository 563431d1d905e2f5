"""Caffe2's `minidb` files.

A file is a run of records: the sizes of a key and of a value as little-endian int32, then the two.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import BinaryIO

from demitasse.caffe2.runtime.records import Bookmark, Record, label, version_of
from demitasse.errors import BadValue
from demitasse.runtime import drafts

IS_SORTED = False
_SIZES = struct.Struct("<ii")


def exists(path: Path) -> bool:
    return path.is_file()


def _require_regular(path: Path) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise BadValue("it is not a regular file")


def scan(path: Path, start: Bookmark) -> Generator[Record]:
    _require_regular(path)
    with path.open("rb") as file:
        version = version_of(status := os.fstat(file.fileno()))
        number, end = (start.number, start.address) if start.version == version else (0, 0)
        file.seek(end)
        while end < status.st_size:
            sizes = _SIZES.unpack(head) if len(head := file.read(8)) == 8 else (0, 0)
            if min(sizes) < 1 or (end := end + 8 + sum(sizes)) > status.st_size:
                key = file.read(sizes[0]) if 0 < sizes[0] <= 80 else b""
                raise BadValue(f"{label(number, key)} is cut short, or its sizes are wrong")
            if (number := number + 1) <= start.number:
                file.seek(end)
            else:
                yield Record(
                    file.read(sizes[0]), file.read(sizes[1]), Bookmark(number, version, end)
                )


def check(key: bytes, value: bytes) -> None:
    if not (0 < len(key) < 2**31 and 0 < len(value) < 2**31):
        sizes = f"{len(key)} and {len(value)} bytes"
        raise BadValue(f"a key and its value have {sizes}, but each must have 1 to 2**31 - 1")


def _write(file: BinaryIO, pairs: Iterable[tuple[bytes, bytes]]) -> None:
    for key, value in pairs:
        file.writelines([_SIZES.pack(len(key), len(value)), key, value])


def replace(path: Path, pairs: Iterable[tuple[bytes, bytes]]) -> None:
    _require_regular(path)
    with drafts.replacing(path) as file:
        _write(file, pairs)


def add(path: Path, pairs: Iterable[tuple[bytes, bytes]]) -> None:
    """All of them, or none if the disk fills up."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            _write(file, pairs)
    except BaseException:
        os.truncate(path, size)
        raise
