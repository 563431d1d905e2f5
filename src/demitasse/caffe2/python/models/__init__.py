"""`caffe2.python.models`: builders of well-known nets, and trained models of the zoo.

A trained model is a folder with `init_net.pb` and `predict_net.pb`. It is imported under the
folder's name, as a module with those two nets. No Python in the folder is run.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from demitasse.caffe2.runtime.files import read_net

_NETS = "init_net", "predict_net"


def zoos() -> list[Path]:
    """The folders in which a model's folder is looked for, in order."""
    named = [Path(each) for each in os.environ.get("CAFFE2_MODELS", "").split(os.pathsep) if each]
    return [*named, Path(os.path.expanduser("~/.caffe2/models")), Path.cwd()]


def folder_of(name: str) -> Path | None:
    folders = (zoo / name for zoo in zoos())
    return next((x for x in folders if any((x / f"{net}.pb").exists() for net in _NETS)), None)


def nets_in(folder: Path) -> dict[str, Any]:
    return {net: read_net(folder / f"{net}.pb") for net in _NETS}
