"""Sorting the public arguments for segments."""

from __future__ import annotations

from typing import Any

from demitasse import ir
from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.arguments import integer, plural
from demitasse.ir.containers import SortedSegments
from demitasse.ir.ragged import LENGTHS, OFFSETS, Grouping
from demitasse.primitives.segments.sorting import LargestId


def group(
    lengths: Any,
    offsets: Any,
    ids: Any,
    segments: Any,
    num_segments: Any,
    ignore_id: Any,
    default_count: int | None = None,
) -> tuple[Grouping, tuple[Any, Any, Any]]:
    """Sort the public arguments for segments into a grouping and its three arrays."""
    if (lengths is None) + (offsets is None) + (ids is None) + (segments is None) != 3:
        ways = {"lengths": lengths, "offsets": offsets, "ids": ids, "segments": segments}
        given = " and ".join(name for name, value in ways.items() if value is not None)
        raise BadValue(f"give exactly one of {', '.join(ways)}, not {given or 'none'}")
    count = None if num_segments is None else integer(num_segments, "num_segments", 0)
    if ids is not None:
        ignore = None if ignore_id is None else integer(ignore_id, "ignore_id")
        ids = ir.integers(ids, "ids")
        if count is None and (count := default_count) is None:
            largest = ir.count(LargestId(ignore), (ids,))
            count = None if largest is None else largest + 1
        return Grouping("ids", count, ignore), (ids, None, None)
    if ignore_id is not None:
        raise BadValue(f"ignore_id is {brief(ignore_id)}, but goes only with ids")
    if lengths is not None:
        grouping = LENGTHS if count is None else Grouping("lengths", count)
        return grouping, (ir.integers(lengths, "lengths"), None, None)
    if offsets is not None:
        grouping = OFFSETS if count is None else Grouping("offsets", count)
        return grouping, (ir.integers(offsets, "offsets"), None, None)
    if not isinstance(segments, SortedSegments):
        raise BadType(f"segments is a {type(segments).__name__}, but must be a dm.Segments")
    held = segments._offsets.shape[0] - 1
    if count not in (None, held):
        raise BadValue(f"num_segments is {count}, but segments holds {plural(held, 'segment')}")
    grouping = Grouping("segments", held, -1 if segments._ignored else None, segments._rows)
    starts = ir.integers(segments._offsets, "segments")
    if segments._order is None:
        return grouping, (None, starts, None)
    ids, order = (ir.integers(array, "segments") for array in (segments._ids, segments._order))
    return grouping, (ids, starts, order)
