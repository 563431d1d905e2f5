"""The table of ONNX operators.

A definition takes the inputs (None for one left out), and the attributes by
keyword, with the defaults of the model's opset. An attribute that later opsets made an input keeps
the place of that input, so one definition serves both. A keyword `site` gets a `NodeContext`.
An input annotated `None` must be left out, and a `Literal` attribute must have its default.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from demitasse import ir
from demitasse.ir.source import Tensors
from demitasse.ir.values import Value

Definition: TypeAlias = Callable[..., Any]
_D = TypeVar("_D", bound=Definition)

#: By name, with any domain and a dot before it.
OPERATORS: dict[str, Definition] = {}
#: For those that the `onnx` package has no schema of, the types of their inputs and outputs.
TYPES: dict[str, tuple[str, str]] = {}


class NodeContext(NamedTuple):
    #: The opset in which the operator last changed.
    version: int
    #: For each output, whether it has a name. One that has none is left out.
    wanted: tuple[bool, ...]


class Stacked(Tensors):
    """The slices along an array's first axis. Joining them asks nothing of their number."""

    whole: Value

    def __new__(cls, whole: Value) -> Stacked:
        rows = super().__new__(cls)
        rows.whole = whole
        return rows

    def apart(self) -> Tensors:
        return Tensors(self.whole.picked(0, n) for n in range(ir.pin(self.whole.shape[0])))


def operator(*names: str) -> Callable[[_D], _D]:
    def register(definition: _D) -> _D:
        OPERATORS.update(dict.fromkeys(names, definition))
        return definition

    return register


def by_function_body() -> None:
    """Stands for the definition of an operator whose schema spells it out in others."""


def contributed(name: str, inputs: str, outputs: str) -> Callable[[_D], _D]:
    """One of ONNX Runtime's. Its types are a letter each, from `signatures.LETTERS`.

    The rest of its schema follows from the annotations and defaults of its definition.
    """
    TYPES[name] = inputs, outputs
    return operator(name)


def microsoft(name: str, inputs: str, outputs: str) -> Callable[[_D], _D]:
    return contributed(f"com.microsoft.{name}", inputs, outputs)
