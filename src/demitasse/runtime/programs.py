"""Running a user's script or module, as `python` would."""

from __future__ import annotations

import builtins
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple


class _Program(NamedTuple):
    code: CodeType
    loader: Any
    file: str | None
    spec: ModuleSpec | None = None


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
    if (program := _module(name) if is_module else _script(Path(name).absolute())) is None:
        print(f"there is no {'module' if is_module else 'file'} {name}", file=sys.stderr)
        return 2
    if is_module:
        sys.argv[0] = program.file or name
    # It stays `__main__` after its last line, for threads and exit handlers that pickle.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=program.file, __loader__=program.loader, __builtins__=builtins)
    vars(main).update(__spec__=program.spec, __package__=program.spec and program.spec.parent)
    exec(program.code, vars(main))
    return 0


def _module(name: str) -> _Program | None:
    """A package stands for its `__main__`."""
    if not importlib.util.find_spec(name.partition(".")[0]):
        return None
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        return _module(f"{name}.__main__")
    return _found_by(spec)


def _script(path: Path) -> _Program | None:
    """So does a folder or a zip file."""
    if not path.exists():
        return None
    if finder := pkgutil.get_importer(str(path)):
        sys.path[0] = str(path)
        return _found_by(finder.find_spec("__main__"))
    sys.path[0] = str(path.resolve().parent)
    if path.suffix == ".pyc":
        compiled: Any = SourcelessFileLoader("__main__", str(path))
        return _Program(compiled.get_code("__main__"), compiled, str(path))
    loader = SourceFileLoader("__main__", str(path))
    return _Program(loader.source_to_code(path.read_bytes(), path), loader, str(path))


def _found_by(spec: Any) -> _Program | None:
    code = spec and spec.loader and spec.loader.get_code(spec.name)
    return _Program(code, spec.loader, spec.origin, spec) if code else None
