"""Elementary functions on vectors of float32 or float64, within 2 units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from demitasse.jit.types import F32, F64, I32, I64, Type
from demitasse.jit.values import KernelValue, call, fma, maximum, minimum, where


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
#: The quintic through (0, 1) with the least relative error from exp, for |x| <= ln(2) / 2.
_EXP_MINIMAX = (1, 0.9999997, 0.49999145, 0.1666764, 0.04189839, 0.008290229)
#: Likewise the sextic.
_EXP_SEXTIC = (1, 1, 0.49999994, 0.16666521, 0.04166839, 0.008368735, 0.0013814562)


def sqrt(x: KernelValue) -> KernelValue:
    return call("sqrt", x)


def nearest(x: KernelValue) -> KernelValue:
    """Round to a whole number. Baseline x86-64 has no instruction for it."""
    whole = 2.0 ** _FORMATS[x.type].fraction_bits
    shifter = call("copysign", x.like(whole), x)
    return where(abs(x) < whole, x + shifter - shifter, x)


def round_within(x: KernelValue, low: KernelValue, high: KernelValue) -> KernelValue:
    """For bounds of at most 2^22 in size. NaN counts as 0."""
    shifter = 1.5 * 2.0 ** _FORMATS[x.type].fraction_bits
    return minimum(maximum(where(x == x, x, 0), low), high) + shifter - shifter


def floor(x: KernelValue) -> KernelValue:
    rounded = nearest(x)
    return where(rounded > x, rounded - 1, rounded)


def polynomial(x: KernelValue, coefficients: Sequence[float]) -> KernelValue:
    """Horner's rule; the constant coefficient comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def exp(x: KernelValue) -> KernelValue:
    f = _FORMATS[x.type]
    limit = (f.bias + f.fraction_bits + 2) * math.log(2)
    series, biased = _exp_parts(maximum(-limit, minimum(limit, x)), _taylor(f.exp_terms))
    return _times_two_to(series, biased - x.like(_shifter(f)).view(f.integer))


def exp_nonpositive(x: KernelValue) -> KernelValue:
    """A cheaper `exp` for `x <= 0` or NaN: within 3 units, and 0 for most subnormal results."""
    f = _FORMATS[x.type]
    coefficients = _EXP_MINIMAX if x.type is F32 else _taylor(f.exp_terms)
    series, biased = _exp_parts(maximum(-f.bias * math.log(2), x), coefficients)
    return series * _two_to(biased, x.type)


def exp_of_minus_size(x: KernelValue) -> KernelValue:
    """`exp(-abs(x))`, subnormal results too, for little more than `exp_nonpositive`."""
    f = _FORMATS[x.type]
    limit, lift = (f.bias + f.fraction_bits + 2) * math.log(2), f.fraction_bits + 8
    coefficients = _EXP_SEXTIC if x.type is F32 else _taylor(f.exp_terms)
    # The series is too small by as much as the power is too large, so both are normal numbers.
    lowered = [coefficient * 2.0**-lift for coefficient in coefficients]
    series, biased = _exp_parts(maximum(-limit, -abs(x)), lowered, lift)
    return series * _two_to(biased, x.type)


def _taylor(terms: int) -> list[float]:
    return [1 / math.factorial(i) for i in range(terms)]


def _shifter(f: _Format) -> float:
    """Adding this rounds to an integer, and leaves it in the low bits as a biased exponent."""
    return 1.5 * 2.0**f.fraction_bits + f.bias


def _exp_parts(
    x: KernelValue, coefficients: Sequence[float], lift: int = 0
) -> tuple[KernelValue, KernelValue]:
    """`exp(x)` as a number near 1, and an integer whose low bits are a biased exponent."""
    f = _FORMATS[x.type]
    shifted = fma(x, 1 / math.log(2), _shifter(f) + lift)
    n = shifted - (_shifter(f) + lift)
    rest = fma(n, -f.ln2[1], fma(n, -f.ln2[0], x))
    return polynomial(rest, coefficients), shifted.view(f.integer)


def _two_to(biased: KernelValue, type: Type) -> KernelValue:
    return (biased << _FORMATS[type].fraction_bits).view(type)


def factored(x: KernelValue) -> tuple[KernelValue, KernelValue]:
    """`x` as a factor of size sqrt(1/2) to sqrt(2), times 2 to a power. 0, inf and NaN stay."""
    factor, power = _factored(abs(x))
    is_ordinary = (x != 0) & (abs(x) < math.inf)
    return where(is_ordinary, call("copysign", factor, x), x), where(is_ordinary, power, 0)


def _factored(x: KernelValue) -> tuple[KernelValue, KernelValue]:
    f = _FORMATS[x.type]
    subnormal = x < 2.0 ** (1 - f.bias)
    bits = where(subnormal, x * 2.0**f.fraction_bits, x).view(f.integer)
    power = bits - x.like(math.sqrt(0.5)).view(f.integer) >> f.fraction_bits
    factor = (bits - (power << f.fraction_bits)).view(x.type)
    return factor, where(subnormal, power - f.fraction_bits, power).to(I32).to(x.type)


def scaled(factor: KernelValue, power: KernelValue) -> KernelValue:
    """The inverse of `factored`."""
    f = _FORMATS[factor.type]
    limit = f.bias + f.fraction_bits + 4
    whole = (maximum(minimum(power, limit), -limit) + _shifter(f)).view(f.integer)
    return _times_two_to(factor, whole - factor.like(_shifter(f)).view(f.integer))


def _times_two_to(x: KernelValue, power: KernelValue) -> KernelValue:
    """In two steps, because the power of two alone may not be a normal number."""
    half, bias = power >> 1, _FORMATS[x.type].bias
    return x * _two_to(half + bias, x.type) * _two_to(power - half + bias, x.type)


def log(x: KernelValue) -> KernelValue:
    f, (factor, n) = _FORMATS[x.type], _factored(x)
    t = factor - 1
    # log(1 + t) = 2 atanh(s) = 2s + s * tail, and 2s = t - s * t.
    s = t / (t + 2)
    square = s * s
    tail = square * polynomial(square, [2 / (2 * i + 3) for i in range(f.log_terms)])
    result = fma(n, f.ln2[0], t + fma(s, tail - t, n * f.ln2[1]))
    result = where(x > 0, result, where(x == 0, x.like(-math.inf), math.nan))
    return where(x == math.inf, x, result)
