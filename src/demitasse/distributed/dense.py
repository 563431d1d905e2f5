"""Data-parallel training: every rank has all of some arrays, and they are kept alike."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from mpi4py import MPI

from demitasse.distributed.collective import Collective, collective
from demitasse.distributed.memory import CHUNK_BYTES, borrow, raw
from demitasse.errors import BadIndex, BadType, BadValue
from demitasse.ir.arguments import choice, integer, plural
from demitasse.ir.dtypes import DType, NumPyArray, dtype_of, is_float, real, working
from demitasse.ir.primitive import ArrayLike
from demitasse.primitives.segments.reductions import REDUCTIONS
from demitasse.runtime.arrays import as_array

K = TypeVar("K")

#: So that a bucket's count fits the C int of MPI 3.
_MOST_BUCKET_BYTES = 1 << 30


@overload
def allreduce(
    arrays: Mapping[K, ArrayLike],
    reduce: str = ...,
    *,
    comm: MPI.Intracomm | None = ...,
    bucket_bytes: int = ...,
) -> dict[K, NumPyArray]: ...
@overload
def allreduce(
    arrays: Sequence[ArrayLike],
    reduce: str = ...,
    *,
    comm: MPI.Intracomm | None = ...,
    bucket_bytes: int = ...,
) -> list[NumPyArray]: ...
def allreduce(
    arrays: Any,
    reduce: str = "sum",
    *,
    comm: MPI.Intracomm | None = None,
    bucket_bytes: int = CHUNK_BYTES,
) -> Any:
    """The sum or the mean over all ranks of each array in a list or a dict, as new arrays.

    Arrays travel together in buckets of at most `bucket_bytes`, so many small gradients cost few
    messages. Dtypes are those of `dm.segment_reduce`, and half precision accumulates in float32.
    """
    with collective(comm, "allreduce") as call:
        given = _taken(call, arrays)
        reduced = combined(call, list(given.values()), reduce, bucket_bytes)
    return dict(zip(given, reduced, strict=True)) if isinstance(arrays, Mapping) else reduced


@overload
def broadcast(
    arrays: Mapping[K, ArrayLike], root: int = ..., *, comm: MPI.Intracomm | None = ...
) -> dict[K, NumPyArray]: ...
@overload
def broadcast(
    arrays: Sequence[ArrayLike], root: int = ..., *, comm: MPI.Intracomm | None = ...
) -> list[NumPyArray]: ...
def broadcast(arrays: Any, root: int = 0, *, comm: MPI.Intracomm | None = None) -> Any:
    """Copies of rank `root`'s arrays. Every rank gives a list or a dict of arrays like them."""
    with collective(comm, "broadcast") as call:
        given = _taken(call, arrays)
        copies = copied(call, list(given.values()), root)
    return dict(zip(given, copies, strict=True)) if isinstance(arrays, Mapping) else copies


def alike(call: Collective, value: Any, name: str) -> NumPyArray:
    """An array that must have one shape and dtype on all ranks."""
    array = as_array(value, name)
    call.agree(**{name: f"{real(array.dtype, name).name} {array.shape}"})
    return array


def combined(
    call: Collective, arrays: Sequence[NumPyArray], reduce: Any, bucket_bytes: Any = CHUNK_BYTES
) -> list[NumPyArray]:
    reduction = REDUCTIONS[choice(reduce, "reduce", ("sum", "mean"))]
    if (size := integer(bucket_bytes, "bucket_bytes", 8)) > _MOST_BUCKET_BYTES:
        raise BadValue(f"bucket_bytes is {size}, but must be at most {_MOST_BUCKET_BYTES}")
    call.agree(reduce=reduce, bucket_bytes=size)
    dtypes = [reduction.dtype(real(array.dtype, "")) for array in arrays]
    wide = [dtype_of(working(dtype)) if is_float(dtype) else dtype for dtype in dtypes]

    def add(bucket: NumPyArray) -> None:
        call.comm.Allreduce(MPI.IN_PLACE, bucket, MPI.SUM)
        if reduce == "mean":
            bucket /= call.size

    with np.errstate(all="ignore"):
        sums = _in_buckets(call, arrays, wide, size, add)
        return [each.astype(dtype, copy=False) for each, dtype in zip(sums, dtypes, strict=True)]


def copied(call: Collective, arrays: Sequence[NumPyArray], root: Any) -> list[NumPyArray]:
    if not 0 <= (root := integer(root, "root")) < call.size:
        raise BadIndex(f"root is {root}, but comm has {plural(call.size, 'rank')}")
    call.agree(root=root)
    dtypes = [real(array.dtype, "") for array in arrays]
    return _in_buckets(call, arrays, dtypes, CHUNK_BYTES, lambda x: call.comm.Bcast(raw(x), root))


def _taken(call: Collective, arrays: Any) -> dict[Any, NumPyArray]:
    if not isinstance(arrays, Mapping | list | tuple):
        kind = type(arrays).__name__
        raise BadType(f"arrays is a {kind}, but must be a list or a dict of arrays")
    items = list(arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays))
    call.agree(**{"the order of the arrays": [key for key, _ in items]})
    return {key: alike(call, value, f"arrays[{key!r}]") for key, value in items}


def _in_buckets(
    call: Collective,
    arrays: Sequence[NumPyArray],
    dtypes: Sequence[DType],
    bucket_bytes: int,
    transfer: Callable[[NumPyArray], None],
) -> list[NumPyArray]:
    """Copies in these dtypes, end to end in one block for each, which is transferred in place."""
    copies, buckets = list(arrays), []
    for dtype in dict.fromkeys(dtypes):
        numbers = [number for number, each in enumerate(dtypes) if each == dtype]
        *starts, total = itertools.accumulate([arrays[n].size for n in numbers], initial=0)
        block, step = borrow((total,), dtype), bucket_bytes // dtype.itemsize
        for n, start in zip(numbers, starts, strict=True):
            copies[n] = block[start : start + arrays[n].size].reshape(arrays[n].shape)
            copies[n][...] = arrays[n]
        buckets += [block[start : start + step] for start in range(0, total, step)]
    call.vote()
    for bucket in buckets:
        transfer(bucket)
    return copies
