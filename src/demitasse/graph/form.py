"""`SourceGraph`: the form that every kind of model file is lowered to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from demitasse.eager.arrays import NumPyArray
from demitasse.errors import BadIndex, BadType, BadValue, Error, TooLarge
from demitasse.ir.spec import Spec

#: What a definition, or NumPy under it, raises if a file's arguments make no sense.
_REFUSALS = (Error, ValueError, LookupError, TypeError, ArithmeticError, MemoryError)


class SourceNode(NamedTuple):
    """An operator. An empty name stands for an input or an output that is left out."""

    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Given a `ModelTrace` and the inputs, gives the outputs. None if we lack the operator.
    define: Callable[..., Sequence[Any]] | None

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), "")


class SourceGraph(NamedTuple):
    """Nodes in running order. A name means what the last node before wrote to it."""

    #: What errors call it.
    source: str
    inputs: Mapping[str, Spec | None]
    outputs: Mapping[str, Spec | None]
    weights: Mapping[str, NumPyArray]
    nodes: Sequence[SourceNode]
    #: Inputs that the file declares and nothing reads. They may be given.
    unread: Collection[str] = ()
    #: Those that it was read from.
    files: Collection[Path] = ()

    def unsupported(self) -> dict[str, int]:
        """How often each operator that we lack occurs."""
        return dict(Counter(node.kind for node in self.nodes if node.define is None))


def needed(
    nodes: Sequence[SourceNode], outputs: Iterable[str]
) -> tuple[list[SourceNode], set[str]]:
    """The nodes that lead to some outputs, and the names that they take from outside."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(filter(None, node.outputs)):
            wanted = wanted.difference(node.outputs).union(node.inputs)
            kept.append(node)
    return kept[::-1], wanted - {""}


def listing(names: Collection[Any], most: int = 8) -> str:
    """Quoted, so that no name can pass for part of the message or steer a terminal."""
    shown = ", ".join(repr(name) for name, _ in zip(names, range(most), strict=False))
    return shown + f" and {len(names) - most} more" * (len(names) > most) if names else "none"


@contextmanager
def blaming(culprit: Callable[[], str]) -> Iterator[None]:
    """Say where any error comes from."""
    try:
        yield
    except _REFUSALS as error:
        kind = next((k for k in (TooLarge, BadIndex, BadType) if isinstance(error, k)), BadValue)
        kind = TooLarge if isinstance(error, MemoryError) else kind
        cause = error.__cause__ if isinstance(error, Error) else error
        raise kind(f"{culprit()}: {error}") from cause


def naming(node: SourceNode) -> str:
    return f"{node.kind} {node.label!r}"
