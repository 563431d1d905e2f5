"""What the machine can do at best, measured with kernels that do nothing else."""

import functools
import statistics
import time

import numpy as np

from demitasse.jit.program import Program
from demitasse.jit.target import host
from demitasse.jit.types import F32, Form
from demitasse.kernels.cpu.tasks import Cut


def _seconds(program, addresses):
    program.finish()
    times, memory = [], np.empty(program.memory_bytes, np.uint8)
    for _ in range(5):
        start = time.perf_counter()
        program.run(addresses, memory.ctypes.data, program.threads())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@functools.cache
def _large_array():
    return np.ones(1 << 27, np.float32)


def _read(k, cut, data, out):
    form = Form(k.target.lanes(F32), 8)
    with k.tasks() as task:
        total = k.var(k.value(0, F32).spread(form))
        with k.range(*cut.share(k, task), form.size) as i:
            total.value += (data + i).load(form)
        out[task] = total.value.across(lambda a, b: a + b)


def read_bandwidth():
    """Bytes a second that all cores together read from memory. It changes with other load."""
    data, cut = _large_array(), Cut.of(1 << 27, 1 << 16)
    out, program = np.empty(cut.tasks, np.float32), Program(host(), 2)
    program.launch(_read, cut.tasks, cut, program.buffer(0, F32), program.buffer(1, F32))
    return data.nbytes / _seconds(program, [data.ctypes.data, out.ctypes.data])
