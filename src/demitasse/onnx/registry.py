"""The table of ONNX operators.

A definition takes the inputs (None for one left out), and the attributes by
keyword, with the defaults of the model's opset. An attribute that later opsets made an input keeps
the place of that input, so one definition serves both. A keyword `site` gets a `NodeContext`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from demitasse import ir
from demitasse.ir.values import Value

Definition: TypeAlias = Callable[..., Any]
_D = TypeVar("_D", bound=Definition)

#: By name, with any domain and a dot before it.
OPERATORS: dict[str, Definition] = {}


class NodeContext(NamedTuple):
    #: The opset in which the operator last changed.
    version: int
    #: For each output, whether it has a name. One that has none is left out.
    wanted: tuple[bool, ...]


class Tensors(tuple[Value, ...]):
    """An ONNX sequence. Its length is known while tracing, so it leaves no step behind."""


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
