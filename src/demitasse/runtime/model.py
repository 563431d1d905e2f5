"""`Model`: a graph that is compiled as a whole."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.dtypes import DType, NumPyArray, real
from demitasse.ir.randomness import Run
from demitasse.ir.source import Nothing, SourceGraph, Tensors, blaming, listing, needed, trace
from demitasse.ir.spec import Spec
from demitasse.runtime.arrays import as_array
from demitasse.runtime.compiler import Compiler, Define
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import BuildOptions, Tracker, silently

#: How many sets of inputs and outputs a model stays compiled for, and how many graphs of each.
MOST_GRAPHS = 16


class Model:
    """A net that `load` has read. It may be run from several threads at once, and pickled."""

    __module__ = "demitasse"

    def __init__(
        self,
        graph: SourceGraph,
        _track: Tracker = silently,
        _restore: Callable[..., Model] | None = None,
    ) -> None:
        if not isinstance(graph, SourceGraph):
            raise BadType("a Model is made by demitasse.load")
        if missing := graph.unsupported():
            counts = ", ".join(f"{kind!r} ({count})" for kind, count in missing.items())
            counts += f". It uses {graph.opsets}" * bool(graph.opsets)
            raise BadValue(f"{graph.source}: these operators are not supported: {counts}")
        self._graph, self._track, self._runs = graph.owning_weights(), _track, itertools.count()
        self._restore = _restore
        options = BuildOptions(is_model=True, track=_track)
        self._compiler = Compiler(EVALUATOR, options, MOST_GRAPHS, MOST_GRAPHS)

    @property
    def inputs(self) -> dict[str, Spec | None]:
        """What `run` needs. A size, or a whole spec, is None if the file leaves it open."""
        return dict(self._graph.inputs)

    @property
    def outputs(self) -> dict[str, Spec | None]:
        """What `run` gives unless it is asked for others."""
        return dict(self._graph.outputs)

    @property
    def axes(self) -> dict[str, tuple[int | str | None, ...]]:
        """For each input and output of a declared rank, its sizes, with the names of open ones."""
        return dict(self._graph.axes)

    @property
    def metadata(self) -> dict[str, str]:
        """The `metadata_props` of an ONNX file, such as a vocabulary or a sample rate."""
        return dict(self._graph.metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._restore is None:
            raise BadType("only a model that demitasse.load has made can be pickled or copied")
        return self._restore, (self._graph.source, *self._graph.stored)

    def __repr__(self) -> str:
        ends = f"from {listing(self.inputs)} to {listing(self.outputs)}"
        return f"<Model {self._graph.source!r} {ends}>"

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, NumPyArray]:
        """New arrays, by name. The first run compiles, as does the first in which a size changes.

        Args:
            inputs: An array for each input that the outputs need. One for a weight overrides it.
                A sequence is a list of arrays, and an empty optional is None, as in the results.
            outputs: The names of any values in the net. By default, those of `self.outputs`.
        """
        with blaming(lambda: self._graph.source):
            key, request, define = self._call(inputs, outputs)
            with Run(next(self._runs)):
                results: dict[str, NumPyArray] = self._compiler.call(key, request, define)
        return results

    def _call(self, inputs: Any, outputs: Any) -> tuple[Hashable, Request, Define]:
        graph, feeds, names = self._graph, self._feeds(inputs), self._names(outputs)
        arrays, lengths = list(feeds.values()), dict[str, int | None]()
        if graph.containers:
            lengths = {
                n: None if x is None else len(x)
                for n, x in feeds.items()
                if not isinstance(x, np.ndarray)
            }
            arrays = [
                x for n, each in feeds.items() for x in ((each or ()) if n in lengths else [each])
            ]

        def define(values: list[Any], *_: Any) -> dict[str, Any]:
            wanted = needed(graph.nodes, names)[1] - graph.weights.keys() - feeds.keys()
            if unknown := [name for name in names if name in wanted and name not in graph.inputs]:
                raise BadValue(f"it has no value called {listing(unknown)}")
            if missing := sorted(wanted, key=[*graph.inputs, *wanted].index):
                raise BadValue(f"no array was given for the input {listing(missing)}")
            results = trace(graph, _grouped(values, feeds, lengths), names)
            return dict(zip(names, results, strict=True))

        return (names, *feeds, *lengths.items()), Request(arrays).describe(arrays), define

    def _names(self, outputs: Any) -> tuple[str, ...]:
        if outputs is None:
            return tuple(self._graph.outputs)
        names = () if isinstance(outputs, str) or not np.iterable(outputs) else tuple(outputs)
        if not names or not all(isinstance(name, str) and name for name in names):
            raise BadType(f"outputs is {brief(outputs)}, but must be a list of names")
        return tuple(dict.fromkeys(names))

    def _feeds(self, inputs: Any) -> dict[str, Any]:
        graph = self._graph
        if not isinstance(inputs, Mapping):
            kind = type(inputs).__name__
            raise BadType(f"inputs is a {kind}, but must be a dict for {listing(graph.inputs)}")
        names = [name for name in inputs if name not in graph.unread]
        if odd := [x for x in names if x not in graph.inputs and x not in graph.weights]:
            raise BadValue(f"it has no input {listing(odd)}: it takes {listing(graph.inputs)}")
        if graph.containers:
            inputs = {n: None for n, x in graph.containers.items() if x.is_optional} | dict(inputs)
            return {n: _contents(graph, n, inputs[n]) for n in sorted(inputs)}
        return {
            name: _checked(name, inputs[name], graph.inputs.get(name)) for name in sorted(names)
        }


def _contents(graph: SourceGraph, name: str, given: Any) -> Any:
    """An array, a list of them, or None."""
    (is_sequence, is_optional), spec = graph.containers.get(name, (0, 0)), graph.inputs.get(name)
    if is_optional and given is None:
        return None
    if not is_sequence:
        return _checked(name, given, spec)
    if not isinstance(given, list | tuple):
        raise BadType(
            f"the input {name!r} is a {type(given).__name__}, but must be a list of arrays"
        )
    arrays = [_checked(f"{name}[{number}]", x, spec) for number, x in enumerate(given)]
    if len({x.dtype for x in arrays}) > 1:
        raise BadType(f"the arrays of the input {name!r} must have one dtype")
    return arrays


def _grouped(values: Sequence[Any], names: Iterable[str], lengths: Mapping[str, Any]) -> Any:
    rest, found = iter(values), dict[str, Any]()
    for name in names:
        if name not in lengths:
            found[name] = next(rest)
        else:
            length = lengths[name]
            found[name] = Nothing() if length is None else Tensors(itertools.islice(rest, length))
    return found


def _checked(name: str, given: Any, spec: Spec | None) -> NumPyArray:
    """A row-major array in native byte order. Python's numbers take the dtype that is declared."""
    array = as_array(given, called := f"the input {name!r}")
    if array.dtype.kind in "OSU":
        if not all(isinstance(each, str | bytes) for each in array.flat):
            raise BadType(f"{called} holds objects that are neither numbers nor strings")
        dtype = np.dtype(object)
    elif spec and array.dtype == spec.dtype:
        dtype = spec.dtype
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
