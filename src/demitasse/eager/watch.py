"""A pullback reads the caller's arrays late, so it must see that they are as the call had them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from demitasse.eager.arrays import NumPyArray
from demitasse.eager.fingerprints import fingerprint
from demitasse.eager.front import NUMPY
from demitasse.errors import BadValue, Error
from demitasse.ops.operator import Arrays
from demitasse.ops.reading import arrays_read
from demitasse.ops.segments.reduce import Reduce
from demitasse.ops.tape import Record, Tape


class _Seen(NamedTuple):
    name: str
    #: For a table: the indices that are gathered from it, and along which axis.
    gathering: tuple[NumPyArray, int] | tuple[()]
    fingerprint: bytes


class Watch:
    """Over those of a tape's arrays that the caller can reach and a gradient reads."""

    def __init__(
        self,
        tape: Tape,
        results: Arrays,
        reachable: Mapping[str, NumPyArray],
        earlier: Watch | None = None,
    ) -> None:
        """An `earlier` watch is that of a tape which this one continues."""
        self._tape, self._results = tape, results
        outline, self._arrays = tape.outline([*results, *tape.arguments.values()])
        self._reads = _reads_of((outline, *[(x.shape, x.dtype) for x in self._arrays]))
        self._reachable: dict[str, NumPyArray] = {
            **(earlier._reachable if earlier else {}),
            **reachable,
        }
        #: By identity.
        self._seen: dict[int, _Seen] = dict(earlier._seen) if earlier else {}
        for array in self._read_for([*tape.arguments]):
            if id(array) not in self._seen and (name := self._owner(array)):
                gathering = _gathering(tape, array)
                self._seen[id(array)] = _Seen(name, gathering, fingerprint(array, *gathering))

    def check(self, names: Sequence[str]) -> None:
        """Raise unless the gradients of these arguments would be those of the call as it was."""
        changed = [
            seen
            for array in self._read_for(names)
            if (seen := self._seen.get(id(array)))
            and fingerprint(array, *seen.gathering) != seen.fingerprint
        ]
        if changed:
            # Other indices make a table look changed too.
            name = min(changed, key=lambda seen: bool(seen.gathering)).name
            raise BadValue(
                f"{name} has changed since the call, but this gradient needs it as it was: "
                "call the pullback first, or give vjp a copy"
            )

    def _owner(self, array: NumPyArray) -> str | None:
        found = (name for name, x in self._reachable.items() if np.may_share_memory(array, x))
        return next(found, None)

    def _read_for(self, names: Sequence[str]) -> list[NumPyArray]:
        if (numbers := self._reads.get(key := tuple(dict.fromkeys(names)))) is None:
            try:
                read = {*map(id, arrays_read(NUMPY, self._tape, self._results, names))}
            except Error:  # The pullback will raise it, if it is asked for that gradient.
                read = {*map(id, self._arrays)}
            numbers = self._reads[key] = [n for n, x in enumerate(self._arrays) if id(x) in read]
        return [self._arrays[number] for number in numbers]


def _gathering(tape: Tape, array: NumPyArray) -> tuple[NumPyArray, int] | tuple[()]:
    match tape.uses(array):
        case [Record([table, _, _, _, _, indices], _, _, Reduce() as op)] if table is array:
            return () if indices is None else (indices, op.axis)
    return ()


@lru_cache(maxsize=1024)
def _reads_of(outline: Hashable) -> dict[tuple[str, ...], list[int]]:
    """For tapes that are alike: the numbers of the arrays that some arguments' gradients read."""
    return {}
