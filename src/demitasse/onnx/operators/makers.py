"""Arrays from constants, from patterns and from chance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demitasse.errors import BadValue
from demitasse.graph.randomness import Source
from demitasse.graph.tracing import ModelTrace
from demitasse.graph.values import Value
from demitasse.ir.arguments import axis_of, bounded, integer
from demitasse.ir.dtypes import FLOAT32, INT64, is_float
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
    front: ModelTrace,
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
    return front.constant(*given[0])


@operator("ConstantOfShape")
def _constant_of_shape(front: ModelTrace, shape: Value, *, value: Any = None) -> Value:
    value = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return filled(front, value, numbers(front, shape), value.dtype)


@operator("Range")
def _range(
    front: ModelTrace, start: Value, limit: Value, delta: Value, *, stash_type: int = 1
) -> Value:
    first, stop, step = (number(front, x, "an input") for x in (start, limit, delta))
    if not step:
        raise BadValue("delta is 0")
    steps = math.ceil((stop - first) / step) if is_float(start.dtype) else -((first - stop) // step)
    count = max(steps, 0)
    return front.host(lambda: np.arange(count) * step + first, [], [count], start.dtype)


@operator("EyeLike")
def _eye_like(front: ModelTrace, x: Value, *, k: int, dtype: int = 0) -> Value:
    if x.ndim != 2:
        raise BadValue(f"the input has shape {x.shape}, but must have 2 axes")
    (rows, columns), kind = x.shape, dtype_from(dtype) if dtype else x.dtype
    return front.host(lambda: np.eye(rows, columns, k, kind), [], x.shape, kind)


@operator("Trilu")
def _trilu(front: ModelTrace, x: Value, k: Value | None = None, *, upper: int) -> Value:
    rows, columns = at_least(x, 2).shape[-2:]
    shift = max(min(number(front, k, "k") if k else 0, columns), -rows) - bool(upper)
    below = front.host(lambda: np.tri(rows, columns, shift, bool), [], (rows, columns), BOOL)
    zero = front.constant("" if x.dtype.hasobject else 0, x.dtype)
    return where(front, below, zero, x) if upper else where(front, below, x, zero)


@operator("OneHot")
def _one_hot(
    front: ModelTrace, indices: Value, depth: Value, values: Value, *, axis: int, site: NodeContext
) -> Value:
    count = integer(int(number(front, depth, "depth")), "depth", 0)
    axis, shape = axis_of(axis, indices.ndim + 1, "the result"), indices.shape
    if indices.dtype != INT64:
        indices = mapped(front, None, np.asarray, [indices], INT64)
    indices = from_the_start(front, indices, count) if site.version >= 11 else indices
    places = [
        front.reshape(indices, (*shape[:axis], 1, *shape[axis:])),
        counting(front, count, axis, len(shape) + 1),
    ]
    is_hot = mapped(front, lambda a, b: f.where(f.same(a, b), 1, 0), np.equal, places, BOOL)
    off, on = (front.reshape(values, [2]).picked(0, n) for n in (0, 1))
    return where(front, is_hot, on, off)


def _drawn(
    front: ModelTrace, draw: Callable[[Any], Any], shape: Sequence[int], dtype: Any, seed: Any
) -> Value:
    """`draw` takes a generator. A seed starts with the one that ONNX's reference has."""
    source = Source(None if seed is None else int(seed) % 2**32, np.random.RandomState)
    return front.host(lambda: draw(source.generator()), [], shape, dtype, is_random=True)


@operator("RandomNormal", "RandomNormalLike")
def _normal(
    front: ModelTrace,
    like: Any = None,
    *,
    mean: float,
    scale: float,
    shape: Any = None,
    dtype: int = 0,
    seed: Any = None,
) -> Value:
    kind, shape = dtype_from(dtype) if dtype else like.dtype, like.shape if like else shape
    return _drawn(front, lambda random: random.normal(mean, scale, shape), shape, kind, seed)


@operator("RandomUniform", "RandomUniformLike")
def _uniform(
    front: ModelTrace,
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

    return _drawn(front, draw, shape, kind, seed)


@operator("Dropout")
def _dropout(
    front: ModelTrace,
    x: Value,
    ratio: Any = None,
    training: Value | None = None,
    *,
    seed: Any = None,
    is_test: int = 1,
    site: NodeContext,
) -> list[Value]:
    if not (training and number(front, training, "training_mode")):
        return [x, front.constant(1, BOOL if site.version >= 10 else x.dtype).broadcast(x.shape)]
    share = bounded(
        0.5 if ratio is None else float(number(front, ratio, "ratio")), "ratio", 0, below=1
    )
    mask = _drawn(front, lambda random: random.random(x.shape) >= share, x.shape, BOOL, seed)
    terms = [x, mask, front.constant(1 / (1 - share), exact(x))]
    return [mapped(front, lambda x, mask, scale: x * mask * scale, None, terms), mask]
