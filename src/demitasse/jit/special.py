"""The functions that activations and losses are made of, accurate near 0 and in their tails."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from demitasse.jit.math import exp, exp_of_minus_size, log, polynomial
from demitasse.jit.types import F32
from demitasse.jit.values import KernelValue, call, minimum, where

#: Beyond this, erfc is no longer a normal float64.
_ERFC_END = 26.0


def expm1(x: KernelValue, exp: Callable[[KernelValue], KernelValue] = exp) -> KernelValue:
    series = [1 / math.factorial(i + 1) for i in range(8 if x.type is F32 else 15)]
    return where(abs(x) < 0.5, x * polynomial(x, series), exp(x) - 1)


def log1p(x: KernelValue) -> KernelValue:
    held = (x + 1) - 1  # The part of it that the logarithm sees.
    return where((held == 0) | (x == math.inf), x, log(x + 1) * (x / held))


def softplus(x: KernelValue) -> KernelValue:
    """`log(1 + exp(x))`."""
    return where(x > 0, x, 0) + log1p(exp_of_minus_size(x))


def sigmoid(x: KernelValue) -> KernelValue:
    small = exp_of_minus_size(x)
    return where(x > 0, 1, small) / (small + 1)


def tanh(x: KernelValue) -> KernelValue:
    less = expm1(abs(x) * -2, exp_of_minus_size)
    return call("copysign", less / (less + 2), x)


def normal_cdf(x: KernelValue) -> KernelValue:
    t = 2 / (minimum(abs(x) * math.sqrt(0.5), _ERFC_END) + 2)
    scaled = t * polynomial(t - 0.5, _scaled_erfc(10 if x.type is F32 else 24))
    tail = exp_of_minus_size(x * x * 0.5) * scaled * 0.5
    return where(x > 0, 1 - tail, tail)


@cache
def _scaled_erfc(degree: int) -> list[float]:
    """`erfc(z) * exp(z * z) / t`, where `t = 2 / (z + 2)`, as a polynomial in `t - 1/2`."""
    from numpy import vectorize
    from numpy.polynomial import Chebyshev, Polynomial

    def exact(u: float) -> float:
        z = 2 / (u + 0.5) - 2
        return math.erfc(z) * math.exp(z * z) / (u + 0.5)

    ends = [2 / (_ERFC_END + 2) - 0.5, 0.5]
    fit = Chebyshev.interpolate(vectorize(exact), degree, ends)
    return list(map(float, fit.convert(kind=Polynomial).coef))
