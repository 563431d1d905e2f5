"""Arrays from constants, from patterns and from chance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import axis_of, bounded, integer
from demitasse.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, is_float
from demitasse.ir.randomness import RandomStream
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.onnx.operators.binary import where
from demitasse.onnx.operators.common import (
    BOOL,
    at_least,
    converted,
    counting,
    exact,
    filled,
    from_the_start,
    mapped,
    number,
    one_size,
    single,
    sizes,
)
from demitasse.onnx.registry import NodeContext, operator
from demitasse.onnx.sizes import known
from demitasse.onnx.tensors import dtype_from
from demitasse.ops.series import arange


@operator("Constant")
def constant(
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_string: Any = None,
    value_strings: Any = None,
) -> Value:
    value = sparse_value if value is None else value
    values = value, value_float, value_floats, value_int, value_ints, value_string, value_strings
    dtypes = None, FLOAT32, FLOAT32, INT64, INT64, object, object
    given = [pair for pair in zip(values, dtypes, strict=True) if pair[0] is not None]
    if len(given) != 1:
        raise BadValue(f"it has {len(given)} values, but must have one")
    return ir.constant(*given[0])


@operator("ConstantOfShape")
def _constant_of_shape(shape: Value, *, value: Any = None) -> Value:
    value = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return filled(value, sizes(shape), value.dtype)


def _whole(x: Value) -> int | None:
    """The integer that it holds, unless it is a float that has a fraction or comes from data."""
    if not is_float(x.dtype) or known(x):
        return one_size(x, "an input")
    if ir.is_fixed(x) and (value := number(x, "an input")) % 1 == 0 and abs(value) <= 1 << 24:
        return int(value)
    return None


@operator("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    ends = [single(x, "an input") for x in (start, limit, delta)]
    first, stop, step = map(_whole, ends)
    if not (number(delta, "delta") if step is None else step):
        raise BadValue("delta is 0")
    if first is not None and stop is not None and step is not None:
        count = -((first - stop) // step)
        result: Value = arange(count if count >= 0 else 0, first, step, start.dtype)
        return result
    terms = [converted(x, FLOAT64) for x in ends]
    steps = mapped(lambda a, b, step: _steps((b - a) / step), None, terms, INT64)
    if (count := one_size(steps, "the length")) < 0:
        raise BadValue("start, limit and delta must give a finite length")
    terms[1] = arange(count)
    return mapped(lambda a, n, step: n * step + a, None, terms, start.dtype)


def _steps(span: f.Formula) -> f.Formula:
    return f.where(f.is_finite(span), f.maximum(-f.floor(-span), 0), -1)


def _diagonals(x: Value, k: Value, test: Callable[..., f.Formula]) -> Value:
    """For each place in the last two axes, a test of the number of its diagonal and `k`."""
    places = [counting(x.shape[-2], 0, 2), counting(x.shape[-1], 1, 2), k]
    return mapped(lambda row, column, k: test(column - row, k), None, places, BOOL)


@operator("EyeLike")
def _eye_like(x: Value, *, k: int, dtype: int = 0) -> Value:
    if x.ndim != 2:
        raise BadValue(f"the input has shape {x.shape}, but must have 2 axes")
    ones = _diagonals(x, ir.constant(k, INT64), lambda n, k: f.where(f.same(n, k), 1, 0))
    return converted(ones, dtype_from(dtype) if dtype else x.dtype)


@operator("Trilu")
def _trilu(x: Value, k: Value | None = None, *, upper: int) -> Value:
    def is_cut(n: f.Formula, k: f.Formula) -> f.Formula:
        return f.where(f.greater(k, n) if upper else f.greater(n, k), 1, 0)

    cut = _diagonals(at_least(x, 2), single(k, "k") if k else ir.constant(0, INT64), is_cut)
    return where(cut, ir.constant("" if x.dtype.hasobject else 0, x.dtype), x)


@operator("OneHot")
def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int, site: NodeContext) -> Value:
    count = int(number(depth, "depth")) if is_float(depth.dtype) else one_size(depth, "depth")
    count = integer(count, "depth", 0)
    axis, shape = axis_of(axis, indices.ndim + 1, "the result"), indices.shape
    if indices.dtype != INT64:
        indices = converted(indices, INT64)
    indices = from_the_start(indices, count) if site.version >= 11 else indices
    places = [
        ir.reshape(indices, (*shape[:axis], 1, *shape[axis:])),
        counting(count, axis, len(shape) + 1),
    ]
    is_hot = mapped(lambda a, b: f.where(f.same(a, b), 1, 0), np.equal, places, BOOL)
    off, on = (ir.reshape(values, [2]).picked(0, n) for n in (0, 1))
    return where(is_hot, on, off)


def _drawn(draw: Callable[[Any, Any], Any], shape: Sequence[int], dtype: Any, seed: Any) -> Value:
    """`draw` takes a generator and the shape. A seed starts the generator of ONNX's reference."""
    source = RandomStream(None if seed is None else int(seed) % 2**32, np.random.RandomState)
    return ir.host(
        lambda *shape: draw(source.generator(), shape), [], shape, dtype, 0, True, sizes=shape
    )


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
    return _drawn(lambda random, shape: random.normal(mean, scale, shape), shape, kind, seed)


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

    def draw(random: Any, shape: Any) -> Any:
        """Rounding must not reach `high`."""
        values = (random.random(shape) * (high - low) + low).astype(kind)
        first, end = np.array([low, high], kind)
        return np.where(values == end, np.nextafter(end, first), values)

    return _drawn(draw, shape, kind, seed)


@operator("Bernoulli")
def _bernoulli(chances: Value, *, dtype: int = 0, seed: Any = None) -> Value:
    """The body in its schema gives 1 with the opposite chance."""
    draws = _drawn(lambda random, shape: random.random(shape), chances.shape, FLOAT64, seed)
    is_one = mapped(lambda p, x: f.where(f.greater(p, x), 1, 0), None, [chances, draws], BOOL)
    return converted(is_one, dtype_from(dtype) if dtype else chances.dtype)


@operator("Multinomial")
def _multinomial(logits: Value, *, dtype: int, sample_size: int, seed: Any = None) -> Value:
    if logits.ndim != 2 or not logits.shape[1]:
        raise BadValue(f"the input has shape {logits.shape}, but must be a batch of classes")
    if (kind := dtype_from(dtype)) not in (INT32, INT64):
        raise BadType(f"dtype is {kind}, but must be int32 or int64")
    shape = logits.shape[0], integer(sample_size, "sample_size", 1)
    draws = _drawn(lambda random, shape: random.random(shape), shape, FLOAT64, seed)

    def classes(logits: Any, draws: Any) -> Any:
        if not np.isfinite(peaks := logits.astype(float).max(1, keepdims=True)).all():
            raise BadValue("each row must have a class with a finite score, and none with NaN")
        totals = np.exp(logits - peaks).cumsum(1)
        pairs = zip(totals, draws, strict=True)
        return [row.searchsorted(shares * row[-1], "right") for row, shares in pairs]

    return ir.host(classes, [logits, draws], shape, kind)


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
    mask = _drawn(lambda random, shape: random.random(shape) >= share, x.shape, BOOL, seed)
    terms = [x, mask, ir.constant(1 / (1 - share), exact(x))]
    return [mapped(lambda x, mask, scale: x * mask * scale, None, terms), mask]
