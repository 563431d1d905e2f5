"""Tasks that each own some rows of a table, and pick out the positions whose indices name those.

A row's positions are visited in order by one task, so no result depends on the number of owners.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import I32, I64, U32, VectorShape
from demitasse.jit.values import Int, KernelValue, lowest_bit

#: A run of 2 to this many rows has one owner, so that two owners seldom share a cache line.
_RUN_BITS = 4
#: Positions are tested so many at a time, and visited once enough are found, with some prefetched.
_TESTED, _ENOUGH, _AHEAD = 64, 448, 16


class Owners(NamedTuple):
    """Those from `first` to `end`, among a power of two."""

    k: Kernel
    total: Int
    first: KernelValue
    end: KernelValue

    def own(self, rows: KernelValue) -> KernelValue:
        """Every number has an owner, so one of them will find an index that is out of range."""
        owner = rows.to(I32) >> _RUN_BITS & self.k.value(self.total - 1, I32)
        return (owner - self.first.to(I32)).view(U32) < (self.end - self.first).to(U32)

    def each_position(
        self,
        indices: Pointer,
        stop: Int,
        prefetch: Callable[[KernelValue], None],
        visit: Callable[[KernelValue], None],
    ) -> None:
        k, lanes = self.k, self.k.target.lanes(I32)
        owned, at = k.stack(I64, _ENOUGH + _TESTED), k.var(0)
        form = VectorShape(lanes, _TESTED // lanes)
        with k.loop():
            found = k.var(0)
            with k.loop():
                k.leave_if((found.value >= _ENOUGH) | (at.value >= stop))
                bits = k.var(0)
                for line in range(0, _TESTED * indices.type.size, k.target.cache_line):
                    (indices + at.value + 8 * _TESTED).bytes_on(line).prefetch()
                with k.when(at.value + _TESTED <= stop):
                    bits.value = self.own((indices + at.value).load(form)).bitmask()
                with k.otherwise(), k.range(at.value, stop) as i:
                    bits.value |= self.own(indices[i]).to(I64) << i - at.value
                with k.loop():
                    k.leave_if(bits.value == 0)
                    owned[found.value] = at.value + lowest_bit(bits.value)
                    found.value += 1
                    bits.value &= bits.value - 1
                at.value += _TESTED
            with k.range(0, found.value + _AHEAD) as i:
                with k.when(i < found.value):
                    prefetch(owned[i])
                with k.when(i >= _AHEAD):
                    visit(owned[i - _AHEAD])
            k.leave_if(at.value >= stop)


@contextmanager
def owning(k: Kernel, total: Int) -> Iterator[tuple[KernelValue, Owners]]:
    """The tasks of a call, as a piece of work and its owners. Neighbours make one pass together."""
    first, end = k.task_range
    with k.range(first // total, (end + total - 1) // total) as work:
        start = work * total
        yield work, Owners(k, total, k.max(first - start, 0), k.min(end - start, total))
