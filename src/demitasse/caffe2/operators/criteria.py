"""Other losses and metrics"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from demitasse import ir
from demitasse.caffe2.operators.common import (
    alike,
    column,
    converted_to,
    fitted,
    holding,
    indicator,
    pullback,
    with_rank,
)
from demitasse.caffe2.runtime.backward import Backward, stops
from demitasse.caffe2.runtime.schema import operator
from demitasse.ir.dtypes import FLOAT32, INT32, INT64, floating, require_integers
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import find_extreme, softmax_along, summed
from demitasse.ops.elementwise import evaluated, exact_dtype, pointwise
from demitasse.ops.movement import check_range, take_along
from demitasse.ops.reductions import segment_reduce
from demitasse.ops.series import arange


def _each(formula: Callable[..., Formula], *numbers: float, **arrays: Value) -> Any:
    """A formula of arrays that have the shape of the first, and then of numbers."""
    name, first = next(iter(arrays.items()))
    floating(first.dtype, name)
    terms = {name: fitted(x, first.shape, name) for name, x in arrays.items()}
    return evaluated(formula, **terms, **{f"number {n}": x for n, x in enumerate(numbers)})


def _hinge(x: Formula) -> Formula:
    return f.where(f.greater(f.ZERO, x), 0, x)


@operator("MarginRankingCriterion")
def _ranking(a: Value, b: Value, labels: Value, *, margin: float = 1.0) -> Any:
    """`max(0, margin - labels * (a - b))`, for integer labels of 1 or -1."""
    require_integers(labels.dtype, "labels")
    return _each(lambda a, b, y, margin: _hinge(margin - y * (a - b)), margin, a=a, b=b, y=labels)


@operator("MarginRankingCriterionGradient", "da db")
def _ranking_gradient(a: Value, b: Value, labels: Value, dy: Value, *, margin: float = 1.0) -> Any:
    return pullback(lambda a, b: _ranking(a, b, labels, margin=margin), dy, a=a, b=b)


@operator("CosineEmbeddingCriterion")
def _embedding(x: Value, labels: Value, *, margin: float = 0.0) -> Any:
    """`1 - x` where the integer label is 1, and elsewhere `max(0, x - margin)`."""
    require_integers(labels.dtype, "labels")

    def loss(x: Formula, label: Formula, margin: Formula) -> Formula:
        return f.where(f.same(label, 1), f.ONE - x, _hinge(x - margin))

    return _each(loss, margin, x=x, labels=labels)


@operator("CosineEmbeddingCriterionGradient", "dx")
def _embedding_gradient(x: Value, labels: Value, dy: Value, *, margin: float = 0.0) -> Any:
    return pullback(lambda x: _embedding(x, labels, margin=margin), dy, x=x)


def _entropy(p: Formula) -> Formula:
    a, b = (f.where(f.greater(q, 0), -q * f.log(q), 0) for q in (p, f.ONE - p))
    return a + b


def _also(name: str, inputs: str) -> Callable[[Backward], None]:
    """The gradient of `x`, and where it counts that of an input which Caffe2 gives none."""

    def rule(backward: Backward) -> None:
        outputs = "dx" + f" d{name}" * backward.wants(name)
        backward.emit(f"{backward.op.type}Gradient", inputs, outputs)

    return rule


@operator("BernoulliJSD", gradient=_also("targets", "dy x targets"))
def _divergence(x: Value, targets: Value) -> Any:
    """The Jensen-Shannon divergence between pairs of probabilities."""

    def between(p: Formula, q: Formula) -> Formula:
        gap = _entropy((p + q) * 0.5) - (_entropy(p) + _entropy(q)) * 0.5
        return f.where(f.is_nan(p + q), p + q, gap)

    return _each(between, x=x, targets=targets)


@operator("BernoulliJSDGradient", "dx dtargets?")
def _divergence_gradient(dy: Value, x: Value, targets: Value) -> list[Value]:
    return pullback(_divergence, dy, x=x, targets=targets)


def _pixels(y: Value, labels: Value, weights: Value | None) -> dict[str, Value]:
    """For each pixel its label, its surprise, and its share of the loss for a weight of 1."""
    with_rank(y, "x", 4, 4)
    shape, dtype = (y.shape[0], 1, *y.shape[2:]), exact_dtype(y)
    labels = holding(labels, shape, "labels")
    check_range(labels, "labels", y.shape[1], "x has {bound} {class|classes}", -1)
    weights = holding(weights, shape, "weights") if weights else ir.constant(1, dtype)

    def counted(label: Formula, value: Formula) -> Formula:
        return f.where(f.same(label, -1), 0, value)

    def share(label: Formula, total: Formula) -> Formula:
        return counted(label, f.where(f.same(total, 0), 0, 1 / total))

    total = summed(counted, {"labels": labels, "weights": weights}, (), dtype)
    places = pointwise(lambda label: f.maximum(label, 0), {"labels": labels}, INT64)
    return {
        "surprise": evaluated(lambda p: -f.log(f.maximum(p, 1e-20)), p=take_along(y, places, 1)),
        "share": pointwise(share, {"labels": labels, "total": total}, dtype),
        "weights": weights,
    }


def _weighted_mean(pixels: dict[str, Value]) -> Any:
    return summed(lambda a, b, c: a * b * c, pixels, (), pixels["share"].dtype)


@operator("SpatialSoftmaxWithLoss", "y loss", gradient=_also("weights", "x labels weights y dloss"))
def _spatial_loss(
    x: Value, labels: Value, weights: Value | None = None, *, scale: float = 1.0
) -> list[Value]:
    """The softmax over channels, and the weighted mean surprise of the labels other than -1."""
    with_rank(x, "x", 4, 4)
    floating(x.dtype, "x")
    loss = _weighted_mean(_pixels(y := softmax_along(x, 1), labels, weights))
    return [y, converted_to(evaluated(Formula.__mul__, loss=loss, scale=scale), x.dtype)]


@operator("SpatialSoftmaxWithLossGradient", "dx dweights?", inputs="x labels weights? y dloss")
def _spatial_gradient(x: Value, labels: Value, *more: Value, scale: float = 1.0) -> list[Value]:
    *weights, y, dloss = more
    alike(x=x, y=y)
    pixels = _pixels(y, labels, weights[0] if weights else None)
    share = pixels["share"]
    g = evaluated(lambda a, b, c: a * b * c, share=share, g=holding(dloss, (), "dloss"), by=scale)
    dx = evaluated(
        lambda p, label, at, g, w: (p - indicator(f.same(label, at))) * g * w,
        y=y,
        labels=ir.reshape(labels, share.shape),
        classes=column(arange(y.shape[1]), 3),
        g=g,
        weights=pixels["weights"],
    )
    mean = _weighted_mean(pixels)
    slopes = evaluated(lambda s, mean, g: (s - mean) * g, s=pixels["surprise"], mean=mean, g=g)
    return [dx, *(ir.reshape(slopes, each.shape) for each in weights)]


@operator("Perplexity")
def _perplexity(x: Value) -> Any:
    """One over the geometric mean of some probabilities."""
    total = summed(f.log, {"x": x}, (), floating(x.dtype, "x"))
    return evaluated(lambda total, n: f.exp(-total / n), total=total, n=ir.maximum(x.size, 1))


@operator("MultiClassAccuracy", "y count", gradient=stops)
def _class_accuracy(x: Value, labels: Value) -> list[Value]:
    """For each class, the share of its examples whose best score is right, and their number."""
    with_rank(x, "x", 2, 2)
    labels, classes = holding(labels, x.shape[:1], "labels"), x.shape[1]
    check_range(labels, "labels", classes, "x has {bound} {class|classes}")
    pairs = {"best": find_extreme(x, "argmax", 1), "labels": labels}
    hits = pointwise(lambda a, b: indicator(f.same(a, b)), pairs, FLOAT32)
    by_class = partial(segment_reduce, hits, ids=labels, num_segments=classes)
    return [by_class("mean"), by_class("count", dtype=INT32)]
