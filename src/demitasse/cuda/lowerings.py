"""The table of the primitives' lowerings for a GPU, and what each is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from demitasse.cuda.launches import launch
from demitasse.cuda.tensors import TO_TORCH


class Job:
    """Does at once what a lowering asks. A `Recorder` writes it down instead."""

    #: Even the least elementwise work is a kernel of ours.
    fuses = False
    #: An input that the result equals wherever that input is a valid index.
    source: Any = None

    def __init__(self, device: torch.device, specs: Sequence[Any]) -> None:
        #: Those of the outputs, from the operator's shape rule.
        self.device, self.specs = device, specs

    def empty(self, number: int = 0) -> Tensor:
        spec = self.specs[number]
        return torch.empty(spec.shape, dtype=TO_TORCH[spec.dtype], device=self.device)

    def scratch(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, programs: int, *arguments: Any) -> None:
        launch(kernel, programs, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For work that needs real tensors. Any that it gives a kernel must start its memory."""
        return function(*arguments)

    def view(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """As `call`, for a tensor of one dtype that may start anywhere."""
        return function(*arguments)

    def holds(self, test: Callable[..., bool], *arguments: Any) -> bool:
        """A test of real tensors that nearly always passes."""
        return test(*arguments)

    def cases(self, condition: Any) -> Iterable[bool]:
        """The values that a condition can have, which may follow from what a `call` gave."""
        return [condition]

    def require_tensors(self) -> None:
        """What follows calls PyTorch directly, so it cannot be recorded."""


#: It gives the outputs in any dtype and layout, or None if it has updated its leading inputs.
Lowering = Callable[[Any, Any, Job], Sequence[Tensor] | None]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[type, Lowering] = {}
#: The primitives whose lowerings do all through their job, and give what its `empty` gave.
RECORDABLE: set[type] = set()


def lowering(*kinds: type, is_recordable: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(kinds, function))
        RECORDABLE.update(kinds if is_recordable else ())
        return function

    return register


#: For primitives whose result is one integer that the host learns first, and so keeps.
FINDINGS: dict[type, Callable[[Any, Any], int]] = {}
