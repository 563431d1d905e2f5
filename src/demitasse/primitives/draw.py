"""`DrawRows`: some rows of the random matrix that a seed stands for."""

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
    """It has no inputs."""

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
