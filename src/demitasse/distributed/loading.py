"""Reading a checkpoint on any number of ranks.

Each file is read once, by one rank, which checks it and passes its rows to their new owners.
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from demitasse.distributed import manifests
from demitasse.distributed.collective import Collective, Parcel
from demitasse.distributed.manifests import Manifest, reporting
from demitasse.distributed.memory import allocate, chunks, raw
from demitasse.distributed.shards import Shard, owned
from demitasse.errors import BadValue
from demitasse.ir.dtypes import NumPyArray
from demitasse.runtime import allocator as execution


def load(call: Collective, path: Any) -> Shard:
    root, found = manifests.shared_path(call, path), None
    if call.rank == 0:
        with reporting("read", root):
            found = manifests.read(root / manifests.NAME)
    manifest: Manifest = call.gather(found)[0]
    if (folder := root / manifest.folder).is_symlink():
        raise BadValue(f"{folder} is a link, but must be a folder")
    for name in manifest.layouts:
        for shard in range(call.rank, manifest.shards, call.size):
            with _values(folder, manifest, name, shard):
                pass
    call.vote()  # The files do hold as much as is about to be allocated.
    rows = len(owned(manifest.shape[0], call.rank, call.size))
    fresh = {name: ((rows, *row), dtype) for name, (row, dtype) in manifest.layouts.items()}
    execution.room_for(list(fresh.values()))
    arrays = {name: allocate(*layout) for name, layout in fresh.items()}
    for name, array in arrays.items():
        for first in range(0, manifest.shards, call.size):
            shards = range(first, min(first + call.size, manifest.shards))
            _spread(call, folder, manifest, name, shards, array)
    return Shard(manifest.shape, arrays.pop("table"), manifest.optimizer, arrays, manifest.step)


@contextmanager
def _values(folder: Path, manifest: Manifest, name: str, shard: int) -> Iterator[BinaryIO]:
    """A shard's file, just after a header that is as the manifest says."""
    path, (row, dtype) = folder / manifests.file_name(name, shard), manifest.layouts[name]
    rows = len(owned(manifest.shape[0], shard, manifest.shards))
    shape, dtype = (rows, *row), manifests.stored(dtype)
    with reporting("read", path), manifests.opened(path) as file:
        try:
            is_known = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0(file) if is_known else None
        except OSError:
            raise
        except Exception:  # Whatever Python's tokenizer and parser may raise.
            header = None
        if header != (shape, False, dtype):
            raise BadValue(f"{path} is damaged: it must be a .npy file of {dtype} {shape}")
        needed = file.tell() + math.prod(shape) * dtype.itemsize
        if (size := os.fstat(file.fileno()).st_size) != needed:
            raise BadValue(f"{path} is damaged: it has {size:,} bytes, but must have {needed:,}")
        yield file


def _spread(
    call: Collective, folder: Path, manifest: Manifest, name: str, shards: range, own: NumPyArray
) -> None:
    """Fill in this rank's rows of some shards. Rank 0 reads the first, rank 1 the next."""
    held = [owned(manifest.shape[0], shard, manifest.shards) for shard in shards]
    held += [range(0)] * (call.size - len(shards))
    mine, checksum = shards[call.rank : call.rank + 1], 0
    with _values(folder, manifest, name, mine[0]) if mine else nullcontext() as file:
        for part in chunks(len(held[0]), math.prod(own.shape[1:]) * own.itemsize):
            rows = held[call.rank][part]
            values = np.empty((len(rows), *own.shape[1:]), own.dtype)
            if file is not None:  # If it has shrunk by now, the checksum will show that.
                file.readinto(raw(values).data)  # type: ignore[attr-defined]
                checksum = zlib.crc32(raw(values).data, checksum)
            leaving = [values[_picks(rows, rank, call.size)] for rank in range(call.size)]
            coming = [each[part][_picks(each[part], call.rank, call.size)] for each in held]
            counts = list(map(len, leaving)), list(map(len, coming))
            (arrived,) = call.exchange(Parcel(np.concatenate(leaving), *counts))
            for rows in filter(None, coming):
                places = own[rows.start // call.size :: rows.step // call.size][: len(rows)]
                places[...], arrived = arrived[: len(rows)], arrived[len(rows) :]
    if mine and checksum != manifest.crc32[name][mine[0]]:
        path = folder / manifests.file_name(name, mine[0])
        raise BadValue(f"{path} is damaged: its checksum is not that in the manifest")


def _picks(rows: range, rank: int, size: int) -> slice:
    """Those of some evenly spaced rows that a rank owns."""
    common = math.gcd(rows.step, size)
    period, (distance, misses) = size // common, divmod(rank - rows.start, common)
    if misses:
        return slice(0)
    return slice(distance * pow(rows.step // common, -1, period) % period, None, period)
