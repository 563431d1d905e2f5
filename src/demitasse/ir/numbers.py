"""`Number`: an argument such as `lr`, which changes from call to call without a new trace."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

#: Of the numbers that a run is given.
Function: TypeAlias = Callable[[Sequence[Any]], Any]


def _arithmetic(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: Number, other: Any) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        if not isinstance(other, Number | int | float):
            return NotImplemented
        first, second = function_of(a), function_of(b)
        example = operation(getattr(a, "example", a), getattr(b, "example", b))
        return Number(lambda given: operation(first(given), second(given)), example, self.guards)

    return method


def _comparison(operation: Callable[[Any, Any], bool]) -> Any:
    def method(self: Number, other: Any) -> Any:
        if (outcome := _arithmetic(operation)(self, other)) is NotImplemented:
            return outcome
        self.guards.append((outcome.function, outcome.example))
        return outcome.example

    return method


class Number:
    """As a `Size`, it builds an expression, and a comparison records a guard."""

    __slots__ = ("example", "function", "guards")
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, function: Function, example: Any, guards: list[tuple[Function, Any]]
    ) -> None:
        self.function, self.example, self.guards = function, example, guards

    def __repr__(self) -> str:
        return repr(self.example)

    def __abs__(self) -> Any:
        return self if self >= 0 else 0 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def function_of(number: Any) -> Function:
    return number.function if type(number) is Number else lambda _: number


def kind_of(value: Any) -> type:
    """Its type, which for a `Number` is `int` or `float`."""
    return type(value.example if type(value) is Number else value)


def pinned(number: Any) -> Any:
    """A real number, with the guard that it always has this value."""
    return number.example if type(number) is Number and number == number.example else number
