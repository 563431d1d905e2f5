"""Kernels that other tests reach only through PyTorch, MPI or a long run. Emulators have none."""

import itertools

import numpy as np
import pytest
from caffe2.python import core, workspace

import demitasse as dm
from demitasse.ir.ragged import Grouping, IndexBounds, Ragged
from demitasse.ir.tables import Tables
from demitasse.kernels.cpu.reducers import LogSumExp
from demitasse.ops.tables import Backward, Keep, Pool
from demitasse.primitives.draw import DrawMask, DrawRows
from demitasse.primitives.segments.shards import Deal, Merge
from demitasse.primitives.segments.sorting import CloseGaps, LastRun, SortIds
from demitasse.runtime.evaluator import CALLS, EVALUATOR
from demitasse.runtime.requests import Request
from tests.formats.onnx.onnx_models import assert_close, compiled, floats


def call(function, *arrays):
    return CALLS.call(function, Request(arrays).describe(arrays), lambda x, *_: function(*x))


def test_many_tables():
    layout, indices = Tables((5, 9), (3, 21)), np.int64([4, 0, 4, 8, 2, 2, 7])
    offsets, weights = np.int64([0, 3, 3, 5, 7]), floats(7)
    flat, grad = floats(layout.starts[-1]), floats(2, 24)
    bags, slopes, total = np.zeros_like(grad), np.zeros_like(weights), np.zeros_like(flat)
    for number, bounds in enumerate(itertools.pairwise(offsets)):
        table, bag = divmod(number, 2)
        width, columns = layout.widths[table], slice(*layout.columns[table : table + 2])
        for i in range(*bounds):
            row = layout.starts[table] + indices[i] * width + np.arange(width)
            bags[bag, columns] += weights[i] * flat[row]
            slopes[i] = grad[bag, columns] @ flat[row]
            total[row] += weights[i] * grad[bag, columns]

    out, *entries = call(Pool(layout, False, flat.dtype, True), flat, indices, offsets, weights)
    assert_close(out, bags)
    (kept,) = call(Keep(layout), flat, *entries[:2])
    found, rows, values, _ = call(Backward(layout, False, True, (0, 1)), grad, *entries, kept, flat)
    assert_close(found, slopes)
    assert rows.tolist() == [0, 4, 2, 7, 8]
    assert_close(values, total[total != 0])
    expected, step = flat - total / 2, Backward(layout, False, False, (0, 1), "sgd")
    call(step, grad, *entries, None, flat, np.float64([0.5, 0, 1]))
    assert_close(flat, expected)


def test_shares_are_dealt_and_merged():
    ids, link = np.random.default_rng(0).integers(0, 99, 20), IndexBounds("indices", 99, None, "")
    deal = Deal(Ragged((20, 3), 0, 1, Grouping("even", 4), (link,)), 3, False)
    totals, rows, lengths, bags, shares = EVALUATOR.apply(deal, [None, None, None, ids])
    assert totals[:, 0].tolist() == np.bincount(ids % 3).tolist()
    assert rows.tolist() == (ids[np.argsort(ids % 3, kind="stable")] // 3).tolist()
    peaks = floats(count := totals[:, 1].sum(), 3)
    merge = Merge(LogSumExp(), 3, peaks.dtype)
    (out,) = EVALUATOR.apply(merge, [shares, lengths, peaks, np.ones_like(peaks)])
    assert_close(out, np.stack([np.logaddexp.reduce(peaks[bags[:count] == n]) for n in range(4)]))


def test_random_numbers_are_those_of_split_mix():
    def mixed(key, number):
        z = (key + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    numbers = np.array([mixed(mixed(7, 0), n) / 2**64 for n in range(90)])
    (mask,) = EVALUATOR.apply(DrawMask((90,), 0.25), [np.array(7, np.int64)])
    assert mask.tolist() == (numbers < 0.25).tolist()
    (rows,) = EVALUATOR.apply(DrawRows(range(5), 9, numbers.dtype, 7, "normal", 1.0), [])
    expected = np.sqrt(-2 * np.log(1 - numbers[::2])) * np.sin(2 * np.pi * numbers[1::2])
    assert_close(rows.ravel(), expected, 1e-12)


def test_runs_of_ids():
    gaps = CloseGaps(IndexBounds("ids", 10**6, None, ""))
    assert EVALUATOR.apply(gaps, [np.int64([900_000, 5, 70, 5])])[0].tolist() == [2, 0, 1, 0]
    assert EVALUATOR.apply(LastRun(), [np.int64([0, 0, 1, 2])])[0] == 2
    with pytest.raises(dm.Error, match=r"ids\[2\] is 2"):
        EVALUATOR.apply(LastRun(), [np.int64([0, 0, 2])])


@pytest.mark.parametrize("segments", [700, 4096, 300_000])
@pytest.mark.parametrize("kind", ["regular", "in turn", "falling runs", "skewed"])
def test_the_sort_of_ids_is_stable(kind, segments):
    rng, places = np.random.default_rng(0), np.arange(40_963)
    ids = {
        "regular": rng.permutation(places % segments),
        "in turn": places % segments,
        "falling runs": (places // 19 % segments)[::-1].copy(),
        "skewed": rng.zipf(1.3, places.size) % segments,
    }[kind]
    ragged = Ragged(ids.shape, 0, 1, Grouping("ids", segments))
    offsets, order = EVALUATOR.apply(SortIds(ragged), [ids])
    assert np.array_equal(order, np.argsort(ids, kind="stable"))
    assert np.array_equal(np.diff(offsets), np.bincount(ids, minlength=segments))


def test_the_sort_of_ids_past_32_bits():
    ids = np.random.default_rng(0).integers(0, 40, 3001) * (2**35 + 12345)
    (ranks,) = EVALUATOR.apply(CloseGaps(IndexBounds("ids", 2**41, None, "")), [ids])
    assert np.array_equal(ranks, np.unique(ids, return_inverse=True)[1])


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_planes_become_pixels(channels, dtype):
    model = compiled("g (x) => (y) { y = Transpose<perm=[0, 2, 1]>(x) }")
    for pixels in 77, 3, 16, 50:
        x = np.arange(2 * channels * pixels).astype(dtype).reshape(2, channels, pixels)
        np.testing.assert_array_equal(model.run({"x": x})["y"], x.transpose(0, 2, 1), strict=True)


def test_running_sums():
    x, model = floats(3, 37), compiled("g (x) => (y) { y = CumSum(x, axis) }", axis=1)
    assert_close(model.run({"x": x})["y"], x.cumsum(1))


def test_the_gradient_of_a_mean_over_images_of_changing_size():
    for size in 3, 4, 5:
        x, grad = floats(1, 2, size, size), floats(1, 2, 1, 1)
        workspace.blobs.update(x=x, y=x.mean((2, 3), keepdims=True), dy=grad)
        workspace.RunOperatorOnce(
            core.CreateOperator("AveragePoolGradient", ["x", "y", "dy"], "dx", global_pooling=1)
        )
        assert_close(workspace.FetchBlob("dx"), np.broadcast_to(grad / size**2, x.shape))


@pytest.mark.parametrize("queries", [1, 19])
def test_attention(queries):
    q, k, v = floats(2, queries, 16), floats(2, 30, 16), floats(2, 30, 9)
    scores = np.exp(q @ k.transpose(0, 2, 1) / 4)
    assert_close(dm.attention(q, k, v), scores / scores.sum(2, keepdims=True) @ v)
