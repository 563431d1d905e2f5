"""`caffe2.python.utils`: conversions of arguments, tensors and layouts."""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from demitasse.caffe2.building.references import DeviceOption
from demitasse.caffe2.building.scopes import DeviceScope
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import arguments, tensors
from demitasse.caffe2.runtime.workspaces import Workspace, message_from
from demitasse.cuda import presence
from demitasse.errors import BadValue
from demitasse.ir.dtypes import NumPyArray

OPTIMIZER_ITERATION_NAME = "optimizer_iteration"
ITERATION_MUTEX_NAME = "iteration_mutex"


def MakeArgument(key: str, value: Any) -> Any:
    return arguments.make_argument(key, value)


def ArgsToDict(args: Iterable[Any]) -> dict[str, Any]:
    values = {argument.name: arguments.value_of(argument) for argument in args}
    return {name: list(x) if arguments.is_list(x) else x for name, x in values.items()}


def Caffe2TensorToNumpyArray(tensor: Any) -> NumPyArray:
    return tensors.from_proto(tensor)


def CaffeBlobToNumpyArray(blob: Any) -> NumPyArray:
    """From a `BlobProto` of the first Caffe, which has four sizes or else a shape."""
    shape = (blob.num, blob.channels, blob.height, blob.width) if blob.num else blob.shape.dim
    return np.array(blob.data, np.float32).reshape(shape)


def NumpyArrayToCaffe2Tensor(arr: NumPyArray, name: str | None = None) -> Any:
    tensor = tensors.to_proto(tensors.owned(arr, "arr"))
    if name:
        tensor.name = name
    return tensor


def NHWC2NCHW(tensor: NumPyArray) -> NumPyArray:
    return np.moveaxis(tensor, -1, 1)


def NCHW2NHWC(tensor: NumPyArray) -> NumPyArray:
    return np.moveaxis(tensor, 1, -1)


def OpAlmostEqual(op_a: Any, op_b: Any, ignore_fields: str | list[str] | None = None) -> bool:
    first, second = (message_from(caffe2_pb2.OperatorDef, op) for op in (op_a, op_b))
    for field in [ignore_fields] if isinstance(ignore_fields, str) else ignore_fields or ():
        first.ClearField(field)
        second.ClearField(field)
    return bool(first == second)


def TryReadProtoWithClass(cls: Any, s: str | bytes) -> Any:
    """A message from its text, or else from its bytes."""
    with suppress(text_format.ParseError, UnicodeDecodeError):
        return text_format.Parse(s, cls())
    return cls.FromString(s.encode() if isinstance(s, str) else s)


def GetContentFromProto(obj: Any, function_map: Mapping[Any, Callable[[Any], Any]]) -> Any:
    return function_map[type(obj)](obj) if type(obj) in function_map else None


def GetContentFromProtoString(
    s: str | bytes, function_map: Mapping[Any, Callable[[Any], Any]]
) -> Any:
    """Apply the function of the first class of message that the string can be read as."""
    for cls, function in function_map.items():
        try:
            message = TryReadProtoWithClass(cls, s)
        except DecodeError:
            continue
        return function(message)
    raise DecodeError("the string is none of these kinds of message")


def ConvertProtoToBinary(proto_class: Any, filename: str, out_filename: str) -> None:
    message = TryReadProtoWithClass(proto_class, Path(filename).read_bytes())
    Path(out_filename).write_bytes(message.SerializeToString())


def ResetBlobs(blobs: Iterable[Any]) -> None:
    """Let go of what they hold."""
    for blob in list(map(Workspace.current.blob, blobs)):
        blob.store(None)


def GetGPUMemoryUsageStats() -> dict[str, Any]:
    """The bytes of tensors on each GPU and on all, now and at their most."""
    gpus = range(0 if presence.IS_INTERPRETED else presence.device_count())
    cuda = importlib.import_module("torch.cuda") if gpus else None
    now, most = (
        np.array([getattr(cuda, name)(gpu) for gpu in gpus], np.int64)
        for name in ("memory_allocated", "max_memory_allocated")
    )
    return {"total_by_gpu": now, "max_by_gpu": most, "total": now.sum(), "max_total": most.sum()}


def BuildUniqueMutexIter(
    init_net: Any,
    net: Any,
    iter: str | None = None,
    iter_mutex: str | None = None,
    iter_val: int = 0,
) -> Any:
    """The counter of iterations, which `net` is made to raise if it does not yet."""
    name = iter or OPTIMIZER_ITERATION_NAME
    if init_net.BlobIsDefined(name):
        return init_net.GetBlobRef(name)
    with DeviceScope(DeviceOption(caffe2_pb2.CPU, extra_info=["device_type_override:cpu"])):
        int64 = caffe2_pb2.TensorProto.INT64
        counter = init_net.ConstantFill([], name, shape=[1], value=iter_val, dtype=int64)
        net.AtomicIter(
            [init_net.CreateMutex([], [iter_mutex or ITERATION_MUTEX_NAME]), counter], [counter]
        )
    return counter


def debug(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function so that an exception in it opens the debugger, if at a terminal."""

    @functools.wraps(f)
    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return f(*args, **kwargs)
        except Exception:
            if sys.stdin is not None and sys.stdin.isatty():
                traceback.print_exc()
                importlib.import_module("pdb").post_mortem()
            raise

    return watched


class DebugMode:
    @staticmethod
    def run(func: Callable[[], Any]) -> Any:
        return debug(func)()


def raiseIfNotEqual(a: Any, b: Any, msg: str) -> None:
    if a != b:
        raise BadValue(f"{msg}. {a} != {b}")


def EnumClassKeyVals(cls: type) -> dict[str, str]:
    """The upper-case attributes of a class that are strings."""
    return {
        k: getattr(cls, k) for k in dir(cls) if k.isupper() and isinstance(getattr(cls, k), str)
    }
