"""The messages and the operators' schemas, as the installed `onnx` package states them.

Importing that can take longer than loading a model, so a digest of it is kept in the kernel cache.
"""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pool, message_factory

from demitasse.jit import cache

#: Raise it with any change to what a digest holds.
_FORMAT = 3


def _described(schema: Any) -> dict[str, Any]:
    return {
        "version": schema.since_version,
        "inputs": [
            [x.name, x.type_str, sorted(x.types), x.option.name, x.is_homogeneous]
            for x in schema.inputs
        ],
        "outputs": [x.type_str for x in schema.outputs],
        "input_counts": [schema.min_input, schema.max_input],
        "output_counts": [schema.min_output, schema.max_output],
        "attributes": {
            name: [int(x.type), x.required, x.default_value.SerializeToString().hex()]
            for name, x in schema.attributes.items()
        },
    }


def _digested() -> bytes:
    import onnx

    schemas: dict[str, list[Any]] = {}
    for each in onnx.defs.get_all_schemas_with_history():
        name = f"{each.domain}.{each.name}" if each.domain else each.name
        schemas.setdefault(name, []).append(_described(each))
    messages = onnx.ModelProto.DESCRIPTOR.file.serialized_pb.hex()
    opset = onnx.defs.onnx_opset_version()
    texts = {name: json.dumps(versions) for name, versions in schemas.items()}
    return json.dumps({"messages": messages, "schemas": texts, "opset": opset}).encode()


def _mark(library: Path) -> tuple[int, str]:
    """Its header tells builds apart. Its date changes whenever a frozen program unpacks it."""
    with library.open("rb") as file:
        return library.stat().st_size, file.read(4096).hex()


def _digest() -> Any:
    found = importlib.util.find_spec("onnx")
    builds = Path(found.origin).parent.glob("onnx_cpp2py_export*") if found and found.origin else ()
    marks = sorted(_mark(x) for x in builds if x.is_file())
    key = cache.key_for(f"onnx digest {_FORMAT} {marks}") if marks else None
    if (data := cache.read(key) if key else None) is None:
        data = _digested()
        if key:
            cache.write(key, data)
    return json.loads(data)


_DIGEST, _POOL = _digest(), descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(bytes.fromhex(_DIGEST["messages"]))


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"onnx.{name}"))


AttributeProto, ModelProto, TensorProto = map(
    _message, ("AttributeProto", "ModelProto", "TensorProto")
)
NEWEST_OPSET: int = _DIGEST["opset"]


def schemas_of(name: str) -> list[dict[str, Any]]:
    """Every version of an operator, by its name with any domain and a dot before it."""
    versions: list[dict[str, Any]] = json.loads(_DIGEST["schemas"].get(name, "[]"))
    return versions
