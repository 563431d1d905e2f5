"""`BlobsQueue`: records of blobs that pass between threads; and `Counter`, which they share."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from demitasse.caffe2.runtime import cancelling
from demitasse.errors import BadValue

#: How often a thread that waits looks whether it has been cancelled.
_PATIENCE = 0.05


class BlobsQueue:
    """Once it is closed nobody waits, but its room and its records can still be used."""

    def __init__(self, capacity: int, width: int) -> None:
        self._capacity, self.width = capacity, width
        self._records: deque[Sequence[Any]] = deque()
        self._changed, self._is_closed = threading.Condition(), False

    def _wait(self, is_ready: Callable[[], Any], seconds: float = math.inf) -> bool:
        end = time.monotonic() + seconds
        while not (is_ready() or self._is_closed):
            cancelling.heed()
            if (left := end - time.monotonic()) <= 0:
                raise BadValue(f"nothing came within {seconds:.3g} seconds")
            self._changed.wait(min(left, _PATIENCE))
        return bool(is_ready())

    def put(self, record: Sequence[Any]) -> bool:
        """False if it is closed and full."""
        with self._changed:
            if has_room := self._wait(lambda: len(self._records) < self._capacity):
                self._records.append(record)
                self._changed.notify_all()
            return has_room

    def get(self, seconds: float = math.inf) -> Sequence[Any] | None:
        """None if it is closed and empty."""
        with self._changed:
            if not self._wait(self._records.__len__, seconds):
                return None
            self._changed.notify_all()
            return self._records.popleft()

    def put_back(self, records: Sequence[Sequence[Any]]) -> None:
        """Those that were taken but cannot be used."""
        with self._changed:
            self._records.extendleft(reversed(records))
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


class Counter:
    def __init__(self, count: int) -> None:
        self.count, self.lock = count, threading.Lock()
