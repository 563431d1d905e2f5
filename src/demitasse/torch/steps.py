"""An optimizer as a function of tensors: a step in place, from a dense or a sparse gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from demitasse.errors import BadValue, error_context
from demitasse.runtime.arrays import check_writable
from demitasse.torch import devices, state
from demitasse.torch.binding import separate
from demitasse.torch.library import Binding, binding_of, invoke


@state.untraced
def _direct_step(binding: Binding, arguments: dict[str, Any]) -> None:
    """For what the registered operator cannot take: a sparse gradient, or an array to update."""
    with error_context(binding.name):
        for name in binding.arrays:
            if name != "grad" and name in arguments and not isinstance(arguments[name], Tensor):
                check_writable(arguments[name], name)
        if isinstance(grad := arguments.get("grad"), Tensor) and grad.is_sparse:
            arguments = arguments | {"grad": devices.sparse_rows(grad, arguments.get("param"))}
    devices.compute(*separate(binding, arguments))


def _written(binding: Binding, arguments: dict[str, Any]) -> list[Tensor]:
    written = []
    for name in binding.arrays:
        if name != "grad" and isinstance(tensor := arguments.get(name), Tensor):
            # The kernel would get a copy, and the step would be lost.
            if not torch.compiler.is_compiling() and tensor.is_neg():
                with error_context(binding.name):
                    raise BadValue(f"{name} is a lazily negated view, but must be writable")
            written.append(tensor)
    return written


def bind(public: Callable[..., Any]) -> Callable[..., Any]:
    binding = binding_of(public)
    targets = len(binding.targets)

    def step(*args: Any, **kwargs: Any) -> None:
        arguments = binding.named(args, kwargs)
        written, grad = _written(binding, arguments), arguments.get("grad")
        with torch.no_grad():
            if len(written) < targets or (isinstance(grad, Tensor) and grad.is_sparse):
                _direct_step(binding, arguments)
            else:
                invoke(*separate(binding, arguments))
        if written and not torch.compiler.is_compiling():  # So autograd notices a stale graph.
            torch.autograd.graph.increment_version(written)

    binding.describe(step, "demitasse.torch")
    return step
