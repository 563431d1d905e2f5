"""`Model`: a graph that is compiled for each set of input shapes."""

from __future__ import annotations

import itertools
import os
from collections import OrderedDict, deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from demitasse.eager.arrays import NumPyArray, as_array
from demitasse.errors import BadType, BadValue, brief
from demitasse.graph import passes, tracing
from demitasse.graph.constants import Store
from demitasse.graph.executable import Executable, Tracker, silently
from demitasse.graph.flow import Flow
from demitasse.graph.form import SourceGraph, blaming, listing, needed
from demitasse.graph.randomness import Run
from demitasse.graph.steps import Stale
from demitasse.ir.dtypes import DType, real
from demitasse.ir.spec import Spec
from demitasse.jit import llvm

#: How many sets of input shapes and of outputs a model stays compiled for.
MOST_PLANS = 16


class Model:
    """A net that `load` has read. It may be run from several threads at once."""

    __module__ = "demitasse"

    def __init__(self, graph: SourceGraph, _track: Tracker = silently) -> None:
        if not isinstance(graph, SourceGraph):
            raise BadType("a Model is made by demitasse.load")
        if missing := graph.unsupported():
            counts = ", ".join(f"{kind!r} ({count})" for kind, count in missing.items())
            raise BadValue(f"{graph.source}: these operators are not supported: {counts}")
        self._graph, self._store = graph, Store()
        self._plans: OrderedDict[Hashable, Executable] = OrderedDict()
        self._arenas: deque[NumPyArray] = deque(maxlen=os.cpu_count())
        self._track, self._runs = _track, itertools.count()

    @property
    def inputs(self) -> dict[str, Spec | None]:
        """What `run` needs. A size, or a whole spec, is None if the file leaves it open."""
        return dict(self._graph.inputs)

    @property
    def outputs(self) -> dict[str, Spec | None]:
        """What `run` gives unless it is asked for others."""
        return dict(self._graph.outputs)

    def __repr__(self) -> str:
        ends = f"from {listing(self.inputs)} to {listing(self.outputs)}"
        return f"<Model {self._graph.source!r} {ends}>"

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, NumPyArray]:
        """New arrays, by name. The first run with each set of shapes plans and compiles.

        Args:
            inputs: An array for each input that the outputs need. One for a weight overrides it.
            outputs: The names of any values in the net. By default, those of `self.outputs`.
        """
        with blaming(lambda: self._graph.source):
            feeds, names = self._feeds(inputs), self._names(outputs)
            key = names, *[(name, x.shape, x.dtype) for name, x in feeds.items()]
            with Run(next(self._runs)):
                return dict(zip(names, self._results(key, feeds, names), strict=True))

    def _results(
        self, key: Hashable, feeds: dict[str, NumPyArray], names: Sequence[str]
    ) -> list[NumPyArray]:
        arrays = list(feeds.values())
        if (known := self._plans.get(key)) is not None:
            with suppress(KeyError):
                self._plans.move_to_end(key)
            with suppress(Stale):
                return known.run(arrays, self._arenas)
        # This lock is held across a fork. Under it, threads do not each pack the same weights.
        with llvm.lock:
            front, values = self._trace(feeds, names)
            executable = self._compile(front, values)
            if front.is_reusable:
                self._plans[key] = executable
                if len(self._plans) > MOST_PLANS:
                    self._plans.popitem(last=False)
        try:
            return executable.run(arrays, self._arenas)
        except Stale:  # A shape hangs on how a value was rounded.
            return [front.compute(value).copy() for value in values]

    def _trace(self, feeds: Mapping[str, NumPyArray], names: Sequence[str]) -> tuple[Any, Any]:
        graph = self._graph
        wanted = needed(graph.nodes, names)[1] - graph.weights.keys() - feeds.keys()
        if unknown := [name for name in names if name in wanted and name not in graph.inputs]:
            raise BadValue(f"it has no value called {listing(unknown)}")
        if missing := sorted(wanted, key=[*graph.inputs, *wanted].index):
            raise BadValue(f"no array was given for the input {listing(missing)}")
        return tracing.trace(graph, feeds, names)

    def _compile(self, front: Any, values: Any, apart: bool = False) -> Executable:
        passes.optimize(flow := Flow(front, values, self._store))
        return Executable(flow, apart, self._track)

    def _names(self, outputs: Any) -> tuple[str, ...]:
        if outputs is None:
            return tuple(self._graph.outputs)
        names = () if isinstance(outputs, str) or not np.iterable(outputs) else tuple(outputs)
        if not names or not all(isinstance(name, str) and name for name in names):
            raise BadType(f"outputs is {brief(outputs)}, but must be a list of names")
        return tuple(dict.fromkeys(names))

    def _feeds(self, inputs: Any) -> dict[str, NumPyArray]:
        graph = self._graph
        if not isinstance(inputs, Mapping):
            kind = type(inputs).__name__
            raise BadType(f"inputs is a {kind}, but must be a dict for {listing(graph.inputs)}")
        names = [name for name in inputs if name not in graph.unread]
        if odd := [x for x in names if x not in graph.inputs and x not in graph.weights]:
            raise BadValue(f"it has no input {listing(odd)}: it takes {listing(graph.inputs)}")
        return {
            name: _checked(name, inputs[name], graph.inputs.get(name)) for name in sorted(names)
        }


def _checked(name: str, given: Any, spec: Spec | None) -> NumPyArray:
    """A row-major array in native byte order. Python's numbers take the dtype that is declared."""
    array = as_array(given, called := f"the input {name!r}")
    if array.dtype.kind in "OSU":
        if not all(isinstance(each, str | bytes) for each in array.flat):
            raise BadType(f"{called} holds objects that are neither numbers nor strings")
        dtype = np.dtype(object)
    else:
        dtype = real(array.dtype, called)
    is_plain = isinstance(given, list | tuple | int | float) and not hasattr(given, "dtype")
    if spec and is_plain and np.can_cast(dtype, spec.dtype, "same_kind"):
        array = np.array(given, dtype := spec.dtype)
    check_fits(name, array.shape, dtype, spec)
    return np.asarray(array, dtype, order="C")


def check_fits(name: str, shape: Sequence[Any], dtype: DType, spec: Spec | None) -> None:
    if spec is None:
        return
    if dtype != spec.dtype:
        raise BadType(f"the input {name!r} has dtype {dtype}, but must have dtype {spec.dtype}")
    sizes = zip(spec.shape, shape, strict=False)
    if len(spec.shape) != len(shape) or any(want not in (size, None) for want, size in sizes):
        raise BadValue(f"the input {name!r} has shape {shape}, but must have shape {spec.shape}")
