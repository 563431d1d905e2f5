"""Strides of row-major arrays, and the fewest axes that describe some strides."""

from __future__ import annotations

from collections.abc import Sequence


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size or 1
    return tuple(reversed(strides))


def collapse(
    sizes: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Drop axes of size 1, and merge neighbours that every array steps through as one."""
    kept_sizes: list[int] = []
    kept: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        merges = kept_sizes and all(
            ours[-1] == theirs[axis] * size for ours, theirs in zip(kept, strides, strict=True)
        )
        if merges:
            kept_sizes[-1] *= size
        else:
            kept_sizes.append(size)
        for ours, theirs in zip(kept, strides, strict=True):
            ours[len(ours) - bool(merges) :] = [theirs[axis]]
    return kept_sizes, kept
