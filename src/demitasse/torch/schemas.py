"""The schema of a registered operator, and the translation of calls to its arguments and back.

Exported programs store these names and types, so a schema may only gain arguments with defaults.
It has the function's arrays in order, then its options by keyword. What no schema type can hold
is spelt out:

- `padding` is a name, or JSON.
- A parameter `x` that takes an array or a number has the number in `x_scalar`.
- Quantized rows are their bytes, with `packed_bits` and `packed_width`.
- `kernel` is `kernel_size`, as Inductor passes options beside a `kernel` of its own.
- `segments` becomes `offsets` or `ids`. Its sorted order is not passed, as kernels would trust it.

`<name>_backward` takes `grads` and `wrt` first, as `Call` describes them. In `wrt`, commas part
names and semicolons part orders.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from demitasse.cuda.tensors import TO_TORCH
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import flag, integer, result_dtype, scalar
from demitasse.ir.containers import PackedTable, Packing, SortedSegments
from demitasse.ops.calls import Call
from demitasse.ops.registry import Definition
from demitasse.runtime.arrays import as_array, as_integers
from demitasse.torch import state
from demitasse.torch.deferred import DeferredSegments
from demitasse.torch.devices import adopt
from demitasse.torch.dtypes import numpy_options
from demitasse.torch.proxies import refuse_proxy
from demitasse.torch.tracing import TracedOption

_RENAMED = {"kernel": "kernel_size"}
_LISTS, _MOST_AXES = (list, tuple), 64
#: What may hold tensors, in place of one tensor or as a list of arrays.
LISTS = *_LISTS, torch.nn.ParameterList
_NUMBERS = frozenset([bool, int, float])


def _integer(value: Any, name: str) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, Tensor) and state.is_jit_tracing():
        with state.without_tracer():
            integer(value, name)
        return TracedOption("int({})", value)
    return integer(value, name)


def _scalar(value: Any, name: str) -> Any:
    """Under `torch.jit.trace`, a number such as `1 / x.size(0)` is a tensor."""
    if isinstance(value, Tensor) and state.is_jit_tracing():
        if value.ndim == 0 and not value.requires_grad:
            return TracedOption("{}.item()", value)
        with state.without_tracer():
            return scalar(value, name)
    return scalar(value, name)


def traced_size(value: Any) -> Any:
    """In a trace, a tensor such as `ids.max() + 1` becomes a symbolic size."""
    is_traced = isinstance(value, Tensor) and torch.compiler.is_compiling()
    if is_traced and value.numel() == 1 and value.dtype in (torch.int32, torch.int64):
        value = value.item()
        torch._check(value >= 0)
    return value


def _per_axis(value: Any, name: str) -> list[Any]:
    return [_integer(each, name) for each in (value if isinstance(value, _LISTS) else [value])]


def _factors(value: Any, name: str) -> list[float]:
    return [float(scalar(each, name)) for each in (value if isinstance(value, _LISTS) else [value])]


def _axes(value: Any, name: str) -> list[Any]:
    if len(value[: _MOST_AXES + 1]) > _MOST_AXES:
        raise BadValue(f"{name} has more entries than an array can have axes")
    return [_integer(each, name) for each in value]


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadType(f"{name} is {value!r}, but must be a string")
    return value


def _padding(value: Any, name: str) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, _LISTS):
        parts = [_padding(each, name) for each in value]
        if all([type(part) is str for part in parts]):  # noqa: C419
            return "[" + ", ".join(parts) + "]"
        return TracedOption("'[' + ', '.join({}) + ']'", parts)
    if isinstance(size := _integer(value, name), TracedOption):
        return TracedOption("str({})", size)
    return str(operator.index(size))


def _dtype(value: Any, name: str) -> torch.dtype:
    return TO_TORCH[result_dtype(value)]


def _from_padding(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _from_scalar(value: Any) -> Any:
    """A symbolic number is pinned to its value."""
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


class _Kind(NamedTuple):
    type: str
    encode: Callable[[Any, str], Any]
    decode: Callable[[Any], Any] = lambda value: value


_PER_AXIS = _Kind("int[]", _per_axis, lambda sizes: sizes[0] if len(sizes) == 1 else tuple(sizes))
_KINDS = {
    "int": _Kind("int", _integer),
    "Count": _Kind("SymInt", _integer),
    "Ordinal": _Kind("SymInt", _integer),
    "Counts": _PER_AXIS._replace(type="SymInt[]"),
    "Factors": _PER_AXIS._replace(type="float[]", encode=_factors),
    "Margins": _Kind("str", _padding, _from_padding),
    "float": _Kind("Scalar", _scalar, _from_scalar),
    "bool": _Kind("bool", flag),
    "str": _Kind("str", _text),
    "DTypeLike": _Kind("ScalarType", _dtype),
    "Padding": _Kind("str", _padding, _from_padding),
    "PerAxis": _PER_AXIS,
    "Sequence[int]": _Kind("int[]", _axes),
}


class TorchSchema:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.tensors: list[str] = []
        self._or_numbers = [n for n, kind in definition.types.items() if kind == "ArrayOrNumber"]
        self._kinds: dict[str, _Kind] = {}
        #: The parameter that each keyword stands for.
        self._parameters: dict[str, str] = {}
        self._positional: list[str] = []
        self._keywords: list[str] = []
        for name, parameter in definition.signature.parameters.items():
            if name not in ("out", "segments"):
                default = () if parameter.default is parameter.empty else (parameter.default,)
                self._declare(name, parameter.annotation, *default)
        #: The integers that may stay symbolic in a trace, as they are often the size of a tensor.
        self.sizes = [name for name, kind in self._kinds.items() if kind.type.startswith("Sym")]
        self.takes_quantized = "Table" in definition.types.values()
        if self.takes_quantized:
            self._declare("packed_bits", "int | None", None)
            self._declare("packed_width", "int | None", None)
        returns = definition.returns
        if returns == "list[Array]" or definition.traits.more_results_if:
            self.returns = "Tensor[]"
        elif returns.startswith("tuple["):
            self.returns = f"({returns[6:-1].replace('Array', 'Tensor')})"
        else:
            self.returns = "()" if returns == "None" else "Tensor"

    def _declare(self, name: str, annotation: str, *default: Any) -> None:
        if name in self.definition.arrays or name in self.definition.lists:
            type = "Tensor?" if default or name in self._or_numbers else "Tensor"
            type = "Tensor[]" if name in self.definition.lists else type
            type = f"Tensor(a{len(self.tensors)}!)" if annotation == "Array" else type
            self.tensors.append(name)
            self._positional.append(f"{type} {name}{'=None' * len(default)}")
            if name in self._or_numbers:
                self._declare(f"{name}_scalar", "float | None", None)
            return
        if (type := annotation.removesuffix(" | None")) not in _KINDS:
            if not (choices := self.definition.choices(name)):
                raise TypeError(f"{name} of {self.definition.name} is a {type}, unknown to schemas")
            type = choices[0].__class__.__name__
        kind = self._kinds[name] = _KINDS[type]
        keyword = _RENAMED.get(name, name)
        self._parameters[keyword] = name
        text = f"{kind.type}{'?' * annotation.endswith('None')} {keyword}"
        for value in default:
            value = None if value is None else kind.encode(value, name)
            text += f"={json.dumps(value) if isinstance(value, str) else value}"
        self._keywords.append(text)

    def text(self, backward: bool) -> str:
        arguments = ", ".join([*self._positional, *["*"] * bool(self._keywords), *self._keywords])
        if backward:
            name = f"{self.definition.name}_backward"
            return f"{name}(Tensor?[] grads, str wrt, {arguments}) -> Tensor[]"
        return f"{self.definition.name}({arguments}) -> {self.returns}"

    def encode(self, call: Call, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        given, packing = call.arguments(tensors), call.packing
        if isinstance(table := given.get(self.tensors[0]), PackedTable):
            given[self.tensors[0]], packing = table._bytes, table._packing
        if packing is not None:
            given["packed_bits"], given["packed_width"] = packing.bits, packing.width
        if (segments := given.pop("segments", None)) is not None:
            given.update(described(segments, given))
        wrt = ";".join([",".join(names) for names in call.wrt])
        args, like = [given.pop("grads"), wrt] if call.wrt else [], first_tensor(tensors)
        for name in self.tensors:
            value = given.pop(name, None)
            if name in self._or_numbers and type(value) in (int, float):
                given[f"{name}_scalar"], value = value, None
            if name in self.definition.lists:
                args.append([as_tensor(each, name, like) for each in value])
            else:
                args.append(None if value is None else as_tensor(value, name, like))
        kwargs = {}
        for name, value in given.items():
            value = traced_size(value) if name == "num_segments" else value
            is_ready = value is None or isinstance(value, torch.dtype)
            encoded = value if is_ready else self._kinds[name].encode(value, name)
            kwargs[_RENAMED.get(name, name)] = encoded
        return args, kwargs

    def decode(
        self, backward: bool, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call, list[Any]]:
        """The dispatcher leaves out what has its default, which is the function's own too."""
        options = {}
        for keyword, value in kwargs.items():
            if value is not None:
                name = self._parameters[keyword]
                options[name.removesuffix("_scalar")] = self._kinds[name].decode(value)
        given = dict(zip(self.tensors, args[2:] if backward else args, strict=False))
        wrt = tuple([tuple(each.split(",")) for each in args[1].split(";")]) if backward else ()
        arrays = {}
        for name, value in (given | {"grads": args[0]} if backward else given).items():
            if isinstance(value, list | tuple):
                arrays.update({f"{name}[{number}]": each for number, each in enumerate(value)})
                options |= {} if value else {name: []}
            elif value is not None:
                arrays[name] = value
        bits, width = options.pop("packed_bits", None), options.pop("packed_width", None)
        packing = None if bits is None else Packing(bits, width)
        call = Call(self.definition, numpy_options(options), [*arrays], packing, wrt)
        return call, [*arrays.values()]


def first_tensor(values: Sequence[Any]) -> Tensor | None:
    """Of some arguments, and of those that are lists."""
    for value in values:
        for each in value if isinstance(value, LISTS) else [value]:
            if isinstance(each, Tensor):
                return each
    return None


def as_tensor(value: Any, name: str, like: Tensor | None = None) -> Tensor:
    """With the dtype that NumPy would give it, on the device of another."""
    if isinstance(value, Tensor):
        return value
    tensor = _constant(value, name)
    return tensor.to(like.device) if like is not None and not like.is_cpu else tensor


def stacked(value: Any, name: str) -> Any:
    """Nested lists that hold a tensor as one tensor, which gradients and tracers can follow."""
    like = _held_tensor(value, name)
    return value if like is None else _stacked(value, name, like)


def _held_tensor(value: Any, name: str, depth: int = 0) -> Tensor | None:
    if not isinstance(value, LISTS):
        refuse_proxy(value, name)
        return value if isinstance(value, Tensor) else None
    if depth == _MOST_AXES:
        raise BadValue(f"{name} is nested more deeply than an array can have axes")
    if not torch.compiler.is_dynamo_compiling() and _NUMBERS.issuperset(map(type, value)):
        return None
    for each in value:
        if (found := _held_tensor(each, name, depth + 1)) is not None:
            return found
    return None


def _stacked(value: Any, name: str, like: Tensor) -> Tensor:
    if isinstance(value, Tensor) or _held_tensor(value, name) is None:
        return as_tensor(value, name, like)
    parts = [_stacked(each, name, like) for each in value]
    for part in [] if state.is_jit_tracing() else parts:
        if part.shape != parts[0].shape or part.device != parts[0].device:
            both = [f"{tuple(x.shape)} on {x.device}" for x in (parts[0], part)]
            raise BadValue(f"{name} holds shapes {both[0]} and {both[1]}, but they must agree")
    return torch.stack(parts)


def _constant(value: Any, name: str) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        if state.is_exporting() and isinstance(value, np.ndarray):
            # PyTorch would store a constant that has no values.
            raise BadType(f"{name} is from NumPy or Segments, but strict export needs a tensor")
        is_untyped = isinstance(value, (list, tuple)) and not value
        return torch.from_numpy(np.asarray(value, np.int64 if is_untyped else None))
    array = (as_array if name == "data" else as_integers)(value, name)
    return adopt(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def described(segments: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The public arguments that say the same as `segments`."""
    others = [given.get(name) for name in ("lengths", "offsets", "ids", "ignore_id")]
    if not isinstance(segments, SortedSegments) or any([each is not None for each in others]):  # noqa: C419
        raise BadValue("segments must be a dm.Segments, and the only description of them")
    if isinstance(segments, DeferredSegments):
        size = given.get("num_segments")
        return segments.given if size is None else segments.given | {"num_segments": size}
    count = len(segments._offsets) - 1
    if given.get("num_segments") is not None and given["num_segments"] != count:
        raise BadValue("num_segments must agree with segments")
    if segments._order is None:
        return {"offsets": segments._offsets.copy()}
    ignored = -1 if segments._ignored else None
    return {"ids": segments._ids.copy(), "num_segments": count, "ignore_id": ignored}
