"""The executor that runs independent operators at once.

An operator waits for the last writer of each blob that it touches, and for the readers since then
of each that it writes. So every operator sees what it would in order, and gives the same bits.
"""

from __future__ import annotations

import heapq
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.cancelling import Cancelled, cancellable
from demitasse.caffe2.runtime.helpers import hand_over
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import schemas
from demitasse.jit.pool import get_num_threads

#: Waking another thread costs about as much, so a shorter operator does not.
_WORTH_SHARING = 200e-6


def _is_collective(proto: Any) -> bool:
    """It, or an operator in a net that it holds. A net that is held as text may be."""
    if proto.type in schemas() and schemas()[proto.type].is_collective:
        return True
    return any(b'"MPI' in arg.s or any(map(_is_collective, arg.n.op)) for arg in proto.arg)


def _touched(node: NetOperator) -> tuple[list[str], list[str]]:
    op, uses, ports = node.proto, subnets.uses(node.proto), node.schema.inputs
    changed = [
        n for name in node.schema.changes.split() for n in ports.numbers(name, len(op.input))
    ]
    read = {*op.input, *op.control_input, *uses.reads}
    return [*read], [*{*op.output, *uses.writes, *(op.input[number] for number in changed)}]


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


class Dag:
    def __init__(
        self, nodes: Sequence[NetOperator], steps: Sequence[Callable[[], None]], workers: int
    ):
        self.steps, self.seconds = steps, [math.inf] * len(steps)
        self.waits = predecessors(nodes)
        self.followers: list[list[int]] = [[] for _ in steps]
        for number, earlier in enumerate(self.waits):
            for other in earlier:
                self.followers[other].append(number)
        self.helpers = min(workers if workers > 0 else max(get_num_threads(), 2), 64) - 1
        touched = [(x.workspace, name) for x in nodes for names in _touched(x) for name in names]
        self._blobs = list({space.blob(name) for space, name in touched if space.has_blob(name)})
        self._has_aliases = any("Alias" in subnets.kinds(node.proto) for node in nodes)

    def is_safe(self) -> bool:
        """Blobs are told apart by name, which would not show that two share memory."""
        return not (self._has_aliases or any(blob.is_shared for blob in self._blobs))

    def run(self) -> None:
        _Run(self).finish()


class _Run:
    """The caller works too, and waits only for operators that helpers have started.

    Ctrl-C can stop the caller anywhere. So it waits on nothing that it must itself keep in order,
    and uses no lock that is written in Python.
    """

    def __init__(self, dag: Dag) -> None:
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
