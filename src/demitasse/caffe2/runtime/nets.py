"""A net that has been created in a workspace, and the choice of its executor."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from demitasse.caffe2.runtime import stretches, subnets
from demitasse.caffe2.runtime.cancelling import Cancelled, cancellable
from demitasse.caffe2.runtime.dag import Dag
from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING, NetError
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import schemas, unknown

_SIMPLE = ("", "simple", "simple_refcount", "async_simple")
_DAG = ("dag", "async_dag", "async_scheduling", "async_polling", "parallel", "prof_dag")


def checked_nodes(proto: Any) -> list[NetOperator]:
    """Say at once which operators of a net are missing."""
    kinds = [(kind, i) for i, op in enumerate(proto.op) for kind in subnets.kinds(op)]
    missing = [(kind, i) for kind, i in kinds if kind not in schemas()]
    if missing:
        counts, firsts = Counter(kind for kind, _ in missing), dict(reversed(missing))
        lines = [
            f"  {unknown(kind)}: operator {firsts[kind]}" + f" and {count - 1} more" * (count > 1)
            for kind, count in counts.items()
        ]
        head = f"net {proto.name!r} has unsupported operators:"
        raise NetError("\n".join([head, *lines, WHAT_IS_MISSING]))
    return [NetOperator(op, proto, position) for position, op in enumerate(proto.op)]


def require_inputs(nodes: list[NetOperator], workspace: Any) -> None:
    written: set[str] = set()
    for node in nodes:
        read, made = node.proto.input, node.proto.output
        if subnets.is_control(node.proto):
            with node.explaining():
                uses = subnets.uses(node.proto)
            read = [*read, *(name for name in uses.reads if name not in uses.writes)]
            made = [*made, *uses.writes]
        for name in read:
            if name not in written and not workspace.has_blob(name):
                raise node.error(f"the input blob {name!r} does not exist")
        written.update(made)


class CreatedNet:
    def __init__(self, proto: Any, workspace: Any, is_brief: bool = False) -> None:
        """The proto becomes its own. Nothing in the workspace changes unless the net is sound."""
        if proto.type not in _SIMPLE + _DAG:
            known = ", ".join(_SIMPLE[1:] + _DAG)
            raise NetError(
                f"net {proto.name!r} has type {proto.type!r}, but must be one of {known}"
            )
        self.proto, self.nodes = proto, checked_nodes(proto)
        require_inputs(self.nodes, workspace)
        self._steps = [node.bind(workspace, is_brief) for node in self.nodes]
        self._dag = Dag(self.nodes, self._steps, proto.num_workers) if proto.type in _DAG else None
        self._may_wait = any(node.schema.runner for node in self.nodes)
        self._is_cancelled = False
        self._runs, self._in_order = 0, self._steps

    def cancel(self) -> None:
        """From another thread: make the run fail where it waits for a queue or turns a loop."""
        self._is_cancelled = True

    def run(self) -> None:
        if not self._may_wait:
            self._run()
            return
        try:
            cancellable(self._run, lambda: self._is_cancelled)()
        except Cancelled:
            if not self._is_cancelled:
                raise
            raise NetError(f"net {self.proto.name!r} was cancelled") from None
        finally:
            self._is_cancelled = False

    def _run(self) -> None:
        if self._dag is not None and self._dag.is_safe():
            self._dag.run()
            return
        for step in self._in_order:
            step()
        self._runs += 1
        if self._runs == stretches.RUNS_BEFORE_JOINING:
            self._in_order = stretches.joined(self.nodes, self._steps)

    def benchmark(self, warmups: int, runs: int, each_operator: bool) -> list[float]:
        """The mean milliseconds of a run, and then those of each operator if asked."""
        if warmups < 0 or runs < 1:
            raise NetError(f"cannot time {runs} runs after {warmups} warm-up runs")
        for _ in range(warmups):
            self.run()
        times = []
        for steps in [[self.run], self._steps][: 1 + each_operator]:
            totals = [0.0] * len(steps)
            for _ in range(runs):
                for number, step in enumerate(steps):
                    start = time.perf_counter()
                    step()
                    totals[number] += time.perf_counter() - start
            times += [total * 1e3 / runs for total in totals]
        return times
