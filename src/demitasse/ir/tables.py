"""`Tables`: how several embedding tables lie in one flat array."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

#: Each table starts at a multiple of this many elements, and so on a cache line.
_ALIGNMENT = 32
#: A row and a bag share a 64-bit entry.
MOST_ROWS = (1 << 31) - 1


def starts_of(sizes: list[int]) -> list[int]:
    """Where arrays of these sizes start in a flat one, and then the size of that."""
    return [*accumulate([-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes], initial=0)]


class Tables(NamedTuple):
    rows: tuple[int, ...]
    widths: tuple[int, ...]

    @property
    def starts(self) -> list[int]:
        return starts_of([rows * width for rows, width in zip(self.rows, self.widths, strict=True)])

    @property
    def row_starts(self) -> list[int]:
        """In an array with one number for each row."""
        return starts_of([*self.rows])

    @property
    def columns(self) -> list[int]:
        """Where each table's part of a result starts, and then the width of that."""
        return [*accumulate(self.widths, initial=0)]
