"""The passes over many tables at once. Each is a function of values that can key a cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from demitasse import ir
from demitasse.ir.dtypes import DType
from demitasse.ir.primitive import Array
from demitasse.ir.tables import Tables
from demitasse.ops.optim import step_of
from demitasse.primitives import tables as primitives

#: What each optimizer keeps for a table.
STATE = {
    "sgd": (),
    "adagrad": ("moment",),
    "rowwise_adagrad": ("moment",),
    "adam": ("moment1", "moment2"),
}


@dataclass(frozen=True)
class Pool:
    """Gives the bags and a copy of the offsets; if it `records`, the entries and any scales."""

    tables: Tables
    is_mean: bool
    dtype: DType
    records: bool

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        pool = primitives.PoolBags(self.tables, self.is_mean, self.dtype, self.records)
        return [*ir.apply(pool, inputs)]


@dataclass(frozen=True)
class Keep:
    """Gives a copy of the rows that were pooled."""

    tables: Tables

    def __call__(self, *inputs: Array) -> Sequence[Array]:
        return [*ir.apply(primitives.CopyRows(self.tables), inputs)]


@dataclass(frozen=True)
class Backward:
    """Gives the weights' gradient if it is wanted, and steps or else gives sparse gradients.

    Those are three arrays: distinct rows, their values, and where each table's start in both.
    """

    tables: Tables
    is_mean: bool
    weighs: bool
    trained: tuple[int, ...]
    optimizer: str | None = None
    decays: bool = False

    def __call__(
        self,
        grad: Array,
        offsets: Array,
        pairs: Array,
        scales: Array | None,
        kept: Array | None,
        flat: Array,
        *rest: Array,
    ) -> Sequence[Array]:
        """The `rest` are the optimizer's state and its settings."""
        tables, results = self.tables, list[Array]()
        if self.weighs:
            inputs = flat if kept is None else kept, offsets, pairs, grad
            results += ir.apply(primitives.WeighRows(tables, self.is_mean), inputs)
        if not self.trained:
            return results
        chosen = self.trained if self.optimizer else tuple(range(len(tables.rows)))
        ordered = ir.apply(primitives.SortEntries(tables, chosen), [offsets, pairs, scales])
        inputs = offsets, ordered[0], None if scales is None else ordered[1], grad
        if self.optimizer:
            step = step_of(self.optimizer, ["tables", *STATE[self.optimizer]], self.decays)
            descent = primitives.DescendTables(tables, chosen, step)
            ir.update(descent, [flat, *rest[:-1], *inputs, rest[-1]], step.names)
            return results
        ranks, starts, totals = ir.apply(primitives.CountRuns(tables), inputs[:2])
        sums = primitives.SumRuns(tables, tuple(ir.read_sizes(totals)), flat.dtype)
        return [*results, *ir.apply(sums, [*inputs, ranks, starts]), starts]
