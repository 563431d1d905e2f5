"""The layers of networks as plain NumPy in float64. Nothing here calls Demitasse."""

import math
from fractions import Fraction

import numpy as np

from tests.ops.reference import wide


def _floats(x):
    return np.asarray(x, np.float64)


def _mean(x, axes):
    return x.sum(tuple(axes), keepdims=True) / max(math.prod(x.shape[n] for n in axes), 1)


def _standardized(x, axes, eps):
    x = _floats(x) - _mean(_floats(x), axes)
    return x / np.sqrt(_mean(x * x, axes) + eps)


def _affine(y, scale, bias):
    return y * (1 if scale is None else _floats(scale)) + (0 if bias is None else _floats(bias))


def layer_norm(x, scale=None, bias=None, axis=-1, eps=1e-5):
    return _affine(_standardized(x, range(axis % x.ndim, x.ndim), eps), scale, bias)


def rms_norm(x, scale=None, axis=-1, eps=1e-5):
    x = _floats(x)
    return _affine(x / np.sqrt(_mean(x * x, range(axis % x.ndim, x.ndim)) + eps), scale, None)


def _with_channels_last(function):
    def in_any_layout(x, scale=None, bias=None, layout="channels_first", eps=1e-5, **options):
        axis = 1 if layout == "channels_first" else -1
        y = function(np.moveaxis(_floats(x), axis, -1), eps, **options)
        return np.moveaxis(_affine(y, scale, bias), -1, axis)

    return in_any_layout


@_with_channels_last
def batch_norm(x, eps, mean=None, variance=None):
    if mean is None:
        return _standardized(x, range(x.ndim - 1), eps)
    return (x - _floats(mean)) / np.sqrt(_floats(variance) + eps)


@_with_channels_last
def instance_norm(x, eps):
    return _standardized(x, range(1, x.ndim - 1), eps)


@_with_channels_last
def group_norm(x, eps, groups):
    parts = np.split(x, groups, -1)
    return np.concatenate([_standardized(part, range(1, x.ndim), eps) for part in parts], -1)


def relu(x):
    return np.asarray(np.maximum(wide(x), 0))


def gelu(x, approximate="none"):
    x = _floats(x)
    if approximate == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / 2 * np.vectorize(math.erfc, [float])(-x / math.sqrt(2)))


def log_softmax(x, axis=-1):
    return _floats(x) - np.logaddexp.reduce(_floats(x), axis, keepdims=True, initial=-np.inf)


def attention(query, key, value, mask=None, causal=False, scale=None):
    query, key, value = map(_floats, (query, key, value))
    if key.ndim > 2 and query.shape[-3] > key.shape[-3]:
        key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + _floats(mask)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ value


def cross_entropy(
    logits, targets, weights=None, axis=1, ignore_index=None, label_smoothing=0, reduction="mean"
):
    logs = np.moveaxis(log_softmax(logits, axis), axis, -1)
    classes = logs.shape[-1]
    weights = np.ones(classes) if weights is None else _floats(weights)
    if targets.dtype.kind in "iu":
        counts = targets != ignore_index
        chances = targets[..., None] == np.arange(classes)
        divisor = ((chances * weights).sum(-1) * counts).sum()
    else:
        chances, counts = np.moveaxis(_floats(targets), axis, -1), 1
        divisor = math.prod(logs.shape[:-1])
    chances = chances * (1 - label_smoothing) + label_smoothing / classes
    losses = -(chances * weights * logs).sum(-1) * counts
    if reduction == "mean":
        return np.asarray(losses.sum() / divisor if divisor else np.nan)
    return np.asarray(losses.sum() if reduction == "sum" else losses)


def gather(data, indices, axis=0):
    return np.asarray(wide(data).take(indices.astype(np.int64), axis))


def pad(x, padding, mode="constant", fill_value=0):
    options = {"constant_values": wide(fill_value)} if mode == "constant" else {}
    return np.pad(wide(x), padding, mode, **options)


def _place(i, size, count, scale, coordinates):
    centred = (i + Fraction(1, 2)) / scale - Fraction(1, 2)
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (size - count / scale) / 2,
        "pytorch_half_pixel": centred if count > 1 else 0,
        "align_corners": Fraction(i * (size - 1), max(count - 1, 1)),
        "asymmetric": i / scale,
    }[coordinates]


def _filter(gap, mode, a):
    if mode == "linear":
        return max(1 - gap, 0)
    if gap < 1:
        return (a + 2) * gap**3 - (a + 3) * gap**2 + 1
    return a * (gap**3 - 5 * gap**2 + 8 * gap - 4) if gap < 2 else 0


def resize(
    x,
    size=None,
    factor=None,
    mode="nearest",
    coordinates="half_pixel",
    rounding="round_prefer_ceil",
    antialias=False,
    exclude_outside=False,
    cubic_coefficient=-0.75,
    layout="channels_first",
):
    """By a matrix for each axis, with places as exact fractions."""
    y, half = _floats(x), Fraction(1, 2)
    for number, axis in enumerate(np.arange(2, x.ndim) - (layout == "channels_last")):
        old = x.shape[axis]
        scale = Fraction(size[number], old) if factor is None else Fraction(str(factor[number]))
        matrix = np.zeros((count := int(old * scale), old))
        for i, row in enumerate(matrix):
            at = i if scale == 1 else _place(i, old, count, scale, coordinates)
            if mode == "nearest":
                j = {"floor": math.floor(at), "round_prefer_ceil": math.floor(at + half)}
                j |= {"ceil": math.ceil(at), "round_prefer_floor": math.ceil(at - half)}
                row[min(max(j[rounding], 0), old - 1)] = 1
                continue
            for j in range(old) if exclude_outside else range(-4 * old - 4, 5 * old + 4):
                gap = float(abs(j - at) * (min(scale, 1) if antialias else 1))
                row[min(max(j, 0), old - 1)] += _filter(gap, mode, cubic_coefficient)
            row /= row.sum() or 1
        y = np.moveaxis(np.tensordot(matrix, y, (1, axis)), 0, axis)
    return y
