"""The formulas of activations. NaN passes through each."""

from __future__ import annotations

import math

from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula


def relu(x: Formula) -> Formula:
    return f.where(f.greater(f.ZERO, x), 0, x)


def leaky_relu(x: Formula, slope: Formula) -> Formula:
    return f.where(f.greater(x, 0), x, x * slope)


def elu(x: Formula, alpha: Formula) -> Formula:
    return f.where(f.greater(f.ZERO, x), f.expm1(x) * alpha, x)


def celu(x: Formula, alpha: Formula) -> Formula:
    return f.where(f.greater(x, 0), x, f.expm1(x / alpha) * alpha)


def hard_swish(x: Formula) -> Formula:
    return x * f.clip(x * (1 / 6) + 0.5, 0, 1)


def hard_sigmoid(x: Formula, alpha: Formula, beta: Formula) -> Formula:
    return f.clip(x * alpha + beta, 0, 1)


def softsign(x: Formula) -> Formula:
    return f.where(f.is_finite(x), x / (abs(x) + 1), f.clip(x, -1, 1))


def _gated(x: Formula, gate: Formula) -> Formula:
    """At -inf a closed gate wins."""
    return f.where(f.same(x, -math.inf), 0, x * gate)


def swish(x: Formula) -> Formula:
    return _gated(x, f.sigmoid(x))


def mish(x: Formula) -> Formula:
    return _gated(x, f.tanh(f.softplus(x)))


def gelu(x: Formula) -> Formula:
    return _gated(x, f.normal_cdf(x))


def gelu_by_tanh(x: Formula) -> Formula:
    """The usual approximation. Half of one more than a tanh is a sigmoid, which loses no digits."""
    inner = f.clip(x, -100, 100)
    return _gated(x, f.sigmoid(inner * (inner * inner * 0.044715 + 1) * math.sqrt(8 / math.pi)))
