"""The optimizers of the training preview. Each gives new arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import mapped, single
from demitasse.onnx.registry import operator
from demitasse.ops import update_rules

_DOMAIN = "ai.onnx.preview.training"


def _scheduled(function: Callable[..., Any], rate: Value, step: Value) -> Value:
    inputs = [single(rate, "R"), single(step, "T")]
    return ir.host(lambda rate, step: function(float(rate), float(step)), inputs, (), rate.dtype)


def _updated(
    rule: Callable[..., Sequence[Formula]],
    arrays: Sequence[Value],
    kinds: int,
    *settings: Value,
) -> list[Value]:
    """The arrays are all parameters, all gradients, and then each kind of state in turn."""
    count, rest = divmod(len(arrays), kinds)
    if rest:
        raise BadValue(f"it needs {kinds} inputs for each parameter, but has {len(arrays)}")
    return [
        mapped(lambda *terms, k=kind: rule(*terms)[k], None, [*arrays[n::count], *settings])
        for kind in range(kinds - 1)
        for n in range(count)
    ]


@operator(f"{_DOMAIN}.Adagrad")
def _adagrad(
    rate: Value,
    step: Value,
    *arrays: Value,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> list[Value]:
    def rule(x: Formula, grad: Formula, squares: Formula, rate: Formula) -> list[Formula]:
        direction, squares = update_rules.adagrad(
            grad + x * norm_coefficient, squares, f.term(epsilon)
        )
        return [x - rate * direction, squares]

    rate = _scheduled(lambda rate, step: rate / (1 + step * decay_factor), rate, step)
    return _updated(rule, arrays, 3, rate)


@operator(f"{_DOMAIN}.Adam")
def _adam(
    rate: Value,
    step: Value,
    *arrays: Value,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Value]:
    def rule(
        x: Formula, grad: Formula, mean: Formula, squares: Formula, rate: Formula
    ) -> list[Formula]:
        settings = map(f.term, (epsilon, alpha, 1 - alpha, 1, beta, 1 - beta, 1))
        direction, *state = update_rules.adam(grad + x * norm_coefficient, mean, squares, *settings)
        return [(x - rate * direction) * (1 - norm_coefficient_post), *state]

    def unbiased(rate: float, step: float) -> Any:
        return rate * np.sqrt(1 - beta**step) / (1 - alpha**step) if step > 0 else rate

    return _updated(rule, arrays, 4, _scheduled(unbiased, rate, step))


@operator(f"{_DOMAIN}.Momentum")
def _momentum(
    rate: Value,
    step: Value,
    *arrays: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    looks_ahead = choice(mode, "mode", ("standard", "nesterov")) == "nesterov"

    def rule(
        x: Formula, grad: Formula, speed: Formula, rate: Formula, share: Formula
    ) -> list[Formula]:
        grad += x * norm_coefficient
        direction, speed = update_rules.momentum(grad, speed, f.term(alpha), looks_ahead, share)
        return [x - rate * direction, speed]

    share = _scheduled(lambda _, step: beta if step > 0 else 1, rate, step)
    return _updated(rule, arrays, 3, single(rate, "R"), share)
