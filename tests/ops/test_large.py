"""Inputs large enough to be cut into pieces, shared among threads and sorted in several passes."""

import sys

import numpy as np
import pytest

import demitasse as dm
from demitasse.jit import compiler
from tests.ops import reference
from tests.support.checks import assert_close, dense, on_any_threads, peak_bytes


def ragged(rng, width, way):
    """A few segments that are many pieces long, among short and empty ones."""
    long = 70_000 if width == 1 else 4_500
    lengths = np.concatenate([rng.integers(0, 30, 150), [long, long // 2 + 3, 2048, 2047, 0, 0]])
    rng.shuffle(lengths)
    data = rng.normal(size=(lengths.sum(), width)).astype(np.float32)
    ids = np.repeat(np.arange(len(lengths)), lengths)
    if way == "lengths":
        return {"data": data, "lengths": lengths}
    if way == "gathered":
        indices = rng.integers(-1, 900, len(data))
        return {"data": data[:900], "lengths": lengths, "indices": indices, "padding_idx": -1}
    if way == "ids":
        ids[rng.random(len(ids)) < 0.01] = -1
        return {"data": data, "ids": rng.permutation(ids), "ignore_id": -1}
    return {"data": data, "ids": ids}


@pytest.mark.parametrize("way", ["lengths", "gathered", "ids", "sorted ids"])
@pytest.mark.parametrize("width", [1, 5, 70])
def test_long_segments(way, width, threads):
    arguments = ragged(np.random.default_rng(width), width, way)
    for reduce in "sum", "mean", "max", "argmin", "logsumexp", "std", "count":
        (got,) = on_any_threads(threads, lambda r=reduce: dm.segment_reduce(**arguments, reduce=r))
        assert_close(got, reference.segment_reduce(**arguments, reduce=reduce))


@pytest.mark.parametrize("way", ["lengths", "ids"])
@pytest.mark.parametrize("width", [1, 5, 70])
def test_softmax_and_top_k_of_long_segments(way, width, threads):
    arguments = ragged(np.random.default_rng(width), width, way)
    for log in False, True:
        (got,) = on_any_threads(threads, lambda log=log: dm.segment_softmax(**arguments, log=log))
        expected = reference.segment_softmax(**arguments, log=log)
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6 if log else 0)
    arguments["data"] = arguments["data"].round(1)  # With many ties.
    for k in 3, 40:
        got = on_any_threads(threads, lambda k=k: dm.segment_top_k(**arguments, k=k))
        for ours, theirs in zip(got, reference.segment_top_k(**arguments, k=k), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("way", ["lengths", "gathered", "ids"])
@pytest.mark.parametrize("width", [1, 70])
@pytest.mark.parametrize("reduce", ["mean", "max", "logsumexp"])
def test_gradients_of_long_segments(way, width, reduce, threads):
    rng = np.random.default_rng(width)
    arguments = ragged(rng, width, way)
    data = arguments.pop("data")
    out, pullback = dm.vjp(dm.segment_reduce, data, reduce, **arguments)
    upstream = rng.normal(size=out.shape).astype(np.float32)
    (got,) = on_any_threads(threads, lambda: pullback(upstream)["data"])

    indices, expected = arguments.get("indices", np.arange(len(data))), np.zeros(data.shape)
    segments = {k: v for k, v in arguments.items() if k in ("lengths", "ids", "ignore_id")}
    for group, grad in zip(reference.members(**segments), upstream, strict=True):
        if len(picked := indices[group][indices[group] >= 0]):
            rows = data[picked].astype(float)
            shares = {
                "mean": np.full(rows.shape, 1 / len(rows)),
                "max": np.arange(len(rows))[:, None] == rows.argmax(0),
                "logsumexp": np.exp(rows - np.logaddexp.reduce(rows, 0)),
            }
            np.add.at(expected, picked, shares[reduce] * grad)
    assert_close(got, expected)
    if way == "gathered":
        pullback = dm.vjp(dm.segment_reduce, data, reduce, sparse_grad=True, **arguments)[1]
        assert_close(
            on_any_threads(threads, lambda: dense(pullback(upstream)["data"]))[0], expected
        )


@pytest.mark.parametrize("segments", [3, 2_000, 150_000, 5_000_000])
@pytest.mark.parametrize("width", [1, 16, 40])
def test_many_unsorted_ids(segments, width, threads):
    rng, rows = np.random.default_rng(segments), 200_000
    segments = min(segments, 8_000_000 // width)
    ids = rng.integers(0, segments, rows)
    data = rng.integers(-9, 10, (rows, width)).astype(np.float32)
    sums, maxima = np.zeros((segments, width), "f"), np.full((segments, width), -99, "f")
    np.add.at(sums, ids, data)
    np.maximum.at(maxima, ids, data)
    for reduce, fill, expected in ("sum", None, sums), ("max", -99, maxima):
        options = {"reduce": reduce, "fill_value": fill, "num_segments": segments}
        (got,) = on_any_threads(threads, lambda o=options: dm.segment_reduce(data, ids=ids, **o))
        np.testing.assert_array_equal(got, expected)


def test_very_many_lengths():
    lengths = np.random.default_rng(0).integers(0, 3, 300_000)
    ids = dm.segment_broadcast(np.arange(len(lengths)), lengths=lengths)
    np.testing.assert_array_equal(ids, np.repeat(np.arange(len(lengths)), lengths))
    np.testing.assert_array_equal(dm.segment_reduce(ids, "count", lengths=lengths), lengths)


def test_very_wide_rows():
    data = np.random.default_rng(0).normal(size=(7, 100_003)).astype(np.float32)
    for segments in {"lengths": [3, 0, 4]}, {"ids": [2, 0, 0, 2, 1, 2, 0]}:
        for reduce in "sum", "max":
            expected = reference.segment_reduce(data, reduce, **segments)
            assert_close(dm.segment_reduce(data, reduce, **segments), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="the file would not be sparse")
@pytest.mark.usefixtures("plain_allocations")
def test_table_of_more_than_2_to_the_31_elements(tmp_path):
    rows, width = (1 << 26) + 10, 64
    table = np.memmap(tmp_path / "table", np.float16, "w+", shape=(rows, width))
    indices = np.array([rows - 1, 3, (1 << 25) + 1, rows - 1], np.int32)
    table[indices[:3]] = np.arange(3 * width).reshape(3, width)
    arguments = {"lengths": [3, 1], "sparse_grad": True}
    out, pullback = dm.vjp(dm.embedding_bag, table, indices, "sum", **arguments)
    np.testing.assert_array_equal(out, [table[indices[:3]].sum(0), table[-1]])
    grad = pullback(np.ones_like(out))["table"]
    assert grad.indices.tolist() == [3, (1 << 25) + 1, rows - 1]
    dm.optim.sgd(table, grad, lr=1)
    assert table[-1, :3].tolist() == [-2, -1, 0]
    flat = table.reshape(-1)
    assert dm.embedding_bag(flat, [[flat.size - 1, 3 * width]], "sum").tolist() == [61 + 63]


@pytest.mark.parametrize("way", ["lengths", "ids"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "logsumexp", "var"])
@pytest.mark.usefixtures("plain_allocations")
def test_gathered_rows_are_never_built(way, reduce):
    rng, rows, width, bags = np.random.default_rng(0), 400_000, 256, 100
    table = rng.random((500, width), np.float32)
    ids = rng.integers(0, bags, rows)
    arguments = {"ids": ids} if way == "ids" else {"lengths": np.bincount(ids)}
    arguments["weights"] = rng.random(rows, np.float32) if reduce in ("sum", "mean") else None
    indices = rng.integers(0, len(table), rows)

    def step():
        out, pullback = dm.vjp(dm.embedding_bag, table, indices, reduce, **arguments)
        pullback(out)

    # The gathered rows would take 1,024 bytes each.
    assert peak_bytes(step) < 48 * rows + 4 * table.nbytes + (4 << 20)


@pytest.mark.usefixtures("plain_allocations")
def test_gradient_of_broadcast_weights_needs_no_copy_of_the_data():
    x = np.ones((100, 100, 64), np.float32)
    out, pullback = dm.vjp(dm.reduce_front, x, num_dims=2, weights=x[:1, :1])
    assert peak_bytes(lambda: pullback(out, wrt=["weights"])) < x.nbytes / 10


def test_training_on_ragged_batches_stops_compiling():
    rng = np.random.default_rng(0)
    table, moment = rng.random((3000, 24), np.float32), np.zeros((3000, 24), np.float32)

    def train(steps):
        for _ in range(steps):
            lengths = rng.integers(0, 40, rng.integers(20, 200))
            indices = rng.integers(0, len(table), lengths.sum())
            arguments = {"lengths": lengths, "sparse_grad": True}
            out, pullback = dm.vjp(dm.embedding_bag, table, indices, "mean", **arguments)
            dm.optim.adagrad(table, pullback(out)["table"], moment, lr=rng.random())
        return compiler.load.cache_info().misses

    assert train(10) == train(60)
