"""The public function that a definition becomes on JAX arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from demitasse.eager.calls import Call, Definition
from demitasse.eager.front import DEFINITIONS
from demitasse.errors import BadValue, speaking_as
from demitasse.jax import devices
from demitasse.ops.dtypes import is_float
from demitasse.ops.spec import Spec

P = ParamSpec("P")
R = TypeVar("R")


def bind(public: Callable[P, Any], returns: type[R]) -> Callable[P, R]:
    """A public function of NumPy arrays, as one of JAX's."""
    definition = Definition(DEFINITIONS[public])

    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        options = definition.named(args, kwargs)
        with speaking_as(definition.name):
            if options.get("out") is not None:
                raise BadValue("out is given, but JAX arrays cannot be written to")
            if options.get("sparse_grad"):
                raise BadValue("sparse_grad is True, but JAX has only dense gradients")
        names = [name for name in definition.arrays if isinstance(options.get(name), jax.Array)]
        arrays = [options.pop(name) for name in names]
        for name in definition.arrays:  # A compiled function must not see them change.
            if isinstance(options.get(name), list | np.ndarray) and _is_traced(arrays):
                options[name] = copy.deepcopy(options[name])
        results = _invoke(Call(definition, options, names), arrays)
        return results[0] if len(results) == 1 else tuple(results)

    definition.describe(function, "demitasse.jax")
    return function


def _is_traced(arrays: Sequence[Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def _invoke(call: Call, arrays: Sequence[Any]) -> list[Any]:
    if not _is_traced(arrays):
        return _evaluate(call, *arrays)
    # `jit` keeps one trace for all who differentiate it, each for arguments of their own, and does
    # not tell `backward` whose turn it is. So this holds what any of them has wanted.
    wanted = [False] * len(arrays)

    def forward(*primals: Any) -> tuple[list[Any], list[Any]]:
        values = [None if each is None else each.value for each in primals]
        for number, each in enumerate(primals):
            if each is not None and each.perturbed and is_float(each.value.dtype):
                wanted[number] = True
        return _invoke(call, values), values

    def backward(values: list[Any], grads: list[Any]) -> tuple[Any, ...]:
        given = [None if isinstance(g, SymbolicZero) or not is_float(g.dtype) else g for g in grads]
        if not any(wanted) or all(grad is None for grad in given):
            return (None,) * len(values)
        found = iter(_invoke(call.derivative(len(grads), wanted), [*values, *given]))
        return tuple([next(found) if want else None for want in wanted])

    function = jax.custom_vjp(partial(_evaluate, call))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(*arrays)


def _evaluate(call: Call, *arrays: Any) -> list[Any]:
    """At once if the values are known, otherwise as a callback from the compiled program."""
    if not _is_traced(arrays):
        return devices.compute(call, arrays)
    specs = call.specs([None if x is None else Spec(x.shape, x.dtype) for x in arrays])
    with speaking_as(call.definition.name):
        if any(None in spec.shape for spec in specs):
            if "ids" in call.names:
                raise BadValue("num_segments must be given where the values of ids cannot be read")
            raise BadValue("the size of the result depends on values, so give ids or segments")
    return devices.stage(call, arrays, specs)
