"""`Slab`: the tensors of a module, kept side by side in one flat tensor for a kernel to take."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from demitasse.errors import BadType, BadValue
from demitasse.ir.tables import starts_of
from demitasse.runtime.allocator import allocate_aligned
from demitasse.torch import devices
from demitasse.torch.dtypes import numpy_dtype


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda


class Slab:
    """Whatever moves or replaces the tensors, such as `to` or a copy, they are joined again."""

    def __init__(self, name: str, shapes: Sequence[tuple[int, ...]]) -> None:
        self._name, self._shapes = name, [*shapes]
        self._starts = starts_of([*map(math.prod, shapes)])
        self._flat: Tensor | None = None
        self._addresses: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        is_shared = self._flat is not None and self._flat.is_shared()
        return vars(self) | {"_flat": self._flat if is_shared else None, "_addresses": []}

    def empty(self, dtype: torch.dtype) -> list[Tensor]:
        """New tensors, which lie in the slab already if they have memory."""
        if (device := torch.get_default_device()).type not in ("cpu", "cuda"):
            return [torch.empty(shape, dtype=dtype) for shape in self._shapes]
        return self._parts(self._allocate(dtype, device))

    def joining(self, tensors: Collection[Any]) -> Tensor:
        """The flat tensor that these lie in."""
        if self._flat is None or _addresses_of(tensors) != self._addresses:
            return self._join([*tensors])
        return self._flat

    def moved(self, tensors: Collection[Any]) -> None:
        """Let go of memory that they have left. What is shared must be joined before any fork."""
        if not all(map(has_kernels, tensors)) or len({x.device for x in tensors}) > 1:
            self._flat = None
        elif len({x.dtype for x in tensors}) == 1:
            self.joining(tensors)

    def _allocate(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.empty(self._starts[-1], dtype=dtype, device=device)
        # NumPy asks for huge pages, which rows that are read at random need.
        return devices.adopt(allocate_aligned((self._starts[-1],), numpy_dtype(dtype, self._name)))

    def _places(self, flat: Tensor) -> list[int]:
        return [flat.data_ptr() + start * flat.itemsize for start in self._starts[:-1]]

    def _parts(self, flat: Tensor) -> list[Tensor]:
        """Each has a storage of its own extent, to be saved alone, unless shared or on a GPU."""
        parts, whole, size = [], flat.untyped_storage(), flat.itemsize
        for start, shape in zip(self._starts, self._shapes, strict=False):
            storage, offset = whole, start
            if flat.is_cpu and not flat.is_shared():
                storage, offset = whole[start * size : (start + math.prod(shape)) * size], 0
            parts.append(flat.new_empty(0).set_(storage, offset, shape))  # type: ignore[call-overload]
        self._flat, self._addresses = flat, self._places(flat)
        return parts

    @torch.inference_mode(False)
    def _join(self, tensors: list[Tensor]) -> Tensor:
        self._check(tensors)
        if self._flat is not None and self._places(self._flat) == _addresses_of(tensors):
            self._addresses = self._places(self._flat)
            return self._flat
        flat = self._allocate(tensors[0].dtype, tensors[0].device)
        flat = flat.share_memory_() if all(x.is_shared() for x in tensors) else flat
        for tensor, part in zip(tensors, self._parts(flat), strict=True):
            tensor.data = part.copy_(tensor.detach())
        return flat

    def _check(self, tensors: list[Tensor]) -> None:
        if len({*map(id, tensors)}) != len(self._shapes) or len(tensors) != len(self._shapes):
            raise BadValue(f"{self._name} must hold {len(self._shapes)} different tensors")
        for number, (tensor, shape) in enumerate(zip(tensors, self._shapes, strict=True)):
            name, first = f"{self._name}[{number}]", tensors[0].dtype
            if not has_kernels(tensor) or tensor.device != tensors[0].device:
                where = f"on {tensors[0].device}" if number else "on the CPU or a CUDA device"
                raise BadValue(f"{name} is on {tensor.device}, but must be {where}")
            if tensor.shape != shape:
                raise BadValue(f"{name} has shape {(*tensor.shape,)}, but must have shape {shape}")
            if tensor.dtype != first:
                raise BadType(f"{name} has dtype {tensor.dtype}, but {self._name}[0] has {first}")


def _addresses_of(tensors: Collection[Any]) -> list[int] | None:
    """None if one is strided: a transposed view starts where its base does."""
    return [*map(Tensor.data_ptr, tensors)] if all(map(Tensor.is_contiguous, tensors)) else None
