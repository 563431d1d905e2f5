"""Formulas in a kernel: each becomes a list of steps, which Triton unrolls as it compiles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from demitasse.jit.types import Type
from demitasse.kernels.cuda.special import expm1, log1p, sigmoid, tanh
from demitasse.kernels.cuda.values import constant, convert, divide, gap, is_finite, same
from demitasse.kernels.formula import Formula

_COMMON = {"abs", "sqrt", "exp", "log", "is_nan", "is_finite", "stop_gradient"}
_UNARY = {*_COMMON, "floor", "sin", "cos", "sigmoid", "tanh", "expm1", "log1p", "softplus"}
_UNARY |= {"normal_cdf"}
_COMMON |= {"add", "subtract", "multiply", "divide", "greater", "same", "shifted_exp"}
_COMMON |= {"where", "is_position", "across"}
_OPERATIONS = {*_COMMON, *_UNARY, "straight_through"}


class FormulaSteps(NamedTuple):
    #: Each is an operation, then the numbers of earlier steps; or an operand's number, or bits.
    steps: Any
    #: Their number. In Triton 3.6, `len` fails on a tuple that holds a string or None.
    size: Any
    #: The step that gives each formula.
    results: Any
    #: The type to compute in. Triton keeps the name `type` for itself.
    lanes: Any


def can_evaluate(*formulas: Formula, rarer: bool = False) -> bool:
    """Segment operators, their gradients and the optimizers need none of the `rarer` functions."""
    known = _OPERATIONS if rarer else _COMMON
    return all(step.operation in known for each in formulas for step in each.steps())


def lane_type(type: Type) -> Any:
    return tl.constexpr(getattr(tl, type.name))


def bits_of(value: float, type: Type) -> Any:
    """What `constant` takes."""
    with np.errstate(over="ignore"):
        number = np.array(value, type.name) if type.is_float else np.array(int(value) % (1 << 64))
    return tl.constexpr(int(number.astype(type.name).view(f"i{type.size}")))


@lru_cache(maxsize=1024)
def program(formulas: Sequence[Formula], type: Type) -> FormulaSteps:
    numbers: dict[Formula, int] = {}
    steps: list[tuple[Any, ...]] = []

    def visit(formula: Formula) -> int:
        if formula.operation == "straight_through":
            return visit(formula.arguments[0])
        if formula not in numbers:
            if formula.operation == "constant":
                arguments = [bits_of(formula.number, type).value]
            elif formula.operation == "operand":
                arguments = [int(formula.number)]
            elif formula.operation == "is_position":
                arguments = [int(formula.arguments[0].number)]
            else:
                arguments = [*map(visit, formula.arguments)]
            numbers[formula] = len(steps)
            names = [*["unary"] * (formula.operation in _UNARY), formula.operation]
            steps.append(tuple(map(tl.constexpr, (*names, *arguments))))
        return numbers[formula]

    results = tuple([tl.constexpr(visit(formula)) for formula in formulas])
    return FormulaSteps(tuple(steps), tl.constexpr(len(steps)), results, lane_type(type))


@triton.jit
def evaluate(program: tl.tuple, operands: tl.tuple, position: tl.tensor) -> tl.tuple:
    values = ()
    for number in tl.static_range(program.size):
        values += (_step(program.steps[number], values, operands, position, program.lanes),)
    results = ()
    for number in tl.static_range(len(program.results)):
        results += (values[program.results[number]].to(program.lanes),)
    return results


@triton.jit
def _step(
    step: tl.tuple, values: tl.tuple, operands: tl.tuple, position: tl.tensor, type: tl.constexpr
) -> tl.tensor:
    if step[0] == "constant":
        value = constant(step[1], type)
    elif step[0] == "operand":
        value = convert(operands[step[1]], type)
    elif step[0] == "is_position":
        value = operands[step[1]] == position
    elif step[0] == "where":
        value = tl.where(values[step[1]], values[step[2]], values[step[3]])
    elif step[0] == "unary":
        value = _unary(step[1], values[step[2]])
    else:
        value = _binary(step[0], values[step[1]], values[step[2]])
    return value


@triton.jit
def _unary(operation: tl.constexpr, x: tl.tensor) -> tl.tensor:
    if operation == "abs":
        y = tl.abs(x)
    elif operation == "sqrt":
        y = tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)
    elif operation == "exp":
        y = tl.exp(x)
    elif operation == "log":
        y = tl.log(x)
    elif operation == "is_nan":
        y = x != x
    elif operation == "is_finite":
        y = is_finite(x)
    elif operation == "floor":
        y = tl.floor(x)
    elif operation == "sin":
        y = tl.sin(x)
    elif operation == "cos":
        y = tl.cos(x)
    elif operation == "sigmoid":
        y = sigmoid(x)
    elif operation == "tanh":
        y = tanh(x)
    elif operation == "expm1":
        y = expm1(x)
    elif operation == "log1p":
        y = log1p(x)
    elif operation == "softplus":
        y = tl.where(x > 0, x, 0.0) + log1p(tl.exp(-tl.abs(x)))
    elif operation == "normal_cdf":
        y = (1 + tl.erf(x * tl.full((1, 1, 1), 0.5**0.5, x.dtype))) * 0.5
    else:
        tl.static_assert(operation == "stop_gradient")
        y = x
    return y


@triton.jit
def _binary(operation: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if operation == "add":
        y = a + b
    elif operation == "subtract":
        y = a - b
    elif operation == "multiply":
        y = a * b
    elif operation == "divide":
        y = divide(a, b)
    elif operation == "greater":
        y = a > b
    elif operation == "same":
        y = same(a, b)
    else:
        tl.static_assert(operation == "shifted_exp")
        y = tl.exp(gap(a, b))
    return y
