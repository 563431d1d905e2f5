"""Diverting the calls of a function, by whatever name they reach it.

The function object stays and its code is replaced, so references that were taken earlier are
diverted too. It wraps a copy of itself, where TorchScript finds its source. Its parameters stay
the same, because the compiler remembers those of each function that it has seen.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from demitasse.torch import state

_FRONT = (
    "lambda {names}: {theirs}({names}) "
    "if {is_compiling}() or (_result := {ours}({theirs}, {names})) is NotImplemented else _result"
)
#: For each diverted function, the globals that its new code reads.
_diverted: dict[Any, list[str]] = {}


def divert(function: Any, ours: Callable[..., Any]) -> None:
    """`ours` takes the original, then all arguments in order. It declines with `NotImplemented`."""
    if function in _diverted or not _is_simple(function):
        return
    code = function.__code__
    theirs = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    theirs.__qualname__, theirs.__annotations__ = function.__qualname__, function.__annotations__
    parts = {"ours": state.untraced(ours), "theirs": theirs}
    parts["is_compiling"] = torch.compiler.is_compiling
    aliases = {part: f"_demitasse_{code.co_name}_{part}" for part in parts}
    function.__globals__.update({aliases[part]: value for part, value in parts.items()})
    front = eval(_FRONT.format(names=", ".join(parameters(theirs)), **aliases)).__code__
    _diverted[function], function.__wrapped__ = [*aliases.values()], theirs
    function.__code__ = front.replace(
        co_name=code.co_name, co_filename=code.co_filename, co_firstlineno=code.co_firstlineno
    )


def restore_all() -> None:
    while _diverted:
        function, aliases = _diverted.popitem()
        function.__code__ = vars(function).pop("__wrapped__").__code__
        for alias in aliases:
            del function.__globals__[alias]


def parameters(function: Any) -> tuple[str, ...]:
    code = function.__code__
    names: tuple[str, ...] = code.co_varnames[: code.co_argcount]
    return names


def _is_simple(function: Any) -> bool:
    """PyG's all are, but someone may have put a wrapper in the place of one."""
    if type(function) is not FunctionType or function.__closure__:
        return False
    code = function.__code__
    is_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    home = function.__globals__.get("__name__", "")
    is_pygs = home.startswith("torch_geometric.") or home.endswith(("_propagate", "_edge_updater"))
    return bool(is_pygs and not (is_variadic or code.co_kwonlyargcount))
