"""`error_context`, in forms that `torch.compile` follows and `torch.jit.trace` does not record."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from demitasse.errors import Error
from demitasse.torch import state


def refusal(name: str, error: Any) -> Any:
    error.operator = name
    return error


def named(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function, and name the operator in its errors."""
    try:
        return function(*arguments)
    except Error as error:
        raise refusal(name, error) from None


def checked(name: str, check: Callable[..., Any], *arguments: Any) -> Any:
    """As `named`, for a check. In a trace, it sees the sizes of the example as integers."""
    if state.is_jit_tracing():
        with state.without_tracer():
            return named(name, check, *arguments)
    return named(name, check, *arguments)
