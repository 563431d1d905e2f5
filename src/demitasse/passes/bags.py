"""Embedding bags that a file spells as a gather, a product and a reduction."""

from __future__ import annotations

from demitasse.ir.dtypes import FLOAT32, FLOAT64
from demitasse.ir.graph import Graph, together
from demitasse.ir.nodes import Node
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.passes.folding import is_ones
from demitasse.primitives.segments.broadcast import Gather
from demitasse.primitives.segments.gather_apply import Elementwise
from demitasse.primitives.segments.reduce import Reduce


def gather_in_reductions(graph: Graph) -> None:
    """A segment reduction reads gathered rows where they lie, and weighs them itself."""
    private = graph.private()
    makers = {x.slot: node for node in graph.nodes for x in node.outputs if x.slot in private}
    for number, node in enumerate(graph.nodes):
        op = node.primitive
        if not isinstance(op, Reduce) or op.grouping.is_whole or op.axis or op.packing:
            continue
        data, weights, *grouping, indices = node.inputs
        if weights or indices:
            continue
        parts, maker = [node], makers.get(data.slot)
        factors = maker and _rows_and_weights(graph, maker)
        if maker and factors and (factors[1] is None or op.options.reduce == "sum"):
            (data, weights), parts = factors, [maker, node]
        if (maker := makers.get(data.slot)) and _gathers_rows(maker.primitive):
            (data, indices), parts = maker.inputs[:2], [maker, *parts]
        inputs = [data, weights, *grouping, indices]
        graph.nodes[number] = Node(op, inputs, node.outputs, origin=together(*parts))


def _rows_and_weights(graph: Graph, node: Node) -> tuple[Value, Value | None] | None:
    """If it multiplies each row by a number. Ones count as no weights."""
    op = node.primitive
    if not isinstance(op, Elementwise) or op.formula != f.operand(0) * f.operand(1):
        return None
    (y,), (rows, weights) = node.outputs, sorted(node.inputs, key=lambda x: -x.size)
    is_alike = rows.dtype == weights.dtype == y.dtype and y.dtype in (FLOAT32, FLOAT64)
    if not (
        is_alike and rows.shape == y.shape and (weights.size,) == weights.shape[:1] == y.shape[:1]
    ):
        return None
    if is_ones(graph, weights):
        return rows, None
    return rows, weights.reshaped((weights.size,))


def _gathers_rows(op: object) -> bool:
    return isinstance(op, Gather) and op.axis == 0 and op.grouping.ignore_id is None
