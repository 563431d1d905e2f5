"""Reducers: how a block of rows becomes a summary, summaries merge, and a result follows.

A reducer says nothing of where rows lie or what the lanes hold. It may pass over its block
more than once, as a block is small enough to stay in cache.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol

from demitasse.jit.math import exp_nonpositive, factored, log, scaled, sqrt
from demitasse.jit.types import F64, SIGNED, Type
from demitasse.jit.values import KernelValue, accumulate, is_nan, maximum, minimum, where
from demitasse.kernels.cpu.evaluate import Summand, gap, same
from demitasse.kernels.cpu.walk import Row


class Monoid(NamedTuple):
    identity: Callable[[Type], float]
    step: Callable[[KernelValue, KernelValue], KernelValue]


def _keeping_nan(
    pick: Callable[[KernelValue, KernelValue], KernelValue],
) -> Callable[[KernelValue, KernelValue], KernelValue]:
    def step(best: KernelValue, x: KernelValue) -> KernelValue:
        best = pick(x, best)  # Keeps a NaN that is already there.
        if not x.type.is_float:
            return best
        bits = SIGNED[x.type.size]
        return (best.view(bits) | -is_nan(x).to(bits)).view(x.type)  # All ones is a NaN.

    return step


ADD = Monoid(lambda type: 0, accumulate)
MULTIPLY = Monoid(lambda type: 1, operator.mul)
LARGEST = Monoid(lambda type: type.lowest, _keeping_nan(maximum))
SMALLEST = Monoid(lambda type: type.highest, _keeping_nan(minimum))
LARGEST_NUMBER = Monoid(lambda type: type.lowest, lambda best, x: maximum(x, best))


class Block(Protocol):
    @property
    def summand(self) -> Summand: ...

    def fold(
        self, monoid: Monoid, terms: Callable[[Row], Sequence[KernelValue]], *, main: bool = True
    ) -> list[KernelValue]:
        """Combine each of `terms` over the rows. The `main` pass prefetches for later blocks."""

    @property
    def count(self) -> KernelValue:
        """The number of rows that count. Known after the first pass."""


class PartialResult(NamedTuple):
    fields: Sequence[KernelValue]
    count: KernelValue  # type: ignore[assignment]


@dataclass(frozen=True, init=False)
class Reducer:
    #: What a summary holds: a `value` or `position` for each column, or a total `weight`.
    fields: ClassVar[tuple[Literal["value", "position", "weight"], ...]] = ("value",)
    #: Set if every field is one fold of this monoid.
    monoid: ClassVar[Monoid | None] = None
    #: Merging is so cheap that rows can be merged one by one.
    merges_rows: ClassVar[bool] = True
    #: It needs many registers for each vector of columns.
    is_costly: ClassVar[bool] = False
    #: Its result needs the count.
    counts: ClassVar[bool] = False

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        return block.fold(self.folded_by, lambda row: [block.summand.value(row)])

    def merge(self, a: PartialResult, b: PartialResult) -> Sequence[KernelValue]:
        """The fields for the rows of `a` followed by those of `b`. Either may have none."""
        return [self.folded_by.step(x, y) for x, y in zip(a.fields, b.fields, strict=True)]

    def blank(self, types: Sequence[Type]) -> Sequence[float]:
        """The fields for no rows, in a reducer that `merges_rows`."""
        return [self.folded_by.identity(type) for type in types]

    def finish(self, summary: PartialResult) -> KernelValue:
        return summary.fields[0]

    def is_defined(self, summary: PartialResult) -> KernelValue:
        """Where the result stands, and is not replaced by the fill value."""
        return summary.count > 0

    def combine(self, a: PartialResult, b: PartialResult) -> PartialResult:
        return PartialResult(self.merge(a, b), a.count + b.count)

    @property
    def folded_by(self) -> Monoid:
        if self.monoid is None:
            raise NotImplementedError
        return self.monoid


class Sum(Reducer):
    monoid = ADD

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        # Addends are totalled apart: one that is the same in every column stays a scalar.
        first, *rest = block.fold(ADD, block.summand.addends)
        return [sum(rest, start=first)]


@dataclass(frozen=True)
class SumOf(Reducer):
    """For use within a kernel: the sum of any function of a row."""

    term: Callable[[Row], KernelValue]
    monoid = ADD

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        return block.fold(ADD, lambda row: [self.term(row)])


class Mean(Sum):
    counts = True

    def finish(self, summary: PartialResult) -> KernelValue:
        (total,) = summary.fields
        count = maximum(summary.count, 1).to(total.type)
        return total / count if total.type.is_float else total // count


class WeightedMean(Reducer):
    fields = ("value", "weight")
    monoid = ADD

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        summand = block.summand
        if (formula := summand.weight) is None:
            raise TypeError("a weighted mean needs a weight")
        first, *rest, weight = block.fold(
            ADD, lambda row: [*summand.addends(row), summand.evaluate(formula, row)]
        )
        return [sum(rest, start=first), weight]

    def finish(self, summary: PartialResult) -> KernelValue:
        total, weight = summary.fields
        return total / weight

    def is_defined(self, summary: PartialResult) -> KernelValue:
        return summary.fields[1] != 0


class Count(Reducer):
    fields = ()
    monoid = ADD
    counts = True

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        return block.fold(ADD, lambda row: [])

    def finish(self, summary: PartialResult) -> KernelValue:
        return summary.count


class Prod(Reducer):
    monoid = MULTIPLY


class ScaledProduct(Reducer):
    """Keeps a factor near 1 and a power of two, so that no partial product leaves the range."""

    fields = ("value", "value")
    merges_rows = False
    is_costly = True

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        value = block.summand.value
        (product,) = block.fold(MULTIPLY, lambda row: [factored(value(row))[0]])
        (power,) = block.fold(ADD, lambda row: [factored(value(row))[1]], main=False)
        factor, more = factored(product)
        return factor, power + more

    def merge(self, a: PartialResult, b: PartialResult) -> Sequence[KernelValue]:
        factor, more = factored(a.fields[0] * b.fields[0])
        return factor, a.fields[1] + b.fields[1] + more

    def finish(self, summary: PartialResult) -> KernelValue:
        return scaled(*summary.fields)


class Max(Reducer):
    monoid = LARGEST


class Min(Reducer):
    monoid = SMALLEST


@dataclass(frozen=True)
class ArgBest(Reducer):
    """The first position of the largest or smallest value, or of NaN."""

    largest: bool
    fields = ("value", "position")
    is_costly = True

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        value, type = block.summand.value, block.summand.position_type
        (best,) = block.fold(LARGEST if self.largest else SMALLEST, lambda row: [value(row)])
        (first,) = block.fold(
            SMALLEST,
            lambda row: [where(same(value(row), best), row.position(type), type.highest)],
            main=False,
        )
        return best, first

    def merge(self, a: PartialResult, b: PartialResult) -> Sequence[KernelValue]:
        old, new = a.fields[0], b.fields[0]
        better = ((new > old) if self.largest else (new < old)) | is_nan(new) & ~is_nan(old)
        wins = better | ~self.is_defined(a)
        return [where(wins, y, x) for x, y in zip(a.fields, b.fields, strict=True)]

    def blank(self, types: Sequence[Type]) -> Sequence[float]:
        return types[0].lowest if self.largest else types[0].highest, types[1].highest

    def finish(self, summary: PartialResult) -> KernelValue:
        return summary.fields[1]

    def is_defined(self, summary: PartialResult) -> KernelValue:
        return summary.fields[1] != summary.fields[1].type.highest


@dataclass(frozen=True)
class LogSumExp(Reducer):
    """Keeps the largest number, and the sum of exponentials relative to it."""

    mean: bool = False
    fields = ("value", "value")
    merges_rows = False
    is_costly = True

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        value = block.summand.value
        (peak,) = block.fold(LARGEST_NUMBER, lambda row: [value(row)], main=False)
        (total,) = block.fold(ADD, lambda row: [exp_nonpositive(gap(value(row), peak))])
        return peak, total

    def merge(self, a: PartialResult, b: PartialResult) -> Sequence[KernelValue]:
        (peak_a, total_a), (peak_b, total_b) = a.fields, b.fields
        peak, lower = maximum(peak_a, peak_b), minimum(peak_a, peak_b)
        shrink, a_leads = exp_nonpositive(gap(lower, peak)), peak_a > peak_b
        return peak, where(a_leads, total_a, total_b) + where(a_leads, total_b, total_a) * shrink

    def finish(self, summary: PartialResult) -> KernelValue:
        peak, total = summary.fields
        return peak + log(total / summary.count.to(total.type) if self.mean else total)


class _VarianceOptions(NamedTuple):
    ddof: float
    root: bool


class Variance(_VarianceOptions, Reducer):
    """Keeps the mean and the sum of squared deviations, which merge without cancellation.

    It is a tuple, so that a kernel is given `ddof` at run time.
    """

    fields = ("value", "value")
    merges_rows = False
    is_costly = True

    def summarise(self, block: Block) -> Sequence[KernelValue]:
        value = block.summand.value
        (total,) = block.fold(ADD, lambda row: [value(row)])
        count = maximum(block.count, 1).to(total.type)
        mean = total / count

        def deviations(row: Row) -> list[KernelValue]:
            deviation = value(row) - mean
            return [deviation, deviation * deviation]

        # What the deviations add up to is the rounding error of the mean.
        error, squares = block.fold(ADD, deviations, main=False)
        shift = error / count
        return mean + shift, where(squares == math.inf, squares, squares - error * shift)

    def merge(self, a: PartialResult, b: PartialResult) -> Sequence[KernelValue]:
        (mean_a, squares_a), (mean_b, squares_b) = a.fields, b.fields
        count_a, count_b = a.count.to(mean_a.type), b.count.to(mean_a.type)
        step = mean_b - mean_a
        shift = step * (count_b / maximum(count_a + count_b, 1))
        return mean_a + shift, squares_a + squares_b + shift * count_a * step

    def finish(self, summary: PartialResult) -> KernelValue:
        squares = summary.fields[1]
        variance = maximum(0, squares) / (summary.count.to(squares.type) - self.ddof)
        return sqrt(variance) if self.root else variance

    def is_defined(self, summary: PartialResult) -> KernelValue:
        return summary.count.to(F64) > self.ddof
