"""Calls under `torch.fx`, where each is one node.

No call looks for proxies until it has failed on one, so that others pay nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy
from torch.fx.node import map_aggregate

from demitasse.errors import BadType


def refuse_proxy(value: Any, name: str) -> None:
    """Before any use of it, which would leave a node."""
    if isinstance(value, Proxy):
        raise BadType(f"{name} is a proxy of torch.fx, which has no values")


def node_for(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A proxy for the result, or None if no argument holds a proxy."""
    leaves: list[Any] = []
    if not torch.compiler.is_dynamo_compiling():
        for value in (*args, *kwargs.values()):
            try:
                map_aggregate(value, leaves.append)
            except RecursionError:  # A list that holds itself.
                return None
    for leaf in leaves:
        if isinstance(leaf, Proxy):
            return leaf.tracer.create_proxy("call_function", function, args, kwargs)
    return None
