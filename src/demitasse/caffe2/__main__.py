"""usage: python -m demitasse.caffe2 script.py [argument ...]
       python -m demitasse.caffe2 -m module [argument ...]

Runs a Caffe2 program unchanged."""

from __future__ import annotations

import importlib.util
import runpy
import sys
from pathlib import Path

from demitasse.caffe2 import install


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv:
        print(__doc__, file=sys.stderr)
        return 2
    install()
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


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
