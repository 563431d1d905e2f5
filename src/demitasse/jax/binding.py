"""The public function that a definition becomes on JAX arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from demitasse.errors import BadValue, error_context
from demitasse.ir.arguments import arrays_of
from demitasse.ir.dtypes import is_float
from demitasse.ir.spec import Spec
from demitasse.jax import constants, devices, staging
from demitasse.jax.devices import Unread
from demitasse.ops.arguments import Kind
from demitasse.ops.calls import Call
from demitasse.ops.quantized_rows import QuantizedRows
from demitasse.ops.reductions import embedding_bag
from demitasse.ops.registry import DEFINITIONS, Definition
from demitasse.runtime.arrays import as_array, as_integers

_BAG = DEFINITIONS[embedding_bag]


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
        if is_traced:
            known = [None if isinstance(x, jax.core.Tracer) else x for x in arrays]
            results = _invoke(call, arrays, known)
        else:
            results = devices.compute(call, arrays)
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


def _invoke(call: Call, arrays: Sequence[Any], known: Sequence[Any] = ()) -> list[Any]:
    """`known` has the arrays that the caller did not trace, as `custom_vjp` will trace them all."""
    if not _is_traced(arrays):
        return devices.compute(call, arrays)
    # `jit` keeps one trace for all who differentiate it, each for arguments of their own, and does
    # not tell `backward` whose turn it is. So this holds what any of them has wanted.
    wanted = [False] * len(arrays)
    # What is saved must then suit them all.
    may_want = [isinstance(x, jax.core.Tracer) and is_float(x.dtype) for x in arrays]
    later = _on_gathered_rows(call)

    def forward(*primals: Any) -> tuple[list[Any], list[Any]]:
        values = [each.value if isinstance(each, CustomVJPPrimal) else each for each in primals]
        for number, each in enumerate(primals):
            if isinstance(each, CustomVJPPrimal) and each.perturbed and is_float(each.value.dtype):
                wanted[number] = True
        held = values if later is call else _with_gathered_rows(call, values)
        return _invoke(call, values, known), _saved(later, held, may_want)

    def backward(values: list[Any], grads: list[Any]) -> tuple[Any, ...]:
        given = [None if isinstance(g, SymbolicZero) or not is_float(g.dtype) else g for g in grads]
        if not any(wanted) or all(grad is None for grad in given):
            return (None,) * len(wanted)
        found = iter(_invoke(later.derivative(len(grads), wanted), [*values, *given]))
        return tuple([next(found) if want else None for want in wanted])

    function = jax.custom_vjp(partial(_evaluate, call, known))
    function.defvjp(forward, backward, symbolic_zeros=True)
    if staging.is_in_shard_map():  # Which takes symbolic zeros only under `jit`.
        return list(jax.jit(lambda *given: function(*staging.varying_alike(given)))(*arrays))
    return function(*arrays)


def _on_gathered_rows(call: Call) -> Call:
    """Quantized rows are read in place, and may have changed by the time of the gradient.

    So that of the weights is of a call whose last array holds the rows that this one gathered.
    """
    table = call.definition.positional[0]
    is_quantized = isinstance(call.options.get(table), QuantizedRows)
    if call.wrt or not (is_quantized and {"indices", "weights"} <= {*call.names}):
        return call
    options = {name: value for name, value in call.options.items() if name != table}
    skipped = None if options.get("padding_idx") is None else -1
    return Call(call.definition, options | {"padding_idx": skipped}, [*call.names, table])


def _with_gathered_rows(call: Call, values: Sequence[Any]) -> list[Any]:
    number, skipped = call.names.index("indices"), call.options.get("padding_idx")
    indices, table = values[number], call.options[call.definition.arrays[0]]
    options = {"table": table, "reduce": "sum", "padding_idx": skipped}
    (rows,) = _invoke(Call(_BAG, options, ["indices"]), [indices.reshape(-1, 1)])
    places = jax.numpy.arange(indices.size).reshape(indices.shape)
    if skipped is not None:
        places = jax.numpy.where(indices.astype(places.dtype) == skipped, -1, places)
    return [*values[:number], places, *values[number + 1 :], rows]


def _saved(call: Call, values: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """What the gradients read. JAX hands on a NumPy argument as it is, and that may change."""
    is_plain = all(isinstance(x, str | int | float | None) for x in call.options.values())
    key = call.definition, (*call.options.items(),), (*call.names,), call.wrt
    unread = (_unread if is_plain else _unread.__wrapped__)(*key, (*_specs(values),), (*wanted,))
    saved = list(values)
    for number, value in enumerate(values):
        if value is None or isinstance(value, Unread):
            continue
        if number in unread and is_float(value.dtype):  # Integers may decide a result's size.
            saved[number] = Unread.of(value)
        elif not isinstance(value, jax.Array):
            saved[number] = jax.numpy.array(value)
    return saved


@lru_cache(maxsize=1024)
def _unread(
    definition: Definition, options: Any, names: Any, wrt: Any, specs: Any, wanted: Any
) -> Sequence[int]:
    call = Call(definition, dict(options), names, None, wrt)
    return (call.unread(specs, wanted) or ()) if any(wanted) else range(len(specs))


def _specs(arrays: Sequence[Any]) -> list[Any]:
    return [None if x is None else Spec(x.shape, x.dtype) for x in arrays]


def _evaluate(call: Call, known: Sequence[Any], *arrays: Any) -> list[Any]:
    """At once if the values are known, otherwise as a callback from the compiled program."""
    if not _is_traced(arrays):
        return devices.compute(call, arrays)
    inputs = _specs(arrays)
    if _is_open(specs := call.specs(inputs)):
        for number, value in enumerate(known):
            if value is not None and not call.definition.has_gradient(call.names[number], value):
                inputs[number] = np.asarray(value)
        specs = call.specs(inputs)
    with error_context(call.definition.name):
        if _is_open(specs):
            if "ids" in call.names:
                raise BadValue("num_segments must be given where the values of ids cannot be read")
            remedy = (
                "give ids or segments" if "ids" in call.definition.types else "do not trace them"
            )
            raise BadValue(f"the size of the result depends on values, so {remedy}")
    return staging.stage(call, arrays, specs)


def _is_open(specs: Sequence[Spec]) -> bool:
    return any(None in spec.shape for spec in specs)
