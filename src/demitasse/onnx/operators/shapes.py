"""Operators that rearrange an array. Most give a view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, integer
from demitasse.ir.dtypes import INT64
from demitasse.ir.values import Value
from demitasse.onnx.operators.common import Integers, axes_among, axis_in, numbers, single, sizes
from demitasse.onnx.registry import NodeContext, operator
from demitasse.ops.elementwise import broadcast_shapes
from demitasse.ops.movement import concatenate, padded, tile


@operator("Identity")
def _identity(x: Any) -> Any:
    return x


@operator("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ir.constant(x.shape[start:end], INT64)


@operator("Size")
def _size(x: Value) -> Value:
    return ir.constant(x.size, INT64)


@operator("Reshape")
def _reshape(x: Value, shape: Integers, *, allowzero: int = 0) -> Value:
    found = given = sizes(shape)
    if not allowzero:
        if 0 in given[x.ndim :]:
            raise BadValue(f"the shape {tuple(given)} copies a size that the input lacks")
        found = [size or x.shape[axis] for axis, size in enumerate(given)]
    if found.count(-1) == 1 and (rest := -math.prod(found)) > 0 and x.size % rest == 0:
        found[found.index(-1)] = x.size // rest
    return ir.reshape(x, found)


@operator("Flatten")
def _flatten(x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.ndim else axis_in(x, axis)
    return ir.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(x: Value, axes: Integers | None = None) -> Value:
    if axes is None:
        return ir.reshape(x, [size for size in x.shape if size != 1])
    gone = axes_among(x.ndim, numbers(axes))
    if any(x.shape[axis] != 1 for axis in gone):
        raise BadValue(f"the axes {gone} do not all have size 1")
    return ir.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@operator("Unsqueeze")
def _unsqueeze(x: Value, axes: Integers) -> Value:
    given, shape = numbers(axes), list(x.shape)
    for axis in sorted(axes_among(x.ndim + len(given), given)):
        shape.insert(axis, 1)
    return ir.reshape(x, shape)


@operator("Transpose")
def _transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return x.permuted(range(x.ndim)[::-1] if perm is None else perm)


@operator("Expand")
def _expand(x: Value, shape: Value) -> Value:
    result = x.broadcast(broadcast_shapes({"input": x.shape, "shape": (*sizes(shape),)}))
    if ir.is_fixed(shape) and not ir.varies(result.nbytes):
        ir.declare(result.nbytes - x.nbytes)
    return result


@operator("Tile")
def _tile(x: Value, repeats: Value) -> Value:
    if len(counts := sizes(repeats)) != x.ndim:
        raise BadValue(f"repeats is {counts}, but must have an entry for each axis")
    for axis, count in reversed(list(enumerate(counts))):
        x = tile(x, axis, integer(count, "a repeat", 0))
    return x


@operator("Concat")
def _concat(*pieces: Value, axis: int = 1) -> Value:
    axis = axis_in(pieces[0], axis)
    return concatenate(pieces, axis) if pieces[1:] else pieces[0]


def cut(x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    if sum(lengths) != x.shape[axis] or any(length < 0 for length in lengths):
        raise BadValue(f"an axis of size {x.shape[axis]} cannot be split into {list(lengths)}")
    ends = itertools.accumulate(lengths, initial=0)
    return [x.narrowed(axis, *pair) for pair in itertools.pairwise(ends)]


@operator("Split")
def _split(
    x: Value,
    split: Integers | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    site: NodeContext,
) -> list[Value]:
    size, count = x.shape[axis := axis_in(x, axis)], len(site.wanted)
    each = -(-size // count)
    lengths = [] if split is None else sizes(split)
    lengths = lengths or [ir.maximum(ir.minimum(each, size - each * n), 0) for n in range(count)]
    if len(lengths) != count or num_outputs not in (count, None):
        raise BadValue(f"it has {count} outputs, but makes {num_outputs or len(lengths)} pieces")
    return cut(x, axis, lengths)


@operator("Slice")
def _slice(
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, stops = sizes(starts), sizes(ends)
    chosen = axes_among(x.ndim, range(len(firsts)) if axes is None else numbers(axes))
    strides = numbers(steps) if steps else [1] * len(firsts)
    if not len(firsts) == len(stops) == len(chosen) == len(strides):
        raise BadValue("starts, ends, axes and steps must be equally long")
    for axis, start, stop, step in zip(chosen, firsts, stops, strides, strict=True):
        size = x.shape[axis]
        if step == 1 and not any(map(ir.stage_of, (start, stop, size))):
            # Ends that follow from shapes seldom change sides, and guards keep the lengths simple.
            start, stop = (max(n + size, 0) if n < 0 else _at_most(n, size) for n in (start, stop))
            x = x.narrowed(axis, start, stop if stop >= start else start)
        else:  # Going backwards from before the start still takes the first, unlike in Python.
            x = x.sliced(axis, slice(ir.maximum(start, -size) if step < 0 else start, stop, step))
    return x


def _at_most(end: int, size: int) -> int:
    return end if ir.is_same(end, 0) or end <= size else size


@operator("Pad")
def _pad(
    x: Value,
    pads: Integers,
    value: Any = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Value:
    choice(mode, "mode", ("constant", "edge", "reflect", "wrap"))
    chosen = axes_among(x.ndim, numbers(axes) if axes else range(x.ndim))
    if len(widths := sizes(pads)) != 2 * len(chosen):
        raise BadValue(
            f"pads is {widths}, but must have two entries for each of {len(chosen)} axes"
        )
    if not isinstance(value, Value):
        value = ir.constant("" if x.dtype.hasobject else value or 0, x.dtype)
    margins = {}
    for axis, before, after in zip(chosen, widths, widths[len(chosen) :], strict=False):
        if (total := before + (size := x.shape[axis]) + after) < 0:
            raise BadValue(f"pads of {before} and {after} cut more than the {size} of axis {axis}")
        if before < 0 or after < 0:
            stop = ir.maximum(size + ir.minimum(after, 0), 0)
            x = x.sliced(axis, slice(ir.maximum(-before, 0), stop))
            before = ir.minimum(ir.maximum(before, 0), total)
        margins[axis] = before, total - before - x.shape[axis]
    return padded(x, margins, mode, single(value, "the value"))


def _blocks(x: Value, blocksize: int, mode: str) -> tuple[int, list[int]]:
    """The size, and the order that takes channels, split in three, to where they go in space."""
    if x.ndim != 4:
        raise BadValue(f"the input has shape {x.shape}, but must have 4 axes")
    is_depth_first = choice(mode, "mode", ("DCR", "CRD")) == "DCR"
    order = [0, 3, 4, 1, 5, 2] if is_depth_first else [0, 1, 4, 2, 5, 3]
    return integer(blocksize, "blocksize", 1), order


@operator("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (size, order), (n, c, h, w) = _blocks(x, blocksize, mode), x.shape
    apart = n, c // size**2, h, size, w, size
    moved = ir.reshape(x, [apart[order.index(axis)] for axis in range(6)]).permuted(order)
    return ir.reshape(moved, (n, c // size**2, h * size, w * size))


@operator("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (size, order), (n, c, h, w) = _blocks(x, blocksize, mode), x.shape
    apart = ir.reshape(x, (n, c, h // size, size, w // size, size))
    moved = apart.permuted([order.index(axis) for axis in range(6)])
    return ir.reshape(moved, (n, c * size**2, h // size, w // size))
