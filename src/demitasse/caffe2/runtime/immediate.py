"""Immediate mode, in which each operator also runs as it is built, in a workspace apart."""

from __future__ import annotations

import tempfile
from typing import Any

from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.workspaces import Workspace

#: While the mode is on, its workspace and the root folder of that.
_active: list[tuple[Workspace, tempfile.TemporaryDirectory[str]]] = []


def IsImmediate() -> bool:
    return bool(_active)


def StartImmediate(i_know: bool = False) -> None:
    """Start afresh, even if the mode is on."""
    StopImmediate()
    folder = tempfile.TemporaryDirectory(prefix="caffe2_immediate.")
    _active.append((Workspace(root_folder=folder.name), folder))


def StopImmediate() -> None:
    while _active:
        _active.pop()[1].cleanup()


def workspace() -> Workspace:
    if not _active:
        raise NetError("immediate mode is off: StartImmediate must come first")
    return _active[0][0]


def ImmediateBlobs() -> list[str]:
    return sorted(workspace().blobs)


def RunOperatorImmediate(op: Any) -> None:
    workspace().run_operator(op)


def FetchImmediate(name: Any) -> Any:
    return workspace().fetch_blob(name)


def FeedImmediate(name: Any, arr: Any, device_option: Any = None) -> bool:
    return workspace().feed_blob(name, arr, device_option)
