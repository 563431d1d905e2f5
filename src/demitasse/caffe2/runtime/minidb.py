"""Caffe2's `minidb` files of blobs.

A file is a run of records: the sizes of a key and of a value as little-endian int32, then the two.
A value is a `BlobProto`, which for a tensor holds one chunk of it. That alone would let most damage
go unseen, so each value that we write ends in a *seal*: a field that Caffe2 skips, with a checksum
of the record and the number of records still to come.
"""

from __future__ import annotations

import math
import os
import struct
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import tensors
from demitasse.errors import BadType, BadValue, Error
from demitasse.runtime import drafts

#: Caffe2's number of elements in a chunk.
CHUNK = 10**6
_SIZES, _SEPARATOR = struct.Struct("<ii"), b"#%"
#: The tag of field 2047 with 12 bytes: the records to come, and the CRC-32 of all before it.
_SEAL, _SEAL_TAG = struct.Struct("<3sQI"), b"\xfa\x7f\x0c"
_STRING, _MUTEX = "std::string", "std::unique_ptr<std::mutex>"


def _records(name: str, value: Any, chunk: int) -> list[tuple[bytes, Callable[[], Any]]]:
    """Each key, and what makes its message, so that only one chunk at a time is copied."""
    if isinstance(value, bytes | type(threading.Lock())):
        kind, content = (_STRING, value) if isinstance(value, bytes) else (_MUTEX, b"")
        return [
            (name.encode(), lambda: caffe2_pb2.BlobProto(name=name, type=kind, content=content))
        ]
    if not isinstance(value, np.ndarray) or not tensors.code_for(value.dtype):
        raise BadType(f"{name!r} is not a string, a mutex or a tensor of one of Caffe2's types")

    def part(start: int) -> Callable[[], Any]:
        return lambda: tensors.to_blob_proto(name, value, start, start + chunk)

    starts = enumerate(range(0, max(value.size, 1), chunk))
    return [(name.encode() + _SEPARATOR + b"%d" % n, part(start)) for n, start in starts]


def _write(file: BinaryIO, records: list[tuple[bytes, Callable[[], Any]]]) -> None:
    for number, (key, make) in enumerate(records, 1):
        value = make().SerializeToString()
        if len(value) + _SEAL.size >= 2**31:
            raise BadValue(f"the record {key!r} is over 2 GB; a smaller chunk_size would help")
        counted = _SEAL.pack(_SEAL_TAG, len(records) - number, 0)[:-4]
        check = zlib.crc32(counted, zlib.crc32(value, zlib.crc32(key)))
        sizes = _SIZES.pack(len(key), len(value) + _SEAL.size)
        file.writelines([sizes, key, value, counted, check.to_bytes(4, "little")])


def save(path: Path, blobs: Mapping[str, Any], chunks: Mapping[str, int]) -> None:
    """The file is replaced at once, and only when the new one is whole on the disk."""
    records = [each for name, x in blobs.items() for each in _records(name, x, chunks[name])]
    if os.path.exists(path) and not os.path.isfile(path):
        raise BadValue(f"cannot save to {path}, which is not a regular file")
    try:
        with drafts.replacing(path) as file:
            _write(file, records)
    except OSError as error:
        raise BadValue(f"cannot save to {path}: {error.strerror}") from None


def _read(file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    left, to_come, is_first = os.fstat(file.fileno()).st_size, None, True
    if not left:
        raise BadValue("it is empty")
    while left:
        sizes = _SIZES.unpack(head) if len(head := file.read(8)) == 8 else (0, 0)
        if min(sizes) < 1 or (left := left - 8 - sum(sizes)) < 0:
            raise BadValue("a record is cut short, or its sizes are wrong")
        key, value = map(file.read, sizes)
        tag, count, check = _SEAL.unpack(value[-_SEAL.size :].rjust(_SEAL.size))
        is_sealed = tag == _SEAL_TAG and check == zlib.crc32(
            memoryview(value)[:-4], zlib.crc32(key)
        )
        # The upper bytes of a count are 0, so data is most unlikely to pass for a seal.
        must_be_sealed = to_come is not None or (is_first and tag == _SEAL_TAG and count < 2**32)
        if is_sealed and to_come is None and not is_first:
            raise BadValue("its first records have lost their checksums")
        if must_be_sealed and not (is_sealed and to_come in (None, count + 1)):
            raise BadValue(f"the record {key[:80]!r} fails its checksum or is out of place")
        to_come, is_first = count if is_sealed else None, False
        yield key, value
    if to_come:
        raise BadValue(f"its last {to_come} records are missing")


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


def _blobs(file: BinaryIO, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    chunks: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    for key, value in _read(file):
        stem, _, number = key.rpartition(_SEPARATOR)
        if not is_wanted(name := (stem if stem and number.isdigit() else key).decode()):
            continue
        proto = caffe2_pb2.BlobProto.FromString(value)
        if name in found or (name in chunks and proto.type != "Tensor"):
            raise BadValue(f"{name!r} is in it twice")
        if proto.type == "Tensor":
            tensor = proto.tensor
            values = tensors.flat_values(tensor)
            if tensor.HasField("segment") and tensor.segment.end - tensor.segment.begin != len(
                values
            ):
                raise BadValue(f"a chunk of {name!r} has the wrong number of values")
            chunks[name].append((tensor.segment.begin, tuple(tensor.dims), values))
        elif proto.type in (_STRING, _MUTEX):
            found[name] = proto.content if proto.type == _STRING else threading.Lock()
        else:
            raise BadValue(f"{name!r} has the type {proto.type!r}, which is not known")
    for name, parts in chunks.items():
        try:
            found[name] = _joined(parts)
        except Error as error:
            raise BadValue(f"{name!r} {error}") from None
    return found


def load(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    try:
        if path.exists() and not path.is_file():
            raise BadValue("it is not a regular file")
        with path.open("rb") as file:
            return _blobs(file, is_wanted)
    except OSError as error:
        raise BadValue(f"cannot load {path}: {error.strerror}") from None
    except (Error, DecodeError, ValueError) as error:
        raise BadValue(f"cannot load {path}, which is damaged or no minidb: {error}") from None
