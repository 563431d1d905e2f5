"""Dense operators as plain NumPy in float64. Nothing here calls Demitasse."""

import numpy as np

from tests.ops.reference import wide


def matmul(a, b):
    return np.asarray(wide(a) @ wide(b))


def gemm(a, b, c=None, alpha=1, beta=1, trans_a=False, trans_b=False):
    product = alpha * matmul(a.T if trans_a else a, b.T if trans_b else b)
    return product if c is None or beta == 0 else product + beta * wide(c)


def top_k(x, k, axis=-1, largest=True):
    x = wide(x)
    keys = np.stack([np.where(np.isnan(x), 0, x), np.isnan(x)]) * (-1 if largest else 1)
    order = np.lexsort(keys, axis=axis).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def transpose(x, axes=None):
    return wide(x).transpose(axes)


def softmax(x, axis=-1):
    return np.exp(wide(x) - np.logaddexp.reduce(wide(x), axis, keepdims=True, initial=-np.inf))


def sum_squares(x):
    return np.asarray((wide(x) ** 2).sum())


def axpy(alpha, x, y):
    return np.asarray(wide(alpha) * wide(x) + wide(y))


def check_numerics(x):
    return wide(x)


def weighted_cross_entropy(logits, targets, pos_weight=1):
    x, z, w = wide(logits), wide(targets), wide(pos_weight)
    return np.asarray((1 - z) * x + (1 + (w - 1) * z) * np.logaddexp(0, -x))


def local_response_norm(x, depth, bias=1, alpha=1, beta=0.5, axis=-1):
    x = np.moveaxis(wide(x), axis, 0)
    sums = np.zeros_like(x)
    for c in range(len(x)):
        sums[c] = (x[max(c - depth, 0) : c + depth + 1] ** 2).sum(0)
    return np.moveaxis(x / (bias + alpha * sums) ** beta, 0, axis)


def crop_and_resize(images, boxes, box_indices, crop_size, mode="linear", fill_value=0):
    images, (_, height, width, channels) = wide(images), images.shape
    out = np.full((len(boxes), *crop_size, channels), float(fill_value))
    for b, row, column in np.ndindex(out.shape[:3]):
        y1, x1, y2, x2 = wide(boxes[b])
        t, u = (
            i / (n - 1) if n > 1 else 0.5 for i, n in zip((row, column), crop_size, strict=True)
        )
        y, x = (y1 + t * (y2 - y1)) * (height - 1), (x1 + u * (x2 - x1)) * (width - 1)
        if 0 <= y <= height - 1 and 0 <= x <= width - 1:
            y, x = (y, x) if mode == "linear" else (int(y + 0.5), int(x + 0.5))
            down, right = (
                np.maximum(1 - abs(np.arange(n) - v), 0) for n, v in [(height, y), (width, x)]
            )
            out[b, row, column] = np.einsum("h,w,hwc->c", down, right, images[box_indices[b]])
    return out


def non_max_suppression(boxes, scores, threshold):
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas, kept = (high - low).prod(1), []
    for i in np.argsort(-scores, kind="stable"):
        sides = np.minimum(high[kept], high[i]) - np.maximum(low[kept], low[i])
        shared = sides.clip(0).prod(1)
        if not (shared > threshold * (areas[kept] + areas[i] - shared)).any():
            kept.append(i)
    return kept
