"""`Broadcast` and `Gather`: rows by segment, or by index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from demitasse.errors import BadValue
from demitasse.ir.arguments import plural
from demitasse.ir.dtypes import real, working
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.ragged import HAS_ROWS, Grouping, IndexBounds, Ragged
from demitasse.ir.spec import Cost, Spec, bytes_of, total
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.segments import schedules
from demitasse.plans.segments.walks import Walker
from demitasse.primitives.segments.gather_apply import SegmentFormulas


@dataclass(frozen=True)
class Broadcast(Movement):
    """Inputs: values, and the three arrays of the grouping."""

    grouping: Grouping
    axis: int

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(self.ragged(inputs).shape, real(inputs[0].dtype, "values"))]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        walker = Walker(plan, self.ragged(inputs), inputs[1:])
        if plan.keeps_outputs and walker.must_sort:
            walker.check_only()
        value = walker.operand(inputs[0], SEGMENT)
        schedules.spread_rows(walker, value, working(inputs[0].dtype), outputs[0])

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        terms = SegmentFormulas(self.ragged(inputs), inputs[1:], working(inputs[0].dtype))
        return [terms.collect(terms.at(grads[0], POSITION), terms.at(inputs[0], SEGMENT))]

    def ragged(self, inputs: Arrays) -> Ragged:
        shape: list[Any] = list(inputs[0].shape)
        count = self.grouping.segments(inputs[1])
        if count != shape[self.axis]:
            rows, segments = plural(shape[self.axis], "row"), plural(count, "segment")
            raise BadValue(f"values has {rows}, but needs one for each of {segments}")
        shape[self.axis] = self.grouping.known_rows(inputs[1])
        return Ragged.checked(
            tuple(shape), self.axis, 1, self.grouping, inputs[1], (), "the result"
        )


@dataclass(frozen=True)
class Gather(Broadcast):
    #: As in `IndexBounds`.
    wrapped: bool = False

    def cost(self, inputs: Arrays) -> Cost:
        moved = bytes_of(*self.shapes(inputs))
        return Cost(0, total(moved, bytes_of(inputs[1])), moved, bytes_of(inputs[0]))

    def ragged(self, inputs: Arrays) -> Ragged:
        rows = inputs[0].shape[self.axis]
        reason = "data" + HAS_ROWS + (f" on axis {self.axis}" * (self.axis > 0))
        link = IndexBounds("indices", rows, self.grouping.ignore_id, reason, self.wrapped)
        return super().ragged(inputs)._replace(ids_as=link)
