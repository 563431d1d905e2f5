"""A call of a public function, or of a derivative of it, as a function of a flat list of arrays.

This is what PyTorch and JAX record. It keeps nothing from the forward pass, so a derivative is a
call like any other, which they can trace, batch and differentiate again.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from demitasse.eager.front import NUMPY
from demitasse.errors import BadValue, Error, error_context
from demitasse.ir.containers import PackedTable, Packing
from demitasse.ir.dtypes import is_float, real
from demitasse.ir.primitive import Array, Arrays, Front, Primitive
from demitasse.ir.spec import Spec
from demitasse.ops.deferred import Deferring, Forcing
from demitasse.ops.inference import Reckoner, packed
from demitasse.ops.reading import Reading
from demitasse.ops.tape import Tape


class Definition:
    """A function of a `Front`, with its public parameters sorted by their annotations."""

    def __init__(self, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[1:]
        self.function, self.name = function, function.__name__
        self.signature = signature.replace(parameters=parameters)
        self.positional = tuple([p.name for p in parameters if p.kind is not p.KEYWORD_ONLY])
        self.arrays = tuple([p.name for p in parameters if p.annotation.startswith("Array")])
        self.lists = tuple([p.name for p in parameters if p.annotation == "Sequence[ArrayLike]"])

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All arguments by name. The function itself refuses unknown and missing ones."""
        # The compiler of PyTorch 2.9 takes `strict=False` for True.
        arguments = dict(zip(self.positional, args))  # noqa: B905
        arguments.update(kwargs)
        if len(arguments) != len(args) + len(kwargs):
            self.signature.bind(*args, **kwargs)
        return arguments

    def describe(self, public: Any, module: str) -> None:
        """Give a front's function this one's name and signature."""
        public.__name__ = public.__qualname__ = self.name
        public.__module__, public.__signature__ = module, self.signature
        summary = (self.function.__doc__ or "").partition("\n")[0]
        public.__doc__ = f"{summary}\n\nThe arguments are those of `demitasse.{self.name}`."
        # Tracebacks name a function by its code, and compilers key their caches by it.
        public.__code__ = public.__code__.replace(co_name=self.name)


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

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        arguments = dict(self.options)
        for name, array in zip(self.names, arrays, strict=True):
            if name[-1] == "]":
                arguments.setdefault(name.partition("[")[0], []).append(array)
            else:
                arguments[name] = array
        return arguments

    def results(self, front: Front, arrays: Arrays) -> Sequence[Any]:
        arguments = self.arguments(arrays)
        try:
            if self.packing:
                arguments[self.names[0]] = front.packed_table(arrays[0], self.packing)
            if self.wrt:
                return self._gradients(front, arguments.pop("grads", []), arguments)
            return _flat(self.definition.function(front, **arguments))
        except Error as error:
            error.operator = self.definition.name
            raise

    def specs(self, inputs: Sequence[Spec | None]) -> Sequence[Any]:
        """Those of the results. Sizes may be symbolic, and are None if they depend on values."""
        if self.wrt:
            return [inputs[self.names.index(name)] for name in self.wrt[-1]]
        arguments = self.arguments(inputs)
        if self.packing:
            arguments[self.names[0]] = packed(inputs[0], self.packing)
        with error_context(self.definition.name):
            return _flat(self.definition.function(_ShapesOnly(NUMPY), **arguments))

    def unread(self, inputs: Sequence[Spec | None], wanted: Sequence[bool]) -> list[int]:
        """The numbers of the arrays of which the `wanted` gradients need only shape and dtype."""
        inputs = self._with_made_up_grads(inputs) if self.wrt else inputs
        results = self.results(Reading(NUMPY), inputs)
        grads = [Spec(x.shape, x.dtype) if is_float(x.dtype) else None for x in results]
        reading = Reading(NUMPY)
        self.derivative(len(grads), wanted).results(reading, [*inputs, *grads])
        return [n for n, x in enumerate(inputs) if x is not None and id(x) not in reading.read]

    def _with_made_up_grads(self, inputs: Sequence[Spec | None]) -> Sequence[Spec | None]:
        """`Reading` makes up the sizes that depend on values, and the `grads` must fit those."""
        first = self.names.index("grads[0]")
        fitted, grads = [*inputs[:first]], iter(inputs[first:])
        plain = Call(self.definition, self.options, self.names[:first], self.packing)
        results = plain.results(Reading(NUMPY), fitted)
        for names in self.wrt:
            for result, grad in zip(results, grads, strict=False):
                fitted.append(None if grad is None else Spec(result.shape, grad.dtype))
            results = [fitted[self.names.index(name)] for name in names]
        return fitted

    def _gradients(self, front: Front, grads: Arrays, arguments: dict[str, Any]) -> Sequence[Any]:
        tape, used = Tape(Deferring(front)), 0
        results = _flat(self.definition.function(tape, **arguments))
        for order, names in enumerate(self.wrt, 1):
            if len(grads) < used + len(results) or not set(names) <= set(tape.arguments):
                raise BadValue(f"wrt is {names} with {len(grads)} grads, which do not fit the call")
            outer: Any = Forcing(front) if order == len(self.wrt) else Tape(Deferring(front), tape)
            seeds = [
                (result, seed(outer, result, grads[number], f"grads[{number}]"))
                for number, result in enumerate(results, used)
                if grads[number] is not None
            ]
            used, found = used + len(results), tape.backward(outer, seeds, names)
            tape, results = outer, [found[name] for name in names]
        return results


def seed(front: Front, result: Array, grad: Any, name: str) -> Array:
    """The gradient of a result, checked."""
    grad = front.array(grad, name)
    real(grad.dtype, name)
    if grad.shape != result.shape:
        raise BadValue(f"{name} has shape {grad.shape}, but the result has shape {result.shape}")
    return grad


def _flat(result: Any) -> Sequence[Any]:
    if type(result) is tuple or type(result) is list:
        return result
    return () if result is None else [result._bytes if isinstance(result, PackedTable) else result]


class _ShapesOnly(Reckoner):
    """Integers that are constants of the call keep their values, and so can decide a size."""

    def integers(self, value: Any, name: str) -> Array:
        return self.array(value, name) if isinstance(value, Spec) else NUMPY.integers(value, name)

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        is_traced = any(isinstance(each, Spec) for each in inputs)
        return super().count(op, inputs) if is_traced else NUMPY.count(op, inputs)

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        """With no cost rule, which would compare symbolic sizes and so restrict them."""
        return op.shapes(inputs)
