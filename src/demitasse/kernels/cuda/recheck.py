"""Checks that no one waits for: of an array against the private copy that kernels read."""

from __future__ import annotations

import triton
import triton.language as tl

_VARYING = ["values", "copy", "count", "bound", "serial", "ticket"]
#: The words that hold the tickets of calls which have met a bad value.
TICKETS = tl.constexpr(1024)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_VARYING)
def recheck(
    values: tl.tensor,
    copy: tl.tensor,
    count: tl.tensor,
    bound: tl.tensor,
    skip: tl.tensor,
    stale: tl.tensor,
    alarm: tl.tensor,
    serial: tl.tensor,
    kind: tl.constexpr,
    block: tl.constexpr,
    spoilt: tl.tensor,
    ticket: tl.tensor,
) -> None:
    """Bring a copy up to date, with a harmless value in place of any that is bad.

    The `kind` is indices, of which those to skip become `bound`; offsets; or ends, which lack the
    leading 0. `stale` is set if the copy changes, and is None if it has no values yet. The `alarm`
    gets `serial` in its first word for any news, and in its second for a bad value, its third.
    A bad value also puts the call's `ticket` among those that are `spoilt`.
    """
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    live = at < count
    x = tl.load(values + at, live, 0).to(tl.int64)
    if kind == "indices":
        is_good = (x >= 0) & (x < bound)
        wanted = tl.where(is_good, x, 0)
        if skip is not None:
            is_good, wanted = is_good | (x == skip), tl.where(x == skip, bound, wanted)
    else:
        wanted = tl.where(at == count - 1, bound, tl.minimum(tl.maximum(x, 0), bound))
        if kind == "offsets":
            wanted = tl.where(at == 0, 0, wanted)
        is_good = (x == wanted) & (x >= tl.load(values + at - 1, live & (at > 0), 0))
    differs = live
    if stale is not None:
        differs = live & (wanted != tl.load(copy + at, live, 0))
        if tl.max(differs.to(tl.int32)) > 0:
            tl.store(stale, 1)
            tl.store(alarm, serial)
    tl.store(copy + at, wanted, differs)
    first = tl.min(tl.where(live & ~is_good, at, count))
    if first < count:
        tl.store(spoilt + ticket % TICKETS, ticket)
        tl.store(alarm + 2, tl.load(values + first))
        tl.store(alarm + 1, serial)
        tl.store(alarm, serial)


@triton.jit(do_not_specialize=["count", "ticket"], do_not_specialize_on_alignment=["out"])
def spoil(
    out: tl.tensor, count: tl.tensor, block: tl.constexpr, spoilt: tl.tensor, ticket: tl.tensor
) -> None:
    """After a bad value, fill a result with NaN. One program does it, as that is rare."""
    if tl.load(spoilt + ticket % TICKETS) == ticket:
        lane, done = tl.arange(0, block), tl.zeros((), tl.int64)
        while done < count:
            tl.store(
                out + done + lane, tl.full([block], float("nan"), tl.float32), done + lane < count
            )
            done += block


@triton.jit
def _equals(keys: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Some keys; for each, how many equal it from there on; and whether it is the first."""
    key = tl.load(keys + at, at < count, -1)
    is_equal = key[:, None] == key[None, :]
    is_before = at[None, :] < at[:, None]
    earlier = tl.sum((is_equal & is_before).to(tl.int32), 1)
    return key, tl.sum(is_equal.to(tl.int32), 1) - earlier, (earlier == 0) & (at < count)


@triton.jit(do_not_specialize=["count", "bound"])
def resort(
    keys: tl.tensor,
    count: tl.tensor,
    bound: tl.tensor,
    stale: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    block: tl.constexpr,
) -> None:
    """If the keys are stale, a stable counting sort by one program. It is slow, but rare."""
    if tl.load(stale) != 0:
        lane, done = tl.arange(0, block), tl.zeros((), tl.int64)
        while done <= bound:
            tl.store(offsets + done + lane, 0, done + lane <= bound)
            done += block
        done = tl.zeros((), tl.int64)
        while done < count:
            tl.debug_barrier()  # Each turn reads what other threads have written.
            key, rest, is_first = _equals(keys, done + lane, count)
            seen = tl.load(offsets + key, is_first, 0)
            tl.debug_barrier()
            tl.store(offsets + key, seen + rest, is_first)
            done += block
        first, total = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
        while first <= bound:
            tl.debug_barrier()
            sizes = tl.load(offsets + first + lane, first + lane <= bound, 0)
            tl.debug_barrier()
            tl.store(offsets + first + lane, total + tl.cumsum(sizes, 0), first + lane <= bound)
            total += tl.sum(sizes)
            first += block
        while done > 0:  # Each segment fills from its end, which so becomes its start.
            done -= block
            tl.debug_barrier()
            key, rest, is_first = _equals(keys, done + lane, count)
            place = tl.load(offsets + key, done + lane < count, 0) - rest
            tl.debug_barrier()
            tl.store(order + place, done + lane, done + lane < count)
            tl.store(offsets + key, place, is_first)
        tl.store(stale, 0)
