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

import numpy as np
from numpy.typing import NDArray

from demitasse.ir.geometry import Labels
from demitasse.ir.strides import collapse, contiguous_strides
from demitasse.jit.compiler import Buffer
from demitasse.jit.types import I64, UNSIGNED, Type
from demitasse.kernels.cpu import copy as kernels
from demitasse.kernels.cpu.operands import POSITION, Operand, Space, Tile
from demitasse.kernels.cpu.tasks import Grid, Partition
from demitasse.plans.layout import grid_for, stride_kind, tile_across
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor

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
            n != 1 and step != 0 for n, step in zip(tensor.shape, tensor.strides, strict=True)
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
        return sorted(self.strides, key=lambda label: (label == last, -abs(self.strides[label])))

    def holds(self, type: Type) -> bool:
        return self.buffer.type is type and not self.buffer.swapped

    def is_consecutive(self, label: str, sizes: Sizes) -> bool:
        return sizes[label] == 1 or self.stride(label) == self.buffer.type.size


def offsets(shape: Sequence[int], strides: Sequence[int]) -> NDArray[np.int64]:
    """That of each element, in row-major order."""
    found = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        found = (found[:, None] + np.arange(size, dtype=np.int64) * stride).ravel()
    return found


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


def copy(plan: Plan, sizes: Sizes, source: Strided, target: Strided) -> None:
    """Fill `target` along all its labels, converting the type."""
    if any(sizes[label] == 0 for label in target.strides):
        return
    shape, strides = merged(target.order(), sizes, source, target)
    axes = list(map(_Axis, shape, *strides))
    a, b = source.buffer, target.buffer
    if a.type is b.type:  # As bits, so that halves need no rounding.
        a, b = a.cast(UNSIGNED[a.type.size]), b.cast(UNSIGNED[a.type.size])
    single = _Axis(1, a.type.size, b.type.size)
    column = axes.pop() if axes else single
    across = [axis for axis in axes if axis.source == a.type.size]
    if across and column.target == b.type.size and column.source not in (0, a.type.size):
        axes.remove(across[0])
        _copy_across(plan, axes, across[0], column, a, b)
        return
    row = axes.pop() if axes else single
    is_strided = column[1:] not in (single[1:], (0, b.type.size))
    widest = max(a.type, b.type, key=lambda type: 4 if type.is_half else type.size)
    tile = tile_across(plan.target, widest, column.size, 1 if is_strided else 4)
    tile = Tile(min(tile.lanes, 16), 1, False, False) if is_strided else tile
    space = Space(tuple([axis.size for axis in axes]), (row.size,), column.size, tile)
    grid = grid_for(space, row.size)
    plan.launch(kernels.copy_rows, grid.size, space, grid, *_operands(axes, row, column, a, b))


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
    most, places = plan.target.vector_bytes // max(a.type.size, b.type.size, 4), None
    # A short axis would waste lanes, so it is joined by those that continue it in the source.
    joined = [row]
    while row.size < 4 * most:
        following = [axis for axis in axes if axis.source == row.size * row.source]
        if not following or row.size * following[0].size > 1 << 16:
            break
        axes.remove(following[0])
        joined.insert(0, following[0])
        row = row._replace(size=row.size * following[0].size)
    if len(joined) > 1:
        shape, _, strides = zip(*joined, strict=True)
        places = plan.constant(I64, offsets(shape, strides))
    lanes = min(most, 1 << row.size.bit_length() - 1)
    block = Tile(lanes, min(lanes, 1 << column.size.bit_length() - 1))
    tile = Tile(block.parts, 1, single=False, exact=False)
    space = Space(tuple([axis.size for axis in axes]), (row.size,), column.size, tile)
    # A strip of columns is narrow enough for its lines of the source to stay in cache.
    strip = min(column.size, 128)
    bands = Partition.of(-(-row.size // lanes), TASK_ELEMENTS // (strip * lanes))
    items = Partition.of(math.prod(axis.size for axis in axes), TASK_ELEMENTS // (strip * row.size))
    grid = Grid(
        bands, items, Partition.of(-(-column.size // block.parts), -(-strip // block.parts))
    )
    operands = _operands(axes, row, column, a, b)
    plan.launch(kernels.copy_across, grid.size, space, grid, *operands, block, places)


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
    ranges: Mapping[str, range],
) -> Strided:
    """A copy that covers the given range of some labels, with 0 wherever the source has none.

    It keeps the source's coordinates.
    """
    box = {label: ranges.get(label, range(sizes[label])) for label in order}
    target = Strided.scratch(plan, type, order, {label: len(r) for label, r in box.items()})
    target = target.at({label: -r.start for label, r in box.items()})

    def fill(part: Mapping[str, range], values: Strided) -> None:
        corner = {label: r.start for label, r in part.items()}
        copy(plan, {k: len(r) for k, r in part.items()}, values.at(corner), target.at(corner))

    zeros = Strided(plan.constant(type, [0]), {})
    for label, whole in ranges.items():
        start = min(max(whole.start, 0), whole.stop)
        box[label] = range(start, max(min(whole.stop, sizes[label]), start))
        for margin in range(whole.start, start), range(box[label].stop, whole.stop):
            fill(box | {label: margin}, zeros)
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
    cut = Partition.of(each.stride("part") // type.size, max(TASK_ELEMENTS // parts // 64, 1) * 64)
    plan.launch(kernels.add_parts, cut.tasks * (parts > 1), cut, parts, each.buffer)
    copy(plan, sizes, each, target)
