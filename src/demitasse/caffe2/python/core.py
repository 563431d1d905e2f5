"""`caffe2.python.core`: building operators, nets, gradients and plans."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.building.autodiff import IR, GradientRegistry
from demitasse.caffe2.building.cloning import clone_and_bind_net
from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.placement import (
    InferBlobDevices,
    InferOpBlobDevices,
    InferOpBlobDevicesAsDict,
    InjectCrossDeviceCopies,
    InjectDeviceCopiesAmongNets,
    InjectDeviceCopiesAmongNetsWithoutB2D,
    device_option_equal,
)
from demitasse.caffe2.building.plans import (
    ExecutionStep,
    Plan,
    execution_step,
    get_net_name,
    scoped_execution_step,
    to_execution_step,
)
from demitasse.caffe2.building.references import (
    BlobReference,
    CreateOperator,
    CreatePythonOperator,
    DeviceOption,
    IsOperator,
    ScopedBlobReference,
    ScopedName,
)
from demitasse.caffe2.building.scopes import DeviceScope, NameScope
from demitasse.caffe2.building.ssa import (
    get_op_ids_in_path,
    get_output_producers,
    get_ssa,
    get_undefined_blobs,
)
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import _import_c_extension as C
from demitasse.caffe2.python import scope, utils, workspace
from demitasse.caffe2.python.workspace import GetGlobalInitArgs, GlobalInit
from demitasse.caffe2.runtime.backward import GradientSlice
from demitasse.caffe2.runtime.errors import lacking

__all__ = [
    "IR",
    "BlobReference",
    "C",
    "CreateOperator",
    "CreatePythonOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "ExecutionStep",
    "GetGlobalInitArgs",
    "GlobalInit",
    "GradientRegistry",
    "GradientSlice",
    "InferBlobDevices",
    "InferOpBlobDevices",
    "InferOpBlobDevicesAsDict",
    "InjectCrossDeviceCopies",
    "InjectDeviceCopiesAmongNets",
    "InjectDeviceCopiesAmongNetsWithoutB2D",
    "IsGPUDeviceType",
    "IsOperator",
    "IsOperatorWithEngine",
    "NameScope",
    "Net",
    "Plan",
    "RefreshRegisteredOperators",
    "ScopedBlobReference",
    "ScopedName",
    "SetEnginePref",
    "SetGlobalEnginePref",
    "SetOpEnginePref",
    "SetPerOpEnginePref",
    "caffe2_pb2",
    "clone_and_bind_net",
    "device_option_equal",
    "execution_step",
    "get_net_name",
    "get_op_ids_in_path",
    "get_output_producers",
    "get_ssa",
    "get_undefined_blobs",
    "output_to_list",
    "scope",
    "scoped_execution_step",
    "to_execution_step",
    "utils",
    "workspace",
]  # fmt: skip

#: The numbers of `TensorProto.DataType`, as attributes.
DataType: Any = type("DataType", (), dict(caffe2_pb2.TensorProto.DataType.items()))


def __getattr__(name: str) -> Any:
    if name == "_REGISTERED_OPERATORS":
        return set(C.registered_operators())
    return lacking("core", name)


def IsGPUDeviceType(device_type: int) -> bool:
    return device_type in (caffe2_pb2.CUDA, caffe2_pb2.HIP)


def IsOperatorWithEngine(op_type: str, engine: str) -> bool:
    """Only the default engine exists."""
    return IsOperator(op_type) and engine in ("", "DEFAULT")


def output_to_list(op_output: Any) -> list[Any]:
    return list(op_output) if isinstance(op_output, list | tuple) else [op_output]


def SetEnginePref(*preferences: Any, **more: Any) -> None:
    """Engines are ignored, and so are preferences among them."""


SetGlobalEnginePref = SetOpEnginePref = SetPerOpEnginePref = SetEnginePref


def RefreshRegisteredOperators(trigger_lazy: bool = True) -> None:
    """Operators can be used as soon as they are registered, so there is nothing to do."""
