"""Checks of indices, ids and lengths, before any kernel that needs them.

The first call that sees a tensor waits for its *survey*. `sightings` spares later ones the wait.
A fault is worded by the CPU's operator on a copy, so both devices say the same.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from demitasse.cuda.arrays import DeviceArray, on_host
from demitasse.cuda.launches import launch, parts
from demitasse.cuda.sightings import Copy, Sighting, place_of, sighting_of, stream_of
from demitasse.cuda.tensors import bits
from demitasse.errors import BadValue
from demitasse.ir.dtypes import counting
from demitasse.ir.primitive import Primitive
from demitasse.ir.ragged import IndexBounds
from demitasse.jit.types import I32
from demitasse.kernels.cuda import survey as kernel
from demitasse.primitives.segments.sorting import CheckRange
from demitasse.runtime.evaluator import EVALUATOR

_BLOCK, _MOST_PROGRAMS = 1024, 512
_MOST = (1 << 63) - 1
_READABLE = torch.int64, torch.int32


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
    tensor: Any = array.tensor
    if len(array.shape) == 1 and tensor.dtype in _READABLE and tensor.is_contiguous():
        return array.tensor
    if (tensor := array.notes.get("flat")) is None:
        tensor = array.tensor.reshape(-1)
        if tensor.dtype == torch.uint64:
            tensor = torch.where(bits(tensor) < 0, _MOST - 1, bits(tensor))
        elif tensor.dtype != torch.int32:
            tensor = tensor.long()
        tensor = array.notes["flat"] = tensor.contiguous()
    return tensor  # type: ignore[no-any-return]


def fetch(tensor: Tensor) -> Any:
    """Wait for the GPU."""
    return tensor.cpu().numpy()


def survey(array: DeviceArray, skip: int | None = None) -> Survey:
    """Of its values as they are in this call."""
    if (key := ("survey", skip)) not in array.notes:
        if not array.size:
            array.notes[key] = Survey()
        elif array.call is None:
            (array.notes[key],) = _surveys([(flat(array), skip)])
        else:
            array.notes[key] = _survey_in_company(array, skip)
    return array.notes[key]  # type: ignore[no-any-return]


def _survey_in_company(array: DeviceArray, skip: int | None) -> Survey:
    """The same wait serves the tensors that are likely to be checked next."""
    (tensors, found), key = array.call, (place_of(array.tensor), skip)
    if key not in found:
        wanted = {key: (flat(array), sighting_of(array.tensor))}
        for other in _company(array.tensor, tensors):
            place, seen = (place_of(other), None), sighting_of(other)
            if place[0] != key[0] and place not in found and not (seen and seen.surveys):
                wanted[place] = other, seen
        surveys = _surveys([(values, each[1]) for each, (values, _) in wanted.items()])
        for (each, (_, seen)), result in zip(wanted.items(), surveys, strict=True):
            found[each] = result
            if seen is not None:
                seen.surveys[each[1]] = result
    return found[key]  # type: ignore[no-any-return]


def _company(tensor: Tensor, given: Sequence[Any]) -> Iterator[Tensor]:
    """The call's lines of integers, and the other row of any that is half of an `edge_index`."""
    for x in tensor, *given:
        if not (isinstance(x, Tensor) and x.dtype in _READABLE and x.ndim == 1):
            continue
        if (count := len(x)) and x.is_contiguous():
            yield x
            if x.untyped_storage().nbytes() == 2 * x.nbytes and x.storage_offset() in (0, count):
                yield x.as_strided([count], [1], count - x.storage_offset())


def _surveys(wanted: Sequence[tuple[Tensor, int | None]]) -> list[Survey]:
    sizes = [min(parts(len(values), _BLOCK), _MOST_PROGRAMS) for values, _ in wanted]
    out = wanted[0][0].new_empty((sum(sizes), len(Survey._fields)), dtype=torch.int64)
    for (values, skip), part in zip(wanted, out.split(sizes), strict=True):
        launch(kernel.survey, len(part), values, len(values), skip, part, _BLOCK)
    rest, found = fetch(out), []
    for size in sizes:
        each, rest = rest[:size], rest[size:]
        lows, highs = each.min(0).tolist(), each.max(0).tolist()
        found.append(Survey(lows[0], highs[1], lows[2], highs[3], int(each[:, 4].sum()), *lows[5:]))
    return found


def recall(array: DeviceArray, key: Hashable) -> tuple[Sighting | None, Hashable, Copy | None]:
    """What is kept of an array, the key of one of its copies, and that copy if it may be used."""
    if array.call is None or (stream := stream_of(array.tensor.device)) is None:
        return None, key, None
    seen, key = sighting_of(array.tensor), (stream, key)
    return seen, key, None if seen is None else seen.copies.get(key)


def copy_of(array: DeviceArray, link: IndexBounds) -> Copy:
    """Its checked values in the narrower type, with the bound itself for those that are skipped."""
    bound, skip = rule = link[1:3]
    if (copy := (notes := array.notes).get(rule)) is not None:
        return copy  # type: ignore[no-any-return]
    if (known := notes.get(("survey", skip))) is not None and not known.lies_below(bound):
        refuse(CheckRange(link), array)
    source = notes.get("source", array)
    seen, key, copy = recall(source, rule)
    if copy is not None:
        copy.refresh(flat(array))
    else:
        copy = _new_copy(array, source, link, seen)
        # A source with negative indices may be valid for one size and not for another.
        is_alike = source is array or ("survey", skip) not in notes
        if seen is not None and array.size and bound and is_alike:
            seen.keep(key, copy)
    notes[rule] = copy
    return copy


def _new_copy(
    array: DeviceArray, source: DeviceArray, link: IndexBounds, seen: Sighting | None
) -> Copy:
    values, dtype = flat(array), torch.int32 if counting(link.bound) is I32 else torch.int64
    if seen is not None and array.size and link.bound:
        expected = seen.surveys.get(link.skip) or seen.surveys.get(None)
        if source is not array:
            expected = expected or survey(source)
        is_surveyed = (place_of(array.tensor), link.skip) in source.call[1]
        if expected and expected.lies_below(link.bound) and not is_surveyed:
            (copy := Copy(values.new_empty(len(values), dtype=dtype), link)).fill(values)
            return copy
    if not (array.notes.get("is_sound") or survey(array, link.skip).lies_below(link.bound)):
        refuse(CheckRange(link), array)
    if link.skip is None:
        return Copy(values.to(dtype, copy=True), link)
    return Copy(torch.where(values.long() == link.skip, link.bound, values.to(dtype)), link)


def checked(array: DeviceArray, link: IndexBounds) -> Tensor:
    return copy_of(array, link).values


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
