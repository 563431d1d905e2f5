"""`caffe2.python.session`: running tasks in this process."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.building.contexts import Managed
from demitasse.caffe2.building.plans import Plan
from demitasse.caffe2.python.task import Task, TaskGroup, WorkspaceType
from demitasse.caffe2.runtime.workspaces import Workspace

__all__ = ["LocalSession"]


class LocalSession(Managed):
    """It works in a workspace, by default the current one."""

    def __init__(self, ws: Workspace | None = None) -> None:
        self._workspace = ws or Workspace.current

    def run(self, runnable: Any, workspace_type: str | None = None) -> None:
        """A group of tasks, whose new blobs are private by default; or a task, a step or a net."""
        if isinstance(group := runnable, TaskGroup):
            kind = workspace_type or group.workspace_type() or WorkspaceType.PRIVATE
        else:
            group = TaskGroup()
            group.add(task := runnable if type(runnable) is Task else Task(runnable, group=group))
            kind = workspace_type or task.workspace_type() or WorkspaceType.GLOBAL
        outer = self._workspace
        is_private = kind == WorkspaceType.PRIVATE
        workspace = Workspace(outer, root_folder=outer.root_folder) if is_private else outer
        workspace.run_plan(Plan(group.get_step()))
        for output in group.outputs():
            output.set([*map(workspace.fetch_blob, output.names)])
