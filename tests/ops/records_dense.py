"""How to draw a random call of each dense operator."""

import numpy as np

from tests.ops import reference_dense as reference
from tests.ops.records import Record, pick, values

SIZES = [0, 1, 1, 2, 3, 5, 6, 7, 13, 16, 17, 31, 48, 64, 70, 130]


def any_shape(rng, least_rank=0):
    return [pick(rng, SIZES[1:12] * 3 + [0]) for _ in range(rng.integers(least_rank, 4))]


def narrowed(rng, shape):
    """A shape that broadcasts to the given one."""
    return [pick(rng, [size, size, 1]) for size in shape][rng.integers(len(shape) + 1) :]


def factors(rng, dtype, *shapes):
    """Narrow integers would wrap, which the reference does not."""
    dtype = np.dtype(np.int32) if dtype.kind in "iub" and dtype.itemsize < 4 else dtype
    return [values(rng, shape, dtype) for shape in shapes]


def matmul(rng, dtype):
    m, k, n = (pick(rng, SIZES) for _ in range(3))
    batch = [pick(rng, [1, 2, 3, 3, 0]) for _ in range(pick(rng, [0, 0, 1, 2]))]
    a, b = ([*narrowed(rng, batch), *s] if rng.random() < 0.85 else [k] for s in [(m, k), (k, n)])
    return dict(zip("ab", factors(rng, dtype, a, b), strict=True))


def gemm(rng, dtype):
    m, k, n = (pick(rng, SIZES) for _ in range(3))
    options = {"trans_a": rng.random() < 0.5, "trans_b": rng.random() < 0.5}
    shapes = (k, m) if options["trans_a"] else (m, k), (n, k) if options["trans_b"] else (k, n)
    arrays = factors(rng, dtype, *shapes, narrowed(rng, (m, n)))
    options |= {"alpha": pick(rng, [1, 2, 0.5]), "beta": pick(rng, [1, 0, -1.5])}
    return options | dict(zip(pick(rng, ["ab", "abc", "abc"]), arrays, strict=False))


def top_k(rng, dtype):
    shape = any_shape(rng, 1)[:2]
    axis = int(rng.integers(-len(shape), len(shape)))
    shape[axis] = pick(rng, [*SIZES, 700, 3000])
    k = min(pick(rng, [0, 1, 2, 5, 17, 100, 300]), shape[axis])
    return {"x": values(rng, shape, dtype), "k": k, "axis": axis, "largest": rng.random() < 0.6}


def transpose(rng, dtype):
    shape = any_shape(rng) + [pick(rng, SIZES)] * (rng.random() < 0.7)
    return {
        "x": values(rng, shape, dtype),
        "axes": pick(rng, [None, *[rng.permutation(len(shape)).tolist()] * 3]),
    }


def along_an_axis(**choices):
    def draw(rng, dtype):
        shape = any_shape(rng, 1)
        options = {name: pick(rng, each) for name, each in choices.items()}
        return {
            "x": values(rng, shape, dtype),
            "axis": int(rng.integers(-1, len(shape))),
            **options,
        }

    return draw


def any_array(rng, dtype):
    return {"x": values(rng, any_shape(rng), dtype)}


def axpy(rng, dtype):
    shape = any_shape(rng)
    x, y, alpha = factors(rng, dtype, shape, narrowed(rng, shape), narrowed(rng, shape))
    return {"alpha": pick(rng, [3, 0.25, alpha]), "x": x, "y": y}


def weighted_cross_entropy(rng, dtype):
    shape = any_shape(rng)
    targets, weight = (np.asarray(rng.random(narrowed(rng, shape))) for _ in range(2))
    logits = values(rng, shape, dtype)
    return {"logits": logits, "targets": targets, "pos_weight": pick(rng, [2.5, weight])}


def crop_and_resize(rng, dtype):
    shape, count = (2, *rng.integers(1, 9, 2), pick(rng, [1, 3, 20])), pick(rng, [0, 1, 4, 4])
    return {
        "images": values(rng, shape, dtype),
        "boxes": rng.uniform(-0.2, 1.2, (count, 4)),
        "box_indices": rng.integers(0, 2, count),
        "crop_size": rng.integers(1, 6, 2).tolist(),
        "mode": pick(rng, ["linear", "linear", "nearest"]),
        "fill_value": pick(rng, [0, 1 if dtype.kind in "ub" else -3]),
    }


def record(name, draw, share=1):
    return Record(name, draw, share, False, reference)


RECORDS = [
    record("matmul", matmul, share=3),
    record("gemm", gemm),
    record("top_k", top_k, share=2),
    record("transpose", transpose, share=2),
    record("softmax", along_an_axis()),
    record("local_response_norm", along_an_axis(depth=[0, 1, 2, 9], beta=[0.5, 0.75], alpha=[0.1])),
    record("sum_squares", any_array),
    record("check_numerics", any_array),
    record("axpy", axpy),
    record("weighted_cross_entropy", weighted_cross_entropy),
    record("crop_and_resize", crop_and_resize),
]
