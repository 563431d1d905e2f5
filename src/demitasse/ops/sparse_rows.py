"""`dm.SparseRows`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from demitasse.errors import BadType, TooLarge, brief, error_context
from demitasse.ir.arguments import integer
from demitasse.ir.containers import SparseGradient
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.primitive import ArrayLike
from demitasse.primitives.sparse import CheckSparse
from demitasse.runtime.arrays import as_array, as_integers
from demitasse.runtime.evaluator import EVALUATOR


class SparseRows(SparseGradient):
    """An array of `shape` that is 0 but for the rows `indices`, which hold `values`.

    It is the gradient of a gathered table under `sparse_grad=True`, and every optimizer takes
    it. The indices are sorted and distinct.
    """

    __module__ = "demitasse"
    __slots__ = ()

    def __init__(self, indices: ArrayLike, values: ArrayLike, shape: Sequence[int]) -> None:
        with error_context("SparseRows"):
            if not np.iterable(shape):
                raise BadType(f"shape is {brief(shape)}, but must be a sequence of integers")
            self._indices, self._values = (
                as_integers(indices, "indices"),
                as_array(values, "values"),
            )
            self._shape = tuple(integer(size, "a size of shape", 0) for size in shape)
            self._check()

    def _check(self) -> None:
        EVALUATOR.apply(CheckSparse(self._shape), (self._indices, self._values))

    @property
    def indices(self) -> NumPyArray:
        """The numbers of the rows that it holds."""
        indices: NumPyArray = self._indices
        return indices

    @property
    def values(self) -> NumPyArray:
        """Those rows."""
        values: NumPyArray = self._values
        return values

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole array."""
        return self._shape

    def to_dense(self) -> NumPyArray:
        """The whole array."""
        with error_context("SparseRows.to_dense"):
            self._check()
            try:
                dense = np.zeros(self._shape, self._values.dtype)
            except (MemoryError, ValueError):
                raise TooLarge(f"a result of shape {self._shape} is too large for memory") from None
        dense[self._indices] = self._values
        return dense

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._indices, self._values, self._shape)

    def __repr__(self) -> str:
        return f"SparseRows({len(self._indices)} rows of shape {self._shape}, {self._values.dtype})"
