"""Threads, and then processes, that all compile the same kernels into one empty cache."""

import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np

import demitasse as dm
from demitasse.jit import cache, llvm
from stress import forking, workload

CALLERS = 8


def _in_turn(jobs, seed, first):
    """Every caller meets the same sizes, since they decide which kernels are needed."""
    for turn in range(3):
        for job in jobs[first:] + jobs[:first]:
            workload.caller.rng = np.random.default_rng([seed, turn])
            job()


def _threads(jobs, seed):
    together = threading.Barrier(CALLERS)

    def call(number):
        together.wait()
        _in_turn(jobs, seed, number % len(jobs))

    with ThreadPoolExecutor(CALLERS) as threads:
        list(threads.map(call, range(CALLERS)))


def _warm(jobs, seed):
    with mock.patch.object(llvm, "emit_object", side_effect=AssertionError("a kernel is missing")):
        _in_turn(jobs, seed, 0)


def trial(rng, log):
    """This process runs no job itself, so each child starts with no code."""
    dm.set_num_threads(3)
    jobs, seed = workload.jobs(rng), int(rng.integers(2**32))
    crowds = {
        "threads": [partial(_threads, jobs, seed)],
        "processes": [partial(_in_turn, jobs, seed, n % len(jobs)) for n in range(CALLERS)],
    }
    for callers, works in crowds.items():
        log.doing(f"{CALLERS} {callers}")
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DEMITASSE_CACHE_DIR"] = f"{folder}/cache"
            for wait in [forking.start(work) for work in works]:
                wait()
            entries = list(cache.directory().iterdir())
            assert all(x.suffix == ".o" and cache.read(x.stem) for x in entries), entries
            forking.start(partial(_warm, jobs, seed))()
        log.count(callers, CALLERS)
        log.count("kernels", len(entries))
