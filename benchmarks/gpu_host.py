"""The host's share of calls on a GPU: their time, waits and variants. It needs no GPU.

Small CPU tensors stand for CUDA tensors, and no kernel runs. So the times leave out:

- all that follows `CompiledKernel[grid](...)`, which is Triton's launcher and the driver;
- the look-ups of the current device and stream;
- the waits themselves, and what PyTorch's allocator and operators cost more on a GPU.

NumPy stands in for the survey, and its time counts in the rows that wait.
"""

import argparse
import os
import time
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # Which sends CPU tensors along the GPU's path.

import numpy as np
import torch
import triton
from triton.backends.compiler import BaseBackend
from triton.runtime.jit import create_function_from_signature

import demitasse.torch as dt
from demitasse.cuda import integers, launches


@cache
def _binder(kernel):
    """Triton's own, whose specialization of the arguments is the key of a compiled variant."""
    function = triton.JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(function.signature, function.params, BaseBackend)


class Tally:
    """Stands for every compiled kernel, and counts."""

    def __init__(self):
        self.waits, self.launches, self.variants = 0, 0, set()

    def __getitem__(self, grid):
        return self._run

    def _run(self, *values):
        self.launches += 1

    def prepared(self, kernel, arguments):
        if self.variants is not None:
            key = _binder(kernel)(*launches.examples_of(arguments))[1]
            self.variants.add((kernel.fn.__name__, repr(key)))
        return self

    def start(self, kernel, programs, arguments):
        self.prepared(kernel, arguments)
        self.launches += 1
        if kernel is integers.kernel.survey:
            values, out = arguments[0].numpy(), arguments[3].numpy()
            steps = np.diff(values) if len(values) > 1 else np.zeros(1)
            out[:] = values.min(), values.max(), steps.min(), steps.max(), 0, values[0], values[-1]
            out[0, 4] = values.sum()

    def fetch(self, tensor):
        self.waits += 1
        return tensor.numpy()


@contextmanager
def stubbed():
    tally = Tally()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(launches, "prepared", tally.prepared))
        stack.enter_context(mock.patch.object(launches, "_start", tally.start))
        stack.enter_context(mock.patch.object(integers, "fetch", tally.fetch))
        yield tally


def attention(x, scores, edge_index):
    """A layer of a graph attention network. `x` is nodes by heads by features."""
    sources, targets = edge_index
    by_target = {"ids": targets, "num_segments": len(x)}
    logits = dt.segment_broadcast(scores, ids=sources) + dt.segment_broadcast(scores, ids=targets)
    shares = dt.segment_softmax(torch.nn.functional.leaky_relu(logits), **by_target)
    return dt.segment_reduce(x, indices=sources, weights=shares[:, :, None], **by_target)


def train(tally, steps, seed=0):
    """On a new graph at each step. Gives the waits of each, and the variants up to each."""
    rng, waits, variants = np.random.default_rng(seed), [], []
    for _ in range(steps):
        nodes, before = int(rng.integers(50, 500)), tally.waits
        edges = torch.from_numpy(rng.integers(0, nodes, (2, int(nodes * rng.uniform(3, 30)))))
        x, scores = (torch.empty(nodes, *shape, requires_grad=True) for shape in ([4, 16], [4]))
        out = attention(x, scores, edges)
        out.backward(torch.empty_like(out))
        waits.append(tally.waits - before)
        variants.append(len(tally.variants))
    return waits, variants


def _calls(rows):
    x, count = torch.empty(rows, 16), rows // 8
    ids, indices = torch.randint(count, [rows]), torch.randint(rows, [rows])
    offsets = torch.arange(count + 1) * 8
    segments, by_ids = dt.Segments.from_ids(ids, count), {"ids": ids, "num_segments": count}
    return {
        "sum by Segments": partial(dt.segment_reduce, x, segments=segments),
        "sum by offsets": partial(dt.segment_reduce, x, offsets=offsets),
        "sum by lengths": partial(dt.segment_reduce, x, lengths=offsets.diff()),
        "sum by ids": partial(dt.segment_reduce, x, **by_ids),
        "gather": partial(dt.segment_broadcast, x, ids=indices),
        "bag by offsets": partial(dt.embedding_bag, x, indices, "sum", offsets=offsets),
        "softmax by Segments": partial(dt.segment_softmax, x, segments=segments),
        "softmax by ids": partial(dt.segment_softmax, x, **by_ids),
        "sum by ids, with no num_segments": partial(dt.segment_reduce, x, ids=ids),
        "sum by new ids": lambda: dt.segment_reduce(x, ids=ids.clone(), num_segments=count),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_host", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, help="the least of their times counts")
    parser.add_argument("--steps", type=int, default=100, help="of training")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    with stubbed() as tally:
        waits, variants = train(tally, options.steps)
        print(f"Attention on {options.steps} graphs. Waits in a step: at most {max(waits)}.")
        print(f"Variants: {variants[-1]}, the last in step {variants.index(variants[-1]) + 1}.\n")
        print("| Call, at 8 sizes in turn | µs | Launches | Waits |\n|---|--:|--:|--:|")
        tally.variants = None  # Counting them takes time.
        sizes = [_calls(rows) for rows in range(320, 448, 16)]
        for name in sizes[0]:
            calls, times = [each[name] for each in sizes] * 8, []
            for _ in range(options.rounds + 1):
                tally.waits, tally.launches, start = 0, 0, time.process_time()
                for call in calls:
                    call()
                times.append(time.process_time() - start)
            figures = [x / len(calls) for x in (min(times) * 1e6, tally.launches, tally.waits)]
            print("| {} | {:.0f} | {:g} | {:g} |".format(name, *figures))


if __name__ == "__main__":
    main()
