"""A call as a primitive of a traced program, which calls back when it runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from demitasse.errors import BadValue, error_context
from demitasse.ir.spec import Spec
from demitasse.jax import devices
from demitasse.jax.devices import Unread
from demitasse.ops.calls import Call


def _varying_alike(operands: Sequence[Any], staged: Staged) -> Sequence[Any]:
    """Make each operand vary over every axis of a `shard_map` that any of them does.

    JAX then adds up the shards' gradients of a replicated one. It casts its own operands so, by a
    function that its releases name differently. XLA removes this `select`.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return operands
    first = len(operands) - staged.tangents  # A flag that read a tangent would not be linear.
    flags = [x[None][:0].astype(bool).all() for x in operands[:first]]
    flags += [jax.lax.full_like(x, True, bool, shape=()) for x in operands[first:]]
    always = reduce(jax.numpy.logical_and, flags)
    return [jax.lax.select(always, x, x) for x in operands]


@dataclass(frozen=True, eq=False)
class Staged:
    call: Call
    #: Puts the operands among the call's other arrays, which are None or `Unread`.
    tree: Any
    #: Each `vmap` adds a leading axis to all operands, of size 1 for those that it does not map.
    batch: tuple[int, ...]
    #: Gives the specs of one sample's results. A call that runs at once needs none.
    specs: Callable[[], Sequence[Any]]
    #: For a tangent, the gradient that is its transpose.
    transpose: Call | None

    @property
    def tangents(self) -> int:
        """How many of the last operands are tangents."""
        return len(self.transpose.wrt[-1]) if self.transpose else 0

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        dtype_of, batch = jax.dtypes.canonicalize_dtype, self.batch
        return [jax.ShapeDtypeStruct((*batch, *s.shape), dtype_of(s.dtype)) for s in self.specs()]

    def run(self, context: Any, outputs: Any, *operands: Any) -> None:
        outputs, values = [*map(np.asarray, outputs)], [*map(np.asarray, operands)]
        for at in itertools.product(*map(range, self.batch)):
            sample = self.tree.unflatten([_sample(x, at) for x in values] if at else values)
            arrays = [None if x is None else np.asarray(x) for x in sample]
            for number, result in enumerate(self.call.results(arrays)):
                outputs[number][at] = result


def _sample(array: Any, at: tuple[int, ...]) -> Any:
    return array[(*[i % size for i, size in zip(at, array.shape, strict=False)], ...)]


def stage(
    call: Call,
    arrays: Sequence[Any],
    batch: tuple[int, ...] = (),
    known: Sequence[Any] = (),
    transpose: Call | None = None,
) -> list[Any]:
    """Hand a call to the running transforms. `known` has the arrays that are constants."""
    operands, tree = jax.tree.flatten(arrays)
    specs = cache(partial(_result_specs, call, specs_of(arrays, len(batch)), known))
    staged = Staged(call, tree, batch, specs, transpose)
    return list(CALL.bind(*_varying_alike(operands, staged), staged=staged))


def specs_of(arrays: Sequence[Any], batch_rank: int) -> list[Any]:
    """Those of one sample."""
    return [
        None if x is None else Spec(x.shape[0 if isinstance(x, Unread) else batch_rank :], x.dtype)
        for x in arrays
    ]


def _result_specs(call: Call, inputs: list[Any], known: Sequence[Any]) -> Sequence[Any]:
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
    return specs


def _is_open(specs: Sequence[Spec]) -> bool:
    return any(None in spec.shape for spec in specs)


def _at_once(*operands: Any, staged: Staged) -> list[Any]:
    arrays = staged.tree.unflatten(operands)
    if not staged.batch:
        return devices.compute(staged.call, arrays)
    homes = devices.homes(staged.call, arrays)
    outputs = [np.empty(each.shape, each.dtype) for each in staged.shapes()]
    staged.run(None, outputs, *operands)
    return devices.placed(staged.call, outputs, homes)


def _types(*operands: Any, staged: Staged) -> list[Any]:
    """Results vary as the operands do. On explicit mesh axes, they lie as `placed` puts them."""
    call, rank = staged.call, len(staged.batch)
    first = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
    layouts = [(*x.sharding.spec, *[None] * rank) for x in operands]
    mapped = [next(filter(None, [each[axis] for each in layouts]), None) for axis in range(rank)]
    inputs = dict(zip(call.names, staged.tree.unflatten([x[rank:] for x in layouts]), strict=True))
    types = []
    for number, each in enumerate(staged.shapes()):
        own = inputs[call.wrt[-1][number]] if call.wrt else ()
        layout = (*mapped, *(own.layout if isinstance(own, Unread) else own))[: each.ndim]
        sharding = NamedSharding(first.sharding.mesh, PartitionSpec(*layout))
        types.append(first.update(each.shape, each.dtype, weak_type=False, sharding=sharding))
    return types


def _mapped(operands: Any, axes: Any, staged: Staged) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = [
        jax.lax.expand_dims(x, [0]) if axis is None else jax.numpy.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    moved = [*_varying_alike(moved, staged)]  # They may vary over the mapped axis too.
    results = CALL.bind(*moved, staged=replace(staged, batch=(size, *staged.batch)))
    return results, [0] * len(results)


def _lower(context: Any, *operands: Any, staged: Staged) -> Any:
    for platform in context.module_context.platforms:  # A traced array has no device until now.
        devices.check_supported(staged.call, staged.call.names[0], platform)
    # `jax.pure_callback` would make JAX arrays of the inputs on XLA's own threads, which then wait
    # for each other for ever if there are few of them.
    callback = buffer_callback(staged.run, staged.shapes())
    return mlir.lower_fun(callback, multiple_results=True)(context, *operands)


#: A callback's results have only shapes and dtypes. This gives them their place on a mesh too.
CALL = Primitive("demitasse")
CALL.multiple_results = True
CALL.def_impl(_at_once)
CALL.def_abstract_eval(_types)
batching.primitive_batchers[CALL] = _mapped
mlir.register_lowering(CALL, _lower)
