"""`Request`: the arguments of one call, as the cache and an executable need them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse.runtime.arrays import address_of


class Request:
    """The arguments of one call."""

    __slots__ = ("addresses", "arrays", "kinds", "numbers", "sizes")

    def __init__(self, arrays: Any, sizes: Sequence[int] = (), numbers: Sequence[Any] = ()) -> None:
        """`arrays` need give only those that are asked for. Each must then be described in turn."""
        self.arrays, self.sizes, self.numbers = arrays, [*sizes], [*numbers]
        #: For each array None; or its dtype and rank, and whether its strides follow its shape.
        self.kinds: list[Any] = []
        self.addresses: list[int] = []

    def describe(self, arrays: Sequence[Any]) -> Request:
        """NumPy arrays, or None."""
        sizes, kinds, addresses = self.sizes, self.kinds, self.addresses
        for array in arrays:
            if array is None:
                kinds.append(None)
                addresses.append(0)
                continue
            sizes += array.shape
            if is_strided := not array.flags.c_contiguous:
                sizes += array.strides
            kinds.append((array.dtype, array.ndim, is_strided))
            addresses.append(address_of(array))
        return self
