"""Formulas: what a kernel computes from one element of each operand.

The segment kernels are generic over a formula, so a weighted sum, a dequantised row and every
gradient are the same few loops. A formula can be differentiated, which closes the family:
the gradient of a sum of formulas is a sum of formulas.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TypeAlias, TypeVar, Union

Term: TypeAlias = Union["Formula", float]
T = TypeVar("T")

#: Written out, a formula doubles with each part that it uses twice. Past this, a digest serves.
_LONGEST_TEXT = 1000
_COSTLY = {"exp", "shifted_exp", "expm1", "log", "log1p", "sqrt", "power", "sin", "cos"}
_COSTLY |= {"softplus", "sigmoid", "tanh", "normal_cdf"}
_FLAT = {
    "constant",
    "stop_gradient",
    "floor",
    "round_within",
    "quotient",
    "same",
    "greater",
    "is_finite",
    "is_nan",
    "is_position",
}


class Formula:
    """An expression, whose parts may be shared. A leaf holds an operand's number or a constant."""

    __slots__ = ("arguments", "is_costly", "number", "operation", "text")

    def __init__(self, operation: str, *arguments: Term, number: float = 0) -> None:
        self.operation = operation
        self.arguments = tuple(map(term, arguments))
        self.number = number
        inside = ", ".join(a.text for a in self.arguments) if arguments else repr(number)
        if len(inside) > _LONGEST_TEXT:
            inside = hashlib.blake2b(inside.encode(), digest_size=20).hexdigest()
        self.text: str = f"{operation}({inside})"
        #: Whether it is worth filling vectors lane by lane, and needs many registers.
        self.is_costly: bool = operation in _COSTLY or any(a.is_costly for a in self.arguments)

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text == other.text

    # Arithmetic drops zeros and ones, which derivatives are full of.

    def __add__(self, other: Term) -> Formula:
        other = term(other)
        return self if other == ZERO else other if self == ZERO else Formula("add", self, other)

    def __sub__(self, other: Term) -> Formula:
        return self if term(other) == ZERO else Formula("subtract", self, other)

    def __mul__(self, other: Term) -> Formula:
        other = term(other)
        if ZERO in (self, other):
            return ZERO
        return self if other == ONE else other if self == ONE else Formula("multiply", self, other)

    def __truediv__(self, other: Term) -> Formula:
        return ZERO if self == ZERO else Formula("divide", self, other)

    def __neg__(self) -> Formula:
        return self * -1

    def __abs__(self) -> Formula:
        return Formula("abs", self)

    def __pow__(self, exponent: Term) -> Formula:
        """Unless the exponent is the number 0, 1 or 2, the base must not be negative.

        An exponent that is a formula counts as a constant in derivatives, and must not be 0.
        """
        if isinstance(exponent, Formula):
            return Formula("power", self, exponent)
        if exponent in (0, 1, 2):
            return (ONE, self, self * self)[int(exponent)]
        return sqrt(self) if exponent == 0.5 else Formula("power", self, exponent)

    def __rtruediv__(self, other: float) -> Formula:
        return term(other) / self

    def parts(self) -> list[Formula]:
        """The distinct formulas in it, each after its own parts, and so itself last."""
        found: dict[str, Formula] = {}

        def visit(part: Formula) -> None:
            for argument in part.arguments:
                if argument.text not in found:
                    visit(argument)
            found[part.text] = part

        visit(self)
        return [*found.values()]

    def steps(self) -> list[Formula]:
        """The distinct operations in it."""
        return [part for part in self.parts() if part.arguments]

    def operands(self) -> set[int]:
        return {int(part.number) for part in self.parts() if part.operation == "operand"}

    def fold(self, rule: Callable[[Formula, list[T]], T]) -> T:
        """Call `rule` once for each part, with what it gave for the arguments of that."""
        done: dict[str, T] = {}
        for part in self.parts():
            done[part.text] = rule(part, [done[argument.text] for argument in part.arguments])
        return done[self.text]

    def replace(self, operands: Mapping[int, Formula]) -> Formula:
        def replaced(part: Formula, arguments: list[Formula]) -> Formula:
            if part.operation == "operand":
                return operands[int(part.number)]
            return Formula(part.operation, *arguments) if arguments else part

        return self.fold(replaced)


def term(value: Term) -> Formula:
    return value if isinstance(value, Formula) else Formula("constant", number=float(value))


ZERO, ONE = term(0), term(1)


@lru_cache(maxsize=64)
def operand(number: int) -> Formula:
    return Formula("operand", number=number)


def where(condition: Formula, yes: Term, no: Term) -> Formula:
    return ZERO if term(yes) == term(no) == ZERO else Formula("where", condition, yes, no)


def same(a: Formula, b: Term) -> Formula:
    """Equal, or both NaN."""
    return Formula("same", a, b)


def greater(a: Formula, b: Term) -> Formula:
    return Formula("greater", a, b)


def is_finite(x: Formula) -> Formula:
    return Formula("is_finite", x)


def is_nan(x: Formula) -> Formula:
    return Formula("is_nan", x)


def is_position(positions: Formula) -> Formula:
    """Whether an integer operand names the row at hand."""
    return Formula("is_position", positions)


def exp_below(x: Formula, peak: Formula) -> Formula:
    """`exp(x - peak)` for `x <= peak`, and 1 where both are the same infinity.

    The peak only keeps the result in range, so it counts as a constant in derivatives.
    """
    return Formula("shifted_exp", x, peak)


def exponent(number: float, operand: Formula) -> Term:
    """For `**`: a number whose power is cheap, or else the operand that holds it at run time."""
    return next((cheap for cheap in (0, 0.5, 1, 2) if number == cheap), operand)


def sqrt(x: Formula) -> Formula:
    return Formula("sqrt", x)


def exp(x: Formula) -> Formula:
    return Formula("exp", x)


def log(x: Formula) -> Formula:
    return Formula("log", x)


def sign(x: Formula) -> Formula:
    return where(greater(x, 0), 1, where(greater(ZERO, x), -1, x * 0))


def floor(x: Formula) -> Formula:
    return Formula("floor", x)


def round_within(x: Formula, low: Term, high: Term) -> Formula:
    """The nearest whole number between two of up to 22 bits, and of two the even. NaN gives 0."""
    return Formula("round_within", x, low, high)


def quotient(a: Formula, b: Formula) -> Formula:
    """Of integers, rounded towards 0. A divisor that is not positive counts as 1."""
    return Formula("quotient", a, where(greater(b, 0), b, 1))


def clip(x: Formula, low: Term, high: Term) -> Formula:
    return where(greater(term(low), x), low, where(greater(x, high), high, x))


def softplus(x: Formula) -> Formula:
    return Formula("softplus", x)


def sigmoid(x: Formula) -> Formula:
    return Formula("sigmoid", x)


def tanh(x: Formula) -> Formula:
    return Formula("tanh", x)


def expm1(x: Formula) -> Formula:
    return Formula("expm1", x)


def log1p(x: Formula) -> Formula:
    return Formula("log1p", x)


def normal_cdf(x: Formula) -> Formula:
    return Formula("normal_cdf", x)


def erf(x: Formula) -> Formula:
    """Near 0 the distribution function would lose digits, so there it is a series."""
    series = ZERO
    for n in reversed(range(7)):
        series = series * (x * x) + 2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (
            2 * n + 1
        )
    return where(greater(abs(x), 0.125), normal_cdf(x * math.sqrt(2)) * 2 - 1, series * x)


def maximum(a: Formula, b: Term) -> Formula:
    """NaN on either side wins."""
    return where(greater(a, b), a, where(is_nan(a), a, b))


def minimum(a: Formula, b: Term) -> Formula:
    return where(greater(term(b), a), a, where(is_nan(a), a, b))


def across(x: Formula) -> Formula:
    """The sum over the columns of a row. Only updates in place can have one."""
    return Formula("across", x)


def sin(x: Formula) -> Formula:
    return Formula("sin", x)


def cos(x: Formula) -> Formula:
    return Formula("cos", x)


def straight_through(value: Formula, surrogate: Formula) -> Formula:
    """`value`, with the derivatives of another formula."""
    return Formula("straight_through", value, surrogate)


def stop_gradient(x: Formula) -> Formula:
    """`x`, counted as a constant in derivatives."""
    return Formula("stop_gradient", x)


@lru_cache(maxsize=1024)
def derivative(f: Formula, x: Formula) -> Formula:
    """The derivative of a formula with respect to one of its operands."""
    slopes = [derivative(argument, x) for argument in f.arguments]
    match f.operation, f.arguments, slopes:
        case "operand", _, _:
            return ONE if f == x else ZERO
        case "add", _, (da, db):
            return da + db
        case "subtract", _, (da, db):
            return da - db
        case "multiply", (a, b), (da, db):
            return da * b + a * db
        case "divide", (_, b), (da, db):
            return (da - f * db) / b
        case "where", (condition, _, _), (_, da, db):
            return where(condition, da, db)
        case "exp" | "shifted_exp", _, (da, *_):
            return f * da
        case "log", (a,), (da,):
            return da / a
        case "sqrt", _, (da,):
            return da / (f * 2)
        case "abs", (a,), (da,):
            return sign(a) * da
        case "power", (a, exponent), (da, _):
            less = exponent.number - 1 if exponent.operation == "constant" else exponent - 1
            return a**less * exponent * da
        case "softplus", (a,), (da,):
            return sigmoid(a) * da
        case "sigmoid", (a,), (da,):
            return f * sigmoid(-a) * da
        case "tanh", _, (da,):
            return (ONE - f * f) * da
        case "expm1", (a,), (da,):
            return exp(a) * da
        case "log1p", (a,), (da,):
            return da / (a + 1)
        case "normal_cdf", (a,), (da,):
            return exp(a * a * -0.5) * math.sqrt(0.5 / math.pi) * da
        case "sin", (a,), (da,):
            return cos(a) * da
        case "cos", (a,), (da,):
            return -sin(a) * da
        case "straight_through", _, (_, slope):
            return slope
        case operation, _, _ if operation in _FLAT:
            return ZERO
    raise NotImplementedError(f.operation)
