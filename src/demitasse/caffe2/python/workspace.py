"""`caffe2.python.workspace`: feeding, running and fetching in the current workspace."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from demitasse.caffe2.building.plans import ExecutionStep, Plan, get_net_name
from demitasse.caffe2.building.scopes import CurrentDeviceScope
from demitasse.caffe2.building.scopes import CurrentNameScope as GetNameScope
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import _import_c_extension as C
from demitasse.caffe2.runtime import immediate, inference, int8, tensors
from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING, NetError, lacking, log
from demitasse.caffe2.runtime.immediate import (
    FeedImmediate,
    FetchImmediate,
    ImmediateBlobs,
    IsImmediate,
    RunOperatorImmediate,
    StartImmediate,
    StopImmediate,
)
from demitasse.caffe2.runtime.int8 import Int8Tensor as Int8Tensor
from demitasse.caffe2.runtime.nets import CreatedNet
from demitasse.caffe2.runtime.plans import BackgroundPlan
from demitasse.caffe2.runtime.predictor import Predictor
from demitasse.caffe2.runtime.workspaces import Workspace, message_from, name_of
from demitasse.cuda import presence
from demitasse.errors import BadValue
from demitasse.ir.spec import Spec
from demitasse.jit.pool import set_num_threads

__all__ = [
    "ApplyTransform",
    "ApplyTransformIfFaster",
    "BenchmarkNet",
    "BenchmarkNetOnce",
    "Blobs",
    "C",
    "CreateBlob",
    "CreateNet",
    "CurrentWorkspace",
    "DeserializeBlob",
    "FeedBlob",
    "FeedImmediate",
    "FetchBlob",
    "FetchBlobs",
    "FetchImmediate",
    "GetBlobSizeBytes",
    "GetGlobalInitArgs",
    "GetNameScope",
    "GetNetName",
    "GetOperatorCost",
    "GlobalInit",
    "GpuDeviceType",
    "HasBlob",
    "ImmediateBlobs",
    "InferShapesAndTypes",
    "IsImmediate",
    "Nets",
    "NumCudaDevices",
    "NumGpuDevices",
    "Predictor",
    "RegisteredOperators",
    "ResetBlob",
    "ResetWorkspace",
    "RootFolder",
    "RunNet",
    "RunNetOnce",
    "RunOperatorImmediate",
    "RunOperatorMultiple",
    "RunOperatorOnce",
    "RunOperatorsOnce",
    "RunPlan",
    "RunPlanInBackground",
    "SerializeBlob",
    "StartImmediate",
    "StopImmediate",
    "StringifyProto",
    "SwitchWorkspace",
    "Workspace",
    "WorkspaceGuard",
    "Workspaces",
    "blobs",
    "has_cuda_support",
    "has_gpu_support",
    "has_hip_support",
]  # fmt: skip

has_gpu_support: bool
has_cuda_support: bool
has_hip_support = is_asan = has_fbgemm = False
GpuDeviceType = caffe2_pb2.CUDA
RegisteredOperators, GetNetName = C.registered_operators, get_net_name
StringifyBlobName = StringifyNetName = name_of


def __getattr__(name: str) -> Any:
    if name in ("has_gpu_support", "has_cuda_support"):
        return getattr(C, name)
    if name == "_immediate_root_folder":
        return immediate.workspace().root_folder if IsImmediate() else ""
    return lacking("workspace", name)


def StringifyProto(obj: Any) -> bytes:
    """The bytes of a message, or of what holds one."""
    proto = obj.Proto() if hasattr(obj, "Proto") else obj
    if not isinstance(proto, bytes) and not hasattr(proto, "SerializeToString"):
        raise BadValue(f"StringifyProto: a {type(obj).__name__} is no message")
    return proto if isinstance(proto, bytes) else bytes(proto.SerializeToString())


def NumGpuDevices() -> int:
    return presence.device_count()


def GetHIPVersion() -> int:
    return 0


def GetCUDAVersion() -> int:
    return presence.versions()[0]


def GetCuDNNVersion() -> int:
    return presence.versions()[1]


NumCudaDevices = NumGpuDevices

# Settings

_init_arguments: list[str] = []
_LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL


def GlobalInit(args: Sequence[str]) -> None:
    """Take flags, after a program name. Those other than these two are ignored.

    `--caffe2_log_level` sets the level of the logger `demitasse.caffe2`: below 0 for debug, then
    info, warning, error and fatal. `--caffe2_omp_num_threads` sets the number of threads.
    """
    words = [part for word in args[1:] for part in word.split("=", 1)]

    def flag(name: str) -> int | None:
        given = [b for a, b in zip(words, [*words[1:], ""], strict=False) if a == f"--{name}"]
        try:
            return int(given[-1]) if given else None
        except ValueError:
            raise BadValue(f"GlobalInit: {name} is {given[-1]!r}, but must be an integer") from None

    level, threads = flag("caffe2_log_level"), flag("caffe2_omp_num_threads")
    if threads:
        set_num_threads(threads)
    if level is not None:
        log.setLevel(_LEVELS[min(max(level + 1, 0), len(_LEVELS) - 1)])
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())
    _init_arguments.extend(args[1:])


def GetGlobalInitArgs() -> list[str]:
    return list(_init_arguments)


# Workspaces

_workspaces = {"default": Workspace.current}
_current = ["default"]


def CurrentWorkspace() -> str:
    return _current[0]


def Workspaces() -> list[str]:
    return sorted(_workspaces)


def SwitchWorkspace(name: str | bytes, create_if_missing: bool = False) -> None:
    if (name := name_of(name)) not in _workspaces:
        if not create_if_missing:
            raise NetError(f"the workspace {name!r} does not exist")
        _workspaces[name] = Workspace()
    _current[0], Workspace.current = name, _workspaces[name]


def ResetWorkspace(root_folder: str | None = None) -> bool:
    """Drop all blobs and nets. The root folder, made if need be, stays unless another is given."""
    if root_folder is not None:
        os.makedirs(root_folder, exist_ok=True)
    folder = RootFolder() if root_folder is None else os.fspath(root_folder)
    # Nets refer back to their workspace, so its blobs would wait for the garbage collector.
    Workspace.current.nets.clear()
    Workspace.current = _workspaces[_current[0]] = Workspace(root_folder=folder)
    return True


def RootFolder() -> str:
    return Workspace.current.root_folder


@contextmanager
def WorkspaceGuard(workspace_name: str) -> Iterator[None]:
    outer = CurrentWorkspace()
    SwitchWorkspace(workspace_name, True)
    try:
        yield
    finally:
        SwitchWorkspace(outer)


# Blobs


def Blobs() -> list[str]:
    return sorted(Workspace.current.blobs)


def HasBlob(name: Any) -> bool:
    return Workspace.current.has_blob(name)


def CreateBlob(name: Any) -> bool:
    return bool(Workspace.current.create_blob(name))


def ResetBlob(name: Any) -> None:
    Workspace.current.blob(name).store(None)


def FeedBlob(name: Any, arr: Any, device_option: Any = None) -> bool:
    """Store a copy of an array or of a string, by default on the device of the current scope."""
    option = CurrentDeviceScope() if device_option is None else device_option
    return Workspace.current.feed_blob(name, arr, option)


def FetchBlob(name: Any) -> Any:
    """A copy of a tensor, whose strings are bytes."""
    return Workspace.current.fetch_blob(name)


def FetchBlobs(names: Iterable[Any]) -> list[Any]:
    return list(map(FetchBlob, names))


def FetchInt8Blob(name: Any) -> Int8Tensor:
    """A copy of the integers of an Int8 tensor, with its scale and its zero point."""
    return int8.split(np.asarray(Workspace.current.fetch_blob(name)), f"the blob {str(name)!r}")


def FetchInt8BlobRealVal(name: Any) -> Any:
    """What an Int8 tensor stands for, in float32."""
    data, scale, zero = FetchInt8Blob(name)
    return (data.astype(np.int64) - zero).astype(np.float32) * np.float32(scale)


def GetBlobSizeBytes(name: Any) -> int:
    """With the text of its strings."""
    value = (blob := Workspace.current.blob(name)).value
    texts = value.flat if blob.is_tensor() and value.dtype.hasobject else ()
    return int(getattr(value, "nbytes", 0)) + sum(map(len, texts))


def SerializeBlob(name: Any) -> bytes:
    return Workspace.current.blob(name).serialize(name_of(name))


def DeserializeBlob(name: Any, serialized: bytes) -> None:
    (blob := C.Blob(name_of(name))).deserialize(serialized)
    Workspace.current.create_blob(name).store(blob.value)


class _Blobs(MutableMapping[Any, Any]):
    """The current workspace as a dict."""

    def __getitem__(self, name: Any) -> Any:
        return FetchBlob(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        FeedBlob(name, value)

    def __delitem__(self, name: Any) -> None:
        if not Workspace.current.remove_blob(name):
            raise KeyError(name)

    def __contains__(self, name: Any) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(Blobs())

    def __len__(self) -> int:
        return len(Workspace.current.blobs)


blobs = _Blobs()

# Running


def RunOperatorOnce(operator: Any) -> bool:
    Workspace.current.run_operator(operator)
    return True


def RunOperatorsOnce(operators: Iterable[Any]) -> bool:
    return all(map(RunOperatorOnce, operators))


def RunOperatorMultiple(operator: Any, num_runs: int) -> bool:
    proto = caffe2_pb2.NetDef(op=[message_from(caffe2_pb2.OperatorDef, operator)])
    net = CreatedNet(proto, Workspace.current)
    for _ in range(num_runs):
        net.run()
    return True


def Nets() -> list[str]:
    return sorted(Workspace.current.nets)


def CreateNet(net: Any, overwrite: bool = False, input_blobs: Iterable[Any] | None = None) -> bool:
    """Prepare a net for `RunNet`. Its inputs must exist, or be among `input_blobs`."""
    for name in input_blobs or ():
        CreateBlob(name)
    return bool(Workspace.current.create_net(net, overwrite))


def RunNet(name: Any, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """With `allow_fail`, a failure is logged and gives False."""
    net = Workspace.current.net(name if type(name) is str else get_net_name(name))
    try:
        for _ in range(num_iter):
            net.run()
    except NetError as error:
        if not allow_fail:
            raise
        log.error("%s", error)
        return False
    return True


def RunNetOnce(net: Any) -> bool:
    Workspace.current.run_net(net)
    return True


def _plan(given: Any) -> Any:
    return Plan(given) if isinstance(given, ExecutionStep) else given


def RunPlan(plan_or_step: Any) -> bool:
    Workspace.current.run_plan(_plan(plan_or_step))
    return True


def RunPlanInBackground(plan_or_step: Any) -> BackgroundPlan:
    """Gives what tells whether it `is_done()` and `is_succeeded()`."""
    return BackgroundPlan(message_from(caffe2_pb2.PlanDef, _plan(plan_or_step)), Workspace.current)


def BenchmarkNet(name: Any, warmup_runs: int, main_runs: int, run_individual: bool) -> list[float]:
    """The mean milliseconds of a run of a created net, and then of each operator if asked."""
    times = Workspace.current.net(get_net_name(name)).benchmark(
        warmup_runs, main_runs, run_individual
    )
    log.info("net %s takes %.3f ms a run", get_net_name(name), times[0])
    return times


def BenchmarkNetOnce(name: Any) -> float:
    """The milliseconds of one run of a created net."""
    return BenchmarkNet(name, 0, 1, False)[0]


# Transforms


def ApplyTransform(transform_key: str, net: Any) -> Any:
    """A changed copy. `ConvToNNPack` names that engine for each `Conv` on the CPU."""
    if transform_key != "ConvToNNPack":
        raise NetError(f"there is no transform {transform_key!r}; {WHAT_IS_MISSING}")
    proto = message_from(caffe2_pb2.NetDef, net)
    for op in proto.op:
        if op.type == "Conv" and op.device_option.device_type == caffe2_pb2.CPU:
            op.engine = "NNPACK"
    return proto


def ApplyTransformIfFaster(transform_key: str, net: Any, init_net: Any, **timing: Any) -> Any:
    """A copy of the net as it is: an engine changes nothing here, so it cannot be faster."""
    ApplyTransform(transform_key, net)
    return message_from(caffe2_pb2.NetDef, net)


# Shapes and costs


def InferShapesAndTypes(
    nets: Iterable[Any],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """The shape and the `DataType` of every blob for which they can be worked out.

    That starts from the workspace, or else from `blob_dimensions`, with floats by default.
    """
    types = {name_of(name): code for name, code in (blob_types or {}).items()}
    untyped = set(map(name_of, blob_dimensions or ())) - set(types)
    if blob_dimensions is None:
        given = {name: blob.on_host() for name, blob in Workspace.current.blobs.items()}
    else:
        given = {
            name_of(name): Spec(shape, tensors.dtype_for(types.get(name_of(name), "float")))
            for name, shape in blob_dimensions.items()
        }
    known = inference.infer([message_from(caffe2_pb2.NetDef, net) for net in nets], given, untyped)
    shapes = {name: list(each.shape) for name, each in known.items()}
    return shapes, {name: tensors.code_for(each.dtype) for name, each in known.items()}


def GetOperatorCost(operator: Any, blobs: Iterable[Any]) -> inference.OperatorCost:
    """The flops, the bytes written and the bytes read, with these blobs as the inputs."""
    inputs = [Workspace.current.blob(name).on_host() for name in blobs]
    return inference.cost(message_from(caffe2_pb2.OperatorDef, operator), inputs)
