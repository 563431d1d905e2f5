"""Reading the large weights of an ONNX file straight into arrays.

Protobuf would hold each three times: in the file's bytes, in the message, and as it gives it out.
So only the rest of the file goes to protobuf.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from demitasse.ir.constants import SMALL_BYTES
from demitasse.ir.dtypes import UINT8, NumPyArray
from demitasse.runtime.allocator import allocate_aligned

#: The tags of `ModelProto.graph`, `GraphProto.initializer` and `TensorProto.raw_data`.
_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | 2 for number in (7, 5, 9))
#: By wire type, the bytes of a value that has no length before it.
_WIDTHS = {1: 8, 5: 4}


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError


def _encoded(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _encoded(number >> 7) if number > 127 else bytes([number])


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """For each, its tag, and where that starts, its value starts, and it ends."""
    while start < end:
        file.seek(start)
        if (kind := (tag := _varint(file)) & 7) not in (0, 2, *_WIDTHS):
            raise DecodeError
        number = 0 if kind in _WIDTHS else _varint(file)
        value = file.tell()
        if (stop := value + (number if kind == 2 else _WIDTHS.get(kind, 0))) > end:
            raise DecodeError
        yield tag, start, value, stop
        start = stop


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _without_data(file: Any, start: int, end: int, path: Sequence[int], taken: list[Any]) -> bytes:
    """A message, less the fields at the end of a path of tags."""
    parts = []
    for tag, first, value, stop in _fields(file, start, end):
        if tag != path[0]:
            continue
        if tag == _INITIALIZER:
            taken.append(None)
        if tag == _RAW_DATA:
            taken[-1] = data = allocate_aligned((stop - value,), UINT8)
            if file.readinto(data) != data.size:
                raise DecodeError
            parts.append(_read(file, start, first))
        elif tag == _GRAPH or stop - value > SMALL_BYTES:
            inner = _without_data(file, value, stop, path[1:], taken)
            parts += _read(file, start, first), _encoded(tag), _encoded(len(inner)), inner
        else:
            continue
        start = stop
    return b"".join([*parts, _read(file, start, end)])


def split(file: BinaryIO, size: int) -> tuple[bytes, list[NumPyArray | None]]:
    """The model without those weights' raw data, and for each initializer any that it had."""
    taken: list[NumPyArray | None] = []
    return _without_data(file, 0, size, (_GRAPH, _INITIALIZER, _RAW_DATA), taken), taken
