"""PyTorch's dtypes and NumPy's, which the rules of operators are written in."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch

from demitasse.errors import BadType
from demitasse.jit.types import BY_NAME
from demitasse.ops.dtypes import DType
from demitasse.ops.spec import Spec, Symbolic

Symbolic.register(torch.SymInt)

#: Complex numbers are here to be refused by the operators, in their own words.
TO_NUMPY: dict[torch.dtype, DType] = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name, name))
    for name in [*BY_NAME, "complex64", "complex128"]
}
TO_TORCH = {ours: theirs for theirs, ours in TO_NUMPY.items()}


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
