"""Random numbers that depend only on a seed and on their place, so that any part can be drawn."""

from __future__ import annotations

import math

from demitasse.jit.builder import Kernel
from demitasse.jit.math import log, sqrt
from demitasse.jit.memory import Pointer
from demitasse.jit.trigonometry import sine
from demitasse.jit.types import F64, I64, U32, U64
from demitasse.jit.values import Int, KernelValue, Number
from demitasse.kernels.cpu.operands import Columns, each_run
from demitasse.kernels.cpu.tasks import Partition


def split_mix(seed: KernelValue, number: KernelValue) -> KernelValue:
    """Output `number` of the generator SplitMix64, counted from 0."""
    z = seed + (number + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


def noise(k: Kernel, seed: KernelValue, run: Columns) -> KernelValue:
    """32 bits for each column, from a seed that is well mixed already. The high ones are best."""
    z = (k.iota(run.form, U32) + k.value(run.first, U32)) * 0x9E3779B1 + seed.to(U32)
    return (z ^ z >> 16) * 0x85EBCA6B


def draw_rows(
    k: Kernel,
    cut: Partition,
    first: Int,
    step: Int,
    width: Int,
    seed: Int,
    scale: Number,
    is_normal: bool,
    out: Pointer,
) -> None:
    """Rows `first`, `first + step` and so on of a matrix: normal, or uniform from -1 to 1."""
    key = split_mix(k.value(seed, U64), k.value(0, U64))

    def fraction(number: KernelValue) -> KernelValue:
        return (split_mix(key, number) >> 11).view(I64).to(F64) * 2.0**-53

    with k.tasks() as task, k.range(*cut.share(k, task)) as row:

        def draw(columns: Columns) -> None:
            start = (row * step + first) * width + columns.first
            place = (start + k.iota(columns.form)).view(U64)
            if is_normal:  # By the method of Box and Muller.
                radius = sqrt(-2 * log(1 - fraction(2 * place)))
                value = radius * sine(k, fraction(2 * place + 1) * math.tau)
            else:
                value = 2 * fraction(place) - 1
            (out + row * width + columns.first).store(value * scale)

        each_run(k, 0, width, k.target.lanes(F64), draw)


def draw_mask(k: Kernel, cut: Partition, seed: Pointer, below: Int, out: Pointer) -> None:
    """Whether each of a row of 32-bit numbers is below a bound."""
    key = split_mix(seed.load().view(U64), k.value(0, U64))

    def draw(columns: Columns) -> None:
        number = split_mix(key, (columns.first + k.iota(columns.form)).view(U64)) >> 32
        (out + columns.first).store(number.view(I64) < below)

    with k.tasks() as task:
        each_run(k, *cut.share(k, task), 2 * k.target.lanes(F64), draw)
