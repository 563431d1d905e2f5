"""Mending a transposed convolution whose weights are not all finite.

Its fast forms read zeros beyond the input. Those are no terms of its sums, and an infinity times
one of them would be a NaN where none belongs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import BOOL, F64
from demitasse.jit.values import Int, fma, is_nan
from demitasse.kernels.cpu.operands import unravel
from demitasse.kernels.cpu.tasks import Partition


class Box(NamedTuple):
    """An array, and the bytes from one element to the next on each axis."""

    pointer: Pointer
    steps: tuple[Int, ...]

    def at(self, *place: Int) -> Pointer:
        return self.pointer.bytes_on(sum(i * s for i, s in zip(place, self.steps, strict=True)))


def flag_non_finite(k: Kernel, box: Box, sizes: tuple[Int, ...], flag: Pointer) -> None:
    found = k.var(k.value(False, BOOL))
    with ExitStack() as loops:
        place = [loops.enter_context(k.range(0, size)) for size in sizes]
        found.value |= ~(abs(box.at(*place).load()) < math.inf)
    flag[0] = found.value


class Transposed(NamedTuple):
    """It makes `x` from `y`. An array's axes are those that it has of n, g, i and o, then space."""

    #: The sizes of n, g, i and o.
    counts: tuple[Int, ...]
    #: For each axis: size, count, kernel, stride, dilation and the padding before.
    axes: tuple[tuple[Int, ...], ...]
    x: Box
    w: Box
    y: Box
    bias: Box


def resum_nans(k: Kernel, cut: Partition, t: Transposed) -> None:
    """The cut counts the elements of `x`."""
    with k.tasks() as task, k.range(*cut.share(k, task)) as number:
        n, g, i, *element = unravel(number, [*t.counts[:3], *(axis[0] for axis in t.axes)])
        with k.when(is_nan((result := t.x.at(n, g, i, *element)).load())):
            total = k.var(t.bias.at(g, i).load().to(F64))
            with ExitStack() as loops:
                taps, windows = _reaching(k, loops, t.axes, element)
                with k.range(0, t.counts[3]) as o:
                    k.leave_if(is_nan(total.value))
                    weight, value = t.w.at(g, i, o, *taps).load(), t.y.at(n, g, o, *windows).load()
                    total.value = fma(weight.to(F64), value.to(F64), total.value)
            result.store(total.value)


def _reaching(
    k: Kernel, loops: ExitStack, axes: Sequence[Sequence[Int]], element: Sequence[Int]
) -> tuple[list[Int], list[Int]]:
    """Open loops over the taps that take some window to an element. Gives both, for each axis."""
    taps: list[Int] = []
    windows: list[Int] = []
    for (_, count, kernel, stride, dilation, before), place in zip(axes, element, strict=True):
        tap = loops.enter_context(k.range(0, kernel))
        start = place + before - tap * dilation
        loops.enter_context(k.when((start >= 0) & (start % stride == 0) & (start < count * stride)))
        taps.append(tap)
        windows.append(start // stride)
    return taps, windows
