"""`TopK`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import axis_of
from demitasse.ir.dtypes import INT64, real, working
from demitasse.ir.primitive import Arrays
from demitasse.ir.spec import Cost, Spec, bytes_of, elements
from demitasse.jit.sizes import exceeds, maximum, minimum
from demitasse.jit.types import I64, SIGNED, Type
from demitasse.kernels.cpu import select
from demitasse.kernels.cpu.operands import POSITION, Operand
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor
from demitasse.plans.strided import Sizes, Strided, laid_out, merged
from demitasse.primitives.along import Put

#: Up to this k, comparing every pair in vectors is the faster sort.
_MOST_PAIRED = 256


class TopK(NamedTuple):
    k: int
    axis: int
    largest: bool

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        shape, dtype = list(inputs[0].shape), real(inputs[0].dtype, "x")
        axis = axis_of(self.axis, len(shape), "x")
        if self.k > shape[axis]:
            raise BadValue(f"k is {self.k}, but axis {axis} of x has size {shape[axis]}")
        shape[axis] = self.k
        return [Spec(shape, dtype), Spec(shape, INT64)]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(elements(inputs[0].shape), bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (tensor,), type = inputs, working(inputs[0].dtype)
        if outputs[0].size == 0:
            return
        labels = [str(axis) for axis in range(len(tensor.shape))]
        labels[self.axis] = "along"
        sizes = dict(zip(labels, tensor.shape, strict=True))
        x, values, indices = (Strided.of(each, labels, sizes) for each in (tensor, *outputs))
        if not x.is_consecutive("along", sizes):
            x = laid_out(plan, x.buffer.type, x.order("along"), sizes, x)
        # A few long rows are cut into pieces, and the best of the pieces are ranked again.
        size, rows = sizes["along"], tensor.size // sizes["along"]
        least = TASK_ELEMENTS * (4 if plan.threads < 32 else 2)
        pieces = minimum(max(2 * plan.threads, 16) // rows, size // maximum(least, 64 * self.k))
        if pieces < 2:
            self._select(plan, type, sizes, 1, x, None, values, indices)
            return
        fewer = sizes | {"along": pieces * self.k}
        best = [Strided.scratch(plan, t, x.order("along"), fewer) for t in (x.buffer.type, I64)]
        self._select(plan, type, sizes, pieces, x, None, *best)
        self._select(plan, type, fewer, 1, best[0], best[1], values, indices)

    def _select(
        self, plan: Plan, type: Type, sizes: Sizes, pieces: int, *arrays: Strided | None
    ) -> None:
        """The arrays are the data, its labels if any, the values and the positions."""
        others = [label for label in sizes if label != "along"]
        batch, strides = merged(others, sizes, *(array for array in arrays if array))
        data, labels, values, positions = (
            array
            and Operand(
                array.buffer, POSITION, tuple(strides.pop(0)), (array.stride("along"),), "next"
            )
            for array in arrays
        )
        size, step = sizes["along"], plan.target.lanes(type) * select.PARTS
        length, groups = size // pieces, -(-2 * self.k // step) * step
        sample = minimum(length, maximum(1 << 14, 64 * groups)) // groups * groups
        room = minimum(maximum(4 * self.k, 512), size) + 4 * step
        words = 2 * room + select.RADIX + room * SIGNED[type.size].size // 4 + 1
        selection = select.Selection._make(
            [
                select.Order(type, self.largest, self.k > _MOST_PAIRED),
                *(tuple(batch), size, pieces, length, self.k),
                *(data, labels, values, positions),
                *(groups, sample * exceeds(sample + 1, 4 * groups)),
                *(plan.private(I64, words), room),
            ]
        )
        cut = Partition.of(math.prod(batch) * pieces, TASK_ELEMENTS // (length + 64 * self.k + 256))
        plan.launch(select.select_rows, cut.tasks, cut, selection)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        (x,), (_, indices) = inputs, ir.apply(self, inputs)
        axis = self.axis % len(x.shape)
        return ir.apply(Put(axis, x.shape[axis], real(x.dtype, "x")), (grads[0], indices))
