"""The sums that every matrix product and convolution keeps in registers.

Elements of A are broadcast, and multiply vectors of B.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from demitasse.jit.builder import Kernel
from demitasse.jit.dots import Terms, add_dots
from demitasse.jit.memory import Pointer
from demitasse.jit.target import Target
from demitasse.jit.types import I32, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, fma
from demitasse.kernels.cpu.operands import Stride, span


@dataclass(frozen=True)
class RegisterTile:
    type: Type
    rows: int
    form: VectorShape
    #: The vectors that the last panel of columns needs, if that is known.
    last: int | None
    #: The columns fill whole vectors.
    exact: bool
    #: The terms that one turn of the loop adds. Unless `has_rest`, it divides every run's length.
    unroll: int = 1
    has_rest: bool = False
    #: How many terms ahead B is brought into the first-level cache, if at all.
    lead: int = 0
    #: The elements of A and B are words that each hold several narrow integers.
    terms: Terms | None = None

    def present(self, k: Kernel, columns: Int) -> KernelValue | None:
        """The lanes that hold the first so many columns, unless all always do."""
        if self.exact:
            return None
        return k.iota(self.form, I32) < k.min(columns, self.form.size).to(I32)

    def fit(self, k: Kernel, columns: KernelValue, body: Callable[[RegisterTile], None]) -> None:
        """Run `body` with the tile for a panel that has so many columns left."""
        last = replace(self, form=VectorShape(self.form.lanes, self.last or self.form.parts // 2))
        if self.last is None:
            with k.when(columns > last.form.size):
                replace(self, last=self.form.parts).fit(k, columns, body)
            with k.otherwise():
                body(last)
            return
        if last.form == self.form and (self.exact or k.target.masks_freely):
            body(self)
            return
        with k.when(columns >= self.form.size):
            body(replace(self, exact=True))
        with k.otherwise():
            body(last)


def _most_unrolled(target: Target, tile: RegisterTile) -> int:
    """Past this, LLVM starts on later terms early, and runs out of registers."""
    if tile.terms is None:
        return tile.unroll if target.vector_bytes > 16 else 2 if target.is_arm else 1
    is_native = target.has_dots and tile.terms.each == 4
    if is_native or target.vector_bytes == 32:
        return tile.unroll
    return 2 if target.is_x86 and target.vector_bytes == 16 else 1


class Accumulators:
    """A tile of a product, in registers."""

    def __init__(self, k: Kernel, tile: RegisterTile, initial: Sequence[KernelValue] = ()) -> None:
        self._k, self._form, self._lead = k, tile.form, tile.lead
        self._unroll = math.gcd(tile.unroll, _most_unrolled(k.target, tile))
        self._has_rest = tile.has_rest and self._unroll > 1
        self._step = fma if tile.terms is None else partial(add_dots, k.target, tile.terms)
        initial = initial or [k.value(0, tile.type)] * tile.rows
        self._totals = [k.var(value.spread(tile.form)) for value in initial]

    def add(
        self,
        a: Sequence[Pointer],
        a_step: Stride,
        b: Pointer,
        b_step: Stride,
        depth: Int,
        mask: KernelValue | None = None,
        ahead: tuple[Pointer, Int] | None = None,
    ) -> None:
        """Add a run of outer products. Meanwhile, prefetch from `ahead`, so many bytes a term."""

        lines = range(0, self._form.size * b.type.size, self._k.target.cache_line)

        def add_term(i: Int) -> None:
            for line in lines if self._lead else ():
                b.bytes_on(span(i + self._lead, b_step, b) + line).prefetch()
            vectors = b.bytes_on(span(i, b_step, b)).load(self._form, mask)
            for total, row in zip(self._totals, a, strict=True):
                element = row.bytes_on(span(i, a_step, row)).load()
                total.value = self._step(element, vectors, total.value)

        rest: Int = 0
        if self._has_rest:
            with self._k.range(0, rest := self._k.opaque(depth & self._unroll - 1)) as i:
                add_term(i)
        with self._k.range(rest, depth, self._unroll) as i:
            if ahead is not None:
                ahead[0].bytes_on(i * ahead[1]).prefetch(far=True)
            for more in range(self._unroll):
                add_term(i + more)

    def add_rows(self, rows: Sequence[Pointer], mask: KernelValue | None = None) -> None:
        for total, row in zip(self._totals, rows, strict=True):
            total.value += row.load(self._form, mask)

    def row(self, number: int) -> KernelValue:
        return self._totals[number].value

    def store(self, rows: Sequence[Pointer], mask: KernelValue | None = None) -> None:
        for total, row in zip(self._totals, rows, strict=True):
            row.store(total.value, mask)
