"""Helpers for sizes, which may be integers, symbols or the tensors of `torch.jit.trace`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def larger(a: Any, b: Any) -> Any:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return (a + b + abs(a - b)) // 2
    return torch.sym_max(a, b)


def per_axis(value: Any, rank: int) -> list[Any]:
    return [*value] if isinstance(value, Sequence) else [value] * rank


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """With its first axis at `axis` of `rank`, and new axes around it."""
    for number in range(rank - x.ndim):
        x = x.unsqueeze(0 if number < axis else x.ndim)
    return x


def moved(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return x if order == sorted(order) else x.permute(order)


def channels_first(x: Tensor, layout: str) -> Tensor:
    return moved(x, -1, 1) if layout.endswith(("C", "last")) else x


def in_layout(x: Tensor, layout: str) -> Tensor:
    return moved(x, 1, -1) if layout.endswith(("C", "last")) else x


def taken(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """As NumPy's `take`."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return x.index_select(axis, indices.reshape(-1)).reshape(shape)


def chosen(condition: Tensor, x: Tensor, otherwise: float) -> Tensor:
    return torch.where(condition, x, x.new_full((), otherwise))


def counting(count: Any, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int64, device=like.device)
