"""Running an operator on a GPU: its own shape rule, and then its form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from demitasse.cuda import (
    boxes,
    movement,
    pools,
    products,
    quantize,
    segments,
    selection,
    tables,
    updates,
)
from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.lowerings import LOWERINGS, Job
from demitasse.cuda.tensors import TO_TORCH, convert
from demitasse.errors import TooLarge
from demitasse.ir.primitive import Arrays, Primitive
from demitasse.ir.strides import contiguous_strides
from demitasse.runtime.allocator import room_for

#: Importing a module registers the forms in it.
FAMILIES = boxes, movement, pools, products, quantize, segments, selection, tables, updates


def run(op: Primitive, inputs: Arrays, device: torch.device) -> list[DeviceArray]:
    """The outputs are row-major and have memory of their own. An update has none."""
    specs: Sequence[Any] = op.shapes(inputs)
    with allocating([(spec.shape, spec.dtype) for spec in specs], device):
        results = LOWERINGS[type(op)](op, inputs, Job(device, specs))
        if results is None:
            return []
        taken, outputs = {_memory(x.tensor) for x in inputs if x is not None}, []
        for result, spec in zip(results, specs, strict=True):
            tensor = convert(result, TO_TORCH[spec.dtype]).contiguous()
            # Nor may a small output keep a large block alive.
            if _memory(tensor) in taken or tensor.untyped_storage().nbytes() != tensor.nbytes:
                tensor = tensor.clone()
            taken.add(_memory(tensor))
            outputs.append(DeviceArray(row_major(tensor), spec.dtype))
    return outputs


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def row_major(tensor: Tensor) -> Tensor:
    """Compilers check strides, even those of axes of size 1. Autograd must not see a view."""
    strides = contiguous_strides(tensor.shape, 1)
    return tensor.new_empty(0).set_(tensor.untyped_storage(), 0, tensor.shape, strides)


@contextmanager
def allocating(
    fresh: Sequence[tuple[tuple[int, ...], Any]], device: torch.device
) -> Iterator[None]:
    """On this device, with an error of ours if new arrays of these shapes and dtypes cannot fit."""
    is_gpu = device.type == "cuda"
    check_room(fresh, device)
    try:
        with torch.cuda.device(device) if is_gpu else nullcontext():
            yield
    except torch.OutOfMemoryError as error:
        needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in fresh)
        text = f"{device} has no room for results of {needed / 2**30:,.1f} GiB and their scratch"
        raise TooLarge(text) from error


def check_room(fresh: Sequence[tuple[tuple[int, ...], Any]], device: torch.device) -> None:
    room_for(fresh, _capacity(device) if device.type == "cuda" else None)


@cache
def _capacity(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)
