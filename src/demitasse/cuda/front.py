"""The `Front` for arrays on one GPU."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from demitasse.cuda import execution
from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.tensors import upload, wrap
from demitasse.eager.arrays import as_array, as_integers
from demitasse.eager.execution import check_distinct
from demitasse.errors import BadType, BadValue
from demitasse.ir.containers import PackedTable, Packing, SparseGradient
from demitasse.ir.primitive import Array, Arrays, Primitive, check_out
from demitasse.ops.quantize import packing_of


class DeviceFront:
    """Lists and NumPy arrays are copied to the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def array(self, value: Any, name: str) -> Array:
        if type(value) is DeviceArray:
            return value
        return wrap(upload(as_array(value, name), self._device, name))

    def integers(self, value: Any, name: str) -> Array:
        return self.array(value if type(value) is DeviceArray else as_integers(value, name), name)

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        if out is None:
            return execution.run(op, inputs, self._device)
        _check_writable(out, "out")
        check_out(out, op.shapes(inputs)[0])
        out[...] = execution.run(op, inputs, self._device)[0]
        return [out]

    def update(self, op: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        targets = inputs[: len(names)]
        for number, (name, array) in enumerate(zip(names, targets, strict=True)):
            _check_writable(array, name)
            for other, earlier in zip(names, targets[:number], strict=False):
                if _overlap(array.tensor, earlier.tensor):
                    raise BadValue(f"{name} shares memory with {other}, but each must have its own")
        others = [
            x.copy() if x and any(_overlap(x.tensor, y.tensor) for y in targets) else x
            for x in inputs[len(names) :]
        ]
        execution.run(op, [*targets, *others], self._device)

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        return int(self.apply(op, inputs)[0].tensor)

    def values(self, array: Array) -> list[int] | None:
        return list(array.tensor.tolist())

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return array.reshape(shape)

    def narrow(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return array[(slice(None),) * axis + (slice(start, stop),)]

    def first(self, array: Array, count: Array, more: int = 0) -> Array:
        return array[: int(count.tensor) + more]

    def sparse_rows(self, indices: Array, values: Array, shape: Sequence[int]) -> Any:
        rows = SparseGradient()
        rows._indices, rows._values, rows._shape = indices, values, tuple(shape)
        return rows

    def packed_table(self, array: Array, packing: Packing) -> Any:
        table = PackedTable()
        table._packing = packing_of(array, packing.bits, packing.width)
        table._bytes = array if array.tensor.stride(1) == 1 else array.copy()
        return table


def _check_writable(array: Any, name: str) -> None:
    if type(array) is not DeviceArray:
        raise BadType(f"{name} is a {type(array).__name__}, but must be a tensor to write to")
    if array.size:
        size = array.dtype.itemsize
        check_distinct(
            array.shape, tuple([step * size for step in array.tensor.stride()]), size, name
        )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """NumPy works this out from addresses and strides, and reads nothing."""

    def placed(x: Tensor) -> Any:
        strides = tuple([step * x.itemsize for step in x.stride()])
        layout = {"shape": tuple(x.shape), "strides": strides, "typestr": f"|V{x.itemsize}"}
        layout |= {"version": 3, "data": (x.data_ptr(), True)}  # type: ignore[dict-item]
        return np.asarray(SimpleNamespace(__array_interface__=layout))

    return bool(a.numel() and b.numel()) and np.shares_memory(placed(a), placed(b))
