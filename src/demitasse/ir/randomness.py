"""Where operators get their random numbers.

In a model, a draw is a function of the seed, the number of the run, and how often the node has
drawn in that run. So a step may be repeated, skipped or moved, as planning does, and threads share
no generator. Elsewhere, each operator keeps one generator.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np


class Run:
    """One run of a model, while it is entered."""

    __slots__ = ("_entropy", "_token", "number")

    def __init__(self, number: int) -> None:
        self.number, self._entropy = number, 0

    def __enter__(self) -> None:
        self._token = _run.set(self)

    def __exit__(self, *_: object) -> None:
        _run.reset(self._token)

    @property
    def entropy(self) -> int:
        """It stands in for the seeds that were not given."""
        self._entropy = self._entropy or int.from_bytes(os.urandom(16), "little")
        return self._entropy


class _Draw(NamedTuple):
    run: Run
    #: How many steps that may draw come before it: of all nodes, and of its own.
    place: int
    turn: int
    #: What tells it from the same step in other turns of the loops around it.
    path: tuple[int, ...]
    generators: dict[RandomStream, Any]


_run: ContextVar[Run | None] = ContextVar("run", default=None)
_draw: ContextVar[_Draw | None] = ContextVar("draw", default=None)
_path: ContextVar[tuple[int, ...]] = ContextVar("path", default=())


@contextmanager
def nested(site: int, turn: int) -> Iterator[None]:
    """Within a step that runs a body: the draws of one turn. `site` tells the step from others."""
    draw = _draw.get()
    token = _path.set((*_path.get(), site, draw.turn if draw else 0, turn + 1))
    try:
        yield
    finally:
        _path.reset(token)


def repeatable(function: Callable[..., Any], place: int, turn: int) -> Callable[..., Any]:
    """The function of a model's step, such that all its calls in one run draw the same numbers."""

    def call(*arrays: Any) -> Any:
        run = _run.get()
        token = _draw.set(_Draw(run, place, turn, _path.get(), {}) if run else None)
        try:
            return function(*arrays)
        finally:
            _draw.reset(token)

    return call


class RandomStream:
    """The random numbers of one operator. `first` makes the generator that a seed starts with."""

    def __init__(self, seed: int | None, first: Callable[..., Any] | None = None) -> None:
        self._seed, self._first = seed, first
        self._kept: dict[int, Any] = {}

    def generator(self) -> Any:
        """Ask for it at each draw."""
        if draw := _draw.get():
            run, place, turn, path, made = draw
            if self not in made:
                if self._seed is None:
                    made[self] = np.random.default_rng([place, len(made), run.entropy, *path])
                elif run.number or turn or path:
                    made[self] = np.random.default_rng([self._seed, turn, run.number, *path])
                else:
                    made[self] = self._started()
            return made[self]
        if self._seed is not None and _run.get():  # For a constant, which each plan draws again.
            return self._started()
        # A forked child goes on with a seeded sequence, and starts an unseeded one of its own.
        owner = os.getpid() if self._seed is None else 0
        return self._kept.get(owner) or self._kept.setdefault(owner, self._started())

    def _started(self) -> Any:
        return (self._first or np.random.default_rng)(self._seed)
