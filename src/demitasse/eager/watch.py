"""A pullback reads the caller's arrays late, so it must see that they are as the call had them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from demitasse.eager.arrays import NumPyArray
from demitasse.eager.fingerprints import fingerprint
from demitasse.eager.front import NUMPY
from demitasse.eager.replays import layout_of
from demitasse.errors import BadValue, Error
from demitasse.ir.primitive import Arrays
from demitasse.ops.reading import arrays_read
from demitasse.ops.tape import Record, Tape
from demitasse.primitives.segments.reduce import Reduce


class _Watched(NamedTuple):
    """Arrays are given by their numbers in the tape's outline."""

    name: str
    array: int
    #: For a table: the indices that are gathered from it, and along which axis.
    indices: int | None = None
    axis: int = 0

    def fingerprint(self, arrays: Arrays) -> bytes:
        indices = None if self.indices is None else arrays[self.indices]
        return fingerprint(arrays[self.array], indices, self.axis)


class Watch:
    """Over those of a tape's arrays that the caller can reach and a gradient reads."""

    def __init__(
        self, tape: Tape, results: Arrays, taken: dict[str, NumPyArray], earlier: Watch | None
    ) -> None:
        """`taken` has the arguments. An `earlier` watch is of a tape which this one continues."""
        self._tape, self._results = tape, results
        outline, arrays = tape.outline([*results, *tape.arguments.values()])
        self._arrays, self._known = arrays, _known((outline, *taken, *map(layout_of, arrays)))
        self._taken: dict[str, NumPyArray] = earlier._taken | taken if earlier else taken
        #: By identity.
        self._seen: dict[int, bytes] = dict(earlier._seen) if earlier else {}
        for each in self._watched(tuple(tape.arguments)):
            if (key := id(arrays[each.array])) not in self._seen:
                self._seen[key] = each.fingerprint(arrays)

    def check(self, names: Sequence[str]) -> None:
        """Raise unless the gradients of these arguments would be those of the call as it was."""
        for each in self._watched(tuple(dict.fromkeys(names))):
            if each.fingerprint(self._arrays) != self._seen[id(self._arrays[each.array])]:
                raise BadValue(
                    f"{each.name} has changed since the call, but this gradient needs it as it "
                    "was: call the pullback first, or give vjp a copy"
                )

    def _watched(self, names: tuple[str, ...]) -> list[_Watched]:
        if (found := self._known.get(names)) is not None:
            return found
        try:
            read = arrays_read(NUMPY, self._tape, self._results, names)
        except Error:  # The pullback will raise it, if it is asked for that gradient.
            read = self._arrays
        reachable = self._taken | {f"result {n}": x for n, x in enumerate(self._results)}
        numbers, found = {id(x): n for n, x in enumerate(self._arrays)}, []
        for array in read:
            owners = [name for name, x in reachable.items() if np.may_share_memory(array, x)]
            watched = [_Watched(name, numbers[id(array)]) for name in owners[:1]]
            match self._tape.uses(array):
                case [Record([table, _, _, _, _, indices], _, _, Reduce() as op)] if table is array:
                    place = numbers.get(id(indices))
                    watched = [each._replace(indices=place, axis=op.axis) for each in watched]
            found += watched
        # Tables go last, since other indices make them look changed too.
        found = self._known[names] = sorted(found, key=lambda each: each.indices is not None)
        return found


@lru_cache(maxsize=1024)
def _known(outline: Hashable) -> dict[tuple[str, ...], list[_Watched]]:
    """For tapes that are alike: what to watch for the gradients of some arguments."""
    return {}
