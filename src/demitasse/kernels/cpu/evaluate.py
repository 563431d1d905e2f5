"""The value of a formula at a row."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from demitasse.jit.math import exp_nonpositive, sqrt
from demitasse.jit.types import Type
from demitasse.jit.values import Value, is_nan, where
from demitasse.kernels.cpu.walk import Row
from demitasse.kernels.formula import Formula


def gap(x: Value, peak: Value) -> Value:
    """`x - peak`, but 0 where both are the same infinity."""
    return where(x == peak, 0, x - peak)


def same(a: Value, b: Value) -> Value:
    return (a == b) | is_nan(a) & is_nan(b)


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "greater": operator.gt,
    "same": same,
    "where": where,
    "sqrt": sqrt,
    "fixed": lambda x: x,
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

    def addends(self, row: Row) -> tuple[Value, ...]:
        return tuple(self.evaluate(term, row) for term in self.terms)

    def value(self, row: Row) -> Value:
        first, *rest = self.addends(row)
        return sum(rest, start=first)

    def evaluate(self, formula: Formula, row: Row) -> Value:
        k, operands = row.segment.k, row.segment.walk.operands
        known: dict[Formula, Value] = {}

        def value_of(f: Formula) -> Value:
            if f not in known:
                known[f] = compute(f)
            return known[f]

        def compute(f: Formula) -> Value:
            if f.operation == "constant":
                return k.value(f.number, self.type)
            if f.operation == "operand":
                return row.load(operands[int(f.number)]).to(self.type)
            if f.operation == "is_position":  # As integers: a float32 could not tell them apart.
                positions = row.load(operands[int(f.arguments[0].number)])
                return positions == row.position(positions.type)
            return _OPERATIONS[f.operation](*map(value_of, f.arguments))

        return value_of(formula)
