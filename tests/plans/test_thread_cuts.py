"""Plans cut their work for the number of threads, which changes no bit of a result."""

import numpy as np
import pytest
from caffe2.python import core, workspace

import demitasse as dm
from demitasse.jit import program
from demitasse.jit.sizes import example_of
from demitasse.runtime import cache
from tests.formats.onnx.onnx_models import compiled, floats

RNG = np.random.default_rng(0)
ROWS = 300_001
IDS, SCALARS, PAIRS = RNG.integers(0, 20_003, ROWS), floats(ROWS), floats(ROWS, 2)


def adagrad():
    blobs = {"table": floats(20_003, 2), "moment": np.ones((20_003, 2), "f"), "indices": IDS}
    for name, array in (blobs | {"grad": PAIRS, "lr": np.float32([0.1])}).items():
        workspace.FeedBlob(name, array)
    op = core.CreateOperator("SparseAdagrad", [*blobs, "grad", "lr"], ["table", "moment"])
    workspace.RunOperatorOnce(op)
    return workspace.FetchBlobs(["table", "moment"])


def sparse_gradient(indices=IDS):
    options = {"lengths": [ROWS - 1, 1], "sparse_grad": True, "padding_idx": 7}
    out, pullback = dm.vjp(dm.embedding_bag, floats(20_003, 2), indices, "sum", **options)
    grad = pullback(out)["table"]
    return grad.indices, grad.values


def mostly_empty():
    ids = np.where(IDS % 3, IDS * 97, -1)[:60_000]
    options = {"ids": ids, "num_segments": 2_000_000, "ignore_id": -1}
    out, pullback = dm.vjp(dm.segment_reduce, SCALARS[:60_000], "var", **options)
    return [pullback(np.ones_like(out))["data"]]


def convolution(batch, channels, side):
    x, w = floats(batch, channels, side, side), floats(channels, channels, 3, 3)
    return [dm.conv(x, w, padding=1)]


def unsorted(data, reduce, **options):
    return [dm.segment_reduce(data, reduce, **{"ids": IDS, "num_segments": 20_003} | options)]


def max_gradient():
    out, pullback = dm.vjp(dm.segment_reduce, SCALARS.round(), "max", ids=IDS, num_segments=20_003)
    return [pullback(out)["data"]]


#: With the kernel that does the work, and the fewest tasks that it may have for 32 threads.
CALLS = {
    "sum": (lambda: unsorted(SCALARS, "sum"), "scatter_buckets", 16),
    "max": (
        lambda: unsorted(PAIRS, "max", ids=IDS.astype("i4") - 1, ignore_id=-1),
        "scatter_buckets",
        16,
    ),
    "gathered": (
        lambda: unsorted(PAIRS, "mean", indices=IDS[::-1], weights=SCALARS),
        "scatter_buckets",
        16,
    ),
    "halves": (lambda: unsorted(PAIRS.astype("f2"), "mean"), "scatter_buckets", 16),
    "two items": (
        lambda: unsorted(np.stack([PAIRS, -PAIRS]), "min", axis=1),
        "scatter_buckets",
        16,
    ),
    "wide": (
        lambda: unsorted(floats(20_000, 32), "sum", ids=IDS[:20_000] % 999, num_segments=999),
        "scatter_buckets",
        16,
    ),
    "doubles": (
        lambda: unsorted(PAIRS[:, 0] / np.float64(3), "sum", weights=SCALARS / np.float64(7)),
        "scatter_buckets",
        16,
    ),
    "wide and gathered": (
        lambda: unsorted(
            floats(20_003, 16), "sum", indices=IDS[::-1], weights=SCALARS, ignore_id=5
        ),
        "scatter_buckets",
        16,
    ),
    "positions of maxima": (max_gradient, "scatter_buckets", 16),
    "adagrad": (adagrad, "update_rows", 32),
    "sparse gradient": (sparse_gradient, "bound_distinct", 32),
    "three long runs": (lambda: sparse_gradient(IDS % 3 + 6), "bound_distinct", 32),
    "mostly empty": (mostly_empty, "rank_keys", 8),
    "top_k": (lambda: dm.top_k(np.tile(SCALARS.round(1), 8), 100), "select_rows", 32),
    "convolution": (lambda: convolution(1, 64, 28), "convolve_bands", 9),
    "deep convolution": (lambda: convolution(8, 256, 7), "convolve_bands", 16),
    "product": (lambda: [dm.matmul(floats(128, 256), floats(256, 1024))], "multiply", 32),
    "attention": (lambda: [dm.attention(*[floats(4, 512, 16)] * 3, causal=True)], "attend", 64),
}


@pytest.mark.parametrize("name", CALLS)
def test_more_threads_get_more_tasks_and_the_same_bits(name, threads, monkeypatch):
    (call, kernel, least), tasks, launch = CALLS[name], [], program.Program.launch

    def record(self, function, count, *arguments):
        tasks.extend([example_of(count)] * (function.__name__ == kernel))
        return launch(self, function, count, *arguments)

    cache.clear()
    threads(1)
    expected = [x.tobytes() for x in call()]
    monkeypatch.setattr(program.Program, "launch", record)
    for count in 5, 32, 2:
        threads(count)
        assert [x.tobytes() for x in call()] == expected
    assert max(tasks) >= least


def test_many_threads_copy_no_wide_rows(threads, monkeypatch):
    sizes, scratch = [], program.Program.scratch

    def record(self, type, count):
        sizes.append(example_of(count) * type.size)
        return scratch(self, type, count)

    cache.clear()
    threads(64)
    monkeypatch.setattr(program.Program, "scratch", record)
    (out,) = unsorted(floats(20_003, 16), "sum", indices=IDS[::-1])
    assert 0 < sum(sizes) < 4 * out.nbytes + 32 * ROWS


@pytest.mark.parametrize("bad", [-5, 20_003, (1 << 32) + 3])
def test_many_threads_find_the_first_bad_id(bad, threads):
    threads(32)
    ids = IDS.copy()
    ids[[1000, 1100, 200_000]] = bad, bad - 100 if bad < 0 else bad + 100, bad
    with pytest.raises(IndexError, match=rf"ids\[1000\] is {bad},"):
        unsorted(SCALARS, "sum", ids=ids)


def test_a_model_is_planned_again_only_for_another_power_of_two(threads):
    model = compiled("g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    made, results = [], set()
    cache.clear()
    for count in 1, 2, 3, 4, 2:
        threads(count)
        before = cache.counters.plans
        results.add(model.run({"x": floats(900, 64)})["y"].tobytes())
        made.append(cache.counters.plans - before)
    assert (made, len(results)) == ([1, 0, 1, 0, 0], 1)
