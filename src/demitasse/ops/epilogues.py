"""Formulas on their own, or as the last thing that a product does before it stores a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from demitasse.jit.types import Type
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.formula import Formula
from demitasse.ops.dtypes import as_dtype
from demitasse.ops.operator import Arrays, Movement
from demitasse.ops.plan import Plan, Tensor
from demitasse.ops.segments.grouping import Grouping, Ragged
from demitasse.ops.segments.schedules import spread_rows
from demitasse.ops.segments.walks import Walker
from demitasse.ops.spec import Cost, Spec, bytes_of, elements, total
from demitasse.ops.strided import Labels, Sizes, Strided, laid_out


@dataclass(frozen=True)
class Pointwise(Movement):
    """A formula of inputs that have the result's rank, and broadcast to it."""

    formula: Formula
    type: Type
    out: Spec

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [self.out]

    def cost(self, inputs: Arrays) -> Cost:
        flops = elements(self.out.shape, len(self.formula.steps()))
        return Cost(flops, bytes_of(*inputs), bytes_of(self.out))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        _spread(plan, self.formula, self.type, inputs, outputs[0])


def _spread(plan: Plan, formula: Formula, type: Type, inputs: Arrays, out: Tensor) -> None:
    walker = Walker(plan, Ragged(out.shape, 0, 0, Grouping("whole", 1)), (None, None, None))
    operands = {number: walker.operand(x, POSITION) for number, x in enumerate(inputs)}
    spread_rows(walker, formula.replace(operands), type, out)


@dataclass(frozen=True)
class Finished(Movement):
    """A convolution or a matrix product in float32 or float64, and then a formula.

    Operand 0 of the formula is the product. The others are the inputs after the first `arity`.
    """

    op: Any
    arity: int
    formula: Formula

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return list(self.op.shapes(inputs[: self.arity]))

    def cost(self, inputs: Arrays) -> Cost:
        cost: Cost = self.op.cost(inputs[: self.arity])
        more = elements(self.shapes(inputs)[0].shape, len(self.formula.steps()))
        return cost._replace(flops=total(cost.flops, more), bytes_read=bytes_of(*inputs))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        self.op.plan(plan, inputs[: self.arity], outputs, self.formula, inputs[self.arity :])


class Epilogue(NamedTuple):
    """The formula of a `Finished`, with operands under the labels of the result."""

    formula: Formula
    extras: Sequence[Strided]

    @classmethod
    def of(
        cls, formula: Formula | None, extras: Arrays, labels: Labels, sizes: Sizes
    ) -> Epilogue | None:
        if formula is None:
            return None
        return cls(formula, [Strided.broadcast(x, labels, sizes) for x in extras])

    def readable(self, plan: Plan, sizes: Sizes, column: str) -> list[Strided]:
        """The extras, each consecutive or the same along a label."""
        return [
            x
            if column not in x.strides or x.is_consecutive(column, sizes)
            else laid_out(plan, x.buffer.type, x.order(column), sizes, x)
            for x in self.extras
        ]


def finish_in_place(plan: Plan, sizes: Sizes, sums: Strided, then: Epilogue | None) -> None:
    """For sums that were stored as they are."""
    if then is None:
        return
    order = sums.order()
    shape = tuple([sizes[label] for label in order])
    arrays = [sums, *then.extras]
    tensors = [
        Tensor(shape, tuple(map(x.stride, order)), as_dtype(x.buffer.type.name, ""), x.buffer)
        for x in arrays
    ]
    # A last tile overlaps the one before, so it must not read what that one wrote.
    given = laid_out(plan, sums.buffer.type, order, sizes, sums)
    first = tensors[0]._replace(strides=tuple(map(given.stride, order)), buffer=given.buffer)
    _spread(plan, then.formula, sums.buffer.type, [first, *tensors[1:]], tensors[0])
