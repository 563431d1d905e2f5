"""Patterns of nodes in a body, to recognise what an exporter has spelt out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from demitasse import ir
from demitasse.ir.source import SourceNode
from demitasse.ir.values import Value
from demitasse.onnx.bodies import Closure, NodeCall, Subgraph
from demitasse.onnx.sizes import known

#: What the variables of a pattern stand for.
Found: TypeAlias = dict[str, Any]
#: Given a scope and a name in it, whether that matches. It adds to what has been found.
Pattern: TypeAlias = Callable[["Producers", str, Found], bool]


class Producers:
    """Tells what makes each name: a node, an array from outside, or an input by its number."""

    def __init__(self, body: Subgraph, outside: Closure | Producers) -> None:
        self._outside = outside
        self._makers: dict[str, Any] = {
            node.outputs[0]: node for node in body.nodes if node.outputs
        }
        self._makers |= body.weights
        if isinstance(outside, Closure):
            self._makers |= {name: number for number, name in enumerate(body.inputs)}

    def maker(self, name: str) -> tuple[Producers, Any]:
        while isinstance(made := self._makers.get(name), SourceNode) and made.kind == "Identity":
            name = made.inputs[0]
        if made is None and isinstance(self._outside, Producers):
            return self._outside.maker(name)
        if made is None and isinstance(self._outside, Closure):
            return self, self._outside.outer.get(name)
        if isinstance(made, SourceNode) and made.kind == "Constant" and made.define:
            return self, made.define()[0]
        return self, made if isinstance(made, SourceNode | int | None) else ir.constant(made)


def node(kind: str, *inputs: Pattern, **attributes: Any) -> Pattern:
    """An attribute that is left out counts as None. One that is a body takes a pattern."""

    def matches(scope: Producers, name: str, found: Found) -> bool:
        scope, made = scope.maker(name)
        if not (
            isinstance(made, SourceNode) and made.kind == kind and isinstance(made.define, NodeCall)
        ):
            return False
        if len(made.inputs) - len(made.define.captures) != len(inputs):
            return False
        for key, wanted in attributes.items():
            if isinstance(given := made.define.attributes.get(key), Subgraph):
                inner = Producers(given, scope)
                if len(given.outputs) != 1 or not wanted(inner, given.outputs[0], found):
                    return False
            elif given != wanted:
                return False
        return all(each(scope, x, found) for each, x in zip(inputs, made.inputs, strict=False))

    return matches


def branch(condition: Pattern, yes: Pattern, no: Pattern) -> Pattern:
    return node("If", condition, then_branch=yes, else_branch=no)


def argument(number: int) -> Pattern:
    return lambda scope, name, found: scope.maker(name)[1] == number


def outer(variable: str) -> Pattern:
    """An array that is the same in every turn."""

    def matches(scope: Producers, name: str, found: Found) -> bool:
        made = scope.maker(name)[1]
        return (
            isinstance(made, Value) and found.setdefault(variable, made).elements == made.elements
        )

    return matches


def number(value: int) -> Pattern:
    """A constant that holds it once, perhaps cast."""

    def matches(scope: Producers, name: str, found: Found) -> bool:
        made = scope.maker(name)[1]
        return isinstance(made, Value) and holds(made, value)

    casts = node("Cast", matches), node("CastLike", matches, lambda *_: True)
    return either(matches, *casts)


def holds(x: Value, value: int) -> bool:
    if (entries := known(x)) is not None:
        return entries == [value]
    return ir.is_fixed(x) and x.size == 1 and bool(value == ir.read(x).item())


def either(*patterns: Pattern, **named: Pattern) -> Pattern:
    """The name of the one that matches is found as `choice`."""

    def matches(scope: Producers, name: str, found: Found) -> bool:
        for choice, pattern in [*((None, each) for each in patterns), *named.items()]:
            if pattern(scope, name, tried := dict(found)):
                found.update(tried, **({"choice": choice} if choice else {}))
                return True
        return False

    return matches
