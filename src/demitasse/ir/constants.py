"""Arrays that follow from a model's weights. Its plans share them, and the last one frees them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from demitasse.ir.dtypes import DType, NumPyArray

#: Up to this size, an array is known by its contents and is worked out at once.
SMALL_BYTES = 1 << 16

Make: TypeAlias = Callable[[], NumPyArray]


class Weight:
    """A large array of a model's. Once a packed copy holds all of it, only that one is kept."""

    def __init__(self, array: NumPyArray) -> None:
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        self._original = Constant(lambda: array, 0)

    def array(self) -> NumPyArray:
        return self._original.array()

    def release(self, restore: Make) -> None:
        self._original.make = restore

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.array().__reduce_ex__(protocol)


class Constant:
    """It is made when asked for, so one that only leads to another need not be kept."""

    def __init__(self, make: Make, depth: int, frees: Callable[[Make], None] | None = None) -> None:
        self.make = make
        self._made: Callable[[], NumPyArray | None] = lambda: None
        #: How many others may have to be made in turn for it.
        self.depth = depth
        #: The packed copies of its parts that plans hold, until they can make all of it again.
        self.parts = weakref.WeakSet[Any]()
        #: Its shape and dtype, once it has been made.
        self.spec: tuple[tuple[int, ...], DType]
        #: If it was made from a weight with no loss, frees that, given another way to make this.
        self.frees, self._is_kept = frees, False

    def array(self) -> NumPyArray:
        array = self._made()
        if array is None:
            self._made = weakref.ref(array := self.make())
            self.spec = array.shape, array.dtype
        return array

    def keep(self) -> NumPyArray:
        """Its array, for a plan to hold. The weight that it came from need then be held no more."""
        array = self.array()
        if self.frees and not self._is_kept:
            self.frees(lambda: array)
        self._is_kept = True
        return array


class Store:
    def __init__(self) -> None:
        self._known = weakref.WeakValueDictionary[Hashable, Constant]()

    def given(self, array: NumPyArray | Weight) -> Constant:
        """For a row-major array that will not change."""
        if isinstance(array, Weight):
            return self.derived(id(array), array.array, 0, array.release)
        is_small = array.nbytes <= SMALL_BYTES and not array.dtype.hasobject
        key = (array.shape, array.dtype, array.tobytes()) if is_small else id(array)
        return self.derived(key, lambda: array, 0)

    def derived(
        self, key: Hashable, make: Make, depth: int, frees: Callable[[Make], None] | None = None
    ) -> Constant:
        """Equal keys must make equal arrays."""
        return self._known.setdefault(key, Constant(make, depth, frees))
