"""Formulas of arrays that broadcast against each other. Their gradients follow from the formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue, brief
from demitasse.ir import varies
from demitasse.ir.dtypes import DType, common, dtype_of, real, working
from demitasse.ir.numbers import kind_of
from demitasse.ir.primitive import Array
from demitasse.ir.spec import Spec
from demitasse.kernels.formula import Formula
from demitasse.primitives.segments.gather_apply import elementwise


def pointwise(function: Callable[..., Formula], arrays: Mapping[str, Array], dtype: DType) -> Array:
    """`arrays` holds the function's arguments in order, under the names that errors use."""
    shape = broadcast_shapes({name: tuple(array.shape) for name, array in arrays.items()})
    return elementwise(function, of_rank(arrays, len(shape)), Spec(shape, dtype))


def evaluated(function: Callable[..., Formula], /, **arrays: Any) -> Array:
    """`pointwise` in the dtype of the first array. The others may be Python numbers."""
    name, first = next(iter(arrays.items()))
    dtype = real(first.dtype, name)
    exact = dtype_of(working(dtype))
    for name, value in arrays.items():
        if kind_of(value) in (int, float) or varies(value):
            arrays[name] = parameter(value, name, exact)
    return pointwise(function, arrays, dtype)


def of_rank(arrays: Mapping[str, Array], rank: int) -> list[Array]:
    """Arrays of real numbers, with leading axes of size 1 added."""
    for name, array in arrays.items():
        real(array.dtype, name)
    return [
        ir.reshape(array, (1,) * more + tuple(array.shape))
        if (more := rank - len(array.shape))
        else array
        for array in arrays.values()
    ]


def broadcast_shapes(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    rank = max(map(len, shapes.values()))
    columns = zip(*((1,) * (rank - len(s)) + s for s in shapes.values()), strict=True)
    sizes = [[size for size in column if size != 1] or [1] for column in columns]
    if any(size != first for first, *others in sizes for size in others):
        given = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise BadValue(f"{given}, but these must broadcast")
    return tuple([options[0] for options in sizes])


def common_dtype(arrays: Mapping[str, Array]) -> DType:
    return common(*(real(array.dtype, name) for name, array in arrays.items()))


def of_sizes(function: Callable[..., float], *sizes: int, dtype: DType) -> Array:
    """A number that follows from sizes, such as `1 / count`, as an array with no axes."""
    if any(map(varies, sizes)):
        return ir.host(function, [], (), dtype, sizes=sizes)
    return ir.constant(function(*sizes), dtype)


def parameter(value: Any, name: str, dtype: DType) -> Array:
    """An array, or a Python number as one that has no gradient and widens nothing.

    As an array, a number can change from call to call without a new kernel.
    """
    if not (kind_of(value) in (int, float) or varies(value)):
        return ir.array(value, name)

    def converted(number: float) -> Any:
        try:
            with np.errstate(over="ignore"):
                return np.array(number, dtype)
        except OverflowError:
            raise BadValue(f"{name} is {brief(number)}, which {dtype} cannot hold") from None

    if varies(value):
        return ir.constant(value, dtype)
    if type(value) in (int, float):
        return ir.constant(converted(value))
    return ir.host(converted, [], (), dtype, sizes=[value])
