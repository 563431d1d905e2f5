"""Ending an operator that waits or loops, when the net or plan around it has been given up."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar


class Cancelled(Exception):
    """It passes up to whoever cancelled, who has a better error to raise."""


_reasons: ContextVar[tuple[Callable[[], object], ...]] = ContextVar("reasons", default=())


def cancellable(work: Callable[[], object], reason: Callable[[], object]) -> Callable[[], None]:
    """The work, for any thread. It is cancelled once `reason()` is true, or with the present."""
    reasons = (*_reasons.get(), reason)

    def run() -> None:
        token = _reasons.set(reasons)
        try:
            work()
        finally:
            _reasons.reset(token)

    return run


def heed() -> None:
    for reason in _reasons.get():
        if reason():
            raise Cancelled
