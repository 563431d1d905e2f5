"""Records whose gradients have tests of their own, with their references.

They take or give lists, write in place, or have no gradient that differences would show.
"""

import sys

import numpy as np

import demitasse as dm
from tests.ops import reference_dense as dense
from tests.ops.records import FLOATS, WIDTHS, Record, integers, pick, values
from tests.ops.records_dense import any_array, any_shape
from tests.ops.reference import wide

STATES = {"sgd": 0, "adagrad": 1, "rowwise_adagrad": 1, "adam": 2}


def sincos(x):
    return np.asarray(np.sin(wide(x))), np.asarray(np.cos(wide(x)))


def add_n(arrays):
    return np.asarray(sum(map(wide, arrays)))


def fake_quantize(x, low, high, bits, narrow_range):
    steps = 2**bits - 1 - narrow_range
    step = (wide(high) - wide(low)) / steps
    bottom = -np.clip(np.floor(-wide(low) / step + 0.5), 0, steps) * step
    clipped = np.clip(wide(x), bottom, bottom + steps * step)
    return np.asarray(bottom + step * np.floor((clipped - bottom) / step + 0.5))


def dynamic_partition(data, partitions, num_partitions):
    return [wide(data)[np.asarray(partitions) == label] for label in range(num_partitions)]


def dynamic_stitch(indices, data):
    rows = max(int(np.asarray(each, np.int64).max(initial=-1)) for each in indices) + 1
    out = np.zeros((rows, *np.shape(data[0])[np.ndim(indices[0]) :]))
    for places, given in zip(indices, data, strict=True):
        for where in np.ndindex(np.shape(places)):
            out[np.asarray(places)[where]] = wide(given)[where]
    return out


def non_max_suppression(boxes, scores, max_output_size, iou_threshold):
    kept = dense.non_max_suppression(wide(boxes), wide(scores), iou_threshold)
    return np.array(kept[:max_output_size], np.int64)


def quantize_rows(table, bits):
    """The tables that are drawn lie on their levels."""
    return wide(table)


def expected_step(name, param, grad, *state, lr, weight_decay=0, step=None):
    grad = grad + weight_decay * param
    if name == "sgd":
        return [param - lr * grad]
    if name == "adagrad":
        squares = state[0] + grad**2
        return [param - lr * grad / (np.sqrt(squares) + 1e-10), squares]
    if name == "rowwise_adagrad":
        squares = state[0] + (grad**2).reshape(len(grad), -1).mean(1)
        return [param - lr * (grad.T / (np.sqrt(squares) + 1e-10)).T, squares]
    mean, squares = 0.9 * state[0] + 0.1 * grad, 0.999 * state[1] + 0.001 * grad**2
    unbiased = np.sqrt(squares / (1 - 0.999**step))
    return [param - lr * mean / (1 - 0.9**step) / (unbiased + 1e-8), mean, squares]


def _floating(dtype):
    return dtype if dtype in FLOATS else FLOATS[0]


def _add_n(rng, dtype):
    shape = any_shape(rng)
    return {"arrays": [values(rng, shape, _floating(dtype)) for _ in range(pick(rng, [1, 2, 11]))]}


def _fake_quantize(rng, dtype):
    """Levels are a power of two apart, so that no dtype rounds one to its neighbour."""
    bits, narrow, low = pick(rng, [2, 4, 8]), pick(rng, [False, True]), pick(rng, [-1.25, 0.0, 2.0])
    x = np.asarray(rng.integers(-99, 99, any_shape(rng)) / 8 + 1 / 16).astype(_floating(dtype))
    high = low + (2**bits - 1 - narrow) / 4
    return {"x": x, "low": low, "high": high, "bits": bits, "narrow_range": narrow}


def _partition(rng, dtype):
    shape, count = any_shape(rng, 1), pick(rng, [1, 2, 7])
    labels = integers(rng, rng.integers(0, count, shape[: rng.integers(len(shape)) + 1]))
    return {"data": values(rng, shape, dtype), "partitions": labels, "num_partitions": count}


def _stitch(rng, dtype):
    row, shapes = any_shape(rng)[:2], [any_shape(rng)[:2] for _ in range(pick(rng, [1, 2, 3]))]
    indices = [integers(rng, rng.integers(0, 20, shape)) for shape in shapes]
    return {"indices": indices, "data": [values(rng, shape + row, dtype) for shape in shapes]}


def _suppression(rng, dtype):
    count = pick(rng, [0, 1, 7, 33, 200])
    return {
        "boxes": rng.integers(0, 12, (count, 4)).astype(_floating(dtype)),
        "scores": values(rng, count, dtype),
        "max_output_size": pick(rng, [None, 0, 5]),
        "iou_threshold": pick(rng, [0, 0.25, 0.5, 1]),
    }


def _quantize(rng, dtype):
    bits = pick(rng, [2, 4, 8])
    codes = rng.integers(0, 2**bits, (pick(rng, [0, 1, 9]), pick(rng, WIDTHS[1:])))
    codes[:, :2] = 0, 2**bits - 1
    return {"table": (codes / 4 - 2).astype(_floating(dtype)), "bits": bits}


def _optimizer(name):
    states = ["moment1", "moment2"] if name == "adam" else ["moment"] * STATES[name]

    def draw(rng, dtype):
        shape = (pick(rng, [1, 4, 30]), *pick(rng, [(), (pick(rng, WIDTHS),), (2, 3)]))
        arguments = {key: values(rng, shape, _floating(dtype)) for key in ("param", "grad")}
        if rng.random() < 0.5:
            rows = np.unique(rng.integers(0, shape[0], 5))
            arguments["grad"] = dm.SparseRows(rows, arguments["grad"][rows], shape)
        for key in states:
            held = shape[:1] if name == "rowwise_adagrad" else shape
            arguments[key] = rng.uniform(0.5, 1, held).astype("f8" if dtype == "f8" else "f4")
        arguments |= {"lr": 0.25, "weight_decay": pick(rng, [0, 0.5])}
        return arguments | ({"step": pick(rng, [1, 3, 900])} if name == "adam" else {})

    def reference(param, grad, **more):
        is_sparse = isinstance(grad, dm.SparseRows)
        rows, grad = (grad.indices, grad.values) if is_sparse else (slice(None), grad)
        after = [wide(param), *[wide(more.pop(key)) for key in states]]
        param, *state = [each[rows] for each in after]
        stepped = expected_step(name, param, wide(grad), *state, **more)
        for each, new in zip(after, stepped, strict=True):
            each[rows] = new
        return after

    globals()[name], UPDATED[name] = reference, ["param", *states]
    return draw


#: For each optimizer, the arguments that it changes.
UPDATED = {}
_DRAWS = {
    "sincos": any_array,
    "add_n": _add_n,
    "fake_quantize": _fake_quantize,
    "dynamic_partition": _partition,
    "dynamic_stitch": _stitch,
    "non_max_suppression": _suppression,
    "quantize_rows": _quantize,
} | {name: _optimizer(name) for name in STATES}
RECORDS = [Record(name, draw, 1, False, sys.modules[__name__]) for name, draw in _DRAWS.items()]
