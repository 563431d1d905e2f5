"""What the machine can do at best, measured with kernels that do nothing else."""

import functools
import multiprocessing
import os
import statistics
import time

import numpy as np

from demitasse.jit.machine import Machine
from demitasse.jit.program import Program
from demitasse.jit.target import host
from demitasse.jit.types import F32, VectorShape
from demitasse.jit.values import fma
from demitasse.kernels.cpu.tasks import Partition

_STEPS = 10_000


def _seconds(program, addresses):
    program.finish()
    times, machine = [], Machine(lambda size: np.empty(size, np.uint8))
    for _ in range(5):
        start = time.perf_counter()
        machine.run_alone(program, addresses)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@functools.cache
def _large_array():
    return np.ones(1 << 27, np.float32)


def _read(k, cut, data, out):
    form = VectorShape(k.target.lanes(F32), 8)
    with k.tasks() as task:
        total = k.var(k.value(0, F32).spread(form))
        with k.range(*cut.share(k, task), form.size) as i:
            total.value += (data + i).load(form)
        out[task] = total.value.across(lambda a, b: a + b)


def read_bandwidth():
    """Bytes a second that all cores together read from memory. It changes with other load."""
    data, cut = _large_array(), Partition.of(1 << 27, 1 << 16)
    out, program = np.empty(cut.tasks, np.float32), Program(host(), 2)
    program.launch(_read, cut.tasks, cut, program.buffer(0, F32), program.buffer(1, F32))
    return data.nbytes / _seconds(program, [data.ctypes.data, out.ctypes.data])


def _multiply_add(k, out):
    form = VectorShape(k.target.lanes(F32), k.target.registers * 3 // 4)
    with k.tasks() as task:
        factor, total = out[task], k.var(k.iota(form, F32))
        with k.range(0, _STEPS):
            total.value = fma(total.value, factor, factor)
        out[task] = total.value.across(lambda a, b: a + b) * 0


def share_of_peak(flops):
    """Flops a second, against those of multiply-adds alone on all cores at this moment."""
    out, program = np.zeros(64, np.float32), Program(host(), 1)
    program.launch(_multiply_add, len(out), program.buffer(0, F32))
    lanes = host().lanes(F32) * (host().registers * 3 // 4)
    peak = 2 * len(out) * _STEPS * lanes / _seconds(program, [out.ctypes.data])
    return f"{flops / peak:4.0%} of {peak / 1e9:.0f} GF/s"


def _stream(core):
    os.sched_setaffinity(0, {core})
    source, target = np.ones((2, 1 << 28), np.uint8)
    while True:
        np.add(source, 1, out=target)


def crowd():
    """From now on, half the cores take bandwidth and the last-level cache from the rest."""
    cores = sorted(os.sched_getaffinity(0))
    for core in cores[(len(cores) + 1) // 2 :]:
        multiprocessing.get_context("spawn").Process(
            target=_stream, args=[core], daemon=True
        ).start()
    os.sched_setaffinity(0, cores[: (len(cores) + 1) // 2])


def aligned(array):
    """A row-major copy that starts on a cache line, as the peers' own arrays do."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
