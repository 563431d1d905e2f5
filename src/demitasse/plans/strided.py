"""Arrays whose axes have names, and plans that copy them between layouts.

Dense and windowed operators describe every array by its stride for each *label*, and keep the
sizes of the labels in one mapping. A layout is then only a choice of strides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from demitasse.ir.geometry import Interval, Labels
from demitasse.ir.strides import collapse, contiguous_strides
from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import exceeds, is_open, maximum, minimum, pin
from demitasse.jit.types import F32, I64, UNSIGNED, Type
from demitasse.kernels.cpu import copy as kernels
from demitasse.kernels.cpu.operands import POSITION, Operand, Space, Tile
from demitasse.kernels.cpu.tasks import Grid, Partition
from demitasse.plans.layout import grid_for, stride_kind, tile_across
from demitasse.plans.plan import TASK_ELEMENTS, Move, Plan, Prepack, Tensor

Sizes: TypeAlias = Mapping[str, int]


class Strided(NamedTuple):
    buffer: Buffer
    #: In bytes. The array is the same all along any other label.
    strides: Mapping[str, int]

    @classmethod
    def of(cls, tensor: Tensor, labels: Labels, sizes: Sizes) -> Strided:
        strides: dict[str, int] = {}
        for axis, stride in zip(labels, tensor.strides, strict=True):
            parts = [axis] if isinstance(axis, str) else axis
            steps = contiguous_strides([sizes[part] for part in parts], stride)
            strides.update(zip(parts, steps, strict=True))
        return cls(tensor.buffer, strides)

    @classmethod
    def broadcast(cls, tensor: Tensor, labels: Labels, sizes: Sizes) -> Strided:
        """As `of`, without the labels of axes along which the tensor does not change."""
        varies = [
            step != 0 and n != 1 for n, step in zip(tensor.shape, tensor.strides, strict=True)
        ]
        fewer = tensor._replace(strides=tuple(itertools.compress(tensor.strides, varies)))
        return cls.of(fewer, list(itertools.compress(labels, varies)), sizes)

    @classmethod
    def scratch(cls, plan: Plan, type: Type, order: Sequence[str], sizes: Sizes) -> Strided:
        shape = [sizes[label] for label in order]
        strides = dict(zip(order, contiguous_strides(shape, type.size), strict=True))
        return cls(plan.scratch(type, math.prod(shape)), strides)

    @classmethod
    def zeros(cls, plan: Plan) -> Strided:
        return cls(plan.constant(I64, [0]), {})

    def stride(self, label: str) -> int:
        return self.strides.get(label, 0)

    def at(self, starts: Mapping[str, int]) -> Strided:
        """The same array from another corner, which may lie outside it."""
        offset = sum(start * self.stride(label) for label, start in starts.items())
        return self._replace(buffer=self.buffer.bytes_on(offset))

    def only(self, labels: Sequence[str]) -> Strided:
        return self._replace(strides={k: v for k, v in self.strides.items() if k in set(labels)})

    def without(self, labels: Sequence[str]) -> Strided:
        return self.only([label for label in self.strides if label not in labels])

    def renamed(self, names: Mapping[str, str]) -> Strided:
        return self._replace(strides={names.get(k, k): v for k, v in self.strides.items()})

    def also(self, strides: Mapping[str, int]) -> Strided:
        return self._replace(strides={**self.strides, **strides})

    def order(self, last: str | None = None) -> list[str]:
        """Its labels from the outermost in memory to the innermost, but for one to come last."""
        labels = [label for label in self.strides if label != last]
        labels.sort(key=lambda label: -abs(self.strides[label]))
        return labels + [label for label in self.strides if label == last]

    def holds(self, type: Type) -> bool:
        return self.buffer.type is type and not self.buffer.swapped

    def is_consecutive(self, label: str, sizes: Sizes) -> bool:
        return self.stride(label) == self.buffer.type.size or sizes[label] == 1


def merged(
    labels: Sequence[str], sizes: Sizes, *arrays: Strided
) -> tuple[list[int], list[list[int]]]:
    """As few axes as go over some labels, in that order: their sizes, and each array's strides."""
    strides = [[array.stride(label) for label in labels] for array in arrays]
    return collapse([sizes[label] for label in labels], strides)


class _Axis(NamedTuple):
    size: int
    source: int
    target: int
    #: Nothing is chosen by its size, which may even be 0.
    is_loose: bool = False


def _merged_axes(sizes: Sizes, source: Strided, target: Strided, loose: str | None) -> list[_Axis]:
    axes: list[_Axis] = []
    for label in target.order():
        is_loose = label == loose or is_open(sizes[label])
        axis = _Axis(sizes[label], source.stride(label), target.stride(label), is_loose)
        if not is_loose and axis.size == 1:
            continue
        gaps = [last[side] - axis[side] * axis.size for last in axes[-1:] for side in (2, 1)]
        if gaps and not any(is_open(gap) or gap for gap in gaps):
            last = axes.pop()
            axis = axis._replace(size=last.size * axis.size, is_loose=is_loose or last.is_loose)
        axes.append(axis)
    return axes


def _move(sizes: Sizes, source: Strided, target: Strided) -> Move:
    def side(x: Strided) -> tuple[int, tuple[int, ...]]:
        return pin(x.buffer.offset), tuple([pin(x.stride(label)) for label in target.strides])

    shape = tuple([pin(sizes[label]) for label in target.strides])
    return Move(shape, (source.buffer.type, target.buffer.type), side(source), side(target))


def copy(
    plan: Plan, sizes: Sizes, source: Strided, target: Strided, loose: str | None = None
) -> None:
    """Fill `target` along all its labels, converting the type.

    One kernel serves all sizes of the label `loose`, and of those that are open.
    """
    if any(sizes[x] == 0 for x in target.strides if x != loose and not is_open(sizes[x])):
        return
    axes, a, b = _merged_axes(sizes, source, target, loose), source.buffer, target.buffer
    is_exact = not a.swapped and (a.type is b.type or (a.type.is_half and b.type is F32))
    if is_exact and isinstance(plan, Prepack) and plan.slot_of(a) == plan.source:
        plan.moves += [x for x in [_move(sizes, source, target)] if all(x.shape)]
    if a.type is b.type:  # As bits, so that halves need no rounding.
        a, b = a.cast(UNSIGNED[a.type.size]), b.cast(UNSIGNED[a.type.size])
    single = _Axis(1, a.type.size, b.type.size)
    column = axes.pop() if axes else single
    if column.target == b.type.size and column.source not in (0, a.type.size):
        for number, axis in enumerate(axes):
            if axis.source == a.type.size:
                _copy_across(plan, axes[:number] + axes[number + 1 :], axis, column, a, b)
                return
    widest = max(a.type, b.type, key=lambda type: 4 if type.is_half else type.size)
    lanes = plan.target.lanes(widest)
    if not axes and column.source:  # One short run would gain nothing from a kernel of its own.
        column = column._replace(is_loose=column.is_loose or column.size <= 16 * lanes)
    row = axes.pop() if axes else single
    is_strided = column[1:3] not in (single[1:3], (0, b.type.size))
    parts = 1 if column.is_loose else 4
    if is_strided:
        tile = Tile(_lanes_for(column, min(lanes, 16)), 1, False, False)
    elif column.is_loose or column.size > 16 * lanes:
        tile = Tile(lanes, parts, False, False)
    else:
        tile = tile_across(plan.target, widest, column.size, parts)
    space = Space(tuple([axis.size for axis in axes]), (row.size,), column.size, tile)
    grid, operands = grid_for(space, row.size), _operands(axes, row, column, a, b)
    plan.launch(kernels.copy_rows, grid.size, space, grid, *operands, column.is_loose)


def _lanes_for(axis: _Axis, most: int) -> int:
    return most if axis.is_loose else pin(minimum(most, 1 << axis.size.bit_length() - 1))


def _operands(axes: Sequence[_Axis], row: _Axis, column: _Axis, *buffers: Buffer) -> list[Operand]:
    return [
        Operand(
            buffer,
            POSITION,
            tuple([axis[side] for axis in axes]),
            (row[side],),
            stride_kind(column[side], buffer),
        )
        for side, buffer in enumerate(buffers, 1)
    ]


def _copy_across(
    plan: Plan, axes: list[_Axis], row: _Axis, column: _Axis, a: Buffer, b: Buffer
) -> None:
    most, carries = plan.target.vector_bytes // max(a.type.size, b.type.size, 4), []
    # A short axis would waste lanes, so it is joined by those that continue it in the source.
    end = row.size * row.target
    while not row.is_loose and row.size < min(4 * most, kernels.LONGEST_PERIOD):
        found = [n for n, axis in enumerate(axes) if axis.source == row.size * row.source]
        if not found or row.size * axes[found[0]].size > kernels.MOST_JOINED:
            break
        axis = axes.pop(found[0])
        carries.append(kernels.Carry.of(row.size, axis.target - end))
        row = row._replace(size=row.size * axis.size, is_loose=axis.is_loose)
        end = axis.size * axis.target
    lanes = _lanes_for(row, most)
    # Such as the colours of a picture.
    is_dense = not (carries or column.is_loose or is_open(row.target)) and column.size <= 4
    is_dense = is_dense and row.target == column.size * b.type.size
    block = Tile(lanes, pin(column.size) if is_dense else _lanes_for(column, lanes))
    tile = Tile(block.parts, 1, single=False, exact=False)
    space = Space(tuple([axis.size for axis in axes]), (row.size,), column.size, tile)
    # A strip of columns is narrow enough for its lines of the source to stay in cache.
    strip = minimum(maximum(column.size, 1), 128)
    bands = Partition.of(-(-row.size // lanes), TASK_ELEMENTS // (strip * lanes))
    items = math.prod(axis.size for axis in axes)
    grid = Grid(
        bands,
        Partition.of(items, TASK_ELEMENTS // maximum(strip * row.size, 1)),
        Partition.of(-(-column.size // block.parts), -(-strip // block.parts)),
    )
    operands, is_loose = _operands(axes, row, column, a, b), row.is_loose or column.is_loose
    how = block, tuple(carries), is_loose, is_dense
    plan.launch(kernels.copy_across, grid.size, space, grid, *operands, *how)


def laid_out(
    plan: Plan, type: Type, order: Sequence[str], sizes: Sizes, source: Strided
) -> Strided:
    """A copy to read from, with its labels in the given order."""
    plan = plan.prepack(source.buffer)
    target = Strided.scratch(plan, type, order, sizes)
    copy(plan, sizes, source, target)
    return target


def padded(
    plan: Plan,
    type: Type,
    order: Sequence[str],
    sizes: Sizes,
    source: Strided,
    ranges: Mapping[str, Interval],
    margin: Strided | None = None,
) -> Strided:
    """A copy that covers the given range of some labels, with 0 or `margin` beyond the source.

    It keeps the source's coordinates.
    """
    box = {label: ranges.get(label, Interval(0, sizes[label])) for label in order}
    target = Strided.scratch(plan, type, order, {label: r.size for label, r in box.items()})
    target = target.at({label: -r.start for label, r in box.items()})

    def fill(part: Mapping[str, Interval], values: Strided) -> None:
        corner = {label: r.start for label, r in part.items()}
        copy(plan, {k: r.size for k, r in part.items()}, values.at(corner), target.at(corner))

    beyond = margin or Strided(plan.constant(type, [0]), {})
    for label, whole in ranges.items():
        start = min(maximum(whole.start, 0), whole.stop)
        box[label] = Interval(start, max(min(sizes[label], whole.stop), start))
        for edge in Interval(whole.start, start), Interval(box[label].stop, whole.stop):
            fill(box | {label: edge}, beyond)
    fill(box, source)
    return target


@contextmanager
def writable(
    plan: Plan, type: Type | None, last: str, sizes: Sizes, target: Strided
) -> Iterator[Strided]:
    """`target`, if it has this type and is consecutive along `last`, or else a stand-in for it."""
    if (type is None or target.holds(type)) and target.is_consecutive(last, sizes):
        yield target
        return
    stand_in = Strided.scratch(plan, type or target.buffer.type, target.order(last), sizes)
    yield stand_in
    copy(plan, sizes, stand_in, target)


@contextmanager
def summed_parts(
    plan: Plan, type: Type, last: str, sizes: Sizes, parts: int, target: Strided
) -> Iterator[Strided]:
    """Scratch for several addends of `target`, along the label "part"."""
    each = Strided.scratch(plan, type, ["part", *target.order(last)], {**sizes, "part": parts})
    yield each
    share = maximum(TASK_ELEMENTS // parts // 64, 1) * 64
    cut = Partition.of(each.stride("part") // type.size, share)
    plan.launch(kernels.add_parts, cut.tasks * exceeds(parts, 1), cut, parts, each.buffer)
    copy(plan, sizes, each, target)
