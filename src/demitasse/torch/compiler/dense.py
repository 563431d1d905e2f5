"""ATen's products, reductions, norms, losses and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.dtypes import DType, working
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.ops import normalization
from demitasse.ops.axes import reduce_axes, softmax_along
from demitasse.ops.linear import contract, matmul
from demitasse.ops.movement import check_range, resized, take, take_along
from demitasse.ops.series import arange
from demitasse.primitives.draw import DrawMask
from demitasse.primitives.rows import RowFormulas, RowResult
from demitasse.torch.compiler.pointwise import computed, converted, number, scaled_where_kept
from demitasse.torch.compiler.table import aten

_MEAN = 1  # ATen's number for that reduction of a loss. 0 is for none, and 2 for the sum.
#: On a GPU, PyTorch has one kernel for each of these, and its products follow the user's settings.
_on_cpu = partial(aten, on_gpu=False)


def _has_floats(x: Any, *others: Any, **options: Any) -> bool:
    """And an axis, and no other kind of float."""
    floats = {y.dtype for y in (x, *others) if hasattr(y, "dtype") and y.is_floating_point()}
    return floats == {x.dtype} and x.ndim > 0


@_on_cpu("mm", "bmm", "mv", covers=_has_floats)
def _product(a: Value, b: Value) -> Any:
    return matmul(a, b)


@_on_cpu("addmm", covers=lambda *arguments, **scales: _has_floats(*arguments) and not scales)
def _linear(bias: Value, a: Value, b: Value) -> Any:
    if bias.shape == b.shape[1:]:
        return contract(a, b, ("mk", "kn", "mn"), bias)
    return computed(lambda product, bias: product + bias, matmul(a, b), bias, dtype=a.dtype)


def _reduced(x: Value, how: str, dims: Sequence[int] | None, keeps: bool) -> Any:
    axes = {dim % x.ndim for dim in dims or range(x.ndim)}
    if how != "sum" and any(x.shape[axis] == 0 for axis in axes):  # As a mask may leave it.
        if how != "mean":
            raise BadValue(f"an empty axis has no {how}")
        shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
        y = number(math.nan, x.dtype).broadcast(shape)
    else:
        y = reduce_axes(x, "max" if x.dtype.kind == "b" and how == "sum" else how, axes)
    return y if keeps else ir.reshape(y, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _register_reduction(how: str, *names: str) -> None:
    @aten(*names, covers=_has_floats if how == "mean" else lambda x, *_: x.ndim)
    def rule(x: Value, dims: Any = None, keeps: bool = False, *, dtype: DType) -> Any:
        return _reduced(converted(x, dtype), how, dims, keeps)


_register_reduction("sum", "sum", "sum.dim_IntList")
_register_reduction("mean", "mean", "mean.dim")
_register_reduction("max", "max", "amax")
_register_reduction("min", "min", "amin")


@aten("linalg_vector_norm", covers=lambda x, order=2, *_: _has_floats(x) and order == 2)
def _norm(x: Value, order: int = 2, dims: Any = None, keeps: bool = False, *, dtype: DType) -> Any:
    squares = computed(lambda x: x * x, x, dtype=dtype)
    return computed(f.sqrt, _reduced(squares, "sum", dims, keeps), dtype=dtype)


@_on_cpu("_softmax", covers=_has_floats)
def _softmax(x: Value, dim: int, widens: bool) -> Any:
    return softmax_along(x, dim % x.ndim, limits=False)


@_on_cpu("_log_softmax", covers=_has_floats)
def _log_softmax(x: Value, dim: int, widens: bool) -> Any:
    rows = RowFormulas(x.shape, [dim % x.ndim], working(x.dtype))
    gaps = rows.at(x) - rows.max(rows.at(x))
    return rows.arrays(RowResult(gaps - rows.let(f.log(rows.sum(f.exp(gaps)))), x.dtype))[0]


@_on_cpu("_softmax_backward_data", covers=_has_floats)
def _softmax_backward(grad: Value, shares: Value, dim: int, _: Any, *, dtype: DType) -> Any:
    rows = RowFormulas(grad.shape, [dim % grad.ndim], working(grad.dtype))
    g, y = rows.at(grad), rows.at(shares)
    return rows.arrays(RowResult(y * (g - rows.sum(g * y)), dtype))[0]


@_on_cpu("_log_softmax_backward_data", covers=_has_floats)
def _log_softmax_backward(grad: Value, logs: Value, dim: int, _: Any, *, dtype: DType) -> Any:
    rows = RowFormulas(grad.shape, [dim % grad.ndim], working(grad.dtype))
    g = rows.at(grad)
    return rows.arrays(RowResult(g - f.exp(rows.at(logs)) * rows.sum(g), dtype))[0]


def _classes(logs: Value, targets: Value, weights: Value | None, ignored: int) -> Any:
    """For each sample its class, or -1 if it is ignored, and its weight."""
    reason = "there {is|are} {bound} {class|classes}"
    check_range(targets, "target", logs.shape[1], reason, ignored)
    kept = computed(
        lambda x, skip: f.where(f.same(x, skip), -1, x), targets, ignored, dtype=targets.dtype
    )
    if weights is not None:
        return kept, take(weights, kept, skip=-1)
    return kept, computed(lambda x: f.where(f.greater(x, -1), 1, 0), kept, dtype=logs.dtype)


@_on_cpu(
    "nll_loss_forward", covers=lambda logs, *others: logs.ndim == 2 and _has_floats(logs, *others)
)
def _nll_loss(logs: Value, targets: Value, weights: Any, how: int, ignored: int) -> Any:
    (classes, shares), dtype = _classes(logs, targets, weights, ignored), logs.dtype
    picked = take_along(logs, ir.reshape(classes, (classes.size, 1)), 1).picked(1, 0)
    losses = computed(lambda x, share: f.ZERO - x * share, picked, shares, dtype=dtype)
    if not how:
        return losses, ir.constant(0, dtype)
    total, count = (_reduced(x, "sum", None, False) for x in (losses, shares))
    return computed(lambda a, b: a / b, total, count, dtype=dtype) if how == _MEAN else total, count


@_on_cpu(
    "nll_loss_backward", covers=lambda g, logs, *rest: logs.ndim == 2 and _has_floats(logs, *rest)
)
def _nll_loss_backward(
    grad: Value, logs: Value, targets: Value, weights: Any, how: int, ignored: int, count: Value
) -> Any:
    (classes, shares), dtype = _classes(logs, targets, weights, ignored), logs.dtype
    divisor = count if how == _MEAN else 1
    each = computed(lambda g, share, n: -(g * share / n), grad, shares, divisor, dtype=dtype)
    columns = [ir.reshape(x, (x.size, 1)) for x in (classes, each)]
    is_class = computed(
        lambda a, b: f.where(f.same(a, b), 1, 0),
        *(arange(logs.shape[1]), columns[0]),
        dtype=ir.constant(True).dtype,
        exact=classes.dtype,
    )
    return computed(lambda c, x: f.where(f.greater(c, 0), x, 0), is_class, columns[1], dtype=dtype)


def _by_channel(x: Value, *arrays: Any) -> list[Any]:
    return [y and ir.reshape(y, resized([1] * x.ndim, 1, x.shape[1])) for y in arrays]


def _flat(*arrays: Any) -> list[Any]:
    return [ir.reshape(x, [x.size]) for x in arrays]


@_on_cpu("_native_batch_norm_legit_functional", covers=lambda *all: all[5] and _has_floats(*all))
def _batch_norm(
    x: Value,
    scale: Any,
    bias: Any,
    means: Value,
    variances: Value,
    _: bool,
    rate: float,
    eps: float,
) -> Any:
    axes, count = {*range(x.ndim)} - {1}, x.size // x.shape[1]
    scale, bias = _by_channel(x, scale, bias)
    y, *statistics = normalization.standardize(x, axes, scale, bias, eps)
    mean, variance, inverse = _flat(*statistics)
    unbiased = computed(lambda x, n: x * n / (n - 1), variance, count, dtype=x.dtype)
    running = [
        computed(lambda old, new, a, b: old * a + new * b, *pair, 1 - rate, rate, dtype=x.dtype)
        for pair in ((means, mean), (variances, unbiased))
    ]
    return y, mean, inverse, *running


@_on_cpu("_native_batch_norm_legit_no_training", covers=_has_floats)
def _frozen_batch_norm(
    x: Value, scale: Any, bias: Any, means: Value, variances: Value, rate: float, eps: float
) -> Any:
    means, variances, scale, bias = _by_channel(x, means, variances, scale, bias)
    y = normalization.normalize(x, means, variances, scale, bias, eps)
    return y, *[ir.constant([], x.dtype)] * 2


@_on_cpu("native_batch_norm_backward", covers=lambda *all: all[7] and _has_floats(*all))
def _batch_norm_backward(grad: Value, x: Value, scale: Any, *others: Any) -> Any:
    scale, mean, inverse = _by_channel(x, scale, *others[2:4])
    sums = normalization.affine_gradients(grad, x, mean, inverse, mean.shape)
    axes = {*range(x.ndim)} - {1}
    return normalization.input_gradient(grad, x, axes, mean, inverse, scale, sums), *_flat(*sums)


@_on_cpu("native_layer_norm", covers=_has_floats)
def _layer_norm(x: Value, shape: Sequence[int], scale: Any, bias: Any, eps: float) -> Any:
    y, mean, _, inverse = normalization.by_rows(x, x.ndim - len(shape), scale, bias, eps)
    return y, mean, inverse


@_on_cpu("native_layer_norm_backward", covers=_has_floats)
def _layer_norm_backward(
    grad: Value, x: Value, shape: Sequence[int], mean: Value, inverse: Value, scale: Any, *_: Any
) -> Any:
    rows, width = mean.size, math.prod(shape)
    g, flat = (ir.reshape(y, (rows, width)) for y in (grad, x))
    mean, inverse = (ir.reshape(y, (rows, 1)) for y in (mean, inverse))
    scale = scale and ir.reshape(scale, [width])
    of_x = normalization.input_gradient(g, flat, [1], mean, inverse, scale)
    sums = normalization.affine_gradients(g, flat, mean, inverse, [width])
    return ir.reshape(of_x, x.shape), *[ir.reshape(y, shape) for y in sums]


def seeded_dropout(x: Any, chance: float, seeds: Any, place: int) -> Any:
    """As ATen's `native_dropout`, with one of some seeds."""
    generator = torch.Generator().manual_seed(int(seeds[place]))
    mask = torch.rand(x.shape, generator=generator) >= chance
    return x * (mask / (1 - chance)), mask


@_on_cpu(seeded_dropout, covers=_has_floats)
def _dropout(x: Value, chance: float, seeds: Value, place: int) -> Any:
    (mask,) = ir.apply(DrawMask(x.shape, 1 - chance), [seeds.picked(0, place)])
    return scaled_where_kept(x, mask, 1 / (1 - chance), dtype=x.dtype), mask
