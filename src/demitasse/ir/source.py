"""`SourceGraph`: the form that every kind of model file is lowered to."""

from __future__ import annotations

from collections import Counter
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from demitasse.errors import BadIndex, BadType, BadValue, Error, TooLarge
from demitasse.ir.constants import SMALL_BYTES, Weight
from demitasse.ir.context import tracer
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.limits import MOST_NESTING, Budget, check_axes
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.jit.sizes import Leak

#: What a definition, or NumPy under it, raises if a file's arguments make no sense.
_REFUSALS = (Error, ValueError, LookupError, TypeError, ArithmeticError, MemoryError)


class Tensors(tuple[Value, ...]):
    """An ONNX sequence. Its length is known while tracing, so it leaves no step behind."""

    def apart(self) -> Tensors:
        return self


class Nothing(Tensors):
    """An ONNX optional that is empty. One that is not is only what it holds."""


class Container(NamedTuple):
    """What an input is, if not just a tensor. Its spec is that of the tensors within."""

    is_sequence: bool
    is_optional: bool


class SourceNode(NamedTuple):
    """An operator. An empty name stands for an input or an output that is left out."""

    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Given the inputs, gives the outputs. None if we lack the operator.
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
    weights: Mapping[str, NumPyArray | Weight]
    nodes: Sequence[SourceNode]
    #: Inputs that the file declares and nothing reads. They may be given.
    unread: Collection[str] = ()
    #: Those that it was read from.
    files: Collection[Path] = ()
    #: The notes that its file holds.
    metadata: Mapping[str, str] = {}
    #: For inputs and outputs of a declared rank, each axis's size or name, if it has either.
    axes: Mapping[str, tuple[int | str | None, ...]] = {}
    #: Its format, and the bytes and arrays from which that can make it again. Pickles hold this.
    stored: tuple[Any, ...] = ()
    containers: Mapping[str, Container] = {}
    #: The versions of its operators, in words.
    opsets: str = ""

    def owning_weights(self) -> SourceGraph:
        """With a `Weight` for each large array, wherever it has one."""
        owned = {
            id(x): Weight(x)
            for x in self.weights.values()
            if isinstance(x, np.ndarray) and x.nbytes > SMALL_BYTES and x.flags.c_contiguous
        }

        def swapped(part: Any) -> Any:
            if isinstance(part, dict):
                return {name: owned.get(id(x), x) for name, x in part.items()}
            return [owned.get(id(x), x) for x in part] if isinstance(part, list) else part

        return self._replace(weights=swapped(self.weights), stored=(*map(swapped, self.stored),))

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
    except Leak:
        raise
    except _REFUSALS as error:
        kind = next((k for k in (TooLarge, BadIndex, BadType) if isinstance(error, k)), BadValue)
        kind = TooLarge if isinstance(error, MemoryError) else kind
        cause = error.__cause__ if isinstance(error, Error) else error
        raise kind(f"{culprit()}: {error}") from cause


def naming(node: SourceNode) -> str:
    return f"{node.kind} {node.label!r}"


def culprit_of(origin: Sequence[SourceNode]) -> str:
    return " and ".join(map(naming, origin)) or "a copy"


def count_work(steps: int = 1) -> None:
    if (budget := tracer().budget) is not None:
        budget.count_work(steps)


@contextmanager
def _within(node: SourceNode, inputs: Sequence[Any]) -> Iterator[None]:
    def culprit() -> str:
        pairs = zip(node.inputs, inputs, strict=True)
        given = [f"{name!r}, {x.dtype} {x.shape}" for name, x in pairs if isinstance(x, Value)]
        return naming(node) + f" of {'; '.join(given[:4])}" * bool(given)

    within = tracer().within
    within.append(node)
    try:
        with blaming(culprit):
            count_work()
            if len(within) > MOST_NESTING:
                raise BadValue(f"graphs are nested deeper than the limit of {MOST_NESTING}")
            yield
    finally:
        within.pop()


def follow(nodes: Sequence[SourceNode], values: MutableMapping[str, Any]) -> None:
    """Trace some nodes, and add their outputs to the values that have names."""
    graph = tracer().graph
    for node in nodes:
        inputs, known = [values[name] if name else None for name in node.inputs], len(graph.slots)
        with _within(node, inputs):
            if node.define is None:
                raise BadValue("the operator is not supported")
            results = node.define(*inputs)
            for each in results:
                check_axes(each)
            if any(node.outputs[len(results) :]):
                raise BadValue(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
        if not all(tracer().is_weight(x) for x in inputs if isinstance(x, Value)):
            graph.derived |= {x.slot for x in results if isinstance(x, Value) and x.slot >= known}
        values.update(zip(node.outputs, results, strict=False))


def begin(graph: SourceGraph, feeds: Mapping[str, Value | Tensors]) -> dict[str, Any]:
    """Make the current trace that of a model, and give a value for each feed and weight."""
    arrays = [x for each in feeds.values() for x in (each if isinstance(each, Tensors) else [each])]
    held, fed = (sum(x.nbytes for x in each) for each in (graph.weights.values(), arrays))
    tracer().budget = Budget(held, fed)
    for value in arrays:
        check_axes(value)
    return {name: tracer().constant(x) for name, x in graph.weights.items()} | dict(feeds)


def trace(graph: SourceGraph, feeds: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
    """For each output a value, a list of them, or None."""
    values = begin(graph, feeds)
    follow(needed(graph.nodes, outputs)[0], values)
    for name in outputs:
        if isinstance(found := values[name], Tensors):
            values[name] = None if isinstance(found, Nothing) else [*found.apart()]
        elif not isinstance(found, Value):
            raise BadValue(f"the output {name!r} is not a tensor")
    return [values[name] for name in outputs]
