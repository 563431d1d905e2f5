"""Normalization. Statistics are in float32 at least, whatever `stash_type` says."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from demitasse import ir
from demitasse.ir.arguments import choice, integer
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.onnx.operators.common import (
    along,
    at_least,
    axes_among,
    axis_in,
    converted,
    exact,
    mapped,
    shaped,
)
from demitasse.onnx.registry import NodeContext, operator
from demitasse.onnx.tensors import dtype_from
from demitasse.ops.arithmetic import local_response_norm
from demitasse.ops.axes import summed, without_axes
from demitasse.ops.elementwise import evaluated
from demitasse.ops.normalization import inverse_deviation, moments, normalize
from demitasse.ops.pooling import avg_pool


def _by_channel(x: Value, **parameters: Value) -> list[Value]:
    channels = at_least(x, 2).shape[1:2]
    return [along(shaped(v, channels, name), 1, x.ndim) for name, v in parameters.items()]


@operator("BatchNormalization")
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float,
    momentum: float,
    is_test: int = 1,
    spatial: int = 1,
    training_mode: int = 0,
    site: NodeContext,
) -> list[Value]:
    given, shape = {"scale": scale, "B": bias, "mean": mean, "var": var}, x.shape
    x = ir.reshape(x, (x.size, 1)) if x.ndim == 1 else x
    if spatial:
        scale, bias, *statistics = _by_channel(x, **given)
    else:
        scale, bias, *statistics = (shaped(v, x.shape[1:], name) for name, v in given.items())
    running = []
    if training_mode or (site.version < 14 and any(site.wanted[1:])):
        statistics = list(moments(x, scale.shape))
        running = [
            evaluated(
                lambda a, b, m: (a - b) * m + b,
                a=old,
                b=ir.reshape(new, old.shape),
                m=momentum,
            )
            if x.size
            else old
            for old, new in zip((mean, var), statistics, strict=True)
        ]
    inverse = inverse_deviation(converted(statistics[1], exact(x)), epsilon)
    factor = mapped(lambda r, scale: r * scale, None, [inverse, scale])
    y = mapped(lambda x, m, a, b: (x - m) * a + b, None, [x, statistics[0], factor, bias])
    return [ir.reshape(y, shape), *running]


def _standardized(
    x: Value, axes: Sequence[int], scale: Value, bias: Value, epsilon: float
) -> list[Any]:
    """The result, the mean and one over the deviation."""
    mean, variance = moments(x, without_axes(x.shape, axes))
    inverse = inverse_deviation(variance, epsilon)
    return [
        shaped(normalize(x, mean, inverse, scale, bias), x.shape, "the result"),
        mean,
        inverse,
    ]


@operator("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Any:
    scale, bias = _by_channel(x, scale=scale, B=bias)
    return _standardized(x, range(2, x.ndim), scale, bias, epsilon)[0]


@operator("LayerNormalization")
def _layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> list[Value]:
    axes, bias = range(axis_in(x, axis), x.ndim), bias or ir.constant(0, x.dtype)
    y, *statistics = _standardized(x, axes, scale, bias, epsilon)
    return [y, *(converted(each, dtype_from(stash_type)) for each in statistics)]


@operator("GroupNormalization")
def _group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
    site: NodeContext,
) -> Value:
    """Before opset 21, the scale and the bias have an entry for each group."""
    groups = integer(num_groups, "num_groups", 1)
    each = at_least(x, 2).shape[1] // groups
    apart = ir.reshape(x, (x.shape[0], groups, each, math.prod(x.shape[2:])))
    shape = groups, each if site.version >= 21 else 1, 1
    scale, bias = ir.reshape(scale, shape), ir.reshape(bias, shape)
    return ir.reshape(_standardized(apart, (2, 3), scale, bias, epsilon)[0], x.shape)


@operator("RMSNormalization")
def _rms_norm(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    shape = without_axes(x.shape, range(axis := axis_in(x, axis), x.ndim))
    squares = summed(lambda x: x * x, {"x": x}, shape, exact(x))
    mean = evaluated(lambda s, n: s / n, s=squares, n=math.prod(x.shape[axis:]))
    terms = [x, inverse_deviation(mean, epsilon), scale]
    return mapped(lambda x, r, scale: x * r * scale, None, terms, scale.dtype)


@operator("MeanVarianceNormalization")
def _mean_variance_norm(x: Value, *, axes: Sequence[int], epsilon: float = 1e-9) -> Any:
    mean, variance = moments(x, without_axes(x.shape, axes_among(x.ndim, axes)))
    arrays = {"x": x, "mean": mean, "variance": variance, "epsilon": epsilon}
    return evaluated(lambda x, mean, v, least: (x - mean) / (f.sqrt(v) + least), **arrays)


@operator("LpNormalization")
def _lp_norm(x: Value, *, axis: int, p: int) -> Value:
    choice(str(p), "p", ("1", "2"))
    shape = without_axes(x.shape, [axis_in(x, axis)])
    total = summed(lambda x: abs(x) ** p, {"x": x}, shape, exact(x))
    return mapped(lambda x, s: f.where(f.same(s, 0), 0, x / s ** (1 / p)), None, [x, total])


@operator("LRN")
def _lrn(x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Any:
    if integer(size, "size", 1) % 2:
        return local_response_norm(x, size // 2, bias=bias, alpha=alpha / size, beta=beta, axis=1)
    # An even window has one channel more after its centre than before.
    lines = at_least(x, 2).shape[0], 1, x.shape[1], math.prod(x.shape[2:])
    squares = ir.reshape(mapped(lambda x: x * x, None, [x], exact(x)), lines)
    padding = [(size // 2 - 1, size // 2), (0, 0)]
    means = avg_pool(squares, (size, 1), stride=1, padding=padding, count_include_pad=True)
    terms = [x, ir.reshape(means, x.shape)]
    return mapped(lambda x, mean: x / (mean * alpha + bias) ** beta, None, terms)
