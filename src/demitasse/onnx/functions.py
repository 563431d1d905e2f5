"""The bodies that the `onnx` package has for some operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.source import SourceNode
from demitasse.jit import llvm

#: The inputs whose shapes a body depends on.
_SHAPED = {("CausalConvWithState", 1)}


def function_body(
    node: SourceNode, version: int, attributes: Mapping[str, Any], inputs: Sequence[Any]
) -> Any:
    """A `FunctionProto`, for inputs of these dtypes and ranks."""
    with llvm.lock:
        import onnx

    schema: Any = onnx.defs.get_schema(node.kind, version)
    if not schema.has_context_dependent_function:
        return schema.function_body
    proto = onnx.NodeProto(op_type=node.kind, input=node.inputs, output=node.outputs)
    for name, each in attributes.items():
        proto.attribute.add().MergeFromString(each.SerializeToString())
        proto.attribute[-1].name = name
    types = [onnx.TypeProto() for _ in inputs]
    for place, x in enumerate(inputs):
        if x is not None:
            code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            shape = map(ir.pin, x.shape) if (node.kind, place) in _SHAPED else [None] * x.ndim
            types[place].CopyFrom(onnx.helper.make_tensor_type_proto(code, [*shape]))
    try:
        found = schema.get_context_dependent_function_with_opset_version(
            schema.context_dependent_function_opset_versions[-1],
            proto.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    except Exception as error:  # Each kind of C++ exception arrives as a class of its own.
        raise BadValue(str(error)) from None
    if not (function := onnx.FunctionProto.FromString(found)).node:
        raise BadValue("its attributes do not suit each other or its inputs")
    return function
