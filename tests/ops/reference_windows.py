"""Windowed operators as plain NumPy in float64. Nothing here calls Demitasse."""

import itertools
import math

import numpy as np

from tests.ops.reference import wide


def each(value, rank):
    return [value] * rank if np.ndim(value) == 0 else list(value)


def placement(size, extent, stride, padding, ceil_mode=False):
    """For one axis: the number of windows, and the padding before and after."""
    if padding in ("same", "same_lower", "same_centered", "causal"):
        count = math.ceil(size / stride)
        total = (count - 1) * stride + extent - size
        if padding == "causal":
            return count, extent - 1, 0
        total = total if padding == "same_centered" else max(total, 0)
        before = math.ceil(total / 2) if padding == "same_lower" else int(total / 2)
        return count, before, total - before
    before, after = (0, 0) if padding == "valid" else each(padding, 2)
    count = (size + before + after - extent) // stride + 1
    has_gap = (count - 1) * stride + extent < size + before + after
    return count + (ceil_mode and has_gap and count * stride < size + before), before, after


def positions(sizes, kernel, stride=1, padding="valid", dilation=1, ceil_mode=False):
    """For each axis, the element that each [tap, window] reads, and the padding."""
    rank, found = len(sizes), []
    paddings = padding if isinstance(padding, list) else [padding] * rank
    options = (each(option, rank) for option in (kernel, stride, dilation))
    for size, pad, k, s, d in zip(sizes, paddings, *options, strict=True):
        count, before, after = placement(size, (k - 1) * d + 1, s, pad, ceil_mode)
        found.append((np.arange(k)[:, None] * d + np.arange(count) * s - before, before, after))
    return found


def flat_indices(sizes, reads):
    """[taps..., windows...]: the flat element that each reads, or -1 in the padding."""
    rank, flat, inside = len(sizes), 0, True
    for axis, (size, read) in enumerate(zip(sizes, reads, strict=True)):
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = read.shape
        flat = flat * size + read.reshape(shape)
        inside = inside & ((read >= 0) & (read < size)).reshape(shape)
    return np.where(inside, flat, -1)


def first(x, layout):
    return np.moveaxis(wide(x), -1, 1) if layout == "channels_last" else wide(x)


def back(x, layout):
    return np.moveaxis(x, 1, -1) if layout == "channels_last" else x


def gathered(x, flat, padding=0):
    planes = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return np.concatenate([planes, np.full((*x.shape[:2], 1), padding)], 2)[:, :, flat]


def scattered(columns, flat, sizes):
    planes = np.zeros((*columns.shape[:2], math.prod(sizes) + 1))
    np.add.at(planes, (slice(None), slice(None), flat), columns)
    return planes[:, :, :-1].reshape(*columns.shape[:2], *sizes)


def im2col(x, kernel, layout="channels_first", **window):
    x = first(x, layout)
    reads = [read for read, _, _ in positions(x.shape[2:], kernel, **window)]
    return gathered(x, flat_indices(x.shape[2:], reads))


def col2im(columns, output_size, layout="channels_first", **window):
    kernel = columns.shape[2 : 2 + len(output_size)]
    reads = [read for read, _, _ in positions(output_size, kernel, **window)]
    return back(scattered(wide(columns), flat_indices(output_size, reads), output_size), layout)


def as_oik(weight, order, rank):
    """With any leading axes kept, and the rest in the order O, I, K."""
    lead = weight.ndim - rank - 2
    axes = [name for letter in order for name in (range(rank) if letter == "K" else [letter])]
    moved = [lead + axes.index(name) for name in ["O", "I", *range(rank)]]
    return wide(weight).transpose(*range(lead), *moved)


def conv(
    x, weight, bias=None, groups=1, layout="channels_first", weight_layout="OIK", algorithm=None,
    **window,
):  # fmt: skip
    rank = x.ndim - 2
    weight = as_oik(weight, weight_layout, rank)
    outputs, inputs, *kernel = weight.shape[-rank - 2 :]
    columns = im2col(x, kernel, layout, **window)
    batch, spatial, terms = len(x), columns.shape[2 + rank :], inputs * math.prod(kernel)
    columns = columns.reshape(batch, groups, terms, math.prod(spatial))
    if weight.ndim > rank + 2:
        weight = weight.reshape(math.prod(spatial), groups, outputs // groups, terms)
        y = np.einsum("ngtp,pgot->ngop", columns, weight)
    else:
        y = weight.reshape(groups, outputs // groups, terms) @ columns
    y = np.moveaxis(y.reshape(batch, outputs, *spatial), 1, -1) + (
        0 if bias is None else wide(bias)
    )
    return back(np.moveaxis(y, -1, 1), layout)


locally_connected = conv


def conv_transpose(
    x, weight, bias=None, groups=1, layout="channels_first", weight_layout="IOK", algorithm=None,
    stride=1, padding="valid", dilation=1, output_padding=0,
):  # fmt: skip
    x, rank = first(x, layout), x.ndim - 2
    weight = as_oik(weight, weight_layout, rank)
    outputs, inputs, *kernel = weight.shape
    paddings, sizes, reads = padding if isinstance(padding, list) else [padding] * rank, [], []
    options = (each(option, rank) for option in (stride, dilation, output_padding))
    for count, pad, k, s, d, more in zip(x.shape[2:], paddings, kernel, *options, strict=True):
        extent = (k - 1) * d + 1
        if isinstance(pad, str) and pad != "valid":
            size, before = (
                s * count,
                0 if pad == "causal" else placement(s * count, extent, s, pad)[1],
            )
        else:
            before, after = (0, 0) if pad == "valid" else each(pad, 2)
            size = s * (count - 1) + extent - before - after + more
        sizes.append(size)
        reads.append(np.arange(k)[:, None] * d + np.arange(count) * s - before)
    weight = weight.reshape(outputs, groups, inputs // groups, math.prod(kernel))
    planes = x.reshape(len(x), groups, inputs // groups, math.prod(x.shape[2:]))
    columns = np.einsum("ngip,ogit->ngotp", planes, weight)
    columns = columns.reshape(len(x), groups * outputs, *kernel, *x.shape[2:])
    y = scattered(columns, flat_indices(sizes, reads), sizes)
    return back(y if bias is None else y + wide(bias).reshape(-1, *[1] * rank), layout)


def depthwise_conv(x, weight, bias=None, layout="channels_first", weight_layout="OIK", **window):
    channels, weight = first(x, layout).shape[1], as_oik(weight, weight_layout, x.ndim - 2)
    if weight.shape[1] == channels:
        weight = weight.swapaxes(0, 1).reshape(-1, 1, *weight.shape[2:])
    return conv(x, weight, bias, channels, layout, **window)


def separable_conv(x, weight, pointwise_weight, bias=None, **options):
    layouts = {name: options[name] for name in ("layout", "weight_layout") if name in options}
    return conv(depthwise_conv(x, weight, **options), pointwise_weight, bias, **layouts)


def _pooled(x, kernel, layout, padding_value, stride=None, **window):
    """Columns and their flat indices, each with one axis of taps; and each axis's reads."""
    x, rank = first(x, layout), x.ndim - 2
    found = positions(x.shape[2:], kernel, kernel if stride is None else stride, **window)
    flat = flat_indices(x.shape[2:], [read for read, _, _ in found])
    flat = flat.reshape(math.prod(flat.shape[:rank]), *flat.shape[rank:])
    return gathered(x, flat, padding_value), flat, found


def max_pool(x, kernel, layout="channels_first", return_indices=False, ties=None, **window):
    columns, flat, _ = _pooled(x, kernel, layout, -np.inf, **window)
    peaks = columns.max(2)
    if not return_indices:
        return back(peaks, layout)
    wins = ((columns == peaks[:, :, None]) | np.isnan(columns)) & (flat >= 0)
    return back(peaks, layout), back(np.where(wins, flat, 2**62).min(2), layout)


def avg_pool(x, kernel, layout="channels_first", count_include_pad=False, **window):
    columns, flat, found = _pooled(x, kernel, layout, 0, **window)
    if count_include_pad:
        sizes = first(x, layout).shape[2:]
        padded = [size + a + b for size, (_, a, b) in zip(sizes, found, strict=True)]
        flat = flat_indices(padded, [read + before for read, before, _ in found]).reshape(
            flat.shape
        )
    return back(columns.sum(2) / (flat >= 0).sum(0), layout)


def lp_pool(x, kernel, layout="channels_first", p=2, **window):
    return back((np.abs(_pooled(x, kernel, layout, 0, **window)[0]) ** p).sum(2) ** (1 / p), layout)


def upsample(x, factor, layout="channels_first", mode="nearest"):
    x = first(x, layout)
    for axis, times in zip(itertools.count(2), each(factor, x.ndim - 2)):
        size = x.shape[axis]
        if mode == "nearest":
            x = np.repeat(x, times, axis)
            continue
        at = np.clip((np.arange(size * times) + 0.5) / times - 0.5, 0, size - 1)
        low, share = np.floor(at).astype(int), (at % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
        x = x.take(low, axis) * (1 - share) + x.take(np.ceil(at).astype(int), axis) * share
    return back(x, layout)
