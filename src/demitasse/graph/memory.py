"""Buffers that share one block of memory, if their lives do not overlap."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import NamedTuple

from demitasse.jit.program import ALIGNMENT


class Life(NamedTuple):
    size: int
    #: The first and the last step that use it.
    first: int
    last: int


def arrange(lives: Mapping[int, Life]) -> tuple[dict[int, int], int]:
    """Each buffer's offset, and the size of the block. Each takes the lowest gap that fits."""
    offsets, total = {}, 0
    taken: list[tuple[int, int, int]] = []  # The start, the end and the last step of each.
    for key, life in sorted(lives.items(), key=lambda item: (item[1].first, -item[1].size)):
        taken = [each for each in taken if each[2] >= life.first]
        size, start = life.size + ALIGNMENT - 1 & -ALIGNMENT, 0
        for other, end, _ in taken:
            if start + size <= other:
                break
            start = max(start, end)
        bisect.insort(taken, (start, start + size, life.last))
        offsets[key], total = start, max(total, start + size)
    return offsets, total
