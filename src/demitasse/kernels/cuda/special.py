"""Functions that Triton has only in a vendor's library, which its interpreter cannot call."""

from __future__ import annotations

import triton
import triton.language as tl

from demitasse.kernels.cuda.values import divide


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return divide(tl.where(x < 0, small, 1.0), 1 + small)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near 0 by Kahan's method, in which the logarithm undoes the error of the exponential."""
    power = tl.exp(x)
    near = tl.where(power == 1, x, divide((power - 1) * x, tl.log(power)))
    return tl.where(tl.abs(x) < 1, near, power - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    total = 1 + x
    is_itself = (total == 1) | (x == float("inf"))
    return tl.where(is_itself, x, tl.log(total) * divide(x, total - 1))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    below = expm1(-2 * tl.abs(x))
    size = divide(below, -2 - below)
    return tl.where(x == 0, x, tl.where(x < 0, -size, size))
