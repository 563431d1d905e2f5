"""Logarithms of probabilities, and the losses of classifiers."""

from __future__ import annotations

import math
from typing import Any, Literal, TypeAlias, get_args

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.arguments import axis_of, bounded, choice, integer
from demitasse.ir.dtypes import (
    FLOAT64,
    dtype_of,
    inexact,
    is_float,
    real,
    require_integers,
    working,
)
from demitasse.ir.primitive import Array, ArrayLike, ArrayOrNumber
from demitasse.kernels import formula as f
from demitasse.kernels.formula import ONE, Formula
from demitasse.ops.elementwise import exact_dtype, parameter, pointwise
from demitasse.ops.movement import check_range, resized
from demitasse.ops.registry import op
from demitasse.ops.series import arange
from demitasse.primitives.rows import RowFormulas, RowResult

Reduction: TypeAlias = Literal["mean", "sum", "none"]


@op(autocast="float32", batching="axis")
def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """The logarithm of `softmax`, with no overflow. Where all is -inf, the result is -inf.

    >>> dm.log_softmax([1000.0, 1000, 0]).round(3).tolist()
    [-0.693, -0.693, -1000.693]

    Args:
        x: An array with at least one axis.
        axis: The axis along which the exponentials of the result add up to 1.

    Returns:
        An array with the shape and dtype of `x`, or in float64 if `x` holds integers.
    """
    x = ir.array(x, "x")
    return log_shares(x, axis_of(integer(axis, "axis"), x.ndim, "x"), masks=True)


def log_shares(x: Array, axis: int, masks: bool) -> Array:
    """Unless it `masks`, an infinite peak gives NaN, as `x - log(sum(exp(x)))` does."""
    rows = RowFormulas(x.shape, [axis], working(exact_dtype(x)))
    return rows.arrays(RowResult(_logs(rows, rows.at(x), masks), inexact(real(x.dtype, "x"))))[0]


def _logs(rows: RowFormulas, x: Formula, masks: bool) -> Formula:
    """The largest element's 1 stays out of the sum, so that a log near 0 keeps its digits."""
    peak = rows.max(x)
    is_below = f.greater(peak, x)
    tie = f.where(is_below, 0, 1)
    total = rows.let(f.log1p(rows.sum(tie) - 1 + rows.sum(f.exp_below(x, peak) - tie)))
    if not masks:
        return x - peak - total
    gap = f.straight_through(f.where(is_below, x - peak, 0), x)
    return f.where(f.same(peak, -math.inf), f.stop_gradient(total) - math.inf, gap - total)


@op(autocast="float32")
def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    axis: int | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0,
    reduction: Reduction = "mean",
) -> Array:
    """The cross-entropy of `softmax(logits)` with classes or with probabilities, as in PyTorch.

    >>> dm.cross_entropy([[0.0, 0], [9, 0]], [1, 0], reduction="none").round(4).tolist()
    [0.6931, 0.0001]

    Args:
        logits: A score for each class. One of -inf rules its class out.
        targets: Integers that name classes, in the shape of `logits` without `axis`. Or
            probabilities, in the shape of `logits`.
        weights: What the loss of each class is multiplied by.
        axis: That of the classes. By default 1, or 0 if there is no other.
        ignore_index: A class, or any other integer, whose samples have no loss and do not count.
        label_smoothing: The share of each target, from 0 to 1, that is spread over all classes.
        reduction: With classes, the mean divides by the total weight of their targets. With
            probabilities, it divides by the number of samples. The mean of nothing is NaN.

    Returns:
        An array of shape `()`, or with `reduction="none"` the shape of `logits` without `axis`. It
        has the dtype of `logits`, or float64 if they are integers.
    """
    logits, targets = ir.array(logits, "logits"), ir.integers(targets, "targets")
    axis = int(logits.ndim > 1) if axis is None else integer(axis, "axis")
    axis, smoothing = (
        axis_of(axis, logits.ndim, "logits"),
        bounded(label_smoothing, "label_smoothing"),
    )
    if not 0 <= smoothing <= 1:
        raise BadValue(f"label_smoothing is {smoothing}, but must be from 0 to 1")
    weights = None if weights is None else ir.array(weights, "weights")
    ignored = None if ignore_index is None else integer(ignore_index, "ignore_index")
    return class_loss(logits, targets, weights, axis, ignored, reduction, smoothing)


def class_loss(
    x: Array,
    targets: Array,
    weights: Array,
    axis: int,
    ignored: int | None,
    reduction: Any,
    smoothing: float = 0,
    are_logs: bool = False,
) -> Array:
    """`x` holds logits, unless they `are_logs` of probabilities already."""
    choice(reduction, "reduction", get_args(Reduction))
    dtype, classes, samples = (
        inexact(real(x.dtype, "logits")),
        x.shape[axis],
        resized(x.shape, axis),
    )
    are_classes = not is_float(targets.dtype)
    wanted = [
        ("targets", targets, samples if are_classes else x.shape),
        ("weights", weights, (classes,)),
    ]
    for name, array, shape in wanted:
        if array and real(array.dtype, name) is not None and array.shape != shape:
            given = f"{name} has shape {array.shape} and dtype {array.dtype}"
            raise BadValue(f"{given}, but must have shape {shape} for logits of shape {x.shape}")
    # Classes are compared as floats.
    is_many = not ir.tracer().is_abstract and classes > 1 << 24
    rows = RowFormulas(x.shape, [axis], working(FLOAT64 if is_many else dtype))
    exact, along = dtype_of(rows.type), (classes, *[1] * (x.ndim - axis - 1))

    def number(value: float) -> Formula:
        return rows.at(parameter(value, "a number", exact))

    logs = rows.at(x) if are_logs else _logs(rows, rows.at(x), masks=True)
    weight = rows.at(ir.reshape(weights, along)) if weights else ONE
    if are_classes:
        require_integers(targets.dtype, "targets")
        check_range(targets, "targets", classes, "there {is|are} {bound} {class|classes}", ignored)
        target = rows.at(ir.reshape(targets, resized(x.shape, axis, 1)))
        # Neither is NaN, which makes this quicker than `same`.
        is_other = f.greater(
            abs(rows.at(ir.reshape(arange(classes, dtype=exact), along)) - target), 0
        )
        chance = f.where(is_other, 0, 1)
        share = rows.sum(f.where(is_other, 0, weight)) if weights else ONE
    elif ignored is not None:
        raise BadValue(f"ignore_index is {ignored}, but goes only with targets that are classes")
    else:
        chance, share = rows.at(targets), ONE
    if smoothing:
        spread = number(smoothing)
        chance = chance * rows.let(ONE - spread) + rows.let(spread / number(classes))
    if are_classes and not (smoothing or weights):
        loss = f.ZERO - rows.sum(f.where(is_other, 0, logs))
    else:  # What cannot happen costs nothing, even if it is ruled out.
        is_free = f.same(chance * weight, 0)
        logs = f.where(f.same(logs, -math.inf), f.where(is_free, 0, logs), logs)
        loss = f.ZERO - rows.sum(chance * weight * logs)
    if ignored is not None:
        loss, share = (f.where(f.same(target, number(ignored)), 0, y) for y in (loss, share))
    if reduction == "none":
        return ir.reshape(rows.arrays(RowResult(loss, dtype, False))[0], samples)
    each = rows.arrays(RowResult(loss, exact, False), RowResult(share, exact, False))
    rows = RowFormulas([math.prod(samples)], [0], rows.type)
    total, count = (rows.sum(rows.at(ir.reshape(y, rows.shape))) for y in each)
    if reduction == "mean":
        total = f.where(f.same(count, 0), math.nan, total / f.where(f.same(count, 0), 1, count))
    return ir.reshape(rows.arrays(RowResult(total, dtype, False))[0], ())


@op(autocast="float32")
def weighted_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, pos_weight: ArrayOrNumber = 1
) -> Array:
    """The binary cross-entropy of each logit, with positive targets weighted by `pos_weight`.

    >>> dm.weighted_cross_entropy([0.0, 0], [0, 1], pos_weight=2).round(3)
    array([0.693, 1.386])

    That is `(1 - z) * softplus(x) + w * z * softplus(-x)`. All three broadcast.

    Args:
        logits: The `x` above.
        targets: The `z`, from 0 to 1.
        pos_weight: The `w`: an array, or a Python number, which has no gradient.

    Returns:
        An array of the broadcast shape, in the dtype of `logits`, or float64 for integers.
    """
    arrays = {"logits": ir.array(logits, "logits"), "targets": ir.array(targets, "targets")}
    dtype = inexact(real(arrays["logits"].dtype, "logits"))
    arrays["pos_weight"] = parameter(pos_weight, "pos_weight", dtype_of(working(dtype)))
    return pointwise(logistic_loss, arrays, dtype)


def logistic_loss(x: Formula, target: Formula, weight: Formula = ONE) -> Formula:
    """The binary cross-entropy of a logit, with a weight for the positive class."""

    def share(factor: Formula, x: Formula) -> Formula:
        """A certain logit that is right costs 0, not 0 times infinity."""
        return factor * f.softplus(
            f.where(f.same(x, math.inf), f.where(f.same(factor, 0), -x, x), x)
        )

    return share(ONE - target, x) + share(weight * target, -x)
