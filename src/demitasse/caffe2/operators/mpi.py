"""MPI

These need the `mpi` extra: see [distributed training](distributed.md#caffe2). `x` must have one
shape and dtype on all ranks. They run in the order of their net, whatever its type.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from demitasse.caffe2.runtime import collectives
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import Definition, operator
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value


@operator("MPICreateCommonWorld", "world", runner=collectives.creating, is_collective=True)
def _create(*, size: int | None = None, rank: int | None = None) -> Any:
    """A group of all the ranks, for the other operators. `size` and `rank` must be the job's."""
    raise Unknown


def _storing(node: NetOperator) -> Callable[[], None]:
    return lambda: node.outputs[0].store(b"MPI")


@operator("FileStoreHandlerCreate RedisStoreHandlerCreate", "handler", runner=_storing)
def _store(*, path: str = "", host: str = "", port: int = 0, prefix: str = "") -> Any:
    """The `kv_handler` of a rendezvous. Ranks meet through MPI, so no file or server is used."""
    raise Unknown


def _exchange(name: str, output: str, work: Any, **more: Any) -> Callable[[Definition], Definition]:
    runner = partial(collectives.exchanging, work)
    return operator(name, output, runner=runner, is_collective=True, **more)


@_exchange("MPIBroadcast", "x", collectives.broadcast, in_place="x")
def _broadcast(world: Value, x: Value, *, root: int = 0) -> Any:
    """Give `x` the values that it has on rank `root`."""
    raise Unknown


@_exchange("MPIAllreduce", "y", collectives.allreduce)
def _allreduce(world: Value, x: Value) -> Any:
    """The sum of `x` over all ranks."""
    raise Unknown


@_exchange("MPIAllgather", "y", collectives.allgather)
def _allgather(world: Value, x: Value, *, ragged: bool = False) -> Any:
    """The rows of `x` on each rank in turn. If `ragged`, their numbers may differ."""
    raise Unknown
