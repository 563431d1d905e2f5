"""MPI

These need the `mpi` extra: see [distributed training](distributed.md#caffe2). `x` must have one
shape and dtype on all ranks. They run in the order of their net, whatever its type.
"""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import Definition, operator
from demitasse.errors import BadType, BadValue, Error
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value

if TYPE_CHECKING:
    from demitasse.distributed.collective import Collective


class CommonWorld:
    """A communicator of its own over all ranks, for as long as a blob holds it."""

    def __init__(self, call: Collective) -> None:
        call.vote()
        self.comm = call.comm.Dup()
        weakref.finalize(self, self.comm.free).atexit = False


def _module(name: str) -> Any:
    """Importing one starts MPI, which only a net with these operators may do."""
    try:
        return importlib.import_module(f"demitasse.distributed.{name}")
    except ImportError as error:
        raise BadValue(str(error)) from None


@contextmanager
def _calling(comm: Any, node: NetOperator) -> Iterator[Collective]:
    try:
        with _module("collective").collective(comm, node.proto.type) as call:
            yield call
    except Error as error:
        error.operator = None  # The node names itself.
        raise


def _creating(node: NetOperator) -> Callable[[], None]:
    def run() -> None:
        with _calling(None, node) as call:
            world = CommonWorld(call)
        node.outputs[0].store(world)

    return run


@operator("MPICreateCommonWorld", "world", runner=_creating, is_collective=True)
def _create() -> Any:
    """A group of all the ranks, for the other operators."""
    raise Unknown


def _exchange(
    name: str, output: str, work: Callable[..., NumPyArray], **more: Any
) -> Callable[[Definition], Definition]:
    """`work` takes the module `dense`, the call, the tensor and the arguments."""

    def runner(node: NetOperator) -> Callable[[], None]:
        (world, x), (y,), dense = node.inputs, node.outputs, _module("dense")
        if node.device is not None:
            devices.warn_of_operator(name)

        def run() -> None:
            if not isinstance(world.value, CommonWorld):
                raise BadType("world must come from MPICreateCommonWorld")
            with _calling(world.value.comm, node) as call:
                if not x.is_tensor():
                    raise BadType("x must be a tensor")
                result = work(dense, call, dense.alike(call, x.on_host(), "x"), **node.keywords)
            y.store(devices.moved(result, node.device))

        return run

    return operator(name, output, runner=runner, is_collective=True, **more)


def _copy(dense: Any, call: Collective, x: NumPyArray, root: int) -> Any:
    return dense.copied(call, [x], root)[0]


@_exchange("MPIBroadcast", "x", _copy, in_place="x")
def _broadcast(world: Value, x: Value, *, root: int = 0) -> Any:
    """Give `x` the values that it has on rank `root`."""
    raise Unknown


def _sum(dense: Any, call: Collective, x: NumPyArray) -> Any:
    return dense.combined(call, [x], "sum")[0].astype(x.dtype, copy=False)


@_exchange("MPIAllreduce", "y", _sum)
def _allreduce(world: Value, x: Value) -> Any:
    """The sum of `x` over all ranks."""
    raise Unknown


def _join(dense: Any, call: Collective, x: NumPyArray) -> NumPyArray:
    if x.ndim == 0:
        raise BadValue("x has shape (), but must have rows")
    return call.concatenate(x, [len(x)] * call.size)


@_exchange("MPIAllgather", "y", _join)
def _allgather(world: Value, x: Value) -> Any:
    """The rows of `x` on rank 0, then those on rank 1, and so on."""
    raise Unknown
