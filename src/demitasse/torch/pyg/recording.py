"""Autograd for a computation that has kernels, and a spelling in PyTorch for all other needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from demitasse.torch import state


class Form(Protocol):
    def forward(self, *tensors: Any) -> Tensor: ...

    def backward(self, grad: Tensor, wanted: Sequence[bool], *tensors: Any) -> Sequence[Any]: ...

    def plain(self, *tensors: Any) -> Tensor:
        """For a gradient that is itself differentiated, batched or traced."""


def run(form: Form, *tensors: Tensor, keeps_first: bool = True) -> Tensor:
    """Without `keeps_first`, the form is linear in that tensor, and `backward` gets None for it."""
    if state.needs_autograd(tensors):
        result: Tensor = _record(form, keeps_first, *tensors)
        return result
    return form.forward(*tensors)


def private(x: Tensor) -> Tensor:
    """A copy to keep for the backward pass, where PyG lets its caller change the tensor."""
    return x.clone() if torch.is_grad_enabled() else x


class _Fused(state.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, form: Form, keeps_first: bool, first: Tensor, *others: Tensor) -> Tensor:
        ctx.form, ctx.shape = form, first.shape
        ctx.save_for_backward(first if keeps_first else None, *others)
        return form.forward(first, *others)

    @staticmethod
    @state.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted, is_recorded = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        grad = grad.to_dense() if grad.is_sparse else grad
        if not is_recorded and state.is_eager([grad]):
            return None, None, *ctx.form.backward(grad.contiguous(), wanted, *ctx.saved_tensors)
        with torch.enable_grad():
            # Views, or the gradient of one tensor would include the path through another.
            tensors = [
                torch.zeros(ctx.shape, dtype=grad.dtype, device="cpu", requires_grad=True)
                if x is None
                else x.view_as(x)
                for x in ctx.saved_tensors
            ]
            result = ctx.form.plain(*tensors)
        inputs = [x for x, want in zip(tensors, wanted, strict=True) if want]
        found = iter(torch.autograd.grad(result, inputs, grad, create_graph=is_recorded))
        return None, None, *[next(found) if want else None for want in wanted]


_record = _Fused.apply
