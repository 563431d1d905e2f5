"""Hypothesis strategies for tensors, lengths and segment ids."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from demitasse.errors import BadType
from demitasse.ir.dtypes import NumPyArray

__all__ = ["elements", "lengths", "segment_ids", "shapes", "tensors"]


def elements(dtype: Any = np.float32) -> st.SearchStrategy[Any]:
    """Floats from -1 to 1, integers from 0 up, or bools."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        width: Any = dtype.itemsize * 8
        return st.floats(-1, 1, width=width)
    if dtype.kind not in "biu":
        raise BadType(f"there are no default elements for the dtype {dtype}")
    return st.booleans() if dtype.kind == "b" else st.integers(0, int(np.iinfo(dtype).max))


def shapes(
    min_dims: int = 1, max_dims: int = 4, min_size: int = 1, max_size: int = 5
) -> st.SearchStrategy[list[int]]:
    return st.lists(st.integers(min_size, max_size), min_size=min_dims, max_size=max_dims)


def tensors(
    shape: Sequence[int] | st.SearchStrategy[Any] | None = None,
    dtype: Any = np.float32,
    values: st.SearchStrategy[Any] | None = None,
    unique: bool = False,
) -> st.SearchStrategy[NumPyArray]:
    """Arrays of a shape, or of shapes from a strategy; by default `shapes()` and `elements()`."""
    given = shapes() if shape is None else shape
    sizes = given.map(tuple) if isinstance(given, st.SearchStrategy) else tuple(map(int, given))
    each = elements(dtype) if values is None else values
    return arrays.arrays(dtype, sizes, elements=each, unique=unique)


def lengths(
    rows: int, min_segments: int = 0, max_segments: int | None = None
) -> st.SearchStrategy[NumPyArray]:
    """int32 that add up to `rows`, some of them 0. By default there are no more than rows."""
    least = max(min_segments, rows > 0)
    most = max(rows, least) if max_segments is None else max_segments
    if most == 0 and rows == 0:
        return st.builds(np.zeros, st.just(0), st.just(np.int32))
    cuts = st.lists(st.integers(0, rows), min_size=max(least - 1, 0), max_size=most - 1)
    return cuts.map(lambda inner: np.diff([0, *sorted(inner), rows]).astype(np.int32))


def segment_ids(rows: int, is_sorted: bool = False) -> st.SearchStrategy[NumPyArray]:
    """An int32 for each row. Sorted ones start at 0 and leave no gaps."""
    if not is_sorted:
        return tensors([rows], np.int32, st.integers(0, 2 * rows))
    return tensors([rows], bool).map(lambda rises: (np.cumsum(rises) - rises[:1]).astype(np.int32))
