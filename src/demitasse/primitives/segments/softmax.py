"""`Softmax` over segments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse import ir
from demitasse.ir.arguments import axis_of
from demitasse.ir.dtypes import DType, dtype_of, inexact, real, working
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.ragged import Grouping, Ragged
from demitasse.ir.spec import Cost, Spec, bytes_of, elements
from demitasse.jit.sizes import minimum
from demitasse.jit.values import known
from demitasse.kernels import formula as f
from demitasse.kernels.cpu import softmax
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.cpu.reducers import LogSumExp
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.segments import schedules
from demitasse.plans.segments.walks import Walker
from demitasse.primitives.segments.gather_apply import SegmentFormulas
from demitasse.primitives.segments.scratch import column_blocks
from demitasse.primitives.segments.sorting import labels_of, without_gaps


class Softmax(NamedTuple):
    """Inputs: data, and the three arrays of the grouping."""

    grouping: Grouping
    axis: int
    log: bool
    dtype: DType | None = None
    name: str = "data"
    #: Otherwise a segment that is -inf throughout gets NaN, as ONNX's formula gives.
    masks: bool = True
    #: Otherwise a segment that holds inf gets NaN, as in PyTorch.
    limits: bool = True

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        natural = inexact(real(inputs[0].dtype, self.name))
        return [Spec(self.ragged(inputs).shape, natural if self.dtype is None else self.dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(elements(inputs[0].shape, 5), bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (data, *structure), (out,) = inputs, outputs
        walker = Walker(plan, self.ragged(inputs), structure)
        if out.size == 0:
            walker.check_only()
            return
        if self.grouping.ignore_id is not None:
            if plan.keeps_outputs:
                walker.check_only()
            schedules.fill_with(plan, out, -math.inf if self.log else 0)
        type = working(inexact(data.dtype), out.dtype)
        summand = Summand((walker.operand(data, POSITION),), type, walker.position_type)
        for ordering in walker.orderings():
            walk, (operand,), _ = walker.layout(
                ordering, [walker.view(out, POSITION)], type, costly=True
            )
            blocking = schedules.blocking_for(walker, walk, LogSumExp(), summand)
            last = summand, operand, self.log, self.masks, self.limits
            for tasks, *first in schedules.piece_launches(walk, blocking, costly=True):
                plan.launch(softmax.softmax_segments, tasks, *first, *last)
            schedules.merge_pieces(walker, walk, blocking, LogSumExp(), None)
            tasks *= minimum(schedules.shelf_slots(walk, known(blocking.piece)), 1)
            with schedules.if_cut(plan, walk, blocking):
                plan.launch(softmax.softmax_pieces, tasks, *first, *last)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        op, (data, *structure) = self.occupied(inputs)
        ragged = op.ragged([data, *structure])
        type = working(data.dtype, self.shapes(inputs)[0].dtype)

        def of_columns(data: Array, grad: Array, bounds: Array) -> Array:
            (shares,) = ir.apply(op._replace(log=False, dtype=dtype_of(type)), [data, *structure])
            terms = SegmentFormulas(op.ragged([data, bounds]), structure, type)
            x, y, g = (terms.at(array, POSITION) for array in (data, shares, grad))
            if not self.log:
                return terms.collect(y * (g - terms.reduce(g * y)), x)
            is_masked = f.same(f.stop_gradient(terms.reduce(y)), 0)
            return terms.collect(f.where(is_masked, 0, g - y * terms.reduce(g)), x)

        each = (ragged.rows + (1 + self.log) * ragged.segments) * type.size
        arrays = data, grads[0], structure[0]
        return [column_blocks(ragged, each, arrays, [data], of_columns)]

    def occupied(self, inputs: Arrays) -> tuple[Softmax, Arrays]:
        """An operator and inputs with the same result, and nothing for most empty segments."""
        if not (ragged := self.ragged(inputs)).is_mostly_empty:
            return self, inputs
        grouping, arrays = without_gaps(ragged, labels_of(ragged, inputs[1:]))
        return self._replace(grouping=grouping), (inputs[0], *arrays)

    def ragged(self, inputs: Arrays) -> Ragged:
        shape = tuple(inputs[0].shape)
        axis = axis_of(self.axis, len(shape), self.name)
        return Ragged.checked(shape, axis, 1, self.grouping, inputs[1], subject=self.name)
