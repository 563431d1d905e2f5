"""The resident memory of training on batches whose shapes keep changing. It needs Linux.

python -m benchmarks.training.memory
"""

import importlib
import itertools
import mmap
import statistics
from pathlib import Path

import demitasse.caffe2
from benchmarks.training import Case

CASES = Case("DLRM, ragged bags", 256), Case("DLRM, ragged bags", 1000)
CASES += (Case("LSTM, changing lengths", 32),)
#: Steps for each figure, which is their median, as one step's memory follows its batch.
SPAN = 200


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def main():
    demitasse.caffe2.install()
    trainer = importlib.import_module("benchmarks.training.models").trainer
    ends = range(SPAN, SPAN + 1001, SPAN)
    print(f"| MB up to step | {' | '.join(map(str, ends))} |\n|---|{'--:|' * len(ends)}")
    for case in CASES:
        step, _, stream = trainer(case, 1)
        figures = []
        for _ in ends:
            sizes = []
            for batch in itertools.islice(stream, SPAN):
                step(batch)
                sizes.append(resident_megabytes())
            figures.append(f"{statistics.median(sizes):.0f}")
        print(f"| {case} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
