"""The executor that runs independent operators at once.

An operator waits for the last writer of each blob that it touches, and for the readers since then
of each that it writes. So every operator sees what it would in order, and gives the same bits.

Scheduling costs more than a small operator does. So once a net has run often, neighbours that are
brief and cannot block become one task, which runs them in order, joined.
"""

from __future__ import annotations

import heapq
import itertools
import math
import operator
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from demitasse.caffe2.runtime import stretches, subnets
from demitasse.caffe2.runtime.cancelling import Cancelled, cancellable
from demitasse.caffe2.runtime.helpers import hand_over
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import schemas
from demitasse.caffe2.runtime.stretches import Step
from demitasse.jit.pool import get_num_threads

#: Waking another thread costs about as much, so a shorter operator does not.
_WORTH_SHARING = 200e-6
#: If joined operators are slow in so many runs in a row, their inputs have grown.
_MOST_SLOW_RUNS = 3

_is_shared = operator.attrgetter("is_shared")


def _is_collective(proto: Any) -> bool:
    """It, or an operator in a net that it holds. A net that is held as text may be."""
    if proto.type in schemas() and schemas()[proto.type].is_collective:
        return True
    return any(b'"MPI' in arg.s or any(map(_is_collective, arg.n.op)) for arg in proto.arg)


def _changed(op: Any) -> list[str]:
    """The queues, readers and counters that it changes, by itself or in its bodies."""
    if subnets.is_control(op):
        inner = [
            x for net in subnets.bodies(op).values() for each in net.op for x in _changed(each)
        ]
        names = subnets.bindings(op) if op.type == "Do" else {name: name for name in inner}
        return [names[name] for name in inner if name in names]
    if (schema := schemas().get(op.type)) is None:
        return []
    places = [schema.inputs.numbers(name, len(op.input)) for name in schema.changes.split()]
    return [op.input[place] for each in places for place in each]


def _touched(node: NetOperator) -> tuple[list[str], list[str]]:
    op, uses = node.proto, subnets.uses(node.proto)
    return [*{*op.input, *op.control_input, *uses.reads}], [
        *{*op.output, *uses.writes, *_changed(op)}
    ]


def predecessors(nodes: Sequence[NetOperator]) -> list[set[int]]:
    writers: dict[str, int] = {}
    readers: dict[str, list[int]] = defaultdict(list)
    found = []
    last_collective: list[int] = []
    for number, node in enumerate(nodes):
        read, written = _touched(node)
        earlier = {writers[name] for name in read + written if name in writers}
        if _is_collective(node.proto):
            earlier.update(last_collective)
            last_collective = [number]
        found.append(earlier.union(*(readers.pop(name, ()) for name in written)))
        writers.update(dict.fromkeys(written, number))
        for name in read:
            readers[name].append(number)
    return found


def _groups(waits: Sequence[set[int]], are_brief: Sequence[bool]) -> list[slice]:
    """Brief neighbours go together if they wait, however indirectly, for the same other operators.

    So no operator comes to wait for a long or a blocked one that it did not wait for before.
    """
    behind: list[int] = []  # For each, a bit for every such operator. Those have their own too.
    for number, earlier in enumerate(waits):
        bits = 0 if are_brief[number] else 1 << number
        for other in earlier:
            bits |= behind[other]
        behind.append(bits)
    keys = [*zip(behind, are_brief, strict=True)]
    starts = [n for n, key in enumerate(keys) if not n or key != keys[n - 1]]
    return [slice(*pair) for pair in itertools.pairwise([*starts, len(keys)])]


def _in_turn(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


class _Tasks:
    def __init__(self, steps: Sequence[Step], waits: Sequence[set[int]], helpers: int) -> None:
        self.steps, self.waits, self.helpers = steps, waits, helpers
        self.seconds = [math.inf] * len(steps)
        self.followers: list[list[int]] = [[] for _ in steps]
        for number, earlier in enumerate(waits):
            for other in earlier:
                self.followers[other].append(number)
        self._is_chain = all(number - 1 in waits[number] for number in range(1, len(steps)))

    def run(self) -> None:
        if not self._is_chain:
            _Run(self).finish()
            return
        for number, step in enumerate(self.steps):
            start = perf_counter()
            step()
            self.seconds[number] = perf_counter() - start


class Dag:
    def __init__(self, nodes: Sequence[NetOperator], steps: Sequence[Step], workers: int) -> None:
        helpers = min(workers if workers > 0 else max(get_num_threads(), 2), 64) - 1
        self._nodes, self._apart = nodes, _Tasks(steps, predecessors(nodes), helpers)
        touched = [(x.workspace, name) for x in nodes for names in _touched(x) for name in names]
        self._blobs = list({space.blob(name) for space, name in touched if space.has_blob(name)})
        self._has_aliases = any("Alias" in subnets.kinds(node.proto) for node in nodes)
        self._start_over(stretches.RUNS_BEFORE_JOINING)

    def _start_over(self, patience: int) -> None:
        #: The tasks once operators are joined, and the most seconds that each should take.
        self._joined: tuple[_Tasks, list[float]] | None = None
        #: The shortest time of each operator, which other processes have disturbed least.
        self._least = [math.inf] * len(self._nodes)
        self._patience, self._runs, self._slow_runs = patience, 0, 0

    def is_safe(self) -> bool:
        """Blobs are told apart by name, which would not show that two share memory."""
        return not (self._has_aliases or any(map(_is_shared, self._blobs)))

    def run(self) -> None:
        if (joined := self._joined) is None:
            self._apart.run()
            self._least = [*map(min, self._least, self._apart.seconds)]
            self._runs += 1
            if self._runs >= self._patience:
                self._joined = self._join()
            return
        tasks, limits = joined
        tasks.run()
        is_slow = any(map(operator.gt, tasks.seconds, limits))
        self._slow_runs = self._slow_runs + 1 if is_slow else 0
        if self._slow_runs >= _MOST_SLOW_RUNS:
            self._start_over(2 * self._patience)

    def _join(self) -> tuple[_Tasks, list[float]]:
        nodes, apart, least = self._nodes, self._apart, self._least
        are_brief = [
            seconds <= _WORTH_SHARING and not node.traits.may_block
            for node, seconds in zip(nodes, least, strict=True)
        ]
        groups = _groups(apart.waits, are_brief)
        task_of = [task for task, group in enumerate(groups) for _ in nodes[group]]
        steps, waits, limits = list[Step](), list[set[int]](), list[float]()
        for task, group in enumerate(groups):
            own = stretches.joined(nodes[group], apart.steps[group])
            steps.append(partial(_in_turn, own) if len(own) > 1 else own[0])
            waits.append({task_of[n] for earlier in apart.waits[group] for n in earlier} - {task})
            is_alone = group.stop - group.start == 1
            limits.append(math.inf if is_alone else 2 * sum(least[group]) + _WORTH_SHARING)
        return _Tasks(steps, waits, apart.helpers), limits


class _Run:
    """The caller works too, and waits only for operators that helpers have started.

    Ctrl-C can stop the caller anywhere. So it waits on nothing that it must itself keep in order,
    and uses no lock that is written in Python.
    """

    def __init__(self, dag: _Tasks) -> None:
        self._dag, self._lock = dag, threading.Lock()
        self._waits = list(map(len, dag.waits))
        self._ready = [number for number, count in enumerate(self._waits) if not count]
        #: The helpers that have been called, and those of them that are in an operator.
        self._helpers = self._busy = 0
        self._ended: SimpleQueue[None] = SimpleQueue()
        self._failures: dict[int, BaseException] = {}

    def _lead(self) -> None:
        while self._work(is_helper=False):
            self._ended.get()

    def finish(self) -> None:
        try:
            cancellable(self._lead, self._failures.__len__)()
        except BaseException as interruption:
            with self._lock:
                self._failures[-1] = interruption
            while self._busy:
                self._ended.get()
        if self._failures:
            errors = [self._failures[number] for number in sorted(self._failures)]
            raise min(errors, key=lambda error: isinstance(error, Cancelled))

    def _work(self, is_helper: bool = True) -> bool:
        """Run ready operators, the earliest first. Gives whether a helper is still in one."""
        dag, ready, failures, number = self._dag, self._ready, self._failures, None
        failure: BaseException | None = None
        while True:
            with self._lock:
                if number is not None:
                    self._note(number, failure, is_helper)
                # After a failure, earlier operators still run: the error is the one met in order.
                if not ready or (failures and ready[0] > min(failures)):
                    self._helpers -= is_helper
                    return self._busy > 0
                number = heapq.heappop(ready)
                self._busy += is_helper
                if ready and dag.seconds[number] > _WORTH_SHARING and self._helpers < dag.helpers:
                    with suppress(RuntimeError):  # No thread can be started.
                        hand_over(cancellable(self._work, failures.__len__))
                        self._helpers += 1
            failure, start = None, perf_counter()
            try:
                dag.steps[number]()
            except BaseException as error:
                failure = error
            dag.seconds[number] = perf_counter() - start

    def _note(self, number: int, failure: BaseException | None, is_helper: bool) -> None:
        if failure is not None:
            self._failures[number if isinstance(failure, Exception) else -1] = failure
        else:
            for follower in self._dag.followers[number]:
                self._waits[follower] -= 1
                if not self._waits[follower]:
                    heapq.heappush(self._ready, follower)
        if is_helper:
            self._busy -= 1
            self._ended.put(None)
