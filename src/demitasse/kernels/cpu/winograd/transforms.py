"""The transforms of a patch, of a kernel and of their products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from demitasse.jit.memory import Pointer
from demitasse.jit.types import F32, I8, I16, I32, Type, VectorShape
from demitasse.jit.values import KernelValue, fma

_P, _Q = 0.625, 1.5


@dataclass(frozen=True)
class OfFloats:
    """The points are 0, ±0.625, ±1.5 and infinity, which err less than the usual ±1 and ±2."""

    type: ClassVar[Type] = F32
    side: ClassVar[int] = 4
    patch: ClassVar[int] = 6
    points: ClassVar[int] = 36

    def load(self, pointer: Pointer, lanes: int) -> KernelValue:
        return pointer.load(VectorShape(lanes))

    def of_input(self, d: Sequence[KernelValue]) -> list[KernelValue]:
        def pair(point: float, other: float) -> list[KernelValue]:
            even, odd = fma(-(other**2), d[2], d[4]), fma(-(other**2), d[1], d[3])
            return [fma(point, odd, even), fma(-point, odd, even)]

        first, last = (
            fma((_P * _Q) ** 2, d[i], fma(-(_P**2 + _Q**2), d[i + 2], d[i + 4])) for i in (0, 1)
        )
        return [first, *pair(_P, _Q), *pair(_Q, _P), last]

    def of_weights(self, g: Sequence[KernelValue]) -> list[KernelValue]:
        """Each point lacks a factor, which costs less in the products' transform."""

        def pair(point: float) -> list[KernelValue]:
            even = fma(point**2, g[2], g[0])
            return [fma(point, g[1], even), fma(-point, g[1], even)]

        return [g[0], *pair(_P), *pair(_Q), g[2]]

    def of_products(self, m: Sequence[KernelValue]) -> list[KernelValue]:
        even_p, odd_p, even_q, odd_q = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
        p, q = (1 / (2 * a**2 * (a**2 - b**2)) for a, b in ((_P, _Q), (_Q, _P)))
        return [
            fma(p, even_p, fma(q, even_q, m[0] * (_P * _Q) ** -2)),
            fma(p * _P, odd_p, q * _Q * odd_q),
            fma(p * _P**2, even_p, q * _Q**2 * even_q),
            fma(p * _P**3, odd_p, fma(q * _Q**3, odd_q, m[5])),
        ]

    def scaled(self, output: KernelValue) -> KernelValue:
        return output


@dataclass(frozen=True)
class OfPairs:
    """For words that each hold the levels of two channels. The points are 0, ±1 and infinity.

    The weights' transform is doubled to keep it whole, so int32 must hold four times any output.
    """

    type: ClassVar[Type] = I32
    side: ClassVar[int] = 2
    patch: ClassVar[int] = 4
    points: ClassVar[int] = 16

    def load(self, pointer: Pointer, lanes: int) -> KernelValue:
        return pointer.cast(I8 if pointer.type is I16 else I16).load(VectorShape(2 * lanes)).to(I16)

    def of_input(self, d: Sequence[KernelValue]) -> list[KernelValue]:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]

    def of_weights(self, g: Sequence[KernelValue]) -> list[KernelValue]:
        even = g[0] + g[2]
        return [g[0] + g[0], even + g[1], even - g[1], g[2] + g[2]]

    def of_products(self, m: Sequence[KernelValue]) -> list[KernelValue]:
        return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]

    def scaled(self, output: KernelValue) -> KernelValue:
        return output >> 2


Transform = OfFloats | OfPairs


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
