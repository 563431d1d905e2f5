"""`Interpreter`: what an operator's calls of primitives go to. A tracer records them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from demitasse.ir.primitive import Array, Arrays, Primitive


class Interpreter(Protocol):
    """`context.py` says what each method does."""

    def array(self, value: Any, name: str) -> Array: ...
    def integers(self, value: Any, name: str) -> Array: ...
    def apply(self, primitive: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]: ...
    def read_sizes(self, sizes: Array) -> list[Any]: ...
    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array: ...
    def narrow(self, x: Array, axis: int, start: int, stop: int) -> Array: ...


_Kind = TypeVar("_Kind", bound=Interpreter | None)
_current: ContextVar[Interpreter | None] = ContextVar("interpreter", default=None)
#: The current interpreter, or None.
active = _current.get


def current() -> Interpreter:
    if (found := _current.get()) is None:
        raise TypeError("there is no interpreter to apply a primitive")
    return found


@contextmanager
def using(interpreter: _Kind) -> Iterator[_Kind]:
    token = _current.set(interpreter)
    try:
        yield interpreter
    finally:
        _current.reset(token)
