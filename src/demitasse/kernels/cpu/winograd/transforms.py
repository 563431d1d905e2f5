"""The transforms of a patch, of a kernel and of their products.

The points are 0, ±0.625, ±1.5 and infinity, which err less than the usual ±1 and ±2.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from demitasse.jit.values import KernelValue, fma

SIDE, PATCH = 4, 6
POINTS = PATCH * PATCH
_P, _Q = 0.625, 1.5


def of_input(d: Sequence[KernelValue]) -> list[KernelValue]:
    def pair(point: float, other: float) -> list[KernelValue]:
        even, odd = fma(-(other**2), d[2], d[4]), fma(-(other**2), d[1], d[3])
        return [fma(point, odd, even), fma(-point, odd, even)]

    first, last = (
        fma((_P * _Q) ** 2, d[i], fma(-(_P**2 + _Q**2), d[i + 2], d[i + 4])) for i in (0, 1)
    )
    return [first, *pair(_P, _Q), *pair(_Q, _P), last]


def of_weights(g: Sequence[KernelValue]) -> list[KernelValue]:
    """Each point lacks a factor, which costs less in the products' transform."""

    def pair(point: float) -> list[KernelValue]:
        even = fma(point**2, g[2], g[0])
        return [fma(point, g[1], even), fma(-point, g[1], even)]

    return [g[0], *pair(_P), *pair(_Q), g[2]]


def of_products(m: Sequence[KernelValue]) -> list[KernelValue]:
    even_p, odd_p, even_q, odd_q = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    p, q = (1 / (2 * a**2 * (a**2 - b**2)) for a, b in ((_P, _Q), (_Q, _P)))
    return [
        fma(p, even_p, fma(q, even_q, m[0] * (_P * _Q) ** -2)),
        fma(p * _P, odd_p, q * _Q * odd_q),
        fma(p * _P**2, even_p, q * _Q**2 * even_q),
        fma(p * _P**3, odd_p, fma(q * _Q**3, odd_q, m[5])),
    ]


def along_both(
    line: Callable[[Sequence[KernelValue]], list[KernelValue]],
    size: int,
    load: Callable[[int, int], KernelValue],
    store: Callable[[int, int, KernelValue], None],
) -> None:
    """Apply a transform along both axes of a square."""
    rows = [line([load(i, j) for j in range(size)]) for i in range(size)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(line(column)):
            store(i, j, value)
