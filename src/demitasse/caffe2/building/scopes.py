"""The name prefix and the device that new operators get. Each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.errors import BadType, BadValue


class _Scopes(threading.local):
    name = ""
    device: Any = None


_scopes = _Scopes()


@contextmanager
def _setting(field: str, value: Any) -> Iterator[None]:
    outer = getattr(_scopes, field)
    setattr(_scopes, field, value)
    try:
        yield
    finally:
        setattr(_scopes, field, outer)


def CurrentNameScope() -> str:
    return _scopes.name


def CurrentDeviceScope() -> Any:
    return _scopes.device


@contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Put `prefix/` before names given as strings, after the outer prefixes unless it `reset`s."""
    if not isinstance(prefix, str):
        raise BadType(f"NameScope: prefix is a {type(prefix).__name__}, but must be a string")
    with _setting("name", ("" if reset else _scopes.name) + (prefix and prefix + "/")):
        yield


@contextmanager
def DeviceScope(scope: Any, node_name: str | None = None) -> Iterator[None]:
    """The node name and the extra information of an outer scope carry over."""
    device, outer = caffe2_pb2.DeviceOption(), _scopes.device
    if isinstance(scope, caffe2_pb2.DeviceOption):
        device.CopyFrom(scope)
    elif scope or not node_name:
        raise BadValue(f"DeviceScope: scope is {scope!r}, but needs a DeviceOption or a node name")
    if node_name:
        device.node_name = node_name
    if outer is not None:
        if outer.HasField("node_name") and not device.HasField("node_name"):
            device.node_name = outer.node_name
        device.extra_info.extend(outer.extra_info)
    device.extra_info.sort()
    with _setting("device", device):
        yield


def EmptyNameScope() -> AbstractContextManager[None]:
    return _setting("name", "")


def EmptyDeviceScope() -> AbstractContextManager[None]:
    return _setting("device", None)
