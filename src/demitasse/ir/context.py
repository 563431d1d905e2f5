"""What an operator can ask of the current interpreter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.interpreter import current
from demitasse.ir.nodes import Copy, Empty, Require
from demitasse.ir.primitive import Array, Arrays, Primitive
from demitasse.ir.spec import Spec
from demitasse.ir.tracer import Tracer
from demitasse.ir.values import Value

A = TypeVar("A")


def array(value: Any, name: str) -> Array:
    """The argument called `name` as an array, with no copy if it is one already."""
    return current().array(value, name)


def integers(value: Any, name: str) -> Array:
    """As `array`, but an empty list holds integers."""
    return current().integers(value, name)


def apply(primitive: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
    """The outputs of a primitive. `out`, if given, becomes the only one."""
    return current().apply(primitive, inputs, out)


def read_sizes(sizes: Array) -> list[Any]:
    """The entries of an array of integers, as sizes. They are None if only shapes are known."""
    return current().read_sizes(sizes)


def reshape(x: A, shape: Sequence[int]) -> A:
    result: A = current().reshape(x, tuple(shape))
    return result


def narrow(x: A, axis: int, start: int, stop: int) -> A:
    """A range of one axis, with no copy."""
    result: A = current().narrow(x, axis, start, stop)
    return result


def count(primitive: Primitive, inputs: Arrays) -> Any:
    """The one integer that a primitive gives, as a size."""
    return read_sizes(apply(primitive, inputs)[0])[0]


def first(x: Array, count: Any) -> Array:
    """The first entries of a 1-D array, by a count from `read_sizes`."""
    return placeholder([count], x.dtype) if count is None else narrow(x, 0, 0, count)


# The rest are for traces alone.


def tracer() -> Tracer:
    if not isinstance(found := current(), Tracer):
        raise TypeError("nothing is being traced")
    return found


def update(primitive: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
    """Apply a primitive whose outputs are its leading inputs, which are called `names`."""
    tracer().update(primitive, inputs, names)


def constant(values: Any, dtype: Any = None) -> Value:
    """An array of numbers, among which may be sizes and a call's own numbers."""
    return tracer().constant(values, dtype)


def host(
    function: Callable[..., Any],
    inputs: Sequence[Value],
    shape: Sequence[int],
    dtype: Any,
    flops: int = 0,
    is_random: bool = False,
    sizes: Sequence[Any] = (),
) -> Value:
    """`function(*inputs, *sizes)`, in NumPy at each run. It must not close over a size."""
    return tracer().host(function, inputs, Spec(shape, dtype), flops, is_random, sizes)


def foreign(function: Callable[..., Sequence[Any]], inputs: Sequence[Value]) -> list[Value]:
    """The results of a NumPy function, whose shapes may depend on any values."""
    return tracer().foreign(function, inputs)


def read(x: Value) -> NumPyArray:
    """The values themselves. Other values will need another trace, so prefer `read_sizes`."""
    return tracer().read(x)


def is_fixed(x: Value) -> bool:
    """Whether it is the same at every run."""
    return tracer().is_fixed(x)


def declare(size: int) -> None:
    """Count bytes that will be allocated on the word of a file."""
    if (budget := tracer().budget) is not None:
        budget.declare(size)


def copy(x: Value) -> Value:
    """In row-major memory of its own."""
    return tracer().apply(Copy(), [x])[0]


def empty(shape: Sequence[int], dtype: Any) -> Value:
    """An array of which an update will set every element."""
    return tracer().apply(Empty(Spec(shape, dtype)), [])[0]


def placeholder(shape: Sequence[Any], dtype: Any) -> Value:
    """Zeros, for nodes that will be dropped or that need only a shape."""
    if tracer().is_abstract:
        return empty(shape, dtype)
    if np.dtype(dtype).hasobject:
        return host(lambda shape: np.zeros(shape, dtype), [], shape, dtype, sizes=[(*shape,)])
    return copy(constant(0, dtype).broadcast(shape))


def require(x: Value) -> None:
    """Compute it even if no result needs it, for the checks on the way."""
    tracer().apply(Require(), [x])
