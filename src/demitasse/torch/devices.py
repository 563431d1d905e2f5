"""All that depends on where a tensor lies: its address, the front that runs on it, its results.

On the CPU, a tensor is read in place, by its address, and a result's memory becomes a tensor's.
On a GPU, or under Triton's interpreter, the call runs on the front of `cuda/`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demitasse.cuda.presence import IS_INTERPRETED
from demitasse.cuda.tensors import from_numpy, wrap
from demitasse.eager import replays
from demitasse.eager.arrays import NumPyArray
from demitasse.eager.calls import Call
from demitasse.eager.sparse_rows import SparseRows
from demitasse.errors import BadType, BadValue, Error
from demitasse.ir.containers import SortedSegments, SparseGradient
from demitasse.jit.pool import caller
from demitasse.torch import state
from demitasse.torch.dtypes import numpy_dtype
from demitasse.torch.threads import find_team

_CPU = torch.device("cpu")
_TEAM = find_team()


def check_supported(tensor: Tensor, name: str) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise BadValue(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA device")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise BadType(f"{name} is a {kind} tensor, but must be dense")


def device_of(tensors: Sequence[Tensor | None], names: Sequence[str]) -> torch.device:
    """The one that they are all on."""
    given = [(x.device, name) for x, name in zip(tensors, names, strict=True) if x is not None]
    for device, name in given:
        if device != given[0][0]:
            first = f"{given[0][1]} is on {given[0][0]}"
            raise BadValue(f"{name} is on {device}, but {first} and all must be on one device")
    return given[0][0] if given else _CPU


def compute(call: Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    try:
        located = [*map(_locate, tensors, call.names)]
        for tensor in tensors:
            if tensor is not None and (IS_INTERPRETED or tensor.is_cuda):
                return _on_device(call, [each[0] for each in located])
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


def _on_device(call: Call, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    device, options = device_of(tensors, call.names), call.options
    if find_spec("triton") is None:
        raise BadValue(f"tensors on {device} need Triton, which the cuda extra installs")
    from demitasse.cuda.front import DeviceFront
    from demitasse.cuda.orderings import resident

    if isinstance(segments := options.get("segments"), SortedSegments):
        call = replace(call, options=options | {"segments": resident(segments, device)})
    arrays = [None if x is None else wrap(x.detach()) for x in tensors]
    return [
        _sparse(x._indices.tensor, x._values.tensor, x._shape)
        if type(x) is SparseGradient
        else x.tensor.detach()
        for x in call.results(DeviceFront(device), arrays)
    ]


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
        return _sparse(from_numpy(result.indices), from_numpy(result.values), result.shape)
    return from_numpy(result)


def _sparse(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(
        rows[None],
        values,
        tuple(shape),
        is_coalesced=True,
        check_invariants=False,
        device=rows.device,
    )


def sparse_rows(grad: Tensor, param: Any) -> SparseGradient:
    """The gradient of some rows, from a COO tensor. Entries for the same row are added."""
    if grad.sparse_dim() != 1:
        raise BadValue(f"grad has {grad.sparse_dim()} sparse axes, but only its first may be")
    has_tensor = isinstance(param, Tensor)
    device_of([param if has_tensor else None, grad], ["param", "grad"])
    grad = grad.coalesce()
    rows, values = (_locate(x, "grad") for x in (grad.indices()[0], grad.values()))
    if not (grad.is_cuda or (IS_INTERPRETED and has_tensor)):
        return SparseRows(_array(*rows), _array(*values), tuple(grad.shape))
    if not has_tensor:
        raise BadType(f"param is a {type(param).__name__}, but grad is on {grad.device}")
    found = SparseGradient()
    found._indices, found._values = (wrap(x[0]) for x in (rows, values) if x[0] is not None)
    found._shape = tuple(grad.shape)
    return found
