"""The choice of tiles and launches for reducing and spreading ragged rows.

Tiles hardly follow the numbers of rows and segments, so that a stream of graphs needs few variants.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from demitasse.cuda import launches
from demitasse.cuda.launches import Count, parts, power_of_two, tile_of
from demitasse.cuda.lowerings import Job
from demitasse.cuda.walks import Walker
from demitasse.jit.sizes import terms_of
from demitasse.jit.types import F32, F64, I64, Type
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.cuda import reduce, spread
from demitasse.kernels.cuda.evaluate import bits_of, lane_type, program
from demitasse.kernels.cuda.reduce import Even, Listed, PartialsBuffer, Probed, Result, Shares
from demitasse.kernels.cuda.reducers import Reducer
from demitasse.kernels.cuda.walk import Tile, Walk
from demitasse.kernels.formula import Formula
from demitasse.primitives.segments.softmax import Softmax

#: A tile goes on until its longest span ends. One that would take more turns than this is cut.
MOST_TURNS = 32
#: The turns that a piece of an even segment takes.
PIECE_TURNS = 16
#: Segments that are longer on average get tiles with more rows.
_LONG = 64

#: For each reduction, its kind of summary and what is made of that.
_WAYS = {
    **{name: ("sum", name) for name in ("mean", "weighted", "count")},
    **{name: (name, "value") for name in ("sum", "max", "min")},
    **{f"arg{name}": (name, "position") for name in ("max", "min")},
    **{name: ("logs", name) for name in ("logsumexp", "logmeanexp", "softmax", "log_softmax")},
    **{name: ("spread", name) for name in ("var", "std")},
    "prod": ("product", "value"),
}
#: The others need only know that a segment has rows.
_COUNTING = "mean", "count", "logmeanexp", "var", "std"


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
        down = min(room // across, most)
        if spans > 1 or columns > across:  # Or else only rows can fill the tile.
            down = power_of_two(rows, down)
        if spans <= 1:
            return tile_of(1, down, room // down if columns > across else across)
        across = power_of_two(columns, room // down) if across == 1 else across
        return tile_of(room // (down * across), down, across)

    def shelf(self, job: Job, size: int, counts: bool) -> PartialsBuffer:
        dtypes = getattr(torch, self.type.name), self.extras, torch.int64 if counts else None
        return PartialsBuffer(*[dtype and job.scratch(size, dtype) for dtype in dtypes])


class _Schedule:
    """The spans of one reduction: whole segments, and the pieces of those that are too long."""

    def __init__(
        self, walker: Walker, reduction: ReductionJob, formulas: tuple[Formula, ...]
    ) -> None:
        ragged, self._job, self._reduction = walker.ragged, walker.job, reduction
        self._program = program(formulas, reduction.type)
        self._offsets, self.order, self._longest = walker.ordering()
        self._rows, self._count, self._columns = (
            ragged.rows,
            ragged.segments,
            math.prod(ragged.kept),
        )
        self._widest = 1 if walker.runs_along_rows and self.order is None else 128
        # Short turns waste few lanes at a segment's end, but narrow rows need their neighbours.
        is_narrow = self._widest == 1 or self._columns < 8
        if self._offsets is None:
            rows = self._longest if is_narrow else parts(self._longest, 4)
        elif self._rows > _LONG * self._count:
            rows = 128 if is_narrow else 16
        else:
            rows = 8 if is_narrow else 4
        # Without vector loads, each lane needs an address of its own.
        is_heavy = walker.is_packed or (self._columns < 4 and self._offsets is not None)
        self.tile = reduction.tile(self._count, rows, self._columns, self._widest, is_heavy)
        self._most: int = MOST_TURNS * max(self.tile.rows.value, 4)

    def _length(self, rows: int) -> Any:
        """Only the lines of a matrix gain by knowing that it is a multiple of 16."""
        return rows if self._widest == 1 and self._columns * self._count > 1 else Count(rows)

    def run(self, walk: Walk, to: Result | Shares) -> None:
        for is_cut in self._job.cases(self._longest > self._most):
            if self._offsets is not None or not is_cut:
                self._whole(walk, to, is_cut)
            if is_cut:
                self._in_pieces(walk, to)

    def _whole(self, walk: Walk, to: Result | Shares, is_cut: bool) -> None:
        spans: Any
        if self._offsets is None:
            length = self._length(self._longest)
            spans = Even(Count(self._count), length, 1, length)
        else:
            most = Count(self._most if is_cut else self._rows)
            spans = Listed(Count(self._count), self._offsets, most)
        kernel = reduce.softmax_spans if type(to) is Shares else reduce.reduce_spans
        self._launch(kernel, walk, self._program, self._reduction, spans, [to], self.tile)

    def _in_pieces(self, walk: Walk, to: Result | Shares) -> None:
        reduction, (pieces, runs), source = self._reduction, self._pieces(), self._program
        may_be_empty = walk.limits is not None or any(link.skip for link in walk.links)
        counts = may_be_empty or reduction.name in _COUNTING
        shelf = reduction.shelf(self._job, pieces.count.value * self._columns, counts)
        self._launch(reduce.reduce_spans, walk, source, reduction, pieces, [shelf], self.tile)
        if reduction.kind == "sum" and reduction.type is F32:  # There may be millions of pieces.
            reduction = reduction._replace(type=F64)
        tile, merged = (
            reduction.tile(1, 128, self._columns, 16),
            shelf if type(to) is Shares else to,
        )
        bare = walk._replace(operands=(), links=(), order=None, limits=None)
        self._launch(reduce.merge_pieces, bare, shelf, reduction, runs, [merged], tile)
        if type(to) is Shares:
            kernel = reduce.softmax_pieces
            self._launch(kernel, walk, source, reduction, pieces, [to, shelf], self.tile)

    def _pieces(self) -> tuple[Any, Any]:
        """The pieces of the long segments, and what tells the run of each segment's pieces."""
        if self._offsets is not None:
            count = Count(parts(self._rows, self._most))
            probes = Probed(count, self._offsets, Count(self._count), self._most)
            return probes, probes
        piece = PIECE_TURNS * self.tile.rows.value
        each = Count(parts(self._longest, piece))
        pieces = Even(Count(self._count * each.value), self._length(self._longest), each, piece)
        return pieces, Even(Count(self._count), each, 1, each)

    def _launch(
        self,
        kernel: Any,
        walk: Walk,
        source: Any,
        how: ReductionJob,
        spans: Any,
        rest: list[Any],
        tile: Tile,
    ) -> None:
        is_search = kernel is reduce.merge_pieces and type(spans) is Probed
        programs = parts(spans.count.value, reduce.PROBES if is_search else tile.segments)
        if self._widest == 1:  # Vectors lie along the rows.
            walk = walk._replace(columns=walk.columns._replace(count=Count(self._columns)))
        programs *= parts(self._columns, tile.columns)
        self._job.launch(kernel, programs, walk, source, how.reducer, spans, *rest, tile)


def reduce_rows(
    walker: Walker, reduction: ReductionJob, formulas: tuple[Formula, ...], out: Tensor, fill: float
) -> None:
    """Reduce the first formula over each segment. A second is the weight of a weighted mean."""
    schedule = _Schedule(walker, reduction, formulas)
    if out.numel():
        walk, (operand,) = walker.by_segment(schedule.order, walker.view(out, SEGMENT))
        to = Result(operand, bits_of(fill, F64 if out.is_floating_point() else I64))
        schedule.run(walk, to)


def softmax_rows(walker: Walker, x: Formula, type: Type, op: Softmax, out: Tensor) -> None:
    schedule = _Schedule(walker, ReductionJob("log_softmax" if op.log else "softmax", type), (x,))
    if out.numel():
        if walker.ragged.grouping.ignore_id is not None:
            walker.job.call(Tensor.fill_, out, -math.inf if op.log else 0)
        walk, (operand,) = walker.by_segment(schedule.order, walker.view(out, POSITION))
        schedule.run(walk, Shares(operand, tl.constexpr(op.masks), tl.constexpr(op.limits)))


def spread_rows(walker: Walker, formula: Formula, type: Type, out: Tensor) -> None:
    """Write a formula at each position, summed over the axes in which `out` has size 1."""
    ragged, view, room = walker.ragged, walker.view(out, POSITION), launches.TILE_ELEMENTS // 2
    summed = [axis for axis, size in enumerate(ragged.kept) if size != 1 and not view.kept[axis]]
    axes = [axis for axis in range(len(ragged.kept)) if axis not in summed] + summed
    walk, (operand,) = walker.by_position(view, axes)
    rows, columns, job = ragged.rows, math.prod(ragged.kept), walker.job
    if not out.numel() or not columns:
        job.call(Tensor.zero_, out)
        return
    length = max(rows // max(ragged.segments, 1), 1) if ragged.grouping.kind == "even" else rows
    terms = math.prod([ragged.kept[axis] for axis in summed]) if summed else columns
    if ragged.span or summed:
        across = power_of_two(terms, 1 if view.rows[-1:] == (1,) and not summed else min(room, 256))
        down = power_of_two(rows, room // across) if terms > across else room // across
        across = power_of_two(terms, room // down)
    else:  # All elements are columns. No sum depends on how they are shared among threads.
        down, across = 1, room
        if any(factor % 16 for _, factor in terms_of(columns)):
            walk = walk._replace(columns=walk.columns._replace(count=Count(columns)))
    tile = tile_of(1, down, across)
    arguments = walk, program((formula,), type), Count(length), operand
    if not summed:
        programs = parts(rows, down) * parts(columns, across)
        job.launch(spread.spread_rows, programs, *arguments, tile)
        return
    type = F64 if type is F32 and terms > 128 * across else type
    programs = parts(rows, down) * (columns // terms)
    job.launch(spread.spread_sums, programs, *arguments, terms, lane_type(type).value, tile)
