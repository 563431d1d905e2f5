"""`Take` and `Put`: single elements moved along an axis. Each is the other's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from demitasse import ir
from demitasse.ir.dtypes import DType, real
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Spec
from demitasse.ir.strides import collapse
from demitasse.kernels.cpu.along import move_along
from demitasse.kernels.cpu.operands import POSITION, Operand, Space, Tile
from demitasse.plans.layout import grid_for, stride_kind
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.segments.schedules import fill_with


@dataclass(frozen=True)
class Take(Movement):
    """Inputs: an array, and positions along its axis. A position of -1 takes 0."""

    axis: int
    dtype: DType

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(inputs[1].shape, self.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        _move(plan, self.axis, inputs[1], outputs[0], inputs[0], puts=False)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        whole, positions = inputs
        put = Put(self.axis, whole.shape[self.axis], real(whole.dtype, "an argument"))
        return ir.apply(put, (grads[0], positions))


@dataclass(frozen=True)
class Put(Movement):
    """Inputs: values, and their distinct positions (or -1) in an array that is 0 elsewhere."""

    axis: int
    size: int
    dtype: DType

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        shape = inputs[0].shape
        return [Spec((*shape[: self.axis], self.size, *shape[self.axis + 1 :]), self.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        fill_with(plan, outputs[0], 0)
        _move(plan, self.axis, inputs[1], inputs[0], outputs[0], puts=True)

    def vjp(self, inputs: Arrays, grads: Arrays, wanted: Sequence[bool]) -> Arrays:
        take = Take(self.axis, real(inputs[0].dtype, "an argument"))
        return ir.apply(take, (grads[0], inputs[1]))


def _move(plan: Plan, axis: int, *tensors: Tensor, puts: bool) -> None:
    positions, _, whole = tensors
    if positions.size == 0:
        return

    def kept(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return sizes[:axis] + sizes[axis + 1 :]

    sizes, strides = collapse(kept(positions.shape), [kept(t.strides) for t in tensors])
    width = sizes.pop() if sizes else 1
    operands = [
        Operand(
            t.buffer,
            POSITION,
            tuple(s[:-1]),
            (t.strides[axis],),
            stride_kind(sum(s[-1:]), t.buffer),
        )
        for t, s in zip(tensors, strides, strict=True)
    ]
    rows = positions.shape[axis]
    space = Space(tuple(sizes), (rows,), width, Tile(1, 1, single=False))
    grid = grid_for(space, rows, weight=4)
    plan.launch(move_along, grid.size, space, grid, *operands, whole.shape[axis], puts)
