"""Name scopes that use the parameters of other scopes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from demitasse.caffe2.building.scopes import CurrentNameScope
from demitasse.errors import BadValue

__all__ = ["ParameterSharing"]

_overrides: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("overrides", default=())


@contextmanager
def ParameterSharing(shared_scopes: Mapping[str, str]) -> Iterator[None]:
    """A parameter made within a key's scope is that of the value's. Both start at the current."""

    def full(name: str) -> str:
        return CurrentNameScope() + (name and name.rstrip("/") + "/")

    for own, other in shared_scopes.items():
        if full(other).startswith(full(own)):
            raise BadValue(f"the scope {own!r} cannot share with {other!r}, which is within it")
    added = [(full(own), full(other)) for own, other in shared_scopes.items()]
    token = _overrides.set((*_overrides.get(), *added))
    try:
        yield
    finally:
        _overrides.reset(token)


def shared_name(name: str) -> str:
    """The full name of a parameter that is made now."""
    scope = CurrentNameScope()
    for own, other in reversed(_overrides.get()):
        if scope.startswith(own):
            scope = other + scope.removeprefix(own)
    return scope + name
