"""How the MPI operators run."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.errors import BadType, BadValue, Error
from demitasse.ir.dtypes import NumPyArray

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


def creating(node: NetOperator) -> Callable[[], None]:
    def run() -> None:
        with _calling(None, node) as call:
            world = CommonWorld(call)
        node.outputs[0].store(world)

    return run


def exchanging(work: Callable[..., NumPyArray], node: NetOperator) -> Callable[[], None]:
    """`work` takes the module `dense`, the call, the tensor and the arguments."""
    (world, x), (y,), dense = node.inputs, node.outputs, _module("dense")
    if node.device is not None:
        devices.warn_of_operator(node.proto.type)

    def run() -> None:
        if not isinstance(world.value, CommonWorld):
            raise BadType("world must come from MPICreateCommonWorld")
        with _calling(world.value.comm, node) as call:
            if not x.is_tensor():
                raise BadType("x must be a tensor")
            result = work(dense, call, dense.alike(call, x.on_host(), "x"), **node.keywords)
        y.store(devices.moved(result, node.device))

    return run


def broadcast(dense: Any, call: Collective, x: NumPyArray, root: int) -> Any:
    return dense.copied(call, [x], root)[0]


def allreduce(dense: Any, call: Collective, x: NumPyArray) -> Any:
    return dense.combined(call, [x], "sum")[0].astype(x.dtype, copy=False)


def allgather(dense: Any, call: Collective, x: NumPyArray) -> NumPyArray:
    if x.ndim == 0:
        raise BadValue("x has shape (), but must have rows")
    return call.concatenate(x, [len(x)] * call.size)
