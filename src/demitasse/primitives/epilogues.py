"""A formula as the last thing that a product does before it stores a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, bytes_of, elements, total
from demitasse.kernels.formula import Formula
from demitasse.plans.plan import Plan, Tensor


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
