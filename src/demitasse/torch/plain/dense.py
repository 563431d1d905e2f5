"""Products, activations, norms, losses and movements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from demitasse.torch.plain.shapes import (
    along,
    channels_first,
    chosen,
    counting,
    in_layout,
    larger,
    moved,
    taken,
)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def gemm(
    a: Tensor, b: Tensor, c: Any, alpha: Any, beta: Any, trans_a: bool, trans_b: bool
) -> Tensor:
    y: Tensor = alpha * ((a.t() if trans_a else a) @ (b.t() if trans_b else b))
    return y if c is None or (not isinstance(beta, Tensor) and beta == 0) else y + beta * c


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, scale: Any
) -> Tensor:
    if query.ndim > 2:
        key, value = (x if x.ndim < 3 else _for_heads(x, query.shape[-3]) for x in (key, value))
    scores = query @ moved(key, -1, -2)
    scores = scores * (larger(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = chosen(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        queries, keys = (counting(x.shape[-2], x) - x.shape[-2] for x in (query, key))
        scores = chosen(keys <= queries[:, None], scores, -math.inf)
    return softmax(scores, -1) @ value


def _for_heads(x: Tensor, heads: Any) -> Tensor:
    """With the head of each group repeated."""
    count = larger(heads, x.shape[-3])
    return x.index_select(x.ndim - 3, counting(count, x) * x.shape[-3] // count)


def relu(x: Tensor) -> Tensor:
    return x.relu()


def gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


def softmax(x: Tensor, axis: int) -> Tensor:
    """A row that is -inf throughout gives 0."""
    return chosen(x != -math.inf, x.softmax(axis), 0)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    return chosen(x != -math.inf, x.log_softmax(axis), -math.inf)


def sincos(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.sin(), x.cos()


def sum_squares(x: Tensor) -> Tensor:
    return (x * x).sum()


def axpy(alpha: Any, x: Tensor, y: Tensor) -> Tensor:
    return x * alpha + y  # type: ignore[no-any-return]


def add_n(arrays: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, arrays)


def check_numerics(x: Tensor, message: str) -> Tensor:
    """ONNX has no way to fail."""
    return x.clone()


def fake_quantize(x: Tensor, low: Any, high: Any, bits: int, narrow_range: bool) -> Tensor:
    steps, low, high = 2**bits - 1 - narrow_range, x.new_zeros(()) + low, x.new_zeros(()) + high
    step = (high - low) / steps
    bottom = -(0.5 - low / step).floor().clamp(0, steps) * step
    return bottom + step * (((x - bottom) / step).clamp(0, steps) + 0.5).floor()  # type: ignore[no-any-return]


def top_k(x: Tensor, k: Any, axis: int, largest: bool) -> Sequence[Tensor]:
    return x.topk(k, axis % x.ndim, largest)


def transpose(x: Tensor, axes: Any) -> Tensor:
    return x.permute([n % x.ndim for n in (range(x.ndim)[::-1] if axes is None else axes)])


def gather(data: Tensor, indices: Tensor, axis: int) -> Tensor:
    size = data.shape[axis]
    return taken(data, axis % data.ndim, torch.where(indices < 0, indices + size, indices))


def pad(x: Tensor, padding: Any, mode: str, fill_value: Any) -> Tensor:
    pairs = padding if isinstance(padding, Sequence) else (padding, padding)
    pairs = [pairs] * x.ndim if pairs and not isinstance(pairs[0], Sequence) else pairs
    for axis, (before, after) in enumerate(pairs):
        if type(before) is type(after) is int and not (before or after):
            continue
        size = x.shape[axis]
        if mode == "constant":
            shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (before, after)]
            ends = [(x.new_zeros(shape) + fill_value).to(x.dtype) for shape in shapes]
            x = torch.cat([ends[0], x, ends[1]], axis)
            continue
        places = counting(before + size + after, x) - before
        last = places.new_zeros(()) + (size - 1)
        if mode == "reflect":
            places = (
                last - (places.abs() % (last.new_zeros(()) + larger(2 * size - 2, 1)) - last).abs()
            )
        elif mode == "wrap":
            places = (places + before * size) % (last + 1)
        x = x.index_select(axis, torch.minimum(places.clamp(min=0), last))
    return x


def _standardized(x: Tensor, axes: Sequence[int], eps: Any) -> Tensor:
    x = x - x.mean([*axes], keepdim=True) if axes else x - x
    return _scaled(x, axes, eps)


def _scaled(x: Tensor, axes: Sequence[int], eps: Any) -> Tensor:
    squares = (x * x).mean([*axes], keepdim=True) if axes else x * x
    return x / torch.sqrt(squares + eps)


def _affine(y: Tensor, scale: Any, bias: Any) -> Tensor:
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


def _by_channel(y: Tensor, scale: Any, bias: Any, layout: str) -> Tensor:
    vectors = [None if x is None else along(x, 1, y.ndim) for x in (scale, bias)]
    return in_layout(_affine(y, *vectors), layout)


def layer_norm(x: Tensor, scale: Any, bias: Any, axis: int, eps: Any) -> Tensor:
    return _affine(_standardized(x, range(axis % x.ndim, x.ndim), eps), scale, bias)


def rms_norm(x: Tensor, scale: Any, axis: int, eps: Any) -> Tensor:
    return _affine(_scaled(x, range(axis % x.ndim, x.ndim), eps), scale, None)


def batch_norm(x: Tensor, mean: Any, variance: Any, eps: Any, layout: str, **affine: Any) -> Tensor:
    x = channels_first(x, layout)
    if mean is None:
        y = _standardized(x, [0, *range(2, x.ndim)], eps)
    else:
        y = (x - along(mean, 1, x.ndim)) / along(torch.sqrt(variance + eps), 1, x.ndim)
    return _by_channel(y, layout=layout, **affine)


def instance_norm(x: Tensor, eps: Any, layout: str, **affine: Any) -> Tensor:
    y = _standardized(channels_first(x, layout), range(2, x.ndim), eps)
    return _by_channel(y, layout=layout, **affine)


def group_norm(x: Tensor, groups: int, eps: Any, layout: str, **affine: Any) -> Tensor:
    x = channels_first(x, layout)
    y = _standardized(x.reshape(x.shape[0], groups, -1), [2], eps)
    return _by_channel(y.reshape(x.shape), layout=layout, **affine)


def local_response_norm(x: Tensor, depth: int, bias: Any, alpha: Any, beta: Any, axis: int) -> Any:
    x = moved(x, axis, -1)
    channels = counting(x.shape[-1], x)
    band = ((channels[:, None] - channels).abs() <= depth).to(x.dtype)
    return moved(x / (bias + alpha * ((x * x) @ band)) ** beta, -1, axis)


def weighted_cross_entropy(logits: Tensor, targets: Tensor, pos_weight: Any) -> Any:
    softplus = (-logits).relu() + (-logits.abs()).exp().log1p()
    return (1 - targets) * logits + (1 + (pos_weight - 1) * targets) * softplus


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    weights: Any,
    axis: int | None,
    ignore_index: int | None,
    label_smoothing: Any,
    reduction: str,
) -> Tensor:
    axis = min(logits.ndim - 1, 1) if axis is None else axis
    logs = moved(logits, axis, -1).log_softmax(-1)
    weights = logs.new_ones((logs.shape[-1],)) if weights is None else weights
    if targets.is_floating_point():
        chances, shares = moved(targets, axis, -1), torch.ones_like(logs[..., 0])
    else:
        chances = (targets[..., None] == counting(logs.shape[-1], logs)).to(logs.dtype)
        shares = (chances * weights).sum(-1)
    factors = (
        chances * (1 - label_smoothing) + weights.new_ones(()) * label_smoothing / logs.shape[-1]
    ) * weights
    losses = -chosen(factors != 0, factors * logs, 0).sum(-1)
    if ignore_index is not None and not targets.is_floating_point():
        losses, shares = (chosen(targets != ignore_index, x, 0) for x in (losses, shares))
    if reduction == "none":
        return losses
    return losses.sum() / shares.sum() if reduction == "mean" else losses.sum()
