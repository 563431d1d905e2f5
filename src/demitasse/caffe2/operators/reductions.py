"""Reductions

Results keep the dtype of the data. Every element that ties for a maximum gets its whole gradient.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from demitasse import ir
from demitasse.caffe2.operators.arithmetic import Broadcasting, aligned
from demitasse.caffe2.operators.common import fitted, holding, integers_in, pullback, with_rank
from demitasse.caffe2.runtime.arguments import Ints
from demitasse.caffe2.runtime.backward import Backward, stops
from demitasse.caffe2.runtime.schema import operator, register
from demitasse.ir.arguments import axis_of
from demitasse.ir.dtypes import FLOAT64, INT64, dtype_of, floating, is_float, real, working
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import find_extreme, reduce_axes, summed, without_axes
from demitasse.ops.elementwise import evaluated, parameter, pointwise
from demitasse.ops.reductions import reduce_back, reduce_front

# The first or the last axes


def _end(end: str, reduce: Any, x: Value, count: int, **more: Any) -> Value:
    function = reduce_front if end == "Front" else reduce_back
    result: Value = function(x, reduce, num_dims=count, ties="all", dtype=x.dtype, **more)
    return result


def _shape_meant(given: Value, dy: Value, count: int) -> tuple[int, ...]:
    """The older form gives the input's shape in its place, which only `dy` can tell from data."""
    if given.ndim != 1 or given.dtype != INT64 or given.size != dy.ndim + count:
        return given.shape
    if dy.dtype == INT64 and count <= 1 and dy.shape == given.shape[count:]:
        return given.shape
    return tuple(integers_in(given, "x"))


def _register_end(end: str, reducer: str) -> None:
    reduce = reducer.lower()

    def forward(x: Value, lengths: Value | None = None, *, num_reduce_dim: int = 1) -> Value:
        return _end(end, reduce, x, num_reduce_dim, lengths=lengths)

    def of_max(
        dy: Value,
        x: Value,
        y: Value,
        lengths: Value | None = None,
        *,
        num_reduce_dim: int = 1,
    ) -> list[Value]:
        return pullback(partial(forward, lengths=lengths, num_reduce_dim=num_reduce_dim), dy, x=x)

    def of_linear(
        dy: Value, x: Value, lengths: Value | None = None, *, num_reduce_dim: int = 1
    ) -> Any:
        exact = dy if is_float(dy.dtype) else pointwise(lambda x: x, {"dy": dy}, FLOAT64)
        x = ir.placeholder(_shape_meant(x, dy, num_reduce_dim), exact.dtype)
        (dx,) = of_max(exact, x, x, lengths, num_reduce_dim=num_reduce_dim)
        if exact is dy:
            return dx
        # A quotient that is whole may have been computed just below it.
        return ir.host(lambda dx: dx * (1 + 2**-50), [dx], dx.shape, dy.dtype)

    which = "first" if end == "Front" else "last"
    doc = f"The {reduce} over the {which} axes. `lengths` limits each element to so many terms."
    register(f"Reduce{end}{reducer}", forward, doc=doc)
    register(f"Reduce{end}{reducer}Gradient", of_max if reduce == "max" else of_linear, "dx")


for _pair in itertools.product(["Front", "Back"], ["Sum", "Mean", "Max"]):
    _register_end(*_pair)


def _weighted_gradient(backward: Backward) -> None:
    shape = f"_{backward.op.output[0]}_dims"
    backward.emit("Shape", "x", [shape], inherits=False)
    backward.emit("ReduceFrontWeightedSumGradient", [*backward.blobs("weights dy"), shape], "dx")
    if backward.argument("grad_on_weights", True):
        terms = backward.step("Mul", *backward.blobs("x dy"), broadcast=1)
        rows = backward.step("Flatten", terms, axis=backward.argument("num_reduce_dim", 1))
        backward.give("weights", backward.step("ReduceBackSum", rows))


@operator("ReduceFrontWeightedSum", gradient=_weighted_gradient)
def _weighted(
    x: Value, weights: Value, *, num_reduce_dim: int = 1, grad_on_weights: bool = True
) -> Value:
    """The sum over the first axes, with a weight for each term."""
    each = holding(weights, [math.prod(x.shape[:num_reduce_dim])], "weights")
    each = ir.reshape(each, without_axes(x.shape, range(num_reduce_dim, x.ndim)))
    return _end("Front", "sum", x, num_reduce_dim, weights=each)


@operator("ReduceFrontWeightedSumGradient", "dx")
def _weighted_dx(
    weights: Value, dy: Value, shape: Value, *, num_reduce_dim: int = 1
) -> list[Value]:
    x = ir.placeholder(integers_in(shape, "shape"), dy.dtype)
    return pullback(partial(_weighted, weights=weights, num_reduce_dim=num_reduce_dim), dy, x=x)


# Any axes

#: For each reducer, the slope from the gradient, the input, the result and one over the count.
_SLOPES: dict[str, Callable[..., Formula]] = {
    "Sum": lambda g, x, y, share: g,
    "Mean": lambda g, x, y, share: g * share,
    "Max": lambda g, x, y, share: f.where(f.same(x, y), g, 0),
    "Min": lambda g, x, y, share: f.where(f.same(x, y), g, 0),
    "L1": lambda g, x, y, share: g * f.sign(x),
    "L2": lambda g, x, y, share: f.where(f.same(y, 0), 0, g * (x / y)),
}


def _axes(x: Value, axes: Ints) -> set[int]:
    return {axis_of(axis, x.ndim, "x") for axis in axes} or set(range(x.ndim))


def _over(reducer: str, x: Value, axes: set[int], keepdims: bool) -> Value:
    shape, dtype = without_axes(x.shape, axes), real(x.dtype, "x")
    if reducer == "L1":
        y: Value = summed(abs, {"x": x}, shape, dtype)
    elif reducer == "L2":  # In float64, where the squares of float32 cannot overflow.
        squares = summed(lambda x: x * x, {"x": x}, shape, FLOAT64)
        y = pointwise(f.sqrt, {"squares": squares}, floating(dtype, "x"))
    else:
        y = reduce_axes(x, reducer.lower(), axes)
    return ir.reshape(y, [n for axis, n in enumerate(shape) if keepdims or axis not in axes])


def _slope(reducer: str, dy: Value, x: Value, y: Value, axes: set[int]) -> Any:
    shape = without_axes(x.shape, axes)
    dy, y = fitted(dy, shape, "dy"), fitted(y, shape, "y")
    dtype = dtype_of(working(floating(dy.dtype, "dy")))
    a, b = (math.prod(shape), ir.maximum(x.size, 1)) if reducer == "Mean" else (1, 1)
    if ir.varies(a) or ir.varies(b):
        counts = {name: parameter(n, name, FLOAT64) for name, n in [("a", a), ("b", b)]}
        share = pointwise(Formula.__truediv__, counts, dtype)
    else:
        share = a / b
    return evaluated(_SLOPES[reducer], dy=dy, x=x, y=y, share=share)


def _register_axes(reducer: str) -> None:
    def forward(x: Value, *, axes: Ints = (), keepdims: bool = True) -> Value:
        return _over(reducer, x, _axes(x, axes), keepdims)

    def backward(dy: Value, x: Value, y: Value, *, axes: Ints = ()) -> Any:
        return _slope(reducer, dy, x, y, _axes(x, axes))

    what = f"{reducer} norm" if "L" in reducer else reducer.lower()
    register(f"Reduce{reducer}", forward, doc=f"The {what} over `axes`, by default all.")
    register(f"Reduce{reducer}Gradient", backward, "dx")


def _register_matrix_max(name: str, axis: int) -> None:
    def forward(x: Value) -> Value:
        with_rank(x, "x", 3, 3)
        return _over("Max", x, {axis}, False)

    def backward(x: Value, y: Value, dy: Value) -> Any:
        with_rank(x, "x", 3, 3)
        return _slope("Max", dy, x, y, {axis})

    register(name, forward, doc=f"The max over axis {axis} of a batch of matrices.")
    register(f"{name}Gradient", backward, "dx")


def _register_place(name: str) -> None:
    def forward(x: Value, *, axis: int = -1, keepdims: bool = True) -> Value:
        axis = axis_of(axis, x.ndim, "x")
        places: Value = find_extreme(x, name.lower(), axis)
        return ir.reshape(places, without_axes(x.shape, [axis])) if keepdims else places

    doc = f"The first place of the {name[3:].lower()} along an axis."
    register(name, forward, "indices", doc=doc, gradient=stops)


for _reducer in _SLOPES:
    _register_axes(_reducer)
_register_matrix_max("RowwiseMax", 2)
_register_matrix_max("ColwiseMax", 1)
_register_place("ArgMax")
_register_place("ArgMin")


# All elements


@operator("SumElementsInt")
def _sum_integers(x: Value) -> Value:
    """The sum of all elements, with shape ()."""
    return _sum_elements(x)


@operator("SumElements")
def _sum_elements(x: Value, *, average: bool = False) -> Value:
    """The sum or the mean of all elements, with shape ()."""
    return _over("Mean" if average else "Sum", x, _axes(x, ()), False)


@operator("SumElementsGradient", "dx")
def _sum_elements_gradient(x: Value, dy: Value, *, average: bool = False) -> Any:
    return _slope("Mean" if average else "Sum", dy, x, dy, _axes(x, ()))


@operator("SumSqrElements")
def _sum_squares(x: Value, *, average: bool = False) -> Any:
    """The sum or the mean of the squares of all elements, with shape ()."""
    total = summed(lambda x: x * x, {"x": x}, (), floating(x.dtype, "x"))
    return (
        evaluated(Formula.__truediv__, total=total, n=ir.maximum(x.size, 1)) if average else total
    )


@operator("SumReduceLike")
def _sum_like(a: Value, b: Value, *, rule: Broadcasting) -> Value:
    """`a`, summed down to the shape of `b` as `broadcast=1` would line that up with it."""
    shape = aligned(a, b, rule._replace(broadcast=True)).shape
    total: Value = summed(lambda x: x, {"a": a}, shape, real(a.dtype, "a"))
    return ir.reshape(total, b.shape)


def _tail_gradient(backward: Backward) -> None:
    x, dy, dx = backward.blobs("x dy dx")
    backward.step("RowMul", backward.filled(x, 1), dy, into=dx)


@operator("ReduceTailSum", gradient=_tail_gradient)
def _sum_tail(x: Value) -> Value:
    """The sum over all axes but the first."""
    with_rank(x, "x", 1)
    return _over("Sum", x, set(range(1, x.ndim)), False)
