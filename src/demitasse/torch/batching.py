"""A call under `vmap`: as one larger call where it can be, otherwise sample by sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from demitasse.cuda.tensors import TO_TORCH
from demitasse.errors import BadValue, error_context
from demitasse.ir.spec import Spec
from demitasse.ops.calls import Call
from demitasse.torch import state
from demitasse.torch.dtypes import spec_of

Run = Callable[[Call, Sequence[Any]], Sequence[Tensor]]


def batch_first(value: Any, axis: Any, mapped: list[Tensor]) -> Any:
    """Nested arguments, with each mapped tensor as a new view, which is also put in `mapped`."""
    if axis is None:
        return value
    if isinstance(value, Tensor):
        mapped.append(value.movedim(axis, 0))
        return mapped[-1]
    return [batch_first(*pair, mapped) for pair in zip(value, axis, strict=True)]


def batched(
    run: Run, call: Call, tensors: Sequence[Any], mapped: Sequence[bool], size: int
) -> list[Tensor]:
    """The results have the batch as their first axis, as the tensors that are `mapped` do."""
    with error_context(call.definition.name):
        samples: list[Any] = [
            x if x is None else spec_of(x, n) for x, n in zip(tensors, call.names, strict=True)
        ]
        samples = [
            Spec(spec.shape[1:], spec.dtype) if is_mapped else spec
            for spec, is_mapped in zip(samples, mapped, strict=True)
        ]
        specs = call.specs(samples)  # So that an error speaks of one sample's shapes.
        if size == 0:
            shapes = [[0, *(n or 0 for n in spec.shape)] for spec in specs]
            pairs = zip(shapes, specs, strict=True)
            return [tensors[0].new_empty(shape, dtype=TO_TORCH[s.dtype]) for shape, s in pairs]
        is_only_first = not call.wrt and not any(mapped[1:])
        if is_only_first and (results := _together(run, call, tensors)) is not None:
            return results
        rows = [x.unbind() if m else [x] * size for x, m in zip(tensors, mapped, strict=True)]
        each = [run(call, sample) for sample in zip(*rows, strict=True)]
        return [_stacked(results) for results in zip(*each, strict=True)]


def old_batched(run: Run, call: Call, tensors: Sequence[Any]) -> list[Tensor]:
    """Under the `vmap` of `is_grads_batched`."""
    mapped = [state.have_old_batch([x]) for x in tensors]
    plain = [state.without_old_batch(x) if m else x for x, m in zip(tensors, mapped, strict=True)]
    size = len(plain[mapped.index(True)])
    return [*map(state.as_old_batch, batched(run, call, plain, mapped, size))]


def _together(run: Run, call: Call, tensors: Sequence[Any]) -> list[Tensor] | None:
    """If only the first tensor is batched, many operators can take the batch as a part of it."""
    (x, *others), parameters = tensors, call.definition.signature.parameters
    if call.definition.traits.batching == "first":
        results = run(call, [x.flatten(0, 1), *others])
        return [result.unflatten(0, x.shape[:2]) for result in results]
    is_plain = not (call.packing or call.options.get("sparse_grad") or "weights" in call.names)
    if call.definition.traits.batching == "axis" and is_plain:
        axis = call.options.get("axis", parameters["axis"].default)
        shifted = replace(call, options=call.options | {"axis": axis + (axis >= 0)})
        return list(run(shifted, tensors))
    return None


def _stacked(results: Sequence[Tensor]) -> Tensor:
    for result in results:
        if result.shape != results[0].shape:
            shapes = f"{tuple(results[0].shape)} and {tuple(result.shape)}"
            raise BadValue(f"samples give results of shapes {shapes}, but under vmap must agree")
    return torch.stack(list(results))
