"""What a call on tensors comes to, for all later calls of its form and options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from demitasse.ir.containers import SortedSegments
from demitasse.ops.arguments import Arguments
from demitasse.ops.calls import Call
from demitasse.ops.forms import Forms
from demitasse.ops.registry import Definition
from demitasse.runtime.evaluator import CALLS
from demitasse.torch.devices import DeviceRoute, Route, compiler_for, holding
from demitasse.torch.dtypes import numpy_options


class Shortcut:
    """A call, with other values in place of its sizes and numbers."""

    def __init__(
        self,
        definition: Definition,
        options: dict[str, Any],
        names: Sequence[str],
        varying: Sequence[str],
        is_on_device: bool = False,
    ) -> None:
        call = Call(definition, numpy_options(options), names)
        self._call, self._varying, self._is_on_device = call, varying, is_on_device
        self._rest = Arguments(call.definition.kinds, call.options)
        self.route = self._route(call)
        #: By the gradients that are wanted: the numbers of the tensors that they do not read.
        self.unread: dict[tuple[bool, ...], list[int] | None] = {}
        self._derivatives: dict[Any, Route | DeviceRoute] = {}
        self._twins: dict[Any, Shortcut] = {}

    def _route(self, call: Call) -> Route | DeviceRoute:
        if self._is_on_device:
            return DeviceRoute(compiler_for, *call.function(self._rest), call.names)
        return Route(CALLS, *call.function(self._rest), call.names)

    def on_device(self, segments: SortedSegments | None) -> Shortcut:
        """The same on a GPU, where a run also takes any `Segments` that are like these."""
        key = None if segments is None else (segments._order is None, segments._ignored)
        if (twin := self._twins.get(key)) is None:
            call, more = self._call, {}
            if segments is not None:
                more["segments"] = holding(segments, [True] * (1 if segments._order is None else 3))
            options = call.options | more
            twin = Shortcut(call.definition, options, call.names, self._varying, True)
            self._twins[key] = twin
        return twin

    def call(self, sizes: Sequence[int], numbers: Sequence[float], segments: Any = None) -> Call:
        values = dict(zip(self._varying, [*sizes, *numbers], strict=True))
        values |= {} if segments is None else {"segments": segments}
        return replace(self._call, options=self._call.options | values)

    def derivative(self, results: int, wanted: tuple[bool, ...]) -> Route | DeviceRoute:
        if (route := self._derivatives.get(key := (results, wanted))) is None:
            route = self._derivatives[key] = self._route(self._call.derivative(results, wanted))
        return route


def shortcuts_of(definition: Definition) -> Forms[Shortcut]:
    types = torch.Tensor, torch.nn.Parameter
    return Forms(
        definition.kinds, definition.named, types, partial(Shortcut, definition), torch.dtype
    )
