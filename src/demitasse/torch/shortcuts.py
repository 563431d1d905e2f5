"""Calls that are like an earlier one but for their tensors, sizes and numbers.

Sorting a call's arguments takes as long as a small kernel. So it is done once for each *form*,
which is the keywords and the types of the arguments, and once more for each set of options.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from demitasse.ir import LIMIT
from demitasse.ops.arguments import Arguments, Kind
from demitasse.ops.calls import Call
from demitasse.ops.registry import Definition
from demitasse.runtime.evaluator import CALLS
from demitasse.torch.devices import Route
from demitasse.torch.dtypes import numpy_options

_MOST_KNOWN = 256
_TENSORS = Tensor, torch.nn.Parameter
_NOTHING = type(None)


class Shortcut:
    """A call, with other values in place of its sizes and numbers."""

    def __init__(self, call: Call, varying: Sequence[str]) -> None:
        self._call, self._varying = call, varying
        self._rest = Arguments(call.definition.kinds, call.options)
        self.route = self._route(call)
        #: By the gradients that are wanted: the numbers of the tensors that they do not read.
        self.unread: dict[tuple[bool, ...], list[int] | None] = {}
        self._derivatives: dict[Any, Route] = {}

    def _route(self, call: Call) -> Route:
        return Route(CALLS, *call.function(self._rest), call.names)

    def call(self, sizes: Sequence[int], numbers: Sequence[float]) -> Call:
        values = dict(zip(self._varying, [*sizes, *numbers], strict=True))
        return replace(self._call, options=self._call.options | values)

    def derivative(self, results: int, wanted: tuple[bool, ...]) -> Route:
        if (route := self._derivatives.get(key := (results, wanted))) is None:
            route = self._derivatives[key] = self._route(self._call.derivative(results, wanted))
        return route


class _Form(NamedTuple):
    """Each function picks some of the arguments."""

    tensors: Callable[[Any], Any]
    sizes: Callable[[Any], Any]
    numbers: Callable[[Any], Any]
    options: Callable[[Any], Any]
    #: Some options are sequences, in which 1 would equal 1.0 and True.
    is_nested: bool
    #: Those of the tensors, and those of the sizes and the numbers.
    names: Sequence[str]
    varying: Sequence[str]
    known: dict[Hashable, Shortcut | None]


def _picking(places: Sequence[int]) -> Callable[[Any], Any]:
    """It gives a tuple, however few they are."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _are_integers(option: Any) -> bool:
    is_sequence = type(option) in (tuple, list)
    return all(map(_are_integers, option)) if is_sequence else type(option) is int


class Shortcuts:
    """Those of one definition."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._forms: dict[Hashable, _Form | None] = {}

    def find(self, args: Any, kwargs: dict[str, Any]) -> tuple[Shortcut, Any, Any, Any] | None:
        """With the tensors, the sizes and the numbers. None for a call that can have none."""
        values = *args, *kwargs.values()
        try:
            form = self._forms[kind := (*kwargs, *map(type, values))]
        except KeyError:
            form = _kept(self._forms, kind, self._form(self._definition.named(args, kwargs)))
        if form is None:
            return None
        sizes, numbers, options = form.sizes(values), form.numbers(values), form.options(values)
        for size in sizes:
            if not 0 <= size < LIMIT:
                return None
        for number in numbers:
            if not 0 < abs(number) < math.inf:
                return None
        try:
            shortcut = form.known[key := repr(options) if form.is_nested else options]
        except KeyError:
            shortcut = _kept(form.known, key, self._made(form, args, kwargs))
        return None if shortcut is None else (shortcut, form.tensors(values), sizes, numbers)

    def _form(self, given: dict[str, Any]) -> _Form | None:
        definition, types = self._definition, {name: type(x) for name, x in given.items()}

        def those(kind: Kind, type: type) -> list[str]:
            return [n for n, x in types.items() if x is type and definition.kinds.get(n) is kind]

        def is_option(name: str) -> bool:
            kind, type = definition.kinds.get(name), types[name]
            if kind is None:
                return type in (_NOTHING, bool, int, str, torch.dtype, tuple, list)
            return type is _NOTHING or (kind is Kind.NUMBER and type is int)

        tensors = [name for name in definition.arrays if types.get(name) in _TENSORS]
        sizes, numbers = those(Kind.SIZE, int), those(Kind.NUMBER, float)
        options = [name for name in given if name not in (*tensors, *sizes, *numbers)]
        if not tensors or "out" in given or definition.targets or not all(map(is_option, options)):
            return None
        places = [[*map([*given].index, names)] for names in (tensors, sizes, numbers, options)]
        is_nested = any(types[name] in (tuple, list) for name in options)
        return _Form._make([*map(_picking, places), is_nested, tensors, [*sizes, *numbers], {}])

    def _made(self, form: _Form, args: Any, kwargs: dict[str, Any]) -> Shortcut | None:
        given = self._definition.named(args, kwargs)
        options = {name: x for name, x in given.items() if name not in form.names}
        if not _are_integers([x for x in options.values() if type(x) in (tuple, list)]):
            return None
        call = Call(self._definition, numpy_options(copy.deepcopy(options)), form.names)
        return Shortcut(call, form.varying)


def _kept(known: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[key] = value
    return value
