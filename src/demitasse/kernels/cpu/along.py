"""Moving single elements along an axis, each to or from a position of its own."""

from __future__ import annotations

from demitasse.jit.builder import Kernel
from demitasse.jit.types import I64, U64
from demitasse.jit.values import Int
from demitasse.kernels.cpu.operands import Operand, Space
from demitasse.kernels.cpu.tasks import Grid


def move_along(
    k: Kernel,
    space: Space,
    grid: Grid,
    positions: Operand,
    picked: Operand,
    whole: Operand,
    bound: Int,
    puts: bool,
) -> None:
    """`picked[i] = whole[positions[i]]` in each column, or the reverse if it `puts`.

    A position out of range picks 0 and puts nothing. Those put must differ within a column.
    """
    with grid.tasks(k, space) as task, task.items() as item:
        with k.range(task.start, task.stop) as row, task.sites(item) as site:
            position = positions.locate(site.item, [row], site.columns).load().to(I64)
            near = picked.locate(site.item, [row], site.columns)
            far = whole.locate(site.item, [position], site.columns)
            with k.when(position.view(U64) < k.value(bound, U64)):
                source, destination = (near, far) if puts else (far, near)
                destination.store(source.load())
            if not puts:
                with k.otherwise():
                    near.store(0)
