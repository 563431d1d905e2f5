"""Pools, upsampling and columns on a GPU, from PyTorch's pools and reductions."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from demitasse.cuda import images
from demitasse.cuda.formulas import evaluate, same
from demitasse.cuda.images import as_given, for_each_tap, padded, planar, tap_axes, windows
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.tensors import bits, upload, working
from demitasse.ir import dtypes
from demitasse.ir.geometry import Geometry
from demitasse.ir.primitive import Arrays
from demitasse.jit.types import U64
from demitasse.primitives.windows.columns import Unfold
from demitasse.primitives.windows.pools import LpPool, MaxPool, Slide
from demitasse.primitives.windows.resample import Resample, triangle


def _is_empty(inputs: Arrays, job: Job) -> bool:
    return 0 in inputs[0].shape or 0 in job.specs[0].shape


def _peaks(geometry: Geometry, x: Tensor) -> Tensor:
    """The padding is explicit, so that every name for it works."""
    x = padded(geometry, x, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
    if len(geometry.axes) != 2 or not x.is_floating_point():
        return windows(geometry, x).amax(tap_axes(geometry))
    _, _, kernel, stride, dilation, _, _ = zip(*geometry.axes, strict=True)
    return functional.max_pool2d(x, kernel, stride, 0, dilation)


@lowering(MaxPool)
def _max_pool(op: MaxPool, inputs: Arrays, job: Job) -> list[Tensor]:
    if _is_empty(inputs, job):
        return [job.empty(number) for number in range(len(job.specs))]
    geometry, x, type = op.geometry, inputs[0].tensor, dtypes.working(inputs[0].dtype)
    x = planar(geometry, x if type.is_float else working(x, type))
    x = x ^ -(1 << 63) if type is U64 else x
    peaks, firsts = _peaks(geometry, x), []
    if op.indices:  # PyTorch's own would name the last NaN, or the padding beside -inf.
        taps, places = windows(geometry, padded(geometry, x)), images.positions(geometry, x.device)
        best, nowhere = for_each_tap(geometry, peaks), torch.iinfo(places.dtype).max
        places_of_best = (
            torch.where(same(taps[b], best[b]) & (places[b] >= 0), places[b], nowhere)
            for b in images.blocks(geometry)
        )
        first = functools.reduce(
            torch.minimum, (p.amin(tap_axes(geometry)) for p in places_of_best)
        )
        firsts = [first] * len(op.indices)
    peaks = peaks ^ -(1 << 63) if type is U64 else peaks
    return [as_given(geometry, each) for each in (peaks, *firsts)]


def _slide(op: Slide, *fields: Tensor) -> Tensor:
    geometry, rule, sides, adjoint, *_ = op
    places, device = images.positions(geometry, fields[0].device), fields[0].device
    numbers = [upload(np.array(number, rule.type.name), device) for number in op.numbers]
    taps = [
        windows(geometry, padded(geometry, x)) if side == "x" else for_each_tap(geometry, x)
        for x, side in zip(fields, sides, strict=True)
    ]

    def terms(block: images.Block) -> Tensor:
        operands = [*(x[block] for x in taps), *numbers]
        (term,) = evaluate([rule.term], rule.type, operands, device, places[block])
        term = term.expand(taps[0][block].shape)
        return term if adjoint else torch.where(places[block] < 0, 0, term)

    total = (images.spread_sums if adjoint else images.gather_sums)(geometry, terms)
    if rule.finish is not None:
        (total,) = evaluate([rule.finish], rule.type, [*fields, *numbers, total], device)
    return as_given(geometry, total)


@lowering(Slide)
def _any_slide(op: Slide, inputs: Arrays, job: Job) -> list[Tensor]:
    if _is_empty(inputs, job):
        return [job.empty().zero_()]
    fields = [planar(op.geometry, x.tensor) for x in inputs]
    return [_slide(op, *fields)]


@lowering(LpPool)
def _lp_pool(op: LpPool, inputs: Arrays, job: Job) -> list[Tensor]:
    if _is_empty(inputs, job):
        return [job.empty()]
    x = working(planar(op.geometry, inputs[0].tensor), op.rule.type)
    powers = Slide(op.geometry, op.rule, "xy", False, op.dtype, (op.p,))
    return [_slide(powers, x, _peaks(op.geometry, x.abs()))]


@lowering(Resample)
def _resample(op: Resample, inputs: Arrays, job: Job) -> list[Tensor]:
    if _is_empty(inputs, job):
        return [job.empty().zero_()]
    geometry, type = op.geometry, dtypes.working(op.dtype, inputs[0].dtype)
    x, axes = working(planar(geometry, inputs[0].tensor), type), geometry.axes

    def outer(each_axis: list[np.ndarray]) -> Tensor:
        return upload(functools.reduce(np.multiply.outer, each_axis).astype(type.name), x.device)

    totals = None if op.kind == "sum" else outer([op.totals(axis) for axis in axes])
    divides_first = (op.kind == "linear") != op.adjoint
    x = x / totals if totals is not None and divides_first else x
    taps = for_each_tap(geometry, x) if op.adjoint else windows(geometry, padded(geometry, x))
    if op.kind == "linear":
        weights = outer([triangle(axis) for axis in axes])[(None, None, ..., *[None] * len(axes))]
        fold = images.spread_sums if op.adjoint else images.gather_sums
        x = fold(geometry, lambda block: taps[block] * weights[block])
    elif op.adjoint:
        x = images.spread_sums(geometry, taps.__getitem__, -0.0 if op.repeats else 0)
    elif _suits_avg_pool(geometry) and type.is_float:
        _, _, kernel, stride, *_ = zip(*axes, strict=True)
        x = functional.avg_pool2d(padded(geometry, x), kernel, stride, divisor_override=1)
    else:
        x = taps.sum(tap_axes(geometry))
    return [as_given(geometry, x if totals is None or divides_first else x / totals)]


def _suits_avg_pool(geometry: Geometry) -> bool:
    """One of its threads adds a whole window, which for a large one is slow and inexact."""
    is_small = math.prod(axis.kernel for axis in geometry.axes) <= 256
    return is_small and [axis.dilation for axis in geometry.axes] == [1, 1]


@lowering(Unfold)
def _columns(op: Unfold, inputs: Arrays, job: Job) -> list[Tensor]:
    geometry, x = op.geometry, inputs[0].tensor
    if _is_empty(inputs, job):
        return [job.empty().zero_()]
    if not op.adjoint:
        return [windows(geometry, padded(geometry, planar(geometry, bits(x)))).view(x.dtype)]
    x = working(x, dtypes.working(op.dtype, inputs[0].dtype))
    return [as_given(geometry, images.spread_sums(geometry, x.__getitem__))]
