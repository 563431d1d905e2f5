"""`SegmentTopK`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse import ir
from demitasse.ir.arguments import axis_of
from demitasse.ir.dtypes import INT64, real, working
from demitasse.ir.primitive import Arrays
from demitasse.ir.ragged import Grouping, Ragged
from demitasse.ir.spec import Cost, Spec, bytes_of, elements
from demitasse.jit.sizes import maximum
from demitasse.kernels.cpu import top_k
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.plans.layout import grid_for
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.segments import schedules
from demitasse.plans.segments.walks import Layout, Ordering, View, Walker
from demitasse.primitives.along import Put


class SegmentTopK(NamedTuple):
    """Inputs: data, and the three arrays of the grouping."""

    grouping: Grouping
    k: int

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        ragged = self.ragged(inputs)
        shape = ragged.with_rows([ragged.grouping.count, self.k])
        return [Spec(shape, real(inputs[0].dtype, "data")), Spec(shape, INT64)]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(elements(inputs[0].shape), bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        data, walker = inputs[0], Walker(plan, self.ragged(inputs), inputs[1:])
        if outputs[0].size == 0:
            walker.check_only()
            return
        type = working(data.dtype)
        summand = Summand((walker.operand(data, POSITION),), type, walker.position_type)
        # As kernels see them, the results have k consecutive rows for each segment.
        views = [
            walker.view(out._replace(shape=(2, *out.shape[2:]), strides=out.strides[1:]), SEGMENT)
            for out in outputs
        ]
        for ordering in walker.orderings():
            self._rank(walker, ordering, summand, views)

    def _rank(
        self, walker: Walker, ordering: Ordering | None, summand: Summand, views: Sequence[View]
    ) -> None:
        plan, type, width = walker.plan, summand.type, math.prod(walker.ragged.kept)
        by_column = walker.layout(ordering, views, type, costly=True, columns="one by one")
        piece = maximum(schedules.piece_length(walker, by_column.walk, self.k), 16 * self.k)
        slots = schedules.shelf_slots(by_column.walk, piece)
        shelf = [plan.scratch(view.buffer.type, slots * self.k * width) for view in views]
        was_cut = plan.flag()

        def rankings(layout: Layout) -> top_k.Rankings:
            out = top_k.Ranking(*layout.outputs)
            held = top_k.Ranking(*(o._replace(pointer=p) for o, p in zip(out, shelf, strict=True)))
            return top_k.Rankings(self.k, out, piece, held, was_cut)

        kernel, layout = top_k.rank_by_heap, by_column
        if width > 1 and self.k <= top_k.LONGEST_LIST:
            kernel = top_k.rank_by_insertion
            layout = walker.layout(ordering, views, type, costly=True, most_parts=2)
        grid = schedules.piece_grid(layout.walk, piece, schedules.COSTLY)
        plan.launch(kernel, grid.size, layout.walk, grid, summand, rankings(layout))
        grid = grid_for(by_column.walk.space, slots, weight=16 * self.k)
        with plan.when(was_cut):
            walk = schedules.bare(by_column.walk)
            plan.launch(top_k.merge_rankings, grid.size, walk, grid, type, rankings(by_column))

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        data, (_, indices) = inputs[0], ir.apply(self, inputs)
        shape = (indices.shape[0] * self.k, *data.shape[1:])
        picked = [ir.reshape(array, shape) for array in (grads[0], indices)]
        return ir.apply(Put(0, data.shape[0], real(data.dtype, "data")), picked)

    def ragged(self, inputs: Arrays) -> Ragged:
        shape = tuple(inputs[0].shape)
        return Ragged.checked(shape, axis_of(0, len(shape), "data"), 1, self.grouping, inputs[1])
