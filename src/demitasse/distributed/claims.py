"""`Claims`: those of the pullbacks that will read a shard, and must find its rows as they were.

Rows are copied only when they are about to change, so a usual step of training copies none.
"""

from __future__ import annotations

import weakref

import numpy as np

from demitasse.distributed.memory import raw, rows_of
from demitasse.ir.dtypes import NumPyArray


class Claim:
    """One lookup's claim on the rows that this rank served for it."""

    def __init__(self, table: NumPyArray, rows: NumPyArray) -> None:
        self._table, self._rows = table, rows
        #: A row for each index, once the table's own may have changed.
        self.kept: NumPyArray | None = None
        self.has_run = False
        #: The table has changed, and no rows were kept.
        self.is_stale = False

    def keep(self) -> None:
        if self.kept is None and not self.is_stale and len(self._table):
            self.kept = rows_of(self._table, self._rows)


class _Loan:
    """Every view of the array that is made from this keeps it alive."""

    def __init__(self, table: NumPyArray) -> None:
        self._bytes = raw(table)
        self.__array_interface__ = self._bytes.__array_interface__


class Claims:
    def __init__(self) -> None:
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()

    def add(self, table: NumPyArray, rows: NumPyArray) -> Claim:
        self._claims.add(claim := Claim(table, rows))
        if self._loans:
            claim.keep()
        return claim

    def lend(self, table: NumPyArray) -> NumPyArray:
        """A view for the program, which may write to it for as long as it has one."""
        for claim in self._claims:
            claim.keep()
        self._loans.add(loan := _Loan(table))
        return np.asarray(loan).view(table.dtype).reshape(table.shape)

    def prepare_update(self) -> None:
        """A pullback that has run is most often just not yet dropped, so it gets no copy."""
        for claim in self._claims:
            if not claim.has_run:
                claim.keep()

    def note_update(self) -> None:
        for claim in self._claims:
            claim.is_stale = claim.has_run and claim.kept is None
