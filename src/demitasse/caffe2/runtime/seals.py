"""Checksums for the records that `Save` writes.

Caffe2's formats would let most damage go unseen. So each value ends in a *seal*: a protobuf field
that Caffe2 skips, with a checksum of the record and the number of records still to come.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator

from demitasse.caffe2.runtime.records import Record, label
from demitasse.errors import BadValue

#: The tag of field 2047 with 12 bytes: the records to come, and the CRC-32 of all before it.
_SEAL, _TAG = struct.Struct("<3sQI"), b"\xfa\x7f\x0c"
SIZE = _SEAL.size


def sealed(key: bytes, value: bytes, to_come: int) -> bytes:
    counted = _SEAL.pack(_TAG, to_come, 0)[:-4]
    check = zlib.crc32(counted, zlib.crc32(value, zlib.crc32(key)))
    return b"".join([value, counted, check.to_bytes(4, "little")])


def _claimed_count(record: Record) -> int | None:
    """The upper bytes of a count are 0, so data is most unlikely to pass for a seal."""
    tag, count, _ = _SEAL.unpack(record.value[-SIZE:].rjust(SIZE))
    return int(count) if tag == _TAG and count < 2**32 else None


def is_sealed(record: Record) -> bool:
    key, value, _ = record
    return _claimed_count(record) is not None and value[-4:] == zlib.crc32(
        memoryview(value)[:-4], zlib.crc32(key)
    ).to_bytes(4, "little")


def verified(records: Iterable[Record]) -> Iterator[Record]:
    """All those of a database. If one is sealed, all must be, and none may be missing."""
    to_come, total = None, 0
    for total, record in enumerate(records, 1):
        count, is_intact = _claimed_count(record), is_sealed(record)
        if is_intact and to_come is None and total > 1:
            raise BadValue(f"the records before {record.label} have lost their checksums")
        must_be_sealed = to_come is not None or (total == 1 and count is not None)
        if must_be_sealed and not (is_intact and (to_come is None or count == to_come - 1)):
            raise BadValue(f"{record.label} fails its checksum or is out of place")
        to_come = count if is_intact else None
        yield record
    if not total:
        raise BadValue("it is empty")
    if to_come:
        raise BadValue(f"its last {to_come} records are missing, from {label(total)} on")
