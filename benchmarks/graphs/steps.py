"""What a contender's process is asked to do. Each request takes the contender's module last.

That module may have `absence()`, which says why it cannot run, `wrap(model, varies)`, and
`convert(edge_index, nodes)`.
"""

import ctypes
import gc
import re
import time
import warnings
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.graphs import batches
from benchmarks.graphs.models import MODELS
from benchmarks.harness import sample

_trainers = {}


class Trainer:
    def __init__(self, case, contender):
        warnings.filterwarnings("ignore", "Sparse")
        torch.manual_seed(case.seed)
        self.model = MODELS[case.model]()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.forward = getattr(contender, "wrap", lambda model, _: model)(self.model, case.varies)
        self.convert = getattr(contender, "convert", lambda edges, _: edges)

    def ready(self, batch):
        return batch._replace(edges=self.convert(batch.edges, len(batch.x)))

    def step(self, batch):
        self.optimizer.zero_grad()
        pooling = () if batch.owners is None else (batch.owners, len(batch.labels))
        logits = self.forward(batch.x, batch.edges, *pooling)[: len(batch.labels)]
        functional.cross_entropy(logits, batch.labels).backward()
        self.optimizer.step()
        return logits


def absence(contender):
    return getattr(contender, "absence", lambda: None)()


def first_step(case, contender):
    """Its seconds, and samples of its logits and of its gradients."""
    _trainers.clear()
    trainer = _trainers[case] = Trainer(case, contender)
    batch = trainer.ready(batches.batch_of(case, 0))
    start = time.perf_counter()
    logits = trainer.step(batch)
    seconds = time.perf_counter() - start
    gradients = torch.cat([each.grad.ravel() for each in trainer.model.parameters()])
    return seconds, [sample(logits), sample(gradients)]


def mean_step(case, numbers, contender):
    """The seconds that a step takes on these batches."""
    trainer = _trainers[case]
    if case.varies:
        ready = [trainer.ready(batches.batch_of(case, number)) for number in numbers]
    else:
        ready = [trainer.ready(batches.graph(case.seed))] * len(numbers)
    start = time.perf_counter()
    for batch in ready:
        trainer.step(batch)
    return (time.perf_counter() - start) / len(ready)


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 976.5625


def peak_megabytes(case, contender):
    """What steps add to a new process, once a tiny graph has loaded the code. It needs Linux."""
    trainer = Trainer(case, contender)
    trainer.step(trainer.ready(batches.graph(case.seed, 100)))
    trainer = Trainer(case, contender)
    batch = trainer.ready(batches.graph(case.seed))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = _megabytes("VmRSS")
    for _ in range(4):
        trainer.step(batch)
    return _megabytes("VmHWM") - before
