"""SIGINT at a random moment. It must come through, soon, and leave later calls right."""

import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from caffe2.python import core

import demitasse as dm
from demitasse.caffe2.runtime.workspaces import Workspace
from stress import workload
from tests.formats.onnx.onnx_models import compiled
from tests.ops.records import pick

#: In seconds of the process's own work, so that a busy machine cannot fail it.
PROMPT = 1.0
_HEEDED, _dropped = ("call", "c_return"), []


def _press(*unused):
    signal.raise_signal(signal.SIGINT)


signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
signal.signal(signal.SIGALRM, _press)
# Python itself drops an exception that is raised within a finaliser.
sys.unraisablehook = lambda event: _dropped.append(event.exc_type)


def _after_seconds(call, delay):
    """Repeat a call until the signal stops it, and give how long it went on after the signal."""
    start, work = time.perf_counter(), time.process_time()
    _dropped.clear()
    try:
        signal.setitimer(signal.ITIMER_REAL, delay + 1e-6)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            call()
        time.sleep(0.01)
        assert _dropped == [KeyboardInterrupt], "the interrupt was lost"
    except KeyboardInterrupt:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    seconds = time.perf_counter() - start
    return (seconds - delay) * min((time.process_time() - work) / seconds, 1)


def _moments(call):
    """Python heeds signals as functions start and as C functions return. Count those."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    call()
    sys.setprofile(None)
    return sum(map(events.count, _HEEDED))


def _at_moment(call, count):
    def watch(frame, event, argument):
        nonlocal count
        if event in _HEEDED and (count := count - 1) == 0:
            _press()

    _dropped.clear()
    try:
        sys.setprofile(watch)
        while count > 0:
            call()
        assert _dropped == [KeyboardInterrupt], "the interrupt was lost"
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)


# Each takes many seconds, in little memory.


def _bags():
    table, indices = np.ones((100, 4096), np.float32), np.zeros((1000, 10_000), np.int32)
    return partial(dm.embedding_bag, table, indices, "logsumexp")


def _product():
    a = np.ones((7000, 7000), np.float32)
    return partial(dm.matmul, a, a)


def _pool():
    return partial(dm.lp_pool, np.ones((1, 16, 400, 400), np.float32), 100, stride=1, p=3)


def _convolution():
    x, weight = np.ones((8, 64, 200, 200), np.float32), np.ones((64, 64, 15, 15), np.float32)
    return partial(dm.conv_transpose, x, weight)


def _model():
    layers = " ".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(400))
    model = compiled(f"g (float[] x0) => (float[] x400) {{ {layers} }}", w=np.eye(512, dtype="f"))
    return partial(model.run, {"x0": np.ones((4096, 512), np.float32)})


def _net():
    place, net = Workspace(), core.Net("branches")
    place.feed_blob("a", np.ones((2000, 2000), np.float32))
    for number in range(60):
        net.MatMul(["a", "a"], f"y{number % 2}")
    net.Proto().type = "dag"
    return place.create_net(net).run


LONG = [_bags, _product, _pool, _convolution, _model, _net]


def _update(rng):
    """A step in place is made wholly or not at all."""
    param, grad = np.zeros((2, 1 << 22), np.float32)
    _after_seconds(partial(dm.optim.sgd, param, grad + 1, lr=1), rng.uniform(0, 0.05))
    assert param.min() == param.max(), "an update was left half done"


def trial(rng, log):
    dm.set_num_threads(pick(rng, [1, 2]))
    jobs = workload.jobs(rng)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DEMITASSE_CACHE_DIR"] = folder
        log.doing("interrupting compiles")
        for _ in range(20):
            _after_seconds(pick(rng, jobs), rng.uniform(0, 0.1))
            log.count("in compiles")
        log.doing("interrupting short calls")
        for job in jobs:
            job()
            for count in rng.integers(1, _moments(job), 100).tolist():
                _at_moment(job, count)
                log.count("in short calls")
            job()
        _update(rng)
        for make in rng.permutation(LONG)[:3]:
            log.doing(f"interrupting {make.__name__}")
            late = _after_seconds(make(), rng.uniform(0.5, 1))
            assert late < PROMPT, f"{make.__name__} went on for {late:.1f} s"
            log.count("in long calls")
        log.doing("new kernels on another thread, which hang if a lock was left held")
        with ThreadPoolExecutor(1) as other:
            list(other.map(lambda job: job(), jobs + workload.jobs(rng)[:1]))
