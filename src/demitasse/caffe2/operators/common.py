"""Checks and steps that many definitions share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from demitasse import ir
from demitasse.caffe2.runtime.backward import Backward
from demitasse.errors import BadIndex, BadType, BadValue
from demitasse.ir.arguments import choice, plural
from demitasse.ir.dtypes import DType, floating, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import pointwise
from demitasse.ops.gradients import vjp


def pullback(function: Callable[..., Any], dy: Value, **arrays: Value | None) -> list[Value]:
    """The gradients of `function(*arrays)`, but for absent ones.

    The trace drops the forward nodes unless the gradient needs their results.
    """
    for name, array in {**arrays, "dy": dy}.items():
        if array is not None:
            floating(array.dtype, name)
    return vjp(function, [*arrays.values()], lambda y: fitted(dy, y.shape, "dy"))


def fitted(x: Value, shape: Sequence[int], name: str) -> Value:
    """An array in a shape that differs from its own at most by axes of size 1."""
    if [size for size in x.shape if size != 1] != [size for size in shape if size != 1]:
        raise BadValue(f"{name} has shape {x.shape}, but must have shape {tuple(shape)}")
    return ir.reshape(x, shape)


def holding(x: Value, shape: Sequence[int], name: str) -> Value:
    """An array in another shape of as many elements."""
    if x.size != math.prod(shape):
        wanted = plural(math.prod(shape), "element")
        raise BadValue(f"{name} has shape {x.shape}, but must have {wanted}")
    return ir.reshape(x, shape)


def alike(**arrays: Value) -> None:
    """Require one shape of all."""
    (first, shape), *others = ((name, array.shape) for name, array in arrays.items())
    for name, other in others:
        if other != shape:
            raise BadValue(f"{name} has shape {other}, but {first} has shape {shape}")


def of_one_dtype(**arrays: Value) -> None:
    (first, dtype), *others = ((name, array.dtype) for name, array in arrays.items())
    for name, other in others:
        if other != dtype:
            raise BadType(f"{name} has dtype {other}, but {first} has dtype {dtype}")


def require_bools(mask: Value) -> None:
    if mask.dtype != bool:
        raise BadType(f"mask has dtype {mask.dtype}, but must be bool")


def listed(name: str, arrays: Sequence[Value]) -> dict[str, Value]:
    return {f"{name}[{number}]": array for number, array in enumerate(arrays)}


def with_rank(x: Value, name: str, least: int, most: int | None = None) -> None:
    if x.ndim < least or (most is not None and x.ndim > most):
        rule = (
            f"{least} or more" if most is None else f"{least} to {most}" if most > least else least
        )
        raise BadValue(f"{name} has shape {x.shape}, but the number of its axes must be {rule}")


def cut_at(x: Value, axis: int, name: str = "x") -> int:
    """An axis before which to cut the shape in two, which may be one past the last."""
    if not -x.ndim <= axis <= x.ndim:
        raise BadIndex(f"axis is {axis}, but {name} has {plural(x.ndim, 'axis', 'axes')}")
    return axis + x.ndim * (axis < 0)


def matrix(x: Value, axis: int = 1, name: str = "x") -> Value:
    """The axes before `axis` as rows, and the rest as columns."""
    axis = cut_at(x, axis, name)
    return ir.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def is_nhwc(order: str) -> bool:
    return choice(order.upper(), "order", ("NCHW", "NHWC")) == "NHWC"


def integers_in(x: Value, name: str) -> list[int]:
    """As sizes, so that other values need no other trace."""
    require_integers(x.dtype, name)
    return ir.read_sizes(x)


def one_integer(x: Value, name: str) -> int:
    return integers_in(holding(x, [1], name), name)[0]


def converted_to(x: Value, dtype: DType) -> Value:
    y: Value = x if x.dtype == dtype else pointwise(lambda x: x, {"x": x}, dtype)
    return y


def flattened(x: Value) -> Value:
    return ir.reshape(x, [x.size])


def column(x: Value, rank: int = 2) -> Value:
    """The elements along the first of so many axes."""
    return ir.reshape(x, (x.size, *[1] * (rank - 1)))


def indicator(condition: Formula) -> Formula:
    return f.where(condition, 1, 0)


def gradients_or_zeros(backward: Backward) -> list[str]:
    """A blob for the gradient of each output, even of one that no loss depends on."""
    grads = []
    for number, name in enumerate(backward.op.output):
        if backward.given[number] is None:
            grads.append(f"_{name}_grad_zeros")
            backward.emit("ConstantFill", [name], grads[-1:], inherits=False, value=0.0)
        else:
            grads.append(backward.output_gradient(number))
    return grads
