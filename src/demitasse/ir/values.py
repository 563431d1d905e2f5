"""`Value`: an array that need not exist yet, as a view of the one that a slot will hold."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from demitasse.errors import BadIndex, BadValue
from demitasse.ir.dtypes import DType, NumPyArray, is_float
from demitasse.ir.strides import collapse, contiguous_strides
from demitasse.jit.sizes import Size, maximum, minimum, varies
from demitasse.jit.trees import key_of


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
    def elements(self) -> Any:
        """The same for views of the same elements in the same places. It adds no guard."""
        pairs = zip(self.shape, self.strides, strict=True)
        strides = [step if varies(size) or size > 1 else 0 for size, step in pairs]
        sizes: Any = self.offset, *self.shape, *strides
        offset, *keys = [size.terms if type(size) is Size else size for size in sizes]
        return self.slot, offset, tuple(keys[: len(strides)]), tuple(keys[len(strides) :])

    def among(self, slots: Any) -> NumPyArray:
        array: NumPyArray = slots[self.slot]
        if not self.is_view:
            return array if array.shape == self.shape else array.reshape(self.shape)
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        if self.dtype.hasobject:
            first = array.reshape(-1)[self.offset // self.dtype.itemsize :]
            return as_strided(first, self.shape, self.strides)
        if array.flags.c_contiguous:
            return np.ndarray(self.shape, self.dtype, array, self.offset, self.strides)
        return self.at(array.ctypes.data)

    def at(self, address: int) -> NumPyArray:
        """If its slot lay there. The caller keeps that memory alive."""
        spans = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(x, 0) for x in spans), sum(max(x, 0) for x in spans)
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        span = ctypes.c_char * (high - low + self.dtype.itemsize)
        memory: Any = span.from_address(address + self.offset + low)
        return np.ndarray(self.shape, self.dtype, memory, -low, self.strides)

    def _viewed(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Value:
        return Value(self.slot, tuple(shape), self.dtype, tuple(strides), self.offset + shift, True)

    def through(self, base: Value) -> Value | None:
        """This view, if the elements of its slot were those of `base`; unless that needs a copy."""
        if not self.is_view and key_of(self.shape) == key_of(base.shape):
            return replace(base)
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
        if any(first < 0 for first in low) or any(
            last >= size for last, size in zip(high, sizes, strict=True)
        ):
            return None
        shift = sum(place * step for place, step in zip(first, steps, strict=True))
        return base._viewed(self.shape, strides, shift)

    def reshaped(self, shape: tuple[int, ...]) -> Value | None:
        """In another shape of as many elements, unless that needs a copy."""
        if key_of(shape) == key_of(self.shape):
            return replace(self)
        return Value.filling(self.slot, shape, self.dtype).through(self)

    def unrepeated(self) -> Value:
        """With size 1 in each axis along which it is broadcast."""
        pairs = zip(self.shape, self.strides, strict=True)
        return replace(self, shape=tuple([size if step else 1 for size, step in pairs]))

    def sliced(self, axis: int, places: slice) -> Value:
        size, step = self.shape[axis], 1 if places.step is None else places.step
        ends = (0, size) if step > 0 else (-1, size - 1)

        def clipped(end: int | None, default: int) -> int:
            if end is None:
                return default
            return maximum(end + size, ends[0]) if end < 0 else minimum(end, ends[1])

        start, stop = map(clipped, (places.start, places.stop), ends if step > 0 else ends[::-1])
        count = maximum(-((start - stop) // step), 0)
        shape, strides = [*self.shape], [*self.strides]
        shape[axis], strides[axis] = count, strides[axis] * (step if step == 1 or count > 1 else 1)
        return self._viewed(shape, strides, maximum(start, 0) * self.strides[axis])

    def narrowed(self, axis: int, start: int, stop: int) -> Value:
        if not 0 <= start <= stop <= self.shape[axis]:
            raise BadValue(f"axis {axis} of shape {self.shape} has no range {start} to {stop}")
        shape = (*self.shape[:axis], stop - start, *self.shape[axis:][1:])
        return self._viewed(shape, self.strides, start * self.strides[axis])

    def picked(self, axis: int, place: int) -> Value:
        """One slice, without its axis."""
        shape, strides = ((*x[:axis], *x[axis + 1 :]) for x in (self.shape, self.strides))
        if not -self.shape[axis] <= place < self.shape[axis]:
            raise BadIndex(f"axis {axis} of shape {self.shape} has no place {place}")
        place += self.shape[axis] if place < 0 else 0
        return self._viewed(shape, strides, place * self.strides[axis])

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
        if more < 0 or any(size < 0 for size in shape) or any(a not in (1, b) for a, b in pairs):
            raise BadValue(f"an array of shape {self.shape} cannot broadcast to {tuple(shape)}")
        strides = [0 if a == 1 else step for step, a in zip(self.strides, self.shape, strict=True)]
        return self._viewed(shape, [0] * more + strides)


def is_half(x: object) -> bool:
    return isinstance(x, Value) and x.dtype.itemsize == 2 and is_float(x.dtype)


def alike(view: Value, whole: Value) -> Value:
    """The same view of a slot that has the same shape, and any dtype."""
    old, new = view.dtype.itemsize, whole.dtype.itemsize
    strides, offset = tuple([x // old * new for x in view.strides]), view.offset // old * new
    return replace(view, slot=whole.slot, dtype=whole.dtype, strides=strides, offset=offset)
