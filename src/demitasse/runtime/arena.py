"""Buffers that share one block of memory, if their lives do not overlap."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import NamedTuple

from demitasse.jit.program import aligned
from demitasse.jit.sizes import example_of, maximum, varies


class Life(NamedTuple):
    size: int
    #: The first and the last node that use it.
    first: int
    last: int


def arrange(lives: Mapping[int, Life]) -> tuple[dict[int, int], int]:
    """Each buffer's offset, and the size of the block. Each takes the lowest gap that fits.

    For sizes that vary, buffers keep the order in which they are stacked in the example.
    """
    sizes = {key: aligned(life.size) for key, life in lives.items()}
    offsets: dict[int, int] = {}
    neighbours: dict[int, list[int]] = {key: [] for key in lives}
    is_fixed = not any(map(varies, sizes.values()))
    taken: list[tuple[int, int, int]] = []  # The start, the end and the key of each.
    for key in sorted(lives, key=lambda key: (lives[key].first, -example_of(sizes[key]))):
        taken = [each for each in taken if lives[each[2]].last >= lives[key].first]
        size, start = example_of(sizes[key]), 0
        for other, end, _ in taken:
            if start + size <= other:
                break
            start = max(start, end)
        for *_, other in () if is_fixed else taken:
            neighbours[key].append(other)
            neighbours[other].append(key)
        bisect.insort(taken, (start, start + size, key))
        offsets[key] = start
    if is_fixed:
        return offsets, max([offsets[key] + sizes[key] for key in lives], default=0)
    ends: dict[int, int] = {}
    covered: set[int] = set()
    for key in sorted(lives, key=offsets.__getitem__):
        below = [other for other in neighbours[key] if other in ends]
        offsets[key] = maximum(*[ends[other] for other in below]) if below else 0
        ends[key] = offsets[key] + sizes[key]
        covered.update(below)
    return offsets, maximum(*[end for key, end in ends.items() if key not in covered])
