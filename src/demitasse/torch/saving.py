"""What a call keeps for its backward pass: the tensors that its gradient reads, and no others.

A derivative still takes every argument. In place of the others it gets a single NaN, expanded.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from demitasse.errors import Error
from demitasse.ir.spec import Spec
from demitasse.ops.calls import Call
from demitasse.torch import state
from demitasse.torch.devices import Blank
from demitasse.torch.dtypes import numpy_dtype

_MOST_KNOWN = 1024
_known: OrderedDict[Hashable, list[int]] = OrderedDict()


def save(ctx: Any, unread: Sequence[int], tensors: Sequence[Any]) -> None:
    kept, ctx.unread = [*tensors], (blanks := [])
    for number in unread:
        if (dtype := (x := tensors[number]).dtype).is_floating_point:
            blanks.append((number, Blank(x.shape, dtype)))
            kept[number] = None
    ctx.save_for_backward(*kept)


def saved(ctx: Any, tensors: Sequence[Any], like: Tensor | None) -> list[Any]:
    """Fill the gaps among the saved tensors, with blanks or else with tensors made from `like`."""
    filled = [*tensors]
    for number, blank in ctx.unread:
        # Made from a gradient, it belongs to whatever traces that.
        filled[number] = blank if like is None else blank.made_from(like)
    return filled


def unread(call: Call, tensors: Sequence[Any], wanted: tuple[bool, ...]) -> list[int] | None:
    """It holds for all sizes and values of arrays, so the key has neither. None is for unknown."""
    binding: Any = call.definition
    parts: list[Any] = [binding, call.packing, call.wrt, wanted, *call.names]
    for name, value in call.options.items():
        varies = name in binding.schema.sizes or name in binding.arrays or name == "segments"
        parts += name, value is None if varies else repr(value) if type(value) is list else value
    if call.wrt:
        parts += [x is None for x in tensors]
    key = tuple(parts)
    try:
        return _known[key]
    except KeyError:
        pass
    except TypeError:  # An option such as a NumPy array has no hash.
        return _found(call, tensors, wanted)
    found = _found(call, tensors, wanted)
    if found is not None or call.wrt:  # Some gradients have no gradient, at any size.
        _known[key] = found or []
        if len(_known) > _MOST_KNOWN:
            _known.popitem(last=False)
    return found


def _found(call: Call, tensors: Sequence[Any], wanted: Sequence[bool]) -> list[int] | None:
    """None if the call is empty, its gradient would fail, or its examples of sizes do not fit."""
    binding: Any = call.definition
    options = {
        n: state.example(x) if n in binding.schema.sizes else x for n, x in call.options.items()
    }
    try:
        specs = [
            None if x is None else Spec(state.example(x.shape), numpy_dtype(x.dtype, name))
            for x, name in zip(tensors, call.names, strict=True)
        ]
        return replace(call, options=options).unread(specs, wanted)
    except Error:
        return None
