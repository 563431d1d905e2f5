"""`Value`: an array that need not exist yet, as a view of the one that a slot will hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from demitasse.eager.arrays import NumPyArray
from demitasse.errors import BadValue
from demitasse.ir.dtypes import DType
from demitasse.ir.strides import collapse, contiguous_strides


@dataclass(eq=False, slots=True)
class Value:
    """A slot's array is row-major, so a view's strides and offset are known beforehand."""

    slot: int
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    offset: int = 0
    #: It may differ from the slot's own array.
    is_view: bool = False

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
        if not self.is_view:
            return True
        strides = collapse(self.shape, [self.strides])[1][0]
        return self.size == 0 or strides in ([], [self.dtype.itemsize])

    @property
    def elements(self) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
        """The same for views of the same elements in the same places."""
        strides = [step * (size > 1) for size, step in zip(self.shape, self.strides, strict=True)]
        return self.slot, self.offset, self.shape, tuple(strides)

    def among(self, slots: Any) -> NumPyArray:
        array: NumPyArray = slots[self.slot]
        if not self.is_view:
            return array
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        if self.dtype.hasobject:
            first = array.reshape(-1)[self.offset // self.dtype.itemsize :]
            return as_strided(first, self.shape, self.strides)
        return np.ndarray(self.shape, self.dtype, array, self.offset, self.strides)

    def _viewed(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Value:
        return Value(self.slot, tuple(shape), self.dtype, tuple(strides), self.offset + shift, True)

    def through(self, base: Value) -> Value | None:
        """This view, if the elements of its slot were those of `base`; unless that needs a copy."""
        if base.is_contiguous or self.size == 0:
            return base._viewed(self.shape, self.strides, self.offset)
        # Each axis must stay within one run of evenly spaced elements, with no carry to the next.
        sizes, (steps,) = collapse(base.shape, [base.strides])
        units = contiguous_strides(sizes, self.dtype.itemsize)
        first = [self.offset // unit % size for unit, size in zip(units, sizes, strict=True)]
        low, high, strides = list(first), list(first), []
        for size, stride in zip(self.shape, self.strides, strict=True):
            run = next((run for run, unit in enumerate(units) if unit <= abs(stride)), -1)
            count, rest = divmod(stride, units[run])
            if rest and size > 1:
                return None
            (high if count > 0 else low)[run] += count * (size - 1)
            strides.append(count * steps[run])
        if min(low) < 0 or any(last >= size for last, size in zip(high, sizes, strict=True)):
            return None
        shift = sum(place * step for place, step in zip(first, steps, strict=True))
        return base._viewed(self.shape, strides, shift)

    def reshaped(self, shape: tuple[int, ...]) -> Value | None:
        """In another shape of as many elements, unless that needs a copy."""
        if shape == self.shape:
            return replace(self)
        return Value.filling(self.slot, shape, self.dtype).through(self)

    def sliced(self, axis: int, places: slice) -> Value:
        kept, shape, strides = range(self.shape[axis])[places], [*self.shape], [*self.strides]
        shape[axis], strides[axis] = len(kept), strides[axis] * (kept.step if kept[1:] else 1)
        return self._viewed(shape, strides, kept.start * self.strides[axis] if kept else 0)

    def narrowed(self, axis: int, start: int, stop: int) -> Value:
        return self.sliced(axis, slice(start, stop))

    def picked(self, axis: int, place: int) -> Value:
        """One slice, without its axis."""
        shape, strides = ((*x[:axis], *x[axis + 1 :]) for x in (self.shape, self.strides))
        return self._viewed(shape, strides, range(self.shape[axis])[place] * self.strides[axis])

    def followed_by(self, other: Value, axis: int) -> Value | None:
        """Both as one view, if the other starts where this one ends."""
        shape = (*self.shape[:axis], self.shape[axis] + other.shape[axis], *self.shape[axis + 1 :])
        both = self._viewed(shape, self.strides)
        is_next = both.narrowed(axis, self.shape[axis], shape[axis]).elements == other.elements
        return both if is_next and self.size and other.size else None

    def permuted(self, axes: Sequence[int]) -> Value:
        if sorted(axes) != list(range(self.ndim)):
            raise BadValue(f"{tuple(axes)} is no order of the axes of shape {self.shape}")
        return self._viewed([self.shape[n] for n in axes], [self.strides[n] for n in axes])

    def broadcast(self, shape: Sequence[int]) -> Value:
        more = len(shape) - self.ndim
        pairs = list(zip(self.shape, shape[max(more, 0) :], strict=False))
        if more < 0 or min(shape, default=0) < 0 or any(a not in (1, b) for a, b in pairs):
            raise BadValue(f"an array of shape {self.shape} cannot broadcast to {tuple(shape)}")
        strides = [step * (a == b) for step, (a, b) in zip(self.strides, pairs, strict=True)]
        return self._viewed(shape, [0] * more + strides)
