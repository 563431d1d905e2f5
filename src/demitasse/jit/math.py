"""Elementary functions on vectors of float32 or float64, within 2 units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse.jit.types import F32, F64, I32, I64, Type
from demitasse.jit.values import Value, call, fma, maximum, minimum, where


class _Format(NamedTuple):
    integer: Type
    fraction_bits: int
    bias: int
    #: ln 2 as a short head, whose product with any exponent is exact, and the rest.
    ln2: tuple[float, float]
    exp_terms: int
    log_terms: int


_FORMATS = {
    F32: _Format(I32, 23, 127, (0.693145751953125, 1.4286068203094173e-06), 8, 4),
    F64: _Format(I64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), 14, 10),
}


def sqrt(x: Value) -> Value:
    return call("sqrt", x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant coefficient comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def exp(x: Value) -> Value:
    f = _FORMATS[x.type]
    limit = (f.bias + f.fraction_bits + 2) * math.log(2)
    series, power = _exp_parts(maximum(-limit, minimum(limit, x)))
    # Two factors, because 2**power alone may not be a normal number.
    half = power >> 1
    return series * _two_to(half, x.type) * _two_to(power - half, x.type)


def exp_nonpositive(x: Value) -> Value:
    """A cheaper `exp` for `x <= 0` or NaN, which gives 0 for most subnormal results."""
    series, power = _exp_parts(maximum(-_FORMATS[x.type].bias * math.log(2), x))
    return series * _two_to(power, x.type)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """`exp(x)` as a number near 1 and a power of two."""
    f = _FORMATS[x.type]
    shifter = x.like(1.5 * 2.0**f.fraction_bits)
    shifted = fma(x, 1 / math.log(2), shifter)  # Leaves the rounded quotient in the low bits.
    n = shifted - shifter
    rest = fma(n, -f.ln2[1], fma(n, -f.ln2[0], x))
    series = polynomial(rest, [1 / math.factorial(i) for i in range(f.exp_terms)])
    return series, shifted.view(f.integer) - shifter.view(f.integer)


def _two_to(power: Value, type: Type) -> Value:
    f = _FORMATS[type]
    return (power + f.bias << f.fraction_bits).view(type)


def log(x: Value) -> Value:
    f = _FORMATS[x.type]
    subnormal = x < 2.0 ** (1 - f.bias)
    bits = where(subnormal, x * 2.0**f.fraction_bits, x).view(f.integer)
    # x = (1 + t) * 2**power, with 1 + t between sqrt(1/2) and sqrt(2).
    power = bits - x.like(math.sqrt(0.5)).view(f.integer) >> f.fraction_bits
    t = (bits - (power << f.fraction_bits)).view(x.type) - 1
    n = where(subnormal, power - f.fraction_bits, power).to(I32).to(x.type)
    # log(1 + t) = 2 atanh(s) = 2s + s * tail, and 2s = t - s * t.
    s = t / (t + 2)
    square = s * s
    tail = square * polynomial(square, [2 / (2 * i + 3) for i in range(f.log_terms)])
    result = fma(n, f.ln2[0], t + fma(s, tail - t, n * f.ln2[1]))
    result = where(x > 0, result, where(x == 0, x.like(-math.inf), math.nan))
    return where(x == math.inf, x, result)
