"""The table of the primitives' lowerings for a GPU, and what each is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from demitasse.cuda.tensors import TO_TORCH


class Job(NamedTuple):
    device: torch.device
    #: Those of the outputs, from the operator's shape rule.
    specs: Sequence[Any]

    def empty(self, number: int = 0) -> Tensor:
        spec = self.specs[number]
        return torch.empty(spec.shape, dtype=TO_TORCH[spec.dtype], device=self.device)


#: It gives the outputs in any dtype and layout, or None if it has updated its leading inputs.
Lowering = Callable[[Any, Any, Job], Sequence[Tensor] | None]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[type, Lowering] = {}


def lowering(*kinds: type) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(kinds, function))
        return function

    return register
