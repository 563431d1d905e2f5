"""The native side of the thread pool: how a launch is shared out, and the workers' loop.

The *pool* is an array of 64-bit words, which holds the one job that the workers are helping with.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from demitasse.jit.builder import Function
from demitasse.jit.memory import Pointer
from demitasse.jit.types import I32, I64
from demitasse.jit.values import Int, KernelValue


class Pool(IntEnum):
    """Words that different threads write at the same time have a cache line each."""

    OWNED = 0  # 1 while a caller has the pool.
    CODE, BLOCK, STATUS, THREADS = range(1, 5)
    SPINS = 6  # How many pauses a thread waits before it sleeps.
    ACQUIRE, RELEASE = 7, 8  # CPython's portable lock functions, which need no GIL.
    CALLER_LOCK = 9
    # A pool with no workers of its own: OpenMP's `GOMP_parallel`, its function, and its threads.
    TEAM, MEMBER, TEAM_SIZE = range(10, 13)
    JOB = 16  # Counts jobs; idle workers watch it.
    DOOR = 32  # _OPEN, _CALLER_ASLEEP, and _ONE_INSIDE for each worker in the job.
    WORKERS = 48


class Worker(IntEnum):
    """A worker's record in the pool. Number 0 stands for the caller."""

    POOL, NUMBER, LOCK, ASLEEP = range(4)
    NEXT_TASK, END_TASK = 8, 9  # What is left of its share of the job.
    SIZE = 16


_OPEN, _CALLER_ASLEEP, _ONE_INSIDE = 1, 2, 4


def share_out(
    f: Function,
    pool: Pointer,
    threads: KernelValue,
    job: tuple[KernelValue, Pointer, KernelValue],
    first: KernelValue,
    end: KernelValue,
) -> None:
    """Run a range of tasks. The job is a kernel, its argument block and its status word."""
    (code, block, status), threads = job, f.min(threads, end - first)
    shared = f.var(threads > 1)
    with f.when(shared.value):
        shared.value = (pool + Pool.OWNED).replace_atomic(0, 1)
    with f.when(shared.value):
        pool[Pool.CODE], pool[Pool.BLOCK] = code, block.as_integer()
        pool[Pool.STATUS], pool[Pool.THREADS] = status, threads
        each, more = (end - first) // threads, (end - first) % threads
        with f.range(0, threads) as number:
            worker, start = _record(pool, number), first + number * each + f.min(number, more)
            worker[Worker.NEXT_TASK] = start
            worker[Worker.END_TASK] = start + each + (number < more).to(I64)
        with f.when(pool[Pool.TEAM] == 0):
            _lead_job(f, pool)
        with f.otherwise():
            _lead_team(f, pool)
    with f.otherwise():  # Small work, or another caller has the pool.
        f.call(code, block.as_integer(), first, end, status, 0)


def _lead_job(f: Function, pool: Pointer) -> None:
    door = pool + Pool.DOOR
    door.update_atomic("xchg", _OPEN)
    (pool + Pool.JOB).update_atomic("add", 1)
    _take_tasks(f, pool, f.value(0))
    # A worker that wakes from now on finds the door shut, so nobody waits for a late one.
    door.update_atomic("and", ~_OPEN)
    with f.when(~_spin_until(f, pool, lambda: door.load_atomic() == 0)):
        with f.when(door.update_atomic("or", _CALLER_ASLEEP) != 0):
            f.call(pool[Pool.ACQUIRE], pool[Pool.CALLER_LOCK], 1)
    (pool + Pool.OWNED).update_atomic("xchg", 0)


def _lead_team(f: Function, pool: Pointer) -> None:
    """The whole team comes, since OpenMP ends the threads that a smaller one leaves out."""
    pool[Pool.DOOR] = 0
    f.call(pool[Pool.TEAM], pool[Pool.MEMBER], pool.as_integer(), pool[Pool.TEAM_SIZE], 0)
    (pool + Pool.OWNED).update_atomic("xchg", 0)


def member(f: Function) -> None:
    """The part that one thread of a team takes in a job."""
    pool = f.pointer(f.parameters[0], I64)
    number = (pool + Pool.DOOR).update_atomic("add", 1)
    with default_rounding(f), f.when(number < pool[Pool.THREADS]):
        _take_tasks(f, pool, number)


def _record(pool: Pointer, number: KernelValue) -> Pointer:
    return pool + Pool.WORKERS + number * Worker.SIZE


def _take_tasks(f: Function, pool: Pointer, number: KernelValue) -> None:
    """Wake two more workers, do this thread's share, and then help with the others' in turn.

    Shares are in the order of the threads, so each mostly reads what it wrote in the step before.
    Tasks are claimed in runs, long at first and shorter at the end.
    """
    threads = pool[Pool.THREADS]
    with f.range(2 * number + 1, f.min(2 * number + 3, threads)) as other:
        worker = _record(pool, other)
        with f.when((worker + Worker.ASLEEP).update_atomic("xchg", 0) != 0):
            f.call(pool[Pool.RELEASE], worker[Worker.LOCK])
    with f.range(number, number + threads) as turn:
        owner = _record(pool, turn % threads)
        next_task, last = owner + Worker.NEXT_TASK, owner[Worker.END_TASK]
        with f.loop():
            left = last - next_task.load_atomic()
            f.leave_if(left <= 0)
            claim = f.max(left // 4, 1)
            first = next_task.update_atomic("add", claim)
            f.leave_if(first >= last)
            end = f.min(first + claim, last)
            f.call(pool[Pool.CODE], pool[Pool.BLOCK], first, end, pool[Pool.STATUS], number)


def work(f: Function) -> None:
    """A worker's whole life."""
    me = f.pointer(f.parameters[0], I64)
    pool, number = f.pointer(me[Worker.POOL], I64), me[Worker.NUMBER]
    job, door, asleep = pool + Pool.JOB, pool + Pool.DOOR, me + Worker.ASLEEP
    seen, wanted = f.var(-1), f.var(f.value(0) == 0)
    with default_rounding(f), f.loop():
        ready = f.var(wanted.value)
        with f.when(wanted.value):  # A worker that the last job had no use for sleeps at once.
            ready.value = _spin_until(f, pool, lambda: job.load_atomic() != seen.value)
        with f.when(~ready.value):
            # Whoever clears the mark owes a release. A job posted before the mark is seen here.
            asleep.update_atomic("xchg", 1)
            ready.value = job.load_atomic() != seen.value
            with f.when(ready.value):
                ready.value = asleep.update_atomic("xchg", 0) != 0
            with f.when(~ready.value):
                f.call(pool[Pool.ACQUIRE], me[Worker.LOCK], 1)
        seen.value = job.load_atomic()
        wanted.value = number < (pool + Pool.THREADS).load_atomic()
        with f.loop():
            state = door.load_atomic()
            f.leave_if(~wanted.value | (state & _OPEN == 0))
            entered = door.replace_atomic(state, state + _ONE_INSIDE)
            with f.when(entered):
                with f.when(number < pool[Pool.THREADS]):  # It may be a later job by now.
                    _take_tasks(f, pool, number)
                with f.when(
                    door.update_atomic("add", -_ONE_INSIDE) == _ONE_INSIDE | _CALLER_ASLEEP
                ):
                    f.call(pool[Pool.RELEASE], pool[Pool.CALLER_LOCK])
            f.leave_if(entered)


def _spin_until(f: Function, pool: Pointer, condition: Callable[[], KernelValue]) -> KernelValue:
    with f.range(0, pool[Pool.SPINS]):
        f.leave_if(condition())
        _pause(f)
    return condition()


def spin(f: Function) -> None:
    """Pause so many times, for Python to time."""
    with f.range(0, f.parameters[0]):
        _pause(f)


def _pause(f: Function) -> None:
    if f.target.is_x86:
        f.instruction("x86.sse2.pause")
    else:
        f.instruction("aarch64.isb", [f.value(15, I32)])


@contextmanager
def default_rounding(f: Function) -> Iterator[None]:
    """Run with IEEE defaults, whatever another library has set for this thread.

    Otherwise a result would depend on which thread happened to take a task.
    """
    if f.target.is_x86:
        saved, default = f.stack(I32, 1), f.stack(I32, 1)
        default[0] = 0x1F80
        f.instruction("x86.sse.stmxcsr", [saved])
        f.instruction("x86.sse.ldmxcsr", [default])
        yield
        f.instruction("x86.sse.ldmxcsr", [saved])
    else:
        before: Int = f.instruction("aarch64.get.fpcr", result=I64)
        f.instruction("aarch64.set.fpcr", [f.value(0)])
        yield
        f.instruction("aarch64.set.fpcr", [f.value(before)])
