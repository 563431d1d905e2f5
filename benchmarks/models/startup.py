"""From the start of a process to a model's first result, and the peak of its memory. Needs Linux.

python -m benchmarks.models.startup [a regular expression for the models]
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks import models, serving

_PROGRAM = """
import importlib, pickle, re, sys
sys.modules["openvino_telemetry"] = None
case = pickle.loads(bytes.fromhex(sys.argv[2]))
(run,) = importlib.import_module(f"{case.__module__}.with_{sys.argv[1]}").ways(case).values()
run(0)
print(flush=True)
for repeat in range(5):
    run(repeat)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _measure(library, case, cache):
    environment = os.environ | {"DEMITASSE_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    command = [sys.executable, "-c", _PROGRAM, library, pickle.dumps(case).hex()]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.readline()
        return time.perf_counter() - start, int(process.stdout.read()) * 1024 / 1e6


def main():
    libraries = {"empty cache": "demitasse", "warm cache": "demitasse"}
    libraries |= {"ONNX Runtime": "onnxruntime"}
    print(f"| Model | {' | '.join(libraries)} |\n|---|{'--:|' * len(libraries)}")
    cases = [(serving, serving.Case(name, False)) for name in serving.MODELS]
    for suite, case in (models, models.Case("ResNet-50", 1)), *cases:
        if not re.search("".join(sys.argv[1:]), case.name):
            continue
        case = suite.prepare(case)
        with tempfile.TemporaryDirectory() as cache:
            cold = _measure("demitasse", case, cache)
            rounds = [
                [_measure(x, case, cache) for x in [*libraries.values()][1:]] for _ in range(7)
            ]
        cells = [f"{x[0]:.2f} s; {x[1]:.0f} MB" for x in (cold, *np.median(rounds, axis=0))]
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
