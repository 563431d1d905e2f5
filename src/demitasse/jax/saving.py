"""What a derivative keeps of a call's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from demitasse.ir.dtypes import is_float
from demitasse.jax.devices import Unread
from demitasse.jax.staging import Staged, specs_of, stage
from demitasse.ops.calls import Call
from demitasse.ops.quantized_rows import QuantizedRows
from demitasse.ops.reductions import embedding_bag
from demitasse.ops.registry import DEFINITIONS, Definition

_BAG = DEFINITIONS[embedding_bag]


def saved(staged: Staged, values: Sequence[Any], wanted: Sequence[bool]) -> tuple[Call, list[Any]]:
    """The call to differentiate, and what its gradients read. It may have one more array."""
    call, rank = _on_gathered_rows(staged.call), len(staged.batch)
    if call is not staged.call:
        values, wanted = _with_gathered_rows(staged, values), [*wanted, False]
    is_plain = all(isinstance(x, str | int | float | None) for x in call.options.values())
    key = call.definition, (*call.options.items(),), (*call.names,), call.wrt
    find = _unread if is_plain else _unread.__wrapped__
    unread = find(*key, (*specs_of(values, rank),), (*wanted,))
    kept = list(values)
    for number, value in enumerate(values):
        if value is None or isinstance(value, Unread):
            continue
        if number in unread and is_float(value.dtype):  # Integers may decide a result's size.
            kept[number] = Unread.of(value, rank)
        elif not isinstance(value, jax.Array):  # JAX hands on a NumPy argument, which may change.
            kept[number] = jax.numpy.asarray(np.array(value))
    return call, kept


def _on_gathered_rows(call: Call) -> Call:
    """Quantized rows are read in place, and may have changed by the time of the gradient.

    So that of the weights is of a call whose last array holds the rows that this one gathered.
    """
    table = call.definition.positional[0]
    is_quantized = isinstance(call.options.get(table), QuantizedRows)
    if call.wrt or not (is_quantized and {"indices", "weights"} <= {*call.names}):
        return call
    options = {name: value for name, value in call.options.items() if name != table}
    skipped = None if options.get("padding_idx") is None else -1
    return Call(call.definition, options | {"padding_idx": skipped}, [*call.names, table])


def _with_gathered_rows(staged: Staged, values: Sequence[Any]) -> list[Any]:
    call, rank = staged.call, len(staged.batch)
    number, skipped = call.names.index("indices"), call.options.get("padding_idx")
    indices, table = values[number], call.options[call.definition.arrays[0]]
    bag = Call(_BAG, {"table": table, "reduce": "sum", "padding_idx": skipped}, ["indices"])
    batch, count = indices.shape[:rank], math.prod(indices.shape[rank:])
    (rows,) = stage(bag, [indices.reshape(*batch, count, 1)], batch)
    places = jax.numpy.arange(count).reshape(*[1] * rank, *indices.shape[rank:])
    if skipped is not None:
        places = jax.numpy.where(indices.astype(places.dtype) == skipped, -1, places)
    return [*values[:number], places, *values[number + 1 :], rows]


@lru_cache(maxsize=1024)
def _unread(
    definition: Definition, options: Any, names: Any, wrt: Any, specs: Any, wanted: Any
) -> Sequence[int]:
    call = Call(definition, dict(options), names, None, wrt)
    return (call.unread(specs, wanted) or ()) if any(wanted) else range(len(specs))
