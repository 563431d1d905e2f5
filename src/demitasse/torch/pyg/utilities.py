"""In place of PyG's `scatter`, `segment`, `softmax` and `spmm`."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import torch

from demitasse.errors import Error, error_context
from demitasse.torch import state
from demitasse.torch.pyg import inputs, programs
from demitasse.torch.pyg.groups import reduce_groups, softmax_groups
from demitasse.torch.pyg.neighbours import reduce_neighbours

_SUMS = {"sum": "sum", "add": "sum", "mean": "mean"}
_REDUCERS = _SUMS | {"max": "max", "amax": "max", "min": "min", "amin": "min"}


def scatter(theirs: Any, src: Any, index: Any, dim: Any, dim_size: Any, reduce: Any) -> Any:
    index = inputs.unwrapped(index)
    if inputs.are_rows(src, index) and inputs.is_axis(dim, src) and type(reduce) is str:
        count = int(index.max()) + 1 if dim_size is None else dim_size
        if reduce in _REDUCERS and inputs.is_count(count):
            with suppress(Error):
                return reduce_groups(src, index, _REDUCERS[reduce], count, dim % src.ndim)
    return NotImplemented


def segment(theirs: Any, src: Any, ptr: Any, reduce: Any) -> Any:
    if not (inputs.are_rows(src, ptr) and reduce in ("sum", "mean", "max", "min")):
        return NotImplemented
    is_extreme = reduce in ("max", "min")
    # At ties PyTorch's gradient depends on its sign, and torch_scatter has rules of its own.
    has_rival = sys.modules["torch_geometric.typing"].WITH_TORCH_SCATTER
    if int(ptr[-1]) != len(src) or (is_extreme and (has_rival or state.needs_autograd([src]))):
        return NotImplemented
    with suppress(Error):
        result = reduce_groups(src, programs.label_rows(ptr)[0], reduce, len(ptr) - 1, 0)
        return result.masked_fill_(result.isinf(), 0) if is_extreme else result
    return NotImplemented


def softmax(theirs: Any, src: Any, index: Any, ptr: Any, num_nodes: Any, dim: Any) -> Any:
    groups = inputs.unwrapped(index) if ptr is None else ptr
    if not (inputs.are_rows(src, groups) and inputs.is_axis(dim, src) and inputs.is_finite(src)):
        return NotImplemented
    with suppress(Error):
        if ptr is None:
            count = int(groups.max()) + 1 if num_nodes is None else num_nodes
            if inputs.is_count(count):
                return softmax_groups(src, groups, count, dim % src.ndim)
        elif dim % src.ndim == 0 and int(ptr[-1]) == len(src):
            return softmax_groups(src, programs.label_rows(ptr)[0], len(ptr) - 1, 0)
    return NotImplemented


def spmm(theirs: Any, src: Any, other: Any, reduce: Any) -> Any:
    if type(src) is not torch.Tensor or src.layout is not torch.sparse_csr or src.requires_grad:
        return NotImplemented
    if src.ndim != 2 or reduce not in ("sum", "add", "mean") or not state.is_eager([other]):
        return NotImplemented
    offsets, columns, values = src.crow_indices(), src.col_indices(), src.values()
    if not (inputs.are_rows(other, columns) and other.ndim == 2 and values.dtype is other.dtype):
        return NotImplemented
    if values.ndim != 1 or len(other) != src.shape[1] or torch.is_autocast_enabled("cpu"):
        return NotImplemented
    with error_context("spmm"):  # PyTorch would not check the indices, so the error is ours.
        (rows,) = programs.label_rows(offsets)
        edges = torch.stack([columns, rows.to(columns.dtype)])
        return reduce_neighbours(other, edges, values[:, None], _SUMS[reduce], 1, src.shape[0])
