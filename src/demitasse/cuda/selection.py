"""`top_k` and `segment_top_k` on a GPU."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor

from demitasse.cuda import launches, orderings
from demitasse.cuda.launches import launch, parts, power_of_two
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.tensors import bits
from demitasse.ir.primitive import Arrays
from demitasse.kernels.cuda import select
from demitasse.kernels.cuda.select import RADIX, RADIX_BITS, Lines
from demitasse.primitives.segments.top_k import SegmentTopK
from demitasse.primitives.top_k import TopK

#: Up to this k, the best so far stay in registers.
MOST_KEPT = 32
#: Lines are cut until there are about so many programs: a few for each multiprocessor.
_PROGRAMS = 1024


@lowering(TopK)
def _top_k(op: TopK, inputs: Arrays, job: Job) -> list[Tensor]:
    if 0 in job.specs[0].shape:
        return [job.empty(0), job.empty(1)]
    x = inputs[0].tensor.movedim(op.axis, -1)
    matrix = x.reshape(-1, x.shape[-1])
    if op.k <= MOST_KEPT:
        places = _keep_best(matrix, op.k, op.largest)
    elif matrix.shape[1] <= max(launches.TILE_ELEMENTS, 4 * op.k):
        places = _ranking(matrix, op.largest)[:, : op.k]
    else:
        places = _select_by_digits(matrix, op.k, op.largest)
        places = places.gather(1, _ranking(_taken(matrix, places), op.largest))
    results = _taken(matrix, places), places
    return [each.reshape(*x.shape[:-1], op.k).movedim(-1, op.axis) for each in results]


def _taken(matrix: Tensor, places: Tensor) -> Tensor:
    return bits(matrix).gather(1, places).view(matrix.dtype)


def _lines(matrix: Tensor, largest: bool, most_pieces: int = 1) -> Lines:
    (count, size), block = matrix.shape, launches.TILE_ELEMENTS
    wanted = max(min(parts(_PROGRAMS, max(count, 1)), size // (8 * block), most_pieces), 1)
    pieces = max(wanted, size >> 29) if most_pieces > 1 else 1  # Kernels count along in int32.
    is_wide = matrix.itemsize == 8 or matrix.dtype == torch.uint32
    key = tl.constexpr(tl.int64 if is_wide else tl.int32)
    piece = size // pieces // block * block if pieces > 1 else size
    return Lines(
        matrix,
        count,
        size,
        matrix.stride(0),
        matrix.stride(1),
        pieces,
        piece,
        tl.constexpr(largest),
        key,
    )


def _ranking(matrix: Tensor, largest: bool) -> Tensor:
    """All positions of each line, best first."""
    lines, block = _lines(matrix, largest), launches.TILE_ELEMENTS
    keys = matrix.new_empty(matrix.shape, dtype=getattr(torch, lines.key.value.name))
    launch(select.write_keys, parts(keys.numel(), block), lines, keys, block)
    return torch.sort(keys, dim=1, descending=True, stable=True).indices


def _keep_best(matrix: Tensor, k: int, largest: bool) -> Tensor:
    lines, room = _lines(matrix, largest, _PROGRAMS), power_of_two(k)
    block = power_of_two(lines.piece, launches.TILE_ELEMENTS)
    pieces = lines.count * lines.pieces
    group = power_of_two(pieces, launches.TILE_ELEMENTS // max(2 * block, room * room))
    places = matrix.new_empty((lines.count, lines.pieces * k), dtype=torch.int64)
    launch(select.keep_best, parts(pieces, group), lines, k, places, group, block, room)
    if lines.pieces == 1:
        return places
    return places.gather(1, _keep_best(_taken(matrix, places), k, largest))


def _select_by_digits(matrix: Tensor, k: int, largest: bool) -> Tensor:
    """Radix selection: each pass finds one more digit of the k-th key."""
    lines, block = _lines(matrix, largest, 64), launches.TILE_ELEMENTS
    pieces, room = lines.count * lines.pieces, power_of_two(lines.pieces)
    counts = matrix.new_empty((pieces, RADIX.value), dtype=torch.int32)
    prefixes, above, equal = matrix.new_zeros((3, pieces), dtype=torch.int64)
    for shift in reversed(range(0, lines.key.value.primitive_bitwidth, RADIX_BITS.value)):
        launch(select.count_digits, pieces, lines, prefixes, shift, counts, block)
        arguments = counts, lines.pieces, k, prefixes, above, equal, room
        launch(select.choose_digit, lines.count, *arguments)
    places = matrix.new_empty((lines.count, k), dtype=torch.int64)
    launch(select.take_chosen, pieces, lines, k, prefixes, above, equal, places, block, room)
    return places


@lowering(SegmentTopK)
def _segment_top_k(op: SegmentTopK, inputs: Arrays, job: Job) -> list[Tensor]:
    """Each column is sorted by value and then by segment, so long segments cost no more."""
    data, ragged, shape = inputs[0].tensor, op.ragged(inputs), job.specs[0].shape
    found = orderings.ordering(ragged, *inputs[1:])
    if found.offsets is None or not data.numel() or 0 in shape:
        return [job.empty(0).zero_(), job.empty(1).fill_(-1)]
    columns, offsets = data.reshape(len(data), -1).T, found.offsets.tensor.long()
    ids = orderings.labels(found.offsets, len(data))
    if found.order is not None:
        ids = torch.empty_like(ids).scatter_(0, found.order.long(), ids)
    places = _ranking(columns, largest=True)
    places = places.gather(1, torch.sort(ids[places], dim=1, stable=True).indices)
    slots = offsets[:-1, None] + torch.arange(op.k, device=job.device)
    exists = (slots < offsets[1:, None]).reshape(-1)
    places = places[:, torch.where(exists, slots.reshape(-1), 0)]
    values = torch.where(exists, bits(_taken(columns, places)), 0).view(data.dtype)
    return [each.T.reshape(shape) for each in (values, torch.where(exists, places, -1))]
