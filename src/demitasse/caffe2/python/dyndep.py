"""`caffe2.python.dyndep`. No compiled operators can be loaded, so asking for some only warns."""

from __future__ import annotations

from demitasse.caffe2.runtime.errors import log

_asked_for: set[str] = set()


def InitOpsLibrary(name: str, trigger_lazy: bool = True) -> None:
    if name not in _asked_for:
        log.warning("%s is not loaded: a net that needs its operators will list them", name)
    _asked_for.add(name)


def GetImportedOpsLibraries() -> set[str]:
    return set()
