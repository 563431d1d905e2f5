"""From any description of segments to checked offsets and an order, or to the id of each row."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from demitasse.cuda import integers
from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.integers import checked, flat, refuse, survey
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.tensors import upload, wrap
from demitasse.ir.containers import SortedSegments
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
    #: The length of the longest segment, where it is known without another wait.
    longest: int | None = None


def resident(segments: Any, device: torch.device) -> SortedSegments:
    """`Segments` for one call. It cannot change, so it keeps a copy for each device."""
    names = "_offsets", "_order", "_ids"
    if device not in segments._copies:
        held = [getattr(segments, name) for name in names]
        tensors = [None if array is None else upload(array, device) for array in held]
        if device.type == "cuda":  # Later calls may be on other streams.
            torch.cuda.current_stream(device).synchronize()
        segments._copies[device] = tensors, int(segments.lengths.max(initial=0))
    copy, (tensors, longest) = SortedSegments(), segments._copies[device]
    copy._rows, copy._ignored = segments._rows, segments._ignored
    for name, tensor in zip(names, tensors, strict=True):
        setattr(copy, name, array := None if tensor is None else wrap(tensor))
        if array is not None:
            array.notes.update(is_sound=True, longest=longest)
            if array.tensor.is_cuda:  # Or its own stream could reuse it while this one reads it.
                array.tensor.record_stream(torch.cuda.current_stream(device))
    return copy


def ordering(ragged: Ragged, bounds: Any, offsets: Any, order: Any) -> Ordering:
    kind, rows = ragged.grouping.kind, ragged.rows
    if kind == "segments":
        return Ordering(offsets, order and order.tensor, offsets.notes.get("longest"))
    if kind not in ("lengths", "offsets", "ids"):
        return Ordering(None, None, rows // max(ragged.segments, 1))
    key = "ordering", ragged.grouping, rows
    if key not in bounds.notes:
        find = {"lengths": _of_lengths, "offsets": _of_offsets, "ids": _of_ids}[kind]
        bounds.notes[key] = find(ragged, bounds)
    return bounds.notes[key]  # type: ignore[no-any-return]


def _of_lengths(ragged: Ragged, lengths: DeviceArray) -> Ordering:
    if integers.total(lengths) != ragged.rows:
        refuse(sorting.MakeOffsets(ragged), lengths)
    offsets = lengths.tensor.new_zeros(lengths.size + 1, dtype=torch.int64)
    torch.cumsum(flat(lengths), 0, out=offsets[1:])
    return Ordering(wrap(offsets), None, max(survey(lengths).highest, 0))


def _of_offsets(ragged: Ragged, offsets: DeviceArray) -> Ordering:
    found = survey(offsets)
    is_rising = found.lies_below(ragged.rows + 1) and found.least_step >= 0
    if not is_rising or (found.first, found.last) != (0, ragged.rows):
        refuse(sorting.MakeOffsets(ragged), offsets)
    return Ordering(wrap(flat(offsets)), None, max(found.most_step, 0))


def _of_ids(ragged: Ragged, ids: DeviceArray) -> Ordering:
    link, order = ragged.id_link, None
    keys, found = sort_keys(ids, link), survey(ids, link.skip)
    if found.least_step < 0 or (link.skip is not None and found.first <= link.skip <= found.last):
        keys, order = torch.sort(keys, stable=True)
    starts = torch.arange(link.bound + 1, dtype=keys.dtype, device=keys.device)
    return Ordering(wrap(torch.searchsorted(keys, starts)), order)


def sort_keys(array: DeviceArray, link: IndexBounds) -> Tensor:
    """Checked values in the narrower type, with the bound itself for those that are skipped."""
    values = checked(array, link)
    keys = values.to(torch.int32 if counting(link.bound) is I32 else torch.int64)
    return keys if link.skip is None else torch.where(values.long() == link.skip, link.bound, keys)


def limits(ragged: Ragged, lengths: DeviceArray) -> Tensor:
    """The checked `lengths` of a reduction over whole axes."""
    if not survey(lengths).lies_below(ragged.rows + 1):
        counts = GatherApplyReduce(ONE, (), ragged, I32, "count", Spec(ragged.reduced_shape, INT64))
        refuse(counts, lengths, None, None)
    return flat(lengths)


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
    return [offsets.tensor]


@lowering(sorting.SortIds)
def _sort_ids(op: sorting.SortIds, inputs: Arrays, job: Job) -> list[Any]:
    found: Any = ordering(op.ragged, inputs[0], None, None)
    in_order = torch.arange(op.ragged.rows, device=job.device)
    return [found.offsets.tensor, in_order if found.order is None else found.order]


@lowering(sorting.LabelRows)
def _label_rows(op: sorting.LabelRows, inputs: Arrays, job: Job) -> list[Tensor]:
    offsets, _, length = ordering(op.ragged, inputs[0], inputs[1], None)
    if offsets is not None and not op.within:
        return [labels(offsets, op.ragged.rows)]
    positions = torch.arange(op.ragged.rows, device=job.device)
    if offsets is not None:
        return [positions - offsets.tensor[labels(offsets, op.ragged.rows)]]
    return [positions % (length or 1) if op.within else positions // (length or 1)]


@lowering(sorting.DistinctRows)
def _distinct_rows(op: sorting.DistinctRows, inputs: Arrays, job: Job) -> list[Tensor]:
    keys, bound = sort_keys(inputs[0], op.link), op.link.bound
    if inputs[1] is not None:
        keys = torch.where(sort_keys(inputs[1], op.id_link) == op.id_link.bound, bound, keys)
    keys, order = torch.sort(keys, stable=True)
    ranks = _ranks(keys)
    offsets = torch.searchsorted(ranks, torch.arange(len(keys) + 1, device=job.device))
    distinct = torch.cat([keys, keys.new_full([1], bound)])[offsets]
    return [distinct, offsets, order, (distinct < bound).sum()]


@lowering(sorting.CloseGaps)
def _close_gaps(op: sorting.CloseGaps, inputs: Arrays, job: Job) -> list[Tensor]:
    keys, order = torch.sort(sort_keys(inputs[0], op.id_link), stable=True)
    ranks = torch.where(keys < op.id_link.bound, _ranks(keys), -1)
    return [torch.empty_like(ranks).scatter_(0, order, ranks)]


def _ranks(keys: Tensor) -> Tensor:
    """For each of sorted keys, how many distinct ones are below it."""
    return (keys != torch.cat([keys[:1], keys[:-1]])).cumsum(0)


@lowering(LargestId)
def _largest_id(op: LargestId, inputs: Arrays, job: Job) -> list[Tensor]:
    return [_number(max(survey(inputs[0], op.ignore_id).highest, -1), job)]


@lowering(sorting.LastRun)
def _last_run(op: sorting.LastRun, inputs: Arrays, job: Job) -> list[Tensor]:
    found = survey(inputs[0])
    if found.first != 0 or found.least_step < 0 or found.most_step > 1:
        refuse(op, *inputs)
    return [_number(found.last, job)]


@lowering(sorting.CountRows)
def _count_rows(op: sorting.CountRows, inputs: Arrays, job: Job) -> list[Tensor]:
    is_last = op.grouping.kind == "offsets"
    return [_number(max(survey(inputs[0]).last, 0) if is_last else integers.total(inputs[0]), job)]


def _number(value: int | None, job: Job) -> Tensor:
    return job.empty().fill_(value or 0)
