"""Calls that are like an earlier one but for their arrays, sizes and numbers.

Sorting a call's arguments takes as long as a small kernel. So it is done once for each *form*,
which is the keywords and the types of the arguments, and once more for each set of options.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

from demitasse.ir import LIMIT
from demitasse.ops.arguments import SINGLE, Kind

T = TypeVar("T")

_MOST_KNOWN = 256
_NOTHING = type(None)


class _Form(NamedTuple):
    """Each function picks some of the arguments."""

    arrays: Callable[[Any], Any]
    sizes: Callable[[Any], Any]
    numbers: Callable[[Any], Any]
    options: Callable[[Any], Any]
    #: Some options are sequences, in which 1 would equal 1.0 and True.
    is_nested: bool
    #: Those of the arrays, and those of the sizes and the numbers.
    names: Sequence[str]
    varying: Sequence[str]
    known: dict[Hashable, Any]


def _picking(places: Sequence[int]) -> Callable[[Any], Any]:
    """It gives a tuple, however few they are."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _are_integers(option: Any) -> bool:
    is_sequence = type(option) in (tuple, list)
    return all(map(_are_integers, option)) if is_sequence else type(option) is int


class Forms(Generic[T]):
    """Those of one operator. `make` takes the other arguments, and the names of a `_Form`."""

    def __init__(
        self,
        kinds: Mapping[str, Kind],
        named: Callable[[Any, Any], dict[str, Any]],
        array_types: Collection[type],
        make: Callable[[dict[str, Any], Sequence[str], Sequence[str]], T],
        dtype_type: type = type,
    ) -> None:
        self._kinds, self._named, self._array_types, self._make = kinds, named, array_types, make
        self._option_types = _NOTHING, bool, int, str, tuple, list, dtype_type
        self._forms: dict[Hashable, _Form | None] = {}

    def find(self, args: Any, kwargs: dict[str, Any]) -> tuple[T, Any, Any, Any] | None:
        """What was made for such calls, and this one's arrays, sizes and numbers.

        None for one that writes, or has an argument that needs more care.
        """
        values = *args, *kwargs.values()
        try:
            form = self._forms[kind := (*kwargs, *map(type, values))]
        except KeyError:
            form = _kept(self._forms, kind, self._form(self._named(args, kwargs)))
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
            made = form.known[key := repr(options) if form.is_nested else options]
        except KeyError:
            made = _kept(form.known, key, self._made(form, self._named(args, kwargs)))
        except ValueError:  # An integer has more digits than Python prints.
            return None
        return None if made is None else (made, form.arrays(values), sizes, numbers)

    def _form(self, given: dict[str, Any]) -> _Form | None:
        kinds, types = self._kinds, {name: type(x) for name, x in given.items()}

        def those(kind: Kind, type: type) -> list[str]:
            return [n for n, x in types.items() if x is type and kinds.get(n) is kind]

        def is_option(name: str) -> bool:
            if (kind := kinds.get(name)) is None:
                return types[name] in self._option_types
            return types[name] is _NOTHING or (kind is Kind.NUMBER and types[name] is int)

        arrays = [n for n, x in kinds.items() if x in SINGLE and types.get(n) in self._array_types]
        sizes, numbers = those(Kind.SIZE, int), those(Kind.NUMBER, float)
        options = [name for name in given if name not in (*arrays, *sizes, *numbers)]
        if not arrays or Kind.WRITTEN in map(kinds.get, given) or not all(map(is_option, options)):
            return None
        places = [[*map([*given].index, names)] for names in (arrays, sizes, numbers, options)]
        is_nested = any(types[name] in (tuple, list) for name in options)
        return _Form._make([*map(_picking, places), is_nested, arrays, [*sizes, *numbers], {}])

    def _made(self, form: _Form, given: dict[str, Any]) -> T | None:
        rest = {name: x for name, x in given.items() if name not in form.names}
        if not _are_integers([x for x in rest.values() if type(x) in (tuple, list)]):
            return None
        return self._make(copy.deepcopy(rest), form.names, form.varying)


def _kept(known: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(known) >= _MOST_KNOWN:
        known.clear()
    known[key] = value
    return value
