"""Reductions and the softmax over rows that have ids, with the gradients that PyG's have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from demitasse.torch import state
from demitasse.torch.pyg import programs, recording


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A 1-D tensor, as one that broadcasts along the other axes."""
    return values.view(*[1] * axis, -1, *[1] * (rank - axis - 1))


class Reduction(NamedTuple):
    """A sum, max or min of `x` by `ids`."""

    reduce: str
    size: int
    axis: int

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return programs.reduce_rows(x, ids, reduce=self.reduce, count=self.size, axis=self.axis)[0]

    def backward(self, grad: Tensor, wanted: Sequence[bool], x: Any, ids: Tensor) -> Sequence[Any]:
        if self.reduce == "sum":
            return grad.index_select(self.axis, ids), None
        return *programs.extreme_rows_grad(grad, x, ids, reduce=self.reduce, axis=self.axis), None

    def plain(self, x: Tensor, ids: Tensor) -> Tensor:
        zeros = x.new_zeros([*x.shape[: self.axis], self.size, *x.shape[self.axis + 1 :]])
        spread = along(ids.long(), self.axis, x.ndim).expand_as(x)
        if self.reduce == "sum":
            return zeros.scatter_add(self.axis, spread, x)
        return zeros.scatter_reduce(self.axis, spread, x, f"a{self.reduce}", include_self=False)


def reduce_groups(x: Tensor, ids: Tensor, reduce: str, count: int, axis: int) -> Tensor:
    if reduce in ("max", "min"):
        return recording.run(Reduction(reduce, count, axis), x, ids)
    total = recording.run(Reduction("sum", count, axis), x, ids, keeps_first=False)
    return total if reduce == "sum" else mean_of(total, ids, axis)


def mean_of(total: Tensor, ids: Tensor, axis: int) -> Tensor:
    counts = torch.bincount(ids, minlength=total.shape[axis]).clamp_(min=1)
    return total / along(counts.to(total.dtype), axis, total.ndim)


def softmax_groups(x: Tensor, ids: Tensor, count: int, axis: int) -> Tensor:
    if state.needs_autograd([x]):
        return recording.private(_Softmax.apply(x, ids, count, axis))
    return programs.softmax_rows(x, ids, count=count, axis=axis)[0]


class _Softmax(state.SingleLevelFunction):  # type: ignore[misc]
    """It keeps its result, and so sorts the ids only once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, count: int, axis: int) -> Tensor:
        (shares,) = programs.softmax_rows(x, ids, count=count, axis=axis)
        ctx.summing = Reduction("sum", count, axis)
        ctx.save_for_backward(shares, ids)
        return shares

    @staticmethod
    @state.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (shares, ids), summing = ctx.saved_tensors, ctx.summing
        terms = shares * (grad.to_dense() if grad.is_sparse else grad)
        is_direct = not terms.requires_grad and state.is_eager([terms])
        totals = (summing.forward if is_direct else summing.plain)(terms, ids)
        spread = totals.index_select(summing.axis, ids)
        return torch.addcmul(terms, shares, spread, value=-1), None, None, None
