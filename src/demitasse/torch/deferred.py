"""`Segments` that are made while a compiler or tracer runs, when a tensor has no values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from demitasse.errors import BadValue
from demitasse.ir.containers import SortedSegments
from demitasse.ops.sorted_segments import DEFERRALS, Segments
from demitasse.torch import state
from demitasse.torch.proxies import node_for


class DeferredSegments(Segments):
    """It holds the arguments that say the same, and each operator that takes it checks them.

    If it leaves the compiled code, it is checked and sorted when it is first read.
    """

    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __init__(self, kind: str, array: Tensor, options: dict[str, Any]) -> None:
        self.kind, self.given = kind, {kind: array, **options}

    @property
    def num_segments(self) -> Any:
        array, count = self.given[self.kind], self.given.get("num_segments")
        if self.kind != "ids":
            return array.shape[0] - int(self.kind == "offsets")
        return len(self._offsets) - 1 if count is None else count

    def __getattr__(self, name: str) -> Any:
        if name not in SortedSegments.__slots__:
            raise AttributeError(name)
        self._settle()
        return object.__getattribute__(self, name)

    @state.untraced
    def _settle(self) -> None:
        made = segments_from(self.kind, **self.given)
        if isinstance(made, DeferredSegments):
            raise BadValue(f"Segments: the values of {self.kind} cannot be read while it is traced")
        for name in SortedSegments.__slots__:
            setattr(self, name, getattr(made, name))

    def __reduce__(self) -> tuple[Any, ...]:
        return segments_from(self.kind, **self.given).__reduce__()


def segments_from(kind: str, *args: Any, **kwargs: Any) -> Segments:
    made: Segments = getattr(Segments, f"from_{kind}")(*args, **kwargs)
    return made


def _defer(kind: str, array: Any, **options: Any) -> Any:
    if isinstance(array, torch.fx.Proxy):
        return node_for(segments_from, (kind, array), options)
    if not isinstance(array, Tensor) or state.has_values(array):
        return None
    if kind != "starts":
        return DeferredSegments(kind, array.clone(), options)
    starts = array if array.is_floating_point() else array.long()
    offsets = torch.cat([starts, starts.new_zeros(1) + options["total"]])
    return DeferredSegments("offsets", offsets, {})


DEFERRALS.append(_defer)
