"""`caffe2.python.core`: building operators, nets, gradients and plans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse.caffe2.building.autodiff import IR, GradientRegistry
from demitasse.caffe2.building.net import Net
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
    DeviceOption,
    IsOperator,
    ScopedBlobReference,
    ScopedName,
)
from demitasse.caffe2.building.scopes import DeviceScope, NameScope
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import _import_c_extension as C
from demitasse.caffe2.python import scope, utils, workspace
from demitasse.caffe2.python.workspace import GetGlobalInitArgs, GlobalInit
from demitasse.caffe2.runtime.backward import GradientSlice

__all__ = [
    "IR",
    "BlobReference",
    "C",
    "CreateOperator",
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
    "device_option_equal",
    "execution_step",
    "get_net_name",
    "output_to_list",
    "scope",
    "scoped_execution_step",
    "to_execution_step",
    "utils",
    "workspace",
]  # fmt: skip

#: The numbers of `TensorProto.DataType`, as attributes.
DataType: Any = type("DataType", (), dict(caffe2_pb2.TensorProto.DataType.items()))


def IsGPUDeviceType(device_type: int) -> bool:
    return device_type in (caffe2_pb2.CUDA, caffe2_pb2.HIP)


def IsOperatorWithEngine(op_type: str, engine: str) -> bool:
    """Only the default engine exists."""
    return IsOperator(op_type) and engine in ("", "DEFAULT")


def device_option_equal(
    opt1: Any, opt2: Any, ignore_node_name: bool = True, ignore_random_seed: bool = True
) -> bool:
    def facts(device: Any) -> tuple[Any, ...]:
        return (
            device.device_type,
            device.device_type and device.device_id,
            ignore_node_name or device.node_name,
            ignore_random_seed or device.random_seed,
        )

    return bool(facts(opt1) == facts(opt2) if opt1 and opt2 else opt1 == opt2)


def InferOpBlobDevices(op: Any) -> tuple[list[Any], list[Any]]:
    """The device of each input and of each output."""

    def devices(names: Sequence[str]) -> list[Any]:
        return [
            caffe2_pb2.DeviceOption.FromString(op.device_option.SerializeToString()) for _ in names
        ]

    return devices(op.input), devices(op.output)


def InferOpBlobDevicesAsDict(op: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    read, written = InferOpBlobDevices(op)
    return dict(zip(op.input, read, strict=True)), dict(zip(op.output, written, strict=True))


def InferBlobDevices(net: Net) -> dict[str, Any]:
    """The device of the last operator to write each blob."""
    ops = net.Proto().op
    return {name: device for op in ops for name, device in InferOpBlobDevicesAsDict(op)[1].items()}


def output_to_list(op_output: Any) -> list[Any]:
    return list(op_output) if isinstance(op_output, list | tuple) else [op_output]


def SetEnginePref(*preferences: Any, **more: Any) -> None:
    """Engines are ignored, and so are preferences among them."""


SetGlobalEnginePref = SetOpEnginePref = SetPerOpEnginePref = SetEnginePref


def RefreshRegisteredOperators(trigger_lazy: bool = True) -> None:
    """Operators can be used as soon as they are registered, so there is nothing to do."""
