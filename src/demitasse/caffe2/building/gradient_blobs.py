"""The blobs that gradients go into, so that none overwrites a value that is still to be read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any


class GradientBlobs:
    def __init__(self, forward: Iterable[str]) -> None:
        #: How many shares of gradients are in each blob. The `forward` blobs are held for good.
        self._holders = Counter(iter(forward))
        #: For the name of a gradient, the number of the first spare that may be free.
        self._spares: Counter[str] = Counter()

    def hold(self, names: Iterable[str]) -> None:
        self._holders.update(names)

    def release(self, names: Iterable[str], usual: str) -> None:
        """The shares of a gradient, whose spares after the name `usual` may be used again."""
        self._holders.subtract(names)
        self._spares.pop(usual, None)

    def free(self, name: str, taken: Collection[str] = ()) -> str:
        """The name of a gradient, or if that blob is in use another."""
        free = name
        while self._holders[free] or free in taken:
            free = f"_{name}_autosplit_{self._spares[name]}"
            self._spares[name] += 1
        return free

    def claim(
        self,
        ops: list[Any],
        writings: dict[str, list[tuple[int, int]]],
        name: str,
        is_shared: bool,
        wanted: str,
    ) -> str:
        """Give a blob that some operators write the name `wanted`, or a spare if that is in use.

        `writings` has the operators and the places at which each name is written. If several
        inputs' gradients have that name, it is the last writing that is renamed.
        """
        places = writings[name]
        if (wanted == name and not self._holders[name]) or (is_shared and len(places) == 1):
            return name
        free = self.free(wanted, writings)
        writings[free] = [places.pop()] if is_shared else writings.pop(name)
        for i, j in writings[free]:
            ops[i].output[j] = free
        for op in ops[writings[free][0][0] + 1 :]:
            op.input[:] = [free if each == name else each for each in op.input]
        return free
