"""Packing a model's weights for its plans, and unpacking those whose originals were let go."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from demitasse.ir.constants import Constant, Make, Store
from demitasse.ir.dtypes import UINT8, DType, NumPyArray, dtype_of
from demitasse.plans.plan import Move, Prepack
from demitasse.runtime import allocator
from demitasse.runtime.arrays import address_of
from demitasse.runtime.planning import Planned


def packed(
    planned: Planned, constants: dict[int, tuple[Constant, int]], store: Store
) -> dict[int, tuple[Constant, int]]:
    """From the constant and the offset in some slots of a plan, those in all that it reads."""
    constants = dict(constants)
    for prepack, signature in zip(planned.plan.prepacks, planned.signatures, strict=True):
        source, offset = constants[prepack.source]
        key, make = (source, offset, signature), partial(_run, prepack, source, offset)
        frees = _Part(prepack, source, offset).free
        constants[prepack.result] = store.derived(key, make, source.depth + 1, frees), 0
    return {slot: each for slot, each in constants.items() if slot in planned.slots_used}


def _run(prepack: Prepack, source: Constant, offset: int) -> NumPyArray:
    given, addresses = source.array(), [0] * prepack.slots
    result = allocator.allocate_aligned((prepack.result_bytes,), UINT8)
    addresses[prepack.source] = address_of(given) + offset
    addresses[prepack.result] = address_of(result)
    machine = allocator.borrow_machine()
    machine.run_alone(prepack, addresses)
    allocator.give_back(machine)
    return result


class _Part:
    """What one prepack moves of a constant. It lives as long as the packed one."""

    def __init__(self, prepack: Prepack, source: Constant, offset: int) -> None:
        self._moves, self._source, self._offset = prepack.moves, source, offset
        self._made: list[tuple[Move, Make]] = []

    def free(self, result: Make) -> None:
        """A weight that is used in slices is let go once the last of them has been packed."""
        if not (self._moves and (source := self._source).frees):
            return
        moves = [x._replace(source=(x.source[0] + self._offset, x.source[1])) for x in self._moves]
        self._made, (shape, dtype) = [(move, result) for move in moves], source.spec
        source.parts.add(self)
        for parts in self._made, [each for part in source.parts for each in part._made]:
            if _covers(tuple([move for move, _ in parts]), math.prod(shape) * dtype.itemsize):
                source.frees(partial(_unpacked, parts, shape, dtype))
                source.parts.clear()
                return


@lru_cache(64)
def _covers(moves: Sequence[Move], nbytes: int) -> bool:
    """Whether they copy every byte of their source."""
    if sum(math.prod(move.shape) * move.types[0].size for move in moves) < nbytes:
        return False
    size = moves[0].types[0].size
    marks = np.zeros(nbytes // size, bool)
    for shape, (type, _), (offset, strides), _ in moves:
        if type.size != size or any(x % size for x in (nbytes, offset, *strides)):
            return False
        np.ndarray(shape, bool, marks, offset // size, [x // size for x in strides])[...] = True
    return bool(marks.all())


def _unpacked(parts: Sequence[tuple[Move, Make]], shape: Any, dtype: DType) -> NumPyArray:
    whole, packs = np.empty(shape, dtype), {make: make() for make in {make for _, make in parts}}
    for move, make in parts:
        before, after = map(dtype_of, move.types)
        part = np.ndarray(move.shape, before, whole.reshape(-1).view(UINT8), *move.source)
        with np.errstate(invalid="ignore"):  # A signalling NaN comes back quiet.
            part[...] = np.ndarray(move.shape, after, packs[make], *move.target)
    return whole
