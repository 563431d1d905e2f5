"""What many definitions need."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue, TooLarge
from demitasse.ir.arguments import axis_of
from demitasse.ir.dtypes import INT64, DType, dtype_of, working
from demitasse.ir.limits import MOST_STEPS
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import broadcast_shapes, pointwise
from demitasse.ops.movement import concatenate, resized, wrapped_index
from demitasse.ops.series import arange

#: An input, or the attribute that older opsets had in its place.
Integers: TypeAlias = Value | Sequence[int]
BOOL = np.dtype(bool)
#: Constants of up to this many elements, such as shapes, are not worth compiling for.
_FEW = 256


def numbers(given: Any) -> list[Any]:
    """Axes and other options. Each new value traces the model again, so sizes come by `sizes`."""
    return list(np.ravel(ir.read(_listed(given)) if isinstance(given, Value) else given).tolist())


def sizes(given: Integers) -> list[int]:
    """Integers that may differ from run to run."""
    return ir.read_sizes(_listed(given)) if isinstance(given, Value) else numbers(given)


def _listed(x: Value) -> Value:
    if x.size > MOST_STEPS:
        raise TooLarge(f"{x.size:,} sizes or axes are past the limit of {MOST_STEPS:,}")
    return x


def one_size(given: Any, name: str) -> int:
    return sizes(single(given, name) if isinstance(given, Value) else given)[0]


def number(given: Any, name: str) -> Any:
    return numbers(single(given, name) if isinstance(given, Value) else given)[0]


def single(x: Value, name: str) -> Value:
    if x.size != 1:
        raise BadValue(f"{name} has shape {x.shape}, but must hold one value")
    return ir.reshape(x, ())


def axis_in(x: Value, axis: int) -> int:
    return axis_of(axis, x.ndim, "the input")


def axes_among(rank: int, axes: Sequence[int]) -> list[int]:
    found = [axis_of(axis, rank, "the array") for axis in axes]
    if len(set(found)) < len(found):
        raise BadValue(f"the axes {list(axes)} repeat")
    return found


def at_least(x: Value, rank: int) -> Value:
    if x.ndim < rank:
        raise BadValue(f"an input has shape {x.shape}, but must have at least {rank} axes")
    return x


def shaped(x: Value, shape: Sequence[int], name: str) -> Value:
    if x.shape != tuple(shape):
        raise BadValue(f"{name} has shape {x.shape}, but must have shape {tuple(shape)}")
    return x


def exact(x: Value) -> DType:
    return dtype_of(working(x.dtype))


def filled(value: Any, shape: Sequence[int], dtype: Any) -> Value:
    """A view of one element, which counts against the limit as if it were all there."""
    result = ir.constant(value, dtype).broadcast(shape)
    if ir.is_fixed(result):
        ir.declare(result.nbytes)
    return result


def along(x: Value, axis: int, rank: int) -> Value:
    """All the elements on one axis of many."""
    return ir.reshape(x, resized((1,) * rank, axis, x.size))


def counting(count: int, axis: int = 0, rank: int = 1) -> Value:
    """0 up to `count`."""
    return along(arange(count), axis, rank)


def flipped(x: Value, axis: int) -> Value:
    return x.sliced(axis, slice(None, None, -1))


def stacked(pieces: Sequence[Value], axis: int) -> Value:
    return concatenate([ir.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in pieces], axis)


def is_slight(inputs: Sequence[Value], shape: Sequence[int]) -> bool:
    """Whether NumPy should do it, once: it makes few elements from few constants."""
    counts = math.prod(shape), *(x.size for x in inputs)
    return all(map(ir.is_fixed, inputs)) and not any(ir.varies(n) or n > _FEW for n in counts)


def mapped(
    formula: Callable[..., Formula] | None,
    function: Callable[..., Any] | None,
    inputs: Sequence[Value],
    dtype: DType | None = None,
) -> Value:
    """Element by element, by a formula or by the NumPy function that equals it."""
    arrays = {f"input {place}": x for place, x in enumerate(inputs)}
    shape = broadcast_shapes({name: x.shape for name, x in arrays.items()})
    dtype = inputs[0].dtype if dtype is None else dtype
    is_text = any(x.dtype.hasobject for x in inputs)
    # What is constant at one size may vary at another, and must then have the same bits.
    is_alike = (
        formula is None or is_text or (is_slight(inputs, shape) and _is_exact(formula, inputs))
    )
    if function and is_alike:
        return ir.host(function, inputs, shape, dtype, math.prod(shape))
    assert formula is not None
    result: Value = pointwise(formula, arrays, dtype)
    return result


def _is_exact(formula: Callable[..., Formula], inputs: Sequence[Value]) -> bool:
    steps = formula(*map(f.operand, range(len(inputs)))).steps()
    return not any(step.is_costly and step.operation != "sqrt" for step in steps)


def converted(x: Value, dtype: DType) -> Value:
    """For floats, and for integers that the dtype can hold."""
    return x if x.dtype == dtype else mapped(lambda x: x, np.asarray, [x], dtype)


def from_the_start(indices: Value, size: int) -> Value:
    """Indices that count from the end made positive. Any out of range are left to be reported."""

    def function(i: Any, size: Any) -> Any:
        return np.where((-size <= i) & (i < 0), i + size, i)

    return mapped(wrapped_index, function, [indices, ir.constant(size, INT64)], INT64)
