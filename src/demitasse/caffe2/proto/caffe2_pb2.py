"""Caffe2's messages. They read and write the same bytes and the same text."""

from __future__ import annotations

from typing import Any

from google.protobuf import message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from demitasse.caffe2.proto._schema import DESCRIPTOR


def _message(name: str) -> Any:
    made = message_factory.GetMessageClass(DESCRIPTOR.pool.FindMessageTypeByName(f"caffe2.{name}"))
    made.__module__, made.__qualname__ = __name__, name  # Where `pickle` will look for it.
    return made


Argument = _message("Argument")
BackendOptions = _message("BackendOptions")
BlobProto = _message("BlobProto")
BlobSerializationOptions = _message("BlobSerializationOptions")
DBReaderProto = _message("DBReaderProto")
DeviceOption = _message("DeviceOption")
ExecutionStep = _message("ExecutionStep")
MapFieldEntry = _message("MapFieldEntry")
NetDef = _message("NetDef")
OperatorDef = _message("OperatorDef")
PartitionInfo = _message("PartitionInfo")
PlanDef = _message("PlanDef")
QTensorProto = _message("QTensorProto")
SerializationOptions = _message("SerializationOptions")
TensorProto = _message("TensorProto")
TensorProto.Segment = _message("TensorProto.Segment")
TensorProtos = _message("TensorProtos")
TensorShape = _message("TensorShape")
TensorShapes = _message("TensorShapes")

DeviceTypeProto = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["DeviceTypeProto"])
globals().update(DeviceTypeProto.items())
CPU, CUDA, MKLDNN, OPENGL, OPENCL, IDEEP, HIP = range(7)
COMPILE_TIME_MAX_DEVICE_TYPES = DeviceTypeProto.Value("PROTO_COMPILE_TIME_MAX_DEVICE_TYPES")
