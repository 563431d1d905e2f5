"""Losses"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import alike, holding, matrix, pullback, with_rank
from demitasse.caffe2.runtime.backward import Backward, by_name, stops
from demitasse.caffe2.runtime.schema import operator, register
from demitasse.errors import BadValue
from demitasse.ir.dtypes import FLOAT32, floating, real
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.arithmetic import softmax
from demitasse.ops.axes import summed
from demitasse.ops.elementwise import evaluated, exact_dtype
from demitasse.ops.losses import class_loss, logistic_loss
from demitasse.ops.movement import check_range, put_along, take_along
from demitasse.ops.reductions import reduce_back

#: A probability below this counts as this, so that its logarithm is finite.
_LEAST = 1e-20


def _surprise(p: Formula) -> Formula:
    return -f.log(f.straight_through(f.maximum(p, _LEAST), p))


def _register(name: str, function: Callable[..., Any], inputs: str, doc: str, **more: Any) -> None:
    """A function of the inputs, whose gradient operator is for the first alone."""

    def forward(*arrays: Value) -> Any:
        floating(arrays[0].dtype, "x")
        return function(*arrays)

    def backward(x: Value, *others: Value) -> list[Value]:
        return pullback(lambda x: function(x, *others[:-1]), others[-1], x=x)

    register(name, forward, inputs=inputs, doc=doc, **more)
    register(f"{name}Gradient", backward, "dx", inputs=f"{inputs} dy")


def _rows(x: Value) -> Value:
    return matrix(x, int(x.ndim > 1))


def _labels(rows: Value, labels: Value) -> Value:
    count, classes = rows.shape
    check_range(labels, "labels", classes, "x has {bound} {class|classes}")
    return holding(labels, (count, 1), "labels")


def _label_entropy(x: Value, labels: Value) -> Any:
    rows = _rows(x)
    chosen = take_along(rows, _labels(rows, labels), 1)
    return ir.reshape(evaluated(_surprise, p=chosen), rows.shape[:1])


def _entropy(x: Value, labels: Value) -> Any:
    rows = _rows(x)
    arrays = {"x": rows, "labels": holding(labels, rows.shape, "labels")}
    total = summed(lambda p, q: _surprise(p) * q, arrays, (rows.shape[0], 1), x.dtype)
    return ir.reshape(total, rows.shape[:1])


def _mean(x: Value) -> Any:
    return reduce_back(x, "mean", num_dims=x.ndim)


def _surprises(backward: Backward, p: str) -> str:
    return backward.step("Negative", backward.step("Log", backward.step("Clip", p, min=_LEAST)))


def _entropy_gradient(backward: Backward) -> None:
    by_name(backward)
    if backward.wants("labels"):
        x, dy = backward.blobs("x dy")
        backward.give(
            "labels", backward.step("Mul", _surprises(backward, x), dy, broadcast=1, axis=0)
        )


_register("AveragedLoss", _mean, "x", "The mean of all elements.")
_register("LabelCrossEntropy", _label_entropy, "x labels", "`-log(x[i, labels[i]])` for each row.")
_register(
    "CrossEntropy",
    _entropy,
    "x labels",
    "The sum of `-labels * log(x)` in each row.",
    gradient=_entropy_gradient,
)


def _two_classes(x: Value) -> Any:
    column, second = ir.reshape(x, (*x.shape, 1)), ir.integers([False, True], "second")
    return evaluated(lambda x, s: f.where(f.greater(s, 0), x, f.ONE - x), x=column, s=second)


@operator("MakeTwoClass")
def _make_two_class(x: Value) -> Any:
    """`1 - x` and `x`, along a new last axis."""
    floating(x.dtype, "x")
    return _two_classes(x)


@operator("MakeTwoClassGradient", "dx")
def _two_class_gradient(dy: Value) -> list[Value]:
    return pullback(_two_classes, dy, x=ir.placeholder(dy.shape[:-1], dy.dtype))


class Softmaxed(NamedTuple):
    axis: int = 1
    label_prob: bool = False
    scale: float = 1.0
    average_by_batch_size: bool = False

    def shares(self, rows: Value, weights: Value | None) -> Any:
        """What each row's loss counts for. If the weights add up to 0, nothing does."""
        count = rows.shape[0]
        if weights is None:
            scale = ir.constant(self.scale, exact_dtype(rows))
            return evaluated(Formula.__truediv__, scale=scale, n=ir.maximum(count, 1))
        weights = holding(weights, (count, 1), "weights")
        total = summed(lambda w: w, {"weights": weights}, (), rows.dtype)
        return evaluated(
            lambda total, w, n, scale: f.where(f.same(total, 0), 0, w * scale / n),
            total=total,
            w=weights,
            n=count if self.average_by_batch_size else total,
            scale=self.scale,
        )


def _softmax_rule(backward: Backward) -> None:
    step, axis, terms = backward.step, backward.argument("axis", 1), []
    if backward.given[1] is not None:
        backward.emit("SoftmaxWithLossGradient", "x labels weights y dloss", "dx")
        terms += backward.blobs("dx")
        of_labels = bool(backward.argument("label_prob")) and backward.wants("labels")
        if of_labels or backward.wants("weights"):
            _labels_and_weights_gradient(backward)
    if 0 in backward.unread:
        terms.append(step("SoftmaxGradient", *backward.blobs("y dy"), axis=axis))
        step("Sum", *terms, into=backward.input_gradient())


def _labels_and_weights_gradient(backward: Backward) -> None:
    step, argument = backward.step, backward.argument
    labels, y, loss, dloss = backward.blobs("labels y loss dloss")
    p, scale = step("Flatten", y, axis=argument("axis", 1)), float(argument("scale", 1))
    if argument("label_prob"):
        each = step("CrossEntropy", p, step("ResizeLike", labels, p))
    else:  # From the logits, as the loss is.
        each = _label_surprises(backward, p, labels)
    ones = backward.filled(each, 1.0)
    weights = (
        step("ResizeLike", *backward.blobs("weights"), each) if backward.has("weights") else ones
    )
    by_count, total = argument("average_by_batch_size"), step("SumElements", weights)
    # If the weights add up to 0, nothing counts.
    counts = step("Abs", step("Sign", total))
    divisor = step("SumElements", ones) if by_count else total
    divisor = step("Add", divisor, step("Sub", backward.filled(counts, 1.0), counts))
    share = step("Div", step("Mul", dloss, counts), divisor)
    if argument("label_prob"):
        rows = step("Mul", step("Scale", weights, scale=scale), share, broadcast=1)
        backward.give("labels", step("Mul", _surprises(backward, p), rows, broadcast=1, axis=0))
    if backward.has("weights"):
        each = step("Scale", each, scale=scale)
        each = each if by_count else step("Sub", each, loss, broadcast=1)
        backward.give("weights", step("Mul", each, share, broadcast=1))


def _label_surprises(backward: Backward, p: str, labels: str) -> str:
    """Each row's loss: how far its label's logit is below the best, and the best one's loss."""
    step = backward.step
    logits = step("ResizeLike", *backward.blobs("x"), p)
    column = step("Reshape", labels, shape=[-1, 1])
    chosen = step("FlattenToVec", step("Gather", logits, column, axis=1, match_outer=1))
    below = step("Sub", step("ReduceBackMax", logits), chosen)
    return step("Add", below, _surprises(backward, step("ReduceBackMax", p)))


@operator("SoftmaxWithLoss", "y loss", gradient=_softmax_rule)
def _softmax_loss(
    x: Value, labels: Value, weights: Value | None = None, *, options: Softmaxed
) -> tuple[Value, Value]:
    """`Softmax`, and the weighted mean of its cross-entropy with classes or with probabilities."""
    dtype, rows = floating(x.dtype, "x"), matrix(x, options.axis)
    p, shares = softmax(rows), options.shares(rows, weights)
    if options.label_prob:
        arrays = {"p": p, "q": holding(labels, rows.shape, "labels"), "w": shares}
        loss = summed(lambda p, q, w: _surprise(p) * q * w, arrays, (), dtype)
    else:  # From the logits, as a probability may have underflowed.
        each = class_loss(
            rows, ir.reshape(_labels(rows, labels), rows.shape[:1]), None, 1, None, "none"
        )
        arrays = {"losses": ir.reshape(each, (rows.shape[0], 1)), "w": shares}
        loss = summed(Formula.__mul__, arrays, (), dtype)
    return ir.reshape(p, x.shape), loss


@operator("SoftmaxWithLossGradient", "dx", inputs="x labels weights? y dloss")
def _softmax_loss_gradient(x: Value, labels: Value, *more: Value, options: Softmaxed) -> Any:
    *weights, y, dloss = more
    alike(x=x, y=y)
    dtype, p = floating(y.dtype, "y"), matrix(y, options.axis)
    if options.label_prob:
        q = holding(labels, p.shape, "labels")
        mass = summed(lambda q: q, {"labels": q}, (p.shape[0], 1), dtype)
    else:
        mass = ir.constant(1, dtype).broadcast((p.shape[0], 1))
        q = put_along(mass, _labels(p, labels), 1, p.shape[1])
    factors = {
        "w": options.shares(p, weights[0] if weights else None),
        "g": holding(dloss, (), "dloss"),
    }
    dx: Value = evaluated(lambda p, q, m, w, g: (p * m - q) * (w * g), p=p, q=q, m=mass, **factors)
    return ir.reshape(dx, x.shape)


def _mean_of_last(formula: Callable[..., Formula], **arrays: Value) -> Any:
    alike(**arrays)
    shape, dtype = arrays["x"].shape, floating(arrays["x"].dtype, "x")
    total = summed(formula, arrays, (*shape[:-1], 1) if shape else (), dtype)
    mean = evaluated(Formula.__truediv__, total=total, n=ir.maximum(*shape[-1:], 1))
    return ir.reshape(mean, shape[:-1])


class Logistic(NamedTuple):
    log_D_trick: bool = False
    unjoined_lr_loss: bool = False

    def formula(self, x: Formula, z: Formula) -> Formula:
        if self.log_D_trick and self.unjoined_lr_loss:
            raise BadValue("log_D_trick and unjoined_lr_loss cannot both be set")
        if self.unjoined_lr_loss:
            return (f.ONE - z) * f.softplus(x) - z * x
        return (z * 2 - 1) * f.softplus(-x) if self.log_D_trick else logistic_loss(x, z)


def _sigmoid_rule(backward: Backward) -> None:
    by_name(backward)
    step, is_weighted = backward.step, "weights" in backward.schema.inputs.names
    of_targets, of_weights = backward.wants("targets"), is_weighted and backward.wants("weights")
    if not (of_targets or of_weights):
        return
    x, targets, dy = backward.blobs("x targets dy")
    kind = {name: backward.argument(name, 0) for name in Logistic._fields if not is_weighted}

    def losses(targets: str) -> str:
        """That of each element."""
        columns = [step("Reshape", blob, shape=[-1, 1]) for blob in (x, targets)]
        return step("ResizeLike", step("SigmoidCrossEntropyWithLogits", *columns, **kind), x)

    shares = step("ReduceBackMeanGradient", dy, x)
    if of_weights:
        backward.give("weights", step("Mul", shares, losses(targets)))
    if of_targets:  # The loss is linear in them.
        ends = [losses(backward.filled(x, value)) for value in (1.0, 0.0)]
        shares = step("Mul", shares, *backward.blobs("weights")) if is_weighted else shares
        backward.give("targets", step("Mul", shares, step("Sub", *ends)))


@operator("SigmoidCrossEntropyWithLogits", gradient=_sigmoid_rule)
def _sigmoid_loss(x: Value, targets: Value, *, kind: Logistic) -> Any:
    """The binary cross-entropy of logits, averaged over the last axis."""
    return _mean_of_last(kind.formula, x=x, targets=targets)


@operator("SigmoidCrossEntropyWithLogitsGradient", "dx")
def _sigmoid_gradient(dy: Value, x: Value, targets: Value, *, kind: Logistic) -> Any:
    return pullback(lambda x: _sigmoid_loss(x, targets, kind=kind), dy, x=x)


@operator("WeightedSigmoidCrossEntropyWithLogits", gradient=_sigmoid_rule)
def _weighted_loss(x: Value, targets: Value, weights: Value) -> Any:
    """`SigmoidCrossEntropyWithLogits`, with a weight for each element."""
    arrays = {"x": x, "targets": targets, "weights": weights}
    return _mean_of_last(lambda x, z, w: logistic_loss(x, z) * w, **arrays)


@operator("WeightedSigmoidCrossEntropyWithLogitsGradient", "dx")
def _weighted_gradient(dy: Value, x: Value, targets: Value, weights: Value) -> Any:
    return pullback(lambda x: _weighted_loss(x, targets, weights), dy, x=x)


@operator("Accuracy", gradient=stops)
def _accuracy(x: Value, labels: Value, *, top_k: int = 1) -> Value:
    """The share of rows whose label is among the `top_k` scores. The first of equals wins."""
    with_rank(x, "x", 2, 2)
    real(x.dtype, "x")

    def share(scores: Any, column: Any) -> Any:
        own = np.take_along_axis(scores, column.astype(np.intp), 1)
        ahead = np.where(np.arange(scores.shape[1]) < column, scores >= own, scores > own)
        return np.float32(np.count_nonzero(ahead.sum(1) < top_k)) / np.float32(len(scores))

    return ir.host(share, [x, _labels(x, labels)], (), FLOAT32, x.size)
