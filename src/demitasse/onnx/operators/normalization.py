"""Normalization. Statistics are in float32 at least, whatever `stash_type` says."""

from __future__ import annotations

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
from demitasse.ops.axes import summed, without_axes
from demitasse.ops.elementwise import evaluated
from demitasse.ops.normalization import by_groups, by_neighbours, by_rows, normalize, standardize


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
        scale, bias, center, spread = _by_channel(x, **given)
    else:
        scale, bias, center, spread = (shaped(v, x.shape[1:], name) for name, v in given.items())
    if not (training_mode or (site.version < 14 and any(site.wanted[1:]))):
        return [ir.reshape(normalize(x, center, spread, scale, bias, epsilon), shape)]
    y, *own, _ = standardize(x, {*range(x.ndim)} - {1} if spatial else [0], scale, bias, epsilon)
    running = [
        evaluated(lambda a, b, m: (a - b) * m + b, a=old, b=ir.reshape(new, old.shape), m=momentum)
        for old, new in zip((mean, var), own, strict=True)
    ]
    return [ir.reshape(y, shape), *(running if x.size else (mean, var))]


@operator("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Any:
    scale, bias = _by_channel(x, scale=scale, B=bias)
    return standardize(x, range(2, x.ndim), scale, bias, epsilon).y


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
    y, mean, _, inverse = by_rows(x, axis_in(x, axis), scale, bias, epsilon)
    return [y, *(converted(each, dtype_from(stash_type)) for each in (mean, inverse))]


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
) -> Any:
    """Before opset 21, the scale and the bias have an entry for each group."""
    groups, channels = integer(num_groups, "num_groups", 1), at_least(x, 2).shape[1]
    scale, bias = (
        ir.reshape(y, [channels if site.version >= 21 else groups]) for y in (scale, bias)
    )
    return by_groups(x, 1, groups, scale, bias, epsilon)


@operator("RMSNormalization")
def _rms_norm(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Any:
    return by_rows(x, axis_in(x, axis), scale, None, epsilon, False, scale.dtype).y


@operator("MeanVarianceNormalization")
def _mean_variance_norm(x: Value, *, axes: Sequence[int], epsilon: float = 1e-9) -> Any:
    _, mean, variance, _ = standardize(x, axes_among(x.ndim, axes), None, None, 0)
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
    """An even window has one channel more after its centre than before."""
    reach = (integer(size, "size", 1) - 1) // 2, size // 2
    return by_neighbours(at_least(x, 2), 1, reach, bias, alpha / size, beta)[0]
