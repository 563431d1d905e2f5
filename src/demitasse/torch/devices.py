"""All that depends on where a tensor lies: its address, the front that runs on it, its results.

On the CPU, a tensor is read in place as a NumPy array, and a result's memory becomes a tensor's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demitasse.eager.arrays import NumPyArray
from demitasse.eager.calls import Call
from demitasse.eager.front import NUMPY
from demitasse.eager.sparse_rows import SparseRows
from demitasse.errors import BadType, BadValue, Error
from demitasse.torch.dtypes import TO_NUMPY, numpy_dtype

_BFLOAT16 = TO_NUMPY[torch.bfloat16]
_TYPE_STRINGS = {theirs: ours.str for theirs, ours in TO_NUMPY.items()}


def check_supported(tensor: Tensor, name: str) -> None:
    if not tensor.is_cpu:
        raise BadValue(f"{name} is on {tensor.device}, but must be in the CPU's memory")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise BadType(f"{name} is a {kind} tensor, but must be dense")


def compute(call: Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    try:
        arrays = [*map(_array, tensors, call.names)]
    except Error as error:
        error.operator = call.definition.name
        raise
    return [*map(adopt, call.results(NUMPY, arrays))]


class _Memory:
    """Shows a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing it for good."""

    __slots__ = ("__array_interface__", "owner")
    __array_interface__: dict[str, Any]
    owner: Tensor


def _array(tensor: Tensor | None, name: str) -> NumPyArray | None:
    if tensor is None:
        return None
    check_supported(tensor, name)
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    shape, dtype, address = tuple(tensor.shape), tensor.dtype, tensor.data_ptr()
    if dtype not in _TYPE_STRINGS or 0 in shape:
        return np.empty(shape, numpy_dtype(dtype, name))
    size, offset = dtype.itemsize, tensor.storage_offset()
    if tensor.is_contiguous():
        strides, reach = None, tensor.nbytes
    else:
        strides = tuple([stride * size for stride in tensor.stride()])
        reach = size + sum([(n - 1) * stride for n, stride in zip(shape, strides, strict=True)])
    # Sharded training frees the storage of a parameter and leaves its shape.
    if not address or tensor.untyped_storage().nbytes() < offset * size + reach:
        raise BadValue(f"{name} has shape {shape}, but its storage does not hold that much")
    memory = _Memory()
    memory.owner = tensor
    memory.__array_interface__ = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "strides": strides,
        "typestr": _TYPE_STRINGS[dtype],
    }
    array = np.asarray(memory)
    return array.view(_BFLOAT16) if dtype is torch.bfloat16 else array


def adopt(result: Any) -> Tensor:
    """A tensor on the memory of an array, or of a sparse gradient."""
    if type(result) is SparseRows:
        rows, values = adopt(result.indices)[None], adopt(result.values)
        return torch.sparse_coo_tensor(
            rows, values, result.shape, is_coalesced=True, check_invariants=False
        )
    if result.dtype == _BFLOAT16:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(result)


def sparse_rows(grad: Tensor) -> SparseRows:
    """The gradient of some rows, from a COO tensor. Entries for the same row are added."""
    if grad.sparse_dim() != 1:
        raise BadValue(f"grad has {grad.sparse_dim()} sparse axes, but only its first may be")
    grad = grad.coalesce()
    rows, values = _array(grad.indices()[0], "grad"), _array(grad.values(), "grad")
    return SparseRows(rows, values, tuple(grad.shape))
