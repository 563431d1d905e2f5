"""Functions under `torch.jit.script`, which cannot compile their Python.

It is handed a twin with the same parameters, whose body is one call of an operator in
`torch.ops.demitasse_script`. That operator's kernel is the function itself. Saved programs hold
these names, with the options by keyword.
"""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("demitasse_script", "DEF")
#: From the annotations of twins to the types of schemas. `Any` leaves a check to the function.
_TYPES = {
    "Tensor": "Tensor",
    "Tensor | None": "Tensor?",
    "list[Tensor]": "Tensor[]",
    "tuple[Tensor, Tensor]": "(Tensor, Tensor)",
    "tuple[Tensor, Tensor, Tensor]": "(Tensor, Tensor, Tensor)",
}


def make_scriptable(function: Any, types: dict[str, str]) -> None:
    """`types` has the annotation of each parameter that a script may pass, and of `return`."""
    name, types = function.__name__, dict(types)
    returns = types.pop("return")
    types = {key: text if text in _TYPES else "Any" for key, text in types.items()}
    declared = ", ".join([f"{_TYPES.get(text, text)} {key}" for key, text in types.items()])

    def kernel(**arguments: Any) -> Any:
        if type(arguments.get("dtype")) is int:  # As TorchScript holds one.
            arguments["dtype"] = torch.ops.aten.empty([0], dtype=arguments["dtype"]).dtype
        return function(**arguments)

    @cache
    def twin() -> Any:
        parameters = inspect.signature(function).parameters
        texts, is_optional = [], False
        for key, text in types.items():
            has_default = (default := parameters[key].default) is not inspect.Parameter.empty
            is_optional |= has_default  # TorchScript has no defaults after a `*`.
            texts.append(
                f"{key}: {text}" + f" = {default if has_default else None!r}" * is_optional
            )
        call = f"torch.ops.demitasse_script.{name}({', '.join([f'{x}={x}' for x in types])})"
        return defined(name, f"def {name}({', '.join(texts)}) -> {returns}:\n    return {call}\n")

    # A call may write to `out` and return it, so TorchScript must neither drop it nor move it.
    _LIBRARY.define(f"{name}(*, {declared}) -> {_TYPES[returns]}", "CONSERVATIVE")
    _LIBRARY.impl(name, kernel, "CompositeImplicitAutograd")
    function.__prepare_scriptable__ = twin


def defined(name: str, source: str) -> Callable[..., Any]:
    """TorchScript asks Python for a function's source, and stores it under its module's name."""
    file = f"<demitasse {hash(source):x}>"
    scope: dict[str, Any] = {"__name__": "demitasse", "torch": torch, "Tensor": Tensor, "Any": Any}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    function: Callable[..., Any] = scope[name]
    return function
