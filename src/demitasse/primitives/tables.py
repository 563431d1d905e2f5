"""Bags of many tables at once. `PoolBags` checks its inputs, and the rest take what it leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demitasse.errors import BadIndex, BadValue, Error
from demitasse.ir.arguments import plural
from demitasse.ir.dtypes import INT64, DType, dtype_of, floating, real, require_integers, working
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.ragged import OFFSETS, IndexBounds, Ragged
from demitasse.ir.spec import Cost, Shaped, Spec, bytes_of, total
from demitasse.ir.tables import MOST_ROWS, Tables
from demitasse.jit.types import I64
from demitasse.kernels.cpu import tables as kernels
from demitasse.kernels.cpu.tables import Entries
from demitasse.kernels.cpu.update import Rule, Varies
from demitasse.plans import integers
from demitasse.plans.plan import Plan, Reader, Tensor
from demitasse.plans.segments.bounds import offsets_of
from demitasse.plans.tables import Launcher, operand_of
from demitasse.primitives.optimizer import OptimizerStep


def _entries(pairs: Tensor, scales: Tensor | None = None) -> Entries:
    return Entries(pairs.buffer, None if scales is None else scales.buffer)


@dataclass(frozen=True)
class _OnTables(Movement):
    tables: Tables

    def check_flat(self, flat: Shaped, by_row: bool = False) -> None:
        floating(flat.dtype, "a table")
        size = (self.tables.row_starts if by_row else self.tables.starts)[-1]
        if flat.shape != (size,):
            raise BadValue(f"the tables have shape {flat.shape} together, but need {size} elements")

    def check_grad(self, grad: Shaped, offsets: Shaped) -> None:
        real(grad.dtype, "grad")
        shape = (offsets.shape[0] - 1) // len(self.tables.rows), self.tables.columns[-1]
        if grad.shape != shape:
            raise BadValue(f"grad has shape {grad.shape}, but the result has shape {shape}")

    def moved(self, positions: int, dtype: DType) -> int:
        """The bytes of the rows that so many indices name, if all tables have as many."""
        return positions * (self.tables.columns[-1] * dtype.itemsize // len(self.tables.rows))


@dataclass(frozen=True)
class PoolBags(_OnTables):
    """Inputs: the tables, indices, offsets and weights.

    Outputs: the bags and a copy of the offsets; if it `records`, the entries and any scales.
    """

    is_mean: bool
    dtype: DType
    records: bool

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        flat, indices, offsets, weights = inputs
        self.check_flat(flat)
        require_integers(indices.dtype, "indices")
        if len(indices.shape) != 1:
            raise BadValue(f"indices has shape {indices.shape}, but must be 1-D")
        bags, count = self._ragged(indices, offsets).segments, len(self.tables.rows)
        if bags % count != 0 or bags // count > MOST_ROWS:
            rule = f"must have {count} * batch + 1 for {plural(count, 'table')}"
            raise BadValue(f"offsets has {plural(bags + 1, 'entry', 'entries')}, but {rule}")
        if weights is not None:
            floating(weights.dtype, "per_sample_weights")
            if weights.shape != indices.shape:
                given = f"per_sample_weights has shape {weights.shape}"
                raise BadValue(f"{given}, but indices has shape {indices.shape}")
        specs = [Spec((bags // count, self.tables.columns[-1]), self.dtype)]
        specs += [Spec(offsets.shape, INT64), *[Spec(indices.shape, INT64)] * self.records]
        is_scaled = self.records and (self.is_mean or weights is not None)
        return specs + [Spec(indices.shape, dtype_of(working(flat.dtype)))] * is_scaled

    def cost(self, inputs: Arrays) -> Cost:
        read = self.moved(inputs[1].shape[0], inputs[0].dtype)
        written = bytes_of(*self.shapes(inputs))
        return Cost(read // inputs[0].dtype.itemsize, total(read, bytes_of(*inputs[1:])), written)

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (flat, indices, offsets, weights), (out, checked, *recorded) = inputs, outputs
        offsets_of(plan, self._ragged(indices, offsets), offsets, checked, checked.buffer)

        def fault(position: int, read: Reader) -> Error | None:
            starts = read(offsets)[:-1].reshape(len(self.tables.rows), -1)[:, 0]
            number = int(np.searchsorted(starts, position, "right")) - 1
            index, rows = int(read(indices)[position]), self.tables.rows[number]
            rule = f"table {number} has {plural(rows, 'row')}"
            error = BadIndex(f"indices[{position}] is {index}, but {rule}")
            return None if 0 <= index < rows else error

        arguments = [flat.buffer, integers.flat(plan, indices), weights and operand_of(weights)]
        arguments += self.is_mean, operand_of(out), _entries(*recorded) if recorded else None
        launcher = Launcher(plan, self.tables, checked, indices.size)
        launcher.by_rows(kernels.pool_bags, working(flat.dtype), arguments, [fault])

    def _ragged(self, indices: Shaped, offsets: Shaped) -> Ragged:
        link = IndexBounds("indices", MOST_ROWS, None, "")
        return Ragged.checked(indices.shape, 0, 1, OFFSETS, offsets, (link,), "indices")


@dataclass(frozen=True)
class CopyRows(_OnTables):
    """Inputs: the tables, offsets and entries. Past its table's width, a row is left unset."""

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        flat, _, pairs = inputs
        self.check_flat(flat)
        return [Spec((*pairs.shape, max(self.tables.widths)), flat.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (flat, offsets, pairs), (out,) = inputs, outputs
        arguments = flat.buffer, pairs.buffer, out.buffer, max(self.tables.widths)
        launcher = Launcher(plan, self.tables, offsets, pairs.size)
        launcher.by_rows(kernels.copy_rows, working(flat.dtype), arguments)


@dataclass(frozen=True)
class WeighRows(_OnTables):
    """The weights' gradient. Inputs: the tables or a copy of the rows, offsets, entries, grad."""

    is_mean: bool

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        source, offsets, pairs, grad = inputs
        if source.shape != (*pairs.shape, max(self.tables.widths)):
            self.check_flat(source)
        self.check_grad(grad, offsets)
        return [Spec(pairs.shape, dtype_of(working(source.dtype)))]

    def cost(self, inputs: Arrays) -> Cost:
        read = self.moved(inputs[2].shape[0], inputs[0].dtype)
        return Cost(read // 2, total(read, bytes_of(*inputs[1:])), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (source, offsets, pairs, grad), (out,) = inputs, outputs
        stride = max(self.tables.widths) if len(source.shape) == 2 else None
        arguments = source.buffer, stride, pairs.buffer, operand_of(grad), self.is_mean, out.buffer
        launcher = Launcher(plan, self.tables, offsets, pairs.size)
        launcher.by_rows(kernels.weigh_rows, working(source.dtype), arguments)


@dataclass(frozen=True)
class _OnSomeTables(_OnTables):
    chosen: tuple[int, ...]

    def launcher(self, plan: Plan, offsets: Tensor, pairs: Tensor) -> Launcher:
        return Launcher(plan, self.tables, offsets, pairs.size, self.chosen)


@dataclass(frozen=True)
class SortEntries(_OnSomeTables):
    """Inputs: offsets, entries and any scales. Outputs: those, by row within each table."""

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(x.shape, x.dtype) for x in inputs[1:] if x is not None]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        offsets, pairs, scales = inputs
        spare = [x and plan.scratch(x.buffer.type, x.size) for x in (pairs, scales)]
        arguments = _entries(pairs, scales), Entries(*spare), _entries(*outputs)
        places = plan.private(I64, 1 << kernels.MOST_BITS)
        self.launcher(plan, offsets, pairs).by_tables(kernels.sort_entries, *arguments, places)


@dataclass(frozen=True)
class DescendTables(_OnSomeTables):
    """One step for each row that the entries name, from the sum of its gradients, in place.

    Inputs: the tables and their state, offsets, sorted entries and scales, grad, and the settings
    of the step followed by its number. Halves round at random, by that number and their place.
    """

    step: OptimizerStep

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        *targets, offsets, _, _, grad, _ = inputs
        for number, target in enumerate(targets):
            self.check_flat(target, self.step.by_row and number > 0)
        self.check_grad(grad, offsets)
        return [Spec(x.shape, x.dtype) for x in targets]

    def cost(self, inputs: Arrays) -> Cost:
        touched = sum(self.moved(inputs[-4].shape[0], x.dtype) for x in inputs[:-5])
        return Cost(touched, total(touched, bytes_of(*inputs[-5:])), touched)

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        *targets, offsets, pairs, scales, grad, settings = inputs
        *numbers, count = [settings.buffer.bytes_on(8 * i) for i in range(settings.size)]
        type, by_row = working(targets[0].dtype), self.step.by_row
        state = [Varies.BY_ROW if by_row else Varies.BY_ELEMENT] * (len(targets) - 1)
        varies = Varies.BY_ELEMENT, *state, Varies.BY_ELEMENT, *[Varies.NEVER] * settings.size
        rule = Rule(self.step.formulas(len(numbers) + by_row), type, varies)
        arguments = (
            *(_entries(pairs, scales), operand_of(grad), rule),
            *(tuple([x.buffer for x in targets]), tuple(numbers), count),
            plan.private(type, max(self.tables.widths)),
        )
        self.launcher(plan, offsets, pairs).by_rows(kernels.descend_tables, type, arguments)


@dataclass(frozen=True)
class CountRuns(_OnTables):
    """Inputs: offsets and sorted entries.

    Outputs: the rank of each entry's row in its table; for each table, where its distinct rows and
    their values start; and how many of those two there are.
    """

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        shapes = inputs[1].shape, (len(self.tables.rows), 2), (2,)
        return [Spec(shape, INT64) for shape in shapes]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (offsets, pairs), (ranks, starts, totals) = inputs, [x.buffer for x in outputs]
        widths, count = plan.constant(I64, self.tables.widths), len(self.tables.rows)
        counts, launcher = (
            plan.scratch(I64, count),
            Launcher(plan, self.tables, offsets, pairs.size),
        )
        launcher.by_tables(kernels.count_runs, pairs.buffer, ranks, counts)
        plan.launch(kernels.place_runs, 1, count, widths, counts, starts, totals)


@dataclass(frozen=True)
class SumRuns(_OnTables):
    """The distinct rows of all tables, and their gradients.

    Inputs: offsets, sorted entries and scales, grad, and the ranks and starts of `CountRuns`.
    """

    totals: tuple[int, ...]
    dtype: DType

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        self.check_grad(inputs[3], inputs[0])
        return [Spec(self.totals[:1], INT64), Spec(self.totals[1:], self.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (offsets, pairs, scales, grad, *places), type = inputs, working(self.dtype)
        arguments = (
            *(_entries(pairs, scales), operand_of(grad), *[x.buffer for x in (*places, *outputs)]),
            plan.private(type, max(self.tables.widths)),
        )
        Launcher(plan, self.tables, offsets, pairs.size).by_rows(kernels.sum_runs, type, arguments)
