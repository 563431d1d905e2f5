"""Bags of many tables from one registered operator for each, which any tracer or device takes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from demitasse.torch.functions import embedding_bag


def pool_each(
    tables: Sequence[Tensor],
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    is_mean: bool,
    is_sparse: bool,
) -> Tensor:
    """No size depends on values: each table gets all the indices, and skips the others'."""
    starts, stops = (x.reshape(len(tables), -1) for x in (offsets[:-1], offsets[1:]))
    places, parts = torch.arange(indices.shape[0], device=indices.device), []
    # A negative index must stay an error, so it may not be the one that is skipped.
    indices = torch.where(indices == -1, -2, indices.long())
    for number, table in enumerate(tables):
        bounds = torch.cat([offsets[:1], starts[number, :1], stops[number], offsets[-1:]])
        mine = indices.masked_fill((places < bounds[1]) | (places >= bounds[-2]), -1)
        bags = embedding_bag(
            table,
            mine,
            "sum",
            offsets=bounds,
            weights=weights,
            padding_idx=-1,
            sparse_grad=is_sparse,
            dtype=torch.promote_types(table.dtype, torch.float32),
        )[1:-1]
        lengths = stops[number] - starts[number]
        parts.append(bags / lengths.clamp(min=1)[:, None] if is_mean else bags)
    return torch.cat(parts, 1)
