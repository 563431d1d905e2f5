"""Diverting the calls of a function, by whatever name they reach it.

The function object stays and its code is replaced, so references that were taken earlier are
diverted too. It keeps its globals and wraps a copy of itself, so TorchScript reads its own source.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from demitasse.torch import state

#: Each diverted function, and a copy of what it was.
_originals: dict[Any, Any] = {}


def _front(*args: Any, _ours: Any, _theirs: Any, _is_compiling: Any, **kwargs: Any) -> Any:
    # This runs among another module's globals, so it names none.
    if not _is_compiling():
        result = _ours(_theirs, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return _theirs(*args, **kwargs)


def divert(function: Any, ours: Callable[..., Any]) -> None:
    """`ours` takes the original and then the arguments. It declines with `NotImplemented`."""
    if function in _originals or type(function) is not FunctionType or function.__closure__:
        return
    code = function.__code__
    theirs = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    theirs.__kwdefaults__, theirs.__qualname__ = function.__kwdefaults__, function.__qualname__
    theirs.__annotations__ = function.__annotations__
    _originals[function] = function.__wrapped__ = theirs  # type: ignore[attr-defined]
    function.__kwdefaults__ = {
        "_ours": state.untraced(ours),
        "_theirs": theirs,
        "_is_compiling": torch.compiler.is_compiling,
    }
    function.__code__ = _front.__code__.replace(co_name=code.co_name)


def restore_all() -> None:
    while _originals:
        function, theirs = _originals.popitem()
        function.__code__, function.__kwdefaults__ = theirs.__code__, theirs.__kwdefaults__
        del function.__wrapped__
