"""The choice of tiles and launches for reducing and spreading ragged rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from demitasse.cuda import launches
from demitasse.cuda.integers import survey
from demitasse.cuda.launches import launch, parts, power_of_two, tile_of
from demitasse.cuda.walks import Walker
from demitasse.jit.types import F32, F64, I64, Type
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.cuda import reduce, spread
from demitasse.kernels.cuda.evaluate import bits_of, lane_type, program
from demitasse.kernels.cuda.reduce import Even, Listed, PartialsBuffer, Result
from demitasse.kernels.cuda.reducers import Reducer
from demitasse.kernels.cuda.walk import Tile, Walk
from demitasse.kernels.formula import Formula

#: A tile goes on until its longest span ends. One that would take more turns than this is cut.
MOST_TURNS = 32
#: The turns that a piece takes.
PIECE_TURNS = 16

#: For each reduction, its kind of summary and what is made of that.
_WAYS = {
    **{name: ("sum", name) for name in ("mean", "weighted", "count")},
    **{name: (name, "value") for name in ("sum", "max", "min")},
    **{f"arg{name}": (name, "position") for name in ("max", "min")},
    **{name: ("logs", name) for name in ("logsumexp", "logmeanexp", "softmax", "log_softmax")},
    **{name: ("spread", name) for name in ("var", "std")},
    "prod": ("product", "value"),
}


class ReductionJob(NamedTuple):
    name: str
    type: Type
    ddof: float = 0

    @property
    def kind(self) -> str:
        return _WAYS[self.name][0]

    @property
    def reducer(self) -> Reducer:
        lowest, highest = self.type.lowest, self.type.highest
        identity = {"max": lowest, "logs": lowest, "min": highest, "product": 1}.get(self.kind, 0)
        numbers = bits_of(identity, self.type), bits_of(self.ddof, F64)
        kind, result = map(tl.constexpr, _WAYS[self.name])
        return Reducer(kind, result, lane_type(self.type), *numbers)

    @property
    def extras(self) -> torch.dtype | None:
        if _WAYS[self.name][1] == "position":
            return torch.int64
        has_extras = self.name == "weighted" or self.kind in ("logs", "spread", "product")
        return getattr(torch, self.type.name) if has_extras else None

    def tile(
        self, spans: int, rows: int, columns: int, widest: int, is_heavy: bool = False
    ) -> Tile:
        """With so many rows if they fit. Wide summaries, or heavy loads, leave fewer registers."""
        room = launches.TILE_ELEMENTS // (
            2 if is_heavy or self.extras or self.type.size == 8 else 1
        )
        most = 512 if self.kind == "product" else room  # Their factors must not overflow.
        across = power_of_two(columns, min(widest, room))
        down = power_of_two(rows, min(room // across, most))
        deep = power_of_two(spans, room // (down * across))
        return tile_of(deep, down, power_of_two(columns, room // (down * deep)))

    def shelf(
        self, rows: int, columns: int, device: torch.device, by_segment: bool
    ) -> PartialsBuffer:
        dtypes = getattr(torch, self.type.name), self.extras, torch.int64
        values, extras, counts = (
            dtype and torch.empty(rows * columns, dtype=dtype, device=device) for dtype in dtypes
        )
        return PartialsBuffer(
            values, extras, None if by_segment else counts, tl.constexpr(by_segment)
        )


class _Schedule:
    """The spans of one reduction: whole segments, and the pieces of those that are too long."""

    def __init__(
        self, walker: Walker, reduction: ReductionJob, formulas: tuple[Formula, ...]
    ) -> None:
        ragged, self._reduction = walker.ragged, reduction
        self._program = program(formulas, reduction.type)
        self._offsets, self.order, longest = walker.ordering()
        self._count, self._columns = ragged.segments, math.prod(ragged.kept)
        self._widest = 1 if walker.runs_along_rows and self.order is None else 128
        mean = parts(ragged.rows, max(self._count, 1))
        # Short turns waste few lanes at a segment's end, but narrow rows need their neighbours.
        rows = mean if min(self._widest, self._columns) < 8 else parts(mean, 4)
        # Without vector loads, each lane needs an address of its own.
        is_heavy = walker.is_packed or (self._columns < 4 and self._offsets is not None)
        self.tile = reduction.tile(self._count, rows, self._columns, self._widest, is_heavy)
        self._most = MOST_TURNS * max(self.tile.rows.value, 4)
        if longest is None and self._offsets and ragged.rows > self._most:
            longest = survey(self._offsets).most_step
        self._longest: int = ragged.rows if longest is None else longest
        self.is_cut = self._longest > self._most

    def whole(self, kernel: Any, walk: Walk, to: Any) -> None:
        spans: Any = Even(self._count, self._longest, 1, self._longest)
        if self._offsets is not None:
            most = self._most if self.is_cut else None
            spans = Listed(self._count, self._offsets.tensor, None, None, most)
        self._launch(kernel, walk, self._program, self._reduction, spans, to, self.tile)

    def reduce(self, walk: Walk, to: Result | PartialsBuffer, device: torch.device) -> None:
        if self._offsets is not None or not self.is_cut:
            self.whole(reduce.reduce_spans, walk, to)
        if not self.is_cut:
            return
        reduction = self._reduction
        tile = reduction.tile(1, self._longest, self._columns, self._widest)
        piece = PIECE_TURNS * tile.rows.value
        pieces, runs = self._pieces(piece)
        shelf = reduction.shelf(pieces.count, self._columns, device, by_segment=False)
        self._launch(reduce.reduce_spans, walk, self._program, reduction, pieces, shelf, tile)
        if reduction.kind == "sum" and reduction.type is F32:  # There may be millions of pieces.
            reduction = reduction._replace(type=F64)
        tile = reduction.tile(1, parts(self._longest, piece), self._columns, 16)
        walk = walk._replace(operands=(), links=(), order=None, limits=None)
        self._launch(reduce.merge_pieces, walk, shelf, reduction, runs, to, tile)

    def _pieces(self, piece: int) -> tuple[Any, Any]:
        """The pieces of the long segments, and for each of those the run of its pieces."""
        if self._offsets is None:
            each = parts(self._longest, piece)
            even = Even(self._count * each, self._longest, each, piece)
            return even, Even(self._count, each, 1, each)
        offsets = self._offsets.tensor.long()
        (long,) = (offsets.diff() > self._most).nonzero().T.contiguous()
        starts, stops = offsets[long], offsets[long + 1]
        runs = torch.nn.functional.pad(((stops - starts + (piece - 1)) // piece).cumsum(0), (1, 0))
        numbers = torch.arange(int(runs[-1]), device=offsets.device)
        owners = torch.searchsorted(runs[1:], numbers, right=True)
        starts = starts[owners] + (numbers - runs[owners]) * piece
        stops = torch.minimum(starts + piece, stops[owners])
        pieces = Listed(len(numbers), starts, stops, long[owners], None)
        return pieces, Listed(len(long), runs, None, long, None)

    def _launch(
        self,
        kernel: Any,
        walk: Walk,
        source: Any,
        how: ReductionJob,
        spans: Any,
        to: Any,
        tile: Tile,
    ) -> None:
        programs = parts(spans.count, tile.segments) * parts(self._columns, tile.columns)
        launch(kernel, programs, walk, source, how.reducer, spans, to, tile)


def reduce_rows(
    walker: Walker, reduction: ReductionJob, formulas: tuple[Formula, ...], out: Tensor, fill: float
) -> None:
    """Reduce the first formula over each segment. A second is the weight of a weighted mean."""
    schedule = _Schedule(walker, reduction, formulas)
    if out.numel():
        walk, (operand,) = walker.by_segment(schedule.order, walker.view(out, SEGMENT))
        to = Result(operand, bits_of(fill, F64 if out.is_floating_point() else I64))
        schedule.reduce(walk, to, out.device)


def softmax_rows(walker: Walker, x: Formula, type: Type, in_logs: bool, out: Tensor) -> None:
    ragged, reduction = walker.ragged, ReductionJob("log_softmax" if in_logs else "softmax", type)
    schedule = _Schedule(walker, reduction, (x,))
    if not out.numel():
        return
    nothing = -math.inf if in_logs else 0
    if not schedule.is_cut:
        if ragged.grouping.ignore_id is not None:
            out.fill_(nothing)
        walk, (operand,) = walker.by_segment(schedule.order, walker.view(out, POSITION))
        schedule.whole(reduce.softmax_spans, walk, operand)
        return
    shelf = reduction.shelf(ragged.segments, math.prod(ragged.kept), out.device, by_segment=True)
    schedule.reduce(walker.by_segment(schedule.order)[0], shelf, out.device)
    shape = (ragged.segments, *ragged.kept)
    peak, total = (
        walker.operand(field.view(shape).movedim(0, ragged.axis), SEGMENT) for field in shelf[:2]
    )
    is_masked = f.same(peak, -math.inf)
    if in_logs:
        share = f.where(f.same(x, peak), 0, x - peak) - f.log(total)
        share -= f.where(is_masked, math.inf, 0)
    else:
        share = f.exp_below(x, peak) * (f.where(is_masked, 0, 1) / total)
    spread_rows(walker, share, type, out, nothing)


def spread_rows(walker: Walker, formula: Formula, type: Type, out: Tensor, fill: float = 0) -> None:
    """Write a formula at each position, summed over the axes in which `out` has size 1."""
    ragged, view, room = walker.ragged, walker.view(out, POSITION), launches.TILE_ELEMENTS // 2
    summed = [axis for axis, size in enumerate(ragged.kept) if size != 1 and not view.kept[axis]]
    axes = [axis for axis in range(len(ragged.kept)) if axis not in summed] + summed
    walk, (operand,) = walker.by_position(view, axes)
    rows, columns = ragged.rows, math.prod(ragged.kept)
    if not out.numel() or not columns:
        out.zero_()
        return
    length = max(rows // max(ragged.segments, 1), 1) if ragged.grouping.kind == "even" else rows
    arguments = walk, program((formula,), type), length, operand
    terms = math.prod([ragged.kept[axis] for axis in summed]) if summed else columns
    across = power_of_two(terms, 1 if view.rows[-1:] == (1,) and not summed else min(room, 256))
    down = power_of_two(rows, room // across)
    tile = tile_of(1, down, across := power_of_two(terms, room // down))
    if not summed:
        programs = parts(rows, down) * parts(columns, across)
        launch(spread.spread_rows, programs, *arguments, bits_of(fill, type).value, tile)
        return
    type = F64 if type is F32 and terms > 128 * across else type
    programs = parts(rows, down) * (columns // terms)
    launch(spread.spread_sums, programs, *arguments, terms, lane_type(type).value, tile)
