"""Shapes

Joining, cutting and reshaping, for tensors of any dtype.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import (
    gradients_or_zeros,
    holding,
    integers_in,
    is_nhwc,
    listed,
    matrix,
    of_one_dtype,
    one_integer,
    with_rank,
)
from demitasse.caffe2.operators.lengths import checked, vector_of_integers
from demitasse.caffe2.runtime.arguments import Ints
from demitasse.caffe2.runtime.backward import Backward, stops, through
from demitasse.caffe2.runtime.schema import OperatorContext, operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import axis_of, choice, integer
from demitasse.ir.dtypes import INT32, INT64, real
from demitasse.ir.values import Value
from demitasse.ops.axes import reduce_axes, summed
from demitasse.ops.elementwise import broadcast_shapes
from demitasse.ops.movement import concatenate, full, padded, tile


def _axis(axis: int | None, order: str, rank: int) -> int:
    return axis_of((3 if is_nhwc(order) else 1) if axis is None else axis, rank, "the whole")


def _with(shape: Sequence[int], axis: int, *sizes: int, replaced: int = 1) -> tuple[int, ...]:
    return (*shape[:axis], *sizes, *shape[axis + replaced :])


def _noted(sizes: Sequence[int], is_narrow: bool) -> Value:
    return ir.constant(sizes, INT32 if is_narrow and ir.maximum(0, *sizes) < 2**31 else INT64)


@operator("Concat DepthConcat", "y sizes", gradient=through("Split", "dy sizes", "dxs"))
def _concat(
    *xs: Value, axis: int | None = None, order: str = "NCHW", add_axis: bool = False
) -> tuple[Value, Value]:
    """Join along `axis` (by default the channels), or along a new one. Also gives the sizes."""
    of_one_dtype(**listed("xs", xs))
    along = _axis(axis, order, xs[0].ndim + add_axis)
    shapes = [_with(x.shape, along, 1, replaced=0) if add_axis else x.shape for x in xs]
    for number, shape in enumerate(shapes):
        if len(shape) != len(shapes[0]) or _with(shape, along) != _with(shapes[0], along):
            given = f"xs[{number}] has shape {xs[number].shape} and xs[0] has shape {xs[0].shape}"
            raise BadValue(f"{given}, so they cannot be joined along axis {along}")
    sizes, pieces = [shape[along] for shape in shapes], list(map(ir.reshape, xs, shapes))
    return concatenate(pieces, along), _noted(sizes, is_narrow=True)


def _split_gradient(backward: Backward) -> None:
    grads = gradients_or_zeros(backward)
    dx = backward.input_gradient()
    backward.emit("Concat", grads, [dx, f"_{dx}_dims"])


def _pieces(x: Value, axis: int, sizes: Sequence[int], count: int) -> list[Value]:
    if len(sizes) != count or ir.minimum(*sizes) < 0 or sum(sizes) != x.shape[axis]:
        having = f"{count} outputs and axis {axis} of x has size {x.shape[axis]}"
        raise BadValue(f"the sizes are {list(sizes)}, but there are {having}")
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [ir.narrow(x, axis, start, stop) for start, stop in ends]


@operator("Split DepthSplit", "ys...", gradient=_split_gradient)
def _split(
    x: Value,
    sizes: Value | None = None,
    *,
    site: OperatorContext,
    axis: int | None = None,
    order: str = "NCHW",
    add_axis: bool = False,
    split: Ints = (),
) -> list[Value]:
    """The inverse of `Concat`: pieces of the sizes given, by default all of one size."""
    along, count = _axis(axis, order, x.ndim), site.outputs
    even = [1 if add_axis else x.shape[along] // count] * count
    pieces = _pieces(x, along, integers_in(sizes, "sizes") if sizes else split or even, count)
    return [holding(p, _with(x.shape, along), "a piece") for p in pieces] if add_axis else pieces


@operator("SplitByLengths", "ys...", gradient=_split_gradient)
def _split_by_lengths(
    x: Value,
    lengths: Value,
    *,
    site: OperatorContext,
    axis: int | None = None,
    order: str = "NCHW",
    use_scaling_lengths: bool = False,
) -> list[Value]:
    """Give each output as many segments. With scaling, the lengths are only their proportions."""
    along, count = _axis(axis, order, x.ndim), site.outputs
    vector_of_integers(lengths)
    if lengths.size % count:
        raise BadValue(f"there are {lengths.size} lengths, which {count} outputs cannot share")
    sizes = ir.read_sizes(
        ir.host(lambda each: checked(each).reshape(count, -1).sum(1), [lengths], [count], INT64)
    )
    factor = x.shape[along] // sum(sizes) if use_scaling_lengths and sum(sizes) else 1
    return _pieces(x, along, [size * factor for size in sizes], count)


def _transpose_gradient(backward: Backward) -> None:
    axes = [axis % len(given) for given in [backward.argument("axes", ())] for axis in given]
    inverse: Any = {"axes": np.argsort(axes)} if axes else {}
    backward.emit("Transpose", "dy", "dx", **inverse)


@operator("Transpose", gradient=_transpose_gradient)
def _transpose(x: Value, *, axes: Ints = ()) -> Value:
    """The axes in another order: by default, reversed."""
    order = [axis_of(axis, x.ndim, "x") for axis in axes] or list(range(x.ndim))[::-1]
    if sorted(order) != list(range(x.ndim)):
        raise BadValue(f"axes is {axes}, but must name each of the {x.ndim} axes of x once")
    return x.permuted(order)


def _reshape_gradient(backward: Backward) -> None:
    dx = backward.input_gradient()
    backward.emit("Reshape", "dy old_shape", [dx, f"_{dx}_dims"], inherits=False)


@operator("Reshape", "y old_shape", gradient=_reshape_gradient)
def _reshape(
    x: Value, new_shape: Value | None = None, *, shape: Ints | None = None
) -> tuple[Value, Value]:
    """One size may be -1, for what is left. A size of 0 keeps that axis's, unless `x` is empty."""
    if (new_shape is None) == (shape is None):
        raise BadValue("the shape must be given as an argument or as an input, and not as both")
    asked = integers_in(new_shape, "new_shape") if new_shape else list(shape or ())
    sizes = [x.shape[i] if not n and x.size and i < x.ndim else n for i, n in enumerate(asked)]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.size // ir.maximum(-math.prod(sizes), 1)
    if math.prod(sizes) != x.size or ir.minimum(0, *sizes) < 0:
        raise BadValue(f"x has shape {x.shape}, so it cannot take the shape {tuple(asked)}")
    is_narrow = new_shape is not None and new_shape.dtype.itemsize < 8
    return ir.reshape(x, sizes), _noted(x.shape, is_narrow)


_BACK_TO_X = through("ResizeLike", "dy x", inherits=False)


@operator("Flatten", gradient=_BACK_TO_X)
def _flatten(x: Value, *, axis: int = 1) -> Value:
    """A matrix, with the axes before `axis` as its rows."""
    return matrix(x, axis)


@operator("FlattenToVec", gradient=_BACK_TO_X)
def _flatten_all(x: Value) -> Value:
    """All the elements along one axis."""
    return ir.reshape(x, [x.size])


@operator("ResizeLike", gradient=_BACK_TO_X)
def _resize_like(x: Value, like: Value) -> Value:
    """`x` in the shape of `like`."""
    return holding(x, like.shape, "x")


@operator("ExpandDims", gradient=through("Squeeze", "dy"))
def _expand(x: Value, *, dims: Ints) -> Value:
    """Add axes of size 1, at these places of the result."""
    rank, sizes = x.ndim + len(set(dims)), iter(x.shape)
    if not dims or not all(0 <= axis < rank for axis in dims):
        raise BadValue(f"dims is {dims}, but must hold places among the result's {rank} axes")
    return ir.reshape(x, [1 if axis in dims else next(sizes) for axis in range(rank)])


@operator("Squeeze", gradient=through("ExpandDims", "dy"))
def _squeeze(x: Value, *, dims: Ints) -> Value:
    """Remove axes of size 1."""
    if not dims or not all(0 <= axis < x.ndim and x.shape[axis] == 1 for axis in dims):
        raise BadValue(f"dims is {dims}, but must hold axes of size 1 of the shape {x.shape}")
    return ir.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dims])


def _ranges(x: Value, inputs: Sequence[Value], starts: Ints, ends: Ints) -> list[tuple[int, int]]:
    if len(inputs) not in (0, 2):
        raise BadValue("starts and ends must both be inputs, or both be arguments")
    bounds = [integers_in(each, "a bound") for each in inputs] or [list(starts), list(ends)]
    if len(bounds[0]) != len(bounds[1]) or len(bounds[0]) > x.ndim:
        raise BadValue(
            f"starts and ends are {bounds}, but need at most {x.ndim} entries each, alike"
        )
    ranges = []
    for size, *pair in zip(x.shape, *bounds, strict=False):
        start, stop = (ir.minimum(n + (size + 1) * (n < 0), size) if size else 0 for n in pair)
        if not 0 <= start <= stop:
            raise BadValue(f"an axis of size {size} has no range from {pair[0]} to {pair[1]}")
        ranges.append((start, stop))
    return ranges


def _sliced(x: Value, ranges: Sequence[tuple[int, int]]) -> Value:
    for axis, each in enumerate(ranges):
        x = ir.narrow(x, axis, *each)
    return x


@operator("Slice", inputs="x starts? ends?", gradient=through("SliceGradient", "x starts ends dy"))
def _slice(x: Value, *bounds: Value, starts: Ints = (), ends: Ints = ()) -> Value:
    """A range of each axis. Negative bounds count from one past the end, so -1 takes all."""
    return _sliced(x, _ranges(x, bounds, starts, ends))


@operator("SliceGradient", "dx", inputs="x starts? ends? dy")
def _slice_gradient(x: Value, *more: Value, starts: Ints = (), ends: Ints = ()) -> Value:
    ranges = _ranges(x, more[:-1], starts, ends)
    dy = holding(more[-1], _sliced(x, ranges).shape, "dy")
    margins = {axis: (start, x.shape[axis] - stop) for axis, (start, stop) in enumerate(ranges)}
    return padded(dy, margins, "constant", ir.constant(b"" if dy.dtype.hasobject else 0, dy.dtype))


def _tiling(x: Value, inputs: Sequence[Value], *given: int | None) -> list[int]:
    """The number of tiles and the axis, from inputs or else from arguments."""
    names = "tiles", "axis"
    found = [*map(one_integer, inputs, names), *given[len(inputs) :]]
    if found[0] is None or found[1] is None:
        raise BadValue("tiles and axis must each be given, as an argument or as an input")
    return [integer(found[0], "tiles", 0), axis_of(ir.pin(found[1]), x.ndim, "x")]


@operator("Tile", inputs="x tiles? axis?")
def _tile(x: Value, *more: Value, tiles: int | None = None, axis: int | None = None) -> Value:
    """`x`, repeated along an axis."""
    count, along = _tiling(x, more, tiles, axis)
    return tile(x, along, count)


@operator("TileGradient", "dx", inputs="dy tiles? axis?")
def _tile_gradient(
    dy: Value, *more: Value, tiles: int | None = None, axis: int | None = None
) -> Value:
    count, along = _tiling(dy, more, tiles, axis)
    size = dy.shape[along] // integer(count, "tiles", 1)
    tiled = holding(dy, _with(dy.shape, along, count, size), "dy")
    total: Value = reduce_axes(tiled, "sum", [along])
    return ir.reshape(total, _with(dy.shape, along, size))


@operator("Shape", "shape", gradient=stops)
def _shape(x: Value, *, axes: Ints = ()) -> Value:
    """The sizes of all axes, or of those given."""
    return ir.constant([x.shape[axis_of(a, x.ndim, "x")] for a in axes] or x.shape, INT64)


@operator("Size", "size", gradient=stops)
def _size(x: Value) -> Value:
    """The number of elements."""
    return ir.constant(x.size, INT64)


@operator("IsEmpty", gradient=stops)
def _is_empty(x: Value) -> Value:
    """Whether there are no elements."""
    return ir.constant(x.size == 0)


@operator("HasElements", gradient=stops)
def _has_elements(*xs: Value) -> Value:
    """Whether any of the inputs has an element."""
    return ir.constant(any(x.size for x in xs))


@operator("PrependDim", gradient=through("MergeDim", "dy", inherits=False))
def _prepend(x: Value, *, dim_size: int) -> Value:
    """Split the first axis in two, of which the first has this size."""
    with_rank(x, "x", 1)
    if x.shape[0] % integer(dim_size, "dim_size", 1):
        raise BadValue(f"x has {x.shape[0]} rows, which is no multiple of {dim_size}")
    return ir.reshape(x, _with(x.shape, 0, dim_size, x.shape[0] // dim_size))


@operator("MergeDim", gradient=_BACK_TO_X)
def _merge(x: Value) -> Value:
    """Make one axis of the first two."""
    with_rank(x, "x", 2)
    return ir.reshape(x, _with(x.shape, 0, math.prod(x.shape[:2]), replaced=2))


@operator("Expand")
def _broadcast(x: Value, new_shape: Value) -> Value:
    """`x`, broadcast against a shape, in which -1 counts as 1."""
    sizes = [1 if size == -1 else size for size in integers_in(new_shape, "new_shape")]
    if ir.minimum(0, 0, *sizes) < 0:
        raise BadValue(f"new_shape is {sizes}, but no size can be below -1")
    return full(x, broadcast_shapes({"x": x.shape, "new_shape": tuple(sizes)}))


@operator("ExpandGradient", "dx")
def _broadcast_gradient(dy: Value, x: Value) -> Any:
    return summed(lambda g: g, {"dy": dy}, x.shape, real(dy.dtype, "dy"))


@operator("NumpyTile")
def _tile_all(x: Value, tiles: Value) -> Value:
    """`x`, repeated along each axis as often as `tiles` says."""
    for axis, count in enumerate(integers_in(holding(tiles, [x.ndim], "tiles"), "tiles")):
        x = tile(x, axis, integer(count, "tiles", 0))
    return x


class Blocks(NamedTuple):
    block_size: int = 2
    pad: int = 0
    pad_t: int | None = None
    order: str = "NCHW"

    def margins(self, x: Value) -> dict[int, tuple[int, int]]:
        with_rank(x, "x", 4, 4)
        choice(self.order, "order", ("NCHW",))
        integer(self.block_size, "block_size", 1)
        pad = integer(self.pad, "pad", 0)
        top = pad if self.pad_t is None else integer(self.pad_t, "pad_t", 0)
        return {2: (top, pad), 3: (pad, pad)}


@operator("SpaceToBatch", gradient=through("BatchToSpace", "dy"))
def _space_to_batch(x: Value, *, blocks: Blocks) -> Value:
    """Pad images with zeros, and make a batch for each place within a square block."""
    x = padded(x, blocks.margins(x), "constant", ir.constant(0, real(x.dtype, "x")))
    (n, c, h, w), k = x.shape, blocks.block_size
    if h % k or w % k:
        raise BadValue(f"the padded images are {h} by {w}, which blocks of {k} do not fill")
    apart = ir.reshape(x, (n, c, h // k, k, w // k, k)).permuted([3, 5, 0, 1, 2, 4])
    return ir.reshape(apart, (k * k * n, c, h // k, w // k))


@operator("BatchToSpace", gradient=through("SpaceToBatch", "dy"))
def _batch_to_space(x: Value, *, blocks: Blocks) -> Value:
    """The inverse of `SpaceToBatch`."""
    margins, (n, c, h, w), k = blocks.margins(x), x.shape, blocks.block_size
    if n % (k * k):
        raise BadValue(f"x has {n} images, but blocks of {k} need a multiple of {k * k}")
    apart = ir.reshape(x, (k, k, n // (k * k), c, h, w)).permuted([2, 3, 4, 0, 5, 1])
    y = ir.reshape(apart, (n // (k * k), c, h * k, w * k))
    for axis, (before, after) in margins.items():
        if before + after > y.shape[axis]:
            raise BadValue(f"the pads take {before + after} from an axis of size {y.shape[axis]}")
        y = ir.narrow(y, axis, before, y.shape[axis] - after)
    return y
