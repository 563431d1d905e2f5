"""Normalization by mean and variance. The shapes of the statistics tell batch, instance and layer
normalization apart: every array here broadcasts to `x`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from demitasse.ir.dtypes import DType, dtype_of, floating, working
from demitasse.ir.primitive import Array
from demitasse.kernels import formula as f
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import evaluated, parameter


def _exact(x: Array) -> DType:
    return dtype_of(working(floating(x.dtype, "x")))


def _share(x: Array, shape: Sequence[int]) -> Array:
    """One over the number of elements that go into each statistic."""
    return parameter(math.prod(shape) / max(math.prod(x.shape), 1), "share", _exact(x))


def moments(x: Array, shape: Sequence[int]) -> tuple[Array, Array]:
    """The mean and the biased variance. Those of nothing are 0."""
    share, exact = _share(x, shape), _exact(x)
    total = summed(lambda x: x, {"x": x}, shape, exact)
    mean = evaluated(lambda total, share: total * share, total=total, share=share)
    squares = summed(lambda x, mean: (x - mean) ** 2, {"x": x, "mean": mean}, shape, exact)
    return mean, evaluated(lambda total, share: total * share, total=squares, share=share)


def inverse_deviation(variance: Array, epsilon: float) -> Array:
    least = parameter(float(epsilon), "epsilon", _exact(variance))
    return evaluated(lambda v, least: 1 / f.sqrt(v + least), v=variance, least=least)


def normalize(x: Array, mean: Array, inverse: Array, scale: Array, bias: Array) -> Array:
    """`inverse` is one over the standard deviation."""
    arrays = {"x": x, "mean": mean, "inverse": inverse, "scale": scale, "bias": bias}
    return evaluated(lambda x, mean, r, scale, bias: (x - mean) * (r * scale) + bias, **arrays)


def affine_gradients(
    grad: Array, x: Array, mean: Array, inverse: Array, shape: Sequence[int]
) -> tuple[Array, Array]:
    """Those of a scale and a bias of the given shape."""
    arrays, exact = {"grad": grad, "x": x, "mean": mean, "inverse": inverse}, _exact(x)
    of_scale = summed(lambda g, x, mean, r: g * (x - mean) * r, arrays, shape, exact)
    return of_scale, summed(lambda g: g, {"grad": grad}, shape, exact)


def input_gradient(
    grad: Array,
    x: Array,
    mean: Array,
    inverse: Array,
    scale: Array,
    sums: tuple[Array, Array] | None = None,
) -> Array:
    """That of `x`, where the statistics are its own.

    `sums` are the `affine_gradients` in the statistics' shape, for a scale that is constant
    wherever they are.
    """
    arrays = {"x": x, "grad": grad, "mean": mean, "inverse": inverse, "scale": scale}
    shape, exact = mean.shape, _exact(x)
    if sums is None:
        along = summed(lambda x, g, m, r, s: g * s * (x - m) * r, arrays, shape, exact)
        level = summed(lambda x, g, m, r, s: g * s, arrays, shape, exact)
    else:
        along, level = (evaluated(lambda a, s: a * s, a=each, s=scale) for each in sums)

    def slope(*terms: f.Formula) -> f.Formula:
        x, g, mean, r, scale, along, level, share = terms
        return (g * scale - (x - mean) * (r * along * share) - level * share) * r

    return evaluated(slope, **arrays, along=along, level=level, share=_share(x, shape))
