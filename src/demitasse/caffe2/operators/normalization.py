"""Normalization"""

from __future__ import annotations

import math
from typing import Any

from demitasse import ir
from demitasse.caffe2.operators.common import (
    alike,
    cut_at,
    holding,
    is_nhwc,
    matrix,
    pullback,
    with_rank,
)
from demitasse.caffe2.runtime.backward import Backward
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.kernels.formula import Formula
from demitasse.ops.axes import summed, without_axes
from demitasse.ops.elementwise import evaluated, exact_dtype
from demitasse.ops.normalization import (
    Standardized,
    affine_gradients,
    by_neighbours,
    by_rows,
    input_gradient,
    inverse_deviation,
    normalize,
    standardize,
)


def _by_channel(x: Value, order: str, **arrays: Value) -> list[Value]:
    """Arrays with an entry for each channel, in a shape that broadcasts to `x`."""
    with_rank(x, "x", 2)
    floating(x.dtype, "x")
    axis = x.ndim - 1 if is_nhwc(order) else 1
    shape = without_axes(x.shape, set(range(x.ndim)) - {axis})
    return [holding(array, shape, name) for name, array in arrays.items()]


def _others(x: Value, order: str, first: int) -> set[int]:
    """The axes from `first` on, but for the channels."""
    return {*range(first, x.ndim)} - {x.ndim - 1 if is_nhwc(order) else 1}


def _flat(*arrays: Value) -> list[Value]:
    return [ir.reshape(array, [array.size]) for array in arrays]


def _statistics_gradient(backward: Backward) -> None:
    """Those of `mean` and `var` in tests follow from those of `bias` and `scale`."""
    (scale, var, dscale, dbias), step = backward.blobs("scale var dscale dbias"), backward.step
    epsilon = backward.filled(var, backward.argument("epsilon", 1e-5))
    inverse = step("Rsqrt", step("Add", var, epsilon))
    slope = step("Negative", step("Mul", scale, inverse))
    backward.give("mean", step("Mul", dbias, slope))
    backward.give("var", step("Mul", step("Mul", dscale, slope), step("Scale", inverse, scale=0.5)))


def _batch_gradient(backward: Backward) -> None:
    if backward.argument("is_test"):
        inputs = "x scale dy mean var"
    else:
        sums = " dscale dbias" * (backward.argument("num_batches", 1) > 1)
        inputs = f"x scale dy saved_mean saved_inverse_std{sums}"
    backward.emit("SpatialBNGradient", inputs, "dx dscale dbias")
    if backward.argument("is_test") and (backward.wants("mean") or backward.wants("var")):
        _statistics_gradient(backward)


@operator(
    "SpatialBN",
    "y running_mean? running_var? saved_mean? saved_inverse_std?",
    gradient=_batch_gradient,
)
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    sums: Value | None = None,
    squares: Value | None = None,
    *,
    is_test: bool,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    order: str = "NCHW",
    num_batches: int = 1,
) -> list[Value]:
    """Normalize each channel: in tests by `mean` and `var`, and in training by the batch's own.

    Training also gives the running statistics, whose variance is unbiased. With `num_batches`, the
    batch's come from the `sums` and the sums of `squares` over so many batches.
    """
    scale, bias, mean, var = _by_channel(x, order, scale=scale, bias=bias, mean=mean, var=var)
    if is_test:
        return [normalize(x, mean, var, scale, bias, epsilon)]
    count = x.size // ir.maximum(mean.size, 1) * integer(num_batches, "num_batches", 1)
    if count == 0:
        zeros = ir.placeholder([mean.size], mean.dtype)
        return [x, *_flat(mean, var), zeros, zeros]
    if num_batches == 1:
        y, center, spread, inverse = standardize(x, _others(x, order, 0), scale, bias, epsilon)
    elif sums is None or squares is None:
        raise BadValue(f"num_batches is {num_batches}, which needs seven inputs")
    else:
        sums, squares = _by_channel(x, order, sums=sums, squares=squares)
        center = evaluated(Formula.__truediv__, sums=sums, count=count)
        spread = evaluated(lambda s, n, m: s / n - m * m, s=squares, n=count, m=center)
        inverse = inverse_deviation(spread, epsilon, exact_dtype(spread))
        y = normalize(x, center, spread, scale, bias, epsilon)

    def running(old: Value, new: Value, count: int, freedom: int) -> Any:
        terms = {"keep": momentum, "take": 1 - momentum, "n": count, "m": freedom}
        return evaluated(
            lambda a, b, keep, take, n, m: a * keep + b * (take * n / m), a=old, b=new, **terms
        )

    updated = running(mean, center, 1, 1), running(var, spread, count, ir.maximum(count - 1, 1))
    return [y, *_flat(*updated, center, inverse)]


@operator("SpatialBNGradient", "dx dscale dbias")
def _batch_norm_gradient(
    x: Value,
    scale: Value,
    dy: Value,
    mean: Value,
    inverse_std: Value,
    scale_sums: Value | None = None,
    bias_sums: Value | None = None,
    *,
    is_test: bool = False,
    epsilon: float = 1e-5,
    order: str = "NCHW",
    num_batches: int = 1,
) -> list[Value]:
    """The gradient of `SpatialBN`. In tests, the fifth input is the variance."""
    alike(x=x, dy=dy)
    scale, mean, inverse = _by_channel(x, order, scale=scale, mean=mean, std=inverse_std)
    if is_test:
        inverse = inverse_deviation(inverse, epsilon, exact_dtype(inverse))
    if integer(num_batches, "num_batches", 1) == 1 or not x.size:
        sums = affine_gradients(dy, x, mean, inverse, mean.shape)
    elif scale_sums is None or bias_sums is None:
        raise BadValue(f"num_batches is {num_batches}, which needs seven inputs")
    else:
        given = _by_channel(x, order, scale_sums=scale_sums, bias_sums=bias_sums)
        first, second = (evaluated(Formula.__truediv__, s=s, n=num_batches) for s in given)
        sums = first, second
    if is_test:
        dx = evaluated(lambda g, scale, r: g * (scale * r), dy=dy, scale=scale, r=inverse)
    else:
        dx = input_gradient(dy, x, _others(x, order, 0), mean, inverse, scale, sums)
    return [dx, *_flat(*sums)]


def _by_image(x: Value, scale: Value, bias: Value, order: str, epsilon: float) -> Standardized:
    with_rank(x, "x", 3)
    scale, bias = _by_channel(x, order, scale=scale, bias=bias)
    return standardize(x, _others(x, order, 1), scale, bias, epsilon)


@operator("InstanceNorm", "y mean? inverse_std?")
def _instance_norm(
    x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5, order: str = "NCHW"
) -> list[Value]:
    """Normalize each channel of each image."""
    y, mean, _, inverse = _by_image(x, scale, bias, order, epsilon)
    return [y, *(ir.reshape(each, (x.shape[0], scale.size)) for each in (mean, inverse))]


@operator("InstanceNormGradient", "dx dscale dbias")
def _instance_norm_gradient(
    x: Value,
    scale: Value,
    bias: Value,
    dy: Value,
    mean: Value | None = None,
    inverse_std: Value | None = None,
    *,
    epsilon: float = 1e-5,
    order: str = "NCHW",
) -> list[Value]:
    alike(x=x, dy=dy)
    _, center, _, inverse = _by_image(x, scale, scale, order, epsilon)
    center = holding(mean or center, center.shape, "mean")
    inverse = holding(inverse_std or inverse, center.shape, "inverse_std")
    (scale,) = _by_channel(x, order, scale=scale)
    sums = affine_gradients(dy, x, center, inverse, center.shape)
    totals = [summed(lambda s: s, {"sums": each}, scale.shape, x.dtype) for each in sums]
    return [
        input_gradient(dy, x, _others(x, order, 1), center, inverse, scale, sums),
        *_flat(*totals),
    ]


def _in_groups(x: Value, group: int, order: str, **arrays: Value) -> list[Value]:
    """`x` as `[image, before, group, channel, after]`, and arrays of the channels to match."""
    _by_channel(x, order, **arrays)
    axis = x.ndim - 1 if is_nhwc(order) else 1
    if x.shape[axis] % integer(group, "group", 1):
        raise BadValue(f"x has {x.shape[axis]} channels, which group, {group}, must divide")
    before, after = math.prod(x.shape[1:axis]), math.prod(x.shape[axis + 1 :])
    split = group, x.shape[axis] // group
    each = [ir.reshape(array, (*split, 1)) for array in arrays.values()]
    return [ir.reshape(x, (x.shape[0], before, *split, after)), *each]


@operator("GroupNorm", "y mean? inverse_std?")
def _group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    group: int = 32,
    epsilon: float = 1e-5,
    order: str = "NCHW",
) -> list[Value]:
    """Normalize each of so many groups of channels of each image."""
    apart, scale, bias = _in_groups(x, group, order, scale=scale, bias=bias)
    y, mean, _, inverse = standardize(apart, (1, 3, 4), scale, bias, epsilon)
    return [ir.reshape(y, x.shape), *(ir.reshape(s, (x.shape[0], group)) for s in (mean, inverse))]


@operator("GroupNormGradient", "dx dscale dbias")
def _group_norm_gradient(
    dy: Value,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value | None = None,
    inverse_std: Value | None = None,
    *,
    group: int = 32,
    epsilon: float = 1e-5,
    order: str = "NCHW",
) -> list[Value]:
    alike(x=x, dy=dy)
    apart, scale, bias = _in_groups(x, group, order, scale=scale, bias=bias)
    _, center, _, inverse = standardize(apart, (1, 3, 4), scale, bias, epsilon)
    center = holding(mean or center, center.shape, "mean")
    inverse = holding(inverse_std or inverse, center.shape, "inverse_std")
    dy = ir.reshape(dy, apart.shape)
    dx = input_gradient(dy, apart, (1, 3, 4), center, inverse, scale)
    return [
        ir.reshape(dx, x.shape),
        *_flat(*affine_gradients(dy, apart, center, inverse, scale.shape)),
    ]


def _affine_gradient(backward: Backward) -> None:
    if backward.argument("is_learnable") or backward.wants("scale") or backward.wants("bias"):
        backward.emit("AffineChannelGradient", "dy x scale", "dx dscale dbias", is_learnable=1)
    else:
        backward.emit("AffineChannelGradient", "dy scale", "dx")


@operator("AffineChannel", gradient=_affine_gradient)
def _affine(
    x: Value, scale: Value, bias: Value, *, order: str = "NCHW", is_learnable: bool = False
) -> Any:
    """`x * scale + bias`, for each channel. Those two have gradients if it `is_learnable`."""
    scale, bias = _by_channel(x, order, scale=scale, bias=bias)
    return evaluated(lambda x, scale, bias: x * scale + bias, x=x, scale=scale, bias=bias)


@operator("AffineChannelGradient", "dx dscale? dbias?", inputs="dy x? scale")
def _affine_channel_gradient(dy: Value, *rest: Value, order: str = "NCHW") -> list[Value]:
    (scale,) = _by_channel(dy, order, scale=rest[-1])
    dx = evaluated(Formula.__mul__, dy=dy, scale=scale)
    if len(rest) == 1:
        return [dx]
    alike(x=rest[0], dy=dy)
    of_scale = summed(Formula.__mul__, {"dy": dy, "x": rest[0]}, scale.shape, dy.dtype)
    return [dx, *_flat(of_scale, summed(lambda g: g, {"dy": dy}, scale.shape, dy.dtype))]


def _layer_gradient(backward: Backward) -> None:
    step, terms = backward.step, []
    if backward.given[0] is not None:
        backward.emit("LayerNormGradient", "dy y mean std x scale", "dx dscale dbias")
        terms += backward.blobs("dx")
    if not backward.unread:
        return
    rows = step("Flatten", *backward.blobs("x"), axis=backward.argument("axis", 1))

    def spread(column: str) -> str:
        return step("ReduceBackMeanGradient", step("FlattenToVec", column), rows)

    shares = [spread(*backward.blobs("dmean"))] if 1 in backward.unread else []
    if 2 in backward.unread:
        centered = step(
            "Sub", rows, step("FlattenToVec", *backward.blobs("mean")), broadcast=1, axis=0
        )
        shares.append(step("Mul", centered, spread(step("Div", *backward.blobs("dstd std")))))
    terms += [step("ResizeLike", share, *backward.blobs("x")) for share in shares]
    step("Sum", *terms, into=backward.input_gradient())


@operator("LayerNorm", "y mean std", gradient=_layer_gradient)
def _layer_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axis: int = 1,
    epsilon: float = 1e-5,
    elementwise_affine: bool = False,
) -> list[Value]:
    """Normalize over the axes from `axis` on. `scale` and `bias` go with `elementwise_affine`."""
    axis = cut_at(x, axis)
    if (scale is None) != (bias is None) or elementwise_affine != (scale is not None):
        raise BadValue("scale and bias must be given exactly if elementwise_affine is set")
    floating(x.dtype, "x")
    scale, bias = (
        y and holding(y, x.shape[axis:], n) for n, y in [("scale", scale), ("bias", bias)]
    )
    y, mean, _, inverse = by_rows(x, axis, scale, bias, epsilon)
    statistics = mean, evaluated(lambda r: 1 / r, inverse=inverse)
    return [y, *(ir.reshape(each, (*x.shape[:axis], 1)) for each in statistics)]


@operator("LayerNormGradient", "dx dscale? dbias?")
def _layer_norm_gradient(
    dy: Value,
    y: Value,
    mean: Value,
    std: Value,
    x: Value,
    scale: Value | None = None,
    *,
    axis: int = 1,
) -> list[Value]:
    alike(x=x, dy=dy)
    floating(std.dtype, "std")
    floating(x.dtype, "x")
    rows, dy = matrix(x, axis), matrix(dy, axis)
    (count, width), factors = rows.shape, scale and holding(scale, rows.shape[1:], "scale")
    mean = holding(mean, (count, 1), "mean")
    inverse = evaluated(lambda std: 1 / std, std=holding(std, (count, 1), "std"))
    dx = ir.reshape(input_gradient(dy, rows, [1], mean, inverse, factors), x.shape)
    if scale is None:
        return [dx]
    sums = affine_gradients(dy, rows, mean, inverse, [width])
    return [dx, *(ir.reshape(each, scale.shape) for each in sums)]


@operator("LRN", "y base?")
def _response_norm(
    x: Value,
    *,
    size: int,
    alpha: float,
    beta: float,
    bias: float = 1.0,
    order: str = "NCHW",
) -> list[Value]:
    """`x / base**beta`, with `base = bias + alpha * mean(x²)` over `size` nearby channels."""
    with_rank(x, "x", 2)
    if size < 1 or size % 2 == 0:
        raise BadValue(f"size is {size}, but must be positive and odd")
    floating(x.dtype, "x")
    axis = x.ndim - 1 if is_nhwc(order) else 1
    return [*by_neighbours(x, axis, (size // 2, size // 2), bias, alpha / size, beta)]


@operator("LRNGradient", "dx")
def _response_norm_gradient(
    x: Value,
    y: Value,
    dy: Value,
    *,
    size: int,
    alpha: float,
    beta: float,
    bias: float = 1.0,
    order: str = "NCHW",
) -> list[Value]:
    options: Any = {"size": size, "alpha": alpha, "beta": beta, "bias": bias, "order": order}
    return pullback(lambda x: _response_norm(x, **options)[0], dy, x=x)
