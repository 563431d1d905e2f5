"""`GuardedCache`: what was built for some sizes, and holds for all that pass its guards."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass
class Counters:
    """Of the work that a warm program no longer does."""

    traces: int = 0
    plans: int = 0
    #: How often something could not be built for a `Size`, and was built for plain integers.
    leaks: int = 0

    def leak(self, error: BaseException) -> None:
        self.leaks += 1
        logging.getLogger("demitasse").debug("sizes could not stay open", exc_info=error)


counters = Counters()


class Variants(Generic[T]):
    """Those of one key. Any thread may read them, while one that holds a lock adds to them."""

    __slots__ = ("_first", "_groups", "_most", "exact", "general", "is_rigid")

    def __init__(self, most: int) -> None:
        #: By the only sizes that each is for.
        self.exact: dict[tuple[Any, ...], T] = {}
        #: To be tried in turn.
        self.general: list[T] = []
        #: A size has leaked, so only exact ones can be built.
        self.is_rigid = False
        self._most = most
        self._first: Sequence[Any] | None = None
        self._groups: list[int | None] = []

    def add(self, variant: T, sizes: tuple[Any, ...] | None = None) -> None:
        if sizes is None:
            self.general = [variant, *self.general[: self._most - 1]]
        else:
            self.exact = dict([*self.exact.items()][1 - self._most :]) | {sizes: variant}

    def promote(self, variant: T) -> None:
        self.general = [variant, *[x for x in self.general if x is not variant]][: self._most]

    def observe(self, sizes: Sequence[Any]) -> list[int | None] | None:
        """Note the sizes of a miss. For each, give the first that has always been equal to it.

        That is None for a size that has never changed, and the whole list is at the first miss.
        """
        if self._first is None:
            self._first, self._groups = sizes, [None] * len(sizes)
            return None
        leaders: dict[Any, int] = {}
        for place, (first, size, group) in enumerate(
            zip(self._first, sizes, self._groups, strict=True)
        ):
            if group is not None or size != first:
                self._groups[place] = leaders.setdefault((group, first, size), place)
        return list(self._groups)


class GuardedCache(dict[Hashable, Variants[T]]):
    """When it is full, the oldest key goes."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, most_keys: int, most_variants: int) -> None:
        self._most_keys, self._most_variants = most_keys, most_variants
        _caches.add(self)

    def __missing__(self, key: Hashable) -> Variants[T]:
        if len(self) >= self._most_keys:
            with suppress(KeyError, RuntimeError, StopIteration):
                del self[next(iter(self))]
        return self.setdefault(key, Variants(self._most_variants))


_caches: weakref.WeakSet[GuardedCache[Any]] = weakref.WeakSet()


def clear() -> None:
    """Forget every graph and plan. Kernels stay loaded."""
    for cache in list(_caches):
        cache.clear()
