"""`caffe2.python.optimizer_context`: optimizers for some of a model's parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from demitasse.errors import BadValue

__all__ = ["DEFAULT_OPTIM", "OptimizerContext", "UseOptimizer"]

DEFAULT_OPTIM = "DEFAULT"
_current: ContextVar[OptimizerContext | None] = ContextVar("optimizers", default=None)


class OptimizerContext:
    def __init__(self, optimizers: Mapping[str, Any] | None = None) -> None:
        self._optimizers = dict(optimizers or {})

    @staticmethod
    def current() -> OptimizerContext:
        return _current.get() or OptimizerContext()

    def has_optimizer(self, name: str) -> bool:
        return name in self._optimizers

    def get_optimizer(self, name: str) -> Any:
        if not self.has_optimizer(name):
            raise BadValue(f"no optimizer is in use for {name!r}")
        return self._optimizers[name]


@contextmanager
def UseOptimizer(optim_or_dict: Any) -> Iterator[None]:
    """Parameters made in the block get this optimizer, or that for their tag in this dict."""
    given = optim_or_dict if isinstance(optim_or_dict, Mapping) else {DEFAULT_OPTIM: optim_or_dict}
    token = _current.set(OptimizerContext({**OptimizerContext.current()._optimizers, **given}))
    try:
        yield
    finally:
        _current.reset(token)
