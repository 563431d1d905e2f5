"""Streams of ragged calls that never repeat a size need few graphs, plans and kernels."""

from functools import partial

import numpy as np
import pytest

import demitasse as dm
from demitasse.jit import compiler
from demitasse.runtime import cache, counters

ROWS, WARM_UP = 50_000, 10


def ones(*shape):
    return np.ones(shape, np.float32)


def with_gradient(op, *args, **kwargs):
    out, pullback = dm.vjp(op, *args, **kwargs)
    return pullback(out)


def molecules(rng):
    """The numbers of nodes and edges."""
    return rng.integers(700, 1300), rng.integers(1400, 2600)


def sampled(rng):
    return int(10 ** rng.uniform(4, 5)), rng.integers(70_000, 130_000)


def bags(reduce, rng, **options):
    lengths = rng.integers(0, 40, rng.integers(64, 1000))
    indices = rng.integers(ROWS, size=lengths.sum())
    return with_gradient(
        dm.embedding_bag, ones(ROWS, 64), indices, reduce, lengths=lengths, **options
    )


def scatter(graph, width, rng, gathers=False):
    nodes, edges = graph(rng)
    sources, ids = rng.integers(nodes, size=(2, edges))
    data, more = (ones(nodes, width), {"indices": sources}) if gathers else (ones(edges, width), {})
    with_gradient(dm.segment_reduce, data, ids=ids, num_segments=nodes, **more)


def softmax(heads, rng):
    nodes, edges = molecules(rng)
    with_gradient(dm.segment_softmax, ones(edges, heads), ids=rng.integers(nodes, size=edges))


def sparse_step(rng):
    grad = bags("sum", rng, sparse_grad=True)["table"]
    dm.optim.adagrad(ones(ROWS, 64), grad, ones(ROWS, 64), lr=rng.uniform(0.1, 1))


def best(rng):
    dm.top_k(ones(rng.integers(20, 200), rng.integers(500, 5000)), rng.integers(2, 100))


def parted(rng):
    rows = rng.integers(2000, 10_000)
    labels = rng.integers(3, size=rows)
    places = dm.dynamic_partition(np.arange(rows), labels, 3)
    dm.dynamic_stitch(places, dm.dynamic_partition(ones(rows, 8), labels, 3))


def boxes(rng):
    corners = rng.random((rng.integers(2000, 3000), 4), np.float32)
    kept = dm.non_max_suppression(corners, rng.random(len(corners)), rng.integers(600, 900))
    images = ones(2, *rng.integers(8, 64, 2), 8)
    dm.crop_and_resize(images, corners[kept], np.zeros(len(kept), int), 4)


def quantized(rng):
    nodes, edges = molecules(rng)
    table, (indices, ids) = (
        dm.quantize_rows(ones(nodes, 32), 4),
        rng.integers(nodes, size=(2, edges)),
    )
    dm.embedding_bag(table, indices, "sum", segments=dm.Segments.from_ids(ids))


#: For each: a call, and the most graphs, plans and kernels that it may need. Some of the
#: graphs and plans are those of the first call, which is traced for its own sizes.
STREAMS = {
    "bags": (partial(bags, "sum"), 8, 12, 14),
    "means of bags, sparse": (partial(bags, "mean", sparse_grad=True), 12, 22, 15),
    "molecules, 32 wide": (partial(scatter, molecules, 32), 6, 6, 8),
    "molecules, 128 wide": (partial(scatter, molecules, 128), 6, 6, 8),
    "molecules, gathered": (partial(scatter, molecules, 64, gathers=True), 6, 6, 8),
    "sampled graph": (partial(scatter, sampled, 32), 8, 8, 11),
    "sampled graph, gathered": (partial(scatter, sampled, 32, gathers=True), 8, 8, 11),
    "softmax, 1 head": (partial(softmax, 1), 8, 15, 11),
    "softmax, 8 heads": (partial(softmax, 8), 10, 17, 12),
    "sparse step": (sparse_step, 14, 21, 16),
    "top k": (best, 2, 2, 1),
    "partitions": (parted, 14, 34, 15),
    "boxes": (boxes, 10, 23, 10),
    "quantized": (quantized, 9, 9, 9),
}


@pytest.mark.parametrize("name", STREAMS)
def test_nothing_is_made_after_a_warm_up(name, monkeypatch, plain_allocations):
    (call, *most), rng, load, kernels = (
        STREAMS[name],
        np.random.default_rng(0),
        compiler.load,
        set(),
    )
    monkeypatch.setattr(compiler, "load", lambda kernel: kernels.add(kernel) or load(kernel))

    def made(calls):
        for _ in range(calls):
            call(rng)
        return np.array([counters.traces, counters.plans, len(kernels), counters.leaks])

    cache.clear()
    before = made(0)
    warm = made(WARM_UP) - before
    assert (made(40) - before).tolist() == warm.tolist()
    assert (warm <= [*most, 0]).all(), warm


def test_a_fault_names_the_sizes_of_its_own_call():
    cache.clear()
    for rows, words in (5, "5 rows"), (9, "9 rows"), (14, "14 rows"), (1, "1 row"):
        with pytest.raises(IndexError, match=f"is {rows}, but table has {words}$"):
            dm.embedding_bag(ones(rows, 8), [0, rows], "sum", lengths=[2])
        there = "are" if rows > 1 else "is"
        with pytest.raises(IndexError, match=f"is {rows}, but there {there} {rows} segments?$"):
            dm.segment_reduce(ones(2, 8), ids=[0, rows], num_segments=rows)
