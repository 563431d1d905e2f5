"""Dense operators: large and extreme input, those that take or give lists, and bad input."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import demitasse as dm
from demitasse.runtime import allocator
from tests.ops import reference_dense as reference
from tests.support import guards
from tests.support.checks import assert_close, on_any_threads


@pytest.mark.parametrize(
    "shape", [(300, 1100, 333), (2, 70_000, 3), (1, 3000, 700), (700, 3000, 1), (257, 256, 512)]
)
@pytest.mark.parametrize("layouts", [("end", "end"), ("fortran", "fortran")])
def test_large_products_are_exact_on_any_threads(shape, layouts, threads):
    rng, (m, k, n) = np.random.default_rng(0), shape
    a, b = (rng.integers(-3, 4, size).astype(np.float32) for size in [(m, k), (k, n)])
    (got,) = on_any_threads(threads, lambda: dm.matmul(*map(guards.laid_out, (a, b), layouts)))
    assert_array_equal(got, reference.matmul(a, b))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.parametrize("shape", [(70, 700, 1101), (41, 130, 1024), (9, 5000, 24)])
def test_products_with_few_rows(shape, dtype, each_target):
    """Each task packs its own share of B."""
    rng, (m, k, n) = np.random.default_rng(0), shape
    a, b = (rng.integers(-2, 3, size).astype(dtype) for size in [(2, m, k), (2, k, n)])
    assert_array_equal(dm.matmul(guards.guarded(a), guards.guarded(b)), a.astype("f8") @ b)


@pytest.mark.parametrize("length", [127, 128, 197, 40_001])
def test_softmax_of_long_rows(length, each_target):
    x = np.random.default_rng(0).normal(0, 4, (5, length)).astype(np.float32)
    x[1, ::3], x[2] = -inf, -inf
    exact = np.exp(x.astype(float))
    exact /= np.maximum(exact.sum(1, keepdims=True), 1e-300)
    assert_allclose(dm.softmax(guards.guarded(x)), exact, rtol=5e-6)


def test_a_product_of_millions_of_terms():
    x = np.full(3_000_000, 0.1, np.float32)
    exact = float(x[0]) ** 2 * len(x)
    assert_allclose([dm.matmul(x, x), dm.sum_squares(x)], exact, rtol=1e-5)


def test_dtypes_of_products():
    def dtype(a, b):
        return dm.matmul(np.ones((2, 2), a), np.ones((2, 2), b)).dtype

    assert [dtype("f4", "f8"), dtype("i1", "i1"), dtype("i4", "f4")] == ["f8", "i1", "f8"]
    assert dtype(ml_dtypes.bfloat16, "f2") == np.float32
    assert dm.matmul([[True, False]], [[False, True], [True, True]]).tolist() == [[False, True]]
    assert dm.matmul(np.ones(4096, "f2"), np.ones(4096, "f2")) == 4096


def test_gemm_does_not_read_c_when_beta_is_0():
    assert dm.gemm([[2.0]], [[3.0]], [[nan]], beta=0).tolist() == [[6]]


@pytest.mark.parametrize("axes", [(1, 0, 2), (2, 0, 1), (0, 2, 1), (2, 1, 0)])
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_large_transposes(axes, dtype, each_target):
    x = np.random.default_rng(0).integers(0, 250, (9, 301, 130)).astype(dtype)
    assert_array_equal(dm.transpose(guards.guarded(x), axes), x.transpose(axes))


ROWS = {
    "random": lambda rng, n: rng.normal(size=n),
    "rising": lambda rng, n: np.arange(n),
    "falling": lambda rng, n: -np.arange(n),
    "equal": lambda rng, n: np.zeros(n),
    "special": lambda rng, n: rng.choice([nan, -nan, inf, -inf, 0.0, -0.0, 1], n),
}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(("size", "k"), [(20_011, 1), (20_011, 100), (5000, 5000), (300_000, 300)])
def test_top_k_of_long_rows(kind, size, k, threads):
    x = guards.guarded(ROWS[kind](np.random.default_rng(0), size).astype(np.float32))
    for largest in True, False:
        got = on_any_threads(threads, lambda largest=largest: dm.top_k(x, k, largest=largest))
        assert_array_equal(got[1], reference.top_k(x, k, largest=largest)[1])
        assert got[0].tobytes() == x[got[1]].tobytes()


@pytest.mark.parametrize("dtype", ["i8", "u8", "i4", "u4"])
def test_top_k_of_extreme_integers(dtype):
    info = np.iinfo(dtype)
    x = np.array([info.min, info.max, info.max - 1, info.min + 1] * 500, dtype)
    assert dm.top_k(x, 502)[1].tolist() == [*range(1, 2000, 4), 2, 6]
    assert dm.top_k(x, 2, largest=False)[1].tolist() == [0, 4]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sincos_of_any_angle(dtype, each_target):
    rng = np.random.default_rng(0)
    large = np.frombuffer(rng.bytes(3000 * np.dtype(dtype).itemsize), dtype)
    near_zeros = np.arange(1, 2000) * 521 * (math.pi / 2)
    x = np.concatenate([rng.uniform(-9, 9, 3000), near_zeros, large[np.isfinite(large)]]).astype(
        dtype
    )
    for got, function in zip(dm.sincos(x), (math.sin, math.cos), strict=True):
        expected = np.array([function(angle) for angle in x.tolist()]).astype(dtype)
        assert (np.abs(got - expected) <= 2 * np.spacing(np.abs(expected))).all()
    sines, cosines = dm.sincos(np.array([-0.0, inf, nan], dtype))
    assert (np.signbit(sines[0]), cosines[0]) == (True, 1)
    assert np.isnan([sines[1:], cosines[1:]]).all()


def test_gradient_of_sincos():
    x = np.linspace(-4, 4, 9)
    grad = dm.vjp(dm.sincos, x)[1]((np.full(9, 2.0), np.full(9, 3.0)))["x"]
    assert_allclose(grad, 2 * np.cos(x) - 3 * np.sin(x))


@pytest.mark.parametrize("count", [1, 3, 20])
def test_add_n(count):
    arrays = [np.full((2, 19), 2048 if i == 0 else 1, np.float16) for i in range(count)]
    out, pullback = dm.vjp(dm.add_n, [*arrays, arrays[0].astype(np.int8) * 0])
    assert (out == np.float16(2047 + count)).all()
    *grads, of_integers = pullback(out)["arrays"]
    assert of_integers is None
    assert_array_equal(grads, [out] * count)


def test_cross_entropy_of_extreme_logits():
    logits, targets = np.float32([1e4, -1e4, inf, -inf, inf, 30]), np.float32([0, 1, 1, 0, 0, 1])
    out, pullback = dm.vjp(dm.weighted_cross_entropy, logits, targets, 2)
    assert_allclose(out, [1e4, 2e4, 0, 0, inf, 2 * math.exp(-30)], rtol=1e-6)
    grad = pullback(np.ones_like(out), ["logits"])["logits"]
    assert_allclose(grad, [1, -2, 0, 0, 1, -2 * math.exp(-30)], rtol=1e-6)


@pytest.mark.parametrize(("bits", "narrow"), [(8, False), (4, True), (2, False)])
def test_fake_quantize(bits, narrow):
    rng = np.random.default_rng(0)
    x, low, high = rng.normal(size=(50, 3)) * 2, np.array([-1.3, 0.5, -3]), np.array([2.1, 2, -1])
    steps = 2**bits - 1 - narrow
    step = (high - low) / steps
    bottom = -np.clip(np.floor(-low / step + 0.5), 0, steps) * step
    clipped = np.clip(x, bottom, bottom + steps * step)
    out, pullback = dm.vjp(dm.fake_quantize, x, low, high, bits=bits, narrow_range=narrow)
    assert_close(out, bottom + step * np.floor((clipped - bottom) / step + 0.5))
    assert (dm.fake_quantize(0 * x, low, high, bits=bits, narrow_range=narrow) == 0).all()
    grads = pullback(upstream := rng.normal(size=x.shape))
    assert_close(grads["x"], upstream * (x == clipped))
    assert_close(grads["low"], (upstream * (x < clipped)).sum(0))
    assert_close(grads["high"], (upstream * (x > clipped)).sum(0))


def test_partition_and_its_gradient():
    rng = np.random.default_rng(0)
    data, labels = rng.normal(size=(5, 8, 3)), rng.choice([0, 1, 3], (5, 8))
    parts, pullback = dm.vjp(dm.dynamic_partition, data, labels, 5)
    assert [part.tolist() for part in parts] == [data[labels == q].tolist() for q in range(5)]
    assert_array_equal(pullback([2 * part for part in parts])["data"], 2 * data)
    assert dm.infer(dm.dynamic_partition, data, labels, 2).outputs == [dm.Spec((None, 3), "f8")] * 2


def test_stitch_and_its_gradient():
    indices, data = (
        [4, [[1, 0]], [1]],
        [np.ones(2), np.full((1, 2, 2), 2, "f"), np.full((1, 2), 3.0)],
    )
    out, pullback = dm.vjp(dm.dynamic_stitch, indices, data)
    assert out[:, 0].tolist() == [2, 3, 0, 0, 1]
    grads = pullback(np.arange(10.0).reshape(5, 2))["data"]
    assert [grad.tolist() for grad in grads] == [[8, 9], [[[0, 0], [0, 1]]], [[2, 3]]]
    assert grads[1].dtype == np.float32
    assert dm.dynamic_stitch([[]], [np.ones((0, 2))]).shape == (0, 2)


@pytest.mark.parametrize("threshold", [0, 0.25, 0.5, 1])
def test_non_max_suppression(threshold, each_target):
    rng = np.random.default_rng(0)
    boxes, scores = rng.integers(0, 12, (400, 4)).astype(np.float32), rng.integers(0, 50, 400)
    expected = reference.non_max_suppression(boxes, scores, threshold)
    assert dm.non_max_suppression(boxes, scores, iou_threshold=threshold).tolist() == expected
    assert (
        dm.non_max_suppression(boxes, scores, 9, iou_threshold=threshold).tolist() == expected[:9]
    )
    assert dm.non_max_suppression(boxes[:0], scores[:0]).shape == (0,)


def test_crops_reach_the_last_pixel_and_no_further():
    image = np.arange(12.0).reshape(1, 3, 4, 1)
    boxes = [[0, 0, 1, 1], [1, 1, 0, 0], [nan, 0, 1, 1], [0, 0, 1, 1e300]]
    crops = dm.crop_and_resize(image, boxes, [0] * 4, (3, 4), fill_value=-1)
    assert_allclose(crops[:2], [image[0], image[0, ::-1, ::-1]], atol=1e-12)
    assert (crops[2] == -1).all()
    assert crops[3, 1, :, 0].tolist() == [4, -1, -1, -1]


def test_crops_on_exact_pixels():
    for height in range(2, 40):
        column = np.arange(height, dtype=np.uint8).reshape(1, -1, 1, 1)
        halves = dm.crop_and_resize(
            column, [[0, 0, 1, 1]], [0], (2 * height - 1, 1), mode="nearest"
        )
        assert_array_equal(halves.ravel(), np.repeat(column, 2)[1:], strict=True)
        spoilt = np.where(column % 2, column, inf)
        assert_array_equal(dm.crop_and_resize(spoilt, [[0, 0, 1, 1]], [0], (height, 1)), spoilt)
    ramp = np.arange(25.0).reshape(1, 5, 5, 1)
    boxes = np.array([[0.25, 0.25, 0.75, 0.75], [0, 0, 1, 1]])
    out, pullback = dm.vjp(dm.crop_and_resize, ramp, boxes, [0, 0], 2)
    assert pullback(np.ones_like(out))["boxes"].tolist() == [[40, 8, 40, 8]] * 2


def test_infer_allocates_nothing():
    rows, boxes = dm.Spec(10**10, "int64"), dm.Spec((10**10, 4), "float32")
    assert dm.infer(dm.dynamic_stitch, [rows], [boxes]).outputs == [dm.Spec((None, 4), "float32")]
    found = dm.infer(dm.crop_and_resize, np.ones((1, 2, 2, 3)), boxes, rows, 5)
    assert (found.outputs[0].shape, found.param_bytes) == ((10**10, 5, 5, 3), 0)


X = np.ones((2, 3))
BAD = [
    (dm.matmul, (X, X), {}, "sizes 3 and 2"),
    (dm.matmul, (X, 1.0), {}, "b has shape ()"),
    (dm.matmul, (np.ones((2, 1, 1)), np.ones((3, 1, 1))), {}, "must broadcast"),
    (dm.gemm, (X, X[0]), {}, "b has shape (3,), but must be 2-D"),
    (dm.gemm, (X, X, X), {"trans_b": True}, "c has shape (2, 3)"),
    (dm.top_k, (X, 4), {}, "k is 4, but axis 1 of x has size 3"),
    (dm.top_k, (X, 1), {"axis": 2}, "axis is 2"),
    (dm.transpose, (X, (0, 0)), {}, "must name each of the 2 axes"),
    (dm.transpose, (X, 1), {}, "axes is 1"),
    (dm.softmax, (X, -3), {}, "axis is -3, but x has 2 axes"),
    (dm.axpy, (1, X, X.T), {}, "y has shape (3, 2)"),
    (dm.add_n, ([],), {}, "arrays is empty"),
    (dm.add_n, ([X, X[0]],), {}, "arrays[1] has shape (3,)"),
    (
        dm.check_numerics,
        ([[1, 2], [-inf, nan]], "in {loss}"),
        {},
        "x[1, 0] is -inf, but must be fin",
    ),
    (dm.check_numerics, (np.float16(nan), "%s {}"), {}, "x is nan, but must be finite: %s {}"),
    (dm.fake_quantize, (X, 1, 1), {}, "high must be above low"),
    (dm.fake_quantize, (X, 0, 1), {"bits": 1}, "bits is 1"),
    (dm.local_response_norm, (X, -1), {}, "depth is -1"),
    (dm.dynamic_partition, (X, [0, 2], 2), {}, "partitions[1] is 2, but num_partitions is 2"),
    (dm.dynamic_partition, (X, [0], 2), {}, "must start with that of partitions"),
    (dm.dynamic_stitch, ([[0, -1]], [X]), {}, "indices[0][1] is -1"),
    (dm.dynamic_stitch, ([[0, 2**50]], [X]), {}, "too large for memory"),
    (dm.dynamic_stitch, ([0, 1], [X, X.T]), {}, "data[1] has slices of shape (3, 2)"),
    (dm.non_max_suppression, (X, [1, 2]), {}, "boxes has shape (2, 3)"),
    (dm.non_max_suppression, ([[0] * 4], [1]), {"iou_threshold": 2}, "iou_threshold is 2"),
    (dm.crop_and_resize, (X[None, ..., None], [[0] * 4], [1], 2), {}, "box_indices[0] is 1"),
    (dm.crop_and_resize, (X[None, ..., None], [[0] * 4], [0], 0), {}, "crop_size is 0"),
    (dm.crop_and_resize, (X[None, ..., None], [[0] * 4], [0], 2**38), {}, "must be at most"),
]


@pytest.mark.parametrize(("op", "args", "kwargs", "text"), BAD, ids=[case[3] for case in BAD])
def test_bad_input(op, args, kwargs, text):
    with pytest.raises(dm.Error) as caught:
        op(*args, **kwargs)
    assert str(caught.value).startswith(f"{op.__name__}: ")
    assert text in str(caught.value)


def test_a_deep_product_whose_result_outgrows_the_cache(threads):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(1100, 4500), (4500, 500)])
    for count in 1, 3:
        threads(count)
        np.testing.assert_array_equal(dm.matmul(a, b), a @ b)


def attention_by_rows(query, key, value, mask, causal):
    """A pullback for each 100 queries, which are too few for blocks."""
    queries, rows = query.shape[-2], []
    for first in range(0, queries, 100):
        part = slice(first, first + 100)
        seen = np.arange(key.shape[-2]) <= np.arange(queries)[part, None] + key.shape[-2] - queries
        own = np.broadcast_to(mask, (queries, key.shape[-2]))[part]
        own = np.where(seen | (not causal), own, -np.inf)
        rows.append(dm.vjp(dm.attention, query[..., part, :], key, value, own)[1])
    return rows


@pytest.mark.parametrize(("causal", "mask_rows"), [(False, 0), (True, 1)])
def test_the_gradient_of_attention_in_blocks(causal, mask_rows):
    rng = np.random.default_rng(0)
    for queries in 256, 300, 517, 640:
        shapes = (2, 4, queries, 5), (2, 2, 650, 5), (1, 2, 650, 3), (mask_rows or queries, 650)
        arrays = [rng.standard_normal(shape) for shape in shapes]
        out, pullback = dm.vjp(dm.attention, *arrays, causal=causal)
        found, rows = pullback(out), enumerate(attention_by_rows(*arrays, causal))
        parts = [pull(out[..., 100 * n : 100 * n + 100, :]) for n, pull in rows]
        joined = {n: np.concatenate([x[n] for x in parts], -2) for n in ("query", "mask")}
        expected = joined | {n: sum(x[n] for x in parts) for n in ("key", "value")}
        expected["mask"] = expected["mask"].sum(0, keepdims=True) if mask_rows else joined["mask"]
        for name, grad in expected.items():
            np.testing.assert_allclose(found[name], grad, atol=1e-10, strict=True)


def test_the_gradient_of_attention_holds_few_scores(plain_allocations):
    x = np.random.default_rng(0).standard_normal((4000, 8), np.float32)
    out, pullback = dm.vjp(dm.attention, x, x, x, causal=True)
    allocator.machines.clear(), allocator.shared.idle.clear()
    tracemalloc.start()
    pullback(out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 4000 * 4 / 2
