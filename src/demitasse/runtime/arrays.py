"""Taking in whatever a caller passes for an array, and finding its memory."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from demitasse.errors import BadType, BadValue, Error
from demitasse.ir.containers import PackedTable, SparseGradient
from demitasse.ir.dtypes import NumPyArray, as_dtype
from demitasse.ir.spec import Spec

_CPU_DEVICES = (1, 3, 11)  # DLPack's codes for ordinary and for pinned host memory.
_UINT, _BFLOAT = 1, 4  # Its codes for kinds of element.


def as_array(value: Any, name: str) -> NumPyArray:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask") and np.count_nonzero(value.mask):
            raise BadType(f"{name} has masked entries, which would be read as if they were not")
        return np.asarray(value)
    if value is None or isinstance(value, Spec | PackedTable | SparseGradient):
        kind = "None" if value is None else f"a {type(value).__name__}"
        raise BadType(f"{name} is {kind}, but must be an array")
    try:
        return _from_dlpack(value, name) if hasattr(value, "__dlpack__") else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError, AssertionError) as error:
        if isinstance(error, Error):
            raise
        refusal = BadValue if isinstance(error, ValueError) else BadType
        raise refusal(f"{name} cannot be read as an array: {error}") from error


def as_integers(value: Any, name: str) -> NumPyArray:
    if type(value) is np.ndarray:
        return value
    array = as_array(value, name)
    is_untyped = array.size == 0 and isinstance(value, list | tuple)
    return array.astype(np.int64) if is_untyped else array


def _from_dlpack(value: Any, name: str) -> NumPyArray:
    device = value.__dlpack_device__()[0]
    if device not in _CPU_DEVICES:
        where = getattr(value, "device", f"DLPack device {device}")
        raise BadValue(f"{name} is on {where}, but must be in the CPU's memory")
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = _in_own_memory(torch, value, name)
    try:
        return np.from_dlpack(value)
    except (RuntimeError, BufferError):
        bits = _BfloatAsBits(value)
        array = np.from_dlpack(bits)
        return array.view(as_dtype("bfloat16", name)) if bits.relabelled else array


def _in_own_memory(torch: Any, tensor: Any, name: str) -> Any:
    """A tensor whose storage holds these values. PyTorch exports a storage, whatever it holds."""
    if torch.jit.is_tracing():
        raise BadType(
            f"{name} is a tensor under torch.jit.trace, which would keep its values as constants; "
            "pass it to an operator of demitasse.torch"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor  # It refuses these itself.
    # A subclass that dispatches may keep its values elsewhere, and lazy zeros have no memory.
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or (tensor.untyped_storage().nbytes() and not tensor.data_ptr()):
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        if type(copy) is not torch.Tensor or (copy.numel() and not copy.data_ptr()):
            raise BadType(f"{name} is a {type(tensor).__name__} that has no values to read")
        return copy
    if tensor.numel():  # A storage can shrink.
        storage = tensor.untyped_storage()
        spans = [(n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
        reach = (tensor.storage_offset() + sum(spans) + 1) * tensor.element_size()
        if not storage.data_ptr() or reach > storage.nbytes():
            shape = tuple(tensor.shape)
            raise BadValue(f"{name} has shape {shape}, but its storage does not hold that much")
    return tensor.resolve_neg()


class _BfloatAsBits:
    """Exports a bfloat16 tensor as uint16, since NumPy's DLPack knows no bfloat16."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.relabelled = False

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        header = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # In a DLTensor, the kind and bits of an element follow a pointer, a device and a rank.
        element = (ctypes.c_uint8 * 2).from_address(header + 20)
        if tuple(element) == (_BFLOAT, 16):
            element[0], self.relabelled = _UINT, True
        return capsule


#: The word after the header of the object whose address is 8 times the index.
_first_fields = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))


def _data_field(array: NumPyArray) -> int:
    """NumPy's C interface fixes the data pointer as the first field of an array."""
    address: int = _first_fields[id(array) >> 3]
    return address


def _ctypes_data(array: NumPyArray) -> int:
    return array.ctypes.data


_probe = np.empty(1)
#: The address of an array's first element. Reading the field is several times as fast.
address_of = _data_field if _data_field(_probe) == _ctypes_data(_probe) else _ctypes_data


def overlaps(array: NumPyArray, others: Sequence[NumPyArray | None]) -> bool:
    return any(other is not None and np.may_share_memory(array, other) for other in others)


def check_writable(array: Any, name: str) -> None:
    if not isinstance(array, np.ndarray):
        raise BadType(f"{name} is a {type(array).__name__}, but must be a NumPy array to write to")
    flags = array.flags
    if not (flags.c_contiguous or array.size == 0):
        check_distinct(array.shape, array.strides, array.itemsize, name)
    if not flags.writeable:
        raise BadValue(f"{name} is read-only, but must be writable")


def check_distinct(shape: Sequence[int], strides: Sequence[int], itemsize: int, name: str) -> None:
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            raise BadValue(f"{name} has strides {strides}, so its elements may overlap")
        reach += stride * (size - 1)
