"""`Reader`: the blob through which operators take batches from a database, round and round.

Its place moves only when a batch is handed out. The batches that helper threads decode beforehand
are a guess at the next calls, and dropping them loses no record. So a reader needs no closing, and
a checkpoint, a fork, an error or Ctrl-C all leave it at the first record that has not been used.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import _private, caffe2_pb2
from demitasse.caffe2.runtime.databases import Database
from demitasse.caffe2.runtime.helpers import hand_over
from demitasse.caffe2.runtime.records import START, Bookmark, Record
from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import NumPyArray

_BATCHES_AHEAD = 2


class Order(NamedTuple):
    """What an operator asks of a reader."""

    #: Orders with equal keys give the same batch from the same records.
    key: Hashable
    size: int
    #: From a value, and the numbers that tell this use of it from any other, to its arrays.
    decode: Callable[[bytes, tuple[int, int]], list[NumPyArray]]
    threads: int = 1


class _Batch(NamedTuple):
    records: list[Record]
    parts: list[Future[list[list[NumPyArray]]]]


class _Guesses:
    """They are one process's: in a forked child, no thread would finish them."""

    def __init__(self) -> None:
        self.lock, self.batches = threading.Lock(), deque[_Batch]()
        self.key: Hashable = None


_unfinished: weakref.WeakKeyDictionary[Future[Any], int] = weakref.WeakKeyDictionary()


@atexit.register
def _finish() -> None:
    """A thread must not be within a decoder while Python shuts down."""
    own = [part for part, process in list(_unfinished.items()) if process == os.getpid()]
    wait([part for part in own if not part.cancel()])


def _started(work: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    _unfinished[future] = os.getpid()
    try:
        hand_over(run)
    except RuntimeError:  # No thread can be started.
        run()
    return future


def _decoded(order: Order, turn: int, records: list[Record]) -> list[list[NumPyArray]]:
    rows = []
    for turn_of_record, record in enumerate(records, turn):
        try:
            rows.append(order.decode(record.value, (turn_of_record, record.number)))
        except (Error, DecodeError, ValueError) as error:
            raise BadValue(f"{record.label}: {error}") from None
    return rows


def _stacked(batch: _Batch) -> list[NumPyArray]:
    rows = [row for part in batch.parts for row in part.result()]
    for number, column in enumerate(columns := list(zip(*rows, strict=True))):
        shape, dtype = column[0].shape, column[0].dtype
        for record, x in zip(batch.records, column, strict=True):
            if x.shape != shape or x.dtype != dtype:
                raise BadValue(
                    f"{record.label} has {x.dtype} {x.shape} for output {number}, "
                    f"but {batch.records[0].label} of the same batch has {dtype} {shape}"
                )
    return [np.stack(column) for column in columns]


class Reader:
    """It takes the records whose numbers leave `shard` when divided by `shards`."""

    def __init__(self, database: Database, shards: int = 1, shard: int = 0) -> None:
        if not 0 <= shard < shards:
            raise BadValue(f"shard_id is {shard}, but must be from 0 to below num_shards, {shards}")
        self.database, self._shards, self._shard = database, shards, shard
        #: Where the next record is, and how many have been handed out.
        self._state = START, 0
        self._guesses: dict[int, _Guesses] = {}

    def _records(self, start: Bookmark, count: int) -> list[Record]:
        found: list[Record] = []
        while True:
            with self.database.reading(start) as records:
                before = len(found)
                for record in records:
                    if record.number % self._shards == self._shard:
                        found.append(record)
                        if len(found) == count:
                            return found
                if start is START and len(found) == before:
                    raise BadValue(
                        "it has no records" + f" for shard {self._shard}" * (self._shard > 0)
                    )
            start = START

    def _begun(self, order: Order, start: Bookmark, turn: int) -> _Batch:
        records, size = self._records(start, order.size), -(-order.size // order.threads)
        shares = [(turn + n, records[n : n + size]) for n in range(0, order.size, size)]
        return _Batch(records, [_started(partial(_decoded, order, *share)) for share in shares])

    def take(self, order: Order) -> list[NumPyArray]:
        """For each array of a record, those of the next batch along a new first axis."""
        own = self._guesses.get(pid := os.getpid()) or self._guesses.setdefault(pid, _Guesses())
        with own.lock:
            # Until the end, so that whatever stops this call leaves no guess standing.
            is_repeated, own.key = own.key == order.key, None
            if not is_repeated:
                own.batches.clear()
            (start, turn), ahead = self._state, own.batches
            batch = ahead.popleft() if ahead else self._begun(order, start, turn)
            with self.database.explaining():
                arrays = _stacked(batch)
            with suppress(Error):  # It is met again when its batch is due.
                while is_repeated and len(ahead) < _BATCHES_AHEAD:
                    last = (ahead[-1] if ahead else batch).records[-1]
                    later = turn + order.size * (len(ahead) + 1)
                    ahead.append(self._begun(order, last.after, later))
            self._state, own.key = (batch.records[-1].after, turn + order.size), order.key
            return arrays

    def serialized(self, name: str) -> bytes:
        """A `DBReaderProto`, with more fields that Caffe2 skips. It can seek only by key."""
        database, (start, turn) = self.database, self._state
        proto = caffe2_pb2.DBReaderProto(name=name, source=database.source, db_type=database.kind)
        if database.is_sorted:
            with suppress(Error, UnicodeError):
                proto.key = self._records(start, 1)[0].key.decode()
        more = _private.ReaderState(shards=self._shards, shard=self._shard, turn=turn)
        if start.version is not None or start.address is None:  # Or else only its key is known.
            more.number = start.number
        return bytes(proto.SerializeToString() + more.SerializeToString())

    @staticmethod
    def restored(content: bytes) -> Reader:
        """The database is not touched, so a checkpoint opens where its data set is not."""
        proto = caffe2_pb2.DBReaderProto.FromString(content)
        more = _private.ReaderState.FromString(content)
        if not all(isinstance(text, str) for text in (proto.source, proto.key)):
            raise BadValue("a reader's source and key must be UTF-8")
        reader = Reader(Database(proto.db_type, proto.source), more.shards, more.shard)
        key = None if more.HasField("number") else proto.key.encode() or None
        reader._state = Bookmark(more.number, None, key), more.turn
        return reader
