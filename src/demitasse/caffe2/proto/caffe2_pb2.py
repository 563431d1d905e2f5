"""Caffe2's messages. They read and write the same bytes and the same text."""

from __future__ import annotations

from typing import Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from demitasse.caffe2.proto._schema import DESCRIPTOR, message_class


def _message(name: str) -> Any:
    return message_class(name, __name__)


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
