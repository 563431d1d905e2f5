"""Running a plan: steps that repeat nets or other steps, in turn or at once."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from demitasse.caffe2.runtime.cancelling import Cancelled, cancellable
from demitasse.caffe2.runtime.errors import NetError, log
from demitasse.caffe2.runtime.nets import CreatedNet, checked_nodes


def run_plan(proto: Any, workspace: Any) -> None:
    run = _Run(proto)
    for step in proto.execution_step:
        run.check(step)
    for step in proto.execution_step:
        run.execute(step, workspace)


class BackgroundPlan:
    """A plan that runs on a thread of its own. A failure is logged."""

    def __init__(self, proto: Any, workspace: Any) -> None:
        self._has_succeeded = False
        self._thread = threading.Thread(target=self._run, args=[proto, workspace], daemon=True)
        self._thread.start()

    def _run(self, proto: Any, workspace: Any) -> None:
        try:
            run_plan(proto, workspace)
            self._has_succeeded = True
        except Exception as error:
            log.error("plan %r failed: %s", proto.name, error)

    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def is_succeeded(self) -> bool:
        """It waits for the end."""
        self._thread.join()
        return self._has_succeeded


class _Run:
    def __init__(self, plan: Any) -> None:
        self._protos = {net.name: net for net in plan.network}
        if len(self._protos) < len(plan.network):
            raise NetError(f"plan {plan.name!r} has two nets of one name")
        for net in plan.network:
            checked_nodes(net)
        self._nets: dict[tuple[Any, str], CreatedNet] = {}
        self._lock, self._failed = threading.Lock(), threading.Event()

    def check(self, step: Any) -> None:
        rules = {
            "has both nets and substeps": step.network and step.substep,
            "has both should_stop_blob and a count or a criterion": step.should_stop_blob
            and (step.HasField("num_iter") or step.criteria_network),
            "has only_once without should_stop_blob": step.only_once and not step.should_stop_blob,
            "has a report net but no interval": step.report_net and step.report_interval <= 0,
        }
        for name in filter(None, [*step.network, step.criteria_network, step.report_net]):
            rules[f"names the net {name!r}, which is not in the plan"] = name not in self._protos
        for text, is_broken in rules.items():
            if is_broken:
                raise NetError(f"step {step.name!r} {text}")
        for substep in step.substep:
            self.check(substep)

    def _net(self, name: str, workspace: Any) -> CreatedNet:
        with self._lock:
            if (workspace, name) not in self._nets:
                self._nets[workspace, name] = workspace.create_net(self._protos[name], True)
            return self._nets[workspace, name]

    def _running(self, name: str, workspace: Any) -> Callable[[], None]:
        """A net that waits for a queue ends once another step has failed."""
        work = cancellable(self._net(name, workspace).run, self._failed.is_set)

        def run() -> None:
            try:
                work()
            except Cancelled:
                if not self._failed.is_set():
                    raise

        return run

    def execute(self, step: Any, workspace: Any) -> None:
        if not step.create_workspace:
            self._repeat(step, workspace)
            return
        child = type(workspace)(workspace)
        try:
            self._repeat(step, child)
        finally:
            with self._lock:
                self._nets = {key: net for key, net in self._nets.items() if key[0] is not child}

    def _repeat(self, step: Any, workspace: Any) -> None:
        def should_stop() -> bool:
            name = step.should_stop_blob
            return self._failed.is_set() or (bool(name) and _is_true(workspace, name))

        def once(substep: Any) -> Callable[[], None]:
            return lambda: self.execute(substep, workspace)

        nets = [self._running(name, workspace) for name in step.network]
        actions = nets + [once(each) for each in step.substep if not each.run_every_ms]
        reporters = [(each.run_every_ms / 1e3, once(each)) for each in step.substep]
        if step.report_net:
            reporters.append((step.report_interval, self._running(step.report_net, workspace)))
        copies = step.num_concurrent_instances
        is_concurrent = step.substep and (step.concurrent_substeps or copies > 1)
        with self._reporting([reporter for reporter in reporters if reporter[0] > 0]):
            for _ in self._rounds(step, workspace):
                if is_concurrent:
                    self._together(actions * max(copies, 1))
                for action in [] if is_concurrent else actions:
                    action()
                    if should_stop():
                        return
                if should_stop():
                    return

    def _rounds(self, step: Any, workspace: Any) -> Iterator[int]:
        if step.criteria_network:
            net = self._net(step.criteria_network, workspace)
            if len(net.proto.external_output) != 1:
                raise NetError(f"net {net.proto.name!r} is a criterion, so must have one output")
            (test := self._running(step.criteria_network, workspace))()
            while _is_true(workspace, net.proto.external_output[0]):
                yield 0
                test()
        elif step.should_stop_blob:
            yield from range(1) if step.only_once else itertools.count()
        else:
            yield from range(step.num_iter if step.HasField("num_iter") else 1)

    @contextmanager
    def _threads(self, actions: Sequence[Callable[[], None]]) -> Iterator[None]:
        """Run each action on a thread. The first to fail stops every step, and is raised."""
        failures: list[BaseException] = []

        def attempt(action: Callable[[], None]) -> None:
            try:
                action()
            except BaseException as error:
                failures.append(error)
                self._failed.set()

        threads = [threading.Thread(target=attempt, args=[each], daemon=True) for each in actions]
        try:
            for thread in threads:
                thread.start()
            yield
            for thread in threads:
                thread.join()
        except BaseException:
            self._failed.set()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
            raise
        if failures:
            raise failures[0]

    def _together(self, actions: Sequence[Callable[[], None]]) -> None:
        with self._threads(actions):
            pass

    @contextmanager
    def _reporting(self, reporters: Sequence[tuple[float, Callable[[], None]]]) -> Iterator[None]:
        """Each runs at its interval, and once more at the end."""
        ended = threading.Event()

        def periodic(seconds: float, action: Callable[[], None]) -> Callable[[], None]:
            def run() -> None:
                while not ended.wait(seconds):
                    action()
                action()

            return run

        with self._threads([periodic(*reporter) for reporter in reporters]):
            try:
                yield
            finally:
                ended.set()


def _is_true(workspace: Any, name: str) -> bool:
    """A blob that nothing has written yet is false."""
    if not workspace.has_blob(name) or (blob := workspace.blob(name)).value is None:
        return False
    return bool(blob.truth())
