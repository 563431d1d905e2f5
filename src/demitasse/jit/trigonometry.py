"""Sine and cosine of vectors, within 2 units in the last place however large the angle."""

from __future__ import annotations

import math
from functools import cache

from demitasse.jit.builder import Function
from demitasse.jit.math import nearest, polynomial
from demitasse.jit.types import F32, F64, I32, I64
from demitasse.jit.values import KernelValue, fma, where

_PRECISION = 1280
#: Below this, the number of quarter turns has a short, exact product with each part of pi / 2.
_MODERATE = 2.0**20
_DIGIT_BITS, _DIGITS = 24, 50


@cache
def _half_pi() -> int:
    """pi / 2 times `2**_PRECISION`, by Machin's formula."""

    def arc_cotangent(n: int) -> int:
        odd = range(1, _PRECISION // 2, 2)
        return sum((1 << _PRECISION) // (n**i * i) * (1 if i % 4 == 1 else -1) for i in odd)

    return 8 * arc_cotangent(5) - 2 * arc_cotangent(239)


def _bits(number: int, start: int, stop: int) -> int:
    """Those of a fixed-point number from `start` to `stop` places after the point."""
    return (number >> _PRECISION - stop) % (1 << stop - start)


def _reduce_moderate(x: KernelValue) -> tuple[KernelValue, KernelValue]:
    rest, turns = x, nearest(x * (2 / math.pi))
    for start, stop in (-1, 32), (32, 64), (64, 117):
        rest = fma(turns, -_bits(_half_pi(), start, stop) / 2**stop, rest)
    return turns, rest


def _reduce_large(k: Function, x: KernelValue) -> tuple[KernelValue, KernelValue]:
    """Multiply by 2 / pi a digit at a time, dropping whole turns. Every product is exact."""
    inverse, digits = (1 << 2 * _PRECISION) // _half_pi(), k.stack(F64, _DIGITS)
    for i in range(_DIGITS):
        digits[i] = float(_bits(inverse, i * _DIGIT_BITS, (i + 1) * _DIGIT_BITS))
    head = (x.view(I64) & -(1 << 27)).view(F64)
    halves = k.var(head), k.var(x - head)
    turns, high, low = (k.var(x * 0) for _ in range(3))
    with k.range(0, _DIGITS) as place:
        for half in halves:
            half.value *= 2.0**-_DIGIT_BITS
            term = half.value * digits[place]
            term -= 4 * nearest(term * 0.25)
            total = high.value + term
            seen = total - high.value
            low.value += (high.value - (total - seen)) + (term - seen)
            turns.value += nearest(total)
            high.value = total - nearest(total)
    return turns.value, (high.value + low.value) * (math.pi / 2)


def sine(k: Function, x: KernelValue, quarter_turns: int = 0) -> KernelValue:
    """`sin(x + quarter_turns * pi / 2)`."""
    wide = x.to(F64)
    turns, rest = map(k.var, _reduce_moderate(wide))
    is_large = abs(wide) >= _MODERATE
    with k.when(is_large.any(), rarely=True):
        for cell, exact in zip((turns, rest), _reduce_large(k, wide), strict=True):
            cell.value = where(is_large, exact, cell.value)
    r, terms = rest.value.to(x.type), 5 if x.type is F32 else 9
    quadrant = (turns.value + 1.5 * 2.0**52).view(I64).to(I32) + quarter_turns
    square, signs = r * r, [(-1) ** i for i in range(terms + 1)]
    odd = polynomial(square, [signs[i] / math.factorial(2 * i + 1) for i in range(1, terms)])
    even = polynomial(square, [signs[i] / math.factorial(2 * i) for i in range(terms + 1)])
    value = where(quadrant & 1 == 0, where(x == 0, x, fma(r * square, odd, r)), even)
    return where(quadrant & 2 == 0, value, -value)
