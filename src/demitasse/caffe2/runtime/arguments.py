"""Operator arguments, between Python values and `Argument` messages."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.errors import log
from demitasse.caffe2.runtime.fitting import in_dtype
from demitasse.errors import BadType, BadValue

Ints: TypeAlias = tuple[int, ...]
Strings: TypeAlias = tuple[str, ...]

_SINGLE = ("f", "i", "s", "t", "n")
_REPEATED = ("floats", "ints", "strings", "tensors", "nets", "qtensors")


def _plain(value: Any) -> Any:
    """A Python number, bytes, or whatever else it is."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if hasattr(value, "GetUnscopedName"):  # A reference to a blob stands for its name.
        value = str(value)
    return value.encode() if isinstance(value, str) else value


def make_argument(name: str, value: Any) -> Any:
    """Any other message than a net or a tensor is stored as its bytes."""
    argument = caffe2_pb2.Argument(name=name)
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
        is_float = value.dtype.kind == "f"
        flat = value.ravel() if is_float else in_dtype(value.ravel(), np.dtype(np.int64), name)
        (argument.floats if is_float else argument.ints).extend(flat.tolist())
        return argument
    value = value.ravel().tolist() if isinstance(value, np.ndarray) else _plain(value)
    is_list = isinstance(value, Iterable) and not isinstance(value, bytes)
    values = list(map(_plain, value)) if is_list else [value]
    kinds = set(map(type, values))
    if kinds <= {caffe2_pb2.NetDef} or kinds <= {caffe2_pb2.TensorProto}:
        single, repeated = ("n", "nets") if caffe2_pb2.NetDef in kinds else ("t", "tensors")
    elif all(hasattr(kind, "SerializeToString") for kind in kinds):
        single, repeated, values = "s", "strings", [each.SerializeToString() for each in values]
    elif kinds <= {int, float}:
        single, repeated = ("i", "ints") if kinds == {int} else ("f", "floats")
    elif kinds == {bytes}:
        single, repeated = "s", "strings"
    else:
        held = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise BadValue(f"{name} holds {held}, but an argument holds numbers, strings or messages")
    argument.MergeFrom(
        caffe2_pb2.Argument(**{repeated: values} if is_list else {single: values[0]})
    )
    return argument


def value_of(argument: Any) -> Any:
    """A number, bytes or a message; or a sequence of them, which is empty if nothing is set."""
    for field in _SINGLE:
        if argument.HasField(field):
            return getattr(argument, field)
    return next((values for field in _REPEATED if (values := getattr(argument, field))), ())


def is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, bytes | str)


def _text(value: Any) -> str:
    return bytes.decode(value, errors="surrogateescape")


def converted(name: str, kind: str, value: Any) -> Any:
    """The value as an annotation asks for it, or None if it is to count as absent."""
    if kind == "Any":
        return _text(value) if isinstance(value, bytes) and name in ("to", "dtype") else value
    if kind in ("Ints", "Strings"):
        if not is_list(value):
            log.warning("%s is not a list, so it is ignored, as it is by Caffe2", name)
            return None
        return tuple([converted(name, "int" if kind == "Ints" else "str", each) for each in value])
    if kind == "str" and isinstance(value, bytes):
        return _text(value)
    if kind == "float" and isinstance(value, int | float):
        return float(value)
    if kind in ("int", "bool") and isinstance(value, int):
        return value if kind == "int" else bool(value)
    wanted = {"int": "an integer", "bool": "0 or 1", "float": "a number", "str": "a string"}[kind]
    raise BadType(f"{name} is {'a list' if is_list(value) else repr(value)}, but must be {wanted}")
