"""Arrays from constants, from patterns and from chance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import axis_of, bounded, integer
from demitasse.ir.dtypes import FLOAT32, INT64, is_float
from demitasse.ir.randomness import Source
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.onnx.operators.binary import where
from demitasse.onnx.operators.common import (
    BOOL,
    at_least,
    counting,
    exact,
    filled,
    from_the_start,
    mapped,
    number,
    numbers,
)
from demitasse.onnx.registry import NodeContext, operator
from demitasse.onnx.tensors import dtype_from


@operator("Constant")
def constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_string: Any = None,
    value_strings: Any = None,
) -> Value:
    values = value, value_float, value_floats, value_int, value_ints, value_string, value_strings
    dtypes = None, FLOAT32, FLOAT32, INT64, INT64, object, object
    given = [pair for pair in zip(values, dtypes, strict=True) if pair[0] is not None]
    if len(given) != 1:
        raise BadValue(f"it has {len(given)} values, but must have one")
    return ir.constant(*given[0])


@operator("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: Any = None) -> Value:
    value = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return filled(value, numbers(shape), value.dtype)


@operator("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, stop, step = (number(x, "an input") for x in (start, limit, delta))
    if not step:
        raise BadValue("delta is 0")
    steps = math.ceil((stop - first) / step) if is_float(start.dtype) else -((first - stop) // step)
    count = max(steps, 0)
    return ir.host(lambda: np.arange(count) * step + first, [], [count], start.dtype)


@operator("EyeLike")
def _eye_like(x: Value, *, k: int, dtype: int = 0) -> Value:
    if x.ndim != 2:
        raise BadValue(f"the input has shape {x.shape}, but must have 2 axes")
    (rows, columns), kind = x.shape, dtype_from(dtype) if dtype else x.dtype
    return ir.host(lambda: np.eye(rows, columns, k, kind), [], x.shape, kind)


@operator("Trilu")
def _trilu(x: Value, k: Value | None = None, *, upper: int) -> Value:
    rows, columns = at_least(x, 2).shape[-2:]
    shift = max(min(number(k, "k") if k else 0, columns), -rows) - bool(upper)
    below = ir.host(lambda: np.tri(rows, columns, shift, bool), [], (rows, columns), BOOL)
    zero = ir.constant("" if x.dtype.hasobject else 0, x.dtype)
    return where(below, zero, x) if upper else where(below, x, zero)


@operator("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int, site: NodeContext) -> Value:
    count = integer(int(number(depth, "depth")), "depth", 0)
    axis, shape = axis_of(axis, indices.ndim + 1, "the result"), indices.shape
    if indices.dtype != INT64:
        indices = mapped(None, np.asarray, [indices], INT64)
    indices = from_the_start(indices, count) if site.version >= 11 else indices
    places = [
        ir.reshape(indices, (*shape[:axis], 1, *shape[axis:])),
        counting(count, axis, len(shape) + 1),
    ]
    is_hot = mapped(lambda a, b: f.where(f.same(a, b), 1, 0), np.equal, places, BOOL)
    off, on = (ir.reshape(values, [2]).picked(0, n) for n in (0, 1))
    return where(is_hot, on, off)


def _drawn(draw: Callable[[Any], Any], shape: Sequence[int], dtype: Any, seed: Any) -> Value:
    """`draw` takes a generator. A seed starts with the one that ONNX's reference has."""
    source = Source(None if seed is None else int(seed) % 2**32, np.random.RandomState)
    return ir.host(lambda: draw(source.generator()), [], shape, dtype, is_random=True)


@operator("RandomNormal", "RandomNormalLike")
def _normal(
    like: Any = None,
    *,
    mean: float,
    scale: float,
    shape: Any = None,
    dtype: int = 0,
    seed: Any = None,
) -> Value:
    kind, shape = dtype_from(dtype) if dtype else like.dtype, like.shape if like else shape
    return _drawn(lambda random: random.normal(mean, scale, shape), shape, kind, seed)


@operator("RandomUniform", "RandomUniformLike")
def _uniform(
    like: Any = None,
    *,
    low: float,
    high: float,
    shape: Any = None,
    dtype: int = 0,
    seed: Any = None,
) -> Value:
    kind, shape = dtype_from(dtype) if dtype else like.dtype, like.shape if like else shape

    def draw(random: Any) -> Any:
        """Rounding must not reach `high`."""
        values = (random.random(shape) * (high - low) + low).astype(kind)
        first, end = np.array([low, high], kind)
        return np.where(values == end, np.nextafter(end, first), values)

    return _drawn(draw, shape, kind, seed)


@operator("Dropout")
def _dropout(
    x: Value,
    ratio: Any = None,
    training: Value | None = None,
    *,
    seed: Any = None,
    is_test: int = 1,
    site: NodeContext,
) -> list[Value]:
    if not (training and number(training, "training_mode")):
        return [x, ir.constant(1, BOOL if site.version >= 10 else x.dtype).broadcast(x.shape)]
    share = bounded(0.5 if ratio is None else float(number(ratio, "ratio")), "ratio", 0, below=1)
    mask = _drawn(lambda random: random.random(x.shape) >= share, x.shape, BOOL, seed)
    terms = [x, mask, ir.constant(1 / (1 - share), exact(x))]
    return [mapped(lambda x, mask, scale: x * mask * scale, None, terms), mask]
