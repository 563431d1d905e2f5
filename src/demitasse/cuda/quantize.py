"""Quantizing rows on a GPU, to the very bytes that the CPU gives."""

from __future__ import annotations

import torch
from torch import Tensor

from demitasse.cuda.integers import refuse
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.tensors import working
from demitasse.ir.containers import Packing
from demitasse.ir.primitive import Arrays
from demitasse.jit.types import F32
from demitasse.primitives.quantize import Quantize


@lowering(Quantize)
def _quantize(op: Quantize, inputs: Arrays, job: Job) -> list[Tensor]:
    x = working(inputs[0].tensor, F32)
    (rows, width), packing = x.shape, Packing(op.bits, x.shape[1], op.is_compact)
    low, high = x.aminmax(dim=1, keepdim=True) if width else [x.new_zeros(rows, 1)] * 2
    # With a Python number for a divisor, PyTorch would multiply by its reciprocal.
    top = x.new_full((), (1 << op.bits) - 1)
    if packing.trailer is F32:
        span = high - low
        padded = span + 1e-8 if op.as_caffe2 else torch.where(span < 1e-4, span, span + 1e-8)
        scale, inverse = span / top, top / padded
    else:
        low = low.half().float()
        scale = ((high - low) / top).half().float()
        scale = torch.where(scale == 0, 1, scale)
        inverse = torch.ones_like(scale) / scale
    trailer = torch.cat([scale, low], 1)
    if not trailer.isfinite().all():
        refuse(op, *inputs)
    levels = ((x - low) * inverse).nan_to_num(0).clamp(min=0).minimum(top).round()
    each = 8 // op.bits
    codes = x.new_zeros((rows, packing.code_bytes * each), dtype=torch.uint8)
    codes[:, :width] = levels
    packed = sum((codes[:, n::each] << n * op.bits for n in range(1, each)), codes[:, ::each])
    trailer = trailer.to(getattr(torch, packing.trailer.name)).view(torch.uint8)
    return [torch.cat([packed, trailer], 1)]
