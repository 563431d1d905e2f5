"""`Database`: records on the disk, of either kind, with errors that name the file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from demitasse.caffe2.runtime import lmdb_folders, minidb
from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING
from demitasse.caffe2.runtime.records import START, Bookmark, Record
from demitasse.errors import BadValue, Error

KINDS = {"minidb": minidb, "MiniDB": minidb, "lmdb": lmdb_folders, "LMDB": lmdb_folders}


class Database:
    """It keeps nothing open between calls."""

    def __init__(self, kind: str, source: str | Path) -> None:
        if kind not in KINDS:
            raise BadValue(
                f"db_type is {kind!r}, but must be 'minidb' or 'lmdb'; {WHAT_IS_MISSING}"
            )
        self.kind, self.source, self.path = kind, str(source), Path(source).absolute()
        self._format: Any = KINDS[kind]
        #: Its records come in the order of their keys, and not in that of their writing.
        self.is_sorted: bool = self._format.IS_SORTED

    @contextmanager
    def explaining(self, verb: str = "read") -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            raise BadValue(f"cannot {verb} {self.source}, as {self.kind}: {reason}") from None

    def exists(self) -> bool:
        with self.explaining():
            return bool(self._format.exists(self.path))

    @contextmanager
    def reading(self, start: Bookmark = START) -> Iterator[Iterator[Record]]:
        """The records from there on. Any error within the block is taken to be about them."""
        with self.explaining(), closing(self._format.scan(self.path, start)) as records:
            yield records

    def checked(self, key: bytes, value: bytes) -> tuple[bytes, bytes]:
        self._format.check(key, value)
        return key, value

    def replace(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        """What was there goes at once, and only when the new records are whole on the disk."""
        with self.explaining("save to"):
            self._format.replace(self.path, (self.checked(*pair) for pair in pairs))

    def add(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        """They must have been `checked`."""
        with self.explaining("add to"):
            self._format.add(self.path, pairs)
