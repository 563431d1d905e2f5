"""The front that computes nothing: it applies shape and cost rules alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from demitasse.errors import BadValue
from demitasse.ir.containers import PackedTable, Packing
from demitasse.ir.primitive import Array, Arrays, Front, Primitive, check_out
from demitasse.ir.spec import Cost, Spec, total


@dataclass(frozen=True)
class Inference:
    """What a call would give and cost. A figure that depends on values is `None`."""

    __module__ = "demitasse"

    outputs: list[Spec]
    flops: int | None
    #: Each gathered row counts once for every time that it is gathered.
    bytes_read: int | None
    bytes_written: int | None
    #: The size of the tables and weights that the call draws on.
    param_bytes: int | None


class Reckoner:
    def __init__(self, front: Front) -> None:
        self._front = front
        self._cost = Cost()
        self._updated: Sequence[Spec] = []

    def inference(self, result: Any) -> Inference:
        outputs = result if isinstance(result, tuple | list) else [result]
        return Inference(list(self._updated if result is None else outputs), *self._cost)

    def array(self, value: Any, name: str) -> Array:
        return (
            _sized(value, name)
            if isinstance(value, Spec)
            else _spec(self._front.array(value, name))
        )

    def integers(self, value: Any, name: str) -> Array:
        return self.array(
            value if isinstance(value, Spec) else self._front.integers(value, name), name
        )

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        outputs = op.shapes(inputs)
        if out is not None:
            check_out(self.array(out, "out"), outputs[0])
        self._cost = Cost(*map(total, self._cost, op.cost(inputs)))
        return outputs

    def update(self, op: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        targets = [self.array(value, name) for value, name in zip(inputs, names, strict=False)]
        self._updated = self.apply(op, [*targets, *inputs[len(names) :]])

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        op.shapes(inputs)
        return None

    def values(self, array: Array) -> list[int] | None:
        return None

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return Spec(shape, array.dtype)

    def narrow(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return Spec([*array.shape[:axis], stop - start, *array.shape[axis + 1 :]], array.dtype)

    def first(self, array: Array, count: Array, more: int = 0) -> Array:
        return Spec([None], array.dtype)

    def sparse_rows(self, indices: Array, values: Array, shape: Sequence[int]) -> Any:
        return Spec(shape, values.dtype)

    def packed_table(self, array: Array, packing: Packing) -> Any:
        return array


def packed(spec: Array, packing: Packing) -> PackedTable:
    """Quantized rows as an argument, with a `Spec` for their bytes."""
    table = PackedTable()
    table._bytes, table._packing = spec, packing
    return table


def _spec(array: Array) -> Spec:
    return Spec(array.shape, array.dtype)


def _sized(spec: Spec, name: str) -> Spec:
    if None in spec.shape:
        raise BadValue(f"{name} has shape {spec.shape}, but every size of an input must be known")
    return spec
