"""Formulas of arrays that broadcast against each other. Their gradients follow from the formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue, brief
from demitasse.ir import varies
from demitasse.ir.dtypes import DType, common, dtype_of, inexact, real, working
from demitasse.ir.numbers import kind_of
from demitasse.ir.primitive import Array
from demitasse.ir.spec import Spec, Symbolic
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.series import arange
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


def exact_dtype(x: Array, name: str = "x") -> DType:
    """The dtype of floats to compute with."""
    return dtype_of(working(inexact(real(x.dtype, name))))


def common_dtype(arrays: Mapping[str, Array]) -> DType:
    return common(*(real(array.dtype, name) for name, array in arrays.items()))


def parameter(value: Any, name: str, dtype: DType) -> Array:
    """An array, or a Python number as one that has no gradient and widens nothing.

    As an array, a number can change from call to call without a new kernel.
    """
    if isinstance(value, Symbolic):
        return ir.reshape(arange(1, value, dtype=dtype), ())  # type: ignore[arg-type]
    if kind_of(value) not in (int, float):
        return ir.array(value, name)

    def converted(number: float) -> Any:
        try:
            with np.errstate(over="ignore"):
                return np.array(number, dtype)
        except OverflowError:
            raise BadValue(f"{name} is {brief(number)}, which {dtype} cannot hold") from None

    if type(value) in (int, float):
        return ir.constant(converted(value))
    return ir.host(converted, [], (), dtype, sizes=[value])


def rounded(x: Formula) -> Formula:
    """To the nearest whole number, and of two to the even one."""
    low = f.floor(x)
    odd = low - f.floor(low * 0.5) * 2
    return f.where(f.greater(f.where(f.same(x - low, 0.5), odd, x - low), 0.5), ceil(x), low)


def ceil(x: Formula) -> Formula:
    return -f.floor(-x)


def sinh(x: Formula) -> Formula:
    root = f.exp(abs(x) * 0.5)  # Its square may overflow where half of that does not.
    small = (f.expm1(x) - f.expm1(-x)) * 0.5
    return f.where(f.greater(abs(x), 20), f.sign(x) * (root * 0.5) * root, small)


def cosh(x: Formula) -> Formula:
    root = f.exp(abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


def atan(x: Formula) -> Formula:
    """Of `1 / x` beyond 1. The angle is then halved twice, after which a short series is exact."""
    is_steep = f.greater(abs(x), 1)
    t = f.where(is_steep, 1 / x, x)
    shrink = f.sqrt(t * t + 1) + 1
    shrink *= f.sqrt((t / shrink) ** 2 + 1) + 1
    square, series = (t / shrink) ** 2, f.ZERO
    for n in reversed(range(12)):
        series = series * square + (-1) ** n / (2 * n + 1)
    angle = t * (series * 4 / shrink)
    return f.where(is_steep, f.sign(x) * (math.pi / 2) - angle, angle)
