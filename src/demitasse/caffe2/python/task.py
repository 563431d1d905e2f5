"""`caffe2.python.task`: steps with their setup and their results, to be run in one process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse.caffe2.building.builders import NetBuilder
from demitasse.caffe2.building.contexts import Managed
from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.plans import ExecutionStep, execution_step, to_execution_step
from demitasse.caffe2.building.references import BlobReference, listed, require

__all__ = ["Node", "Task", "TaskGroup", "TaskOutput", "WorkspaceType", "final_output"]


class Node(Managed):
    """The name of a machine. It only names the tasks that are made in its block."""

    def __init__(self, node: Any = "local", **kwargs: Any) -> None:
        self._name, self._kwargs = str(node), kwargs

    def __str__(self) -> str:
        return self._name

    def kwargs(self) -> dict[str, Any]:
        return self._kwargs


class WorkspaceType:
    """Whether the blobs that tasks make are dropped after the run, or stay in the session."""

    PRIVATE, GLOBAL = "private", "global"


class TaskOutput:
    """One blob or a list, whose values a session keeps when it has run the task."""

    def __init__(self, names: Any) -> None:
        self._is_one, self.names = isinstance(names, str | BlobReference), listed(names)
        self._values: list[Any] | None = None

    def set(self, values: Sequence[Any]) -> None:
        self._values = list(values)

    def fetch(self) -> Any:
        require(self._values is not None, "the task has not been run")
        return self._values[0] if self._values and self._is_one else self._values


def _around(name: str, step: ExecutionStep, kind: str, outermost: ExecutionStep) -> ExecutionStep:
    """A step between the blocks that set it up and those that end it, which run in reverse."""

    def blocks(end: str) -> list[ExecutionStep]:
        return [x.as_step() for x in dict.fromkeys(outermost.get_all_attributes(f"{kind}_{end}"))]

    reported = execution_step(f"{name}:body", [*blocks("report"), step])
    return execution_step(name, [*blocks("init"), reported, *reversed(blocks("exit"))])


class Task(Managed):
    """A step that is given, or that the operators of `ops` make in its block.

    Several instances run at once, each in a workspace of its own.
    """

    def __init__(
        self,
        step: Any = None,
        outputs: Any = None,
        workspace_type: str | None = None,
        group: TaskGroup | None = None,
        node: Any = None,
        name: str | None = None,
        num_instances: int | None = None,
    ) -> None:
        self.node = str(Node.current(node, required=False) or Node())
        self.name, self.group = f"{self.node}/{name or 'task'}", TaskGroup.current(group, False)
        self._workspace_type, self._instances = workspace_type, num_instances or 1
        self._step = None if step is None else to_execution_step(step)
        self._outputs: list[TaskOutput] = []
        if outputs is not None:
            self.add_outputs(outputs)
        if self.group is not None:
            self.group.add(self)

    def __enter__(self) -> Task:
        require(self._step is None, f"the task {self.name} has its step already")
        self._builder = _TaskBuilder(_fullname=self.name).__enter__()
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._builder.__exit__(*failure)
        super().__exit__(*failure)

    def _finish(self) -> None:
        self._step = self._builder.as_step()

    def workspace_type(self) -> str | None:
        return self._workspace_type

    def add_output(self, output: Any) -> TaskOutput:
        self._outputs.append(found := output if type(output) is TaskOutput else TaskOutput(output))
        return found

    def add_outputs(self, outputs: Any) -> Any:
        is_list = isinstance(outputs, list | tuple)
        return [*map(self.add_output, outputs)] if is_list else self.add_output(outputs)

    def outputs(self) -> list[TaskOutput]:
        return self._outputs

    def get_step(self) -> ExecutionStep:
        """With its setup. Its last net declares the task's results as its outputs."""
        own = self._step or execution_step(self.name, [])
        step = _around(f"{self.name}:instance", own, "task_instance", own)
        if self._instances > 1:
            step.SetCreateWorkspace(True)
            step = execution_step(
                f"{self.name}:parallel", step, num_concurrent_instances=self._instances
            )
        results = Net(f"{self.name}:output")
        names = dict.fromkeys(name for output in self._outputs for name in output.names)
        results.AddExternalInput(*names)
        results.AddExternalOutput(*names)
        return execution_step(self.name, [_around(self.name, step, "task", own), results])


class _TaskBuilder(NetBuilder):
    _runs_once = True

    def _finish(self) -> None:
        self.freeze()


class TaskGroup(Managed):
    """The tasks that are made in its block. They run at once."""

    def __init__(self, workspace_type: str | None = None) -> None:
        self._workspace_type, self._tasks = workspace_type, list[Task]()

    def add(self, task: Task) -> None:
        self._tasks += [task] * (task not in self._tasks)

    def tasks(self) -> list[Task]:
        return self._tasks

    def workspace_type(self) -> str | None:
        return self._workspace_type

    def outputs(self) -> list[TaskOutput]:
        return [output for task in self._tasks for output in task.outputs()]

    def get_step(self) -> ExecutionStep:
        steps = [task.get_step() for task in self._tasks]
        together = execution_step("tasks", steps, concurrent_substeps=True)
        return _around("group", together, "local", together)


def final_output(blob: Any) -> TaskOutput:
    """Make a blob a result of the current task."""
    output: TaskOutput = Task.current().add_output(blob)
    return output
