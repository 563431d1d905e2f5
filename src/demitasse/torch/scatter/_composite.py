"""The functions of `torch_scatter.composite`. Here each is one operator."""

from __future__ import annotations

import torch
from torch import Tensor

from demitasse.errors import BadValue
from demitasse.torch.checks import refusal
from demitasse.torch.functions import reduce_front, segment_softmax
from demitasse.torch.portable import portable
from demitasse.torch.scatter._groups import Groups, by_index


@portable
def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax of each group, in the shape of `src`."""
    return _shares(_floating("scatter_softmax", src, index, dim, None, dim_size), log=False)


@portable
def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`. It needs no `eps`, and does not use it."""
    return _shares(_floating("scatter_log_softmax", src, index, dim, None, dim_size), log=True)


@portable
def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """`log(sum(exp(x)))` of each group, or 0 if it is empty. `eps` is not used.

    The old contents of `out` are one more term.
    """
    groups = _floating("scatter_logsumexp", src, index, dim, out, dim_size)
    if out is None:
        return groups.reduce("logsumexp", fill_value=0)
    return out.copy_(reduce_front(torch.stack([out, groups.reduce("logsumexp")]), "logsumexp"))


@portable
def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """The standard deviation of each group, or 0 if it has fewer than two elements.

    The sums of squared deviations are added into `out`, and the result is a new tensor.
    """
    groups = by_index("scatter_std", src, index, dim, out, dim_size)
    dtype = src.dtype if src.is_floating_point() else torch.get_default_dtype()
    if out is None:
        return groups.reduce("std", ddof=int(unbiased), fill_value=0, dtype=dtype)
    count = groups.reduce("count")
    out.add_((groups.reduce("var", fill_value=0) * count).to(out.dtype))
    variance = out / (count - int(unbiased)).clamp(min=1)
    is_flat = variance == 0  # Where the root has no slope.
    return variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)


def _floating(
    name: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: int | None
) -> Groups:
    groups = by_index(name, src, index, dim, out, size)
    if not src.is_floating_point():
        raise refusal(name, BadValue(f"src has dtype {src.dtype}, but must be floating-point"))
    return groups


def _shares(groups: Groups, log: bool) -> Tensor:
    shares = segment_softmax(groups.rows, log=log, **groups.segments)
    return shares if groups.shape is None else shares.reshape(groups.src.shape)
