"""Reductions over any set of axes, which keep those axes with size 1."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import DType, dtype_of, working
from demitasse.ir.primitive import Array
from demitasse.ir.ragged import Grouping
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import broadcast_shapes, of_rank, pointwise
from demitasse.primitives.segments.gather_apply import sum_over
from demitasse.primitives.segments.reduce import over_axes
from demitasse.primitives.segments.softmax import Softmax


def without_axes(shape: Sequence[int], axes: Collection[int]) -> tuple[int, ...]:
    """The shape that a reduction leaves."""
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def _runs(shape: Sequence[int], axes: Collection[int]) -> list[range]:
    """Ranges of neighbouring axes to reduce together, the one that shrinks the array most first."""
    sized = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [
        list(g) for is_reduced, g in itertools.groupby(sized, axes.__contains__) if is_reduced
    ]
    runs = [range(group[0], group[-1] + 1) for group in groups]
    return sorted(runs, key=lambda run: -math.prod(shape[run.start : run.stop]))


def reduce_axes(x: Array, reduce: str, axes: Collection[int]) -> Array:
    """The sum, mean, max or min, in the dtype of `x`."""
    runs, dtype = _runs(x.shape, axes), x.dtype
    for run in runs:
        op = over_axes(
            reduce, run.start, len(run), "all", dtype if run == runs[-1] else _exact(dtype)
        )
        x = ir.reshape(ir.apply(op, (x, *[None] * 5))[0], without_axes(x.shape, run))
    return x


def find_extreme(x: Array, reduce: str, axis: int) -> Array:
    """The argmax or argmin, without the axis. The first of equals wins."""
    return ir.apply(over_axes(reduce, axis, 1), (x, *[None] * 5))[0]


def softmax_along(x: Array, axis: int) -> Array:
    """Where all is -inf the result is NaN, as the formula has it."""
    primitive = Softmax(Grouping("even", 1), axis, log=False, name="x", masks=False)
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
    runs = _runs(full, [axis for axis, size in enumerate(ranked) if size == 1])
    if not runs:
        return ir.reshape(pointwise(function, arrays, dtype), shape)
    terms = of_rank(arrays, len(full))
    for run in runs:
        kind = dtype if run == runs[-1] else _exact(dtype)
        total = sum_over(function, terms, full, run.start, len(run), kind)
        full, function = without_axes(full, run), lambda x: x
        terms = [ir.reshape(total, full)]
    return ir.reshape(terms[0], shape)
