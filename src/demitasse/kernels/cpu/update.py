"""Formulas that replace the values of arrays in place: on every row, or on rows named by index."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.halves import dithered
from demitasse.jit.memory import Pointer
from demitasse.jit.types import F64, I64, Type, VectorShape
from demitasse.jit.values import Int, KernelValue
from demitasse.kernels.cpu.draw import noise
from demitasse.kernels.cpu.evaluate import evaluate
from demitasse.kernels.cpu.operands import (
    POSITION,
    SEGMENT,
    Columns,
    Operand,
    Space,
    each_run,
    unravel,
)
from demitasse.kernels.cpu.owners import owning
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.walk import Lookup
from demitasse.kernels.formula import Formula

#: The place of an operand whose row is the one that an index names.
TABLE = "table"
#: How many positions ahead rows are prefetched.
_AHEAD = 8
_ONE = Columns(VectorShape())


class Varies(IntEnum):
    NEVER, BY_ROW, BY_ELEMENT = range(3)


@dataclass(frozen=True)
class Rule:
    #: The new value of each leading operand, from the old values of all.
    formulas: tuple[Formula, ...]
    type: Type
    varies: tuple[Varies, ...]

    def variation(self, formula: Formula) -> Varies:
        def of(part: Formula, arguments: list[Varies]) -> Varies:
            if part.operation == "operand":
                return self.varies[int(part.number)]
            if part.operation == "across":
                return Varies.BY_ROW
            return max(arguments, default=Varies.NEVER)

        return formula.fold(of)

    def parts(self, variation: Varies) -> list[Formula]:
        """Those of the formulas that vary so, each after its own parts."""
        everything = dict.fromkeys(part for formula in self.formulas for part in formula.parts())
        return [part for part in everything if self.variation(part) == variation]


class Update(NamedTuple):
    operands: tuple[Operand, ...]
    #: Already checked.
    indices: Lookup | None
    #: For each position, the row of the `SEGMENT` operands.
    segments: Pointer | None
    #: If indices may repeat, the number of `Owners`.
    owners: Int | None


class Reviser:
    """Applies a rule to one row after another."""

    def __init__(self, k: Kernel, space: Space, rule: Rule, operands: Sequence[Operand]) -> None:
        self._k, self._space, self._rule, self._operands = k, space, rule, operands
        self._known: dict[Formula, KernelValue] = {}
        #: The row at hand in each place.
        self.places: dict[str, Int] = dict.fromkeys([POSITION, TABLE, SEGMENT], 0)
        self._settle(Varies.NEVER)

    def revise(self, start: Int, stop: Int, seed: KernelValue | None = None) -> None:
        """Some columns of the row. With a `seed`, halves are rounded at random."""
        k, space = self._k, self._space
        self._settle(Varies.BY_ROW)
        with k.range(0, math.prod(space.batch)) as item:
            body = partial(self._replace, Varies.BY_ELEMENT, seed, item)
            each_run(k, start, stop, space.tile.lanes, body)
        self._replace(Varies.BY_ROW, None, 0, _ONE)

    def prefetch(self, run: Columns) -> None:
        for operand in self._operands:
            if operand.extent is not None:
                operand.prefetch(self._locate(operand, 0, run), run, far=True)

    def _locate(self, operand: Operand, item: Int, run: Columns) -> Pointer:
        row = unravel(self.places[operand.place], self._space.rows)
        return operand.locate(unravel(item, self._space.batch), row, run)

    def _values(self, formulas: list[Formula], item: Int, run: Columns) -> list[KernelValue]:
        def load(number: int) -> KernelValue:
            operand = self._operands[number]
            return operand.load(self._locate(operand, item, run), run)

        seen = dict(self._known)
        return [evaluate(self._k, each, self._rule.type, load, known=seen) for each in formulas]

    def _total(self, formula: Formula) -> KernelValue:
        k, lanes = self._k, self._space.tile.lanes
        vector, tail = k.var(k.value(0, F64).spread(VectorShape(lanes))), k.var(k.value(0, F64))
        with k.range(0, math.prod(self._space.batch)) as item:

            def add(run: Columns) -> None:
                value = self._values([formula], item, run)[0].to(F64).spread(run.form)
                if run.form.lanes == lanes:
                    vector.value += value
                else:
                    tail.value += value.across(operator.add)

            each_run(k, 0, self._space.width, lanes, add)
        return (vector.value.across(operator.add) + tail.value).to(self._rule.type)

    def _settle(self, variation: Varies) -> None:
        for part in self._rule.parts(variation):
            is_sum = part.operation == "across"
            value = self._total(*part.arguments) if is_sum else self._values([part], 0, _ONE)[0]
            self._known[part] = value

    def _replace(
        self, variation: Varies, seed: KernelValue | None, item: Int, run: Columns
    ) -> None:
        rule = self._rule
        numbers = [n for n in range(len(rule.formulas)) if rule.varies[n] == variation]
        values = self._values([rule.formulas[n] for n in numbers], item, run)
        for number, value in zip(numbers, values, strict=True):
            operand = self._operands[number]
            if seed is not None and operand.pointer.type.is_half:
                value = dithered(value, operand.pointer.type, noise(self._k, seed, run))
            operand.store(self._locate(operand, item, run), run, value)


def update_rows(
    k: Kernel, space: Space, rows: Partition, columns: Partition, rule: Rule, update: Update
) -> None:
    operands, indices, segments, owners = update
    reviser = Reviser(k, space, rule, operands)
    places = reviser.places

    def prefetch(position: KernelValue) -> None:
        if indices is not None:
            places[POSITION], places[TABLE] = position, indices.pointer[position].to(I64)
            reviser.prefetch(Columns(space.tile.form))

    def visit(position: KernelValue, share: Int) -> None:
        places[POSITION] = places[TABLE] = position
        if segments is not None:
            places[SEGMENT] = segments[position].to(I64)
        if indices is not None:
            places[TABLE] = indices.read(k, position)
        reviser.revise(*columns.share(k, share))

    if indices is not None and owners is not None:
        with owning(k, owners) as (share, some):
            some.each_position(indices.pointer, rows.total, prefetch, lambda x: visit(x, share))
        return
    with k.tasks() as task, k.range(*rows.share(k, task // columns.shares)) as position:
        prefetch(k.min(position + _AHEAD, rows.total - 1))
        visit(position, task % columns.shares)
