"""A call of an operator, or of a derivative of it, as a function of a flat list of arrays.

This is what PyTorch and JAX record. It keeps nothing from the forward pass, so a derivative is a
call like any other, which they can trace, batch and differentiate again.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from demitasse import ir
from demitasse.errors import BadValue, error_context
from demitasse.ir.containers import PackedTable, Packing, arrays_in
from demitasse.ir.dtypes import is_float, real
from demitasse.ir.graph import needed_by
from demitasse.ir.interpreter import using
from demitasse.ir.primitive import Array, Arrays
from demitasse.ir.spec import Spec
from demitasse.ir.tracer import Tracer
from demitasse.ops.arguments import Arguments
from demitasse.ops.quantized_rows import checked_table
from demitasse.ops.registry import NUMPY, Definition, Runner
from demitasse.passes import autodiff
from demitasse.runtime.compiler import Define
from demitasse.runtime.evaluator import EVALUATOR


@dataclass(slots=True)
class Call:
    definition: Definition
    #: The arguments that are not in the list of arrays.
    options: dict[str, Any]
    #: One for each array: a parameter, an entry such as `arrays[2]`, or `grads[0]` and so on.
    names: Sequence[str]
    #: The format of the first array, if it is the bytes of quantized rows.
    packing: Packing | None = None
    #: For each order of derivative, the arrays whose gradients are its results. The `grads` are
    #: those of each order's results in turn, from the function's own on. Any may be None.
    wrt: tuple[tuple[str, ...], ...] = ()

    def derivative(self, results: int, wanted: Iterable[bool]) -> Call:
        """The call that takes these arrays, then a gradient for each result."""
        wrt = tuple(itertools.compress(self.names, wanted))
        names = [*self.names]
        known = len(names) - names.index("grads[0]") if self.wrt else 0
        for number in range(known, known + results):
            names.append(f"grads[{number}]")
        return Call(self.definition, self.options, names, self.packing, (*self.wrt, wrt))

    def tangent(self, has_tangent: Sequence[bool], wanted: Iterable[bool]) -> Call:
        """Forward mode. A gradient is linear in its seeds, so its own gradient is the tangent.

        The call takes these arrays, then for each result zeros (or None, unless it `has_tangent`),
        then a tangent for each `wanted` array.
        """
        options = {name: x for name, x in self.options.items() if name != "sparse_grad"}
        dense = Call(self.definition, options, self.names, self.packing, self.wrt)
        first = dense.derivative(len(has_tangent), wanted)
        return first.derivative(len(first.wrt[-1]), [*[False] * len(self.names), *has_tangent])

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        arguments = dict(self.options)
        for name, array in zip(self.names, arrays, strict=True):
            if name[-1] == "]":
                arguments.setdefault(name.partition("[")[0], []).append(array)
            else:
                arguments[name] = array
        return arguments

    @property
    def writes(self) -> bool:
        return bool(self.definition.targets) or "out" in self.names

    def results(self, arrays: Arrays, runner: Runner = NUMPY, kept: Any = ()) -> Sequence[Any]:
        """Of the runner's own arrays, which are of the `kept` types if they are not NumPy's."""
        with error_context(self.definition.name):
            if not self.writes:
                rest = Arguments(self.definition.kinds, self.options, kept)
                key, define = self.function(rest)
                request = runner.request([*arrays, *rest.arrays], rest)
                return runner.compiler.call(key, request, define)  # type: ignore[no-any-return]
            given = self.arguments(arrays)
            if self.packing:
                given[self.names[0]] = checked_table(arrays[0], self.packing)
            self.definition.run(Arguments(self.definition.kinds, given, kept), runner)
        return ()

    def function(self, rest: Arguments) -> tuple[Hashable, Define]:
        """A call that only reads, for a compiler. It takes these arrays, then those of `rest`."""
        key = self.definition, self.packing, self.wrt, *self.names, None, *rest.parts
        return key if rest.is_keyed else None, partial(self._traced, rest)

    def _traced(self, rest: Arguments, values: Arrays, *sorts: Sequence[Any]) -> Sequence[Any]:
        options = rest.joined(values[len(self.names) :], *sorts)
        call = Call(self.definition, options, self.names, self.packing, self.wrt)
        return call.traced(values[: len(self.names)])

    def traced(self, values: Arrays) -> Sequence[Any]:
        arguments = self.arguments(values)
        grads, named = arguments.pop("grads", []), dict(zip(self.names, values, strict=True))
        if self.packing:
            arguments[self.names[0]] = checked_table(values[0], self.packing)
        if not self.wrt:
            return _flat(self.definition.function(**arguments))
        with autodiff.recording(checks=False) as nodes:
            results = _flat(self.definition.function(**arguments))
        used = 0
        for order, names in enumerate(self.wrt, 1):
            wanted: list[Any] = [named.get(name) for name in names]
            fit = all(x is not None and is_float(x.dtype) for x in wanted)
            if len(grads) < used + len(results) or not fit:
                raise BadValue(f"wrt is {names} with {len(grads)} grads, which do not fit the call")
            seeds = [
                (result, seed(result, grads[number], f"grads[{number}]"))
                for number, result in enumerate(results, used)
                if grads[number] is not None
            ]
            with ExitStack() as stack:
                more = stack.enter_context(autodiff.recording()) if order < len(self.wrt) else []
                used, results = used + len(results), autodiff.gradients(nodes, seeds, wanted)
            nodes += more
        return results

    def specs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Those of the results. Sizes may be symbolic, and are None if they depend on values.

        An input is a `Spec`, or an array whose values may decide a size.
        """
        if self.wrt:
            return [inputs[self.names.index(name)] for name in self.wrt[-1]]
        with error_context(self.definition.name), using(Tracer(EVALUATOR, unknown="none")):
            return [Spec(x.shape, x.dtype) for x in self.traced(_values_of(inputs))]

    def flops(self, inputs: Sequence[Any]) -> int:
        """By the cost rules, for inputs as in `specs`. Work that depends on values is left out."""
        with using(Tracer(EVALUATOR, unknown="none")) as tracer:
            results = arrays_in(self.traced(_values_of(inputs)))
        nodes = needed_by(tracer.graph.nodes, results) if self.wrt else tracer.graph.nodes
        return sum([node.cost().flops or 0 for node in nodes if node.has_kernel])

    def unread(self, inputs: Sequence[Spec | None], wanted: Sequence[bool]) -> list[int] | None:
        """The numbers of the arrays of which the `wanted` gradients need only shape and dtype.

        That holds at any sizes, so those that depend on values are made up. It is None if an
        argument or a result is empty, since the gradients of such a call may read less.
        """
        with using(Tracer(EVALUATOR, unknown="guess")) as tracer:
            count = self.names.index("grads[0]") if self.wrt else len(self.names)
            values, grads = _values_of(inputs[:count]), iter(inputs[count:])
            plain = Call(self.definition, self.options, self.names[:count], self.packing)
            results = plain.traced(values)
            for names in self.wrt:
                for result, grad in zip(results, grads, strict=False):
                    values.append(grad and tracer.input(result.shape, grad.dtype))
                results = [values[self.names.index(name)] for name in names]
            seeds = [tracer.input(x.shape, x.dtype) if is_float(x.dtype) else None for x in results]
            start, derivative = len(tracer.graph.nodes), self.derivative(len(seeds), wanted)
            found = arrays_in(derivative.traced([*values, *seeds]))
        constants = [tracer.graph.slots[slot] for slot in tracer.graph.constants]
        if any(x is not None and 0 in x.shape for x in [*values, *constants, *seeds]):
            return None
        nodes = needed_by(tracer.graph.nodes[start:], found)
        read = {x.slot for x in [*found, *[y for node in nodes for y in node.values]]}
        return [n for n, x in enumerate(values) if x is not None and x.slot not in read]


def _values_of(inputs: Sequence[Any]) -> list[Any]:
    return [
        ir.tracer().input(x.shape, x.dtype)
        if isinstance(x, Spec)
        else x
        if x is None
        else ir.constant(x)
        for x in inputs
    ]


def seed(result: Array, grad: Array, name: str) -> Array:
    """The gradient of a result, checked."""
    real(grad.dtype, name)
    if grad.shape != result.shape:
        raise BadValue(f"{name} has shape {grad.shape}, but the result has shape {result.shape}")
    return grad


def _flat(result: Any) -> Sequence[Any]:
    if type(result) is tuple or type(result) is list:
        return result
    return () if result is None else [result._bytes if isinstance(result, PackedTable) else result]
