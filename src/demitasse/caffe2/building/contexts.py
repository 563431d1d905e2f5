"""`Managed`: objects of which each thread has a current one, within a `with` block."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any, ClassVar, TypeVar

from demitasse.caffe2.building.references import require

T = TypeVar("T", bound="Managed")


class _Stacks(threading.local):
    def __init__(self) -> None:
        self.of: dict[type, list[Any]] = defaultdict(list)


_stacks = _Stacks()


class Managed:
    """Each direct subclass has a stack, which its own subclasses share."""

    _family: ClassVar[type]

    def __init_subclass__(cls) -> None:
        if Managed in cls.__bases__:
            cls._family = cls

    @classmethod
    def current(cls, value: Any = None, required: bool = True) -> Any:
        """The value if one is given, or else the innermost."""
        stack = _stacks.of[cls._family]
        found = stack[-1] if value is None and stack else value
        require(found is not None or not required, f"this needs a `with {cls.__name__}()` block")
        return found

    def __enter__(self: T) -> T:
        _stacks.of[self._family].append(self)
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        _stacks.of[self._family].pop()
        if kind is None:
            self._finish()

    def _finish(self) -> None:
        """After a block that did not fail."""
