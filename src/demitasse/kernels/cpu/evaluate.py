"""The value of a formula at a row, or wherever its operands are."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from demitasse.jit.builder import Function
from demitasse.jit.math import exp, exp_nonpositive, floor, log, round_within, sqrt
from demitasse.jit.special import expm1, log1p, normal_cdf, sigmoid, softplus, tanh
from demitasse.jit.trigonometry import sine
from demitasse.jit.types import Type, VectorShape
from demitasse.jit.values import KernelValue, call, is_nan, join, where
from demitasse.kernels.cpu.walk import Row
from demitasse.kernels.formula import Formula


def gap(x: KernelValue, peak: KernelValue) -> KernelValue:
    """`x - peak`, but 0 where both are the same infinity."""
    return where(x == peak, 0, x - peak)


def same(a: KernelValue, b: KernelValue) -> KernelValue:
    return (a == b) | is_nan(a) & is_nan(b)


_OPERATIONS: dict[str, Callable[..., KernelValue]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": operator.floordiv,
    "greater": operator.gt,
    "same": same,
    "where": where,
    "sqrt": sqrt,
    "abs": abs,
    "exp": exp,
    "log": log,
    "floor": lambda x: call("copysign", floor(x), x),
    "round_within": round_within,
    "power": lambda x, exponent: exp(log(x) * exponent),
    "softplus": softplus,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "expm1": expm1,
    "log1p": log1p,
    "normal_cdf": normal_cdf,
    "is_nan": is_nan,
    "stop_gradient": lambda x: x,
    "is_finite": lambda x: abs(x) < math.inf,
    "shifted_exp": lambda x, peak: exp_nonpositive(gap(x, peak)),
}


@dataclass(frozen=True)
class Summand:
    """What each row contributes: the sum of some formulas, computed in `type`."""

    terms: tuple[Formula, ...]
    type: Type
    #: An integer type that holds any position.
    position_type: Type
    #: The row's share in the divisor of a weighted mean.
    weight: Formula | None = None

    def addends(self, row: Row) -> tuple[KernelValue, ...]:
        return tuple(self.evaluate(term, row) for term in self.terms)

    def value(self, row: Row) -> KernelValue:
        first, *rest = self.addends(row)
        return sum(rest, start=first)

    def evaluate(self, formula: Formula, row: Row) -> KernelValue:
        k, operands = row.segment.k, row.segment.walk.operands
        return evaluate(k, formula, self.type, lambda n: row.load(operands[n]), row.position)


def evaluate(
    k: Function,
    formula: Formula,
    type: Type,
    load: Callable[[int], KernelValue],
    position: Callable[[Type], KernelValue] | None = None,
    known: dict[Formula, KernelValue] | None = None,
) -> KernelValue:
    """`load` gives an operand by its number, and `position` what `is_position` compares with.

    `known` holds the values of some parts, and gains those of the rest.
    """
    values = {} if known is None else known

    def value_of(f: Formula) -> KernelValue:
        if f not in values:
            values[f] = computed(f)
        return values[f]

    def computed(f: Formula) -> KernelValue:
        if f.operation == "constant":
            return k.value(f.number, type)
        if f.operation == "operand":
            return load(int(f.number)).to(type)
        if f.operation == "is_position" and position:  # A float32 could not tell them apart.
            positions = load(int(f.arguments[0].number))
            return positions == position(positions.type)
        if f.operation == "straight_through":
            return value_of(f.arguments[0])
        if f.operation in ("sin", "cos"):
            return sine(k, value_of(f.arguments[0]), quarter_turns=int(f.operation == "cos"))
        return _OPERATIONS[f.operation](*map(value_of, f.arguments))

    return value_of(formula)


def evaluate_together(
    k: Function,
    formula: Formula,
    type: Type,
    form: VectorShape,
    operands: Sequence[Sequence[KernelValue]],
) -> list[KernelValue]:
    """At several sets of operands, step by step, so that one's long chain waits beside others."""

    def load(number: int) -> KernelValue:
        return join([each[number].to(type).spread(form) for each in operands])

    parts = (
        evaluate(k, formula, type, load)
        .spread(VectorShape(form.lanes, form.parts * len(operands)))
        .split()
    )
    return [join(parts[i : i + form.parts]) for i in range(0, len(parts), form.parts)]
