"""Plans for the formula that follows a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from demitasse.ir.dtypes import as_dtype
from demitasse.ir.geometry import Labels
from demitasse.ir.primitive import Arrays
from demitasse.ir.ragged import Grouping, Ragged
from demitasse.jit.types import Type
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.formula import Formula
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.segments.schedules import spread_rows
from demitasse.plans.segments.walks import Walker
from demitasse.plans.strided import Sizes, Strided, laid_out


def spread(plan: Plan, formula: Formula, type: Type, inputs: Arrays, out: Tensor) -> None:
    walker = Walker(plan, Ragged(out.shape, 0, 0, Grouping("whole", 1)), (None, None, None))
    operands = {number: walker.operand(x, POSITION) for number, x in enumerate(inputs)}
    spread_rows(walker, formula.replace(operands), type, out)


class Epilogue(NamedTuple):
    """The formula of a `WithEpilogue`, with operands under the labels of the result."""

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
    spread(plan, then.formula, sums.buffer.type, [first, *tensors[1:]], tensors[0])
