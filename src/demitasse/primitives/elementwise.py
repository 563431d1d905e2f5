"""Formulas on their own, or as the last thing that a product does before it stores a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, bytes_of, elements, total
from demitasse.jit.types import Type
from demitasse.kernels.formula import Formula
from demitasse.plans.epilogues import spread
from demitasse.plans.plan import Plan, Tensor


@dataclass(frozen=True)
class Elementwise(Movement):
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
        spread(plan, self.formula, self.type, inputs, outputs[0])


@dataclass(frozen=True)
class WithEpilogue(Movement):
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
