"""One record for each operator: how to draw a random call. The generic tests do the rest."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.ops import reference

FLOATS = [np.dtype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
#: Below, at and above each vector width, and wide enough for several tiles.
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 50, 64, 70, 256, 300]
LENGTHS = [0, 0, 1, 2, 3, 5, 8, 9, 17, 40]


def pick(rng, options):
    return options[rng.integers(len(options))]


def any_dtype(rng):
    return pick(rng, [*FLOATS[:1] * 6, *FLOATS * 2, *INTEGERS, np.dtype(bool)])


def values(rng, shape, dtype, reduce=None):
    dtype = np.dtype(dtype)
    if dtype.kind in "iub":
        high = 2 if dtype.kind == "b" or reduce == "prod" else 100
        return np.asarray(rng.integers(-high + 1 if dtype.kind == "i" else 0, high, shape), dtype)
    if reduce == "prod":
        return np.asarray(rng.uniform(0.8, 1.25, shape) * rng.choice([-1, 1], shape)).astype(dtype)
    return np.asarray(rng.normal(size=shape)).astype(dtype)


def integers(rng, array):
    """In an integer dtype that holds them."""
    array = np.asarray(array, np.int64)
    low, high = array.min(initial=0), array.max(initial=0)
    fitting = [t for t in INTEGERS if np.iinfo(t).min <= low and high <= np.iinfo(t).max]
    return array.astype(pick(rng, [np.int32, np.int64] * 4 + fitting))


def segments(rng):
    """The number of rows, the number of segments, and the arguments that say so."""
    lengths = rng.choice(LENGTHS, pick(rng, [0, 1, 2, 5, 5, 9, 9]))
    rows, way = int(lengths.sum()), pick(rng, ["lengths", "offsets", "ids", "ids", "sorted ids"])
    if way == "lengths":
        return rows, len(lengths), {"lengths": integers(rng, lengths)}
    if way == "offsets":
        return rows, len(lengths), {"offsets": integers(rng, np.cumsum([0, *lengths]))}
    ids, more = np.repeat(np.arange(len(lengths)), lengths), {}
    if rng.random() < 0.4:
        more["ignore_id"] = pick(rng, [-1, 1, 1000])
        ids[rng.random(rows) < 0.2] = more["ignore_id"]
    if rng.random() < 0.6:
        more["num_segments"] = len(lengths)
    ids = rng.permutation(ids) if way == "ids" else np.sort(ids)
    count = len(reference.members(ids=ids, **more))
    return rows, count, {"ids": integers(rng, ids), **more}


def row_shape(rng, rows):
    """A shape with `rows` in some axis, and that axis."""
    before = pick(rng, [(), (), (), (), (), (3,), (2, 3), (1,), (0,)])
    width = pick(rng, WIDTHS)
    after = pick(rng, [(), (), (width,), (width,), (width,), (width,), (3, width % 19), (2, 1, 3)])
    shape = (*before, rows, *after)
    return shape, len(before) - pick(rng, [0, 0, len(shape)])


def reduction(rng, shape, rows, dtype, reduce):
    """Options for reducing `rows` rows, which together have the given shape."""
    options = {"reduce": reduce}
    if reduce in ("sum", "mean") and rng.random() < 0.6:
        full = [pick(rng, [size, size, 1]) for size in shape]
        weight_shape = pick(rng, [full, [rows]]) if len(shape) != 1 else full
        weight_dtype = dtype if dtype == np.float64 else pick(rng, [*FLOATS, np.int32])
        options["weights"] = np.asarray(rng.uniform(1, 3, weight_shape)).astype(weight_dtype)
    if reduce in ("var", "std"):
        options["ddof"] = pick(rng, [0, 1, 1.5, 2])
    if reduce in ("max", "min"):
        options["ties"] = pick(rng, ["first", "split", "all"])
    if rng.random() < 0.3:
        options["fill_value"] = 1
    return options


def any_reducer(rng):
    return pick(rng, ["sum", "mean"] * 2 + reference.REDUCERS)


def gathering(rng, shape, axis, count):
    """The shape of a table, and options that gather `count` rows from it."""
    size, options = pick(rng, [1, 4, 30]), {}
    indices = rng.integers(0, size, count)
    if rng.random() < 0.4:
        options["padding_idx"] = pick(rng, [-1, 0, 200])
        indices[rng.random(count) < 0.3] = options["padding_idx"]
    shape = list(shape)
    shape[axis] = size
    return shape, {"indices": integers(rng, indices), **options}


def segment_reduce(rng, dtype, reduce=None, gathers=None):
    rows, _, options = segments(rng)
    shape, axis = row_shape(rng, rows)
    options |= reduction(rng, shape, rows, dtype, reduce or any_reducer(rng))
    if rng.random() < 0.5 if gathers is None else gathers:
        shape, more = gathering(rng, shape, axis, rows)
        options |= more
    return {"data": values(rng, shape, dtype, options["reduce"]), "axis": axis, **options}


def embedding_bag(rng, dtype):
    bags, reduce = (pick(rng, [0, 1, 6]), pick(rng, [0, 1, 5, 20])), any_reducer(rng)
    shape, options = gathering(rng, (0, pick(rng, WIDTHS)), 0, bags)
    if reduce in ("sum", "mean") and rng.random() < 0.5:
        options["weights"] = rng.uniform(1, 3, bags)
    return {"table": values(rng, shape, dtype, reduce), "reduce": reduce, **options}


def over_axes(front):
    def draw(rng, dtype):
        shape = [pick(rng, [0, 1, 2, 3, 3, 5, 5, 9, 20]) for _ in range(rng.integers(4))]
        dims = int(pick(rng, [min(len(shape), 1), rng.integers(len(shape) + 1)]))
        cut = dims if front else len(shape) - dims
        reduced, kept = (shape[:cut], shape[cut:])[:: 1 if front else -1]
        rows = int(np.prod(reduced))
        options = reduction(rng, shape, rows, dtype, any_reducer(rng))
        if dims == 1 and rng.random() < 0.6:
            options["lengths"] = integers(rng, rng.integers(0, rows + 1, kept))
        return {"x": values(rng, shape, dtype, options["reduce"]), "num_dims": dims, **options}

    return draw


def reduce_padded(rng, dtype):
    shape = (pick(rng, [0, 1, 4]), pick(rng, [0, 1, 6, 21]), *pick(rng, [(), (5,), (40,), (2, 9)]))
    options = reduction(rng, shape, shape[1], dtype, any_reducer(rng))
    if "weights" in options and rng.random() < 0.4:
        options["weights"] = rng.uniform(1, 3, shape[:2])
    lengths = integers(rng, rng.integers(0, shape[1] + 1, shape[0]))
    return {"x": values(rng, shape, dtype, options["reduce"]), "lengths": lengths, **options}


def segment_softmax(rng, dtype):
    rows, _, options = segments(rng)
    shape, axis = row_shape(rng, rows)
    return {"data": values(rng, shape, dtype), "axis": axis, "log": rng.random() < 0.5, **options}


def segment_broadcast(rng, dtype):
    _, count, options = segments(rng)
    shape, axis = row_shape(rng, count)
    return {"values": values(rng, shape, dtype), "axis": axis, **options}


def segment_top_k(rng, dtype):
    rows, _, options = segments(rng)
    shape = (rows, *pick(rng, [(), (), (3,), (8,), (21,), (2, 5), (0,)]))
    return {"data": values(rng, shape, dtype), "k": pick(rng, [0, 1, 2, 3, 7, 35]), **options}


class Record(NamedTuple):
    name: str
    draw: Callable
    #: Its share of the random calls.
    share: int = 1
    takes_out: bool = True
    reference: ModuleType = reference
    has_second_derivatives: bool = True


RECORDS = [
    Record("segment_reduce", segment_reduce, share=8),
    Record("embedding_bag", embedding_bag),
    Record("reduce_front", over_axes(front=True), share=2),
    Record("reduce_back", over_axes(front=False), share=2),
    Record("reduce_padded", reduce_padded, share=2),
    Record("segment_softmax", segment_softmax, share=2),
    Record("segment_broadcast", segment_broadcast),
    Record("segment_top_k", segment_top_k, share=2, takes_out=False),
]
