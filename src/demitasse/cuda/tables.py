"""Bags of many tables at once, on a GPU. A lookup waits once, for the check of its inputs."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from demitasse.cuda import integers, launches
from demitasse.cuda.launches import Count, launch, parts, power_of_two, tile_of
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.updates import rule_of
from demitasse.ir.dtypes import working
from demitasse.ir.primitive import Arrays
from demitasse.ir.tables import Tables
from demitasse.jit.types import Type
from demitasse.kernels.cuda import tables as kernels
from demitasse.kernels.cuda.evaluate import lane_type
from demitasse.kernels.cuda.tables import BLOCK, Layout, Slopes
from demitasse.primitives import tables as ops

_LABELS = 512


def _unit(tables: Tables) -> int:
    return math.gcd(16, *tables.widths)


@lru_cache(maxsize=64)
def _fields(tables: Tables, chosen: tuple[int, ...] | None, device: torch.device) -> Tensor:
    units = [[x // _unit(tables) for x in each] for each in (tables.widths, tables.columns)]
    units.append([start // _unit(tables) for start in tables.starts])
    flags = [chosen is None or number in chosen for number in range(len(tables.rows))]
    fields = [*zip(tables.rows, *units, tables.row_starts, flags, strict=False)]
    return torch.tensor(fields, dtype=torch.int64, device=device)


def _layout(op: Any, offsets: Tensor, pairs: Tensor, type: Type) -> Layout:
    count = len(op.tables.rows)
    fields = _fields(op.tables, getattr(op, "chosen", None), pairs.device)
    batch, unit = Count((len(offsets) - 1) // count), tl.constexpr(_unit(op.tables))
    offsets, pairs = offsets.contiguous(), pairs.contiguous()
    return Layout(
        fields, Count(count), batch, offsets, Count(len(pairs)), pairs, unit, lane_type(type)
    )


def _by_entries(kernel: Any, op: Any, layout: Layout, *arguments: Any, room: int = 2) -> None:
    """With one `room`-th of a tile."""
    room = launches.TILE_ELEMENTS // room
    across = power_of_two(max(op.tables.widths), min(room, 256))
    tile = tile_of(1, room // across, across)
    launch(kernel, parts(layout.entries.value, tile.rows), layout, *arguments, tile)


@lowering(ops.PoolBags)
def _pool_bags(op: ops.PoolBags, inputs: Arrays, job: Job) -> list[Tensor]:
    flat, indices, offsets, weights = inputs
    out, checked, *recorded = results = [*map(job.empty, range(len(job.specs)))]
    pairs = recorded[0] if recorded else job.scratch(indices.size, torch.int64)
    layout = _layout(op, integers.flat(offsets), pairs, working(flat.dtype))
    weights, scales = weights and weights.tensor.contiguous(), (*recorded, None, None)[1]
    faults = job.scratch(parts(max(indices.size, offsets.size), _LABELS), torch.int32)
    given = integers.flat(indices), weights, checked, scales, faults, op.is_mean, _LABELS
    launch(kernels.label_entries, len(faults), layout, *given)
    if integers.fetch(faults).any():  # The CPU words it, from tables of one column.
        narrow = Tables(op.tables.rows, (1,) * len(op.tables.rows))
        zeros = np.zeros(narrow.starts[-1], np.float32)
        integers.refuse(replace(op, tables=narrow), zeros, indices, offsets, None)
    room = launches.TILE_ELEMENTS // (2 if flat.dtype.itemsize == 8 else 1)
    across = power_of_two(max(op.tables.widths), min(room // 4, 128))
    tile = tile_of(min(room // (4 * across), 64), 4, across)
    arguments = flat.tensor, weights, out, out.shape[1], op.is_mean, tile
    programs = parts(offsets.size - 1, tile.segments)
    launch(kernels.pool_bags, programs, layout._replace(offsets=checked), *arguments)
    return results


@lowering(ops.CopyRows)
def _copy_rows(op: ops.CopyRows, inputs: Arrays, job: Job) -> list[Tensor]:
    (flat, offsets, pairs), out = inputs, job.empty()
    layout = _layout(op, offsets.tensor, pairs.tensor, working(flat.dtype))
    _by_entries(kernels.copy_rows, op, layout, flat.tensor, out, out.shape[1])
    return [out]


@lowering(ops.WeighRows)
def _weigh_rows(op: ops.WeighRows, inputs: Arrays, job: Job) -> list[Tensor]:
    (source, offsets, pairs, grad), out = inputs, job.empty()
    layout = _layout(op, offsets.tensor, pairs.tensor, working(source.dtype))
    stride = source.shape[1] if source.ndim == 2 else None
    slopes = Slopes(grad.tensor, grad.tensor.stride(0), grad.tensor.stride(1), None, None, None)
    _by_entries(kernels.weigh_rows, op, layout, source.tensor, stride, slopes, out, op.is_mean)
    return [out]


def _keys(tables: Tables, offsets: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each table's entries start; each entry's table; and that with its row."""
    count, device = len(tables.rows), offsets.device
    bounds = offsets[torch.arange(count + 1, device=device) * ((len(offsets) - 1) // count)]
    owners = torch.searchsorted(bounds[1:], torch.arange(len(pairs), device=device), right=True)
    return bounds, owners, owners << 32 | pairs >> 32


@lowering(ops.SortEntries)
def _sort_entries(op: ops.SortEntries, inputs: Arrays, job: Job) -> list[Tensor]:
    keys = _keys(op.tables, inputs[0].tensor, inputs[1].tensor)[2]
    order = torch.sort(keys, stable=True).indices
    return [x.tensor[order] for x in inputs[1:] if x is not None]


@lowering(ops.CountRuns)
def _count_runs(op: ops.CountRuns, inputs: Arrays, job: Job) -> list[Tensor]:
    bounds, owners, keys = _keys(op.tables, inputs[0].tensor, inputs[1].tensor)
    pad = torch.nn.functional.pad
    runs = pad((keys != pad(keys, (1, 0), value=-1)[:-1]).cumsum(0), (1, 0))
    rows = runs[bounds]
    widths = _fields(op.tables, None, job.device)[:, kernels.WIDTH.value] * _unit(op.tables)
    starts = torch.stack([rows, pad((rows.diff() * widths).cumsum(0), (1, 0))], 1)
    return [runs[1:] - 1 - rows[owners], starts[:-1], starts[-1]]


def _summed_blocks(op: Any, inputs: Arrays, type: Type, job: Job) -> tuple[Layout, Slopes]:
    offsets, pairs, scales, grad = (x and x.tensor for x in inputs)
    layout, widest = _layout(op, offsets, pairs, type), max(op.tables.widths)
    count = len(pairs) // BLOCK.value
    blocks = job.scratch(max(count, 1) * widest, getattr(torch, type.name))
    slopes = Slopes(grad, grad.stride(0), grad.stride(1), scales, blocks, widest)
    launch(
        kernels.sum_blocks, count, layout, slopes, tile_of(1, BLOCK.value, power_of_two(widest, 16))
    )
    return layout, slopes


@lowering(ops.SumRuns)
def _sum_runs(op: ops.SumRuns, inputs: Arrays, job: Job) -> list[Tensor]:
    layout, slopes = _summed_blocks(op, inputs[:4], working(op.dtype), job)
    results, places = [job.empty(0), job.empty(1)], [x.tensor for x in inputs[4:]]
    _by_entries(kernels.sum_runs, op, layout, slopes, *places, *results)
    return results


@lowering(ops.DescendTables)
def _descend_tables(op: ops.DescendTables, inputs: Arrays, job: Job) -> None:
    targets, settings, by_row = inputs[:-5], inputs[-1], op.step.by_row
    type, count = working(targets[0].dtype), settings.size - 1
    layout, slopes = _summed_blocks(op, inputs[-5:-1], type, job)
    is_wide = [True, *[not by_row] * (len(targets) - 1), True, *[False] * (count + 1)]
    rule = rule_of(op.step.formulas(count + by_row), is_wide, type)
    arguments = slopes, rule, tuple([x.tensor for x in targets]), settings.tensor, count
    _by_entries(kernels.descend_tables, op, layout, *arguments, room=4)
