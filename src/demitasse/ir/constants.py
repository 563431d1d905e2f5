"""Arrays that follow from a model's weights. Its plans share them, and the last one frees them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from demitasse.ir.dtypes import NumPyArray

#: Up to this size, an array is known by its contents and is worked out at once.
SMALL_BYTES = 1 << 16


class Constant:
    """It is made when asked for, so one that only leads to another need not be kept."""

    def __init__(self, make: Callable[[], NumPyArray], depth: int) -> None:
        self._make = make
        self._made: Callable[[], NumPyArray | None] = lambda: None
        #: How many others may have to be made in turn for it.
        self.depth = depth
        #: What passes have found by reading it, so that no later plan need read it again.
        self.facts: dict[Hashable, Any] = {}

    def array(self) -> NumPyArray:
        array = self._made()
        if array is None:
            self._made = weakref.ref(array := self._make())
        return array


class Store:
    def __init__(self) -> None:
        self._known = weakref.WeakValueDictionary[Hashable, Constant]()

    def given(self, array: NumPyArray) -> Constant:
        """For a row-major array that will not change."""
        is_small = array.nbytes <= SMALL_BYTES and not array.dtype.hasobject
        key = (array.shape, array.dtype, array.tobytes()) if is_small else id(array)
        return self.derived(key, lambda: array, 0)

    def derived(self, key: Hashable, make: Callable[[], NumPyArray], depth: int) -> Constant:
        """Equal keys must make equal arrays."""
        return self._known.setdefault(key, Constant(make, depth))
