"""Sizes within tuples, lists, dicts and dataclasses, such as a primitive and its arrays."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from demitasse.jit.sizes import Size, Terms

T = TypeVar("T")

_LEAVES = frozenset([int, str, bool, float, type(None)])


@cache
def _fields(kind: Any) -> tuple[str, ...]:
    return (
        tuple([x.name for x in dataclasses.fields(kind)]) if dataclasses.is_dataclass(kind) else ()
    )


def _parts(tree: Any) -> Sequence[Any]:
    if isinstance(tree, tuple | list):
        return tree
    kind: Any = type(tree)
    return [*tree.values()] if kind is dict else [getattr(tree, x) for x in _fields(kind)]


def _rebuilt(tree: Any, parts: list[Any]) -> Any:
    kind: Any = type(tree)
    if isinstance(tree, tuple):
        return tuple.__new__(kind, parts)
    if isinstance(tree, list | dict):
        return dict(zip(tree, parts, strict=True)) if kind is dict else parts
    copy = object.__new__(kind)
    for name, part in zip(_fields(kind), parts, strict=True):
        object.__setattr__(copy, name, part)
    return copy


def map_sizes(function: Callable[[Any], Any], tree: T, kinds: tuple[type, ...] = (Size,)) -> T:
    """The same tree, with the function's result for each `Size`. Parts with none are not copied."""
    if type(tree) in kinds:
        return function(tree)  # type: ignore[no-any-return]
    old = _parts(tree)
    new = [x if type(x) in _LEAVES else map_sizes(function, x, kinds) for x in old]
    return tree if all(map(operator.is_, old, new)) else _rebuilt(tree, new)


def substitution(of: Callable[[Any], Any], tree: Any, kinds: tuple[type, ...]) -> Any:
    """`map_sizes`, to be done often. `of` gives a leaf's function, and this the tree's, or None."""
    if type(tree) in kinds:
        return of(tree)
    pairs = [(part, substitution(of, part, kinds)) for part in _parts(tree)]
    if all(make is None for _, make in pairs):
        return None
    return lambda *given: _rebuilt(tree, [make(*given) if make else x for x, make in pairs])


def sizes_in(tree: Any, kinds: tuple[type, ...] = (Size,)) -> list[Size]:
    found: list[Size] = []
    map_sizes(lambda size: found.append(size) or size, tree, kinds)  # type: ignore[func-returns-value]
    return found


class _Expression(NamedTuple):
    kind: type
    terms: Terms


def key_of(tree: Any) -> Hashable:
    """Equal for trees of one scope whose sizes are the same expressions. It adds no guard."""
    key: Hashable = map_sizes(lambda size: _Expression(Size, size.terms), tree)
    return key


def pattern_of(tree: Any) -> tuple[Hashable, list[int]]:
    """A key that is the same in any scope, and the numbers of the atoms in it, as they occur."""
    numbers: dict[int, int] = {}

    def renumbered(size: Size) -> _Expression:
        terms = [
            (tuple(sorted([numbers.setdefault(n, len(numbers)) for n in monomial])), factor)
            for monomial, factor in size.terms
        ]
        return _Expression(Size, tuple(sorted(terms)))

    return map_sizes(renumbered, tree), list(numbers)
