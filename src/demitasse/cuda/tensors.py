"""Tensors to and from NumPy, and between dtypes by the rules of the CPU kernels."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from demitasse.cuda.arrays import DeviceArray
from demitasse.ir.dtypes import DType, NumPyArray, real
from demitasse.jit.types import BY_NAME, U64, Type

#: Complex numbers are here to be refused by the operators, in their own words.
TO_NUMPY: dict[torch.dtype, DType] = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name, name))
    for name in [*BY_NAME, "complex64", "complex128"]
}
TO_TORCH = {ours: theirs for theirs, ours in TO_NUMPY.items()}
_BFLOAT16 = TO_NUMPY[torch.bfloat16]
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def wrap(tensor: Tensor) -> DeviceArray:
    return DeviceArray(tensor, TO_NUMPY[tensor.dtype])


def from_numpy(array: NumPyArray) -> Tensor:
    """On the same memory."""
    if array.dtype.type is _BFLOAT16.type:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def upload(values: Any, device: torch.device, name: str = "an argument") -> Tensor:
    """In the order of the current stream. The driver stages the values, so it need not wait."""
    array = np.asarray(values)
    copy = from_numpy(np.array(array, real(array.dtype, name), order="C"))
    return copy.to(device, non_blocking=True)


def bits(tensor: Tensor) -> Tensor:
    """As signed integers, which every PyTorch function that only moves values takes."""
    return tensor.view(_SIGNED[tensor.itemsize])


def working(tensor: Tensor, type: Type) -> Tensor:
    """In a type to compute in. PyTorch has no arithmetic on uint64, so int64 holds its bits."""
    result = convert(tensor, getattr(torch, type.name))
    return bits(result) if type is U64 else result


def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats round once, and saturate on the way to integers."""
    if tensor.dtype == dtype or dtype == torch.bool or not tensor.is_floating_point():
        return tensor.to(dtype)
    if not dtype.is_floating_point:
        return _saturated(tensor.double(), dtype)
    if tensor.dtype == torch.float64 and dtype.itemsize == 2:  # PyTorch goes by way of float32.
        single = tensor.float()
        toward_zero = bits(single) - (single.abs() > tensor.abs()).int()
        tensor = (toward_zero | (single != tensor).int()).view(torch.float32)
    return tensor.to(dtype)


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    is_high = x >= float(limits.max + 1)
    inside = torch.where(is_high | x.isnan(), 0, x.clamp(min=float(limits.min))).to(dtype)
    return torch.where(is_high, limits.max if limits.min else -1, bits(inside)).view(dtype)
