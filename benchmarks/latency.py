"""The fixed costs: import, first use, and a call on tiny input. Each start is a new process."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit

import numpy as np

import demitasse as dm

_SETUP = """
import numpy as np
x, table = np.ones(6, "f"), np.ones((6, 64), "f")
lengths, ids, indices = np.array([2, 3, 1]), np.array([0, 2, 1, 1, 0, 2]), np.arange(6)
"""
_CALLS = {
    "sum by lengths": "dm.segment_reduce(x, lengths=lengths)",
    "max by ids": "dm.segment_reduce(table, 'max', ids=ids, num_segments=3)",
    "weighted bag": "dm.embedding_bag(table, indices, 'sum', lengths=lengths, weights=x)",
    "softmax": "dm.segment_softmax(table, lengths=lengths)",
}


def _in_new_process(before, statement, cache):
    clock = "from time import perf_counter as now; start = now()"
    program = "\n".join([before, clock, statement, "print(now() - start)"])
    environment = os.environ | {"DEMITASSE_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def report():
    before = _SETUP + "import demitasse as dm"
    imports = [_in_new_process("import numpy", "import demitasse", "") for _ in range(7)]
    print(f"\nimport demitasse, after NumPy: {statistics.median(imports) * 1e3:.0f} ms\n")
    print("| Call | Warm | First, empty cache | First, from the cache |\n|---|--:|--:|--:|")
    names = {"dm": dm, "np": np}
    exec(_SETUP, names)
    for name, call in _CALLS.items():
        cold, cached = [], []
        for _ in range(5):
            with tempfile.TemporaryDirectory() as cache:
                cold.append(_in_new_process(before, call, cache))
                cached.append(_in_new_process(before, call, cache))
        warm = statistics.median(timeit.repeat(call, globals=names, number=2000, repeat=15)) / 2000
        firsts = " | ".join(f"{statistics.median(times) * 1e3:.0f} ms" for times in (cold, cached))
        print(f"| {name} | {warm * 1e6:.1f} µs | {firsts} |")
