"""Running a user's script or module, as `python` would."""

from __future__ import annotations

import importlib.util
import runpy
import sys
from collections.abc import Callable
from pathlib import Path


def run_program(arguments: list[str], prepare: Callable[[], None], usage: str) -> int:
    """`arguments` are a file, or `-m` and a module, and then its own. Gives the exit status."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(usage)
        return 0
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv:
        print(usage, file=sys.stderr)
        return 2
    prepare()
    name = sys.argv[0]
    if is_module and importlib.util.find_spec(name.partition(".")[0]):
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    elif not is_module and Path(name).exists():
        sys.path[0] = str(Path(name).resolve().parent)
        runpy.run_path(name, run_name="__main__")
    else:
        print(f"there is no {'module' if is_module else 'file'} {name}", file=sys.stderr)
        return 2
    return 0
