"""Non-maximum suppression on a GPU."""

from __future__ import annotations

import torch
from torch import Tensor

from demitasse.cuda.lowerings import Job, lowering
from demitasse.ir.primitive import Arrays
from demitasse.primitives.boxes import NonMaxSuppression

#: So many boxes are compared with each other at once.
BLOCK = 2048


def _overlaps(a: Tensor, b: Tensor, threshold: float) -> Tensor:
    """For each pair of boxes, which have their lower corner first."""
    a, b = a[:, None], b[None]
    shared = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    shared = shared.clamp(min=0).prod(-1)
    of_a, of_b = ((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b))
    return shared / (of_a + of_b - shared) > threshold


@lowering(NonMaxSuppression)
def _suppress(op: NonMaxSuppression, inputs: Arrays, job: Job) -> list[Tensor]:
    corners, order = inputs[0].tensor.double(), inputs[1].tensor
    near, far = corners[:, :2], corners[:, 2:]
    boxes, kept = torch.cat([torch.minimum(near, far), torch.maximum(near, far)], 1), order[:0]
    for block in order.split(BLOCK):
        if len(kept) >= op.most:
            break
        for earlier in kept.split(BLOCK):
            block = block[~_overlaps(boxes[earlier], boxes[block], op.threshold).any(0)]
        hides = _overlaps(boxes[block], boxes[block], op.threshold).triu(1)
        # A box stays if no earlier one that stays hides it. Each round settles one more at least.
        stays = torch.ones_like(block, dtype=torch.bool)
        while not torch.equal(stays, revised := ~(hides & stays[:, None]).any(0)):
            stays = revised
        kept = torch.cat([kept, block[stays]])[: op.most]
    places = job.empty().zero_()
    places[: len(kept)] = kept
    return [places, job.empty(1).fill_(len(kept))]
