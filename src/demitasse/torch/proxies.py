"""Calls under `torch.fx`, where each is one node.

No call looks for proxies until it has failed on one, so that others pay nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy

from demitasse.errors import BadType


def refuse_proxy(value: Any, name: str) -> None:
    """Before any use of it, which would leave a node."""
    if isinstance(value, Proxy):
        raise BadType(f"{name} is a proxy of torch.fx, which has no values")


def node_for(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A proxy for the result, or None if no argument holds a proxy."""
    if torch.compiler.is_dynamo_compiling():
        return None
    pending = [*args, *kwargs.values()]
    seen = set[int]()  # A list may hold itself.
    while pending:
        if isinstance(value := pending.pop(), Proxy):
            return value.tracer.create_proxy("call_function", function, args, kwargs)
        if isinstance(value, (list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending += value
    return None
