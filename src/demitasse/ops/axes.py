"""Reductions over any set of axes, which keep those axes with size 1."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import DType, dtype_of, working
from demitasse.ir.primitive import Array
from demitasse.ir.ragged import Grouping
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import broadcast_shapes, of_rank
from demitasse.primitives.segments.gather_apply import reduce_over, runs_of
from demitasse.primitives.segments.gather_apply import without_axes as without_axes
from demitasse.primitives.segments.reduce import over_axes
from demitasse.primitives.segments.softmax import Softmax


def reduce_axes(x: Array, reduce: str, axes: Collection[int]) -> Array:
    """The sum, mean, max or min, in the dtype of `x`."""
    runs, dtype = runs_of(x.shape, axes), x.dtype
    for run in runs:
        op = over_axes(
            reduce, run.start, len(run), "all", dtype if run == runs[-1] else _exact(dtype)
        )
        x = ir.reshape(ir.apply(op, (x, *[None] * 5))[0], without_axes(x.shape, run))
    return x


def find_extreme(x: Array, reduce: str, axis: int) -> Array:
    """The argmax or argmin, without the axis. The first of equals wins."""
    return ir.apply(over_axes(reduce, axis, 1), (x, *[None] * 5))[0]


def softmax_along(x: Array, axis: int, limits: bool = True) -> Array:
    """Where all is -inf the result is NaN, as the formula has it. Without `limits`, at inf too."""
    primitive = Softmax(Grouping("even", 1), axis, log=False, name="x", masks=False, limits=limits)
    return ir.apply(primitive, (x, None, None, None))[0]


def _exact(dtype: DType) -> DType:
    return dtype_of(working(dtype))


def summed(
    function: Callable[..., Formula],
    arrays: Mapping[str, Array],
    shape: Sequence[int],
    dtype: DType,
) -> Array:
    """As `pointwise`, summed down to a shape that broadcasts to that of the arrays."""
    shapes = {name: tuple(array.shape) for name, array in arrays.items()}
    full = broadcast_shapes(shapes)
    if broadcast_shapes(shapes | {"the result": tuple(shape)}) != full:
        raise BadValue(f"an array of shape {full} cannot be summed to shape {tuple(shape)}")
    ranked = (1,) * (len(full) - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(ranked) if size == 1]
    return ir.reshape(reduce_over(function, of_rank(arrays, len(full)), full, axes, dtype), shape)
