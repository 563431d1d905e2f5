"""Classification losses."""

from __future__ import annotations

from demitasse import ir
from demitasse.ir.arguments import choice
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.onnx.operators.common import at_least, converted, exact, mapped, shaped
from demitasse.onnx.operators.reductions import log_softmax
from demitasse.onnx.registry import operator
from demitasse.ops.axes import summed
from demitasse.ops.movement import resized, take
from demitasse.primitives.along import Take


@operator("NegativeLogLikelihoodLoss")
def _likelihood(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Value:
    choice(reduction, "reduction", ("none", "sum", "mean"))
    classes = at_least(x, 2).shape[1:2]
    shaped(target, resized(x.shape, 1), "the target")
    weight = shaped(weight or ir.constant(1, x.dtype).broadcast(classes), classes, "weight")
    # This checks the targets, and gives the ignored ones a weight of 0.
    shares = take(weight, target, 0, ignore_index)
    (chosen,) = ir.apply(Take(1, x.dtype), [x, ir.reshape(target, resized(x.shape, 1, 1))])
    terms = [ir.reshape(chosen, target.shape), shares]
    losses = mapped(lambda x, w: f.where(f.same(w, 0), 0, -x * w), None, terms, exact(x))
    if reduction == "none":
        return converted(losses, x.dtype)
    total, count = (summed(lambda x: x, {"x": each}, (), exact(x)) for each in (losses, shares))
    if reduction == "sum":
        return converted(total, x.dtype)
    return mapped(lambda total, count: total / count, None, [total, count], x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def _cross_entropy(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> list[Value]:
    logs = log_softmax(at_least(scores, 2), 1)
    loss = _likelihood(logs, labels, weights, reduction=reduction, ignore_index=ignore_index)
    return [loss, logs]
