"""Reverse-mode differentiation: a front that records what another front computes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from demitasse.errors import BadValue
from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import is_float
from demitasse.ir.primitive import Array, Arrays, Front, Primitive
from demitasse.kernels.formula import ZERO, Formula
from demitasse.primitives.pieces import Split
from demitasse.primitives.segments.gather_apply import elementwise


class Record(NamedTuple):
    inputs: Arrays
    outputs: Arrays
    gradient: Callable[[Front, Arrays, Arrays, Sequence[bool]], Arrays]
    #: The options that settle what `gradient` does with given layouts.
    rule: object = None


class _Numbering(NamedTuple):
    #: By identity.
    numbers: dict[int, int]
    arrays: list[Array]

    def of(self, group: Arrays) -> tuple[int, ...]:
        numbers, arrays = self
        found = []
        for array in group:
            found.append(number := numbers.setdefault(id(array), len(arrays)))
            if number == len(arrays):
                arrays.append(array)
        return tuple(found)


def _reshape_back(front: Front, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
    return [front.reshape(grads[0], inputs[0].shape)]


class Tape:
    """Arrays are told apart by identity, and the records keep them alive.

    Gradient rules run on a front too, so running them on another tape gives second derivatives.
    """

    def __init__(self, front: Front, earlier: Tape | None = None) -> None:
        self._front = front
        self._records: list[Record] = list(earlier._records) if earlier else []
        self._outlined: tuple[tuple[Hashable, ...], _Numbering] | None = None
        #: The floating-point arguments, by name.
        self.arguments: dict[str, Array] = dict(earlier.arguments) if earlier else {}
        #: For an argument that is a list of arrays, the names of them all.
        self.lists: dict[str, list[str]] = dict(earlier.lists) if earlier else {}

    def array(self, value: Any, name: str) -> Array:
        array = self._front.array(value, name)
        if "[" in name:
            parameter = name.partition("[")[0]
            self.lists[parameter] = [*self.lists.get(parameter, []), name]
        if is_float(array.dtype):
            # A view of its own, in case the same array is passed twice.
            array = self.arguments[name] = self._front.reshape(array, array.shape)
        return array

    def integers(self, value: Any, name: str) -> Array:
        return self._front.integers(value, name)

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        if hasattr(op, "with_residual") and (found := op.with_residual(self._front, inputs, out)):
            outputs, inputs = [*found[:-1]], [*inputs, found[-1]]
        else:
            outputs = list(self._front.apply(op, inputs, out))
        self._records.append(Record(inputs, outputs, op.vjp, op))
        return outputs

    def update(self, op: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        raise BadValue("an update in place has no result to differentiate")

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        return self._front.count(op, inputs)

    def values(self, array: Array) -> list[int] | None:
        return self._front.values(array)

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        result = self._front.reshape(array, shape)
        self._records.append(Record([array], [result], _reshape_back))
        return result

    def narrow(self, array: Array, axis: int, start: int, stop: int) -> Array:
        result = self._front.narrow(array, axis, start, stop)
        split = Split((start, stop - start, array.shape[axis] - stop), (array.dtype,) * 3, axis)

        def widen(front: Front, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
            return split.vjp(front, inputs, [None, grads[0], None], wanted)

        self._records.append(Record([array], [result], widen, ("narrow", split)))
        return result

    def first(self, array: Array, count: Array, more: int = 0) -> Array:
        return self._front.first(array, count, more)

    def sparse_rows(self, indices: Array, values: Array, shape: Sequence[int]) -> Any:
        raise BadValue("sparse_grad is True, but only a dense gradient can be differentiated")

    def packed_table(self, array: Array, packing: Packing) -> Any:
        return self._front.packed_table(array, packing)

    def uses(self, array: Array) -> list[Record]:
        return [record for record in self._records if any(x is array for x in record.inputs)]

    def outline(self, more: Arrays) -> tuple[Hashable, list[Array]]:
        """The tape and some more arrays, with a number in place of each array; and those arrays."""
        if self._outlined is None or len(self._outlined[0]) != len(self._records):
            known = _Numbering({id(None): -1}, [])
            steps = [
                (type(rule), rule, known.of(inputs), known.of(outputs))
                for inputs, outputs, _, rule in self._records
            ]
            self._outlined = tuple(steps), known
        outline, known = self._outlined
        known = _Numbering(known.numbers.copy(), known.arrays.copy())
        return (outline, known.of(more)), known.arrays

    def backward(
        self, front: Front, seeds: Iterable[tuple[Array, Array]], names: Sequence[str]
    ) -> dict[str, Any]:
        """The gradients of the named arguments, given those of some results."""
        needed = {id(self.arguments[name]) for name in names}
        for inputs, outputs, *_ in self._records:
            if any(id(array) in needed for array in inputs):
                needed.update(id(array) for array in outputs if is_float(array.dtype))

        grads: dict[int, Array] = {}

        def add(array: Array, grad: Array) -> None:
            if id(array) in grads:
                grad = elementwise(front, Formula.__add__, [grads[id(array)], grad], array)
            grads[id(array)] = grad

        for result, grad in seeds:
            add(result, grad)
        for inputs, outputs, gradient, _ in reversed(self._records):
            given = [grads.pop(id(array), None) for array in outputs]
            wanted = [id(array) in needed for array in inputs]
            if any(wanted) and any(grad is not None for grad in given):
                found = gradient(front, inputs, given, wanted)
                for array, want, grad in zip(inputs, wanted, found, strict=False):
                    if want and grad is not None:
                        add(array, grad)

        zeros = partial(elementwise, front, lambda: ZERO, [])
        arrays = {name: self.arguments[name] for name in names}
        return {name: grads[id(a)] if id(a) in grads else zeros(a) for name, a in arrays.items()}
