# `make generate` writes this file.
from collections.abc import Sequence
from typing import Any, Literal, Protocol, SupportsFloat, SupportsIndex, TypeAlias, overload

import numpy as np
import numpy.typing as npt
import torch
from demitasse.ops import quantized_rows
from demitasse.torch.quantized_rows import QuantizedRows
from demitasse.torch.optimizers import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad, SparseAdam
from demitasse.ir.geometry import PaddingName
from demitasse.ops.sorted_segments import Segments
from demitasse.ops.sparse_rows import SparseRows

class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_ArrayLike: TypeAlias = npt.ArrayLike | _DLPack | Sequence[_ArrayLike]
_PerAxis: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def adagrad(param: torch.Tensor, grad: _ArrayLike | SparseRows, moment: torch.Tensor, *,
    lr: SupportsFloat, eps: SupportsFloat = 1e-10, weight_decay: SupportsFloat = 0) -> None: ...
def adam(param: torch.Tensor, grad: _ArrayLike | SparseRows, moment1: torch.Tensor,
    moment2: torch.Tensor, *, lr: SupportsFloat, step: SupportsIndex, beta1: SupportsFloat = 0.9,
    beta2: SupportsFloat = 0.999, eps: SupportsFloat = 1e-08,
    weight_decay: SupportsFloat = 0) -> None: ...
def rowwise_adagrad(param: torch.Tensor, grad: _ArrayLike | SparseRows, moment: torch.Tensor, *,
    lr: SupportsFloat, eps: SupportsFloat = 1e-10, weight_decay: SupportsFloat = 0) -> None: ...
def sgd(param: torch.Tensor, grad: _ArrayLike | SparseRows, *, lr: SupportsFloat,
    weight_decay: SupportsFloat = 0) -> None: ...

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad", "SparseAdam", "adagrad", "adam",
    "rowwise_adagrad", "sgd"]
