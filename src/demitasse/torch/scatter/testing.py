"""The names of `torch_scatter.testing`, over which tests written for torch_scatter range."""

from __future__ import annotations

from typing import Any

import torch

from demitasse.torch.scatter._reductions import SEGMENT_REDUCERS

__all__ = ["devices", "dtypes", "grad_dtypes", "reductions", "tensor"]

reductions = [*SEGMENT_REDUCERS]
grad_dtypes = [torch.float32, torch.float64]
dtypes = [torch.float16, torch.bfloat16, *grad_dtypes, torch.int32, torch.int64]
devices = [*map(torch.device, ["cpu", "cuda:0"][: 1 + torch.cuda.is_available()])]


def tensor(x: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
    """Nested lists as a tensor. None stays None."""
    if x is None:
        return None
    return torch.tensor(x).to(device, dtype)
