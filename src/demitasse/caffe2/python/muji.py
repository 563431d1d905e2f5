"""`caffe2.python.muji`: summing a blob of each GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse.caffe2.building.references import DeviceOption
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.errors import BadValue


def OnGPU(gpu_id: int) -> Any:
    return DeviceOption(caffe2_pb2.CUDA, gpu_id)


def OnCPU() -> Any:
    return caffe2_pb2.DeviceOption(device_type=caffe2_pb2.CPU)


def Allreduce(
    net: Any,
    blobs: Sequence[Any],
    reduced_affix: str = "_reduced",
    gpu_indices: Sequence[int] | None = None,
) -> list[Any]:
    """Give each GPU the sum, under the name of its own blob and the affix."""
    gpus = range(len(blobs)) if gpu_indices is None else gpu_indices
    if len(gpus) != len(blobs) or not blobs:
        raise BadValue(f"there are {len(blobs)} blobs and {len(gpus)} GPUs, but each needs one")
    sums = [net.Sum(blobs, blobs[0] + reduced_affix, device_option=OnGPU(gpus[0]))]
    for blob, gpu in zip(blobs[1:], gpus[1:], strict=True):
        sums.append(net.Copy(sums[0], blob + reduced_affix, device_option=OnGPU(gpu)))
    return sums


Allreduce2 = Allreduce4 = Allreduce4Group2 = Allreduce8 = AllreduceFallback = Allreduce
