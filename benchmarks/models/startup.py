"""From the start of a process to a model's first result, and the peak of its memory. Needs Linux.

python -m benchmarks.models.startup
"""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time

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
    command = [sys.executable, "-c", _PROGRAM, library, pickle.dumps(case).hex()]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.readline()
        return time.perf_counter() - start, int(process.stdout.read()) * 1024 / 1e6


def main():
    print("| Library | Model | First result | Peak memory |\n|---|---|--:|--:|")
    cases = (
        models.prepare(models.Case("ResNet-50", 1)),
        serving.prepare(serving.Case("MiniLM", False)),
    )
    libraries = {"Demitasse, empty cache": "demitasse", "Demitasse, warm cache": "demitasse"}
    libraries |= {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
    for case in cases:
        rounds = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                rounds.append([_measure(library, case, cache) for library in libraries.values()])
        for name, results in zip(libraries, zip(*rounds, strict=True), strict=True):
            seconds, megabytes = map(statistics.median, zip(*results, strict=True))
            print(f"| {name} | {case.name} | {seconds:.2f} s | {megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
