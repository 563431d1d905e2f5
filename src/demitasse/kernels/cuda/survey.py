"""One pass over integers that tells all that the checks and the choice of kernels need."""

from __future__ import annotations

import triton
import triton.language as tl

_MOST = tl.constexpr((1 << 63) - 1)
_VARYING = ["values", "count", "out"]


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_VARYING)
def survey(
    values: tl.tensor, count: tl.tensor, skip: tl.tensor, out: tl.tensor, block: tl.constexpr
) -> None:
    """Each program writes seven numbers.

    They are the lowest and the highest value other than `skip`, the lowest and the highest step
    between neighbours, the total, and the array's first and last value.
    """
    number = tl.program_id(0)
    lowest = tl.full((block,), _MOST, tl.int64)
    highest, least_step, most_step, total = -lowest, lowest, -lowest, tl.zeros((block,), tl.int64)
    done = number.to(tl.int64) * block
    while done < count:
        at = done + tl.arange(0, block)
        live, has_next = at < count, at + 1 < count
        x = tl.load(values + at, live, 0).to(tl.int64)
        step = tl.load(values + at + 1, has_next, 0) - x
        if skip is not None:
            live = live & (x != skip)
        lowest = tl.where(live & (x < lowest), x, lowest)
        highest = tl.where(live & (x > highest), x, highest)
        least_step = tl.where(has_next & (step < least_step), step, least_step)
        most_step = tl.where(has_next & (step > most_step), step, most_step)
        total += x
        done += tl.num_programs(0) * block
    found = tl.min(lowest), tl.max(highest), tl.min(least_step), tl.max(most_step), tl.sum(total)
    found += (tl.load(values), tl.load(values + (count - 1)))
    for field in tl.static_range(7):
        tl.store(out + 7 * number + field, found[field])
