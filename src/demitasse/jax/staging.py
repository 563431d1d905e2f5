"""A call as a primitive of a traced program, which calls back when it runs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from demitasse.jax import devices
from demitasse.jax.devices import Unread
from demitasse.ops.calls import Call


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_alike(arrays: Any) -> Any:
    """Make each array vary over every axis of a `shard_map` that any of them does.

    JAX then adds up the shards' gradients of a replicated one. It casts its own operands so, by a
    function that its releases name differently. XLA removes this `select`.
    """
    flags = [x[None][:0].astype(bool).all() for x in jax.tree.leaves(arrays)]
    always = reduce(jax.numpy.logical_and, flags)
    return jax.tree.map(lambda x: jax.lax.select(always, x, x), arrays)


@dataclass(frozen=True, eq=False)
class _Staged:
    """Each `vmap` adds a leading axis to all operands, of size 1 for those that it does not map."""

    call: Call
    #: Those of one sample's results.
    specs: Sequence[Any]
    #: Puts the operands among the call's other arrays, which are None or `Unread`.
    tree: Any

    def shapes(self, batch: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
        dtype_of = jax.dtypes.canonicalize_dtype
        return [jax.ShapeDtypeStruct((*batch, *s.shape), dtype_of(s.dtype)) for s in self.specs]

    def run(self, batch: tuple[int, ...], context: Any, outputs: Any, *operands: Any) -> None:
        outputs, values = [*map(np.asarray, outputs)], [*map(np.asarray, operands)]
        for at in itertools.product(*map(range, batch)):
            sample = self.tree.unflatten([_sample(x, at) for x in values] if at else values)
            arrays = [None if x is None else np.asarray(x) for x in sample]
            for number, result in enumerate(self.call.results(arrays)):
                outputs[number][at] = result


def _sample(array: Any, at: tuple[int, ...]) -> Any:
    return array[(*[i % size for i, size in zip(at, array.shape, strict=False)], ...)]


def stage(call: Call, arrays: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """Put the call in the program that is being traced. The arrays must vary alike."""
    operands, tree = jax.tree.flatten(arrays)
    return list(_CALL.bind(*operands, staged=_Staged(call, specs, tree), batch=()))


def _at_once(*operands: Any, staged: _Staged, batch: tuple[int, ...]) -> list[Any]:
    homes = devices.homes(staged.call, staged.tree.unflatten(operands))
    outputs = [np.empty(each.shape, each.dtype) for each in staged.shapes(batch)]
    staged.run(batch, None, outputs, *operands)
    return devices.placed(staged.call, outputs, homes)


def _types(*operands: Any, staged: _Staged, batch: tuple[int, ...]) -> list[Any]:
    """Results vary as the operands do. On explicit mesh axes, they lie as `placed` puts them."""
    call, rank = staged.call, len(batch)
    first = next((x for x in operands if not x.sharding.mesh.empty), operands[0])
    layouts = [(*x.sharding.spec, *[None] * rank) for x in operands]
    mapped = [next(filter(None, [each[axis] for each in layouts]), None) for axis in range(rank)]
    inputs = dict(zip(call.names, staged.tree.unflatten([x[rank:] for x in layouts]), strict=True))
    types = []
    for number, each in enumerate(staged.shapes(batch)):
        own = inputs[call.wrt[-1][number]] if call.wrt else ()
        layout = (*mapped, *(own.layout if isinstance(own, Unread) else own))[: each.ndim]
        sharding = NamedSharding(first.sharding.mesh, PartitionSpec(*layout))
        types.append(first.update(each.shape, each.dtype, weak_type=False, sharding=sharding))
    return types


def _mapped(operands: Any, axes: Any, staged: _Staged, batch: tuple[int, ...]) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = [
        jax.lax.expand_dims(x, [0]) if axis is None else jax.numpy.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    if is_in_shard_map():  # The mapped axis may be one more that they vary over.
        moved = varying_alike(moved)
    results = _CALL.bind(*moved, staged=staged, batch=(size, *batch))
    return results, [0] * len(results)


def _lower(context: Any, *operands: Any, staged: _Staged, batch: tuple[int, ...]) -> Any:
    for platform in context.module_context.platforms:  # A traced array has no device until now.
        devices.check_supported(staged.call, staged.call.names[0], platform)
    # `jax.pure_callback` would make JAX arrays of the inputs on XLA's own threads, which then wait
    # for each other for ever if there are few of them.
    callback = buffer_callback(partial(staged.run, batch), staged.shapes(batch))
    return mlir.lower_fun(callback, multiple_results=True)(context, *operands)


#: A callback's results have only shapes and dtypes. This gives them their place on a mesh too.
_CALL = Primitive("demitasse")
_CALL.multiple_results = True
_CALL.def_impl(_at_once)
_CALL.def_abstract_eval(_types)
batching.primitive_batchers[_CALL] = _mapped
mlir.register_lowering(_CALL, _lower)
