"""Laying the arrays of a ragged computation out as a kernel's operands."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import counting
from demitasse.ir.primitive import Arrays
from demitasse.ir.ragged import Ragged
from demitasse.ir.strides import collapse, contiguous_strides
from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import all_positive, exceeds, is_open, maximum, pin
from demitasse.jit.target import Target
from demitasse.jit.types import F32, F64, Type
from demitasse.jit.values import known
from demitasse.kernels import formula
from demitasse.kernels.cpu.operands import (
    POSITION,
    SEGMENT,
    Codes,
    Fixed,
    Heads,
    Operand,
    Space,
    Stride,
    Tile,
)
from demitasse.kernels.cpu.tasks import Offsets
from demitasse.kernels.cpu.walk import Walk, distances
from demitasse.kernels.formula import Formula
from demitasse.plans.integers import Linked
from demitasse.plans.layout import any_tile, is_multiple, rows_ahead, stride_kind, tile_across
from demitasse.plans.plan import Explanation, Plan, Tensor
from demitasse.plans.segments import bounds, radix

#: Costly work takes two vectors of rows at a time, in segments of so many vectors or more.
LONG = 8
#: A formula of one run of up to so many vectors would gain nothing from a kernel for its length.
SHORT = 128
#: The most heads, and the most columns in each, that a kernel is compiled for.
_MOST_HEADS, _WIDEST_HEAD = 32, 128


class View(NamedTuple):
    """An array's strides over the kept axes and over the rows of a `Ragged`; 0 if broadcast."""

    buffer: Buffer
    place: str
    kept: tuple[int, ...]
    rows: tuple[int, ...]
    #: The bytes that its rows are spread over, if it is worth prefetching from.
    extent: int | None = None
    codes: Codes | None = None
    #: It is a part of quantized rows, all of which have one stride.
    is_packed: bool = False


class Ordering(NamedTuple):
    offsets: Offsets
    order: Buffer | None = None


class Layout(NamedTuple):
    walk: Walk
    outputs: list[Operand]
    #: The sizes of the last batch axes, those over which the first output is broadcast.
    summed: tuple[int, ...]


class Walker:
    """Collects the operands of one computation on ragged rows, and lays them out for a kernel."""

    def __init__(self, plan: Plan, ragged: Ragged, structure: Arrays) -> None:
        self.plan, self.ragged = plan, ragged
        self._bounds, self._offsets, self._order, *lookups = structure
        self.position_type = counting(ragged.rows)
        self.links = [
            Linked.of(plan, link, tensor, str(number))
            for number, (link, tensor) in enumerate(zip(ragged.links, lookups, strict=True))
        ]
        self._views: list[View] = []
        self.ids: Linked | None = None
        self._limits: list[View] = []
        if self._bounds is not None and ragged.grouping.kind in ("ids", "segments"):
            self.ids = Linked.of(plan, ragged.id_link, self._bounds, "ids")
        elif self._bounds is not None and ragged.grouping.is_whole:
            limits, kept = bounds.limits_of(plan, ragged, self._bounds), ragged.kept
            varying = 1 if ragged.grouping.kind == "padded" else len(kept)
            strides = contiguous_strides(kept[:varying], limits.type.size)
            self._limits = [View(limits, SEGMENT, strides + (0,) * (len(kept) - varying), (0,))]

    # Operands

    def view(self, tensor: Tensor, place: str) -> View:
        kept, rows = self.ragged.split_strides(tensor.shape, tensor.strides, place == SEGMENT)
        has_no_rows = place == SEGMENT and self.ragged.grouping.is_whole
        extent = None if has_no_rows else tensor.size * tensor.dtype.itemsize
        return View(tensor.buffer, place, kept, rows, extent)

    def _add(self, view: View) -> Formula:
        self._views.append(view)
        return formula.operand(len(self._views) - 1)

    def operand(self, tensor: Tensor, place: str) -> Formula:
        return self._add(self.view(tensor, place))

    def packed(self, table: Tensor, place: str, packing: Packing) -> list[Formula]:
        """The codes, the scale and the minimum of quantized rows."""
        rows, type = table.strides[:1], packing.trailer
        codes = Codes(
            packing.bits, aligned=packing.width * packing.bits % 8 == 0 and packing.width >= 8
        )
        trailer = table.buffer.bytes_on(packing.code_bytes).cast(type)
        return [
            self._add(View(table.buffer, place, (1,), rows, table.size, codes, True)),
            self._add(View(trailer, place, (0,), rows, is_packed=True)),
            self._add(View(trailer.bytes_on(type.size), place, (0,), rows, is_packed=True)),
        ]

    @property
    def is_elementwise(self) -> bool:
        """No operand depends on which axis counts as the rows."""
        is_plain = not (self.ragged.span or self.links or self._limits or self.ids)
        return is_plain and all(view.place == POSITION for view in self._views)

    # The order of the rows

    @property
    def must_sort(self) -> bool:
        return self.ragged.grouping.kind == "ids"

    def given_ordering(self) -> Ordering:
        offsets = bounds.offsets_of(self.plan, self.ragged, self._bounds, self._offsets)
        return Ordering(offsets, None if self._order is None else self._order.buffer)

    def orderings(self, unless_unsorted: bool = False) -> Iterator[Ordering | None]:
        """Each way that the rows may turn out to be ordered, while its launches are gated.

        With `unless_unsorted`, unsorted ids are left as they are, and give None.
        """
        plan, count = self.plan, self.ragged.segments
        if self.ids is None or not self.must_sort:
            yield self.given_ordering()
            return
        table = plan.scratch(self.position_type, count + 1)
        unsorted = bounds.try_as_sorted(plan, self.ids, table)
        with plan.when(unsorted, is_set=False):
            yield Ordering(Offsets(count, table))
        with plan.when(unsorted):
            if unless_unsorted:
                yield None
            else:
                yield Ordering(
                    Offsets(count, table), radix.sort_into_segments(plan, self.ids, table)
                )

    def check_only(self) -> None:
        """Check every value, for a computation with nothing to compute."""
        if self.ids is not None:
            self.ids.check(self.plan)
        else:
            self.given_ordering()
        self.check_links()

    def check_links(self) -> None:
        for linked in self.links:
            linked.check(self.plan)

    @property
    def faults(self) -> list[Explanation]:
        return [linked.fault for linked in (*self.links, self.ids) if linked is not None]

    # Layout

    def layout(
        self,
        ordering: Ordering | None,
        outputs: Sequence[View],
        type: Type,
        *,
        costly: bool,
        columns: Literal["tiles", "tiles or rows", "one by one"] = "tiles",
        most_parts: int = 0,
    ) -> Layout:
        """Choose the batch axes, the columns and the tile.

        Without an ordering, the walk goes over all positions and looks their ids up.
        """
        ragged, target = self.ragged, self.plan.target
        views = [*self._views, *self._limits, *outputs]
        lookups = [linked.lookup for linked in self.links]
        if ordering is None and self.ids is not None:
            lookups.append(self.ids.lookup)
            views[: len(self._views)] = [
                view._replace(place="ids") if view.place == SEGMENT else view
                for view in self._views
            ]
        offsets, order = ordering or Ordering(Offsets(1, None, ragged.rows))

        sizes, kept = collapse(ragged.kept, [view.kept for view in views])
        is_tiled, lanes = columns != "one by one", target.lanes(type)
        has_columns = is_tiled and math.prod(ragged.shape[ragged.axis + ragged.span :]) > 1
        heads, narrow = None, list[int]()
        if has_columns and columns == "tiles" and len(sizes) > 1 and not ragged.grouping.is_whole:
            is_indirect = order is not None or bool(lookups)
            most = most_parts or _most_parts(target, is_indirect, costly)
            heads, narrow = _heads(target, type, most, sizes, kept, views, len(outputs))
        width = sizes.pop() if has_columns else 1
        steps = [strides.pop() if has_columns else 0 for strides in kept]
        first_output = kept[len(views) - len(outputs)]
        axes = sorted(range(len(sizes)), key=lambda axis: first_output[axis] == 0)
        summed = tuple([sizes[axis] for axis in axes if first_output[axis] == 0])
        sums_columns = has_columns and steps[len(views) - len(outputs)] == 0
        row_sizes, rows = self._row_axes(views)
        positions = ragged.rows
        is_ragged = is_open(width) and not is_multiple(width, lanes)
        if columns == "tiles or rows" and not (sizes or is_open(width)):
            is_ragged = width <= SHORT * lanes
        if columns == "tiles or rows" and is_ragged and not (summed or sums_columns):
            # A last vector of rows is masked, so one kernel serves every width.
            positions, row_sizes, rows = width, [width], [[step] for step in steps]
            offsets, width, steps = Offsets(1, None, width), 1, [0] * len(steps)

        indirect = order is not None or bool(lookups)
        is_packed = any(view.is_packed for view in views)
        if width == 1 and not is_packed and (not is_tiled or not indirect or costly):
            length = known(offsets.length)
            is_long = offsets.table is None and (is_open(length) or length >= LONG * lanes)
            is_short = indirect or (costly and not is_long)
            tile = Tile(lanes, 1 if is_short else 2, along=True)
        else:
            strided = any(
                step not in (0, view.buffer.type.size)
                for view, step in zip(views, steps, strict=True)
            )
            most = 1 if strided else _most_parts(target, indirect, costly)
            choose = tile_across if sums_columns else any_tile
            tile = choose(target, type, width, most_parts or most)

        def extent(view: View, rows: Sequence[int]) -> int | None:
            # The hardware follows a stream by itself, unless other work keeps interrupting it.
            is_stream = view.place == POSITION and order is None and tile.single
            is_interrupted = not tile.along and (costly or indirect)
            is_interrupted &= rows[-1] != view.buffer.type.size  # As weights are.
            if view.place == SEGMENT or (is_stream and not is_interrupted):
                return None
            return view.extent if any(rows) else None

        def row_stride(stride: int, view: View) -> Stride:
            if stride == view.buffer.type.size:
                return "next"
            if stride == 0 and tile.along:
                return "same"
            is_one_tile = not is_open(stride) and stride == tile.form.size * view.buffer.type.size
            return Fixed(pin(stride)) if is_one_tile or view.is_packed else stride

        operands = [
            Operand(
                view.buffer,
                view.place,
                tuple([strides[axis] for axis in axes]),
                tuple([row_stride(stride, view) for stride in row_strides]),
                stride_kind(step, view.buffer),
                view.codes,
                extent(view, row_strides) if number < len(self._views) else None,
                heads if number in narrow else None,
            )
            for number, (view, strides, row_strides, step) in enumerate(
                zip(views, kept, rows, steps, strict=True)
            )
        ]
        space = Space(tuple([sizes[axis] for axis in axes]), tuple(row_sizes), width, tile)
        inputs, others = operands[: len(self._views)], operands[len(self._views) :]
        limits = others.pop(0) if self._limits else None
        row_bytes = tile.form.size * (1 if is_packed else type.size)
        fetched = [operand for operand in inputs if operand.extent is not None]
        scattered = order is not None or any(operand.place != POSITION for operand in fetched)
        near, far = (rows_ahead(target, tile, row_bytes, far, scattered) for far in (False, True))
        largest = maximum(0, *[known(o.extent) for o in fetched if o.extent is not None])
        ahead = near + (far - near) * exceeds(largest, distances(target)[1])
        walk = Walk(space, tuple(inputs), offsets, order, tuple(lookups), limits, positions, ahead)
        return Layout(walk, others, summed)

    def _row_axes(self, views: Sequence[View]) -> tuple[list[int], list[list[int]]]:
        if self.ragged.span == 1:
            return [self.ragged.rows], [list(view.rows) for view in views]
        sizes, strides = collapse(self.ragged.row_shape, [view.rows for view in views])
        return (sizes, strides) if sizes and self.ragged.rows else ([1], [[0]] * len(views))


def _most_parts(target: Target, is_indirect: bool, is_costly: bool) -> int:
    """A stream is read in whole rows, even if the totals then spill to the cache."""
    if is_costly:
        return target.registers // 4
    return target.registers // 2 if is_indirect else 1024 // target.vector_bytes


def _heads(
    target: Target,
    type: Type,
    most_parts: int,
    sizes: list[int],
    kept: list[list[int]],
    views: Sequence[View],
    outputs: int,
) -> tuple[Heads | None, list[int]]:
    """Merge the last two axes, if all that parts them is arrays with one element for each head.

    Each row is then visited once, and not once for each head. Also gives those arrays' numbers.
    """
    if not all_positive(_MOST_HEADS + 1 - sizes[-2], _WIDEST_HEAD + 1 - sizes[-1], *sizes[-2:]):
        return None, []
    narrow = []
    for number, (view, (*_, outer, inner)) in enumerate(zip(views, kept, strict=True)):
        each = view.buffer.type
        if inner == 0 and outer == each.size and each in (F32, F64):
            narrow.append(number)
        elif inner not in (0, each.size) or outer != inner * sizes[-1]:
            return None, []
    count, size = map(pin, sizes[-2:])
    tile = any_tile(target, type, count * size, most_parts)
    are_whole = tile.exact and tile.form.size % size == 0
    if narrow[-1] >= len(views) - outputs:
        fits = are_whole and max(size, tile.lanes) % min(size, tile.lanes) == 0
    else:
        fits = tile.single or are_whole or (tile.exact and size % tile.form.size == 0)
    if not fits or any(kept[n][-2] == 0 for n in range(-outputs, 0)):
        return None, []
    sizes[-2:] = [count * size]
    for number, strides in enumerate(kept):
        strides[-2:] = [strides[-2 if number in narrow else -1]]
    return Heads(count, size), narrow
