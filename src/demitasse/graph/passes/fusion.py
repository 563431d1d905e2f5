"""Formulas that join each other, and the kernels before them, so that values stay in registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from demitasse.graph.flow import Flow, operator_of, together
from demitasse.graph.passes.folding import drop_dead
from demitasse.graph.steps import Native
from demitasse.graph.values import Value
from demitasse.ir.dtypes import FLOAT32, FLOAT64, dtype_of, working
from demitasse.ir.spec import Spec
from demitasse.jit.types import type_of
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.elementwise import Elementwise, WithEpilogue
from demitasse.primitives.windows.convolve import Convolve

#: A formula is a tree, so one that uses a result twice doubles. These keep it quick to compile.
_LONGEST_TEXT, _MOST_OPERANDS = 4000, 8


class _Operands:
    """Numbers the distinct arrays that a formula reads."""

    def __init__(self, *first: Value) -> None:
        self._known = {value.elements: value for value in first}

    @property
    def values(self) -> list[Value]:
        return list(self._known.values())

    def formula(self, step: Native, given: Mapping[int, Formula]) -> Formula:
        """That of a pointwise step, in which some slots stand for other formulas."""
        leaves = [given.get(value.slot) or self._leaf(value) for value in step.inputs]
        formula: Formula = operator_of(step).formula
        return formula.replace(dict(enumerate(leaves)))

    def _leaf(self, value: Value) -> Formula:
        self._known.setdefault(value.elements, value)
        return f.operand(list(self._known).index(value.elements))


def _feeds(maker: Native, step: Native) -> bool:
    """A pointwise step reads each element of the maker's result once, in its own precision."""
    op, (result,) = operator_of(step), maker.outputs
    return bool(op.out.shape == result.shape and dtype_of(op.type) == result.dtype)


def merge_pointwise(flow: Flow) -> None:
    """A formula whose result only one other reads becomes part of that one."""
    before = None
    while before != len(flow.steps):
        before, private, makers = len(flow.steps), flow.private(), dict[int, Native]()
        for number, step in enumerate(flow.steps):
            if not (isinstance(step, Native) and isinstance(step.op, Elementwise)):
                continue
            for slot in dict.fromkeys(value.slot for value in step.inputs):
                if slot in private and slot in makers:
                    step = _merged(makers[slot], step) or step
            flow.steps[number] = makers[step.outputs[0].slot] = step
        drop_dead(flow)


def _merged(maker: Native, step: Native) -> Native | None:
    op, operands = operator_of(step), _Operands()
    if not _feeds(maker, step) or operator_of(maker).type is not op.type:
        return None
    formula = operands.formula(step, {maker.outputs[0].slot: operands.formula(maker, {})})
    if len(formula.text) > _LONGEST_TEXT or len(operands.values) > _MOST_OPERANDS:
        return None
    op, nodes = replace(op, formula=formula), together(maker, step)
    return Native(op, operands.values, step.outputs, nodes=nodes)


def fuse_stores(flow: Flow) -> None:
    """A formula of a convolution or a matrix product is applied before that is stored."""
    private, makers = flow.private(), dict[int, Native]()
    for number, step in enumerate(flow.steps):
        if not isinstance(step, Native):
            continue
        if _can_finish(step) and step.outputs[0].slot in private:
            makers[step.outputs[0].slot] = step
        elif isinstance(step.op, Elementwise):
            # Of several, the last: the others' results are then ready, and it runs no later.
            for slot in sorted(makers.keys() & {value.slot for value in step.inputs})[-1:]:
                flow.steps[number] = _finished(makers[slot], step) or step


def _can_finish(step: Native) -> bool:
    op = step.op
    if not (isinstance(op, Einsum) or (isinstance(op, Convolve) and op.result == "y")):
        return False
    inputs: Sequence[Value] = step.inputs[:2]
    is_exact = op.dtype in (FLOAT32, FLOAT64)
    return is_exact and working(op.dtype, *(x.dtype for x in inputs)) is type_of(op.dtype)


def _finished(maker: Native, step: Native) -> Native | None:
    (result,), operands = maker.outputs, _Operands(*maker.outputs)
    if not _feeds(maker, step) or operator_of(step).out != Spec(result.shape, result.dtype):
        return None
    op = WithEpilogue(maker.op, len(maker.inputs), operands.formula(step, {}))
    inputs = [*maker.inputs, *operands.values[1:]]
    return Native(op, inputs, step.outputs, nodes=together(maker, step))
