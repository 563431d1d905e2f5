"""How kernels see arrays: as rows and columns, each of which may be several strided axes.

A tile has three axes: segments, rows of each, and columns.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from demitasse.kernels.cuda.values import convert

#: The places of operands that are not the number of a link.
AT_POSITION, AT_SEGMENT = tl.constexpr(-1), tl.constexpr(-2)


class Tile(NamedTuple):
    segments: Any
    rows: Any
    columns: Any


class Axes(NamedTuple):
    count: Any
    #: The sizes of all but the outermost.
    inner: Any
    #: The integer type to divide in: int64 is many times as slow.
    lanes: Any


class Operand(NamedTuple):
    pointer: Any
    #: `AT_POSITION`, `AT_SEGMENT`, or the number of the link that names its row.
    place: Any
    #: Strides in elements, one for each axis; or none if it is the same all along them.
    rows: Any
    columns: Any
    #: For quantized rows: 2, 4 or 8 for the codes, and 16 or 32 for a float that is not aligned.
    bits: Any


class Link(NamedTuple):
    pointer: Any
    #: A position that holds this, unless it is None, does not count.
    skip: Any


class Walk(NamedTuple):
    """One of the last two is None. That must follow the tuples, for Triton 3.6."""

    operands: Any
    links: Any
    rows: Any
    columns: Any
    #: None, or an operand with the number of rows that count in each column.
    limits: Any
    #: The position of each row, or None if they are in order.
    order: Any


@triton.jit
def corner(columns: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """Which tile of segments or rows this program has, and its columns."""
    across = (columns - 1) // tile.columns + 1  # A sum could overflow int32.
    number = tl.program_id(0)
    first = (number % across).to(tl.int64) * tile.columns
    return (number // across).to(tl.int64), first + tl.arange(0, tile.columns)[None, None, :]


@triton.jit
def search(bounds: tl.tensor, stride: tl.tensor, count: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Which of so many spans holds each row, or `count`. Their bounds lie `stride` apart."""
    low, left = tl.zeros(row.shape, tl.int64), count + tl.zeros((), tl.int64)
    high = low + count
    while left > 0:
        middle, live = (low + high) >> 1, low < high
        is_past = tl.load(bounds + (middle + 1) * stride, live, 0) <= row
        low, high = tl.where(live & is_past, middle + 1, low), tl.where(is_past, high, middle)
        left = left >> 1
    return low


@triton.jit
def offset(index: tl.tensor, axes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Of the element that comes so many places into some axes, in row-major order."""
    if len(strides) == 1:
        total = index * strides[0]
    else:
        rest, total = index.to(axes.lanes), tl.zeros(index.shape, tl.int64)
        for axis in tl.static_range(len(strides) - 1, 0, -1):
            total += (rest % axes.inner[axis - 1]).to(tl.int64) * strides[axis]
            rest = rest // axes.inner[axis - 1]
        total += rest.to(tl.int64) * strides[0]
    return total


@triton.jit
def follow(walk: tl.tuple, row: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The position of each row, what each link holds there, and whether the row still counts."""
    position = row
    if walk.order is not None:
        position = tl.load(walk.order + row, live, 0).to(tl.int64)
    linked = ()
    for number in tl.static_range(tl.constexpr(walk.links.__len__())):
        link = walk.links[number]
        index = tl.load(link.pointer + position, live, 0).to(tl.int64)
        if link.skip is not None:
            live = live & (index != link.skip)
        linked += (index,)
    return position, linked, live


@triton.jit
def _row_address(walk: tl.tuple, operand: tl.tuple, at: tl.tuple) -> tl.tensor:
    """`at` has the positions, the segments and the values of the links."""
    if len(operand.rows) == 0:
        shift = tl.zeros((1, 1, 1), tl.int64)
    elif operand.place == AT_POSITION:
        shift = offset(at[0], walk.rows, operand.rows)
    elif operand.place == AT_SEGMENT:
        shift = at[1] * operand.rows[0]
    else:
        shift = at[2][operand.place] * operand.rows[0]
    return operand.pointer + shift


@triton.jit
def load(
    walk: tl.tuple, operand: tl.tuple, at: tl.tuple, column: tl.tensor, live: tl.tensor
) -> tl.tensor:
    address = _row_address(walk, operand, at)
    if operand.bits >= 16:
        word = tl.load(address, live, 0).to(tl.uint32)
        for byte in tl.static_range(1, operand.bits // 8):
            word |= tl.load(address + byte, live, 0).to(tl.uint32) << (8 * byte)
        if operand.bits == 16:
            value = word.to(tl.uint16).to(tl.float16, bitcast=True)
        else:
            value = word.to(tl.float32, bitcast=True)
    elif len(operand.columns) + len(operand.rows) == 0:
        value = tl.load(address)
    elif len(operand.columns) == 0:
        value = tl.load(address, live)
    elif operand.bits == 0 or operand.bits == 8:
        address += offset(column, walk.columns, operand.columns)
        value = tl.load(address, live & (column < walk.columns.count))
    else:
        bit = column * operand.bits
        codes = tl.load(address + (bit >> 3), live & (column < walk.columns.count)).to(tl.int32)
        value = (codes >> (bit & 7).to(tl.int32)) & (15 if operand.bits == 4 else 3)
    return value


@triton.jit
def load_all(walk: tl.tuple, at: tl.tuple, column: tl.tensor, live: tl.tensor) -> tl.tuple:
    """What they give where a row is not live is undefined."""
    values = ()
    for number in tl.static_range(len(walk.operands)):
        values += (load(walk, walk.operands[number], at, column, live),)
    return values


@triton.jit
def within_limits(walk: tl.tuple, at: tl.tuple, column: tl.tensor, live: tl.tensor) -> tl.tensor:
    if walk.limits is not None:
        live = live & (at[0] < load(walk, walk.limits, at, column, tl.full((1, 1, 1), 1, tl.int1)))
    return live


@triton.jit
def store(
    walk: tl.tuple,
    operand: tl.tuple,
    at: tl.tuple,
    column: tl.tensor,
    live: tl.tensor,
    value: tl.tensor,
) -> None:
    address = _row_address(walk, operand, at)
    if len(operand.columns) > 0:
        address += offset(column, walk.columns, operand.columns)
    address, live = tl.broadcast(address, live & (column < walk.columns.count))
    if value.dtype != operand.pointer.dtype.element_ty:
        value = convert(value, operand.pointer.dtype.element_ty)
    tl.store(address, value, live)
