"""Time and memory at ten times the usual size, which should be ten times as much."""

import statistics
import time
import tracemalloc

import numpy as np

import demitasse as dm
from demitasse.runtime import allocator


def _calls(times):
    """Even the usual sizes are beyond the caches, which would otherwise favour them."""
    rng, rows = np.random.default_rng(0), 400_000 * times
    data = rng.random((rows, 32), np.float32)
    ids, lengths = rng.integers(0, rows // 20, rows), np.full(rows // 20, 20)
    indices = rng.integers(0, rows, rows)
    images = data[: 15 * times * 25_088].reshape(-1, 64, 112, 112)
    weight, square = data[:1152].reshape(64, 64, 3, 3), data[:2048].reshape(256, 256)

    def gradient(op, *arguments, **options):
        out, pullback = dm.vjp(op, *arguments, **options)
        return pullback(out)

    yield "bag sum", lambda: dm.embedding_bag(data, indices, "sum", lengths=lengths)
    yield (
        "sparse gradient",
        lambda: gradient(
            dm.embedding_bag, data, indices, "mean", lengths=lengths, sparse_grad=True
        ),
    )
    yield "unsorted max", lambda: dm.segment_reduce(data, "max", ids=ids)
    yield "one huge segment", lambda: dm.segment_reduce(data, "logsumexp", lengths=[rows])
    yield "softmax and gradient", lambda: gradient(dm.segment_softmax, data, ids=ids)
    yield "top_k of one line", lambda: dm.top_k(data.reshape(-1), 100)
    yield "matmul", lambda: dm.matmul(data.reshape(-1, 256), square)
    yield "conv and gradients", lambda: gradient(dm.conv, images, weight, padding=1)
    yield "max_pool and gradient", lambda: gradient(dm.max_pool, images, 3, stride=2)


def _measure(call):
    call()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    allocator.machines.clear(), allocator.shared.idle.clear()  # So that scratch counts too.
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(times), peak


def report():
    usual, large = ({name: _measure(call) for name, call in _calls(times)} for times in (1, 10))
    print("\n| Work | Usual time | Time at 10x | Memory at 10x |\n|---|--:|--:|--:|")
    for name, (seconds, peak) in usual.items():
        growth = f"{large[name][0] / seconds:.1f}x | {large[name][1] / peak:.1f}x"
        print(f"| {name} | {seconds * 1e3:.1f} ms | {growth} |")
