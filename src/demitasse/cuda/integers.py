"""Checks of indices, ids and lengths. Each waits for one small kernel, before any that needs them.

A fault is worded by the CPU's operator on a copy, so both devices say the same.
"""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from demitasse.cuda.arrays import DeviceArray, on_host
from demitasse.cuda.launches import launch, parts
from demitasse.cuda.tensors import bits
from demitasse.errors import BadValue
from demitasse.ir.primitive import Primitive
from demitasse.ir.ragged import IndexBounds
from demitasse.kernels.cuda import survey as kernel
from demitasse.primitives.segments.sorting import CheckRange
from demitasse.runtime.evaluator import EVALUATOR

_BLOCK, _MOST_PROGRAMS = 1024, 512
_MOST = (1 << 63) - 1


class Survey(NamedTuple):
    """Values that are skipped count in all but the first two. Steps and the total may wrap."""

    lowest: int = _MOST
    highest: int = -_MOST
    least_step: int = _MOST
    most_step: int = -_MOST
    total: int = 0
    first: int = 0
    last: int = -1

    def lies_below(self, bound: int) -> bool:
        return self.lowest >= 0 and self.highest < bound


def flat(array: DeviceArray) -> Tensor:
    """As consecutive int32 or int64. A uint64 that is too large stays so."""
    if (tensor := array.notes.get("flat")) is None:
        tensor = array.tensor.reshape(-1)
        if tensor.dtype == torch.uint64:
            tensor = torch.where(bits(tensor) < 0, _MOST - 1, bits(tensor))
        elif tensor.dtype != torch.int32:
            tensor = tensor.long()
        tensor = array.notes["flat"] = tensor.contiguous()
    return tensor


def survey(array: DeviceArray, skip: int | None = None) -> Survey:
    if (key := ("survey", skip)) not in array.notes:
        array.notes[key] = _survey(flat(array), skip) if array.size else Survey()
    return array.notes[key]  # type: ignore[no-any-return]


def _survey(values: Tensor, skip: int | None) -> Survey:
    programs = min(parts(len(values), _BLOCK), _MOST_PROGRAMS)
    out = values.new_empty((programs, len(Survey._fields)), dtype=torch.int64)
    launch(kernel.survey, programs, values, len(values), skip, out, _BLOCK)
    each = out.cpu().numpy()
    lows, highs = each.min(0).tolist(), each.max(0).tolist()
    return Survey(lows[0], highs[1], lows[2], highs[3], int(each[:, 4].sum()), *lows[5:])


def checked(array: DeviceArray, link: IndexBounds) -> Tensor:
    if not (array.notes.get("is_sound") or survey(array, link.skip).lies_below(link.bound)):
        refuse(CheckRange(link), array)
    return flat(array)


def total(lengths: DeviceArray) -> int | None:
    """None if one is negative, or the sum overflows."""
    found = survey(lengths)
    if found.lowest < 0:
        return None
    if found.highest * lengths.size <= _MOST:
        return found.total
    exact = sum(flat(lengths).tolist())
    return exact if exact <= _MOST else None


def refuse(op: Primitive, *inputs: Any) -> NoReturn:
    EVALUATOR.apply(op, [*map(on_host, inputs)])
    raise BadValue("an argument was changed while the call was reading it")
