"""Calls under `torch.jit.trace`, where a size such as `x.size(0)` is a tensor.

The tracer would record its value as a constant. It does follow a tensor into a TorchScript
function, so the operator is called from one, which reads the number at each run.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from demitasse.torch import state
from demitasse.torch.scripting import defined


class TracedOption(NamedTuple):
    """An option that was computed from traced tensors: a TorchScript expression of its operand."""

    expression: str
    operand: Any


def call_scripted(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors: list[Tensor] = []

    def text(value: Any) -> str:
        if isinstance(value, TracedOption):
            return value.expression.format(text(value.operand))
        if isinstance(value, Tensor):
            tensors.append(value)
            return f"x{len(tensors) - 1}"
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else str(value)

    arguments = [*map(text, args), *[f"{name}={text(x)}" for name, x in kwargs.items()]]
    parameters = ", ".join([f"x{number}" for number in range(len(tensors))])
    call = f"torch.ops.{op.overloadpacket}({', '.join(arguments)})"
    return _compiled(f"def call({parameters}):\n    return {call}\n")(*tensors)


def largest(values: Tensor, more: int = 0) -> Any:
    """The largest of some integers plus `more`, or else 0, as a size that a tracer follows."""
    if state.is_jit_tracing():
        return torch.nn.functional.pad(values.reshape(-1).long() + more, (0, 1)).max()
    size = values.long().max().clamp(min=-more).item() + more if values.numel() else 0
    torch._check(size >= 0)
    return size


def is_traced(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(is_traced, value))
    return isinstance(value, TracedOption)


@lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return torch.jit.script(defined("call", source))
