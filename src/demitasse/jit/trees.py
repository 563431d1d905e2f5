"""Sizes within tuples, lists, dicts and dataclasses, such as a primitive and its arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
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


def map_sizes(function: Callable[[Any], Any], tree: T, kinds: tuple[type, ...] = (Size,)) -> T:
    """The same tree, with the function's result for each `Size`. Parts with none are not copied."""
    node: Any = tree
    kind: Any = type(node)
    if kind in kinds:
        return function(node)  # type: ignore[no-any-return]
    if isinstance(node, tuple | list):
        old = node
    elif kind is dict:
        old = list(node.values())
    elif not (old := [getattr(node, name) for name in _fields(kind)]):
        return tree
    new = [x if type(x) in _LEAVES else map_sizes(function, x, kinds) for x in old]
    if all([a is b for a, b in zip(old, new, strict=True)]):  # noqa: C419
        return tree
    if isinstance(node, tuple):
        node = tuple.__new__(kind, new)
    elif kind is list or kind is dict:
        node = new if kind is list else dict(zip(node, new, strict=True))
    else:
        node = object.__new__(kind)
        for name, value in zip(_fields(kind), new, strict=True):
            object.__setattr__(node, name, value)
    return node  # type: ignore[no-any-return]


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
