"""`caffe2.python.net_builder`: nets and plans from `with` blocks."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.building import builders
from demitasse.caffe2.building.builders import NetBuilder, Setup
from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import require

__all__ = ["NetBuilder", "Operations", "ops"]


class Operations:
    """Any operator or method of `Net` that is called on it goes to the current builder's net."""

    #: Blocks that become steps of a plan.
    If, loop, stop_guard = builders.If, builders.Loop, builders.StopGuard
    #: Blocks that become the operators `If` and `While`.
    IfNet, Else = builders.IfNet, builders.Else
    WhileNet, Condition = builders.WhileNet, builders.Condition

    def __getattr__(self, kind: str) -> Any:
        if kind.startswith("_") or NetBuilder.current(required=False) is None:
            raise AttributeError(f"ops.{kind} needs a `with NetBuilder()` block")
        return getattr(self.net(), kind)

    def net(self, net: Net | None = None, name: str | None = None) -> Any:
        """The current net; or a new one with a name; or one that is given, which is added."""
        require(net is None or name is None, "ops.net takes a net or a name, but not both")
        builder = NetBuilder.current()
        return builder.current_net(name) if net is None else builder.add(net)

    def stop_if(self, blob: Any) -> None:
        """Leave the innermost block if the blob is true."""
        NetBuilder.current().stop_if(blob)

    def stop(self) -> None:
        self.stop_if(self.Const(True))

    def task_init(self) -> Setup:
        """A block that runs once, before its task."""
        return Setup("task_init")

    def task_exit(self) -> Setup:
        return Setup("task_exit")

    def task_instance_init(self) -> Setup:
        """A block that each instance of its task runs first."""
        return Setup("task_instance_init")

    def task_instance_exit(self) -> Setup:
        return Setup("task_instance_exit")

    def local_init(self) -> Setup:
        """A block that runs once, before all the tasks of its group."""
        return Setup("local_init")

    def local_exit(self, name: str | None = None) -> Setup:
        return Setup("local_exit", name)

    def task_reporter(self, interval_ms: int = 1000, name: str | None = None) -> Setup:
        """A block that runs at an interval beside its task, and once more at the end."""
        return Setup("task_report", name, interval_ms)

    def local_reporter(self, interval_ms: int = 1000, name: str | None = None) -> Setup:
        return Setup("local_report", name, interval_ms)


ops = Operations()
