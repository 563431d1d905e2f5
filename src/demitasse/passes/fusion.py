"""Formulas that join each other, and the kernels before them, so that values stay in registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from demitasse.ir.dtypes import FLOAT32, FLOAT64, dtype_of, working
from demitasse.ir.graph import Graph, together
from demitasse.ir.nodes import Node
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.jit.types import type_of
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.passes.folding import drop_dead
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.epilogues import WithEpilogue
from demitasse.primitives.segments.gather_apply import Elementwise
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

    def formula(self, node: Node, given: Mapping[int, Formula]) -> Formula:
        """That of an elementwise node, in which some slots stand for other formulas."""
        leaves = [given.get(value.slot) or self._leaf(value) for value in node.inputs]
        formula: Formula = node.primitive.formula
        return formula.replace(dict(enumerate(leaves)))

    def _leaf(self, value: Value) -> Formula:
        self._known.setdefault(value.elements, value)
        return f.operand(list(self._known).index(value.elements))


def _feeds(maker: Node, node: Node) -> bool:
    """An elementwise node reads each element of the maker's result once, in its own precision."""
    op, (result,) = node.primitive, maker.outputs
    return bool(op.out.shape == result.shape and dtype_of(op.type) == result.dtype)


def merge_elementwise(graph: Graph) -> None:
    """A formula whose result only one other reads becomes part of that one."""
    before = None
    while before != len(graph.nodes):
        before, private, makers = len(graph.nodes), graph.private(), dict[int, Node]()
        for number, node in enumerate(graph.nodes):
            if not (node.has_kernel and isinstance(node.primitive, Elementwise)):
                continue
            for slot in dict.fromkeys(value.slot for value in node.inputs):
                if slot in private and slot in makers:
                    node = _merged(makers[slot], node) or node
            graph.nodes[number] = makers[node.outputs[0].slot] = node
        drop_dead(graph)


def _merged(maker: Node, node: Node) -> Node | None:
    op, operands = node.primitive, _Operands()
    if not _feeds(maker, node) or maker.primitive.type is not op.type:
        return None
    formula = operands.formula(node, {maker.outputs[0].slot: operands.formula(maker, {})})
    if len(formula.text) > _LONGEST_TEXT or len(operands.values) > _MOST_OPERANDS:
        return None
    op, origin = replace(op, formula=formula), together(maker, node)
    return Node(op, operands.values, node.outputs, origin=origin)


def fuse_stores(graph: Graph) -> None:
    """A formula of a convolution or a matrix product is applied before that is stored."""
    private, makers = graph.private(), dict[int, Node]()
    for number, node in enumerate(graph.nodes):
        if not node.has_kernel:
            continue
        if _can_finish(node) and node.outputs[0].slot in private:
            makers[node.outputs[0].slot] = node
        elif isinstance(node.primitive, Elementwise):
            # Of several, the last: the others' results are then ready, and it runs no later.
            for slot in sorted(makers.keys() & {value.slot for value in node.inputs})[-1:]:
                graph.nodes[number] = _finished(makers[slot], node) or node


def _can_finish(node: Node) -> bool:
    op = node.primitive
    if not (isinstance(op, Einsum) or (isinstance(op, Convolve) and op.result == "y")):
        return False
    inputs: Sequence[Value] = node.inputs[:2]
    is_exact = op.dtype in (FLOAT32, FLOAT64)
    return is_exact and working(op.dtype, *(x.dtype for x in inputs)) is type_of(op.dtype)


def _finished(maker: Node, node: Node) -> Node | None:
    (result,), operands = maker.outputs, _Operands(*maker.outputs)
    if not _feeds(maker, node) or node.primitive.out != Spec(result.shape, result.dtype):
        return None
    op = WithEpilogue(maker.primitive, len(maker.inputs), operands.formula(node, {}))
    inputs = [*maker.inputs, *operands.values[1:]]
    return Node(op, inputs, node.outputs, origin=together(maker, node))
