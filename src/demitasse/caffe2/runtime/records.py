"""What all kinds of database have in common: records, and places between them."""

from __future__ import annotations

import os
from typing import Any, NamedTuple


class Bookmark(NamedTuple):
    """A place in a database. It holds nothing open, so it can be kept, copied and forked."""

    #: How many records come before it.
    number: int = 0
    #: What finds it without counting, for as long as the file has this `version_of`.
    version: Any = None
    address: Any = None


START = Bookmark()


class Record(NamedTuple):
    key: bytes
    value: bytes
    after: Bookmark

    @property
    def number(self) -> int:
        return self.after.number - 1

    @property
    def label(self) -> str:
        return label(self.number, self.key)


def label(number: int, key: bytes = b"") -> str:
    return f"record {number}" + f" ({key[:80]!r})" * bool(key)


def version_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
