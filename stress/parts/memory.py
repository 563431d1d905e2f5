"""Calls whose shapes keep changing. Once their plans are made, memory must stay level."""

import gc
import resource
import sys

import numpy as np
from caffe2.python import core

import demitasse as dm
from demitasse.caffe2.runtime.workspaces import Workspace
from stress.workload import small
from tests.formats.onnx.onnx_models import compiled

CALLS, ROUNDS = 100_000, 10
#: Over the last 70% of the calls. It is under 64 bytes and 0.05 objects a call.
MOST_BYTES, MOST_OBJECTS = 4 << 20, 3000
_ROWS = 3000


def _calls(rng):
    """Functions of two sizes, which give a result and what it must be; and their shares."""
    x, w, ids = small(rng, _ROWS, 8), small(rng, 8, 8), rng.integers(0, 50, _ROWS)
    sums, product = x.cumsum(0), x @ w
    model = compiled("g (float[N,8] x) => (float[] y) { y = MatMul(x, w) }", w=w)
    place, net = Workspace(), core.Net("bags")
    for name in "x", "indices", "lengths":
        place.feed_blob(name, x)
    net.SparseLengthsSum(["x", "indices", "lengths"], "y")
    bags = place.create_net(net)

    def lengths(n, m):
        return dm.segment_reduce(x[:n], lengths=[n] + [0] * m)[0], sums[n - 1]

    def unsorted(n, m):
        return dm.segment_reduce(x[:n], ids=ids[:n], num_segments=50 + m).sum(0), sums[n - 1]

    def gradient(n, m):
        out, pullback = dm.vjp(dm.embedding_bag, x[: 50 + m], ids[:n], "sum", lengths=[n])
        return pullback(np.ones_like(out))["table"].sum(), 8 * n

    def refused(n, m):
        try:
            return dm.segment_reduce(x[:n], lengths=[n + 1] * m), None
        except ValueError as error:
            return f"add up to {(n + 1) * m}" in str(error), True

    def matrices(n, m):
        return dm.matmul(x[:n], w)[-1], product[n - 1]

    def pool(n, m):
        return dm.max_pool(x[None, : n + 1], 2, stride=1, layout="NWC")[0, -1], x[
            n - 1 : n + 1
        ].max(0)

    def run_model(n, m):
        return model.run({"x": x[:n]})["y"][-1], product[n - 1]

    def run_net(n, m):
        place.feed_blob("indices", np.arange(n))
        place.feed_blob("lengths", np.int32([n] + [0] * m))
        bags.run()
        return place.fetch_blob("y")[0], sums[n - 1]

    shares = {lengths: 12, unsorted: 3, refused: 3, run_net: 6, gradient: 1}
    shares |= {matrices: 1, pool: 1, run_model: 1}
    return [call for call, share in shares.items() for _ in range(share)]


def _held():
    """The most memory that the process has had, and the objects that it has now."""
    gc.collect()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024), len(gc.get_objects())


def trial(rng, log):
    calls, held = _calls(rng), []
    for done in range(ROUNDS):
        log.doing(f"after {done * CALLS // ROUNDS:,} calls; (bytes, objects) were {held}")
        for which, n, m in rng.integers([0, 1, 1], [len(calls), _ROWS, 40], (CALLS // ROUNDS, 3)):
            got, expected = calls[which](int(n), int(m))
            assert np.array_equal(got, expected), f"{calls[which].__name__}({n}, {m})"
        held.append(_held())
    grown, objects = np.subtract(held[-1], held[2]).tolist()
    assert grown < MOST_BYTES and objects < MOST_OBJECTS, f"{grown} bytes, {objects} objects more"
    log.count("calls", CALLS)
    log.count("KiB of growth", grown >> 10)
