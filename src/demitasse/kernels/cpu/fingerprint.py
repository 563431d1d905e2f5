"""A hash of some rows of bytes, at the speed of memory. It finds accidents, not forgeries."""

from __future__ import annotations

from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import U64, VectorShape
from demitasse.jit.values import Int, minimum
from demitasse.kernels.cpu.operands import Tile
from demitasse.kernels.cpu.tasks import Partition

#: The sums that a task gives: room for a vector of any target.
SUMS = 8
#: Odd, and with no pattern in their bits.
_KEY_STEP, _KEY_MIXER = 0x61C8864680B583EB, 0x2545F4914F6CDD1D
_LOW_HALF = 0xFFFFFFFF


class ByteRows(NamedTuple):
    """Of bytes. The pointer's type is that of the words that they are read as."""

    first: Pointer
    step: Int
    size: Int
    #: No row starts later than this, so the last may overlap the one before.
    last: Int
    #: Those to read, if not all. One out of range stands for some bytes within the rows.
    indices: Pointer | None
    #: How many of those ahead to prefetch.
    ahead: Int


def fingerprint(k: Kernel, cut: Partition, rows: ByteRows, words: Tile, out: Pointer) -> None:
    """A word adds the product of its halves, under a key, to the sum of its lane and task.

    The key differs from place to place, so words cannot change places unseen.
    """
    form = words.form
    width = form.size * rows.first.type.size

    def start_of(number: Int) -> Pointer:
        row = k.value(number if rows.indices is None else rows.indices[number])
        return rows.first.bytes_on(minimum((row * rows.step).view(U64), k.value(rows.last, U64)))

    with k.tasks() as task:
        total, counter = k.var(k.value(0, U64).spread(form)), k.var(k.value(0, U64))
        with k.range(*cut.share(k, task)) as number:
            row = start_of(number)
            if rows.indices is not None:
                later = start_of(k.min(number + rows.ahead, cut.total - 1))
                with k.range(0, rows.size + k.target.cache_line - 1, k.target.cache_line) as place:
                    later.bytes_on(k.min(place, rows.size - 1)).prefetch(far=True)
            with k.range(0, rows.size, width) as place:
                counter.value += _KEY_STEP
                key = (counter.value ^ counter.value >> 32) * _KEY_MIXER
                word = row.bytes_on(k.min(place, rows.size - width)).load(form).to(U64) ^ key
                total.value += (word & _LOW_HALF) * (word >> 32)
        (out + task * SUMS).store(k.value(0, U64).spread(VectorShape(SUMS)))
        (out + task * SUMS).store(total.value)
