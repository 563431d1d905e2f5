"""What the standard lets a node of each operator have."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import plural
from demitasse.ir.source import Nothing
from demitasse.ir.values import Value
from demitasse.onnx.registry import OPERATORS, TYPES
from demitasse.onnx.standard import AttributeProto, schemas_of
from demitasse.onnx.tensors import TYPE_NAMES

_ONNX_NAMES = {ours: theirs for theirs, ours in TYPE_NAMES.items()}
#: The types of ONNX Runtime's own operators. Inputs with one letter have one type, but for A.
LETTERS = {
    "T": ["float", "double", "float16", "bfloat16"],
    "B": ["bool"],
    "F": ["float"],
    "I": ["int32"],
    **{letter: ["int8", "uint8"] for letter in "PQR"},
    "A": [*TYPE_NAMES],
}
_KINDS = {"int": "INT", "float": "FLOAT", "str": "STRING"}


class Signature:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema, self.version = schema, int(schema["version"])
        self._inputs, self._attributes = schema["inputs"], schema["attributes"]
        self.least_inputs: int = schema["input_counts"][0]
        self._is_mixed = any(not is_alike for *_, is_alike in self._inputs[-1:])
        stated = {name: bytes.fromhex(each[2]) for name, each in self._attributes.items()}
        defaults = {name: AttributeProto.FromString(data) for name, data in stated.items()}
        self.defaults = {name: each for name, each in defaults.items() if each.type}

    def check_node(self, inputs: int, outputs: int, attributes: Mapping[str, Any]) -> None:
        for what, count in ("input", inputs), ("output", outputs):
            least, most = self._schema[f"{what}_counts"]
            if not least <= count <= most:
                bound = f"at least {least}" if count < least else f"at most {most}"
                raise BadValue(f"it has {plural(count, what)}, but must have {bound}")
        for name, (_, is_required, _) in self._attributes.items():
            if is_required and name not in attributes:
                raise BadValue(f"it lacks the attribute {name!r}")
        for name, each in attributes.items():
            if name not in self._attributes and self._schema.get("is_partial"):
                continue
            if name not in self._attributes:
                raise BadValue(f"it has the attribute {name!r}, which its opset does not know")
            if each.type != (wanted := self._attributes[name][0]):
                kind = AttributeProto.AttributeType.Name(wanted)
                raise BadType(f"the attribute {name!r} must be of type {kind}")

    def kin_of(self, output: int, inputs: Iterable[int]) -> int | None:
        """The first of some inputs whose type an output must have."""
        outputs, last = self._schema["outputs"], len(self._inputs) - 1
        variable = outputs[min(output, len(outputs) - 1)]
        return next((n for n in inputs if self._inputs[min(n, last)][1] == variable), None)

    def check_values(self, values: Sequence[Any]) -> None:
        chosen: dict[str, tuple[str, str]] = {}
        for number, value in enumerate(values):
            name, variable, allowed, option, _ = self._inputs[min(number, len(self._inputs) - 1)]
            if value is None:
                if option != "Optional" and not self._is_mixed:
                    raise BadValue(f"its input {name} is left out")
            elif not isinstance(value, Value):
                if not any(
                    ("optional(" if isinstance(value, Nothing) else "seq(") in each
                    for each in allowed
                ):
                    held = "an empty optional" if isinstance(value, Nothing) else "a sequence"
                    raise BadType(f"its input {name} must be a tensor, not {held}")
            elif (
                kind := f"tensor({_ONNX_NAMES.get(value.dtype.name)})"
            ) not in allowed and f"optional({kind})" not in allowed:
                raise BadType(f"its input {name} cannot be a {kind}")
            elif not (self._is_mixed and option == "Variadic"):
                first = chosen.setdefault(variable, (name, kind))
                if first[1] != kind:
                    raise BadType(f"its input {first[0]} is a {first[1]}, but {name} is a {kind}")


def _schema_of(kind: str) -> dict[str, Any]:
    (letters, outputs), inputs, attributes = TYPES[kind], list[Any](), {}
    for name, each in inspect.signature(OPERATORS[kind]).parameters.items():
        is_required = each.default is each.empty
        if each.kind is not each.KEYWORD_ONLY:
            letter, option = letters[len(inputs)], "Single" if is_required else "Optional"
            option = "Variadic" if (are_many := each.kind is each.VAR_POSITIONAL) else option
            allowed = [f"tensor({x})" for x in LETTERS[letter]]
            inputs.append([name, name if letter == "A" else letter, allowed, option, not are_many])
        elif name != "site":
            element = each.annotation.removesuffix(" | None").removeprefix("Sequence[")
            element = "int" if element.startswith("Literal[") else element
            type = _KINDS[element.rstrip("]")] + "S" * element.endswith("]")
            attributes[name] = AttributeProto.AttributeType.Value(type), is_required, ""
    most = len(inputs) if inputs[-1][4] else 2**31 - 1
    counts = {"input_counts": (sum(x[3] == "Single" for x in inputs), most)}
    counts["output_counts"] = 1, len(outputs)
    parts = {"inputs": inputs, "outputs": outputs, "attributes": attributes}
    return {"version": 1, "is_partial": True, **parts, **counts}


@lru_cache(maxsize=1024)
def signature_of(kind: str, opset: int) -> Signature | None:
    """None if the opset has no such operator."""
    if kind in TYPES:
        return Signature(_schema_of(kind))
    if kind == "LayerNormalization":  # ONNX Runtime's optimizer writes it into any opset.
        opset = max(opset, 17)
    versions = [each for each in schemas_of(kind) if each["version"] <= opset]
    return Signature(max(versions, key=lambda each: each["version"])) if versions else None
