"""How to draw a random call of each normalization, activation, loss and resampling."""

import numpy as np

from tests.ops import reference_layers as reference
from tests.ops.records import FLOATS, WIDTHS, Record, integers, pick, values
from tests.ops.records_dense import along_an_axis, any_array, any_shape

LAYOUTS = ["channels_first", "channels_last"]
COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


def at_times(rng, dtype, shape, *names):
    return {name: values(rng, shape, dtype) for name in names if rng.random() < 0.7}


def over_last_axes(*names):
    def draw(rng, dtype):
        shape = [*any_shape(rng)[:2], pick(rng, [0, *WIDTHS])]
        axis = pick(rng, [-1, -1, int(rng.integers(len(shape)))])
        options = {"axis": axis, "eps": pick(rng, [1e-2, 0.5])}
        return {
            "x": values(rng, shape, dtype),
            **at_times(rng, dtype, shape[axis:], *names),
            **options,
        }

    return draw


def images(rng, dtype, channels, ranks, sizes=(0, *[1, 2, 3, 5, 9] * 3)):
    layout, batch = pick(rng, LAYOUTS), pick(rng, [0, 1, 2, 2, 3, 3, 5])
    space = [pick(rng, sizes) for _ in range(pick(rng, ranks))]
    shape = [batch, channels, *space] if layout == LAYOUTS[0] else [batch, *space, channels]
    return {"x": values(rng, shape, dtype), "layout": layout}, space


def by_channel(rng, dtype, channels, ranks):
    arguments = images(rng, dtype, channels, ranks)[0] | {"eps": pick(rng, [1e-2, 0.5])}
    return arguments | at_times(rng, dtype, channels, "scale", "bias")


def batch_norm(rng, dtype):
    arguments = by_channel(rng, dtype, channels := pick(rng, [1, 3, 8, 20]), [0, 1, 2, 3])
    if rng.random() < 0.5:
        variance = rng.uniform(1, 3, channels).astype(dtype)
        arguments |= {"mean": values(rng, channels, dtype), "variance": variance}
    return arguments


def instance_norm(rng, dtype):
    return by_channel(rng, dtype, pick(rng, [1, 3, 8, 20]), [1, 2, 3])


def group_norm(rng, dtype):
    groups = pick(rng, [1, 2, 3])
    return by_channel(rng, dtype, groups * pick(rng, [1, 2, 9]), [0, 1, 2]) | {"groups": groups}


def gelu(rng, dtype):
    return any_array(rng, dtype) | {"approximate": pick(rng, ["none", "tanh"])}


def cross_entropy(rng, dtype):
    samples, classes = any_shape(rng)[:2], pick(rng, WIDTHS)
    axis = pick(rng, [len(samples), int(rng.integers(len(samples) + 1))])
    shape, options = [*samples[:axis], classes, *samples[axis:]], {"axis": axis}
    if rng.random() < 0.3:
        targets = np.asarray(rng.random(shape) / classes)
    else:
        targets = np.asarray(rng.integers(0, classes, samples))
        if rng.random() < 0.5:
            options["ignore_index"] = pick(rng, [-100, 0])
            targets = np.where(rng.random(samples) < 0.3, options["ignore_index"], targets)
        targets = integers(rng, targets)
    if rng.random() < 0.5:
        options["weights"] = rng.uniform(1, 3, classes)
    options["label_smoothing"] = pick(rng, [0, 0, 0.1, 1])
    options["reduction"] = pick(rng, ["mean", "sum", "none"])
    return {"logits": values(rng, shape, dtype), "targets": targets, **options}


def gather(rng, dtype):
    shape = any_shape(rng, 1)
    shape[axis := int(rng.integers(-len(shape), len(shape)))] = size = pick(rng, [1, 4, 30])
    indices = rng.integers(pick(rng, [0, -size]), size, any_shape(rng)[:2])
    return {"data": values(rng, shape, dtype), "indices": integers(rng, indices), "axis": axis}


def pad(rng, dtype):
    mode = pick(rng, ["constant", "edge", "reflect", "wrap"])
    shape = [size or int(mode != "constant") for size in any_shape(rng, 1)]
    pairs = rng.choice([0, 0, 1, 2, 3, 11], (len(shape), 2)).tolist()
    padding = pick(rng, [pairs, pairs, pairs[0], pairs[0][0]])
    options = {"mode": mode, "fill_value": pick(rng, [0, 1, values(rng, (), dtype)])}
    return {"x": values(rng, shape, dtype), "padding": padding, **options}


def resize(rng, dtype):
    arguments, space = images(rng, dtype, pick(rng, [1, 3, 17]), [1, 2, 2, 3], [1, 2, 3, 5, 10])
    if rng.random() < 0.5:
        arguments["size"] = [pick(rng, [1, 2, 4, 7, 10, 2 * size]) for size in space]
    else:
        arguments["factor"] = [pick(rng, [0.5, 0.7, 1, 1.3, 2, 2, 3]) for _ in space]
    return arguments | {
        "mode": pick(rng, ["nearest", "linear", "cubic"]),
        "coordinates": pick(rng, ["half_pixel", *COORDINATES]),
        "rounding": pick(rng, ["round_prefer_ceil", "round_prefer_floor", "floor", "ceil"]),
        "antialias": rng.random() < 0.5,
        "exclude_outside": rng.random() < 0.3,
        "cubic_coefficient": pick(rng, [-0.75, -0.5]),
    }


def attention(rng, dtype):
    dtype, groups = dtype if dtype in FLOATS else FLOATS[0], pick(rng, [1, 2])
    heads = pick(rng, [[], [groups * 2], [groups], [2, groups * 3]])
    shared = pick(rng, [heads, [*heads[:-1], groups][: len(heads)], heads[1:]])
    queries, keys = pick(rng, [0, 1, 1, 2, 3, 3, 19, 70]), pick(rng, [0, 1, 2, 3, 5, 5, 20, 101])
    features, others = pick(rng, [1, 2, 3, 8, 19]), pick(rng, [1, 2, 3, 8, 37])
    arguments = {
        "query": values(rng, [*heads, queries, features], dtype),
        "key": values(rng, [*shared, keys, features], dtype),
        "value": values(rng, [*shared, keys, others], dtype),
        "causal": rng.random() < 0.4,
        "scale": pick(rng, [None, 0.3]),
    }
    if rng.random() < 0.6:
        shape = [pick(rng, [1, size, size]) for size in (*heads, queries, keys)]
        arguments["mask"] = values(rng, shape[rng.integers(2) :], pick(rng, [dtype, bool]))
    return arguments


RECORDS = [
    Record(name, draw, share, False, reference)
    for name, draw, share in [
        ("layer_norm", over_last_axes("scale", "bias"), 1),
        ("rms_norm", over_last_axes("scale"), 1),
        ("batch_norm", batch_norm, 1),
        ("instance_norm", instance_norm, 1),
        ("group_norm", group_norm, 1),
        ("relu", any_array, 1),
        ("gelu", gelu, 1),
        ("log_softmax", along_an_axis(), 1),
        ("cross_entropy", cross_entropy, 2),
        ("attention", attention, 2),
        ("gather", gather, 1),
        ("pad", pad, 1),
        ("resize", resize, 2),
    ]
]
