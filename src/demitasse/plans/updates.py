"""The plan of an update in place."""

from __future__ import annotations

import math
from collections.abc import Sequence

from demitasse.ir.dtypes import working
from demitasse.ir.spec import bytes_of
from demitasse.ir.strides import collapse
from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import maximum, minimum, pin
from demitasse.kernels.cpu import update
from demitasse.kernels.cpu.operands import POSITION, Operand, Space, Tile
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.update import TABLE, Varies
from demitasse.kernels.cpu.walk import Lookup
from demitasse.kernels.formula import Formula
from demitasse.plans.layout import stride_kind
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor


def revise_rows(
    plan: Plan,
    formulas: tuple[Formula, ...],
    operands: Sequence[tuple[Tensor, str]],
    shape: tuple[int, ...],
    indices: Lookup | None,
    segments: Buffer | None = None,
    *,
    may_repeat: bool = False,
) -> None:
    """`shape` is that of the rows which change. Operands have leading axes of it, and a place."""
    if 0 in shape:
        return
    tensors, places = zip(*operands, strict=True)
    type = working(*(tensor.dtype for tensor in tensors[: len(formulas)]))

    def variation(tensor: Tensor) -> Varies:
        if tensor.shape[1:] == shape[1:] and len(tensor.shape) == len(shape):
            return Varies.BY_ELEMENT
        return Varies.BY_ROW if tensor.shape else Varies.NEVER

    rule = update.Rule(formulas, type, tuple(map(variation, tensors)))
    strides = [
        tensor.strides
        if varies == Varies.BY_ELEMENT
        else (*tensor.strides[:1], *[0] * len(shape))[: len(shape)]
        for tensor, varies in zip(tensors, rule.varies, strict=True)
    ]
    # With no rows to tell apart, all axes but the innermost count as rows.
    by_row = bool(rule.parts(Varies.BY_ROW))
    apart = int(by_row or indices is not None)
    sizes, inner = collapse(shape[apart:], [each[apart:] for each in strides])
    width = sizes.pop() if sizes else 1
    row_sizes, batch = (shape[:1], tuple(sizes)) if apart else (tuple(sizes), ())
    # Where each task picks out its own indices, it skips about in their rows too.
    scattered = [TABLE, *[POSITION] * may_repeat] if indices else []
    located = [
        Operand(
            tensor.buffer,
            place,
            tuple(kept[:-1]) if apart else (),
            whole[:1] if apart else tuple(kept[:-1]),
            stride_kind(sum(kept[-1:]), tensor.buffer),
            extent=bytes_of(tensor) if place in scattered and tensor.shape else None,
        )
        for tensor, place, whole, kept in zip(tensors, places, strides, inner, strict=True)
    ]
    lanes = pin(minimum(plan.target.lanes(type), 1 << width.bit_length() - 1))
    tile = Tile(lanes, pin(minimum(width // lanes, 8)) if indices else 1)
    space = Space(batch, row_sizes, width, tile)
    columns, size = (
        Partition.of(width, width if by_row else TASK_ELEMENTS),
        math.prod(batch) * width,
    )
    rows, owners = Partition.of(math.prod(row_sizes), TASK_ELEMENTS // (size + 8)), None
    if (
        indices and may_repeat
    ):  # Every owner reads all the indices, so narrow rows get just one for each thread.
        most = minimum(maximum(size // 8, plan.threads), 2 * plan.threads)
        owners = 1 << minimum(rows.tasks, most).bit_length() - 1
    step = update.Update(tuple(located), indices, segments, owners)
    tasks = (rows.tasks if owners is None else owners) * columns.tasks
    plan.launch(update.update_rows, tasks, space, rows, columns, rule, step)
