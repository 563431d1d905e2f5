"""Fillers

The shape is the argument `shape`; or that of the input, or with `input_as_shape` the input's
values, followed by `extra_shape`. Random numbers repeat for a `random_seed` in the device option,
but are not those that Caffe2 draws.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import (
    alike,
    flattened,
    holding,
    integers_in,
    listed,
    of_one_dtype,
    with_rank,
)
from demitasse.caffe2.operators.indexing import flat_places
from demitasse.caffe2.runtime import tensors
from demitasse.caffe2.runtime.arguments import Ints, converted, is_list
from demitasse.caffe2.runtime.backward import Backward, lacks, stops
from demitasse.caffe2.runtime.fitting import in_dtype
from demitasse.caffe2.runtime.schema import OperatorContext, operator, register
from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.arguments import bounded, integer
from demitasse.ir.dtypes import FLOAT32, INT32, INT64, DType, NumPyArray, is_float, real
from demitasse.ir.values import Value
from demitasse.ops.movement import full, take
from demitasse.ops.series import arange


class Sizing(NamedTuple):
    shape: Any = ()
    extra_shape: Ints = ()
    input_as_shape: bool = False

    def of(self, like: Value | None) -> tuple[int, ...]:
        if not is_list(self.shape):
            raise BadType(f"shape is {self.shape!r}, but must be a list")
        if like is None:
            if self.extra_shape or self.input_as_shape:
                raise BadValue("extra_shape and input_as_shape need an input")
            sizes = converted("shape", "Ints", self.shape)
        elif self.shape:
            raise BadValue("the shape is given both as an argument and by an input")
        else:
            sizes = integers_in(like, "like") if self.input_as_shape else like.shape
        if ir.minimum(0, *(shape := (*sizes, *self.extra_shape))) < 0:
            raise BadValue(f"shape is {brief(shape)}, but sizes cannot be negative")
        return shape


def _typed(values: Any, dtype: DType, name: str) -> Any:
    """An argument's value or values in a dtype."""
    many = values if is_list(values) else [values]
    if len(many) and dtype.hasobject != isinstance(many[0], bytes):
        raise BadType(f"a value is {many[0]!r}, but the tensor has dtype {dtype}")
    if dtype.hasobject:
        return tensors.strings(many, (len(many),) if is_list(values) else ())
    return in_dtype(values, dtype, name)


def _constant(value: Any, dtype: Any) -> Any:
    """Without a dtype, an integer gives int64."""
    if is_list(value):
        raise BadType("value is a list, but must be one number or string")
    natural = INT64 if isinstance(value, int) else FLOAT32
    kind = natural if dtype is None else tensors.dtype_for(dtype)
    return _typed(value if value is not None else b"" if kind.hasobject else 0, kind, "value")


def _fill_gradient(backward: Backward) -> None:
    if backward.wants("given"):
        backward.give("given", backward.step("SumElements", *backward.blobs("dy")))


@operator("ConstantFill", gradient=_fill_gradient)
def _constant_fill(
    like: Value | None = None,
    given: Value | None = None,
    *,
    sizing: Sizing,
    value: Any = None,
    dtype: Any = None,
) -> Value:
    """One value throughout: the argument, by default 0, or the one element of `given`."""
    shape, fill = sizing.of(like), _constant(value, dtype)
    source = ir.constant(fill) if given is None else holding(given, (), "given")
    kind = source.dtype if dtype is None else fill.dtype
    if kind != source.dtype:
        source = ir.host(lambda one: _typed(one.item(), kind, "given"), [source], (), kind)
    return full(source, shape)


@operator("Float16ConstantFill")
def _half_fill(*, sizing: Sizing, value: float = 0.0) -> Value:
    """`ConstantFill` in float16."""
    return _constant_fill(sizing=sizing, value=value, dtype="float16")


@operator("DiagonalFill", gradient=stops)
def _diagonal(
    like: Value | None = None, *, sizing: Sizing, value: Any = None, dtype: Any = None
) -> Value:
    """Zeros, with `value` on the diagonal. With more than two axes, all must have one size."""
    shape, fill = sizing.of(like), _constant(value, dtype)
    if len(shape) < 2 or (len(shape) > 2 and any(size != shape[0] for size in shape)):
        raise BadValue(f"the shape {shape} has no diagonal")

    def filled(*shape: int) -> Any:
        np.fill_diagonal(result := np.zeros(shape, fill.dtype), fill)
        return result

    return ir.host(filled, [], shape, real(fill.dtype, "the result"), sizes=shape)


def _register_given(name: str, natural: str) -> None:
    def definition(
        like: Value | None = None,
        *,
        sizing: Sizing,
        values: Any = (),
        dtype: Any = None,
    ) -> Value:
        kind = tensors.dtype_for(natural if dtype is None or name else dtype)
        return holding(ir.constant(_typed(values, kind, "values")), sizing.of(like), "values")

    doc = f"The `values` as {natural}" + ("." if name else ", or in `dtype`.")
    register(f"GivenTensor{name}Fill", definition, doc=doc, gradient=stops)


for _name in "Int16", "Int64", "Double", "Bool", "String":
    _register_given(_name, _name.lower())
_register_given("", "float")
_register_given("Int", "int32")


@operator("GivenTensorByteStringToUInt8Fill", gradient=stops)
def _given_bytes(like: Value | None = None, *, sizing: Sizing, values: Any) -> Value:
    """The bytes of the one string in `values`, as uint8."""
    if not is_list(values) or len(values) != 1 or not isinstance(values[0], bytes):
        raise BadType("values must be a list of one string")
    return holding(ir.constant(np.frombuffer(values[0], np.uint8)), sizing.of(like), "values")


@operator("RangeFill", gradient=stops)
def _range_fill(like: Value | None = None, *, sizing: Sizing) -> Any:
    """0, 1, 2 and so on, as float32."""
    shape = sizing.of(like)
    return ir.reshape(arange(math.prod(shape), dtype=FLOAT32), shape)


def _drawn(draw: Callable[..., Any], shape: tuple[int, ...], dtype: DType, *inputs: Value) -> Value:
    """`draw` takes the inputs' arrays, and then the shape."""
    return ir.host(draw, inputs, shape, dtype, is_random=True, sizes=[shape])


def _between(
    site: OperatorContext, dtype: DType, low: Any, high: Any, shape: tuple[int, ...]
) -> Any:
    if not is_float(dtype):
        return site.random.integers(low, high, shape, dtype, endpoint=True)
    values = site.random.random(shape, np.float32)
    if high - low > float(np.finfo(np.float32).max):
        return (values.astype(float) * (high - low) + low).astype(np.float32)
    values *= np.float32(high - low)
    values += np.float32(low)
    return np.minimum(values, np.float32(high), out=values)


def _range_of(dtype: DType, ends: list[Any]) -> list[Any]:
    limits = np.finfo(dtype) if is_float(dtype) else np.iinfo(dtype)
    if not float(limits.min) <= ends[0] <= ends[1] <= float(limits.max):
        raise BadValue(f"min and max are {ends}, but must be a range of {dtype}")
    return ends


def _register_uniform(name: str, dtype: DType) -> None:
    def definition(
        like: Value | None = None,
        low: Value | None = None,
        high: Value | None = None,
        *,
        site: OperatorContext,
        sizing: Sizing,
        **given: float,
    ) -> Value:
        shape = sizing.of(like)
        if (low is None) != (high is None):
            raise BadValue("low and high must both be inputs, or neither")
        if low is None or high is None:
            ends = _range_of(dtype, list(given.values()))
            return _drawn(partial(_between, site, dtype, *ends), shape, dtype)

        def draw(low: NumPyArray, high: NumPyArray, shape: tuple[int, ...]) -> Any:
            ends = [0, 0] if shape and low.item() > high.item() else [low.item(), high.item()]
            low, high = _range_of(dtype, ends)
            return _between(site, dtype, low, high, shape)

        bounds = [holding(x, (), "a bound") for x in (low, high)]
        is_empty = ir.host(lambda low, high: low.item() > high.item(), bounds, (), INT64)
        rows = [size * (1 - ir.read_sizes(is_empty)[0]) for size in shape[:1]]
        return _drawn(draw, (*rows, *shape[1:]), dtype, *bounds)

    doc = f"Random {dtype}, evenly from `min` to `max`, or from `low` to `high`."
    kind = float if is_float(dtype) else int
    gradient, defaults = (
        lacks("low high") if kind is float else stops,
        {"min": kind(0), "max": kind(1)},
    )
    register(name, definition, doc=doc, gradient=gradient, defaults=defaults)


_register_uniform("UniformFill", FLOAT32)
_register_uniform("UniformIntFill", INT32)
_register_uniform("Float16UniformFill", np.dtype("float16"))


@operator("UniqueUniformFill", gradient=stops)
def _unique(
    like: Value | None = None,
    avoid: Value | None = None,
    *,
    site: OperatorContext,
    sizing: Sizing,
    min: int,
    max: int,
    dtype: Any = "int32",
) -> Value:
    """Distinct random integers from `min` to `max`, none of them in `avoid`."""
    shape, kind, span = sizing.of(like), tensors.dtype_for(dtype), max - min + 1
    if kind.kind != "i" or not np.iinfo(kind).min <= min <= max <= np.iinfo(kind).max or span >> 63:
        raise BadValue(f"min and max are {min} and {max}, but must be a range of {kind}")

    def draw(avoided: NumPyArray, shape: tuple[int, ...]) -> Any:
        gaps = np.unique(avoided[(avoided >= min) & (avoided <= max)]).astype(np.int64) - min
        if (count := math.prod(shape)) > span - gaps.size:
            raise BadValue(f"{count} values are asked for, but only {span - gaps.size} are allowed")
        ranks = site.random.choice(span - gaps.size, count, replace=False)
        return ranks + np.searchsorted(gaps - np.arange(gaps.size), ranks, "right") + min

    avoid = avoid or ir.constant([], kind)
    real(avoid.dtype, "avoid")
    return _drawn(draw, shape, kind, avoid)


def _normal(site: OperatorContext, mean: float, std: float, shape: tuple[int, ...]) -> Any:
    return site.random.standard_normal(shape, FLOAT32) * np.float32(std) + np.float32(mean)


@operator("GaussianFill", gradient=stops)
def _gaussian(
    like: Value | None = None,
    *,
    site: OperatorContext,
    sizing: Sizing,
    mean: float = 0.0,
    std: float = 1.0,
) -> Value:
    """Random float32 from a normal distribution."""
    shape, std = sizing.of(like), bounded(std, "std", 0)
    return _drawn(partial(_normal, site, mean, std), shape, FLOAT32)


def _with_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    if len(shape) <= axis:
        raise BadValue(f"the shape is {shape}, but needs an axis {axis}")
    return shape


def _fan(shape: tuple[int, ...], axis: int) -> int:
    return max(math.prod(shape[:axis] + shape[axis + 1 :]), 1)


@operator("XavierFill", gradient=stops)
def _xavier(like: Value | None = None, *, site: OperatorContext, sizing: Sizing) -> Value:
    """Random float32, evenly within `sqrt(3 / n)` of 0, for `n` elements in an item of axis 0."""

    def draw(shape: tuple[int, ...]) -> Any:
        reach = math.sqrt(3 / _fan(shape, 0))
        return _between(site, FLOAT32, -reach, reach, shape)

    return _drawn(draw, _with_axis(sizing.of(like), 0), FLOAT32)


@operator("MSRAFill", gradient=stops)
def _msra(like: Value | None = None, *, site: OperatorContext, sizing: Sizing) -> Value:
    """Normal float32 of variance `2 / n`, for `n` elements in an item of axis 1."""

    def draw(shape: tuple[int, ...]) -> Any:
        return _normal(site, 0, math.sqrt(2 / _fan(shape, 1)), shape)

    return _drawn(draw, _with_axis(sizing.of(like), 1), FLOAT32)


def _sampled(site: OperatorContext, totals: NumPyArray, count: int) -> NumPyArray:
    """So many places for each row of running totals."""
    if not len(totals) * count:
        return np.zeros((len(totals), count), int)
    steps = np.diff(totals, prepend=0)
    if not (np.isfinite(totals).all() and (steps >= 0).all() and (steps > 0).any(-1).all()):
        raise BadValue("weights must be finite and not negative, with one above 0 in each row")
    draws = site.random.random((len(totals), count)) * totals[:, -1:]
    if len(totals) == 1:
        return np.searchsorted(totals[0], draws, "right")
    return np.asarray(np.count_nonzero(totals[:, None] <= draws[..., None], -1))


@operator("WeightedSample", "indices y?", gradient=lacks("values"))
def _sample(weights: Value, values: Value | None = None, *, site: OperatorContext) -> list[Value]:
    """A random place in each row, as likely as its weight, and the value at that place."""
    with_rank(weights, "weights", 2, 2)
    real(weights.dtype, "weights")
    if not weights.size:  # With nothing to choose from, there are no samples.
        return [ir.constant([], INT32), flattened(values or weights)]

    def draw(weights: NumPyArray, shape: tuple[int, ...]) -> NumPyArray:
        return _sampled(site, np.cumsum(weights, 1, float), 1).reshape(shape)

    places = _drawn(draw, weights.shape[:1], INT32, weights)
    if values is None:
        return [places]
    alike(weights=weights, values=values)
    flat = flat_places(arange(places.size), places, values.shape[1])
    return [places, take(flattened(values), flat)]


@operator("WeightedMultiSampling", "indices", gradient=stops)
def _samples(
    totals: Value, like: Value | None = None, *, site: OperatorContext, num_samples: int = 0
) -> Value:
    """Random places in a vector, from the running totals of their weights."""
    with_rank(totals, "totals", 1, 1)
    real(totals.dtype, "totals")

    def draw(totals: NumPyArray, shape: tuple[int, ...]) -> NumPyArray:
        return _sampled(site, totals[None].astype(float), math.prod(shape)).reshape(shape)

    shape = like.shape if like else (integer(num_samples, "num_samples", 0),)
    return _drawn(draw, shape, INT32, totals)


def _steps(*ends: Any) -> int:
    start, stop, step = ends
    if step == 0:
        raise BadValue("Step size cannot be 0")
    if is_float(step.dtype):
        steps = float(np.ceil((stop - start) / step))
        count = int(steps) if math.isfinite(steps) else 0
    else:
        count = -((int(start) - int(stop)) // int(step))
    return min(max(count, 0), 2**63 - 1)


@operator("Range", inputs="start? stop step?", gradient=lacks("start step"))
def _range(*ends: Value) -> Value:
    """As Python's `range`, for floats too."""
    of_one_dtype(**listed("inputs", ends))
    dtype = real(ends[0].dtype, "an input")
    given, (zero, one) = [holding(x, (), "an input") for x in ends], np.array([0, 1], dtype)
    start, stop, step = [*[ir.constant(zero)] * (len(given) == 1), *given, ir.constant(one)][:3]
    (count,) = ir.read_sizes(ir.host(_steps, [start, stop, step], (), INT64))
    exact = dtype if is_float(dtype) else INT64

    def values(start: NumPyArray, step: NumPyArray, count: int) -> Any:
        return np.arange(count).astype(exact) * step.astype(exact) + start.astype(exact)

    return ir.host(values, [start, step], [count], dtype, sizes=[count])
