"""Fronts that let a tape record a call again without computing it again.

Most gradients need only the arguments. One that needs a result on the way computes it then.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from demitasse.ir.containers import Packing
from demitasse.ir.primitive import Array, Arrays, Front, Primitive
from demitasse.ir.spec import Spec


class _Step:
    """Computes some arrays the first time that one of them is read."""

    def __init__(self, compute: Callable[[], Sequence[Array]]) -> None:
        self._compute = compute
        self._outputs: Sequence[Array] | None = None

    def output(self, number: int) -> Array:
        if self._outputs is None:
            self._outputs = self._compute()
        return self._outputs[number]


class _Pending(NamedTuple):
    shape: Any
    dtype: Any
    step: _Step
    number: int


def _forced(array: Array) -> Array:
    return array.step.output(array.number) if type(array) is _Pending else array


class Forcing:
    """Computes on another front, and takes the results of `Deferring` as inputs."""

    def __init__(self, front: Front) -> None:
        self._front = front

    def array(self, value: Any, name: str) -> Array:
        return value if type(value) is _Pending else self._front.array(value, name)

    def integers(self, value: Any, name: str) -> Array:
        return value if type(value) is _Pending else self._front.integers(value, name)

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        return self._front.apply(op, [*map(_forced, inputs)], out)

    def update(self, op: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        self._front.update(op, [*map(_forced, inputs)], names)

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        return self._front.count(op, [*map(_forced, inputs)])

    def values(self, array: Array) -> list[int] | None:
        return self._front.values(_forced(array))

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return self._front.reshape(_forced(array), shape)

    def narrow(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return self._front.narrow(_forced(array), axis, start, stop)

    def first(self, array: Array, count: Array, more: int = 0) -> Array:
        return self._front.first(_forced(array), _forced(count), more)

    def sparse_rows(self, indices: Array, values: Array, shape: Sequence[int]) -> Any:
        return self._front.sparse_rows(_forced(indices), _forced(values), shape)

    def packed_table(self, array: Array, packing: Packing) -> Any:
        return self._front.packed_table(_forced(array), packing)


class Deferring(Forcing):
    """Applies shape rules at once, and operators only when their results are read."""

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        described: list[Any] = [None if x is None else (x.shape, x.dtype) for x in inputs]
        step, kind = _Step(lambda: Forcing.apply(self, op, inputs)), type(op)
        specs = _shapes(*[kind, op, *described])
        return [_Pending(spec.shape, spec.dtype, step, i) for i, spec in enumerate(specs)]

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        if type(array) is not _Pending:
            return self._front.reshape(array, shape)
        step = _Step(lambda: [Forcing.reshape(self, array, shape)])
        return _Pending(tuple(shape), array.dtype, step, 0)


@lru_cache(maxsize=1024)
def _shapes(kind: type, op: Primitive, *inputs: Any) -> Sequence[Spec]:
    """`kind` keys the cache too, since named tuples of different classes can be equal."""
    return op.shapes([each and Spec(*each) for each in inputs])
