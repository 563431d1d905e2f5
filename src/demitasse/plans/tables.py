"""How the work on many tables is cut: a launch for all of one tile, and a few tasks for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from demitasse.ir.tables import Tables
from demitasse.jit.compiler import KernelFunction
from demitasse.jit.types import I64, Type
from demitasse.kernels.cpu.operands import POSITION, Operand, Tile
from demitasse.kernels.cpu.tables import Fields, Group
from demitasse.plans.layout import rows_ahead, stride_kind, tile_across
from demitasse.plans.plan import TASK_ELEMENTS, Explanation, Plan, Tensor

#: Of a tile. A sum keeps nothing else in registers.
_MOST_PARTS = 8


def operand_of(tensor: Tensor) -> Operand:
    """A matrix, or a vector as its one column."""
    first, *rest = tensor.strides
    return Operand(tensor.buffer, POSITION, (), (first,), stride_kind(sum(rest), tensor.buffer))


class Launcher:
    """For the `chosen` tables, or for all. The offsets are checked, and of `positions` indices."""

    def __init__(
        self,
        plan: Plan,
        tables: Tables,
        offsets: Tensor,
        positions: int,
        chosen: Iterable[int] | None = None,
    ) -> None:
        self._plan, self._offsets, self._positions = plan, offsets.buffer, positions
        self._count = count = len(tables.rows)
        self._batch = (offsets.size - 1) // count
        columns = range(count), *tables, tables.columns, tables.starts, tables.row_starts
        every = [Fields(*each) for each in zip(*columns, strict=False)]
        self._fields: list[Any] = every if chosen is None else [every[n] for n in chosen]

    def by_rows(
        self,
        kernel: KernelFunction,
        type: Type,
        arguments: Sequence[Any],
        faults: Sequence[Explanation] = (),
    ) -> None:
        """For a kernel that reads rows."""
        target, groups = self._plan.target, dict[Tile, list[Any]]()
        for table in self._fields:
            tile = tile_across(target, type, table.width, _MOST_PARTS)
            groups.setdefault(tile, []).append(table)
        for tile, members in groups.items():
            width = max(table.width for table in members)
            work = (self._positions // self._count + self._batch) * (width + 16)
            ahead = rows_ahead(target, tile, width * type.size, far=True, scattered=True) // 2
            group = self._group(members, tile, type, work // (2 * TASK_ELEMENTS) + 1, ahead)
            self._plan.launch(kernel, len(members) * group.shares, group, *arguments, faults=faults)

    def by_tables(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """For a kernel that reads only entries, and takes a table to a task."""
        group = self._group(self._fields, Tile(1, 1), I64, 1, 0)
        self._plan.launch(kernel, len(self._fields), group, *arguments)

    def _group(self, members: Any, tile: Tile, type: Type, shares: int, ahead: int) -> Any:
        fields = self._plan.constant(I64, members)
        return Group(tile, type, fields, shares, self._batch, self._offsets, ahead)
