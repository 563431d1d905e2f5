"""Classification losses."""

from __future__ import annotations

from typing import Any

from demitasse.ir.values import Value
from demitasse.onnx.operators.common import at_least
from demitasse.onnx.registry import operator
from demitasse.ops.losses import class_loss, log_shares


@operator("NegativeLogLikelihoodLoss")
def _likelihood(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Any:
    return class_loss(at_least(x, 2), target, weight, 1, ignore_index, reduction, are_logs=True)


@operator("SoftmaxCrossEntropyLoss")
def _cross_entropy(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> list[Value]:
    loss = class_loss(at_least(scores, 2), labels, weights, 1, ignore_index, reduction)
    return [loss, log_shares(scores, 1, masks=False)]
