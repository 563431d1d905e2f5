"""The fields of Caffe2's messages, and the protobuf descriptor that they make.

No generated code is kept, as that is tied to one release of protobuf. The descriptor lives in a
pool of its own, so another definition of these names in the process does no harm.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

#: A field is its number, type and name. After the type, `[]` marks a list, `[packed]` a packed
#: list and `!` a required field. A default follows the name.
_MESSAGES = {
    "TensorProto": """
        1 int64[] dims; 2 TensorProto.DataType data_type=FLOAT; 15 uint32 data_format=0;
        3 float[packed] float_data; 4 int32[packed] int32_data; 5 bytes byte_data;
        6 bytes[] string_data; 9 double[packed] double_data; 10 int64[packed] int64_data;
        13 bytes raw_data; 7 string name; 8 DeviceOption device_detail;
        11 TensorProto.Segment segment""",
    "TensorProto.Segment": "1 int64! begin; 2 int64! end",
    "QTensorProto": """
        1 int64[] dims; 2 int32! precision; 3 double! scale; 4 double! bias; 5 bool! is_signed;
        6 int32[packed] data; 7 string name; 8 TensorProto.DataType data_type=INT32;
        9 double[] scales; 10 double[] biases; 11 int32 axis; 12 bool is_multiparam=false""",
    "TensorProtos": "1 TensorProto[] protos",
    "TensorShape": """
        1 int64[] dims; 2 TensorProto.DataType data_type=FLOAT; 3 int32[] unknown_dims;
        4 bool unknown_shape=false; 5 string name""",
    "TensorShapes": "1 TensorShape[] shapes",
    "Argument": """
        1 string name; 2 float f; 3 int64 i; 4 bytes s; 10 TensorProto t; 8 NetDef n;
        5 float[] floats; 6 int64[] ints; 7 bytes[] strings; 11 TensorProto[] tensors;
        9 NetDef[] nets; 12 QTensorProto[] qtensors""",
    "DeviceOption": """
        1 int32 device_type=0; 2 int32 device_id; 3 uint32 random_seed; 4 string node_name;
        5 int32 numa_node_id; 6 string[] extra_info""",
    "OperatorDef": """
        1 string[] input; 2 string[] output; 3 string name; 4 string type; 5 Argument[] arg;
        6 DeviceOption device_option; 7 string engine; 8 string[] control_input;
        9 bool is_gradient_op=false; 10 string debug_info; 11 string domain;
        12 int64 op_version""",
    "MapFieldEntry": "1 string! key; 2 string! val",
    "BackendOptions": "1 string! backend_name; 2 MapFieldEntry[] option",
    "PartitionInfo": """
        1 string! name; 2 int32[] device_id; 3 string extra_info;
        4 BackendOptions[] backend_options""",
    "NetDef": """
        1 string name; 2 OperatorDef[] op; 3 string type; 4 int32 num_workers;
        5 DeviceOption device_option; 6 Argument[] arg; 7 string[] external_input;
        8 string[] external_output; 9 PartitionInfo[] partition_info""",
    "ExecutionStep": """
        1 string name; 2 ExecutionStep[] substep; 3 string[] network; 4 int64 num_iter;
        5 string criteria_network; 7 string report_net; 8 int32 report_interval;
        11 int64 run_every_ms; 6 bool concurrent_substeps; 9 string should_stop_blob;
        10 bool only_once; 12 bool create_workspace; 13 int32 num_concurrent_instances""",
    "PlanDef": "1 string name; 2 NetDef[] network; 3 ExecutionStep[] execution_step",
    "BlobProto": """
        1 string name; 2 string type; 3 TensorProto tensor; 4 bytes content;
        5 QTensorProto qtensor; 6 int32 content_num_chunks; 7 int32 content_chunk_id""",
    "DBReaderProto": "1 string name; 2 string source; 3 string db_type; 4 string key",
    "BlobSerializationOptions": """
        1 string blob_name_regex; 2 int64 chunk_size;
        3 BlobSerializationOptions.FloatFormat float_format""",
    "SerializationOptions": "1 BlobSerializationOptions[] options",
}

_DEVICES = "CPU CUDA MKLDNN OPENGL OPENCL IDEEP HIP FPGA ORT XLA MLC COMPILE_TIME_MAX_DEVICE_TYPES"

#: Names from 0 on. A dash stands for an unused number.
_ENUMS = {
    "TensorProto.DataType": """
        UNDEFINED FLOAT INT32 BYTE STRING BOOL UINT8 INT8 UINT16 INT16 INT64 - FLOAT16 DOUBLE
        ZERO_COLLISION_HASH REBATCHING_BUFFER""",
    "TensorProto.SerializationFormat": "FMT_PROTOBUF FMT_BFLOAT16",
    "BlobSerializationOptions.FloatFormat": "FLOAT_DEFAULT FLOAT_PROTOBUF FLOAT_BFLOAT16",
    "DeviceTypeProto": " ".join(f"PROTO_{name}" for name in _DEVICES.split()),
    "LegacyPadding": "NOTSET VALID SAME CAFFE_LEGACY_POOLING",
}


def _add_field(message: Any, text: str) -> None:
    number, kind, name = text.split()
    name, _, default = name.partition("=")
    field, base = message.field.add(number=int(number), name=name), kind.split("[")[0].rstrip("!")
    label = "REPEATED" if "[" in kind else "REQUIRED" if "!" in kind else "OPTIONAL"
    field.label = getattr(field, f"LABEL_{label}")
    if base[0].isupper():
        field.type_name, base = f".caffe2.{base}", "enum" if base in _ENUMS else "message"
    field.type = getattr(field, f"TYPE_{base.upper()}")
    if default:
        field.default_value = default
    if "packed" in kind:
        field.options.packed = True


def _descriptor(stem: str, messages: dict[str, str], enums: dict[str, str], *needed: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(
        name=f"caffe2/proto/{stem}.proto", package="caffe2", dependency=needed
    )
    scopes: dict[str, Any] = {"": file}
    for path, fields in messages.items():
        outer, _, name = path.rpartition(".")
        scopes[path] = (scopes[outer].nested_type if outer else file.message_type).add(name=name)
        for text in fields.split(";"):
            _add_field(scopes[path], text)
    for path, names in enums.items():
        outer, _, name = path.rpartition(".")
        enum = scopes[outer].enum_type.add(name=name)
        for number, value in enumerate(names.split()):
            if value != "-":
                enum.value.add(name=value, number=number)
    return _POOL.AddSerializedFile(file.SerializeToString())


_POOL: Any = descriptor_pool.DescriptorPool()
DESCRIPTOR = _descriptor("caffe2", _MESSAGES, _ENUMS)


def more_messages(stem: str, messages: dict[str, str]) -> Any:
    """The descriptor of a further file, whose messages may hold those above."""
    return _descriptor(stem, messages, {}, DESCRIPTOR.name)


def message_class(name: str, module: str) -> Any:
    made = message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"caffe2.{name}"))
    made.__module__, made.__qualname__ = module, name  # Where `pickle` will look for it.
    return made
