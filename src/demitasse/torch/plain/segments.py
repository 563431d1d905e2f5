"""Reductions of segments and of axes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from demitasse.ir.containers import Packing
from demitasse.torch import state
from demitasse.torch.plain.nodes import traced_node
from demitasse.torch.plain.shapes import along, chosen, counting, moved
from demitasse.torch.schemas import traced_size
from demitasse.torch.tracing import largest

#: A position past any row. ONNX Runtime compares only 32 bits in some reductions.
_NOWHERE = (1 << 31) - 1
_EMPTY = {"prod": 1, "argmax": -1, "argmin": -1, "var": math.nan, "std": math.nan}
_EMPTY |= {"logsumexp": -math.inf, "logmeanexp": -math.inf}


class Packed(NamedTuple):
    data: Tensor
    packing: Packing


def _rows(table: Tensor | Packed, axis: int, indices: Tensor | None = None) -> Tensor:
    """With the axis first. Of quantized rows, only those that are gathered are decoded."""
    x = table.data if isinstance(table, Packed) else moved(table, axis, 0)
    x = x if indices is None else x.index_select(0, indices)
    if not isinstance(table, Packed):
        return x
    bits, width, x = table.packing.bits, table.packing.width, x.long()
    columns, size = counting(width, x) * bits, 4 if bits == 8 else 2
    codes = x.index_select(1, columns // 8) // 2 ** (columns % 8) % (1 << bits)
    scale, low = _float_of(x[:, -2 * size : -size], size), _float_of(x[:, -size:], size)
    return (codes * scale + low).float()


def _float_of(digits: Tensor, size: int) -> Tensor:
    """From each row of 2 or 4 bytes, as ONNX has no cast of bits."""
    word = sum([digits[:, n : n + 1] * (1 << 8 * n) for n in range(1, size)], digits[:, :1])
    unit, bias = (1 << 23, 127) if size == 4 else (1 << 10, 15)
    power, sign = word // unit % (2 * bias + 2), 1 - word // (1 << 8 * size - 1) * 2
    fraction = (word % unit).double() / unit + (power > 0).double()
    return sign * fraction * ((power.clamp(min=1) - bias).double() * math.log(2)).exp()


def _identity(how: str, dtype: torch.dtype) -> float:
    if how in ("sum", "prod"):
        return int(how == "prod")
    if dtype.is_floating_point:
        return -math.inf if how == "amax" else math.inf
    return torch.iinfo(dtype).min if how == "amax" else torch.iinfo(dtype).max


def _scattered(start: Tensor, ids: Tensor, x: Tensor, how: str) -> Tensor:
    if how == "sum":
        return start.scatter_add(0, ids, x)
    if not state.is_jit_tracing():
        return start.scatter_reduce(0, ids, x, how)
    # That exporter's `scatter_reduce` declares a wrong shape.
    attributes = {"axis": 0, "reduction": "mul" if how == "prod" else how[1:]}
    return traced_node(
        "ScatterElements", [start, ids, x], attributes, lambda: [_scattered(start, ids, x, how)]
    )[0]


class _Groups:
    """The rows that `is_live` names, in segments by `ids`, or without those all in one."""

    def __init__(self, is_live: Tensor | None, ids: Tensor | None = None, count: Any = 1) -> None:
        self.is_live, self.count = is_live, count
        self.ids = ids if ids is None or is_live is None else chosen(is_live, ids, 0)

    def fold(self, x: Tensor, how: str = "sum") -> Tensor:
        identity = _identity(how, x.dtype)
        if self.is_live is not None:
            x = chosen(along(self.is_live, 0, x.ndim), x, identity)
        if self.ids is None:
            found: Tensor = getattr(x, how)(0, keepdim=True)
            return found
        # Skipped rows need a place, even if there are no segments.
        count = self.count if self.is_live is None else self.count + 1
        start, ids = x.new_full((count, *x.shape[1:]), identity), along(self.ids, 0, x.ndim)
        found = _scattered(start, ids.expand_as(x), x, how)
        return found if self.is_live is None else found[: self.count]

    def spread(self, y: Tensor) -> Tensor:
        if self.ids is not None and self.is_live is not None:
            y = torch.cat([y, y.new_zeros((1, *y.shape[1:]))])
        return y if self.ids is None else y.index_select(0, self.ids)

    def sizes(self, x: Tensor) -> Tensor:
        """In the rank of `x`."""
        places = along(counting(x.shape[0], x), 0, x.ndim)
        return self.fold(torch.ones_like(places))

    def first_of(self, is_wanted: Tensor) -> Tensor:
        """Each segment's least position, or `_NOWHERE` or more."""
        places = along(counting(is_wanted.shape[0], is_wanted), 0, is_wanted.ndim)
        return self.fold(chosen(is_wanted, places, _NOWHERE), "amin")

    def shifted(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Less each segment's peak, if that is finite; and the peaks."""
        peaks = self.fold(x, "amax")
        peaks = chosen(peaks.abs() < math.inf, peaks, 0)
        return x - self.spread(peaks), peaks


def _grouped(
    rows: Any, is_live: Any, lengths: Any, offsets: Any, ids: Any, **options: Any
) -> _Groups:
    """If `rows` is None, the segments tell how many there are."""
    if ids is None:
        ends = offsets[1:] if lengths is None else lengths.cumsum(0)
        rows = largest(ends) if rows is None else rows
        marks = ends.new_zeros((rows + 1,)).scatter_add(0, ends, torch.ones_like(ends))
        return _Groups(is_live, marks.cumsum(0)[:-1], ends.shape[0])
    count, skip = traced_size(options["num_segments"]), options["ignore_id"]
    if count is None:
        count = largest(ids if skip is None else chosen(ids != skip, ids, -1), 1)
    if skip is not None:
        is_live = ids != skip if is_live is None else is_live & (ids != skip)
    return _Groups(is_live, ids, count)


def _reduced(
    groups: _Groups, x: Tensor, weights: Any, reduce: str, fill_value: Any, ddof: Any, **_: Any
) -> Tensor:
    x = x if weights is None else x * weights
    if reduce == "sum" and not fill_value:
        return groups.fold(x)
    count = groups.sizes(x)
    is_full, size = count > 0, count.to(x.dtype)
    if reduce in ("sum", "prod", "max", "min"):
        y = groups.fold(x, {"max": "amax", "min": "amin"}.get(reduce, reduce))
    elif reduce == "mean":
        size = size if weights is None else groups.fold(weights.expand_as(x))
        y, is_full = groups.fold(x) / size, size != 0
    elif reduce in ("var", "std"):
        gaps = x - groups.spread(groups.fold(x) / size)
        y, is_full = groups.fold(gaps * gaps) / (size - ddof), is_full & (size > ddof)
        y = y.sqrt() if reduce == "std" else y
    elif reduce.startswith("log"):
        x, peaks = groups.shifted(x)
        total = groups.fold(x.exp())
        y = (total if reduce == "logsumexp" else total / size).log() + peaks
    elif reduce == "count":
        y = count.expand((-1, *x.shape[1:]))
    else:
        y = groups.first_of(x == groups.spread(groups.fold(x, "a" + reduce[3:])))
    return chosen(is_full, y, _EMPTY.get(reduce, 0) if fill_value is None else fill_value)


def segment_reduce(
    data: Any, indices: Any, weights: Any, axis: int, padding_idx: int | None, **options: Any
) -> Tensor:
    is_live = None if indices is None or padding_idx is None else indices != padding_idx
    x = _rows(data, axis, indices if is_live is None else chosen(is_live, indices, 0))
    if weights is not None:
        weights = moved(weights, axis, 0) if weights.ndim == x.ndim else along(weights, 0, x.ndim)
    groups = _grouped(x.shape[0], is_live, **options)
    return moved(_reduced(groups, x, weights, **options), 0, axis)


def embedding_bag(table: Any, indices: Tensor, weights: Any, **options: Any) -> Tensor:
    if indices.ndim == 2:
        bags = counting(indices.shape[0], indices)[:, None].expand_as(indices)
        options |= {"ids": bags.reshape(-1), "num_segments": indices.shape[0]}
        weights = None if weights is None else weights.reshape(-1)
    return segment_reduce(table, indices.reshape(-1), weights, **options)


def segment_softmax(data: Any, axis: int, log: bool, **options: Any) -> Tensor:
    x = _rows(data, axis)
    groups = _grouped(x.shape[0], None, **options)
    x = groups.shifted(x)[0]
    total = groups.spread(groups.fold(x.exp()))
    is_live = total != 0
    if groups.is_live is not None:
        is_live = is_live & along(groups.is_live, 0, x.ndim)
    y = chosen(is_live, x - total.log(), -math.inf) if log else chosen(is_live, x.exp() / total, 0)
    return moved(y, 0, axis)


def segment_broadcast(values: Tensor, axis: int, **options: Any) -> Tensor:
    y = moved(values, axis, 0)
    groups = _grouped(None, None, **options | {"num_segments": y.shape[0]})
    x = groups.spread(y)
    x = x if groups.is_live is None else chosen(along(groups.is_live, 0, x.ndim), x, 0)
    return moved(x, 0, axis)


def segment_top_k(data: Any, k: int, **options: Any) -> tuple[Tensor, Tensor]:
    """A round for each of the `k`."""
    x = _rows(data, 0)
    groups = _grouped(x.shape[0], None, **options)
    places, is_left = along(counting(x.shape[0], x), 0, x.ndim), x == x
    values, positions = [], []
    for _ in range(k):
        peaks = groups.fold(chosen(is_left, x, _identity("amax", x.dtype)), "amax")
        first = groups.first_of(is_left & (x == groups.spread(peaks)))
        is_left = is_left & (places != groups.spread(first))
        values.append(chosen(first < _NOWHERE, peaks, 0))
        positions.append(chosen(first < _NOWHERE, first, -1))
    return torch.stack(values, 1), torch.stack(positions, 1)


def _over_axes(
    x: Tensor, first: int, count: int, lengths: Any, weights: Any, **options: Any
) -> Any:
    def rows_first(array: Tensor) -> Tensor:
        rows = array.flatten(first, first + count - 1) if count else array.unsqueeze(first)
        return moved(rows, first, 0)

    rows, is_live = rows_first(x), None
    if weights is not None and weights.ndim == x.ndim:
        weights = rows_first(weights.expand_as(x))
    elif weights is not None:
        weights = along(weights.reshape(-1), 0, rows.ndim)
    if lengths is not None:
        is_live = along(counting(rows.shape[0], x), 0, rows.ndim) < lengths
    return _reduced(_Groups(is_live), rows, weights, **options)[0]


def reduce_front(x: Tensor, num_dims: int, **options: Any) -> Any:
    return _over_axes(x, 0, num_dims, **options)


def reduce_back(x: Tensor, num_dims: int, **options: Any) -> Any:
    return _over_axes(x, x.ndim - num_dims, num_dims, **options)


def reduce_padded(x: Tensor, lengths: Tensor, weights: Any, **options: Any) -> Any:
    if weights is not None and weights.ndim == 2:
        weights = along(weights, 0, x.ndim)
    return _over_axes(x, 1, 1, along(lengths, 0, x.ndim - 1), weights, **options)


def dynamic_partition(data: Tensor, partitions: Tensor, num_partitions: int) -> list[Tensor]:
    rows, labels = data.reshape((-1, *data.shape[partitions.ndim :])), partitions.reshape(-1)
    return [rows.index_select(0, (labels == n).nonzero()[:, 0]) for n in range(num_partitions)]


def dynamic_stitch(indices: list[Tensor], data: list[Tensor]) -> Tensor:
    shape = data[0].shape[indices[0].ndim :]
    rows = torch.cat([x.reshape((-1, *shape)) for x in [data[0].new_zeros(shape), *data]])
    ids = torch.cat([each.reshape(-1) for each in indices])
    lasts = _Groups(None, ids, largest(ids, 1)).fold(counting(ids.shape[0], ids) + 1, "amax")
    return rows.index_select(0, lasts.clamp(min=0))
