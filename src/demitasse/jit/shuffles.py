"""Rearranging the lanes of several registers."""

from __future__ import annotations

from collections.abc import Sequence

from demitasse.jit.types import VectorShape
from demitasse.jit.values import KernelValue, pack


def transposed(rows: Sequence[KernelValue]) -> list[KernelValue]:
    """The columns of some vectors. Their number is a power of two, and divides their lanes."""
    rows, size, lanes = list(rows), len(rows), rows[0].form.lanes
    block = size // 2
    while block:  # Swap the blocks that lie across the diagonal, then those within each.
        first = [lane + (lanes - block if lane & block else 0) for lane in range(lanes)]
        second = [lane + block for lane in first]
        for i in range(size):
            if not i & block:
                a, b = rows[i], rows[i + block]
                rows[i], rows[i + block] = a.shuffle(first, b), a.shuffle(second, b)
        block //= 2
    return [row.shuffle(range(at, at + size)) for at in range(0, lanes, size) for row in rows]


def interleaved(vectors: Sequence[KernelValue]) -> KernelValue:
    """One long vector: the first lane of each, then the second of each, and so on."""
    count, lanes = len(vectors), vectors[0].form.lanes
    if count == 1 or lanes == 1:
        return vectors[0] if count == 1 else pack(vectors, VectorShape(count))
    size = count * lanes
    result, *others = (v.shuffle([lane // count for lane in range(size)]) for v in vectors)
    for number, other in enumerate(others, 1):
        result = result.shuffle([i + size * (i % count == number) for i in range(size)], other)
    return result
