"""Gathers and scatters. Negative indices count from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.errors import BadIndex, BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.dtypes import INT64, is_float
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.onnx.operators.common import (
    at_least,
    axes_among,
    axis_in,
    counting,
    from_the_start,
    is_slight,
    mapped,
    shaped,
)
from demitasse.onnx.registry import operator
from demitasse.onnx.sizes import known
from demitasse.ops.movement import check_range, take
from demitasse.ops.series import scatter_rows

_MERGES: dict[str, Any] = {
    "none": lambda old, new: new,
    "add": Formula.__add__,
    "mean": None,
    "mul": Formula.__mul__,
    "max": f.maximum,
    "min": f.minimum,
}


@operator("Gather")
def _gather(data: Value, indices: Value, *, axis: int) -> Value:
    size = data.shape[axis := axis_in(data, axis)]
    # An index that is read from data, or that counts a loop's turns, is left to the kernel.
    if indices.ndim == 0 and (places := known(indices)) and not ir.stage_of(place := places[0]):
        if not -size <= place < size:
            raise BadIndex(f"the index is {place}, but axis {axis} has size {size}")
        return data.picked(axis, place)
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    if is_slight([data, indices], shape):
        return ir.host(lambda x, i: x.take(i, axis), [data, indices], shape, data.dtype)
    return take(data, from_the_start(indices, size), axis)


def within(indices: Value, size: int) -> Value:
    """Indices from the start of an axis, checked whenever they are used."""
    indices = from_the_start(indices, size)
    check_range(indices, "indices", size, "the axis has size {bound}")
    return indices


def _flat(places: Sequence[Value], sizes: Sequence[int]) -> Value:
    """Row-major positions, from places on each axis that broadcast."""
    total = ir.constant(0, INT64)
    for each, size in zip(places, sizes, strict=True):
        terms = [total, ir.constant(size, INT64), each]
        total = mapped(lambda a, n, b: a * n + b, lambda a, n, b: a * n + b, terms)
    return total


def _element_positions(data: Value, indices: Value, axis: int) -> Value:
    axis = axis_in(data, axis)
    pairs = enumerate(zip(indices.shape, data.shape, strict=False))
    if indices.ndim != data.ndim or any(a > b for n, (a, b) in pairs if n != axis):
        raise BadValue(f"indices of shape {indices.shape} do not fit data of shape {data.shape}")
    places = [counting(size, n, data.ndim) for n, size in enumerate(indices.shape)]
    places[axis] = within(indices, data.shape[axis])
    return _flat(places, data.shape)


@operator("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int) -> Value:
    positions = _element_positions(data, indices, axis)
    return take(ir.reshape(data, [data.size]), positions)


def _slices(data: Value, indices: Value, batch: int) -> tuple[Value, Value]:
    """The data with the axes that are indexed as one, and positions on that."""
    rank = at_least(indices, 1).ndim - 1
    depth = batch + ir.pin(indices.shape[-1])
    if not 0 <= batch <= rank or depth > data.ndim or data.shape[:batch] != indices.shape[:batch]:
        raise BadValue(f"indices of shape {indices.shape} do not fit data of shape {data.shape}")
    places = [counting(size, n, rank) for n, size in enumerate(data.shape[:batch])]
    places += [
        within(indices.picked(rank, n), size) for n, size in enumerate(data.shape[batch:depth])
    ]
    rows = ir.reshape(data, (math.prod(data.shape[:depth]), *data.shape[depth:]))
    return rows, _flat(places, data.shape[:depth]).broadcast(indices.shape[:-1])


@operator("GatherND")
def _gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return take(*_slices(data, indices, batch_dims))


def _scattered(rows: Value, positions: Value, updates: Value, how: str) -> Value:
    merge = _MERGES[choice(how, "reduction", tuple(_MERGES))]
    shaped(updates, (*positions.shape, *rows.shape[1:]), "updates")
    if merge and not rows.dtype.hasobject:
        result: Value = scatter_rows(rows, positions, updates, merge)
        return result

    def scatter(rows: Any, positions: Any, updates: Any) -> Any:
        result = rows.astype(float if is_float(rows.dtype) else rows.dtype)
        if how == "none":
            result[positions] = updates
            return result
        np.add.at(result, positions, updates)
        counts = 1 + np.bincount(positions.ravel(), minlength=len(rows))
        return (np.divide if is_float(rows.dtype) else np.floor_divide)(result.T, counts).T

    if rows.dtype.hasobject and how != "none":
        raise BadValue(f"reduction is {how!r}, but strings can only be replaced")
    return ir.host(scatter, [rows, positions, updates], rows.shape, rows.dtype)


@operator("Scatter", "ScatterElements")
def _scatter_elements(
    data: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int,
    reduction: str = "none",
) -> Value:
    positions, flat = (
        _element_positions(data, indices, axis),
        ir.reshape(data, [data.size]),
    )
    return ir.reshape(_scattered(flat, positions, updates, reduction), data.shape)


@operator("ScatterND")
def _scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    result = _scattered(*_slices(data, indices, 0), updates, reduction)
    return ir.reshape(result, data.shape)


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    if sorted(axes := axes_among(x.ndim, [batch_axis, time_axis])) != [0, 1]:
        raise BadValue("batch_axis and time_axis must be the first two axes")
    order = [*axes, *range(2, x.ndim)]
    batch, steps, *rest = (x := x.permuted(order)).shape

    def sources(lengths: Any, batch: int, steps: int) -> Any:
        if ((lengths < 0) | (lengths > steps)).any():
            raise BadValue(f"the lengths must be from 0 to {steps}")
        times, ends = np.arange(steps), lengths[:, None]
        return np.where(times < ends, ends - 1 - times, times) + np.arange(batch)[:, None] * steps

    lengths, shape = shaped(lengths, [batch], "lengths"), (batch, steps)
    positions = ir.host(sources, [lengths], shape, INT64, sizes=shape)
    return take(ir.reshape(x, (batch * steps, *rest)), positions).permuted(order)
