"""Formulas with reductions along a row. Every pass but the first finds the row in cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import I32, Type, VectorShape
from demitasse.jit.values import Int, KernelValue, join, maximum, where
from demitasse.kernels.cpu.evaluate import evaluate
from demitasse.kernels.cpu.operands import Columns, Operand, unravel
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import ZERO, Formula

#: Columns are reduced so many at a time, which keeps the rounding of a long sum small.
_BLOCK = 4096
#: For each reduction, its identity and its step.
_FOLDS: dict[str, tuple[float, Callable[[KernelValue, KernelValue], KernelValue]]] = {
    "sum": (0, operator.add),
    "max": (-math.inf, lambda best, x: maximum(x, best)),
}


@dataclass(frozen=True)
class RowStep:
    """Its formula's operands are earlier steps. All steps but inputs give one number for a row.

    A `max` only keeps values in range: it has no gradient, and may pass over NaN.
    """

    kind: Literal["input", "let", "sum", "max"]
    formula: Formula = ZERO


def along_rows(
    k: Kernel,
    cut: Partition,
    batch: tuple[Int, ...],
    width: Int,
    type: Type,
    steps: Sequence[RowStep],
    results: Sequence[Formula],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
) -> None:
    """The columns of each operand are consecutive, or all the same element."""
    lanes, passes = k.target.lanes(type), list[int]()
    for step in steps:
        waits = max([passes[number] for number in step.formula.operands()], default=0)
        passes.append(waits + (step.kind in _FOLDS))
    with k.tasks() as task, k.range(*cut.share(k, task)) as row:
        item, numbers, rows = unravel(row, batch), dict[int, KernelValue](), dict[int, Pointer]()
        places = [number for number, step in enumerate(steps) if step.kind == "input"]
        for number, x in zip(places, inputs, strict=True):
            rows[number] = x.locate(item, (), Columns(VectorShape()))
            if x.column == "same":
                numbers[number] = rows[number].load().to(type)

        def values(formulas: Sequence[Formula], *run: object) -> list[KernelValue]:
            def load(number: int) -> KernelValue:
                if number in numbers:
                    return numbers[number]
                return (rows[number] + run[0]).load(*run[1:])  # type: ignore[arg-type,operator]

            known: dict[Formula, KernelValue] = {}
            return [evaluate(k, formula, type, load, known=known) for formula in formulas]

        for turn in range(max(passes, default=0) + 1):
            ready = {n: step for n, step in enumerate(steps) if passes[n] == turn}
            if folds := {n: step for n, step in ready.items() if step.kind in _FOLDS}:
                totals = _reduce(k, [*folds.values()], values, type, k.value(width))
                numbers.update(zip(folds, totals, strict=True))
            for number, step in ready.items():
                if step.kind == "let":
                    (numbers[number],) = values([step.formula])
        formulas, targets = [], []
        for formula, out in zip(results, outputs, strict=True):
            pointer = out.locate(item, (), Columns(VectorShape()))
            if out.column == "same":
                pointer.store(*values([formula]))
            else:
                formulas.append(formula)
                targets.append(pointer)

        def write(column: KernelValue, form: VectorShape, mask: KernelValue | None) -> None:
            for target, value in zip(targets, values(formulas, column, form, mask), strict=True):
                (target + column).store(value.spread(form), mask)

        if formulas:
            _sweep(k, k.value(0), k.value(width), _form(lanes, formulas), write)


def _form(lanes: int, formulas: Sequence[Formula]) -> VectorShape:
    is_crowded = len(formulas) > 2 or any(formula.is_costly for formula in formulas)
    return VectorShape(lanes, 2 if is_crowded else 4)


def _sweep(
    k: Kernel, start: KernelValue, stop: KernelValue, form: VectorShape, body: Callable[..., None]
) -> None:
    """Visit the columns several vectors at a time, and the last few under a mask."""
    whole, vector = stop - (stop - start & form.size - 1), VectorShape(form.lanes)
    with k.range(start, whole, form.size) as column:
        body(column, form, None)
    with k.range(whole, stop, form.lanes) as column:
        body(column, vector, k.iota(vector, I32) < (stop - column).to(I32))


def _reduce(
    k: Kernel,
    steps: Sequence[RowStep],
    values: Callable[..., list[KernelValue]],
    type: Type,
    width: KernelValue,
) -> list[KernelValue]:
    formulas, folds = [step.formula for step in steps], [_FOLDS[step.kind] for step in steps]
    form = _form(k.target.lanes(type), formulas)
    totals = [k.var(k.value(identity, type)) for identity, _ in folds]
    with k.range(0, width, _BLOCK) as start:
        parts = [
            [k.var(k.value(x, type).spread(VectorShape(form.lanes))) for _ in range(form.parts)]
            for x, _ in folds
        ]

        def add(column: KernelValue, form: VectorShape, mask: KernelValue | None) -> None:
            terms = values(formulas, column, form, mask)
            for (identity, fold), kept, term in zip(folds, parts, terms, strict=True):
                term = term.spread(form) if mask is None else where(mask, term, identity)
                for part, each in zip(kept, term.split(), strict=False):
                    part.value = fold(part.value, each)

        _sweep(k, start, k.min(start + _BLOCK, width), form, add)
        for (_, fold), kept, total in zip(folds, parts, totals, strict=True):
            total.value = fold(total.value, join([part.value for part in kept]).across(fold))
    return [total.value for total in totals]
