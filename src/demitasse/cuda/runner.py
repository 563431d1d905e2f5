"""Calling operators on arrays that are on one GPU."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.executable import DeviceExecutable
from demitasse.cuda.frames import backend
from demitasse.cuda.orderings import resident
from demitasse.cuda.sightings import alarm_of
from demitasse.cuda.tensors import upload, wrap
from demitasse.errors import BadType
from demitasse.ops.arguments import Arguments
from demitasse.ops.registry import Runner
from demitasse.runtime.compiler import Compiled, Compiler, Define
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import BuildOptions

__all__ = ["DeviceCompiler", "DeviceRunner", "compiler_for", "request_of", "resident"]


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


class DeviceCompiler(Compiler):
    """Its executables replay the launches of their nodes. All arrays must be on its device."""

    def __init__(self, device: torch.device, options: BuildOptions | None = None) -> None:
        options = (options or BuildOptions())._replace(backend=partial(backend, device))
        super().__init__(EVALUATOR, options)
        self._device, self._index, self._alarm = device, device.index, alarm_of(device)

    def call(self, key: Any, request: Request, define: Define) -> Any:
        if (words := self._alarm.words)[0] or words[1]:
            self._alarm.attend()
        if self._index is None or torch.cuda.current_device() == self._index:
            return Compiler.call(self, key, request, define)
        with torch.cuda.device(self._device):
            return Compiler.call(self, key, request, define)

    def build(self, *arguments: Any, **options: Any) -> Any:
        tracer, (staged, assemble), leaves = super().build(*arguments, **options)
        graph, is_model = tracer.graph, self._options.is_model
        sizes = leaves[len(graph.outputs) :]
        executable: Any = DeviceExecutable(graph, sizes, staged.stages, self._device, is_model)
        return tracer, Compiled(executable, assemble), leaves


compiler_for = cache(DeviceCompiler)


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
