"""The tangent of a call is one more call, and the transpose of that is the call's gradient.

Each is staged like any other, so that modes and orders compose.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from demitasse.ir.dtypes import is_float
from demitasse.jax import staging
from demitasse.jax.devices import Unread
from demitasse.jax.saving import saved
from demitasse.jax.staging import Staged, stage
from demitasse.ops.calls import Call


def invoke(call: Call, arrays: Sequence[Any]) -> list[Any]:
    """A user's call, of which some array is traced."""
    known = [None if isinstance(x, jax.core.Tracer) else x for x in arrays]
    return stage(call, arrays, known=known)


def _jvp(operands: Any, tangents: Any, staged: Staged) -> tuple[list[Any], list[Any]]:
    results = staging.CALL.bind(*operands, staged=staged)
    moving = [None if type(t) is ad.Zero or not is_float(t.dtype) else t for t in tangents]
    moving = [None if isinstance(t, Unread) else t for t in staged.tree.unflatten(moving)]
    wanted, floats = [t is not None for t in moving], [is_float(y.dtype) for y in results]
    found = []
    if any(wanted) and any(floats):
        call, kept = saved(staged, staged.tree.unflatten(operands), wanted)
        wanted += [False] * (len(kept) - len(wanted))
        pairs = zip(results, floats, strict=True)
        zeros = [Unread.of(y, len(staged.batch), 0) if is_used else None for y, is_used in pairs]
        arrays = [*kept, *zeros, *itertools.compress(moving, wanted)]
        gradient = call.derivative(len(results), wanted)
        found = stage(call.tangent(floats, wanted), arrays, staged.batch, transpose=gradient)
    return results, [
        found.pop(0) if found and is_used else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, is_used in zip(results, floats, strict=True)
    ]


def _transpose(grads: Any, *operands: Any, staged: Staged) -> list[Any]:
    gradient, arrays = staged.transpose, staged.tree.unflatten(operands)
    count = staged.tangents
    if gradient is None or any(map(ad.is_undefined_primal, operands[:-count])):
        name = staged.call.definition.name
        raise NotImplementedError(f"{name}: only its tangent can be transposed, so use jax.vjp")
    given = {
        name: None if type(grad) is ad.Zero else grad
        for name, grad in zip(staged.call.wrt[-1], grads, strict=True)
    }
    if all(grad is None for grad in given.values()):
        return [None] * len(operands)
    arrays = [given.get(name, x) for name, x in zip(gradient.names, arrays, strict=False)]
    pairs = zip(operands[-count:], stage(gradient, arrays, staged.batch), strict=True)
    found = [_like(x.aval, grad) if ad.is_undefined_primal(x) else None for x, grad in pairs]
    return [*[None] * (len(operands) - count), *found]


def _like(tangent: Any, grad: Any) -> Any:
    """Samples that share an array add up their gradients of it."""
    shared = tuple([axis for axis, size in enumerate(tangent.shape) if size != grad.shape[axis]])
    return grad.sum(shared, keepdims=True) if shared else grad


ad.primitive_jvps[staging.CALL] = _jvp
ad.primitive_transposes[staging.CALL] = _transpose
