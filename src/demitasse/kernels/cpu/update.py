"""Optimizer steps, in place, on every row or on the rows that a sparse gradient names."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from demitasse.jit.builder import Kernel
from demitasse.jit.math import sqrt
from demitasse.jit.memory import Pointer
from demitasse.jit.types import F64, I64, Form, Type
from demitasse.jit.values import Int, Value, fma, where
from demitasse.kernels.cpu.operands import Columns, Operand, Space, each_run, unravel
from demitasse.kernels.cpu.tasks import Cut
from demitasse.kernels.cpu.walk import Lookup


@dataclass(frozen=True)
class Rule:
    #: Its one state has an entry for each row, and takes in the row's mean squared gradient.
    by_row: ClassVar[bool] = False
    #: How many settings of its own it takes.
    settings: ClassVar[int] = 1

    def step(self, grad: Value, state: Sequence[Value], *settings: Value) -> Sequence[Value]:
        """The direction to descend in, then the new state."""
        raise NotImplementedError


def _ratio(numerator: Value, squares: Value, eps: Value) -> Value:
    """`numerator / (sqrt(squares) + eps)`; with `eps` of 0, an untouched entry stays put."""
    divisor = sqrt(squares) + eps
    return where(divisor == 0, 0, numerator / divisor)


class Sgd(Rule):
    settings = 0

    def step(self, grad: Value, state: Sequence[Value], *settings: Value) -> Sequence[Value]:
        return [grad]


class Adagrad(Rule):
    def step(self, grad: Value, state: Sequence[Value], *settings: Value) -> Sequence[Value]:
        (eps,) = settings
        squares = fma(grad, grad, state[0])
        return _ratio(grad, squares, eps), squares


class RowwiseAdagrad(Rule):
    by_row = True

    def step(self, grad: Value, state: Sequence[Value], *settings: Value) -> Sequence[Value]:
        (eps,) = settings
        return [grad * _ratio(eps.like(1), state[0], eps)]


class Adam(Rule):
    settings = 7

    def step(self, grad: Value, state: Sequence[Value], *settings: Value) -> Sequence[Value]:
        eps, keep1, take1, unbias1, keep2, take2, unbias2 = settings
        mean = fma(keep1, state[0], take1 * grad)
        squares = fma(keep2, state[1], take2 * grad * grad)
        return _ratio(mean * unbias1, squares * unbias2, eps), mean, squares


class Update(NamedTuple):
    param: Operand
    grad: Operand
    state: tuple[Operand, ...]
    #: The row of `param` and `state` for each row of `grad`. Already checked, and distinct.
    indices: Lookup | None
    #: The learning rate, the weight decay, then the rule's own.
    settings: Pointer
    decays: bool


def update_rows(
    k: Kernel, space: Space, rows: Cut, columns: Cut, rule: Rule, type: Type, update: Update
) -> None:
    param, grad, state, indices, numbers, decays = update
    rate, decay, *settings = (numbers[i].to(type) for i in range(2 + rule.settings))
    lanes, items = space.tile.lanes, math.prod(space.batch)

    def load(operand: Operand, item: Int, row: Value, run: Columns) -> Value:
        pointer = operand.locate(unravel(item, space.batch), unravel(row, space.rows), run)
        return operand.load(pointer, run).to(type).spread(run.form)

    def store(operand: Operand, item: Int, row: Value, run: Columns, value: Value) -> None:
        pointer = operand.locate(unravel(item, space.batch), unravel(row, space.rows), run)
        operand.store(pointer, run, value)

    with k.tasks() as task, k.range(*rows.share(k, task // columns.shares)) as source:
        row = source if indices is None else indices.read(k, source)
        if indices is not None:
            ahead = indices.pointer[k.min(source + 8, rows.total - 1)].to(I64)
            first = Columns(space.tile.form)
            for operand in param, *state:
                operand.prefetch(operand.locate([0] * len(space.batch), [ahead], first), first)

        def gradient(item: Int, run: Columns) -> Value:
            value = load(grad, item, source, run)
            return fma(decay, load(param, item, row, run), value) if decays else value

        row_state: list[Value] = []
        if rule.by_row:
            total = k.var(k.value(0, F64).spread(Form(lanes)))
            tail = k.var(k.value(0, F64))
            with k.range(0, items) as item:

                def add(run: Columns) -> None:
                    value = gradient(item, run).to(F64)
                    if run.form.lanes == lanes:
                        total.value = fma(value, value, total.value)
                    else:
                        tail.value += (value * value).across(operator.add)

                each_run(k, 0, space.width, lanes, add)
            mean = (total.value.across(operator.add) + tail.value) / k.value(
                items * space.width, F64
            )
            row_state = [load(state[0], 0, row, Columns(Form())) + mean.to(type)]
            store(state[0], 0, row, Columns(Form()), row_state[0])

        with k.range(0, items) as item:

            def descend(run: Columns) -> None:
                old = row_state or [load(operand, item, row, run) for operand in state]
                direction, *new = rule.step(gradient(item, run), old, *settings)
                store(param, item, row, run, fma(-rate, direction, load(param, item, row, run)))
                for operand, value in zip(state, new, strict=False):
                    store(operand, item, row, run, value)

            each_run(k, *columns.share(k, task % columns.shares), lanes, descend)
