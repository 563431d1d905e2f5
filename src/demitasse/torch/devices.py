"""All that depends on where a tensor lies: its address, the front that runs on it, its results.

On the CPU, a tensor is read in place, by its address, and a result's memory becomes a tensor's.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demitasse.eager import replays
from demitasse.eager.arrays import NumPyArray
from demitasse.eager.calls import Call
from demitasse.eager.sparse_rows import SparseRows
from demitasse.errors import BadType, BadValue, Error
from demitasse.jit.pool import caller
from demitasse.torch import state
from demitasse.torch.dtypes import TO_NUMPY, numpy_dtype
from demitasse.torch.threads import find_team

_BFLOAT16 = TO_NUMPY[torch.bfloat16]
_TEAM = find_team()


def check_supported(tensor: Tensor, name: str) -> None:
    if not tensor.is_cpu:
        raise BadValue(f"{name} is on {tensor.device}, but must be in the CPU's memory")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise BadType(f"{name} is a {kind} tensor, but must be dense")


def compute(call: Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    try:
        located = [*map(_locate, tensors, call.names)]
    except Error as error:
        error.operator = call.definition.name
        raise
    layouts, addresses = [each[1] for each in located], [each[2] for each in located]
    try:
        caller.team = _TEAM
        results = replays.results(call, layouts, addresses, lambda: [*starmap(_array, located)])
    finally:
        caller.team = None
    return [*map(adopt, results)]


@lru_cache(maxsize=4096)
def _layout(shape: Sequence[int], steps: Sequence[int], dtype: torch.dtype, name: str) -> Any:
    """The shape, the strides in bytes and the dtype for NumPy; then how many bytes they span."""
    element, size = numpy_dtype(dtype, name), dtype.itemsize
    strides = tuple([step * size for step in steps])
    reach = size + sum([(n - 1) * stride for n, stride in zip(shape, strides, strict=True)])
    return (tuple(shape), strides, element), 0 if 0 in shape else reach


def _locate(tensor: Tensor | None, name: str) -> tuple[Tensor | None, Any, int]:
    """A tensor whose memory holds these values, its layout and its address."""
    if tensor is None:
        return None, None, 0
    check_supported(tensor, name)
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    layout, reach = _layout(tensor.shape, tensor.stride(), tensor.dtype, name)
    try:
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        # Sharded training frees the storage of a parameter and leaves its shape.
        is_held = address and address + reach <= storage.data_ptr() + storage.nbytes()
    except RuntimeError as error:
        raise BadType(f"{name} cannot be read as an array: {error}") from None
    if reach and not is_held:
        if state.is_lazy_zero(tensor):
            return _locate(tensor.clone(), name)
        raise BadValue(f"{name} has shape {layout[0]}, but its storage does not hold that much")
    return tensor, layout, address


class _Memory:
    """Shows a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing it for good."""

    def __init__(self, owner: Tensor, layout: Any, address: int) -> None:
        self.owner, (shape, strides, dtype) = owner, layout
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": dtype.str,
        }


def _array(tensor: Tensor | None, layout: Any, address: int) -> NumPyArray | None:
    if tensor is None:
        return None
    shape, _, dtype = layout
    if 0 in shape:
        return np.empty(shape, dtype)
    array: NumPyArray = np.asarray(_Memory(tensor, layout, address)).view(dtype)
    return array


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
    rows, values = (_array(*_locate(x, "grad")) for x in (grad.indices()[0], grad.values()))
    return SparseRows(rows, values, tuple(grad.shape))
