"""The exceptions that bad input raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Error(Exception):
    """Bad input to Demitasse.

    Every instance is also a `ValueError`, `IndexError` or `TypeError`, and its message names
    the operator, the argument, the value and the rule.
    """

    __module__ = "demitasse"

    #: The public function that refused the input. Checks leave it to their caller to fill in.
    operator: str | None = None

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.operator}: {message}" if self.operator else message


class BadValue(Error, ValueError):
    """An argument of the right type has a value or shape that the operator cannot take."""


class BadIndex(Error, IndexError):
    """An index, id or axis is out of range."""


class BadType(Error, TypeError):
    """An argument has the wrong type or dtype."""


class TooLarge(BadValue, MemoryError):
    """A result, or the scratch for it, does not fit in memory."""


@contextmanager
def error_context(operator: str) -> Iterator[None]:
    """Name the operator in any error. Of nested ones, the outermost is what the user called."""
    try:
        yield
    except Error as error:
        error.operator = operator
        raise


def brief(value: object) -> str:
    """A caller's value, for a message. It may be vast, and Python refuses to print some numbers."""
    with suppress(ValueError):
        if len(text := repr(value)) <= 60:
            return text
    if isinstance(value, int):
        return f"an integer of {value.bit_length():,} bits"
    return f"a {type(value).__name__}"
