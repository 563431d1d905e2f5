"""Reductions of `Groups` with torch_scatter's dtypes, and its rules for `out`."""

from __future__ import annotations

import torch
from torch import Tensor

from demitasse.torch.scatter._groups import Groups

SEGMENT_REDUCERS = ("sum", "add", "mean", "min", "max")
REDUCERS = (*SEGMENT_REDUCERS, "mul")


def reduced(groups: Groups, reduce: str, out: Tensor | None, rounding: str = "trunc") -> Tensor:
    """The old contents of `out` take part. `rounding` is that of a mean of integers."""
    if reduce in ("min", "max"):
        return (groups.extreme(reduce, False) if out is None else extreme(groups, reduce, out))[0]
    dtype = groups.src.dtype
    if reduce == "mul":
        product = groups.reduce("prod").to(dtype)
        return product if out is None else out.mul_(product)
    if reduce != "mean":
        total = groups.reduce("sum")
        total = total if total.dtype is dtype else total.to(dtype)
        return total if out is None else out.add_(total)
    if dtype.is_floating_point and out is None:
        return groups.reduce("mean")
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    total = groups.reduce("sum", dtype=wide)
    total, count = total if out is None else total + out, groups.reduce("count").clamp(min=1)
    mean = torch.div(total, count, rounding_mode=None if dtype.is_floating_point else rounding)
    return mean.to(dtype) if out is None else out.copy_(mean)


def extreme(groups: Groups, reduce: str, out: Tensor | None) -> tuple[Tensor, Tensor]:
    values, winners = groups.extreme(reduce, True)
    if out is None:
        return values, winners
    nobody = groups.src.shape[groups.dim]
    is_better = (values > out if reduce == "max" else values < out) | values.isnan()
    wins = is_better & (winners != nobody)
    return out.copy_(torch.where(wins, values, out)), torch.where(wins, winners, nobody)
