"""`Route`: a batch whose indices have gone to their owners, and what travels along it afterwards.

Each rank has two parts. For its own batch it has *bags*, cut into a *share* for each owner. As an
owner it *serves* the shares of all ranks. The number of those changes with every batch, so their
arrays are padded to one of a few sizes, and the kernels' plans are made only once.
"""

from __future__ import annotations

import numpy as np

from demitasse.distributed.collective import Collective, Parcel
from demitasse.distributed.memory import rows_of
from demitasse.ir.dtypes import INT64, DType, NumPyArray, dtype_of
from demitasse.ir.primitive import Arrays
from demitasse.ir.ragged import Grouping, IndexBounds, Ragged
from demitasse.jit.types import Type
from demitasse.kernels.cpu.operands import SEGMENT
from demitasse.kernels.cpu.reducers import Reducer
from demitasse.kernels.formula import Formula
from demitasse.primitives.segments.reductions import REDUCTIONS, ReducerOptions
from demitasse.primitives.segments.shards import Deal, Merge, ShareTerms
from demitasse.runtime.evaluator import EVALUATOR


def _room(count: int) -> int:
    """More than `count`, and one of 16 sizes from each power of two to the next."""
    step = 1 << max(count.bit_length() - 5, 4)
    return (count // step + 1) * step


class _Leg:
    """How many things go to each owner, and how many this one serves for each rank."""

    def __init__(self, asked: NumPyArray, served: NumPyArray) -> None:
        self._asked, self._served = asked.tolist(), served.tolist()
        self.asked, self.served = sum(self._asked), sum(self._served)

    def out(self, rows: NumPyArray, spare: int = 0) -> Parcel:
        return Parcel(rows, self._asked, self._served, _room(self.served), spare)

    def back(self, rows: NumPyArray) -> Parcel:
        return Parcel(rows, self._served, self._asked, _room(self.asked))


class Route:
    def __init__(
        self,
        call: Collective,
        ragged: Ragged,
        structure: Arrays,
        weights: NumPyArray | None,
        has_winners: bool,
    ) -> None:
        """`structure` is the arrays of `ragged`, and `weights` has an entry for each index.

        The positions of the indices are kept only for weights, or if bags will have winners.
        """
        deal = Deal(ragged, call.size, has_winners or weights is not None)
        totals, rows, lengths, bags, self._shares_of_bags, *more = EVALUATOR.apply(deal, structure)
        self._indices, self._shares = map(_Leg, totals.T, call.swap(totals).T)
        self._count, self._bags = ragged.rows, bags[: self._shares.asked]
        self._positions = more[0][: self._indices.asked] if more else np.empty(0, INT64)
        self._lengths = np.zeros(_room(self._shares.asked), INT64)
        self._lengths[: self._shares.asked] = lengths[: self._shares.asked]

        parcels = [self._indices.out(rows, spare=-1), self._shares.out(lengths)]
        if weights is not None:
            parcels.append(self._indices.out(rows_of(weights, self._positions)))
        self.served_rows, self.served_lengths, *more = call.exchange(*parcels)
        self.served_weights = more[0] if more else None
        # The spare rows are skipped, and make up the first spare share.
        self.served_lengths[self._shares.served] = len(self.served_rows) - self._indices.served

    def scatter(self, call: Collective, values: NumPyArray) -> NumPyArray:
        """From a row for each bag to a row for each share that is served."""
        return call.exchange(self._shares.out(rows_of(values, self._bags)))[0]

    def collect(self, call: Collective, values: NumPyArray) -> NumPyArray:
        """From an entry for each index that is served to one for each index of the batch."""
        whole = np.zeros(self._count, values.dtype)
        whole[self._positions] = call.exchange(self._indices.back(values))[0][: self._indices.asked]
        return whole

    def merge(self, call: Collective, op: Merge, fields: Arrays) -> NumPyArray:
        """From the summaries of the shares that are served to a result for each bag."""
        return self._merge(call, op, fields)[0]

    def winners(self, call: Collective, op: Merge, fields: Arrays) -> NumPyArray:
        """For each share that is served, the position of its bag's winner if it has it, or -1."""
        best, (_, positions) = self._merge(call, op, fields)
        (has_won,) = call.exchange(
            self._shares.out(positions[: len(self._bags)] == rows_of(best, self._bags))
        )
        return np.where(has_won, fields[1], -1)

    def _merge(self, call: Collective, op: Merge, fields: Arrays) -> tuple[NumPyArray, Arrays]:
        if op.reducer.fields == ("value", "position"):  # Among the indices that are served.
            (in_batch,) = call.exchange(self._indices.out(self._positions.astype(INT64)))
            fields = [fields[0], rows_of(in_batch, fields[1])]
        partials = call.exchange(*map(self._shares.back, fields))
        return EVALUATOR.apply(op, [self._shares_of_bags, self._lengths, *partials])[0], partials


class RoutedTerms(ShareTerms):
    """Terms at the rows that an owner serves, whose reductions are over whole bags.

    So the gradient rule of every reducer holds as it is written, with a round trip for each
    statistic that it asks for.
    """

    def __init__(self, call: Collective, route: Route, shard: NumPyArray, type: Type) -> None:
        rows, lengths = route.served_rows, route.served_lengths
        link = IndexBounds("indices", len(shard), -1, "the owner has no such row")
        grouping = Grouping("lengths", len(lengths))
        ragged = Ragged((len(rows), shard.shape[1]), 0, 1, grouping, (link,), "indices")
        super().__init__(ragged, (lengths, None, None, rows), type)
        self._call, self._route = call, route
        #: The leaf for the table's rows.
        self.rows = self.at(shard, "0")

    def of_bags(self, values: NumPyArray) -> Formula:
        """For each position, its bag's row of an array that the bag's own rank has."""
        return self.at(self._route.scatter(self._call, values), SEGMENT)

    def result(
        self,
        formula: Formula,
        reducer: Reducer,
        dtype: DType,
        fill: int | str = 0,
        weight: Formula | None = None,
    ) -> NumPyArray:
        """The reduction of a formula over each of this rank's bags."""
        fields, width = self.summarise(formula, reducer, weight)
        return self._route.merge(self._call, Merge(reducer, width, dtype, fill), fields)

    def reduce(self, formula: Formula, reducer: str = "sum") -> Formula:
        kernel = REDUCTIONS[reducer].kernel(ReducerOptions(reducer, 0, "first"))
        if reducer not in ("argmax", "argmin"):
            return self.of_bags(self.result(formula, kernel, dtype_of(self._type)))
        fields, width = self.summarise(formula, kernel)
        winners = self._route.winners(self._call, Merge(kernel, width, INT64), fields)
        return self.at(winners, SEGMENT)
