"""The public function that a definition becomes on JAX arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax

from demitasse.errors import BadValue, error_context
from demitasse.ir.arguments import arrays_of
from demitasse.jax import constants, derivatives, devices
from demitasse.ops.arguments import Kind
from demitasse.ops.calls import Call
from demitasse.ops.registry import DEFINITIONS, Definition
from demitasse.runtime.arrays import as_array, as_integers


def bind(public: Callable[..., Any]) -> Callable[..., Any]:
    """A public function of NumPy arrays, as one of JAX's."""
    definition = DEFINITIONS[public]

    def function(*args: Any, **kwargs: Any) -> Any:
        options = definition.named(args, kwargs)
        with error_context(definition.name):
            if options.get("out") is not None:
                raise BadValue("out is given, but JAX arrays cannot be written to")
            if options.get("sparse_grad"):
                raise BadValue("sparse_grad is True, but JAX has only dense gradients")
            for name in definition.arrays:
                if name in options:
                    options[name] = constants.stacked(options[name], name)
            listed = _entries(definition, options)
            if is_traced := _is_traced([*map(options.get, definition.arrays), *listed.values()]):
                options = constants.captured(definition, options)
        names = [name for name in definition.arrays if isinstance(options.get(name), jax.Array)]
        arrays, names = [*map(options.pop, names), *listed.values()], [*names, *listed]
        call = Call(definition, options, names)
        results = derivatives.invoke(call, arrays) if is_traced else devices.compute(call, arrays)
        return definition.packed(results)

    definition.describe(function, "demitasse.jax")
    return function


def _entries(definition: Definition, options: dict[str, Any]) -> dict[str, Any]:
    """Take out the lists of arrays. Entries that are not JAX's are copied, as they may change."""
    found = {}
    for name in definition.lists:
        if isinstance(values := options.get(name), list | tuple) and values:
            take = as_array if definition.kinds[name] is Kind.ARRAYS else as_integers
            for key, value in arrays_of(constants.stacked, options.pop(name), name).items():
                found[key] = value if isinstance(value, jax.Array) else take(value, key).copy()
    return found


def _is_traced(arrays: Iterable[Any]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)
