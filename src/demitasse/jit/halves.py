"""Conversion between float32 and the bits of float16 and bfloat16.

Where a target has no instruction for it, LLVM would call a helper that no process provides,
so these fall back on integer arithmetic. All round to nearest, ties to even.
"""

from __future__ import annotations

from demitasse.jit.target import Target
from demitasse.jit.types import BF16, F16, F32, F64, I32, U16, U32, Type
from demitasse.jit.values import KernelValue, is_nan, where

_REBIAS = (127 - 15) << 23  # Turns a float16 exponent, in float32's place, into float32's.


def widen(bits: KernelValue, type: Type, target: Target) -> KernelValue:
    """The float32 that the 16 bits of a half stand for."""
    if type is BF16:
        return (bits.to(U32) << 16).view(F32)
    if target.converts_half:
        return bits.view(F16).to(F32)
    word = bits.to(I32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    special = normal + _REBIAS
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    result = where(magnitude < 0x0400, subnormal, where(magnitude < 0x7C00, normal, special))
    return (result | (word ^ magnitude) << 16).view(F32)


def narrow(value: KernelValue, type: Type, target: Target) -> KernelValue:
    """The 16 bits of the half nearest to a value."""
    x = value if value.type is F32 else _round_to_odd(value.to(F64))
    word = x.view(U32)
    if type is BF16:
        return where(is_nan(x), word >> 16 | 0x40, _shift_to_even(word, 16)).to(U16)
    if target.converts_half:
        return x.to(F16).view(U16)
    magnitude = abs(x)
    normal = _shift_to_even(magnitude.view(U32) - _REBIAS, 13)
    # Beside 0.5, float32 has float16's subnormal spacing: the addition does the rounding.
    subnormal = (magnitude + 0.5).view(U32) & 0x7FF
    result = where(magnitude < 2.0**-14, subnormal, where(magnitude < 2.0**16, normal, 0x7C00))
    return (where(is_nan(x), 0x7E00, result) | word >> 16 & 0x8000).to(U16)


def dithered(x: KernelValue, type: Type, noise: KernelValue) -> KernelValue:
    """A float32 whose nearest half is one of the two around `x`, by chance: on average, `x`."""
    bits = 16 if type is BF16 else 13
    noise = noise >> 32 - bits
    rounded = ((x.view(U32) + noise) >> bits << bits).view(F32)
    if type is F16:  # Subnormals are evenly spaced.
        shift = (noise.view(I32).to(F32) - 4095.5) * 2.0**-37
        rounded = where(abs(x) < 2.0**-14, x + shift, rounded)
    return where(is_nan(x), x, rounded)


def _shift_to_even(word: KernelValue, bits: int) -> KernelValue:
    return word + ((1 << bits - 1) - 1) + (word >> bits & 1) >> bits


def _round_to_odd(x: KernelValue) -> KernelValue:
    """A float32 that rounds to the same half as the float64 `x` would in one step."""
    nearest = x.to(F32)
    back = nearest.to(F64)
    toward_zero = nearest.view(U32) - (abs(back) > abs(x)).to(U32)
    return (toward_zero | (back != x).to(U32)).view(F32)
