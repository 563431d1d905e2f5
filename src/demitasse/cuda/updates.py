"""Optimizer steps and other updates in place, on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from demitasse.cuda import formulas as composed
from demitasse.cuda import launches
from demitasse.cuda.integers import checked, flat, refuse, survey
from demitasse.cuda.launches import Count, launch, parts, power_of_two, tile_of
from demitasse.cuda.lowerings import Job, lowering
from demitasse.cuda.tensors import TO_NUMPY, convert
from demitasse.cuda.walks import View, lay_out
from demitasse.ir.dtypes import working
from demitasse.ir.primitive import Arrays
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.cpu.update import TABLE
from demitasse.kernels.cuda.evaluate import can_evaluate, program
from demitasse.kernels.cuda.update import Rule, update_rows
from demitasse.kernels.cuda.walk import Link, Walk
from demitasse.kernels.formula import Formula
from demitasse.primitives.optimizer import OptimizerStep
from demitasse.primitives.sparse import CheckSparse
from demitasse.primitives.updates import InplaceUpdate


@lowering(OptimizerStep)
def _descend(op: OptimizerStep, inputs: Arrays, job: Job) -> None:
    *targets, grad, indices, settings = inputs
    if indices is not None:
        found = survey(indices)
        if not found.lies_below(rows := targets[0].shape[0]) or found.least_step < 1:
            refuse(CheckSparse((rows,)), indices, np.zeros(indices.shape))
    numbers = [*settings.tensor.unbind()]
    if op.by_row:
        numbers.append(settings.tensor.new_full((), math.prod(grad.shape[1:])))
    operands = [(x.tensor, TABLE) for x in targets] + [(grad.tensor, POSITION)]
    operands += [(number, POSITION) for number in numbers]
    _revise_rows(op.formulas(len(numbers)), operands, grad.shape, indices and flat(indices))


@lowering(InplaceUpdate)
def _revise(op: InplaceUpdate, inputs: Arrays, job: Job) -> None:
    *arrays, indices, segments = inputs
    operands = [(x.tensor, place) for x, place in zip(arrays, op.places(inputs), strict=True)]
    shape = op.positions(inputs), arrays[0].shape[1]
    if indices is None and segments is None and not can_evaluate(*op.formulas):
        tensors, type = [x.tensor for x in arrays], working(*(s.dtype for s in job.specs))
        values = composed.evaluate(op.formulas, type, tensors, job.device)
        # A value may be another target as it was, so all are copied before any is written.
        values = [convert(x, y.dtype).clone() for x, y in zip(values, tensors, strict=False)]
        for target, value in zip(tensors, values, strict=False):
            target.copy_(value)
        return
    rows = indices and checked(indices, op.link("indices", inputs))
    owners = segments and checked(segments, op.link("segments", inputs))
    may_repeat = indices is not None and survey(indices).least_step < 1
    _revise_rows(op.formulas, operands, shape, rows, owners, may_repeat)


def _revise_rows(
    formulas: Sequence[Formula],
    operands: Sequence[tuple[Tensor, str]],
    shape: tuple[int, ...],
    indices: Tensor | None,
    segments: Tensor | None = None,
    may_repeat: bool = False,
) -> None:
    """`shape` is that of the rows which change. Operands have leading axes of it, and a place."""
    if 0 in shape:
        return
    links = {TABLE: indices, SEGMENT: segments}
    numbers = {
        place: str(n) for n, place in enumerate(k for k, v in links.items() if v is not None)
    }
    views, is_wide = [], []
    for tensor, place in operands:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        strides = [step * (size > 1) for size, step in pairs] + [0] * (len(shape) + 1)
        kept = tuple(strides[1 : len(shape)])
        views.append(View(tensor, numbers.get(place, POSITION), kept, (strides[0],)))
        is_wide.append(tensor.ndim == len(shape) and tensor.shape[1:] == shape[1:])
    laid, rows, columns = lay_out(views, shape[1:], shape[:1] or (1,))
    keys, order = torch.sort(indices, stable=True) if may_repeat else (None, None)  # type: ignore[arg-type]
    linked = tuple([Link(links[place], None) for place in numbers])
    walk = Walk(tuple(laid), linked, rows._replace(count=Count(rows.count)), columns, None, order)
    type = working(*(TO_NUMPY[tensor.dtype] for tensor, _ in operands[: len(formulas)]))
    rule = rule_of(formulas, is_wide, type)
    room = launches.TILE_ELEMENTS // 4  # Each operand takes registers of its own.
    down = room // power_of_two(columns.count, room)
    tile = tile_of(1, down, across := power_of_two(columns.count, room // down))
    share = columns.count if rule.across.results or rule.rows else across
    programs = parts(rows.count, down) * parts(columns.count, share)
    launch(update_rows, programs, walk, rule, keys, share, tile)


def rule_of(formulas: Sequence[Formula], is_wide: Sequence[bool], type: Any) -> Rule:
    sums: dict[Formula, Formula] = {}

    def without_sums(part: Formula, arguments: list[Formula]) -> Formula:
        if part.operation == "across":
            return sums.setdefault(arguments[0], f.operand(len(is_wide) + len(sums)))
        return Formula(part.operation, *arguments) if arguments else part

    formulas, fields = [formula.fold(without_sums) for formula in formulas], []
    for wanted in True, False:
        targets = [number for number in range(len(formulas)) if is_wide[number] == wanted]
        fields.append(program(tuple([formulas[number] for number in targets]), type))
        fields.append(tuple(map(tl.constexpr, targets)))  # type: ignore[arg-type]
    return Rule(program(tuple(sums), type), *fields)
