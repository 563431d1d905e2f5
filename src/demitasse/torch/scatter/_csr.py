"""The CSR functions: segments between consecutive pointers, along the pointers' last axis."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.torch.checks import checked
from demitasse.torch.functions import segment_broadcast
from demitasse.torch.portable import portable
from demitasse.torch.scatter._groups import (
    by_pointers,
    flat_offsets,
    last_axis,
    out_size,
    resized,
    spans,
    with_a_pointer,
)
from demitasse.torch.scatter._reductions import SEGMENT_REDUCERS, extreme, reduced
from demitasse.torch.tracing import largest


@portable
def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Reduce each range from `indptr[..., i]` to `indptr[..., i + 1]`. `out` is overwritten.

    `reduce` is sum (or add), mean, min or max. Rows outside all ranges are ignored.
    """
    if type(reduce) is not str or reduce not in SEGMENT_REDUCERS:
        checked("segment_csr", choice, reduce, "reduce", SEGMENT_REDUCERS)
    return _written(reduced(by_pointers("segment_csr", src, indptr), reduce, None), indptr, out)


@portable
def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of each segment. See `segment_csr`."""
    return _written(reduced(by_pointers("segment_csr", src, indptr), "sum", None), indptr, out)


@portable
def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """The mean of each segment, rounded toward zero for integers. See `segment_csr`."""
    return _written(reduced(by_pointers("segment_csr", src, indptr), "mean", None), indptr, out)


@portable
def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The least of each segment, and its position as in `scatter_min`."""
    values, winners = extreme(by_pointers("segment_csr", src, indptr), "min", None)
    return _written(values, indptr, out), winners


@portable
def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The largest of each segment, and its position as in `scatter_max`."""
    values, winners = extreme(by_pointers("segment_csr", src, indptr), "max", None)
    return _written(values, indptr, out), winners


segment_add_csr = segment_sum_csr


@portable
def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Repeat row `i` over its range. The length is that of `out`, or else the last pointer."""
    dim = last_axis("gather_csr", src, indptr, "indptr")
    indptr = with_a_pointer(indptr)
    checked("gather_csr", _check_count, src, indptr)
    length: Any = None if out is None else out_size("gather_csr", out, src, dim)
    if spans(indptr, length):
        return segment_broadcast(src, offsets=indptr, out=out)
    if length is None:
        length = largest(indptr[..., -1])
    zeros = src.new_zeros(resized(src, dim, 1))
    values = torch.cat([zeros, src, zeros], dim).flatten(0, dim)
    rows = segment_broadcast(
        values, offsets=flat_offsets("gather_csr", indptr, src.shape[:dim], length)
    )
    if torch.compiler.is_compiling():
        torch._check(rows.shape[0] == math.prod(src.shape[:dim]) * length)
    rows = rows.reshape(resized(src, dim, length))
    return rows if out is None else out.copy_(rows)


def _check_count(src: Tensor, indptr: Tensor) -> None:
    if indptr.shape[-1] != (rows := src.shape[indptr.ndim - 1]) + 1:
        rule = f"needs one pointer more than the {rows} rows of src"
        raise BadValue(f"indptr has shape {tuple(indptr.shape)}, but {rule}")


def _written(result: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    out_size("segment_csr", out, result, indptr.ndim - 1, result)
    return out.copy_(result)
