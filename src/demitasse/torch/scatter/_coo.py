"""The COO functions: an index whose last axis is the one to reduce or gather along."""

from __future__ import annotations

import math

from torch import Tensor

from demitasse.ir.arguments import choice
from demitasse.torch.checks import checked
from demitasse.torch.functions import segment_broadcast
from demitasse.torch.portable import portable
from demitasse.torch.scatter._groups import Groups, by_index, flat_ids, last_axis, out_size, resized
from demitasse.torch.scatter._reductions import SEGMENT_REDUCERS, extreme, reduced


@portable
def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """`scatter` along the last axis of `index`. `reduce` is sum (or add), mean, min or max."""
    if type(reduce) is not str or reduce not in SEGMENT_REDUCERS:
        checked("segment_coo", choice, reduce, "reduce", SEGMENT_REDUCERS)
    return reduced(_groups(src, index, out, dim_size), reduce, out)


@portable
def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The sum of each segment. See `segment_coo`."""
    return reduced(_groups(src, index, out, dim_size), "sum", out)


@portable
def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """The mean of each segment, rounded toward zero for integers. See `segment_coo`."""
    return reduced(_groups(src, index, out, dim_size), "mean", out)


@portable
def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The least of each segment, and its position as in `scatter_min`."""
    return extreme(_groups(src, index, out, dim_size), "min", out)


@portable
def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The largest of each segment, and its position as in `scatter_max`."""
    return extreme(_groups(src, index, out, dim_size), "max", out)


segment_add_coo = segment_sum_coo


@portable
def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The rows of `src` that `index` names, along its last axis. `out` is overwritten."""
    dim = last_axis("gather_coo", src, index, "index")
    if out is not None:
        out_size("gather_coo", out, src, dim, index)
    if dim == 0:
        return segment_broadcast(src, ids=index, out=out)
    batch, count = src.shape[:dim], index.shape[-1]
    ids = flat_ids(index.expand(*batch, count).reshape(math.prod(batch), count, 1), src.shape[dim])
    rows = segment_broadcast(src.flatten(0, dim), ids=ids).reshape(resized(src, dim, count))
    return rows if out is None else out.copy_(rows)


def _groups(src: Tensor, index: Tensor, out: Tensor | None, size: int | None) -> Groups:
    dim = last_axis("segment_coo", src, index, "index")
    return by_index("segment_coo", src, index, dim, out, size)
