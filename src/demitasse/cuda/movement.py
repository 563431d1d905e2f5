"""The operators that only move values, on a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from demitasse.cuda.integers import refuse
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.tensors import TO_TORCH, bits, convert
from demitasse.ir.primitive import Arrays
from demitasse.primitives.along import Put, Take
from demitasse.primitives.movement import CheckFinite, Transpose, Unslice
from demitasse.primitives.pieces import Concatenate, Split
from demitasse.primitives.series import Accumulate, Arange


@lowering(Transpose)
def _transpose(op: Transpose, inputs: Arrays, job: Job) -> list[Tensor]:
    return [inputs[0].tensor.permute(op.axes)]


@lowering(CheckFinite)
def _check_finite(op: CheckFinite, inputs: Arrays, job: Job) -> list[Tensor]:
    if (x := inputs[0].tensor).is_floating_point() and not x.isfinite().all():
        refuse(op, *inputs)
    return [x]


@lowering(Concatenate)
def _join(op: Concatenate, inputs: Arrays, job: Job) -> list[Tensor]:
    dtype = TO_TORCH[op.dtype]
    return [torch.cat([bits(convert(x.tensor, dtype)) for x in inputs], op.axis).view(dtype)]


@lowering(Split)
def _split(op: Split, inputs: Arrays, job: Job) -> list[Tensor]:
    return list(inputs[0].tensor.split(list(op.sizes), op.axis))


@lowering(Arange)
def _arange(op: Arange, inputs: Arrays, job: Job) -> list[Tensor]:
    return [torch.arange(op.count, device=job.device) * op.step + op.first]


@lowering(Accumulate)
def _accumulate(op: Accumulate, inputs: Arrays, job: Job) -> list[Tensor]:
    return [(torch.cumprod if op.multiplies else torch.cumsum)(inputs[0].tensor, op.axis)]


def _within(places: Tensor, size: int) -> Tensor:
    return (places >= 0) & (places < size)


@lowering(Take)
def _take(op: Take, inputs: Arrays, job: Job) -> list[Tensor]:
    whole, places = inputs[0].tensor, inputs[1].tensor.long()
    if not whole.numel():
        return [job.empty().zero_()]
    exists = _within(places, whole.shape[op.axis])
    taken = bits(whole).gather(op.axis, torch.where(exists, places, 0))
    return [torch.where(exists, taken, 0).view(whole.dtype)]


@lowering(Put)
def _put(op: Put, inputs: Arrays, job: Job) -> list[Tensor]:
    """What has no place goes to a spare one, which is cut off."""
    values, places, shape = inputs[0].tensor, inputs[1].tensor.long(), list(job.specs[0].shape)
    shape[op.axis] += 1
    places = torch.where(_within(places, op.size), places, op.size)
    whole = bits(values).new_zeros(shape).scatter_(op.axis, places, bits(values))
    return [whole.narrow(op.axis, 0, op.size).view(values.dtype)]


@lowering(Unslice)
def _unslice(op: Unslice, inputs: Arrays, job: Job) -> list[Tensor]:
    out, (x,), size = job.empty(), inputs, op.dtype.itemsize
    steps = [stride // size for stride in op.strides]
    backward = [axis for axis, step in enumerate(steps) if step < 0]
    first = op.offset // size + sum(steps[axis] * (x.shape[axis] - 1) for axis in backward)
    out.zero_().as_strided(x.shape, [*map(abs, steps)], first).copy_(x.tensor.flip(backward))
    return [out]
