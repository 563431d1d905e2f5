"""Sampling within boxes, and suppressing those that overlap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from demitasse.ir.dtypes import INT64
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, bytes_of
from demitasse.jit.types import F64
from demitasse.kernels.cpu.boxes import fade_in_groups, suppress_boxes, suppress_in_groups
from demitasse.kernels.cpu.operands import POSITION, Operand
from demitasse.plans import integers
from demitasse.plans.plan import Plan, Tensor
from demitasse.primitives.movement import copy_permuted
from demitasse.primitives.segments.reduce import Reduce


class Sample(NamedTuple):
    """Inputs: those of its reduction, which skips neighbours of weight 0, then all neighbours.

    So an infinity beside a point does not spoil it, and yet the point has a slope.
    """

    reduce: Reduce

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return self.reduce.shapes(inputs[:6])

    def cost(self, inputs: Arrays) -> Cost:
        return self.reduce.cost(inputs[:6])._replace(param_bytes=0)

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        self.reduce.plan(plan, inputs[:6], outputs)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        pixels = inputs[5] if inputs[6] is None else inputs[6]
        return self.reduce.vjp([*inputs[:5], pixels], grads, wanted)


@dataclass(frozen=True)
class NonMaxSuppression(Movement):
    """Inputs: boxes, and their order from `TopK`. Outputs: the kept ones, and their number."""

    most: int
    threshold: float

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(self.most, INT64), Spec((), INT64)]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(None, bytes_of(*inputs), None)

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        boxes, order = inputs
        shelf = plan.scratch(F64, 5 * (self.most + plan.target.lanes(F64)))
        arguments = _by_row(boxes), order.buffer, order.size, self.threshold, self.most, shelf
        plan.launch(suppress_boxes, 1, *arguments, *(output.buffer for output in outputs))


class Fading(NamedTuple):
    """Soft suppression: a kept box lowers the scores of those that it overlaps."""

    #: The factor is `exp(-overlap**2 / sigma)`. For None it is `1 - overlap`, past the threshold.
    sigma: float | None
    #: A box is dropped once its score is below this.
    least: float


@dataclass(frozen=True)
class SuppressInGroups(Movement):
    """Inputs: boxes, their scores, and the offsets of groups, which the caller vouches for.

    Each group is in order of falling score. The output is the scores, with NaN for the boxes that
    are dropped. A box that comes with NaN is dropped already.
    """

    threshold: float
    #: The most to keep of a group, or else how scores fade.
    rule: int | Fading

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(inputs[1].shape, inputs[1].dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (boxes, scores, offsets), (out,) = inputs, outputs
        copy_permuted(plan, scores, out, [0])
        groups = offsets.size - 1
        shared = groups, _by_row(boxes), integers.flat(plan, offsets), self.threshold
        if isinstance(self.rule, Fading):
            waiting = plan.scratch(out.buffer.type, out.size)
            plan.launch(fade_in_groups, *shared, *self.rule, waiting, out.buffer)
        else:
            shelves = plan.scratch(F64, 5 * (out.size + groups * plan.target.lanes(F64)))
            plan.launch(suppress_in_groups, *shared, self.rule, shelves, out.buffer)


def _by_row(boxes: Tensor) -> Operand:
    return Operand(boxes.buffer, POSITION, (), boxes.strides[:1], boxes.strides[1])
