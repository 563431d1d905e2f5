"""Tensors between NumPy and protobuf. A tensor of strings is an array of `bytes` objects."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from demitasse.caffe2.proto.caffe2_pb2 import CPU, BlobProto, TensorProto
from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import DType, NumPyArray
from demitasse.runtime.allocator import allocate_aligned
from demitasse.runtime.arrays import as_array

STRING = np.dtype(object)
#: For each `TensorProto.DataType`, the dtype and the field that holds its values.
_TYPES: dict[int, tuple[DType, str]] = {
    getattr(TensorProto, name): (np.dtype(dtype), f"{field}_data")
    for name, dtype, field in [
        ("FLOAT", "float32", "float"),
        ("INT32", "int32", "int32"),
        ("BYTE", "uint8", "byte"),
        ("STRING", "object", "string"),
        ("BOOL", "bool", "int32"),
        ("UINT8", "uint8", "int32"),
        ("INT8", "int8", "int32"),
        ("UINT16", "uint16", "int32"),
        ("INT16", "int16", "int32"),
        ("INT64", "int64", "int64"),
        ("FLOAT16", "float16", "int32"),
        ("DOUBLE", "float64", "double"),
    ]
}
_CODES = {dtype: code for code, (dtype, _) in _TYPES.items()}


def dtype_for(code: int | str, name: str = "dtype") -> DType:
    """From the number or the name of a `TensorProto.DataType`."""
    number = dict(TensorProto.DataType.items()).get(code.upper()) if isinstance(code, str) else code
    if not isinstance(number, int | np.integer) or number not in _TYPES:
        raise BadValue(f"{name} is {code!r}, which is no type of tensor")
    return _TYPES[int(number)][0]


def code_for(dtype: DType) -> int:
    """UNDEFINED for the dtypes that Caffe2 lacks, such as bfloat16."""
    return _CODES.get(dtype, 0)


def as_bytes(text: Any) -> bytes:
    if not isinstance(text, str | bytes):
        raise BadType(f"a tensor of objects holds a {type(text).__name__}, but must hold strings")
    try:
        return text.encode() if isinstance(text, str) else bytes(text)
    except UnicodeError:
        raise BadValue(f"the string {text!r} cannot be written in UTF-8") from None


def strings(values: Any, shape: tuple[int, ...]) -> NumPyArray:
    array = np.empty(len(values), STRING)
    array[:] = list(map(as_bytes, values))
    return array.reshape(shape)


#: From this size on it may be a table, whose rows should not reach into one more cache line.
_ALIGNED_BYTES = 1 << 20


def owned(value: Any, name: str) -> NumPyArray:
    """A row-major copy in native byte order, as blobs hold them."""
    array = as_array(value, name)
    if array.dtype.kind in "OSUT":
        return strings(array.ravel().tolist(), array.shape)
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise BadType(f"{name} has dtype {array.dtype}, but must hold real numbers or strings")
    if array.nbytes < _ALIGNED_BYTES:
        return np.array(array, array.dtype.newbyteorder("="), order="C")
    copy = allocate_aligned(array.shape, array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def to_proto(array: NumPyArray, values: slice = slice(None)) -> Any:
    """With only a range of the flattened values, if asked."""
    if (code := code_for(array.dtype)) == TensorProto.UNDEFINED:
        raise BadType(f"a tensor of dtype {array.dtype} has no form in protobuf")
    tensor, flat = TensorProto(dims=array.shape, data_type=code), array.reshape(-1)[values]
    field = _TYPES[code][1]
    if field in ("float_data", "double_data"):  # Their wire format is the bytes themselves.
        tag = TensorProto.DESCRIPTOR.fields_by_name[field].number << 3 | 2
        little = flat.astype(flat.dtype.newbyteorder("<"), copy=False)
        tensor.MergeFromString(_varint(tag) + _varint(flat.nbytes) + little.tobytes())
    else:
        flat = flat.view(np.uint16) if flat.dtype == np.float16 else flat
        getattr(tensor, field).extend(
            (flat.view(np.uint8) if flat.dtype == bool else flat).tolist()
        )
    return tensor


def to_blob_proto(name: str, array: NumPyArray, start: int, stop: int) -> Any:
    """A chunk of a tensor, as Caffe2 serializes it."""
    proto = BlobProto(name=name, type="Tensor", tensor=to_proto(array, slice(start, stop)))
    proto.tensor.name, proto.tensor.device_detail.device_type = name, CPU
    proto.tensor.segment.begin, proto.tensor.segment.end = start, min(stop, array.size)
    if array.dtype == np.float32:
        proto.tensor.data_format = TensorProto.FMT_PROTOBUF
    return proto


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def flat_values(tensor: Any) -> NumPyArray:
    """All that a `TensorProto` holds, which may be only a chunk of its tensor."""
    dtype, field = dtype_for(tensor.data_type, "data_type"), _TYPES[tensor.data_type][1]
    if tensor.data_format == TensorProto.FMT_BFLOAT16 and dtype == np.float32:
        return (np.frombuffer(tensor.raw_data, "<u2").astype(np.uint32) << 16).view(dtype)
    if tensor.data_format != TensorProto.FMT_PROTOBUF:
        raise BadValue(f"data_format is {tensor.data_format}, which is not known for {dtype}")
    values = getattr(tensor, field)
    if field == "byte_data":
        return np.frombuffer(values, dtype).copy()
    if dtype == STRING:
        return strings(values, (len(values),))
    if field != "int32_data":
        return np.array(values, dtype)
    words = np.array(values, np.int32)
    return words.astype(np.uint16).view(dtype) if dtype == np.float16 else words.astype(dtype)


def from_proto(tensor: Any) -> NumPyArray:
    values, shape = flat_values(tensor), tuple(tensor.dims)
    if values.size != math.prod(shape) or min(shape, default=0) < 0:
        raise BadValue(f"a tensor of shape {shape} holds {values.size} values")
    return values.reshape(shape)
