"""`Value`: an array that need not exist yet, as a view of the one that a slot will hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demitasse.eager.arrays import NumPyArray
from demitasse.ops.dtypes import DType
from demitasse.ops.layout import collapse
from demitasse.ops.plan import contiguous_strides

View = Callable[[NumPyArray], NumPyArray]


@dataclass(eq=False, slots=True)
class Value:
    """A slot's array is row-major, so a view's strides and offset are known beforehand."""

    slot: int
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0
    #: The same view, as NumPy takes it.
    views: tuple[View, ...] = ()

    @classmethod
    def filling(cls, slot: int, shape: Sequence[int], dtype: DType) -> Value:
        return cls(slot, tuple(shape), dtype, contiguous_strides(shape, dtype.itemsize))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        strides = collapse(self.shape, [self.strides])[1][0]
        return self.size == 0 or strides in ([], [self.dtype.itemsize])

    def among(self, slots: Sequence[Any]) -> NumPyArray:
        array: NumPyArray = slots[self.slot]
        for view in self.views:
            array = view(array)
        return array

    def _viewed(self, view: View, shape: Sequence[int], strides: Sequence[int]) -> Value:
        return replace(self, shape=tuple(shape), strides=tuple(strides), views=(*self.views, view))

    def reshaped(self, shape: tuple[int, ...]) -> Value:
        """Only a contiguous value can change its shape."""
        if shape == self.shape:
            return replace(self)
        strides = contiguous_strides(shape, self.dtype.itemsize)
        return self._viewed(lambda array: array.reshape(shape), shape, strides)

    def narrowed(self, axis: int, start: int, stop: int) -> Value:
        index = (*[slice(None)] * axis, slice(start, stop))
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        result = self._viewed(lambda array: array[index], shape, self.strides)
        result.offset += start * self.strides[axis]
        return result

    def picked(self, axis: int, place: int) -> Value:
        """One slice, without its axis."""
        index: Any = (*[slice(None)] * axis, place, ...)
        part = self.narrowed(axis, place, place + 1)
        shape, strides = ((*x[:axis], *x[axis + 1 :]) for x in (self.shape, self.strides))
        return replace(self._viewed(lambda array: array[index], shape, strides), offset=part.offset)

    def permuted(self, axes: Sequence[int]) -> Value:
        shape, strides = ([each[axis] for axis in axes] for each in (self.shape, self.strides))
        return self._viewed(lambda array: np.transpose(array, axes), shape, strides)
