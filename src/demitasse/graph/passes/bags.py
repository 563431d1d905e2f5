"""Embedding bags that a file spells as a gather, a product and a reduction."""

from __future__ import annotations

from demitasse.graph.flow import Flow, operator_of, together
from demitasse.graph.steps import Native, Step
from demitasse.graph.values import Value
from demitasse.ir.dtypes import FLOAT32, FLOAT64
from demitasse.kernels import formula as f
from demitasse.primitives.elementwise import Elementwise
from demitasse.primitives.segments.broadcast import Gather
from demitasse.primitives.segments.reduce import Reduce


def gather_in_reductions(flow: Flow) -> None:
    """A segment reduction reads gathered rows where they lie, and weighs them itself."""
    private = flow.private()
    makers = {x.slot: step for step in flow.steps for x in step.outputs if x.slot in private}
    for number, step in enumerate(flow.steps):
        op = operator_of(step)
        if not isinstance(op, Reduce) or op.grouping.is_whole or op.axis or op.packing:
            continue
        data, weights, *grouping, indices = step.inputs
        if weights or indices:
            continue
        parts, maker = [step], makers.get(data.slot)
        factors = maker and _rows_and_weights(flow, maker)
        if maker and factors and (factors[1] is None or op.options.reduce == "sum"):
            (data, weights), parts = factors, [maker, step]
        if (maker := makers.get(data.slot)) and _gathers_rows(operator_of(maker)):
            (data, indices), parts = maker.inputs[:2], [maker, *parts]
        inputs = [data, weights, *grouping, indices]
        flow.steps[number] = Native(op, inputs, step.outputs, nodes=together(*parts))


def _rows_and_weights(flow: Flow, step: Step) -> tuple[Value, Value | None] | None:
    """If it multiplies each row by a number. Ones count as no weights."""
    op = operator_of(step)
    if not isinstance(op, Elementwise) or op.formula != f.operand(0) * f.operand(1):
        return None
    (y,), (rows, weights) = step.outputs, sorted(step.inputs, key=lambda x: -x.size)
    is_alike = rows.dtype == weights.dtype == y.dtype and y.dtype in (FLOAT32, FLOAT64)
    if not (
        is_alike and rows.shape == y.shape and (weights.size,) == weights.shape[:1] == y.shape[:1]
    ):
        return None
    if flow.is_constant(weights) and (flow.array(weights) == 1).all():
        return rows, None
    return rows, weights.reshaped((weights.size,))


def _gathers_rows(op: object) -> bool:
    return isinstance(op, Gather) and op.axis == 0 and op.grouping.ignore_id is None
