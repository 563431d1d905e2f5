"""How the operators run that exchange tensors among ranks or devices."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.workspaces import Workspace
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
            for name, actual in ("size", call.size), ("rank", call.rank):
                if (given := node.keywords[name]) not in (None, actual):
                    raise BadValue(
                        f"{name} is {given}, but in this MPI job it is {actual}: start all the "
                        "shards with one mpiexec, in their order"
                    )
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
            result = work(dense, call, x.on_host(), **node.keywords)
        y.store(devices.moved(result, node.device))

    return run


def broadcast(dense: Any, call: Collective, x: NumPyArray, root: int) -> Any:
    return dense.copied(call, [dense.alike(call, x, "x")], root)[0]


def allreduce(dense: Any, call: Collective, x: NumPyArray) -> Any:
    return dense.combined(call, [dense.alike(call, x, "x")], "sum")[0].astype(x.dtype, copy=False)


def allgather(dense: Any, call: Collective, x: NumPyArray, ragged: bool) -> NumPyArray:
    call.agree(ragged=ragged)
    dense.alike(call, x[:0] if ragged and x.ndim else x, "x")
    if x.ndim == 0:
        raise BadValue("x has shape (), but must have rows")
    counts = np.full(call.size, len(x), np.int64)
    return call.concatenate(x, (call.swap(counts) if ragged else counts).tolist())


def summing(node: NetOperator) -> Callable[[], None]:
    """A `Sum` on the operator's device, and then a copy beside each input."""
    if len(node.inputs) != len(node.outputs):
        raise BadValue("it needs an output for each input")
    inner = Workspace(node.workspace)
    total = inner.create_local_blob(name := f"{''.join(node.proto.input)}_total")
    op = caffe2_pb2.OperatorDef(type="Sum", input=node.proto.input, output=[name])
    op.device_option.CopyFrom(node.device_option)
    add = NetOperator(op).bind(inner)

    def run() -> None:
        add()
        value, total.value = total.value, None
        places = [devices.device_of(blob.value) for blob in node.inputs]
        for blob, device in zip(node.outputs, places, strict=True):
            is_there = devices.device_of(value) == device
            blob.store(devices.copied(value) if is_there else devices.moved(value, device))

    return run
