"""The random arrays that seeds stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from demitasse.ir.dtypes import DType
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.spec import Spec
from demitasse.kernels.cpu import draw
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor

DISTRIBUTIONS = ("normal", "uniform")


@dataclass(frozen=True)
class DrawRows(Movement):
    """Some rows of a matrix. It has no inputs."""

    rows: range
    width: int
    dtype: DType
    seed: int
    distribution: str
    scale: float

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec((len(self.rows), self.width), self.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        rows, cut = self.rows, Partition.of(len(self.rows), TASK_ELEMENTS // self.width)
        settings = self.seed, self.scale, self.distribution == "normal"
        plan.launch(
            draw.draw_rows, cut.tasks, cut, rows.start, rows.step, self.width, *settings,
            outputs[0].buffer,
        )  # fmt: skip


@dataclass(frozen=True)
class DrawMask(Movement):
    """Booleans that are true with some chance. Its input is one int64, the seed."""

    shape: tuple[int, ...]
    chance: float

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(self.shape, bool)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        cut, below = Partition.of(outputs[0].size, TASK_ELEMENTS // 2), round(self.chance * 2**32)
        plan.launch(draw.draw_mask, cut.tasks, cut, inputs[0].buffer, below, outputs[0].buffer)
