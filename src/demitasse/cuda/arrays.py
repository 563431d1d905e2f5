"""`DeviceArray`: a tensor on a GPU, as the rules of operators and the blobs of nets see it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from demitasse.ir.dtypes import DType, NumPyArray

if TYPE_CHECKING:
    from torch import Tensor


class LateIndexError(IndexError):
    """For a check that was not waited for. It is no `Error`, as for those a call is tried again."""


class DeviceArray:
    """It has NumPy's dtype, and as much of an array's interface as recurrences need."""

    __slots__ = ("call", "dtype", "notes", "shape", "tensor")

    def __init__(self, tensor: Tensor, dtype: DType, call: Any = None) -> None:
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), dtype
        #: If it is a caller's tensor, or a view of one, in a call that writes nothing: the call's
        #: tensors, and a dict for their surveys. Only then may its check go without a wait.
        self.call = call
        #: What has been worked out from its values, such as their order. So one that is an input
        #: of operators must not outlive the call that it was made for.
        self.notes: dict[Any, Any] = {}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        """Rules tell an array from None so."""
        return True

    def __getitem__(self, key: Any) -> DeviceArray:
        return DeviceArray(self.tensor[key], self.dtype)

    def __setitem__(self, key: Any, values: DeviceArray) -> None:
        self.tensor[key] = values.tensor

    def __iadd__(self, other: DeviceArray) -> DeviceArray:
        self.tensor += other.tensor
        return self

    def reshape(self, shape: Sequence[int]) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(tuple(shape)), self.dtype)

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.new_empty(self.shape).copy_(self.tensor), self.dtype)

    def sum(self, axis: int) -> DeviceArray:
        return DeviceArray(self.tensor.sum(axis), self.dtype)

    def download(self) -> NumPyArray:
        """A row-major copy in the CPU's memory."""
        import torch

        array = np.empty(self.shape, self.dtype)
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # It takes no bfloat16.
        bits.view(self.tensor.dtype).copy_(self.tensor)
        return array


def on_host(value: Any) -> Any:
    return value.download() if type(value) is DeviceArray else value
