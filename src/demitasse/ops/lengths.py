"""What follows from the lengths or the ids of segments alone."""

from __future__ import annotations

from demitasse import ir
from demitasse.ir.ragged import LENGTHS, IndexBounds, Ragged
from demitasse.ir.values import Value
from demitasse.primitives.segments.sorting import (
    CloseGaps,
    CountRows,
    LabelRows,
    LargestId,
    LastRun,
    MakeOffsets,
)


def total_length(lengths: Value) -> int:
    """As a size. Whoever uses it checks the lengths."""
    total: int = ir.count(CountRows(LENGTHS), [lengths])
    return total


def count_runs(ids: Value) -> int:
    """The number of segments, for ids that must start at 0 and rise with no gaps."""
    last: int = ir.count(LastRun(), [ids])
    return last + 1


def largest_id(ids: Value) -> int:
    """As a size: -1 if there is none."""
    largest: int = ir.count(LargestId(None), [ids])
    return largest


def ranks_of(ids: Value, bound: int) -> Value:
    """The place of each id among the distinct ones, in order."""
    bounds = IndexBounds("ids", bound, None, "the largest is {last}")
    ranks: Value = ir.apply(CloseGaps(bounds), [ids])[0]
    return ranks


def row_labels(lengths: Value, rows: int, *, within: bool = False, subject: str = "data") -> Value:
    """For each row its segment, or its place within that."""
    ragged = Ragged.checked((rows,), 0, 1, LENGTHS, lengths, subject=subject)
    labels: Value = ir.apply(LabelRows(ragged, within), [lengths, None])[0]
    return labels


def first_rows(lengths: Value, rows: int) -> Value:
    """Where each segment starts."""
    ragged = Ragged.checked((rows,), 0, 1, LENGTHS, lengths)
    offsets: Value = ir.apply(MakeOffsets(ragged), [lengths])[0]
    return ir.narrow(offsets, 0, 0, lengths.size)
