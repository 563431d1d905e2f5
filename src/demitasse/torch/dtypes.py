"""PyTorch's dtypes and NumPy's, which the rules of operators are written in."""

from __future__ import annotations

from typing import Any

import torch

from demitasse.cuda.tensors import TO_NUMPY
from demitasse.errors import BadType
from demitasse.ir.dtypes import DType
from demitasse.ir.spec import Spec, Symbolic

Symbolic.register(torch.SymInt)


def numpy_dtype(dtype: torch.dtype, name: str) -> DType:
    if dtype not in TO_NUMPY:
        raise BadType(f"{name} has dtype {dtype}, which no operator takes")
    return TO_NUMPY[dtype]


def numpy_options(options: dict[str, Any]) -> dict[str, Any]:
    if isinstance(dtype := options.get("dtype"), torch.dtype):
        return options | {"dtype": numpy_dtype(dtype, "the result")}
    return options


def spec_of(tensor: torch.Tensor, name: str) -> Spec:
    return Spec(tensor.shape, numpy_dtype(tensor.dtype, name))
