"""Where operators run and blobs lie. A device is PyTorch's, or None for the CPU.

An operator takes its inputs from wherever they are, and leaves its outputs on its own device.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.errors import log
from demitasse.caffe2.runtime.schema import Ports
from demitasse.cuda import presence
from demitasse.cuda.arrays import DeviceArray, on_host
from demitasse.errors import BadType, BadValue
from demitasse.runtime.allocator import allocate
from demitasse.runtime.frames import Backend

#: As in Caffe2, blobs of these names in a schema lie in the CPU's memory on every device.
_ON_THE_CPU = ("iter", "sizes", "old_shape", "cpu")


def device_for(option: Any) -> Any:
    """That of a `DeviceOption`, or of its bytes. A device that is not here is a warning."""
    if isinstance(option, bytes):
        try:
            option = caffe2_pb2.DeviceOption.FromString(option)
        except DecodeError:
            raise BadValue("device_option is not the bytes of a DeviceOption") from None
    if not hasattr(option, "device_type"):
        raise BadType(f"device_option is a {type(option).__name__}, but must be a DeviceOption")
    if option.device_type == caffe2_pb2.CPU:
        return None
    if option.device_type == caffe2_pb2.CUDA and 0 <= option.device_id < presence.device_count():
        return presence.device(option.device_id)
    _warn_of_device(option.device_type, option.device_id)
    return None


@cache
def _warn_of_device(kind: int, number: int) -> None:
    log.warning("there is no device %d of type %d here, so the CPU stands in for it", number, kind)


@cache
def warn_of_operator(name: str) -> None:
    log.warning("%s has no form for a GPU, so it runs on the CPU", name)


def kept_on_the_cpu(ports: Ports, count: int) -> list[int]:
    return [number for number in range(count) if ports.name(number) in _ON_THE_CPU]


def device_of(value: Any) -> Any:
    return value.tensor.device if type(value) is DeviceArray else None


def moved(value: Any, device: Any) -> Any:
    """Strings, and objects that are no tensors, stay where they are."""
    if device is None or type(value) not in (np.ndarray, DeviceArray) or value.dtype.hasobject:
        return on_host(value)
    from demitasse.cuda.frames import on_device

    return on_device(value, device)


def zeros(shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    if device is None:
        (array := allocate(shape, dtype)).fill(0)
        return array
    from demitasse.cuda import frames

    return frames.zeros(shape, dtype, device)


def copied(array: Any) -> Any:
    if type(array) is DeviceArray:
        return array.copy()
    (copy := allocate(array.shape, array.dtype))[...] = array
    return copy


def joined(arrays: Sequence[Any], device: Any) -> Any:
    """Along their first axis."""
    arrays = [moved(array, device) for array in arrays]
    if device is None:
        return np.concatenate(arrays)
    import torch

    return DeviceArray(torch.cat([array.tensor for array in arrays]), arrays[0].dtype)


def backend_for(device: Any) -> Backend:
    from demitasse.cuda.frames import backend

    return partial(backend, device)
