"""What is kept of the index tensors that calls have seen, so that later calls need not wait.

Only the GPU can prove a tensor unchanged: a version counter misses writes through `.data`, or by
another library. So the counter decides no more than whether the host waits for the verdict. Every
call compares the tensor with a private copy on the GPU, mends the copy and its sort if they differ,
and lets kernels read only those. What it finds goes to an *alarm*, which later calls look at.
The call that meets a bad value gives NaN.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from demitasse.cuda import launches
from demitasse.cuda.arrays import DeviceArray, LateIndexError
from demitasse.cuda.launches import launch, parts
from demitasse.ir.ragged import IndexBounds
from demitasse.kernels.cuda import recheck as kernels

_MOST_TENSORS, _MOST_COPIES = 256, 4
_BLOCK, _SORT_BLOCK = 1024, 64


class Sighting:
    """Of one tensor, while its storage lives and its version stays."""

    __slots__ = ("copies", "is_volatile", "place", "storage", "surveys", "version")

    def __init__(self, place: Hashable, storage: Any, version: int, is_volatile: bool) -> None:
        self.place, self.version = place, version
        self.storage = weakref.ref(storage, partial(_forget, _sightings, place))
        #: It has been changed behind its version counter, so every call waits for it.
        self.is_volatile = is_volatile
        #: By the value that is skipped. They tell what to expect, and prove nothing.
        self.surveys: dict[int | None, Any] = {}
        self.copies: dict[Hashable, Copy] = {}

    def keep(self, key: Hashable, copy: Copy) -> None:
        if len(self.copies) >= _MOST_COPIES:
            self.copies = {}
        self.copies[key], copy.place = copy, self.place


_sightings: dict[Hashable, Sighting] = {}


def _forget(sightings: dict[Hashable, Sighting], place: Hashable, _: Any) -> None:
    sightings.pop(place, None)


def place_of(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def sighting_of(tensor: Tensor) -> Sighting | None:
    """None if nothing may be kept of it."""
    try:
        version = tensor._version
    except RuntimeError:  # One that was made in inference mode has none.
        return None
    found, storage = _sightings.get(place := place_of(tensor)), tensor.untyped_storage()
    if found is None or found.storage() is not storage or found.version != version:
        if found is None and len(_sightings) >= _MOST_TENSORS:
            with suppress(KeyError, RuntimeError, StopIteration):
                del _sightings[next(iter(_sightings))]
        is_volatile = found is not None and found.is_volatile
        found = _sightings[place] = Sighting(place, storage, version, is_volatile)
    return None if found.is_volatile else found


def stream_of(device: torch.device) -> int | None:
    """None while a CUDA graph is captured, which would outlive what is kept here."""
    if device.index is None:
        return 0
    if torch.cuda.is_current_stream_capturing():
        return None
    return triton.runtime.driver.active.get_current_stream(device.index)  # type: ignore[no-any-return]


class _Caller(threading.local):
    #: The number of its present call, if that has not waited for some check. Otherwise 0.
    ticket = 0


#: They start so high that Triton always takes them for int64.
caller, _tickets = _Caller(), itertools.count(1 << 32)


def _ticket() -> int:
    ticket = caller.ticket = caller.ticket or next(_tickets)
    return ticket


class Copy:
    """Checked values of a `kind` that `recheck` knows, for one stream."""

    def __init__(self, values: Tensor, link: IndexBounds, kind: str = "indices") -> None:
        self.values, self.link, self.kind = values, link, kind
        #: For ids, once they are sorted.
        self.offsets: Any = None
        self.order: Any = None
        #: For offsets, the longest segment when it was made. It only guides the choice of kernels.
        self.longest = 0
        self.place: Hashable = None
        self._stale: Tensor | None = None
        self._recheck: Any = None
        self._resort: Callable[[], None] | None = None

    def _arguments(self, stale: Tensor | None) -> tuple[Any, ...]:
        copy, serial = self.values[1:] if self.kind == "ends" else self.values, next(_serials)
        _copies[serial], alarm = self, alarm_of(copy.device)
        news = stale, alarm.tensor, serial, self.kind, _BLOCK, alarm.spoilt
        return copy, len(copy), self.link.bound, self.link.skip, *news

    def fill(self, values: Tensor) -> None:
        """For the first time, from values that are only expected to be good."""
        launch(
            kernels.recheck, parts(len(values), _BLOCK), values, *self._arguments(None), _ticket()
        )

    def refresh(self, values: Tensor) -> None:
        if self._recheck is None:
            self._stale = self.values.new_zeros(1, dtype=torch.int32)
            arguments = self._arguments(self._stale)
            kernel = launches.prepared(kernels.recheck, (values, *arguments, _ticket()))
            self._recheck = kernel[parts(len(values), _BLOCK), 1, 1], arguments
        start, arguments = self._recheck
        start(values, *arguments, _ticket())

    def resort(self) -> None:
        """Mend the offsets and the order, if `refresh` has changed the values."""
        if self._stale is None:
            return
        if self._resort is None:
            sizes = len(self.values), self.link.bound
            arguments = self.values, *sizes, self._stale, self.offsets, self.order
            kernel = launches.prepared(kernels.resort, (*arguments, _SORT_BLOCK))
            self._resort = partial(kernel[1, 1, 1], *arguments, _SORT_BLOCK)
        self._resort()


_serials = itertools.count(1)
_copies: weakref.WeakValueDictionary[int, Copy] = weakref.WeakValueDictionary()


class Alarm:
    """Three words in pinned memory, which kernels write and the host reads with no wait."""

    def __init__(self, device: torch.device) -> None:
        is_pinned = device.type == "cuda"
        self.tensor = torch.zeros(3, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        self.words = self.tensor.numpy().data
        #: On the device.
        self.spoilt = torch.zeros(kernels.TICKETS.value, dtype=torch.int64, device=device)
        self._spoilers: dict[Hashable, Callable[..., None]] = {}

    def vouch(self, results: Sequence[DeviceArray]) -> None:
        """End a call that has not waited for a check. It must, unless NaN fits all its results."""
        ticket, caller.ticket, spoilt = caller.ticket, 0, self.spoilt
        for result in results:
            if not (out := result.tensor).is_floating_point():
                if spoilt[ticket % len(spoilt)].item() == ticket:
                    self.attend()
                    raise _late("an index, id or offset was not valid")  # Another thread was first.
                return
            arguments = out, (count := out.numel()), _BLOCK, spoilt, ticket
            if not (start := self._spoilers.get(key := (out.dtype, count >> 31 > 0))):
                start = self._spoilers[key] = launches.prepared(kernels.spoil, arguments)[1, 1, 1]
            start(*arguments)

    def attend(self) -> None:
        words = self.words
        changed, bad, value = words
        words[0] = 0
        for copy in map(_copies.get, (changed, bad)):
            if copy is not None and (found := _sightings.get(copy.place)) is not None:
                found.is_volatile, found.copies = True, {}
        if not bad:
            return
        words[1], fault = 0, f"an index, id or offset was {value}, which is not valid"
        if copy is not None:
            verb = "reached" if copy.kind == "ends" else "held"
            fault = f"{copy.link.name} {verb} {value}, but {copy.link.rule}"
        raise _late(fault)


def _late(fault: str) -> LateIndexError:
    return LateIndexError(
        f"in this call or an earlier one, {fault}. It was written in a way that PyTorch does not "
        "count, as through .data, so it was not seen at once, and calls may have given NaN"
    )


alarm_of = cache(Alarm)


def forget_all() -> None:
    _sightings.clear()
