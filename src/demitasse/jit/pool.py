"""How many threads to use, and the workers that provide them.

Workers are native threads that never touch Python. They start when a plan first has work for
them, spin briefly between jobs and then sleep. A forked child starts its own.
"""

from __future__ import annotations

import ctypes
import math
import numbers
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from demitasse.errors import BadType, BadValue, brief
from demitasse.jit import llvm, runtime
from demitasse.jit.code import keep_forever
from demitasse.jit.workers import Pool, Worker

MAX_THREADS = 1024
#: Long enough to bridge the steps of a plan, short enough to leave the cores to other pools.
_SPIN_SECONDS = 50e-6
#: How the launchers of MPICH and Intel MPI, of Open MPI and of MVAPICH count a machine's ranks.
_LOCAL_RANKS = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock = _python("PyThread_allocate_lock", ctypes.c_void_p)()
    if not lock:
        raise MemoryError("cannot allocate a lock")
    _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return int(lock)


def _spins() -> int:
    """The number of pauses in `_SPIN_SECONDS`, which differs tenfold between CPUs."""
    spin, pauses, best = runtime.load().spin, 2000, math.inf
    for _ in range(3):
        start = time.perf_counter()
        spin(pauses)
        best = min(best, time.perf_counter() - start)
    return int(pauses * _SPIN_SECONDS / max(best, 1e-6))


def _words() -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * (Pool.WORKERS + MAX_THREADS * Worker.SIZE))()


class Team:
    """Another library's OpenMP threads, given the address of its `GOMP_parallel`."""

    def __init__(self, entry: int, size: Callable[[], int]) -> None:
        self._words, self.size, self.forks = _words(), size, _forks
        self._words[Pool.TEAM] = entry
        self.address, self.seated = ctypes.addressof(self._words), 0
        keep_forever(self._words)

    def seat(self, size: int) -> None:
        self._words[Pool.MEMBER], self._words[Pool.TEAM_SIZE] = runtime.load().member, size
        self.seated = size


class _Caller(threading.local):
    #: The threads that this thread's calls should use, where they can.
    team: Team | None = None


caller = _Caller()


class _Workers:
    def __init__(self) -> None:
        self.words = _words()
        keep_forever(self.words)
        self.address = ctypes.addressof(self.words)
        self.threads = 1
        self.words[Pool.SPINS] = _spins()
        self.words[Pool.CALLER_LOCK] = _held_lock()
        for word, name in (Pool.ACQUIRE, "acquire"), (Pool.RELEASE, "release"):
            function = _python(f"PyThread_{name}_lock", None)
            self.words[word] = ctypes.cast(function, ctypes.c_void_p).value or 0

    def grow(self, threads: int) -> None:
        start = _python("PyThread_start_new_thread", ctypes.c_long, *[ctypes.c_void_p] * 2)
        while self.threads < threads:
            number = self.threads
            record = Pool.WORKERS + number * Worker.SIZE
            self.words[record + Worker.POOL] = self.address
            self.words[record + Worker.NUMBER] = number
            self.words[record + Worker.LOCK] = _held_lock()
            # If the system refuses the thread, the others take its share of every job.
            self.threads += 1
            start(runtime.load().work, self.address + 8 * record)


_workers: _Workers | None = None
#: The number that was chosen for this library, and the one to use where none was.
_threads: int | None = None
_default = 0
#: That default, in a process that cannot yet become a worker of another.
_settled = 0
#: The power of two that the number was last rounded up to, which plans may cut their work for.
width = ctypes.c_int64()
#: How many forks lie between the process that imported this and the present one.
_forks = 0


def _forget_workers() -> None:
    global _workers, _forks, _settled
    _workers, _forks, _settled = None, _forks + 1, 0


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_workers)


def crew(tasks: int) -> tuple[int, int]:
    """The address of a pool that has workers for so many tasks, and how many threads to use."""
    global _workers
    if (threads := _threads or _settled or get_num_threads()) > tasks:
        threads = tasks
    if threads == 1:
        return 0, 1
    # A team may be too small, or have been lost in a fork.
    if (team := caller.team) and (size := team.size()) >= threads and team.forks == _forks:
        if size != team.seated:
            team.seat(size)
        return team.address, threads
    if _workers is None or _workers.threads < threads:
        with llvm.lock:
            _workers = _workers or _Workers()
            _workers.grow(threads)
    return _workers.address, threads


def get_num_threads() -> int:
    """The most threads that one call uses, the caller's included."""
    global _threads, _default, _settled
    if _threads is None and not _default:
        _threads = _chosen_threads()
        _default = min(_openmp_threads() or _usable_cores(), MAX_THREADS)
        processes = sys.modules.get("multiprocessing")
        is_child = _forks or (processes and processes.current_process().name != "MainProcess")
        _settled = 0 if is_child else _default
    if (threads := _threads) is None:
        # A process becomes a `DataLoader`'s worker only after it has run the program's imports.
        worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
        threads = 1 if worker_info and worker_info() else _default
    width.value = max(1 << (threads - 1).bit_length(), 2)
    return threads


def get_width() -> int:
    get_num_threads()
    return width.value


def set_num_threads(n: int) -> None:
    """Use at most `n` threads for each later call. Results do not depend on it."""
    global _threads
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise BadType(f"set_num_threads: n is {brief(n)}, but must be an integer")
    if not 1 <= n <= MAX_THREADS:
        raise BadValue(f"set_num_threads: n is {brief(n)}, but must be from 1 to {MAX_THREADS}")
    _threads = int(n)
    get_num_threads()


def _chosen_threads() -> int | None:
    if ours := os.environ.get("DEMITASSE_NUM_THREADS", "").strip():
        if not ours.isdecimal() or int(ours) < 1:
            raise BadValue(f"DEMITASSE_NUM_THREADS is {ours!r}, but must be a positive integer")
        return min(int(ours), MAX_THREADS)
    return None


def _openmp_threads() -> int | None:
    # OpenMP allows a list, one entry for each level of nesting. Its mistakes are not ours.
    theirs = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(theirs) if theirs.isdecimal() else None


def _usable_cores() -> int:
    affinity, machine = getattr(os, "sched_getaffinity", None), os.cpu_count() or 1
    cores = len(affinity(0)) if affinity else machine
    # A rank that is bound to some cores has its share already.
    share = math.ceil(min(max(machine, cores), cpu_quota())) // _ranks_on_this_machine()
    return max(1, min(cores, share))


def _ranks_on_this_machine() -> int:
    counts = [os.environ.get(name, "") for name in _LOCAL_RANKS]
    return max([1, *[int(count) for count in counts if count.isdecimal()]])


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time the control groups of this process allow it."""
    groups = {Path()}
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    mount, quota = root / "sys/fs/cgroup", math.inf
    for group in groups:
        version1 = [mount / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in [mount / group / "cpu.max"], version1:
            with suppress(OSError, ValueError, ZeroDivisionError):  # "max" means no limit.
                allowed, period = map(int, b" ".join(file.read_bytes() for file in files).split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota
