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
from demitasse.cuda.integers import checked
from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import counting
from demitasse.ir.primitive import Arrays
from demitasse.ir.ragged import Ragged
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
        # A single number is read without a mask, so must be there.
        tensor = view.tensor if view.tensor.numel() else view.tensor.new_zeros(1)
        operands.append(Operand(tensor, place, steps, columns, tl.constexpr(view.bits)))
    return operands, _axes(row_sizes), _axes(sizes)


def _axes(sizes: Sequence[int]) -> Axes:
    count = math.prod(sizes)
    type = tl.int32 if counting(2 * count) is I32 else tl.int64
    return Axes(count, tuple(sizes[1:]), tl.constexpr(type))


class Walker:
    """Collects the operands of one computation on ragged rows. All its values are checked."""

    def __init__(self, ragged: Ragged, structure: Arrays) -> None:
        self.ragged, self._structure = ragged, structure[:3]
        self._links = [
            Link(checked(array, link), link.skip)
            for link, array in zip(ragged.links, structure[3:], strict=True)
        ]
        self._views: list[View] = []
        self._limits: list[View] = []
        if structure[0] is not None and ragged.grouping.is_whole:
            kept = ragged.kept
            varying = 1 if ragged.grouping.kind == "padded" else len(kept)
            strides = contiguous_strides(kept[:varying], 1) + (0,) * (len(kept) - varying)
            limits = orderings.limits(ragged, structure[0])
            self._limits = [View(limits, SEGMENT, strides, (0,) * ragged.span)]

    def ordering(self) -> orderings.Ordering:
        return orderings.ordering(self.ragged, *self._structure)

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
        trailer, bits = table[:, start:], 8 * size
        places = trailer.stride(0), trailer.storage_offset(), trailer.data_ptr()
        if len(table) and not any(each % size for each in places):
            trailer = trailer.view(torch.float32 if packing.trailer is F32 else torch.float16)
            size, bits = 1, 0
        scale, low = (
            self._add(View(trailer[:, first:], place, (0,), trailer.stride()[:1], bits))
            for first in (0, size)
        )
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
        ragged, (bounds, *_) = self.ragged, self._structure
        views, links = self._views, list(self._links)
        if bounds is not None and ragged.grouping.kind in ("ids", "segments"):
            links.append(Link(checked(bounds, ragged.id_link), ragged.id_link.skip))
        elif (offsets := self.ordering().offsets) and any(v.place == SEGMENT for v in views):
            links.append(Link(orderings.labels(offsets, ragged.rows), None))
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
        return Walk(inputs, tuple(links), rows, columns, limits, order), others
