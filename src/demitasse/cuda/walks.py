"""Laying the arrays of a ragged computation out as a kernel's operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from demitasse.cuda import orderings
from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.integers import copy_of
from demitasse.cuda.launches import Count
from demitasse.cuda.lowerings import Job
from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import counting
from demitasse.ir.primitive import Arrays
from demitasse.ir.ragged import IndexBounds, Ragged
from demitasse.ir.strides import collapse, contiguous_strides
from demitasse.jit.types import F32, I32
from demitasse.kernels import formula
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.cuda.walk import AT_POSITION, AT_SEGMENT, Axes, Link, Operand, Walk
from demitasse.kernels.formula import Formula


class View(NamedTuple):
    """A tensor's strides over the kept axes and over the rows; 0 where it is broadcast."""

    tensor: Tensor
    place: str
    kept: tuple[int, ...]
    rows: tuple[int, ...]
    bits: int = 0


def lay_out(
    views: Sequence[View], kept: Sequence[int], rows: Sequence[int]
) -> tuple[list[Operand], Axes, Axes]:
    """Operands, over as few axes of rows and of columns as they allow."""
    row_sizes, row_strides = collapse(rows, [view.rows for view in views])
    if len(rows) == 1:  # The rows of a table are not those of the walk, which may be only one.
        row_sizes, row_strides = list(rows), [list(view.rows) for view in views]
    sizes, strides = collapse(kept, [view.kept for view in views])
    operands = []
    for view, down, across in zip(views, row_strides, strides, strict=True):
        place = {POSITION: AT_POSITION, SEGMENT: AT_SEGMENT}.get(view.place)
        place = tl.constexpr(int(view.place)) if place is None else place
        steps, columns = (tuple(each) if any(each) else () for each in (down, across))
        if 0 < view.bits < 8:  # Codes must be taken out of their byte even if there is one column.
            columns = (1,)
        tensor = view.tensor
        if isinstance(tensor, Tensor) and not tensor.numel():
            tensor = tensor.new_zeros(1)  # A single number is read without a mask.
        operands.append(Operand(tensor, place, steps, columns, tl.constexpr(view.bits)))
    return operands, _axes(row_sizes), _axes(sizes)


def _axes(sizes: Sequence[int]) -> Axes:
    count = math.prod(sizes)
    type = tl.int32 if counting(2 * count) is I32 else tl.int64
    return Axes(count, tuple(sizes[1:]), tl.constexpr(type))


def _is_aligned(table: DeviceArray, size: int) -> bool:
    return not (table.tensor.data_ptr() % size or table.tensor.storage_offset() % size)


def _bytes_from(table: DeviceArray, first: int, dtype: torch.dtype | None) -> Tensor:
    trailer = table.tensor[:, first:]
    return trailer if dtype is None else trailer.view(dtype)


class Walker:
    """Collects the operands of one computation on ragged rows. All its values are checked."""

    def __init__(self, job: Job, ragged: Ragged, structure: Arrays) -> None:
        self.job, self.ragged, self._structure = job, ragged, structure[:3]
        pairs = zip(structure[3:], ragged.links, strict=True)
        self._links = [self._link(array, link) for array, link in pairs]
        self._views: list[View] = []
        self._limits: list[View] = []
        if structure[0] is not None and ragged.grouping.is_whole:
            kept = ragged.kept
            varying = 1 if ragged.grouping.kind == "padded" else len(kept)
            strides = contiguous_strides(kept[:varying], 1) + (0,) * (len(kept) - varying)
            limits = job.call(orderings.limits, ragged, structure[0])
            self._limits = [View(limits, SEGMENT, strides, (0,) * ragged.span)]

    def _link(self, array: DeviceArray, link: IndexBounds) -> Link:
        copy = self.job.call(copy_of, array, link)
        return Link(copy.values, None if link.skip is None else Count(link.bound))

    def ordering(self) -> tuple[Any, Any, Any]:
        """Offsets unless all segments have one length, any order, and the longest expected."""
        (bounds, offsets, order), ragged, call = self._structure, self.ragged, self.job.call
        if (kind := ragged.grouping.kind) == "segments":
            longest = call(orderings.longest_of, offsets, ragged.rows)
            return offsets.tensor, order and order.tensor, longest
        if kind == "ids":
            found = call(orderings.sorted_ids, bounds, ragged.id_link)
            return found.offsets, found.order, ragged.rows
        if kind in ("lengths", "offsets"):
            found = call(orderings.offsets_of, bounds, kind, ragged.rows, ragged)
            return found.values, None, found.longest
        return None, None, ragged.rows // max(ragged.segments, 1)

    def view(self, tensor: Tensor, place: str) -> View:
        strides = self.ragged.split_strides(tensor.shape, tensor.stride(), place == SEGMENT)
        return View(tensor, place, *strides)

    def aligned(self, tensor: Tensor, place: str) -> Tensor:
        """An operand of a whole reduction, with the axes that make it broadcast to the rows."""
        (_, _, kept, rows, _), axis = self.view(tensor, place), self.ragged.axis
        strides = (*kept[:axis], *rows, *kept[axis:])
        pairs = zip(self.ragged.shape, strides, strict=True)
        return tensor.as_strided([size if step else min(size, 1) for size, step in pairs], strides)

    def _add(self, view: View) -> Formula:
        self._views.append(view)
        return formula.operand(len(self._views) - 1)

    def operand(self, tensor: Tensor, place: str) -> Formula:
        return self._add(self.view(tensor, place))

    def rows(self, array: DeviceArray, place: str, packing: Packing | None = None) -> Formula:
        """The values of an array, or of quantized rows."""
        table = array.tensor
        if packing is None:
            return self.operand(table, place)
        size, start = packing.trailer.size, packing.code_bytes
        codes = self._add(View(table, place, (1,), table.stride()[:1], packing.bits))
        stride, bits = table.stride()[0], 8 * size
        is_regular = stride % size == 0 and start % size == 0 and table.numel()
        if is_regular and self.job.holds(_is_aligned, array, size):
            stride, bits = stride // size, 0
        dtype = None if bits else torch.float32 if packing.trailer is F32 else torch.float16
        trailers = [self.job.view(_bytes_from, array, x, dtype) for x in (start, start + size)]
        scale, low = (self._add(View(x, place, (0,), (stride,), bits)) for x in trailers)
        return codes * scale + low

    @property
    def is_packed(self) -> bool:
        return any(view.bits for view in self._views)

    @property
    def runs_along_rows(self) -> bool:
        """Whether neighbouring rows of the first operand are neighbours in memory."""
        return not self._links and bool(self._views) and self._views[0].rows[-1:] == (1,)

    def by_segment(self, order: Tensor | None, *outputs: View) -> tuple[Walk, list[Operand]]:
        return self._walk(self._views, self._links, order, outputs, range(len(self.ragged.kept)))

    def by_position(self, out: View, axes: Sequence[int]) -> tuple[Walk, list[Operand]]:
        """With the kept axes in the given order. Segments of unequal lengths become a link."""
        ragged, (bounds, offsets, _), call = self.ragged, self._structure, self.job.call
        views, links = self._views, list(self._links)
        if bounds is not None and ragged.grouping.kind in ("ids", "segments"):
            links.append(self._link(bounds, ragged.id_link))
        elif ragged.grouping.kind in ("lengths", "offsets", "segments"):
            if offsets is None:
                offsets = call(orderings.ordering, ragged, bounds, None, None).offsets
            if any(view.place == SEGMENT for view in views):
                links.append(Link(call(orderings.labels, offsets, ragged.rows), None))
        if len(links) > len(self._links):
            linked = str(len(self._links))
            views = [v._replace(place=linked) if v.place == SEGMENT else v for v in views]
        return self._walk(views, links, None, [out], axes)

    def _walk(
        self,
        views: list[View],
        links: list[Link],
        order: Any,
        outputs: Any,
        axes: Sequence[int],
    ) -> tuple[Walk, list[Operand]]:
        everything = [
            view._replace(kept=tuple([view.kept[axis] for axis in axes]))
            for view in [*views, *self._limits, *outputs]
        ]
        kept = [self.ragged.kept[axis] for axis in axes]
        operands, rows, columns = lay_out(everything, kept, self.ragged.row_shape)
        inputs, others = tuple(operands[: len(views)]), operands[len(views) :]
        limits = others.pop(0) if self._limits else None
        rows = rows._replace(count=Count(rows.count))
        return Walk(inputs, tuple(links), rows, columns, limits, order), others
