"""Dot products of the narrow integers that 32-bit words hold. All wrap, and none saturates."""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from demitasse.jit.target import AVX2, AVX512, BASELINE, Target
from demitasse.jit.types import I8, I16, I32, U8, U32, Type
from demitasse.jit.values import KernelValue, intrinsic, lanewise

_PMADDWD = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
_PMADDUBSW = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}


class Terms(NamedTuple):
    """What the words of each factor hold."""

    a: Type
    b: Type
    #: The second factor's are at most 64 in size, so that int16 holds a sum of two products.
    is_small: bool = False

    @property
    def each(self) -> int:
        return I32.size // self.a.size


PAIRS = Terms(I16, I16)


def quads_for(target: Target) -> Terms | None:
    """The bytes that it multiplies faster than pairs, if any."""
    if target.dots_bytes:
        return Terms(I8 if target.dots_bytes == "signed" else U8, I8)
    return Terms(U8, I8, True) if target.name in (AVX2.name, AVX512.name) else None


def add_dots(
    target: Target, terms: Terms, a: KernelValue, b: KernelValue, total: KernelValue
) -> KernelValue:
    """Lane by lane, `total` plus the dot product of a word of `a` and one of `b`."""
    lanes, builder = total.form.lanes, total.builder
    words, shorts, octets = I32.llvm(lanes), I16.llvm(2 * lanes), I8.llvm(4 * lanes)
    bits = 32 * lanes

    def by_pairs(x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
        factors = [builder.bitcast(each, octets if terms.is_small else shorts) for each in (x, y)]
        if terms.is_small:
            pairs = intrinsic(builder, f"x86.{_PMADDUBSW[bits]}", shorts, factors)
            factors = [pairs, ir.Constant(shorts, [1] * 2 * lanes)]
        sums = builder.add(sums, intrinsic(builder, f"x86.{_PMADDWD[bits]}", words, factors))
        # LLVM would first add an unrolled loop's products to each other, and run out of registers.
        return builder.asm(ir.FunctionType(words, [words]), "", "=v,0", [sums], side_effect=True)

    def by_quads(x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
        if target.is_x86:  # LLVM 22 takes bytes, and upgrades a call that has words.
            return intrinsic(builder, f"x86.avx512.vpdpbusd.{bits}", words, [sums, x, y])
        factors = [builder.bitcast(each, octets) for each in (x, y)]
        return intrinsic(builder, "aarch64.neon.sdot", words, [sums, *factors], [words, octets])

    has_pairs = target.is_x86 and 128 <= bits <= 8 * target.register_bytes
    if has_pairs and (terms == PAIRS or (terms.is_small and target.cpu != BASELINE.cpu)):
        return lanewise(by_pairs, a, b, total)
    if lanes >= 4 and target.has_dots and terms == Terms(U8 if target.is_x86 else I8, I8):
        return lanewise(by_quads, a, b, total)
    for place in range(terms.each):
        total += _term(a, terms.a, place) * _term(b, terms.b, place)
    return total


def _term(words: KernelValue, type: Type, place: int) -> KernelValue:
    topmost = words << 32 - type.bits * (place + 1)
    return ((topmost if type.kind == "int" else topmost.view(U32)) >> 32 - type.bits).view(I32)
