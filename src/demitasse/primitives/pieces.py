"""`Concatenate` and `Split`: arrays side by side along an axis. Each is the other's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from demitasse import ir
from demitasse.ir.dtypes import DType, real
from demitasse.ir.primitive import Array, Arrays, Movement
from demitasse.ir.spec import Spec
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.strided import Strided, copy


def _resized(array: Array, axis: int, size: int | None, dtype: DType) -> Spec:
    return Spec([*array.shape[:axis], size, *array.shape[axis + 1 :]], dtype)


def _copy_pieces(
    plan: Plan, axis: int, whole: Tensor, pieces: Sequence[Tensor], joins: bool
) -> None:
    labels, start = [str(axis) for axis in range(len(whole.shape))], 0
    for piece in pieces:
        sizes = dict(zip(labels, piece.shape, strict=True))
        part = Strided.of(whole, labels, sizes).at({labels[axis]: start})
        pair = Strided.of(piece, labels, sizes), part
        copy(plan, sizes, *(pair if joins else pair[::-1]))
        start += piece.shape[axis]


@dataclass(frozen=True)
class Concatenate(Movement):
    dtype: DType
    axis: int = 0

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        size = sum(x.shape[self.axis] for x in inputs)
        return [_resized(inputs[0], self.axis, size, self.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        _copy_pieces(plan, self.axis, outputs[0], inputs, joins=True)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        sizes = tuple([x.shape[self.axis] for x in inputs])
        dtypes = tuple([real(x.dtype, "an argument") for x in inputs])
        return ir.apply(Split(sizes, dtypes, self.axis), grads)


@dataclass(frozen=True)
class Split(Movement):
    sizes: tuple[Any, ...]
    dtypes: tuple[DType, ...]
    axis: int = 0

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        pairs = zip(self.sizes, self.dtypes, strict=True)
        return [_resized(inputs[0], self.axis, size, dtype) for size, dtype in pairs]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        _copy_pieces(plan, self.axis, inputs[0], outputs, joins=False)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        specs: Sequence[Any] = self.shapes(inputs)
        pieces = [
            ir.constant(0, spec.dtype).broadcast(spec.shape) if grad is None else grad
            for grad, spec in zip(grads, specs, strict=True)
        ]
        return ir.apply(Concatenate(real(inputs[0].dtype, "an argument"), self.axis), pieces)
