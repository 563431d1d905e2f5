"""Makes `import caffe2` find the modules of this package."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import os
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING, lacking


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """A module is the same object under both names. A package is an empty one of its own, so
    that `from caffe2.python import name` asks the importers for `caffe2.python.name`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, *rest = name.split(".")
        if root != "caffe2" or rest[:1] not in ([], ["proto"], ["python"]):
            return None
        if (ours := importlib.util.find_spec(f"demitasse.{name}")) is None:
            return None
        is_package = ours.submodule_search_locations is not None
        return ModuleSpec(name, self, origin=ours.origin, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if not hasattr(module, "__path__"):
            sys.modules[name] = ours = importlib.import_module(f"demitasse.{name}")
            vars(ours).setdefault("__getattr__", partial(lacking, name.rpartition(".")[2]))


class _LastResort(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For what no other importer has: a trained model of the zoo, or else a clear error."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("caffe2."):
            return None
        package, _, last = name.rpartition(".")
        message = f"Demitasse has no module {name}; {WHAT_IS_MISSING}"
        if package == "caffe2.python.models":
            zoo = importlib.import_module(f"demitasse.{package}")
            if folder := zoo.folder_of(last):
                return ModuleSpec(
                    name, self, origin=str(folder), loader_state=partial(zoo.nets_in, folder)
                )
            places = ", ".join(map(str, zoo.zoos()))
            message += (
                f". If it is a trained model, put its folder {last}, with init_net.pb and "
                f"predict_net.pb, in one that CAFFE2_MODELS names or in one of {places}"
            )
        # Under the name that was asked for, `from ... import` would put its own message in place.
        raise ModuleNotFoundError(message, name=f"demitasse.{name}")

    def exec_module(self, module: Any) -> None:
        vars(module).update(module.__spec__.loader_state())


_IMPORTER = _Importer()
_STARTUP = os.path.join(os.path.dirname(__file__), "_startup")


def install() -> None:
    """Let `from caffe2.python import core` and the like import this runtime, in workers too."""
    loaded = sys.modules.get("caffe2")
    if loaded is not None and getattr(loaded, "__loader__", None) is not _IMPORTER:
        raise RuntimeError("install() must come first, but another caffe2 is imported already")
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
        sys.meta_path.append(_LastResort())
    if _STARTUP not in sys.path:
        sys.path.insert(1, _STARTUP)  # The first is the script's folder.
