"""From any description of segments to checked offsets and an order, or to the id of each row."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from demitasse.cuda import integers
from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.integers import checked, copy_of, flat, recall, refuse, survey
from demitasse.cuda.lowerings import FINDINGS, Job, lowering
from demitasse.cuda.sightings import Copy, stream_of
from demitasse.cuda.tensors import upload, wrap
from demitasse.ir.dtypes import INT64, counting
from demitasse.ir.primitive import Arrays
from demitasse.ir.ragged import IndexBounds, Ragged
from demitasse.ir.spec import Spec
from demitasse.jit.types import I32
from demitasse.kernels.formula import ONE
from demitasse.primitives.segments import sorting
from demitasse.primitives.segments.gather_apply import GatherApplyReduce
from demitasse.primitives.segments.sorting import CheckRange, LargestId


class Ordering(NamedTuple):
    #: None if all segments have one length.
    offsets: DeviceArray | None
    order: Tensor | None = None
    #: No segment is expected to be longer.
    longest: int = 0


def resident(segments: Any, device: torch.device) -> list[DeviceArray]:
    """The arrays of `Segments`. It cannot change, so it keeps a copy for each device."""
    if (kept := segments._copies.get(device)) is None:
        held = [x for x in (segments._offsets, segments._order, segments._ids) if x is not None]
        tensors = [upload(array, device) for array in held]
        if device.type == "cuda":  # Later calls may be on other streams.
            torch.cuda.current_stream(device).synchronize()
        kept = segments._copies[device] = tensors, int(segments.lengths.max(initial=0)), {}
    tensors, longest, by_stream = kept
    if (arrays := by_stream.get(stream := stream_of(device))) is None:
        arrays = [*map(wrap, tensors)]
        for array in arrays:
            array.notes.update(is_sound=True, longest=longest)
            if array.tensor.is_cuda:  # Or its own stream could reuse it while this one reads it.
                array.tensor.record_stream(torch.cuda.current_stream(device))
        if stream is not None:
            by_stream[stream] = arrays
    return arrays  # type: ignore[no-any-return]


def ordering(ragged: Ragged, bounds: Any, offsets: Any, order: Any) -> Ordering:
    kind, rows = ragged.grouping.kind, ragged.rows
    if kind == "segments":
        return Ordering(offsets, order and order.tensor, longest_of(offsets, rows))
    if kind == "ids":
        found = sorted_ids(bounds, ragged.id_link)
        return Ordering(wrap(found.offsets), found.order, rows)
    if kind not in ("lengths", "offsets"):
        return Ordering(None, None, rows // max(ragged.segments, 1))
    if (key := ("ordering", kind, rows)) not in bounds.notes:
        copy = offsets_of(bounds, kind, rows, ragged)
        bounds.notes[key] = Ordering(DeviceArray(copy.values, INT64), None, copy.longest)
    return bounds.notes[key]  # type: ignore[no-any-return]


def longest_of(offsets: DeviceArray, rows: int) -> int:
    return offsets.notes.get("longest", rows)  # type: ignore[no-any-return]


def offsets_of(bounds: DeviceArray, kind: str, rows: int, ragged: Ragged) -> Copy:
    """Checked, from lengths or from offsets."""
    copy: Copy | None
    if (copy := (notes := bounds.notes).get((kind, rows))) is None:
        seen, key, copy = recall(bounds, (kind, rows))
        if copy is not None and ("survey", None) not in notes:
            copy.refresh(flat(bounds) if kind == "offsets" else flat(bounds).cumsum(0))
        else:
            copy = _new_offsets(bounds, kind, rows, ragged)
            if seen is not None and rows:
                seen.keep(key, copy)
        notes[kind, rows] = copy
    return copy


def _new_offsets(bounds: DeviceArray, kind: str, rows: int, ragged: Ragged) -> Copy:
    found = survey(bounds)
    if kind == "offsets":
        is_rising = found.lies_below(rows + 1) and found.least_step >= 0
        if not is_rising or (found.first, found.last) != (0, rows):
            refuse(sorting.MakeOffsets(ragged), bounds)
        offsets, longest = flat(bounds).to(torch.int64, copy=True), found.most_step
    else:
        if integers.total(bounds) != rows:
            refuse(sorting.MakeOffsets(ragged), bounds)
        offsets, longest = (
            bounds.tensor.new_zeros(bounds.size + 1, dtype=torch.int64),
            found.highest,
        )
        torch.cumsum(flat(bounds), 0, out=offsets[1:])
    link = IndexBounds(kind, rows, None, "the bounds of the segments must rise from 0 to {bound}")
    copy = Copy(offsets, link, "offsets" if kind == "offsets" else "ends")
    copy.longest = max(longest, 0)
    return copy


def sorted_ids(ids: DeviceArray, link: IndexBounds) -> Copy:
    """With offsets and an order. It has one even if they are in order, as they may not stay so."""
    copy, notes = copy_of(ids, link), ids.notes
    if notes.get("sorted") == copy:
        return copy
    if copy.offsets is not None:
        copy.resort()
    else:
        keys, found = copy.values, notes.get(("survey", link.skip))
        skips = found and link.skip is not None and found.first <= link.skip <= found.last
        if found and found.least_step >= 0 and not skips:
            copy.order = torch.arange(len(keys), device=keys.device)
        else:
            keys, copy.order = torch.sort(keys, stable=True)
        starts = torch.arange(link.bound + 1, dtype=keys.dtype, device=keys.device)
        copy.offsets = torch.searchsorted(keys, starts)
    notes["sorted"] = copy
    return copy


def limits(ragged: Ragged, lengths: DeviceArray) -> Tensor:
    """The checked `lengths` of a reduction over whole axes."""
    if not survey(lengths).lies_below(ragged.rows + 1):
        counts = GatherApplyReduce(ONE, (), ragged, I32, "count", Spec(ragged.reduced_shape, INT64))
        refuse(counts, lengths, None, None)
    return flat(lengths).clone()


def labels(offsets: DeviceArray, rows: int) -> Tensor:
    """The segment of each of rows that are in order."""
    if "labels" not in offsets.notes:
        ends = offsets.tensor[1:]
        positions = torch.arange(rows, dtype=ends.dtype, device=ends.device)
        is_narrow = counting(len(ends)) is I32
        offsets.notes["labels"] = torch.searchsorted(
            ends, positions, right=True, out_int32=is_narrow
        )
    return offsets.notes["labels"]  # type: ignore[no-any-return]


@lowering(CheckRange)
def _check_range(op: CheckRange, inputs: Arrays, job: Job) -> list[Tensor]:
    checked(inputs[0], op.link)
    return []


@lowering(sorting.MakeOffsets)
def _make_offsets(op: sorting.MakeOffsets, inputs: Arrays, job: Job) -> list[Any]:
    offsets: Any = ordering(op.ragged, inputs[0], None, None).offsets
    return [offsets.tensor.clone()]


@lowering(sorting.SortIds)
def _sort_ids(op: sorting.SortIds, inputs: Arrays, job: Job) -> list[Any]:
    found: Any = ordering(op.ragged, inputs[0], None, None)
    kept = found.offsets.tensor, found.order
    return [job.empty(number).copy_(tensor) for number, tensor in enumerate(kept)]


@lowering(sorting.LabelRows)
def _label_rows(op: sorting.LabelRows, inputs: Arrays, job: Job) -> list[Tensor]:
    offsets, _, length = ordering(op.ragged, inputs[0], inputs[1], None)
    if offsets is not None and not op.within:
        return [job.empty().copy_(labels(offsets, op.ragged.rows))]
    positions = torch.arange(op.ragged.rows, device=job.device)
    if offsets is not None:
        return [positions - offsets.tensor[labels(offsets, op.ragged.rows)]]
    return [positions % (length or 1) if op.within else positions // (length or 1)]


@lowering(sorting.DistinctRows)
def _distinct_rows(op: sorting.DistinctRows, inputs: Arrays, job: Job) -> list[Tensor]:
    keys, bound = checked(inputs[0], op.link), op.link.bound
    if inputs[1] is not None:
        keys = torch.where(checked(inputs[1], op.id_link) == op.id_link.bound, bound, keys)
    keys, order = torch.sort(keys, stable=True)
    ranks = _ranks(keys)
    offsets = torch.searchsorted(ranks, torch.arange(len(keys) + 1, device=job.device))
    distinct = torch.cat([keys, keys.new_full([1], bound)])[offsets]
    return [distinct, offsets, order, (distinct < bound).sum()]


@lowering(sorting.CloseGaps)
def _close_gaps(op: sorting.CloseGaps, inputs: Arrays, job: Job) -> list[Tensor]:
    keys, order = torch.sort(checked(inputs[0], op.id_link), stable=True)
    ranks = torch.where(keys < op.id_link.bound, _ranks(keys), -1)
    return [torch.empty_like(ranks).scatter_(0, order, ranks)]


def _ranks(keys: Tensor) -> Tensor:
    """For each of sorted keys, how many distinct ones are below it."""
    return (keys != torch.cat([keys[:1], keys[:-1]])).cumsum(0)


def _largest_id(op: LargestId, inputs: Arrays) -> int:
    return max(survey(inputs[0], op.ignore_id).highest, -1)


def _last_run(op: sorting.LastRun, inputs: Arrays) -> int:
    found = survey(inputs[0])
    if found.first != 0 or found.least_step < 0 or found.most_step > 1:
        refuse(op, *inputs)
    return found.last


def _count_rows(op: sorting.CountRows, inputs: Arrays) -> int:
    is_last = op.grouping.kind == "offsets"
    return max(survey(inputs[0]).last, 0) if is_last else integers.total(inputs[0]) or 0


FINDINGS.update(
    {LargestId: _largest_id, sorting.LastRun: _last_run, sorting.CountRows: _count_rows}
)
