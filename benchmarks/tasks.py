"""Times each task of a call on one core, and works out when more cores would have finished."""

import ctypes
import heapq
import math
import time
from typing import NamedTuple

import numpy as np
from llvmlite import ir

import demitasse as dm
from demitasse.jit import llvm, pool
from demitasse.jit.builder import Function
from demitasse.jit.code import Code, keep_forever
from demitasse.jit.target import host
from demitasse.jit.types import I64
from demitasse.jit.workers import Pool, Worker

#: What a launch is taken to cost each time that the threads double: a few cache lines change hands.
LAUNCH_SECONDS = 0.5e-6
#: The words in use, and then for each launch its kernel, its tasks, and the nanoseconds of each.
_log = np.zeros(1 << 22, np.int64)


class Launch(NamedTuple):
    #: The address of its kernel.
    code: int
    seconds: np.ndarray


class Trace(NamedTuple):
    #: Python, the interpreter, and launches of one task.
    serial: float
    launches: list[Launch]

    def finish(self, threads):
        return self.serial + sum(finish(x.seconds, threads) for x in self.launches)


def _take_turns(f):
    """Stands in for a team of threads, and runs their tasks one by one."""
    job, log = f.pointer(f.parameters[1], I64), f.pointer(f.value(_log.ctypes.data), I64)
    clock, now = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p), f.stack(I64, 2)

    def nanoseconds():
        f.call(f.value(clock.value), time.CLOCK_MONOTONIC, now.as_integer())
        return now[0] * 10**9 + now[1]

    first = job[Pool.WORKERS + Worker.NEXT_TASK]
    count = job[Pool.WORKERS + (job[Pool.THREADS] - 1) * Worker.SIZE + Worker.END_TASK] - first
    entry, last = log + log[0], f.var(nanoseconds())
    entry[0], entry[1] = job[Pool.CODE], count
    with f.range(0, count) as n:
        f.call(job[Pool.CODE], job[Pool.BLOCK], first + n, first + n + 1, job[Pool.STATUS], 0)
        end = nanoseconds()
        entry[2 + n], last.value = end - last.value, end
    log[0] += 2 + count


def _team(threads):
    function = Function(module := ir.Module(), host(), "take_turns", 4)
    _take_turns(function)
    function.close()
    keep_forever(code := Code(llvm.emit_object(str(module), host()), ["take_turns"]))
    return pool.Team(code.addresses[0], lambda: threads)


def _traced(call):
    _log[0], start = 1, time.perf_counter()
    call()
    whole, place, launches = time.perf_counter() - start, 1, []
    while place < _log[0]:
        code, count = _log[place : place + 2]
        launches.append(Launch(int(code), _log[place + 2 : place + 2 + count] / 1e9))
        place += 2 + count
    return Trace(whole - sum(x.seconds.sum() for x in launches), launches)


def trace(call, threads, repeats):
    """The call as it is planned for so many threads, with the median time of each part."""
    before, pool.caller.team = dm.get_num_threads(), _team(threads)
    dm.set_num_threads(threads)
    try:
        traces = [_traced(call) for _ in range(2 + repeats)][2:]
    finally:
        pool.caller.team = None
        dm.set_num_threads(before)
    launches = [
        Launch(each[0].code, np.median([x.seconds for x in each], axis=0))
        for each in zip(*[x.launches for x in traces], strict=True)
    ]
    return Trace(float(np.median([x.serial for x in traces])), launches)


def finish(seconds, threads):
    """When a launch ends, if threads take its tasks as `jit/workers.py` has them do."""
    threads, ends = min(threads, len(seconds)), np.r_[0, np.cumsum(seconds)]
    shares = [[x[0], x[-1] + 1] for x in np.array_split(range(len(seconds)), threads)]
    # For each thread: when it is free, its number, and how many shares it has found empty.
    free, end = [(0.0, number, 0) for number in range(threads)], 0.0
    while free:
        end, number, turn = heapq.heappop(free)
        while turn < threads and (share := shares[(number + turn) % threads])[0] == share[1]:
            turn += 1
        if turn < threads:
            first, share[0] = share[0], share[0] + max((share[1] - share[0]) // 4, 1)
            heapq.heappush(free, (end + ends[share[0]] - ends[first], number, turn))
    return end + LAUNCH_SECONDS * math.log2(threads)
