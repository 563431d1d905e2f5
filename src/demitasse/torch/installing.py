"""`install` and `uninstall`."""

from __future__ import annotations

import importlib.abc
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from demitasse.torch import scatter
from demitasse.torch.pyg import patching

_STARTUP = os.path.join(os.path.dirname(__file__), "_startup")
_PYG = "torch_geometric"


class _Watcher(importlib.abc.MetaPathFinder):
    """Has PyG patched as soon as it is imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _PYG:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _ThenPatch(spec.loader)
                return spec
        return None


class _ThenPatch(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        if _WATCHER in sys.meta_path:
            patching.apply()


_WATCHER = _Watcher()


def install() -> None:
    """Speed up PyTorch Geometric, and let `import torch_scatter` work where that is absent.

    PyG may be imported, and its layers built, before or after. A second call changes nothing.
    """
    if _STARTUP not in sys.path:
        sys.path.append(_STARTUP)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    if sys.modules.get(_PYG) is not None:
        patching.apply()


def uninstall() -> None:
    """Undo `install`, and free the graphs that were kept."""
    if _STARTUP in sys.path:
        sys.path.remove(_STARTUP)
    if _WATCHER in sys.meta_path:
        sys.meta_path.remove(_WATCHER)
    if sys.modules.get("torch_scatter") is scatter:
        for name in [name for name in sys.modules if name.partition(".")[0] == "torch_scatter"]:
            del sys.modules[name]
    patching.undo()
