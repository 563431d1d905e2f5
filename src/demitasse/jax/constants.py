"""The arguments of a call that are not JAX's arrays."""

from __future__ import annotations

import copy
from typing import Any

import jax
import numpy as np

from demitasse.errors import BadValue
from demitasse.ir.arguments import integer
from demitasse.ops.quantized_rows import QuantizedRows
from demitasse.ops.registry import Definition
from demitasse.runtime.arrays import as_array, as_integers


def stacked(nested: Any, name: str) -> Any:
    """A list that holds JAX's arrays becomes one, through which gradients reach them."""
    if not isinstance(nested, list | tuple):
        return nested
    kinds = {*map(type, jax.tree.leaves(nested))}
    if not any(issubclass(kind, jax.Array | jax.core.Tracer) for kind in kinds):
        return nested
    try:
        with jax.ensure_compile_time_eval():  # So it is traced only if a piece is.
            return jax.numpy.asarray(nested)
    except (TypeError, ValueError) as error:
        raise BadValue(f"{name} cannot be read as an array: {error}") from error


def captured(definition: Definition, arguments: dict[str, Any]) -> dict[str, Any]:
    """With copies of what the caller could change before a gradient or a program reads it."""
    table = definition.positional[0]
    kept = _rows_in_use(table, arguments) if definition.types[table] == "Table" else {}
    for name, value in arguments.items():
        if name in kept:
            continue
        is_read_whole = isinstance(value, QuantizedRows) and arguments.get("indices") is None
        if is_read_whole or isinstance(value, list | tuple | np.ndarray):
            kept[name] = copy.deepcopy(value)
        elif name in definition.arrays and not isinstance(value, jax.Array | QuantizedRows | None):
            kept[name] = as_array(value, name).copy()
        else:
            kept[name] = value
    return kept


def _rows_in_use(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments to replace, so that a table that is read through known indices is not copied.

    There are none if the call is at fault, which it will word itself.
    """
    table, indices = arguments.get(name), arguments.get("indices")
    values = table.data if isinstance(table, QuantizedRows) else table
    if not isinstance(values, np.ndarray) or isinstance(indices, jax.core.Tracer | None):
        return {}
    values, axis = as_array(values, name), integer(arguments.get("axis", 0), "axis")
    indices = as_integers(
        np.asarray(indices) if isinstance(indices, jax.Array) else indices, "indices"
    )
    axes = (0, -2) if isinstance(table, QuantizedRows) else range(-values.ndim, values.ndim)
    if indices.dtype.kind not in "iu" or axis not in axes:
        return {}
    skipped = arguments.get("padding_idx")
    is_read = (
        np.full(indices.shape, True)
        if skipped is None
        else indices != integer(skipped, "padding_idx")
    )
    rows = np.unique(indices[is_read])
    if len(rows) and not 0 <= rows[0] <= rows[-1] < values.shape[axis]:
        return {}
    used: Any = values[(slice(None),) * (axis % values.ndim) + (rows,)]
    if isinstance(table, QuantizedRows):
        used = QuantizedRows(used, table.bits, table.shape[1])
    places = np.where(is_read, np.searchsorted(rows, indices), -1)
    return {name: used, "indices": places, "padding_idx": None if skipped is None else -1}
