"""`WriteSizes` and `Arange`; and `Accumulate` and `ScatterRows`, whose steps go in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from demitasse.ir.dtypes import DType, working
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Cost, Spec, bytes_of, elements
from demitasse.ir.strides import collapse
from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import maximum, minimum
from demitasse.kernels.cpu import series
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula
from demitasse.plans import integers
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor
from demitasse.plans.strided import Strided, laid_out
from demitasse.primitives.movement import copy_permuted


@dataclass(frozen=True)
class WriteSizes(Movement):
    sizes: tuple[int, ...]
    out: Spec

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [self.out]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        plan.launch(series.write_sizes, 1, self.sizes, outputs[0].buffer)


@dataclass(frozen=True)
class Arange(Movement):
    count: int
    first: int
    step: int
    dtype: DType

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec([self.count], self.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        cut = integers.cut(self.count)
        plan.launch(series.count_from, cut.tasks, cut, self.first, self.step, outputs[0].buffer)


def _row_major(plan: Plan, x: Tensor) -> Buffer:
    if collapse(x.shape, [x.strides])[1][0] in ([], [x.dtype.itemsize]):
        return x.buffer
    sizes = {str(axis): size for axis, size in enumerate(x.shape)}
    return laid_out(plan, x.buffer.type, [*sizes], sizes, Strided.of(x, [*sizes], sizes)).buffer


@dataclass(frozen=True)
class Accumulate(Movement):
    """Running sums along an axis, or running products."""

    axis: int
    multiplies: bool

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(inputs[0].shape, inputs[0].dtype)]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(elements(inputs[0].shape, 1), bytes_of(*inputs), bytes_of(*inputs))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (x,), (out,) = inputs, outputs
        source = _row_major(plan, x)
        rows, width = x.shape[self.axis], math.prod(x.shape[self.axis + 1 :])
        items = math.prod(x.shape[: self.axis]) * minimum(rows, 1)
        cut = Partition.of(items, TASK_ELEMENTS // maximum(rows * width, 1))
        options = working(x.dtype), self.multiplies
        plan.launch(series.accumulate, cut.tasks, cut, rows, width, source, out.buffer, *options)


@dataclass(frozen=True)
class ScatterRows(Movement):
    """Inputs: rows, places that the caller has checked, and an update for each place."""

    #: Of the row and its update.
    formula: Formula

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(inputs[0].shape, inputs[0].dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (rows, places, updates), (out,) = inputs, outputs
        copy_permuted(plan, rows, out, range(len(rows.shape)))
        sizes = places.size, rows.shape[0], math.prod(rows.shape[1:])
        arrays = integers.flat(plan, places), _row_major(plan, updates), out.buffer
        plan.launch(series.scatter_rows, 1, *sizes, *arrays, self.formula, working(out.dtype))
