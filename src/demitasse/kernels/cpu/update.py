"""Formulas that replace the values of arrays in place: on every row, or on rows named by index."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.types import F64, I64, Type, VectorShape
from demitasse.jit.values import Int, KernelValue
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
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.walk import Lookup
from demitasse.kernels.formula import Formula

#: The place of an operand whose row is the one that an index names.
TABLE = "table"
#: How many positions a task sifts for its own at a time, and how many of those it prefetches.
_SIFTED, _AHEAD = 448, 8


class Varies(IntEnum):
    NEVER, BY_ROW, BY_ELEMENT = range(3)


@dataclass(frozen=True)
class Rule:
    #: The new value of each leading operand, from the old values of all.
    formulas: tuple[Formula, ...]
    type: Type
    varies: tuple[Varies, ...]

    def variation(self, formula: Formula) -> Varies:
        if formula.operation == "operand":
            return self.varies[int(formula.number)]
        if formula.operation == "across":
            return Varies.BY_ROW
        return max(map(self.variation, formula.arguments), default=Varies.NEVER)

    def parts(self, variation: Varies) -> list[Formula]:
        """Those of the formulas that vary so, each after its own parts."""

        def walk(formula: Formula) -> Iterator[Formula]:
            for argument in formula.arguments:
                yield from walk(argument)
            yield formula

        everything = dict.fromkeys(part for formula in self.formulas for part in walk(formula))
        return [part for part in everything if self.variation(part) == variation]


class Update(NamedTuple):
    operands: tuple[Operand, ...]
    #: Already checked.
    indices: Lookup | None
    #: For each position, the row of the `SEGMENT` operands.
    segments: Pointer | None
    #: If indices may repeat, a power of two: a task takes all that leave one remainder by it.
    owners: Int | None


def update_rows(
    k: Kernel, space: Space, rows: Partition, columns: Partition, rule: Rule, update: Update
) -> None:
    operands, indices, segments, owners = update
    type, lanes, items = rule.type, space.tile.lanes, math.prod(space.batch)
    known: dict[Formula, KernelValue] = {}
    places: dict[str, Int] = dict.fromkeys([POSITION, TABLE, SEGMENT], 0)

    def locate(operand: Operand, item: Int, run: Columns) -> Pointer:
        row = unravel(places[operand.place], space.rows)
        return operand.locate(unravel(item, space.batch), row, run)

    def values(formulas: list[Formula], item: Int, run: Columns) -> list[KernelValue]:
        def load(number: int) -> KernelValue:
            return operands[number].load(locate(operands[number], item, run), run)

        seen = dict(known)
        return [evaluate(k, formula, type, load, known=seen) for formula in formulas]

    def total(formula: Formula) -> KernelValue:
        vector, tail = k.var(k.value(0, F64).spread(VectorShape(lanes))), k.var(k.value(0, F64))
        with k.range(0, items) as item:

            def add(run: Columns) -> None:
                value = values([formula], item, run)[0].to(F64).spread(run.form)
                if run.form.lanes == lanes:
                    vector.value += value
                else:
                    tail.value += value.across(operator.add)

            each_run(k, 0, space.width, lanes, add)
        return (vector.value.across(operator.add) + tail.value).to(type)

    def settle(variation: Varies) -> None:
        for part in rule.parts(variation):
            is_sum = part.operation == "across"
            known[part] = total(*part.arguments) if is_sum else values([part], 0, one)[0]

    def replace(variation: Varies, item: Int, run: Columns) -> None:
        numbers = [n for n in range(len(rule.formulas)) if rule.varies[n] == variation]
        for n, value in zip(
            numbers, values([rule.formulas[n] for n in numbers], item, run), strict=True
        ):
            operands[n].store(locate(operands[n], item, run), run, value)

    def prefetch(position: KernelValue) -> None:
        if indices is not None:
            first, places[POSITION] = Columns(space.tile.form), position
            places[TABLE] = indices.pointer[position].to(I64)
            for operand in operands:
                if operand.extent is not None:
                    operand.prefetch(locate(operand, 0, first), first, far=True)

    def visit(position: KernelValue, share: Int) -> None:
        places[POSITION] = places[TABLE] = position
        if segments is not None:
            places[SEGMENT] = segments[position].to(I64)
        if indices is not None:
            places[TABLE] = indices.read(k, position)
        settle(Varies.BY_ROW)
        with k.range(0, items) as item:
            each_run(
                k,
                *columns.share(k, share),
                lanes,
                lambda run: replace(Varies.BY_ELEMENT, item, run),
            )
        replace(Varies.BY_ROW, 0, one)

    one = Columns(VectorShape())
    settle(Varies.NEVER)
    with k.tasks() as task:
        number, share = task // columns.shares, task % columns.shares
        if indices is None or owners is None:
            with k.range(*rows.share(k, number)) as position:
                prefetch(k.min(position + _AHEAD, rows.total - 1))
                visit(position, share)
        else:
            count = rows.total
            _each_owned(k, indices, count, owners, number, prefetch, partial(visit, share=share))


def _each_owned(
    k: Kernel,
    indices: Lookup,
    count: Int,
    owners: Int,
    owner: KernelValue,
    prefetch: Callable[[KernelValue], None],
    visit: Callable[[KernelValue], None],
) -> None:
    """Visit in order the positions whose index is this owner's, and prefetch each beforehand."""
    owned = k.stack(I64, _SIFTED + 1)
    with k.range(0, count, _SIFTED) as start:
        found = k.var(0)
        with k.range(start, k.min(start + _SIFTED, count)) as position:
            owned[found.value] = position
            # Runs of rows have one owner, so that narrow rows of two seldom share a cache line.
            found.value += (indices.pointer[position].to(I64) >> 4 & owners - 1 == owner).to(I64)
        with k.range(0, found.value + _AHEAD) as i:
            with k.when(i < found.value):
                prefetch(owned[i])
            with k.when(i >= _AHEAD):
                visit(owned[i - _AHEAD])
