"""How kernels see arrays: as batch items, rows and columns, each with its own strides.

The columns of a row are taken a *tile* at a time, a few whole vectors. Where they do not
divide the width, the last vector (or tile) steps back to overlap the one before. So no access
is masked and none leaves the row, in any dtype and on any target.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Literal, NamedTuple, TypeAlias

from demitasse.jit.builder import Function
from demitasse.jit.memory import Pointer, gather, load_each, scatter
from demitasse.jit.types import I32, I64, U8, U64, VectorShape
from demitasse.jit.values import Int, KernelValue, constant, join


@dataclass(frozen=True)
class Fixed:
    bytes: int


#: Bytes from one element to the next. The common cases are known at compile time.
Stride: TypeAlias = Int | Fixed | Literal["next", "same"]


def span(count: Int, stride: Stride, pointer: Pointer) -> Int:
    """The bytes in so many strides."""
    if isinstance(stride, str):
        return count * pointer.type.size if stride == "next" else 0
    return count * (stride.bytes if isinstance(stride, Fixed) else stride)


SEGMENT, POSITION = "segment", "position"


@dataclass(frozen=True)
class Tile:
    lanes: int
    parts: int
    #: One tile covers the row.
    single: bool = True
    #: The tiles divide the row, so nothing overlaps.
    exact: bool = True
    #: Rows have one column, and the lanes hold consecutive rows instead.
    along: bool = False

    @property
    def form(self) -> VectorShape:
        """The form of one row's columns."""
        return VectorShape() if self.along else VectorShape(self.lanes, self.parts)


class Columns(NamedTuple):
    """Some columns of a row: vectors of `form`, one after the other from `first`."""

    form: VectorShape
    first: Int = 0
    #: Where the last vector starts instead, counted from `first`.
    last: Int | None = None

    def starts(self) -> list[Int]:
        starts: list[Int] = list(range(0, self.form.size, self.form.lanes))
        return starts if self.last is None else [*starts[:-1], self.last]

    def each(self) -> list[Int]:
        return [start + lane for start in self.starts() for lane in range(self.form.lanes)]


class Space(NamedTuple):
    """The sizes that the operands of a kernel share."""

    batch: tuple[Int, ...]
    rows: tuple[Int, ...]
    width: Int
    tile: Tile

    def columns(self, k: Function, tile: Int) -> Columns:
        form = self.tile.form
        if self.tile.single:
            return Columns(form, 0, None if self.tile.exact else self.width - form.lanes)
        first = tile * form.size
        return Columns(form, first if self.tile.exact else k.min(first, self.width - form.size))

    def fresh(self, k: Function, tile: Int) -> KernelValue | None:
        """The lanes of a tile that no earlier lane has covered, unless that is all of them."""
        if self.tile.exact:
            return None
        columns, form = self.columns(k, tile), self.tile.form
        lanes = k.iota(VectorShape(form.lanes), I32)
        step = form.lanes if self.tile.single else 0
        overlaps = [
            tile * form.size + part * step - (columns.first + start)
            for part, start in enumerate(columns.starts())
        ]
        return join([lanes >= k.value(overlap, I32) for overlap in overlaps])


def unravel(index: Int, sizes: Sequence[Int]) -> tuple[Int, ...]:
    """The coordinates of a flat index, in row-major order."""
    coordinates: list[Int] = []
    for size in reversed(sizes[1:]):
        index = size.like(index) if isinstance(size, KernelValue) else index
        coordinates.append(index % size)  # type: ignore[operator]
        index = index // size  # type: ignore[operator]
    return (index, *reversed(coordinates))[: len(sizes)]


@dataclass(frozen=True)
class Codes:
    """Unsigned codes of 8, 4 or 2 bits, low bits first, with 4 or more bytes after the row."""

    bits: int
    #: Every vector starts on a byte.
    aligned: bool


@dataclass(frozen=True)
class Heads:
    """A row of `count` elements, each of which stands for `size` columns.

    A tile covers the row, or else whole heads, or a part of one. Only a sum can be stored.
    """

    count: int
    size: int

    def load(self, pointer: Pointer, columns: Columns) -> KernelValue:
        lanes, parts = columns.form.lanes, []
        starts = [*range(0, columns.form.size, lanes)]
        if columns.last is not None:
            starts[-1] = self.count * self.size - lanes
        for start in starts:
            heads = [(start + lane) // self.size for lane in range(lanes)]
            some = (pointer + heads[0]).load(VectorShape(heads[-1] - heads[0] + 1))
            parts.append(some.shuffle([head - heads[0] for head in heads]))
        return join(parts)

    def store(self, pointer: Pointer, columns: Columns, value: KernelValue) -> None:
        """The sum of each head, which is whole vectors or divides one."""
        lanes, parts = columns.form.lanes, value.spread(columns.form).split()
        step = max(self.size // lanes, 1)
        parts = [reduce(add, parts[n : n + step]) for n in range(0, len(parts), step)]
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        for _ in range(min(self.size, lanes).bit_length() - 1):
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
        for number, part in enumerate(parts):
            left = columns.form.size // self.size - number * lanes
            (pointer + number * lanes).store(part.shuffle(range(min(left, lanes))))


class Operand(NamedTuple):
    pointer: Pointer
    #: What picks its row: `SEGMENT`, `POSITION`, or the name of a lookup.
    place: str
    batch: tuple[Int, ...]
    rows: tuple[Stride, ...]
    column: Stride
    codes: Codes | None = None
    #: The bytes that its rows are spread over, if it can pay to ask for them ahead.
    extent: Int | None = None
    heads: Heads | None = None

    def _bytes(self, count: Int, stride: Stride) -> Int:
        return span(count, stride, self.pointer)

    def locate(self, item: Sequence[Int], row: Sequence[Int], columns: Columns) -> Pointer:
        """The address of the first of some columns. What changes least is added first."""
        pointer = self.pointer
        for coordinate, stride in zip(item, self.batch, strict=True):
            pointer = pointer.bytes_on(coordinate * stride)
        if self.heads is not None:
            pointer += columns.first // self.heads.size
        elif self.codes is None:
            pointer = pointer.bytes_on(self._bytes(columns.first, self.column))
        for coordinate, row_stride in zip(row, self.rows, strict=True):
            pointer = pointer.bytes_on(self._bytes(coordinate, row_stride))
        return pointer

    def _addresses(self, pointer: Pointer, columns: Sequence[Int]) -> list[Pointer]:
        return [pointer.bytes_on(self._bytes(column, self.column)) for column in columns]

    def load(self, pointer: Pointer, columns: Columns) -> KernelValue:
        """The columns at a located address; a scalar if they are all the same element."""
        if self.heads is not None:
            return self.heads.load(pointer, columns)
        if self.codes is not None:
            starts = [columns.first + start for start in columns.starts()]
            return join([_unpack(pointer, s, columns.form.lanes, self.codes) for s in starts])
        if not isinstance(self.column, str):
            return gather(self._addresses(pointer, columns.each()), columns.form)
        if self.column == "same":
            return pointer.load()
        return load_each(self._addresses(pointer, columns.starts()), columns.form.lanes)

    def store(self, pointer: Pointer, columns: Columns, value: KernelValue) -> None:
        if self.heads is not None:
            self.heads.store(pointer, columns, value)
        elif not isinstance(self.column, str):
            scatter(self._addresses(pointer, columns.each()), value.spread(columns.form))
        elif self.column == "same":
            pointer.store(value)
        else:
            vectors = value.spread(columns.form).split()
            addresses = self._addresses(pointer, columns.starts())
            for address, vector in zip(addresses, vectors, strict=True):
                address.store(vector)

    def prefetch(self, pointer: Pointer, columns: Columns, far: bool) -> None:
        """Ask for the cache lines of the columns."""
        size = columns.form.size * self.pointer.type.size
        if self.codes is not None:
            pointer = pointer.bytes_on(columns.first * self.codes.bits >> 3)
            size = columns.form.size * self.codes.bits // 8 + (8 if self.codes.bits == 8 else 4)
        elif self.heads is not None:
            size = max(size // self.heads.size, self.pointer.type.size)
        elif not isinstance(self.column, str) or self.column == "same":
            size = self.pointer.type.size
        offsets = list(range(0, size, pointer.target.cache_line))
        if size > self.pointer.type.size and (far or self.codes is not None):
            offsets.append(size - 1)  # A row that starts late in a line reaches into one more.
        for offset in offsets:
            pointer.bytes_on(offset).prefetch(far)


def _unpack(row: Pointer, column: Int, lanes: int, codes: Codes) -> KernelValue:
    """`lanes` codes from a column on, as int32. May read into the bytes after the codes."""
    bit = column * codes.bits
    pointer = row.bytes_on(bit >> 3)
    if codes.bits == 8:
        return pointer.cast(U8).load(VectorShape(lanes)).to(I32)
    per_word = 32 // codes.bits
    words = pointer.cast(I32).load(VectorShape(-(-lanes // per_word)))
    if not codes.aligned:
        following = pointer.bytes_on(1).cast(I32).load(words.form)
        wide = words.to(I64) & 0xFF | following.to(I64) << 8
        words = (wide.view(U64) >> wide.like(bit & 7).view(U64)).to(I32)
    shifts = constant(row.builder, I32, [lane % per_word * codes.bits for lane in range(lanes)])
    spread = words.shuffle([lane // per_word for lane in range(lanes)])
    return spread >> shifts & (1 << codes.bits) - 1


def each_run(
    k: Function, start: Int, stop: Int, lanes: int, body: Callable[[Columns], None]
) -> None:
    """Visit each column once, in whole vectors and then ever shorter ones.

    For work in place, which overlapping tiles would do twice.
    """
    rest = k.value(stop - start) & lanes - 1
    with k.range(start, stop - rest, lanes) as column:
        body(Columns(VectorShape(lanes), column))
    while (lanes := lanes // 2) > 0:
        with k.when(rest & lanes != 0):
            body(Columns(VectorShape(lanes), stop - (rest & 2 * lanes - 1)))
