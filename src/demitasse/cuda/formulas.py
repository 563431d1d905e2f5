"""Formulas as PyTorch calls, for elementwise work and for the rarer functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from demitasse.cuda.tensors import working
from demitasse.jit.types import U64, Type
from demitasse.kernels.cuda.evaluate import bits_of
from demitasse.kernels.formula import Formula


def same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | a.isnan() & b.isnan() if a.is_floating_point() else a == b


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("sqrt", "abs", "exp", "log", "floor", "sin", "cos")},
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "expm1", "log1p", "where")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "greater": operator.gt,
    "same": same,
    "power": lambda x, exponent: torch.where(x < 0, math.nan, x**exponent),
    "softplus": lambda x: x.clamp(min=0) + (-x.abs()).exp().log1p(),
    "normal_cdf": lambda x: torch.special.erfc(x * -math.sqrt(0.5)) * 0.5,
    "is_nan": torch.isnan,
    "is_finite": torch.isfinite,
    "stop_gradient": lambda x: x,
    "straight_through": lambda x: x,
    "shifted_exp": lambda x, peak: torch.where(x == peak, 0, x - peak).exp(),
}


def evaluate(
    formulas: Sequence[Formula],
    type: Type,
    operands: Sequence[Any],
    device: torch.device,
    position: Tensor | None = None,
) -> list[Tensor]:
    """The operands broadcast. A result may be one of them, or may itself need broadcasting."""
    values: dict[Formula, Tensor] = {}
    dtype = torch.int64 if type is U64 else getattr(torch, type.name)

    def value_of(f: Formula) -> Tensor:
        if f not in values:
            values[f] = computed(f)
        return values[f]

    def computed(f: Formula) -> Tensor:
        if f.operation == "constant":
            words = torch.int64 if type.size == 8 else torch.int32
            word = torch.full((), bits_of(f.number, type).value, dtype=words, device=device)
            return word.view(dtype)
        if f.operation == "operand":
            return working(operands[int(f.number)], type)
        if f.operation == "is_position":
            return operands[int(f.arguments[0].number)] == position  # type: ignore[no-any-return]
        given = [*map(value_of, f.arguments[: 1 if f.operation == "straight_through" else None])]
        if f.operation == "greater" and type is U64:
            given = [x ^ -(1 << 63) for x in given]
        return given[0] if (f.operation, type) == ("abs", U64) else _OPERATIONS[f.operation](*given)

    results = [value_of(formula).to(dtype) for formula in formulas]
    values.clear()  # The functions above refer to each other, so would wait for the collector.
    return [x.view(torch.uint64) for x in results] if type is U64 else results
