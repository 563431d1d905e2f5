"""Blobs as the records of a database. A value is a `BlobProto`, with one chunk if of a tensor."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import int8, seals, tensors
from demitasse.caffe2.runtime.databases import Database
from demitasse.caffe2.runtime.queues import Counter
from demitasse.caffe2.runtime.readers import Reader
from demitasse.errors import BadType, BadValue, Error

#: Caffe2's number of elements in a chunk.
CHUNK = 10**6
_SEPARATOR = b"#%"
_STRING, _MUTEX, _READER = "std::string", "std::unique_ptr<std::mutex>", "DBReader"
_COUNTER, _INT8 = "std::unique_ptr<Counter<int64_t>>", "Int8TensorCPU"


def _int8_from(proto: Any) -> Any:
    if proto.data_type not in (caffe2_pb2.TensorProto.UINT8, caffe2_pb2.TensorProto.INT32):
        raise BadValue(f"an Int8 tensor has the data_type {proto.data_type}")
    plain = caffe2_pb2.TensorProto(
        dims=proto.dims, data_type=proto.data_type, int32_data=proto.data
    )
    array = tensors.from_proto(plain)
    return array.view(int8.dtype_for(array.dtype, proto.scale, int(proto.bias)))


def _int8_to(name: str, array: Any) -> Any:
    data, scale, zero = int8.split(array, repr(name))
    proto = caffe2_pb2.BlobProto(name=name, type=_INT8)
    own, code = proto.qtensor, tensors.code_for(data.dtype)
    own.name, own.precision, own.is_signed, own.data_type = name, 8, False, code
    own.scale, own.bias = scale, zero
    own.dims.extend(data.shape)
    own.data.extend(data.ravel().tolist())
    return proto


#: For each type, what makes the value from its message.
_MAKERS: dict[str, Callable[[Any], Any]] = {
    "Tensor": lambda proto: tensors.from_proto(proto.tensor),
    _INT8: lambda proto: _int8_from(proto.qtensor),
    _STRING: lambda proto: proto.content,
    _MUTEX: lambda _: threading.Lock(),
    _COUNTER: lambda proto: Counter(int(tensors.from_proto(proto.tensor).item())),
    _READER: lambda proto: Reader.restored(proto.content),
}


def from_message(proto: Any) -> Any:
    if proto.type not in _MAKERS:
        raise BadValue(f"it has the type {proto.type!r}, which is not known")
    try:
        return _MAKERS[proto.type](proto)
    except OverflowError as error:
        raise BadValue(str(error)) from None


def _is_plain(value: Any) -> bool:
    return isinstance(value, np.ndarray) and bool(tensors.code_for(value.dtype))


def to_message(name: str, value: Any) -> Any:
    """The whole of it, as one `BlobProto`."""
    message = partial(caffe2_pb2.BlobProto, name=name)
    if _is_plain(value):
        return tensors.to_blob_proto(name, value, 0, value.size)
    if int8.is_int8(value):
        return _int8_to(name, value)
    if isinstance(value, bytes):
        return message(type=_STRING, content=value)
    if isinstance(value, type(threading.Lock())):
        return message(type=_MUTEX, content=b"")
    if isinstance(value, Counter):
        return message(type=_COUNTER, tensor=tensors.to_proto(np.array([value.count], np.int64)))
    if isinstance(value, Reader):
        return message(type=_READER, content=value.serialized(name))
    raise BadType(
        f"{name!r} is not a string, a mutex, a counter, a reader or a tensor of Caffe2's types"
    )


def _records(name: str, value: Any, chunk: int) -> list[tuple[bytes, Callable[[], Any]]]:
    """Each key, and what makes its message, so that only one chunk at a time is copied."""
    if not _is_plain(value):
        whole = to_message(name, value)
        return [(name.encode(), lambda: whole)]

    def part(start: int) -> Callable[[], Any]:
        return lambda: tensors.to_blob_proto(name, value, start, start + chunk)

    starts = enumerate(range(0, max(value.size, 1), chunk))
    return [(name.encode() + _SEPARATOR + b"%d" % n, part(start)) for n, start in starts]


def save(database: Database, blobs: Mapping[str, Any], chunks: Mapping[str, int]) -> None:
    records = [each for name, x in blobs.items() for each in _records(name, x, chunks[name])]
    if database.is_sorted:
        records.sort(key=lambda record: record[0])

    def pairs() -> Iterator[tuple[bytes, bytes]]:
        for number, (key, make) in enumerate(records, 1):
            value = make().SerializeToString()
            if len(value) + seals.SIZE >= 2**31:
                raise BadValue(f"the record {key!r} is over 2 GB; a smaller chunk_size would help")
            yield key, seals.sealed(key, value, len(records) - number)

    database.replace(pairs())


def _joined(chunks: list[tuple[Any, ...]]) -> Any:
    """From each chunk's start, shape and values. They must tile one tensor."""
    chunks.sort(key=lambda chunk: chunk[0])
    (_, shape, first), end = chunks[0], 0
    for start, dims, values in chunks:
        if (start, dims, values.dtype) != (end, shape, first.dtype):
            raise BadValue("has chunks that are missing, repeated or of different tensors")
        end += values.size
    if end != math.prod(shape) or min(shape, default=0) < 0:
        raise BadValue(f"has shape {shape}, but {end} values")
    whole = np.empty(end, first.dtype)
    while chunks:
        start, _, values = chunks.pop()
        whole[start : start + values.size] = values
    return whole.reshape(shape)


def _chunk(tensor: Any) -> tuple[Any, ...]:
    values, segment = tensors.flat_values(tensor), tensor.segment
    if tensor.HasField("segment") and segment.end - segment.begin != len(values):
        raise BadValue("it has the wrong number of values")
    return segment.begin, tuple(tensor.dims), values


def load(database: Database, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    chunks: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    with database.reading() as records:
        for record in seals.verified(records):
            stem, _, number = record.key.rpartition(_SEPARATOR)
            try:
                name = (stem if stem and number.isdigit() else record.key).decode()
                if not is_wanted(name):
                    continue
                proto = caffe2_pb2.BlobProto.FromString(record.value)
                if name in found or (name in chunks and proto.type != "Tensor"):
                    raise BadValue(f"{name!r} is there twice")
                if proto.type == "Tensor":
                    chunks[name].append(_chunk(proto.tensor))
                else:
                    found[name] = from_message(proto)
            except (Error, DecodeError, ValueError) as error:
                raise BadValue(f"{record.label} is damaged or no blob: {error}") from None
        for name, parts in chunks.items():
            try:
                found[name] = _joined(parts)
            except ValueError as error:
                raise BadValue(f"{name!r} {error}") from None
    return found
