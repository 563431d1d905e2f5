"""What each operator means, as plain NumPy loops in float64. Nothing here calls Demitasse."""

import itertools

import numpy as np

EMPTY = {
    "sum": 0,
    "mean": 0,
    "max": 0,
    "min": 0,
    "prod": 1,
    "logsumexp": -np.inf,
    "logmeanexp": -np.inf,
    "var": np.nan,
    "std": np.nan,
    "argmax": -1,
    "argmin": -1,
    "count": 0,
}
REDUCERS = list(EMPTY)


def wide(x):
    return np.asarray(x).astype(np.float64)


def members(lengths=None, offsets=None, ids=None, num_segments=None, ignore_id=None):
    """The positions of each segment's rows."""
    if ids is None:
        offsets = np.cumsum([0, *map(int, lengths)]) if offsets is None else offsets
        return [np.arange(int(a), int(b)) for a, b in itertools.pairwise(offsets)]
    ids = np.asarray(ids).astype(np.int64)
    if num_segments is None:
        num_segments = ids[ids != ignore_id].max(initial=-1) + 1
    return [np.flatnonzero((ids == s) & (ids != ignore_id)) for s in range(num_segments)]


def reduce_rows(rows, positions, reduce, weights=None, fill_value=None, ddof=0):
    fill = np.full(rows.shape[1:], EMPTY[reduce] if fill_value is None else fill_value, float)
    count = len(rows)
    if count == 0 or (reduce in ("var", "std") and count <= ddof):
        return fill
    with np.errstate(all="ignore"):
        if weights is not None:
            total, weight = (rows * weights).sum(0), weights.sum(0)
            return total if reduce == "sum" else np.where(weight == 0, fill, total / weight)
        if reduce in ("logsumexp", "logmeanexp"):
            return np.logaddexp.reduce(rows, 0) - (np.log(count) if reduce == "logmeanexp" else 0)
        if reduce in ("var", "std"):
            return getattr(rows, reduce)(0, ddof=ddof)
        if reduce == "count":
            return np.full(fill.shape, count)
        result = getattr(rows, reduce)(0)
        return positions[result] if reduce.startswith("arg") else result


def segment_reduce(
    data, reduce="sum", *, indices=None, weights=None, axis=0, padding_idx=None,
    fill_value=None, ddof=0, ties="first", sparse_grad=False, dtype=None, **segments,
):  # fmt: skip
    data = np.moveaxis(wide(data), axis, 0)
    indices = np.arange(len(data)) if indices is None else np.asarray(indices).astype(np.int64)
    if weights is not None:
        weights = wide(weights)
        if weights.ndim == data.ndim:
            weights = np.moveaxis(weights, axis, 0)
        else:
            weights = weights.reshape(-1, *[1] * (data.ndim - 1))
        weights = np.broadcast_to(weights, (len(indices), *data.shape[1:]))
    groups = members(**segments)
    out = np.zeros((len(groups), *data.shape[1:]))
    for s, group in enumerate(groups):
        group = group[indices[group] != padding_idx]
        own = None if weights is None else weights[group]
        out[s] = reduce_rows(data[indices[group]], group, reduce, own, fill_value, ddof)
    return np.moveaxis(out, 0, axis)


def embedding_bag(table, indices, reduce, *, weights=None, **options):
    indices = np.asarray(indices)
    if indices.ndim == 2:
        options["lengths"] = [indices.shape[1]] * len(indices)
        weights = None if weights is None else np.ravel(weights)
    return segment_reduce(table, reduce, indices=indices.ravel(), weights=weights, **options)


def _over_axes(x, reduce, axes, lengths, weights, fill_value=None, ddof=0, **unused):
    x = wide(x)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    count = int(np.prod([x.shape[axis] for axis in axes]))

    def rows_first(array):
        return np.moveaxis(array, axes, range(len(axes))).reshape(count, *kept)

    if weights is not None:
        weights = wide(weights)
        if weights.ndim != x.ndim:
            weights = weights.reshape([n if a in axes else 1 for a, n in enumerate(x.shape)])
        weights = rows_first(np.broadcast_to(weights, x.shape))
    x, out = rows_first(x), np.zeros(kept)
    lengths = np.broadcast_to(count if lengths is None else lengths, kept)
    for where in np.ndindex(*kept):
        part = (slice(int(lengths[where])), *where)
        own = None if weights is None else weights[part]
        out[where] = reduce_rows(x[part], np.arange(count), reduce, own, fill_value, ddof)
    return out


def reduce_front(x, reduce="sum", *, num_dims=1, lengths=None, weights=None, **options):
    return _over_axes(x, reduce, list(range(num_dims)), lengths, weights, **options)


def reduce_back(x, reduce="sum", *, num_dims=1, lengths=None, weights=None, **options):
    axes = list(range(x.ndim - num_dims, x.ndim))
    return _over_axes(x, reduce, axes, lengths, weights, **options)


def reduce_padded(x, reduce="sum", *, lengths, weights=None, **options):
    ones = [1] * (x.ndim - 2)
    if weights is not None and weights.shape == x.shape[:2]:
        weights = weights.reshape(*weights.shape, *ones)
    return _over_axes(x, reduce, [1], np.reshape(lengths, (-1, *ones)), weights, **options)


def segment_softmax(data, *, axis=0, log=False, **segments):
    data = np.moveaxis(wide(data), axis, 0)
    out = np.full(data.shape, -np.inf)
    for group in members(**segments):
        if len(group):
            out[group] = data[group] - np.logaddexp.reduce(data[group], 0)
    return np.moveaxis(out if log else np.exp(out), 0, axis)


def segment_broadcast(values, *, axis=0, **segments):
    values = np.moveaxis(wide(values), axis, 0)
    groups = members(**{"num_segments": len(values), **segments})
    rows = len(segments["ids"]) if "ids" in segments else sum(map(len, groups))
    out = np.zeros((rows, *values.shape[1:]))
    for value, group in zip(values, groups, strict=True):
        out[group] = value
    return np.moveaxis(out, 0, axis)


def segment_top_k(data, k, **segments):
    data, groups = wide(data), members(**segments)
    shape = (len(groups), k, *data.shape[1:])
    values, indices = np.zeros(shape), np.full(shape, -1)
    for s, group in enumerate(groups):
        rows = data[group]
        order = np.lexsort([-np.where(np.isnan(rows), 0, rows), ~np.isnan(rows)], axis=0)[:k]
        values[s, : len(order)] = np.take_along_axis(rows, order, 0)
        indices[s, : len(order)] = group[order]
    return values, indices


def unpack_rows(packed, bits, width):
    """The codes, scales and minima of fused rows."""
    code_bytes, trailer = -(-width * bits // 8), np.float32 if bits == 8 else np.float16
    digits = np.unpackbits(packed[:, :code_bytes], axis=1, bitorder="little")[:, : width * bits]
    codes = digits.reshape(len(packed), width, bits) @ (1 << np.arange(bits))
    scale, low = wide(packed[:, code_bytes:].copy().view(trailer)).T
    return codes, scale[:, None], low[:, None]


def dequantize(packed, bits, width):
    codes, scale, low = unpack_rows(packed, bits, width)
    return codes * scale + low
