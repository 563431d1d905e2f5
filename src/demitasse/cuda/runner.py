"""Calling operators on arrays that are on one GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.frames import backend
from demitasse.cuda.tensors import upload, wrap
from demitasse.errors import BadType
from demitasse.ops.arguments import Arguments
from demitasse.ops.registry import Runner
from demitasse.runtime.compiler import Compiler
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import BuildOptions


def request_of(arrays: Sequence[Any], request: Request | None = None) -> Request:
    """Each array is None, on a GPU, or row-major. No kernel of the CPU's reads one in place."""
    request = request or Request(arrays)
    request.arrays = arrays
    for array in arrays:
        if array is None:
            request.kinds.append(None)
            continue
        request.sizes += array.shape
        if is_strided := type(array) is DeviceArray and not array.tensor.is_contiguous():
            request.sizes += _strides(array)
        request.kinds.append((array.dtype, array.ndim, is_strided))
    return request


def _strides(array: DeviceArray) -> tuple[int, ...]:
    return tuple([step * array.dtype.itemsize for step in array.tensor.stride()])


@cache
def compiler_for(device: torch.device) -> Compiler:
    return Compiler(EVALUATOR, BuildOptions(backend=partial(backend, device)))


class DeviceRunner(Runner):
    """Lists and NumPy arrays are copied to the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(compiler_for(device))
        self._device = device

    def request(self, arrays: Sequence[Any], arguments: Arguments) -> Request:
        names = arguments.names()
        arrays = [
            x if x is None or type(x) is DeviceArray else wrap(upload(x, self._device, name))
            for x, name in zip(arrays, [""] * (len(arrays) - len(names)) + names, strict=True)
        ]
        return request_of(arrays, arguments)

    def memory(self, array: Any, name: str | None = None) -> Any:
        """NumPy works overlaps out from addresses and strides, and reads nothing."""
        if type(array) is not DeviceArray:
            if name:
                raise BadType(
                    f"{name} is a {type(array).__name__}, but must be a tensor to write to"
                )
            return None
        if not array.size:
            return np.empty(array.shape, array.dtype)
        layout = {"shape": array.shape, "strides": _strides(array), "version": 3}
        layout |= {"typestr": f"|V{array.dtype.itemsize}", "data": (array.tensor.data_ptr(), False)}
        return np.asarray(SimpleNamespace(__array_interface__=layout))
