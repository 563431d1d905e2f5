"""The inputs that we take on. All others are PyG's, to compute or to refuse in its own words."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from demitasse.torch import state

FLOATS = torch.float32, torch.float64
_INDICES = torch.int64, torch.int32


def unwrapped(index: Any) -> Any:
    """The plain tensor of an `Index` or an `EdgeIndex`."""
    if type(index) is Tensor:
        return index
    pyg = sys.modules["torch_geometric"]
    return index.as_tensor() if type(index) in (pyg.Index, pyg.EdgeIndex) else index


def are_rows(x: Any, index: Any) -> bool:
    """Whether they are floats and a list of integers, neither of them empty."""
    if not (state.is_eager([x, index]) and x.dtype in FLOATS and index.dtype in _INDICES):
        return False
    return bool(index.ndim == 1 and x.ndim and x.numel() and index.numel())


def are_edges(edge_index: Any) -> bool:
    if not (state.is_eager([edge_index]) and edge_index.dtype in _INDICES):
        return False
    shape = edge_index.shape
    return len(shape) == 2 and shape[0] == 2 and bool(shape[1])


def is_axis(dim: Any, x: Tensor) -> bool:
    return type(dim) is int and -x.ndim <= dim < x.ndim


def is_count(size: Any) -> bool:
    return type(size) is int and size > 0


def is_finite(x: Tensor) -> bool:
    """PyG's softmax gives NaN for infinities that ours has an answer for."""
    return math.isfinite(x.detach().sum())
