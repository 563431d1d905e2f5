"""What the runtime knows of each operator, and the registry of them all.

An operator is a function of values. Its positional parameters are the inputs, its keyword
parameters the arguments, and its docstring the documentation. Tracing it gives the shapes, the
cost and the graph to run.
"""

from __future__ import annotations

import difflib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from demitasse.caffe2.runtime import arguments
from demitasse.caffe2.runtime.lazy import lazy
from demitasse.errors import BadValue
from demitasse.ir.randomness import RandomStream
from demitasse.jit import llvm

Definition = TypeVar("Definition", bound=Callable[..., Any])

#: The default of an argument that must be given.
REQUIRED = inspect.Parameter.empty
UNBOUNDED = 2**31 - 1
_KINDS = ("int", "float", "bool", "str", "Ints", "Strings", "Any")


class Argument(NamedTuple):
    name: str
    kind: str
    default: Any

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    @property
    def description(self) -> str:
        return self.kind + ("" if self.required else f", by default {self.default!r}")


class Ports(NamedTuple):
    """The names of inputs or outputs. `?` ends an optional one, and `...` a list."""

    spelling: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [name.rstrip("?.") for name in self.spelling]

    @property
    def least(self) -> int:
        return sum("?" not in name for name in self.spelling)

    @property
    def most(self) -> int:
        return UNBOUNDED if "..." in "".join(self.spelling) else len(self.spelling)

    def name(self, number: int) -> str:
        last = len(self.spelling) - 1
        is_listed = self.most == UNBOUNDED and number >= last
        return f"{self.names[last]}[{number - last}]" if is_listed else self.names[number]

    def numbers(self, name: str, count: int) -> range:
        """The places of a name among so many blobs."""
        first = self.names.index(name)
        return range(first, count if "..." in self.spelling[first] else min(first + 1, count))

    def check(self, count: int, what: str) -> None:
        if not self.least <= count <= self.most:
            most = "or more" if self.most == UNBOUNDED else f"to {self.most}"
            wanted = self.least if self.least == self.most else f"{self.least} {most}"
            names = f" ({', '.join(self.spelling)})" if self.spelling else ""
            raise BadValue(f"the number of {what} is {count}, but its schema has {wanted}{names}")


class OperatorContext:
    """What a definition may know of its place in a net, through a parameter of this type."""

    def __init__(self, proto: Any, device: Any) -> None:
        self.proto, self.outputs = proto, len(proto.output)
        self._source = RandomStream(device.random_seed if device.HasField("random_seed") else None)

    @property
    def random(self) -> np.random.Generator:
        """Each operator has its own, so that the order in which they run does not matter.

        Ask at each draw: a forked child gets another, and so does each run of a model.
        """
        generator: np.random.Generator = self._source.generator()
        return generator


@dataclass(eq=False)
class Schema:
    name: str
    definition: Callable[..., Any]
    output_names: str = "y"
    #: For a definition that takes `*inputs`.
    input_names: str | None = None
    text: str | None = None
    #: Makes the gradient's operators. By default they follow from the schema `{name}Gradient`.
    gradient: Callable[[Any], None] | None = None
    #: Inputs of a gradient operator whose values it does not read.
    shapes_only: str = ""
    #: Outputs that must be the blob of the input with the same name.
    in_place: str = ""
    #: The defaults of arguments, for a definition that takes `**arguments`.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Given a node, makes the function that runs it, where a trace cannot.
    runner: Callable[[Any], Callable[[], None]] | None = None
    #: All ranks must run it together, so in one order with the others of its kind.
    is_collective: bool = False
    #: Inputs that hold an object which it changes, such as a queue. They count as written.
    changes: str = ""
    #: The module under whose heading the reference lists it: by default, the definition's.
    family: str = ""

    @lazy
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.definition).parameters.values())

    @lazy
    def inputs(self) -> Ports:
        if self.input_names is not None:
            return Ports(tuple(self.input_names.split()))
        names = [
            p.name + ("..." if p.kind == p.VAR_POSITIONAL else "?" * (p.default is None))
            for p in self._parameters
            if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
        ]
        return Ports(tuple(names))

    @lazy
    def outputs(self) -> Ports:
        return Ports(tuple(self.output_names.split()))

    @property
    def is_builtin(self) -> bool:
        return self.family.startswith("demitasse.caffe2.operators.")

    @property
    def doc(self) -> str:
        text = self.text or inspect.getdoc(self.definition)
        return text or f"The gradient of `{self.name.rpartition('Grad')[0]}`."

    @lazy
    def keyword_kinds(self) -> dict[str, Any]:
        """For each keyword, an argument, `OperatorContext`, or a named tuple of arguments."""
        found: dict[str, Any] = {
            name: Argument(name, type(default).__name__, default)
            for name, default in self.defaults.items()
        }
        for p in self._parameters:
            if p.kind == p.KEYWORD_ONLY:
                kind, scope = (
                    p.annotation.removesuffix(" | None"),
                    sys.modules[self.definition.__module__],
                )
                is_plain = kind in _KINDS
                found[p.name] = Argument(p.name, kind, p.default) if is_plain else vars(scope)[kind]
        return found

    @staticmethod
    def members(group: Any) -> list[Argument]:
        return _group(group)

    @lazy
    def args(self) -> list[Argument]:
        groups = [
            [x] if isinstance(x, Argument) else _group(x) for x in self.keyword_kinds.values()
        ]
        return [argument for group in groups for argument in group]

    def check_arity(self, proto: Any) -> None:
        self.inputs.check(len(proto.input), "inputs")
        self.outputs.check(len(proto.output), "outputs")
        for name in self.in_place.split():
            inputs = self.inputs.numbers(name, len(proto.input))
            for read, written in zip(
                inputs, self.outputs.numbers(name, len(proto.output)), strict=False
            ):
                if proto.input[read] != proto.output[written]:
                    given = f"{proto.input[read]!r} and {proto.output[written]!r}"
                    raise BadValue(f"{name} changes in place, so must be one blob, not {given}")

    def keywords(self, proto: Any, site: OperatorContext) -> dict[str, Any]:
        """For the definition. As in Caffe2, an argument that it does not know is ignored."""
        given = {argument.name: argument for argument in proto.arg}

        def value(argument: Argument) -> Any:
            name, kind, default = argument
            if name in given:
                found = arguments.converted(name, kind, arguments.value_of(given[name]))
                default = default if found is None else found
            if default is REQUIRED:
                raise BadValue(f"the argument {name} must be given")
            return default

        return {
            name: site
            if x is OperatorContext
            else value(x)
            if isinstance(x, Argument)
            else x(*map(value, _group(x)))
            for name, x in self.keyword_kinds.items()
        }


@cache
def _group(kind: Any) -> list[Argument]:
    fields = {} if kind is OperatorContext else inspect.signature(kind).parameters
    kinds = [getattr(p.annotation, "__forward_arg__", p.annotation) for p in fields.values()]
    return [
        Argument(name, text.removesuffix(" | None"), p.default)
        for (name, p), text in zip(fields.items(), kinds, strict=True)
    ]


_SCHEMAS: dict[str, Schema] = {}


def register(name: str, definition: Callable[..., Any], outputs: str = "y", **more: Any) -> None:
    """`inputs` and `doc` override what the definition says. The rest are fields of `Schema`."""
    inputs, doc = more.pop("inputs", None), more.pop("doc", None)
    more.setdefault("family", definition.__module__)
    _SCHEMAS[name] = Schema(name, definition, outputs, inputs, doc, **more)


def operator(names: str, outputs: str = "y", **more: Any) -> Callable[[Definition], Definition]:
    """Register a definition, under one name or several."""

    def decorate(definition: Definition) -> Definition:
        for name in names.split():
            register(name, definition, outputs, **more)
        return definition

    return decorate


def schemas() -> Mapping[str, Schema]:
    _load_operators()
    return _SCHEMAS


@cache
def _load_operators() -> None:
    with llvm.lock:
        # NumPy would import its two while an operator runs, the second for `np.unique`.
        import numpy.ma
        import numpy.random  # noqa: F401

        import demitasse.caffe2.operators  # noqa: F401


def unknown(name: str | bytes) -> str:
    """The name, with those that may have been meant. Protobuf gives bytes if it is not UTF-8."""
    name = name if isinstance(name, str) else repr(name)
    lowered = {known.lower(): known for known in schemas()}
    near: Sequence[str] = difflib.get_close_matches(name.lower(), lowered, cutoff=0.7)
    return name + (
        f" (did you mean {' or '.join(lowered[each] for each in near)}?)" if near else ""
    )
