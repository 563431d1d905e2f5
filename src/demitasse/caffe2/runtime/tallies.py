"""`StatRegistry`: named counts that any thread may raise."""

from __future__ import annotations

import threading
from collections import Counter


class StatRegistry:
    def __init__(self) -> None:
        self._counts, self._lock = Counter[bytes](), threading.Lock()

    def add(self, key: bytes, amount: int) -> None:
        with self._lock:
            self._counts[key] += amount

    def export(self, resets: bool) -> dict[bytes, int]:
        """A key that is reset stays, with a count of 0."""
        with self._lock:
            counts = dict(self._counts)
            if resets:
                self._counts.subtract(counts)
        return counts


#: That of the process.
GLOBAL = StatRegistry()
