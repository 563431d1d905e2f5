"""Formulas that join each other, and the kernels before them, so that values stay in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from demitasse.ir.dtypes import FLOAT32, FLOAT64, dtype_of, working
from demitasse.ir.graph import Graph, together
from demitasse.ir.nodes import Node
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.jit.types import type_of
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.formula import Formula
from demitasse.passes.folding import drop_dead
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.epilogues import WithEpilogue
from demitasse.primitives.segments.gather_apply import Elementwise, GatherApplyReduce, Source
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.windows.convolve import Convolve

#: A formula is a tree, so one that uses a result twice doubles. These keep it quick to compile.
_LONGEST_TEXT, _MOST_OPERANDS = 4000, 8
#: A formula of so few steps costs less to compute again than to store and load.
_FEW_STEPS = 2


class _Operands:
    """Numbers the distinct arrays that a formula reads."""

    def __init__(self, *first: Value) -> None:
        self._known = {value.elements: value for value in first}

    @property
    def values(self) -> list[Value]:
        return list(self._known.values())

    def formula(self, node: Node, given: Mapping[int, Formula]) -> Formula:
        """That of a node, in which some slots stand for other formulas."""
        leaves = [given.get(value.slot) or self._leaf(value) for value in node.inputs if value]
        formula: Formula = node.primitive.formula
        return formula.replace(dict(enumerate(leaves)))

    def _leaf(self, value: Value) -> Formula:
        self._known.setdefault(value.elements, value)
        return f.operand(list(self._known).index(value.elements))


def _feeds(maker: Node, node: Node) -> bool:
    """A node with a formula reads each element of the maker's result once, in its own precision."""
    op, (result,) = node.primitive, maker.outputs
    shape = op.out.shape if isinstance(op, Elementwise) else op.ragged.shape
    return bool(shape == result.shape and dtype_of(op.type) == result.dtype)


def merge_elementwise(graph: Graph) -> None:
    """A formula whose result only one other reads becomes part of that one."""
    count = sum(isinstance(node.primitive, Elementwise) for node in graph.nodes)
    if count < 2 or any(node.in_place for node in graph.nodes):
        return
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
    inputs, origin = operands.values, together(maker, node)
    if isinstance(op, Elementwise):
        return Node(replace(op, formula=formula), inputs, node.outputs, origin)
    op = op._replace(formula=formula, sources=(Source(POSITION),) * len(inputs))
    return Node(op, [*inputs, None, None, None], node.outputs, origin)


def fuse_loads(graph: Graph) -> None:
    """A sum or a mean computes its own terms, and a cheap formula is computed by all who read it.

    So a layer norm that is written out stores nothing but its statistics and its result.
    """
    nodes, readers = graph.nodes, defaultdict[int, set[int]](set)
    given_out = {value.slot for value in graph.outputs}
    for number, maker in reversed(list(enumerate(nodes))):
        if isinstance(maker.primitive, Elementwise) and maker.outputs[0].slot not in given_out:
            users = readers[maker.outputs[0].slot]
            if len(users) == 1 or _is_cheap(maker):
                merged = {user: _absorbed(graph, maker, nodes[user]) for user in users}
                if all(merged.values()):
                    for user, node in merged.items():
                        nodes[user] = node or nodes[user]
                    for value in maker.inputs:
                        readers[value.slot] |= users
                    continue
        for value in filter(None, maker.inputs):
            readers[value.slot].add(number)


def _is_cheap(node: Node) -> bool:
    op = node.primitive
    is_brief = len(op.formula.steps()) <= _FEW_STEPS and not op.formula.is_costly
    is_brief = is_brief and all(step.operation != "divide" for step in op.formula.steps())
    is_uncast = op.out.dtype == dtype_of(op.type)
    return is_brief and is_uncast and sum(x.shape == op.out.shape for x in node.inputs) <= 1


def _absorbed(graph: Graph, maker: Node, node: Node) -> Node | None:
    op, (result,) = node.primitive, maker.outputs
    if not all(graph.is_whole(x) for x in node.inputs if x and x.slot == result.slot):
        return None
    if isinstance(op, Reduce) and op.options.reduce in ("sum", "mean") and op.fill is None:
        (out,), is_plain = op.shapes(node.inputs), op.grouping.is_whole and not any(node.inputs[1:])
        if not (is_plain and out.dtype == result.dtype and out.dtype in (FLOAT32, FLOAT64)):
            return None
        how = op.ragged(node.inputs), working(out.dtype), op.options.reduce, out
        op = GatherApplyReduce(f.operand(0), (Source(POSITION),), *how)
    elif isinstance(op, GatherApplyReduce):
        is_plain = op.ragged.grouping.is_whole and not any(node.inputs[len(op.sources) :])
        if not (is_plain and op.reducer in ("sum", "mean") and {*op.sources} == {Source(POSITION)}):
            return None
    elif not isinstance(op, Elementwise):
        return None
    return _merged(maker, node._replace(primitive=op))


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
