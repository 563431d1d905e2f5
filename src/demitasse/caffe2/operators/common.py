"""Checks and steps that many definitions share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from demitasse.errors import BadIndex, BadType, BadValue
from demitasse.graph.trace import Trace
from demitasse.graph.values import Value
from demitasse.ir.arguments import choice, plural
from demitasse.ir.dtypes import floating, is_float, require_integers
from demitasse.ir.primitive import Arrays, Front, Primitive
from demitasse.ops.tape import Tape


class _Tape(Tape):
    """Only the arrays that it is told to watch are arguments, whatever functions call theirs.

    It knows an array by identity, so a view that it did not make would pass no gradient.
    """

    def __init__(self, front: Trace) -> None:
        super().__init__(front)
        #: By slot, the arrays that follow from the arguments.
        self._followed: dict[int, list[Value]] = {}

    def array(self, value: Any, name: str) -> Any:
        return self._front.array(value, name)

    def watch(self, value: Value, name: str) -> Value:
        array: Value = super().array(value, name)
        self._followed.setdefault(array.slot, []).append(array)
        return array

    def follows(self, value: Value | None) -> bool:
        known = self._followed.get(value.slot, []) if value else []
        if known and value not in known:
            raise BadValue(
                "a view was taken outside the tape, so no gradient would pass through it"
            )
        return bool(known)

    def _noted(self, inputs: Arrays, outputs: Sequence[Value]) -> Sequence[Value]:
        if sum(map(self.follows, inputs)):
            for value in (each for each in outputs if is_float(each.dtype)):
                self._followed.setdefault(value.slot, []).append(value)
        return outputs

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Value]:
        return self._noted(inputs, super().apply(op, inputs, out))

    def reshape(self, array: Value, shape: Sequence[int]) -> Value:
        return self._noted([array], [super().reshape(array, shape)])[0]

    def narrow(self, array: Value, axis: int, start: int, stop: int) -> Value:
        return self._noted([array], [super().narrow(array, axis, start, stop)])[0]


def pullback(
    front: Trace, function: Callable[..., Any], dy: Value, **arrays: Value | None
) -> list[Value]:
    """The gradients of `function(front, *arrays)`, but for absent ones.

    The trace drops the forward steps unless the gradient needs their results.
    """
    tape, names = _Tape(front), [name for name, array in arrays.items() if array is not None]
    for name, array in {**arrays, "dy": dy}.items():
        if array is not None:
            floating(array.dtype, name)
    y = function(tape, *(array and tape.watch(array, name) for name, array in arrays.items()))
    tape.follows(y)
    return list(tape.backward(front, [(y, fitted(front, dy, y.shape, "dy"))], names).values())


def fitted(front: Front, x: Value, shape: Sequence[int], name: str) -> Value:
    """An array in a shape that differs from its own at most by axes of size 1."""
    if [size for size in x.shape if size != 1] != [size for size in shape if size != 1]:
        raise BadValue(f"{name} has shape {x.shape}, but must have shape {tuple(shape)}")
    result: Value = front.reshape(x, shape)
    return result


def holding(front: Front, x: Value, shape: Sequence[int], name: str) -> Value:
    """An array in another shape of as many elements."""
    if x.size != math.prod(shape):
        wanted = plural(math.prod(shape), "element")
        raise BadValue(f"{name} has shape {x.shape}, but must have {wanted}")
    result: Value = front.reshape(x, shape)
    return result


def alike(**arrays: Value) -> None:
    """Require one shape of all."""
    (first, shape), *others = ((name, array.shape) for name, array in arrays.items())
    for name, other in others:
        if other != shape:
            raise BadValue(f"{name} has shape {other}, but {first} has shape {shape}")


def of_one_dtype(**arrays: Value) -> None:
    (first, dtype), *others = ((name, array.dtype) for name, array in arrays.items())
    for name, other in others:
        if other != dtype:
            raise BadType(f"{name} has dtype {other}, but {first} has dtype {dtype}")


def listed(name: str, arrays: Sequence[Value]) -> dict[str, Value]:
    return {f"{name}[{number}]": array for number, array in enumerate(arrays)}


def with_rank(x: Value, name: str, least: int, most: int | None = None) -> None:
    if x.ndim < least or (most is not None and x.ndim > most):
        rule = (
            f"{least} or more" if most is None else f"{least} to {most}" if most > least else least
        )
        raise BadValue(f"{name} has shape {x.shape}, but the number of its axes must be {rule}")


def cut_at(x: Value, axis: int, name: str = "x") -> int:
    """An axis before which to cut the shape in two, which may be one past the last."""
    if not -x.ndim <= axis <= x.ndim:
        raise BadIndex(f"axis is {axis}, but {name} has {plural(x.ndim, 'axis', 'axes')}")
    return axis + x.ndim * (axis < 0)


def matrix(front: Front, x: Value, axis: int = 1, name: str = "x") -> Value:
    """The axes before `axis` as rows, and the rest as columns."""
    axis = cut_at(x, axis, name)
    result: Value = front.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
    return result


def is_nhwc(order: str) -> bool:
    return choice(order.upper(), "order", ("NCHW", "NHWC")) == "NHWC"


def integers_in(front: Trace, x: Value, name: str) -> list[int]:
    require_integers(x.dtype, name)
    return list(front.read(x).ravel().tolist())


def one_integer(front: Trace, x: Value, name: str) -> int:
    return integers_in(front, holding(front, x, [1], name), name)[0]
