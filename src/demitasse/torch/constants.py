"""Arguments that are not tensors. Autograd cannot see them change, so it is given copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demitasse.errors import error_context
from demitasse.ops.calls import Call
from demitasse.ops.quantized_rows import QuantizedRows
from demitasse.ops.sorted_segments import Segments
from demitasse.runtime.arrays import as_array
from demitasse.torch.schemas import as_tensor

IMMUTABLE = frozenset([type(None), bool, int, float, str, torch.dtype, Segments])


def copy_options(call: Call) -> None:
    for name, value in call.options.items():
        if type(value) not in IMMUTABLE:
            is_array = name in call.definition.arrays
            call.options[name] = _array(call, value, name) if is_array else _option(value)


def copy_in_graph(call: Call) -> None:
    """`torch.compile` takes a NumPy array as an input, on the same memory."""
    for name in call.definition.arrays:
        value = call.options.get(name)
        if isinstance(value, QuantizedRows) and name == call.definition.arrays[0]:
            value, call.packing = value._bytes, value._packing
        if isinstance(value, np.ndarray):
            call.options[name] = copy_of(as_tensor(value, name))


def copy_of(tensor: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():  # It would see through a clone, and drop it.
        copy: Tensor = torch.ops.demitasse.transpose(tensor, axes=[*range(tensor.ndim)])
        return copy
    return tensor.clone()


def _array(call: Call, value: Any, name: str) -> Any:
    if isinstance(value, QuantizedRows):
        return QuantizedRows(value.data.copy(), value.bits, value.shape[1])
    if isinstance(value, np.generic):
        return value
    with error_context(call.definition.name):
        array = as_array(value, name)
    if isinstance(value, list | tuple):  # An empty one has no dtype yet.
        return array if array.size else _option(value)
    return array.copy("K")


def _option(value: Any) -> Any:
    if isinstance(value, list | tuple):
        parts: Sequence[Any] = [x if type(x) is int else _option(x) for x in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
