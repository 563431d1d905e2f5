"""`core.C.create_db`: reading and writing the records of a database from Python."""

from __future__ import annotations

import os
import weakref
from collections import deque
from enum import IntEnum
from itertools import islice
from typing import Any

from demitasse.caffe2.runtime import seals, tensors
from demitasse.caffe2.runtime.databases import KINDS, Database
from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.records import START, Record
from demitasse.errors import Error

#: A transaction writes what it holds when that is so much, and a cursor reads so many at a time.
_MOST_PENDING_BYTES, _RECORDS_AT_ONCE = 1 << 25, 32


class Mode(IntEnum):
    """`write` adds to a database, and `new` starts it afresh. Both make one that is not there."""

    read, write, new = 0, 1, 2


class _as_net_error:
    """Programs expect a `RuntimeError`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if isinstance(error, Error):
            raise NetError(str(error)) from None


class Cursor:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.seek_to_first()

    def supports_seek(self) -> bool:
        return self._database.is_sorted

    def seek_to_first(self) -> None:
        self._ahead, self._end = deque[Record](), START

    def valid(self) -> bool:
        if not self._ahead:
            try:
                with self._database.reading(self._end) as records:
                    for record in islice(records, _RECORDS_AT_ONCE):
                        self._ahead.append(record)
                        self._end = record.after
            except Error as error:
                if not self._ahead:  # The records before a damaged one come first.
                    raise NetError(str(error)) from None
        return bool(self._ahead)

    def _record(self) -> Record:
        if not self.valid():
            raise NetError(f"the cursor is past the last record of {self._database.source}")
        return self._ahead[0]

    def key(self) -> bytes:
        return self._record().key

    def value(self) -> bytes:
        """Without any seal, which would be wrong in another database."""
        record = self._record()
        return record.value[: -seals.SIZE] if seals.is_sealed(record) else record.value

    def next(self) -> None:
        if self.valid():
            self._ahead.popleft()


def _write(database: Database, pending: list[tuple[bytes, bytes]], process: int) -> None:
    """A forked child leaves its parent's records to the parent."""
    if pending and process == os.getpid():
        with _as_net_error():
            database.add(pending)
    pending.clear()


class Transaction:
    """It also commits when it is deleted, when its database is closed, and at exit."""

    def __init__(self, database: Database) -> None:
        self._database, self._pending, self._bytes = database, list[tuple[bytes, bytes]](), 0
        self._process = os.getpid()
        self._end = weakref.finalize(self, _write, database, self._pending, self._process)

    def put(self, key: str | bytes, value: str | bytes) -> None:
        if not self._end.alive or self._process != os.getpid():
            raise NetError(f"{self._database.source} is closed, or was opened before a fork")
        with _as_net_error(), self._database.explaining("add to"):
            pair = self._database.checked(tensors.as_bytes(key), tensors.as_bytes(value))
        self._pending.append(pair)
        self._bytes += sum(map(len, pair))
        if self._bytes > _MOST_PENDING_BYTES:
            self.commit()

    def commit(self) -> None:
        _write(self._database, self._pending, self._process)
        self._bytes = 0


class DB:
    def __init__(self, db_type: str, source: Any, mode: Mode) -> None:
        self._mode: Mode | None = Mode(mode)
        self._transactions: weakref.WeakSet[Transaction] = weakref.WeakSet()
        with _as_net_error():
            self._database = database = Database(db_type, os.fsdecode(source))
            if mode == Mode.new or (mode == Mode.write and not database.exists()):
                database.replace([])
            with database.reading() as records:
                first = next(records, None)
                # A last record that is cut short would swallow those that are added.
                deque(records if mode == Mode.write and not database.is_sorted else (), 0)
        if mode == Mode.write and first is not None and seals.is_sealed(first):
            raise NetError(f"{database.source} was written by Save, and cannot be added to")

    def _require(self, *modes: Mode) -> None:
        if self._mode not in modes:
            state = "closed" if self._mode is None else f"opened with Mode.{self._mode.name}"
            raise NetError(f"{self._database.source} is {state}")

    def new_cursor(self) -> Cursor:
        self._require(*Mode)
        return Cursor(self._database)

    def new_transaction(self) -> Transaction:
        self._require(Mode.write, Mode.new)
        self._transactions.add(transaction := Transaction(self._database))
        return transaction

    def close(self) -> None:
        for transaction in list(self._transactions):
            transaction.commit()
            transaction._end()
        self._mode = None


def create_db(db_type: str, source: Any, mode: Mode) -> DB:
    return DB(db_type, source, mode)


def registered_dbs() -> list[str]:
    return list(KINDS)
