"""`Trace`: the front that lists steps, for shapes, costs or replay. Unused steps are dropped."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from demitasse.eager.arrays import NumPyArray, as_array
from demitasse.errors import BadValue
from demitasse.graph.steps import Copy, Empty, Guard, Host, Native, Runner, Step
from demitasse.graph.values import Value
from demitasse.ir.containers import PackedTable, Packing
from demitasse.ir.primitive import Arrays, Primitive
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.primitives.movement import Transpose
from demitasse.primitives.pieces import Concatenate

#: A replay compares values of up to this many bytes with those that its trace read.
_MOST_GUARDED = 1 << 16


class Unknown(Exception):
    """A shape depends on values that the trace does not have."""


class Trace:
    def __init__(self) -> None:
        #: Each slot's array, where that is known now.
        self._slots: list[Any] = []
        self._whole: list[Value] = []
        self._inputs: list[int] = []
        self._constants: dict[int, NumPyArray] = {}
        self._steps: list[Step] = []
        #: A replay will notice if the values that were read have changed.
        self.is_reusable = True

    def _new(self, shape: Iterable[int | None], dtype: Any, array: Any = None) -> Value:
        sizes = [size for size in shape if size is not None]
        if sizes != list(shape):
            raise Unknown
        self._whole.append(Value.filling(len(self._slots), sizes, np.dtype(dtype)))
        self._slots.append(array)
        return self._whole[-1]

    def _add(self, step: Step) -> None:
        self._steps.append(step)

    def input(self, given: NumPyArray | Spec) -> Value:
        """The next argument of the replay. Inputs come before all other values.

        An array must be row-major, in native byte order.
        """
        value = self._new(given.shape, given.dtype, None if isinstance(given, Spec) else given)
        self._inputs.append(value.slot)
        return value

    def constant(self, values: Any, dtype: Any = None) -> Value:
        array = np.asarray(values, dtype, order="C")
        value = self._new(array.shape, array.dtype, array)
        self._constants[value.slot] = array
        return value

    def placeholder(self, shape: Sequence[int], dtype: Any) -> Value:
        """An array for steps that will be dropped, or that need only its shape."""
        return self.host(lambda: np.zeros(shape, dtype), [], shape, dtype)

    def empty(self, shape: Sequence[int], dtype: Any) -> Value:
        """An array of which an update will set every element."""
        self._add(Empty((result := self._new(shape, dtype),)))
        return result

    def host(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Value],
        shape: Sequence[int],
        dtype: Any,
        flops: int = 0,
        is_random: bool = False,
    ) -> Value:
        """The result of a NumPy function, which runs on every replay."""
        result = self._new(Spec(shape, dtype).shape, dtype)
        self._add(Host(function, inputs, [result], flops, is_random))
        return result

    def read(self, value: Value) -> NumPyArray:
        """The values themselves, to decide shapes by. Read before any update."""
        for step in self._live([value], with_effects=False):
            if any(each and self._slots[each.slot] is None for each in step.inputs):
                raise Unknown
            if self._slots[step.outputs[0].slot] is None:
                step.prepared()(self._slots)
        if self._slots[value.slot] is None:
            raise Unknown
        array = value.among(self._slots)
        if array.nbytes > _MOST_GUARDED or array.dtype.hasobject:
            self.is_reusable = False
        elif value.slot not in self._constants:
            self._add(Guard((value,), array.tobytes()))
        return array

    def fixed(self, value: Value) -> NumPyArray | None:
        """The values, if they do not depend on any that are read at run time."""
        return value.among(self._slots) if value.slot in self._constants else None

    def copy(self, array: Value) -> Value:
        # A kernel wins by its threads, or by taking a transposition in blocks.
        most = 1 << 20 if array.is_contiguous else 1 << 12
        if array.nbytes > most and not array.dtype.hasobject:
            return self.apply(Transpose(tuple(range(array.ndim))), [array])[0]
        self._add(Copy((array,), (result := self._new(array.shape, array.dtype),)))
        return result

    def join(self, pieces: Sequence[Value], axis: int) -> Value:
        """Arrays of one dtype, side by side."""
        first, size = pieces[0], sum(x.shape[axis] for x in pieces if x.ndim > axis)
        for x in pieces:
            others = [(*y.shape[:axis], *y.shape[axis + 1 :], y.ndim) for y in (x, first)]
            if others[0] != others[1]:
                given = f"arrays of shapes {first.shape} and {x.shape}"
                raise BadValue(f"{given} cannot be joined along axis {axis}")
        if self._joins_natively(pieces) and not first.dtype.hasobject:
            return self.apply(Concatenate(first.dtype, axis), pieces)[0]
        shape = (*first.shape[:axis], size, *first.shape[axis + 1 :])
        return self.host(lambda *arrays: np.concatenate(arrays, axis), pieces, shape, first.dtype)

    def _joins_natively(self, pieces: Sequence[Value]) -> bool:
        return sum(x.nbytes for x in pieces) >= 1 << 20

    # What every front has

    def array(self, value: Any, name: str) -> Value:
        return value if isinstance(value, Value) else self.constant(as_array(value, name))

    integers = array

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Value]:
        outputs = [self._new(spec.shape, spec.dtype) for spec in op.shapes(inputs)]
        self._add(Native(op, list(inputs), outputs))
        return outputs

    def update(self, op: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        op.shapes(inputs)
        written = {each.slot for each in inputs[: len(names)]}
        starts = [(each.slot, each.offset) for each in inputs[: len(names)] if each.size]
        if len(set(starts)) < len(starts):
            raise BadValue(f"{' and '.join(names)} must not be the same array")
        others = [self.copy(x) if x and x.slot in written else x for x in inputs[len(names) :]]
        self._add(Native(op, [*inputs[: len(names)], *others], [], updates=True))

    def count(self, op: Primitive, inputs: Arrays) -> int:
        return int(self.read(self.apply(op, inputs)[0]))

    def values(self, array: Value) -> list[int]:
        return list(self.read(array).tolist())

    def reshape(self, array: Value, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        if math.prod(shape) != array.size or min(shape, default=0) < 0:
            raise BadValue(f"an array of shape {array.shape} cannot take the shape {shape}")
        return array.reshaped(shape) or self.reshape(self.copy(array), shape)

    def narrow(self, array: Value, axis: int, start: int, stop: int) -> Value:
        if not 0 <= start <= stop <= array.shape[axis]:
            raise BadValue(f"axis {axis} of shape {array.shape} has no range {start} to {stop}")
        return array.narrowed(axis, start, stop)

    def first(self, array: Value, count: Value, more: int = 0) -> Value:
        return self.narrow(array, 0, 0, int(self.read(count)) + more)

    def sparse_rows(self, indices: Value, values: Value, shape: Sequence[int]) -> Any:
        return indices, values

    def packed_table(self, array: Value, packing: Packing) -> PackedTable:
        table = PackedTable()
        table._bytes, table._packing = array, packing
        return table

    # What it is for

    def _live(self, outputs: Sequence[Value], with_effects: bool = True) -> list[Step]:
        needed, live = {value.slot for value in outputs}, []
        for step in reversed(self._steps):
            is_used = any(value.slot in needed for value in step.outputs)
            if is_used or (with_effects and not step.outputs):
                needed.update(value.slot for value in step.inputs if value)
                live.append(step)
        return live[::-1]

    def cost(self, outputs: Sequence[Value]) -> Cost:
        """Each input counts once as read, but a gathered row every time that it is gathered."""
        flops, read, parameters, seen = 0, 0, 0, dict.fromkeys(self._inputs, 0)
        written, updated = 0, set()
        steps = self._live(outputs)
        for step in steps:
            cost = step.cost()
            flops, parameters = flops + (cost.flops or 0), parameters + (cost.param_bytes or 0)
            read += (cost.bytes_read or 0) - (bytes_of(*step.inputs) or 0)
            if isinstance(step, Native) and step.updates:
                written += cost.bytes_written or 0
                updated |= {each.slot for each in step.inputs[: len(step.op.shapes(step.inputs))]}
        copied = [value for value in outputs if value.slot not in updated]
        used = [*(value for step in steps for value in step.inputs if value), *copied]
        for slot, _, size in {(v.slot, v.offset, v.nbytes) for v in used if v.slot in seen}:
            seen[slot] = min(seen[slot] + size, self._whole[slot].nbytes)
        return Cost(
            flops, read + sum(seen.values()), written + (bytes_of(*copied) or 0), parameters
        )

    def finish(self, outputs: Sequence[Value], in_place: Sequence[bool]) -> Replay:
        others, steps, results = self.parts(outputs, in_place)
        return Replay(others, [step.prepared() for step in steps], results)

    def parts(
        self, outputs: Sequence[Value], in_place: Sequence[bool]
    ) -> tuple[list[Any], list[Step], list[Value]]:
        """What a replay is made of: the slots after the inputs, the steps and the results.

        Every output gets memory of its own, unless it replaces the input that it views.
        """
        taken, results = {*self._inputs, *self._constants}, []
        for value, may_keep in zip(outputs, in_place, strict=True):
            is_whole = value.is_contiguous and value.size == self._whole[value.slot].size
            if not is_whole or (value.slot in taken and not may_keep):
                value = self.copy(value)
            taken.add(value.slot)
            results.append(value)
        slots = [self._constants.get(slot) for slot in range(len(self._slots))]
        return slots[len(self._inputs) :], self._live(results), results


class Replay:
    """A finished trace, for inputs of the same shapes and dtypes. It may raise `Stale`."""

    __slots__ = ("_others", "_outputs", "_steps")

    def __init__(self, others: list[Any], steps: list[Runner], outputs: list[Value]) -> None:
        self._others, self._steps, self._outputs = others, steps, outputs

    def __call__(self, inputs: list[NumPyArray]) -> list[NumPyArray]:
        slots = inputs + self._others
        for step in self._steps:
            step(slots)
        return [each.among(slots) for each in self._outputs]
