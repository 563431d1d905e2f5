"""How much faster calls would be on 16 and 64 cores. It is simulated, and leaves bandwidth aside.

The simulation for this machine's own cores stands beside what they really give.
"""

import re
import statistics
import time

import numpy as np

import demitasse as dm
from benchmarks import models, serving, tasks

CORES = 16, 64


def _floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _ids(bound, count):
    return np.random.default_rng(1).integers(0, bound, count)


def _call(op, *arguments, **options):
    return lambda: op(*arguments, **options)


def _gradient(op, *arguments, **options):
    out, pullback = dm.vjp(op, *arguments, **options)
    return lambda: pullback(out)


def _convolution(batch, channels, side, how=_call):
    x, w = _floats(batch, side, side, channels), _floats(channels, channels, 3, 3)
    return how(dm.conv, x, w, padding=1, layout="channels_last", weight_layout="OIK")


def _unsorted(how, op, rows, width, *arguments):
    data = _floats(rows, width) if width > 1 else _floats(rows)
    return how(op, data, *arguments, ids=_ids(rows // 20, rows), num_segments=rows // 20)


def _bags(how, **options):
    table, lengths = _floats(10**6, 64), np.full(4096, 40)
    return how(dm.embedding_bag, table, _ids(10**6, 4096 * 40), "sum", lengths=lengths, **options)


def _sparse_adagrad():
    from demitasse.caffe2 import install

    install()
    from caffe2.python import core, workspace

    blobs = {"table": _floats(10**6, 64), "moment": np.ones((10**6, 64), "f")}
    blobs |= {"indices": _ids(10**6, 164_000), "grad": _floats(164_000, 64), "lr": _floats(1)}
    for name, array in blobs.items():
        workspace.FeedBlob(name, array)
    (net := core.Net("update")).SparseAdagrad([*blobs], ["table", "moment"])
    workspace.CreateNet(net)
    return _call(workspace.RunNet, net.Name())


def _model(suite, case):
    from benchmarks.models import with_demitasse as image_ways
    from benchmarks.serving import with_demitasse as served_ways

    ways = (image_ways if suite is models else served_ways).ways(suite.prepare(case))
    return _call(ways["run"], 0)


CASES = {
    "Unsorted sum of 4M scalars": lambda: _unsorted(_call, dm.segment_reduce, 4 << 20, 1, "sum"),
    "Unsorted sum, 500K rows of 16": lambda: _unsorted(
        _call, dm.segment_reduce, 500_000, 16, "sum"
    ),
    "Unsorted max, 200K rows of 128": lambda: _unsorted(
        _call, dm.segment_reduce, 200_000, 128, "max"
    ),
    "Unsorted softmax, 500K rows of 8": lambda: _unsorted(_call, dm.segment_softmax, 500_000, 8),
    "Bag sums, 164,000 indices of 64": lambda: _bags(_call),
    "Their sparse gradient": lambda: _bags(_gradient, sparse_grad=True),
    "Caffe2 `SparseAdagrad` of as many": _sparse_adagrad,
    "3x3 convolution, 64 channels at 56 px": lambda: _convolution(1, 64, 56),
    "3x3 convolution, 128 channels at 28 px": lambda: _convolution(1, 128, 28),
    "3x3 convolution, 256 channels at 14 px": lambda: _convolution(1, 256, 14),
    "3x3 convolution, 512 channels at 7 px, batch 32": lambda: _convolution(32, 512, 7),
    "Gradients of a convolution, batch 8": lambda: _convolution(8, 128, 28, _gradient),
    "Depthwise convolution, batch 8": lambda: _call(
        dm.depthwise_conv, _floats(8, 144, 56, 56), _floats(144, 1, 3, 3), padding=1
    ),
    "Max pool, batch 8": lambda: _call(dm.max_pool, _floats(8, 64, 112, 112), 3, stride=2),
    "Product, 128 x 768 x 3072": lambda: _call(dm.matmul, _floats(128, 768), _floats(768, 3072)),
    "Product, 1024 cubed": lambda: _call(dm.matmul, *[_floats(1024, 1024)] * 2),
    "Attention, 8 heads of 512": lambda: _call(dm.attention, *[_floats(8, 512, 64)] * 3),
    "Layer norm, 4096 x 768": lambda: _call(dm.layer_norm, _floats(4096, 768)),
    "`top_k` of 4M": lambda: _call(dm.top_k, _floats(4 << 20), 100),
    "ResNet-50": lambda: _model(models, models.Case("ResNet-50", 1)),
    "MiniLM, 64 tokens": lambda: _model(serving, serving.Case("MiniLM", False)),
}


def seconds_on(threads, call, repeats):
    before, times = dm.get_num_threads(), []
    dm.set_num_threads(threads)
    for _ in range(2 + repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    dm.set_num_threads(before)
    return statistics.median(times[2:])


def report(only=""):
    own = dm.get_num_threads()
    heads = [f"{own} cores: measured", f"{own}: simulated", *[f"{n}: simulated" for n in CORES]]
    print(f"| Call | ms on one core | {' | '.join(heads)} |\n|---|{'--:|' * (len(heads) + 1)}")
    for name, make in CASES.items():
        if not re.search(only, name):
            continue
        call, rounds = make(), []
        for _ in range(3):  # In turn, as the machine's speed drifts.
            times = [seconds_on(1, call, 7), seconds_on(own, call, 7)]
            times += [tasks.trace(call, cores, 7).finish(cores) for cores in (own, *CORES)]
            rounds.append([times[0] * 1e3, *[times[0] / each for each in times[1:]]])
        alone, *gains = np.median(rounds, axis=0)
        print(f"| {name} | {alone:.1f} | {' | '.join(f'{x:.1f}x' for x in gains)} |", flush=True)
