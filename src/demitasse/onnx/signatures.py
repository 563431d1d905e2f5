"""What the standard lets a node of each operator have, as the `onnx` package states it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from onnx import defs

from demitasse.errors import BadType, BadValue
from demitasse.graph.values import Value
from demitasse.onnx.tensors import TYPE_NAMES

_ONNX_NAMES = {ours: theirs for theirs, ours in TYPE_NAMES.items()}
_OPTIONS = defs.OpSchema.FormalParameterOption


class Signature:
    def __init__(self, schema: Any) -> None:
        self._schema, self.version = schema, int(schema.since_version)
        self._attributes = dict(schema.attributes)
        self._inputs = [(x.name, x.type_str, set(x.types), x.option) for x in schema.inputs]
        self._is_mixed = any(not x.is_homogeneous for x in schema.inputs[-1:])
        self.defaults = {
            name: each.default_value
            for name, each in self._attributes.items()
            if each.default_value.type
        }

    def check_node(self, inputs: Sequence[str], outputs: int, attributes: Iterable[Any]) -> None:
        schema, given = self._schema, {name: each.type for name, each in attributes}
        for what, count, least, most in (
            ("inputs", len(inputs), schema.min_input, schema.max_input),
            ("outputs", outputs, schema.min_output, schema.max_output),
        ):
            if not least <= count <= most:
                bound = f"at least {least}" if count < least else f"at most {most}"
                raise BadValue(f"it has {count} {what}, but must have {bound}")
        for name, each in self._attributes.items():
            if each.required and name not in given:
                raise BadValue(f"it lacks the attribute {name!r}")
        for name, kind in given.items():
            if name not in self._attributes:
                raise BadValue(f"it has the attribute {name!r}, which its opset does not know")
            if kind != int(wanted := self._attributes[name].type):
                raise BadType(f"the attribute {name!r} must be of type {wanted.name}")

    def check_values(self, values: Sequence[Any]) -> None:
        chosen: dict[str, tuple[str, str]] = {}
        for number, value in enumerate(values):
            name, variable, allowed, option = self._inputs[min(number, len(self._inputs) - 1)]
            if value is None:
                if option != _OPTIONS.Optional and not self._is_mixed:
                    raise BadValue(f"its input {name} is left out")
            elif not isinstance(value, Value):
                if not any("seq(" in each for each in allowed):
                    raise BadType(f"its input {name} must be a tensor, not a sequence")
            elif (kind := f"tensor({_ONNX_NAMES.get(value.dtype.name)})") not in allowed:
                raise BadType(f"its input {name} cannot be a {kind}")
            elif not (self._is_mixed and option == _OPTIONS.Variadic):
                first = chosen.setdefault(variable, (name, kind))
                if first[1] != kind:
                    raise BadType(f"its input {first[0]} is a {first[1]}, but {name} is a {kind}")


@lru_cache(maxsize=1024)
def signature_of(kind: str, domain: str, opset: int) -> Signature | None:
    """None if the opset has no such operator."""
    try:
        return Signature(defs.get_schema(kind, opset, domain))
    except (defs.SchemaError, TypeError):
        return None
