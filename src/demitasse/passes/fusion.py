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
from demitasse.jit.sizes import is_same
from demitasse.jit.types import type_of
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.operands import POSITION
from demitasse.kernels.formula import Formula
from demitasse.passes.folding import drop_dead
from demitasse.passes.views import Homes
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.epilogues import WithEpilogue
from demitasse.primitives.segments.gather_apply import Elementwise, GatherApplyReduce, Source
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.windows.convolve import Convolve

#: These keep a formula within the registers, and quick to compile.
_MOST_STEPS, _MOST_OPERANDS, _MOST_NUMBERS = 64, 8, 8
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
    numbers = sum(all(is_same(size, 1) for size in x.shape) for x in operands.values)
    most = _MOST_OPERANDS + min(numbers, _MOST_NUMBERS)
    if len(formula.steps()) > _MOST_STEPS or len(operands.values) > most:
        return None
    inputs, origin = operands.values, together(maker, node)
    if isinstance(op, Elementwise):
        return Node(replace(op, formula=formula), inputs, node.outputs, origin)
    op = op._replace(formula=formula, sources=(Source(POSITION),) * len(inputs))
    return Node(op, [*inputs, None, None, None], node.outputs, origin)


def fuse_loads(graph: Graph) -> None:
    """A sum or a mean computes its own terms, and each reader of a cheap formula computes that."""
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


def as_sum(node: Node) -> GatherApplyReduce | None:
    """Its primitive as a formula's sum or mean over some axes, if it is one."""
    op = node.primitive
    if isinstance(op, GatherApplyReduce):
        is_plain = op.ragged.grouping.is_whole and not any(node.inputs[len(op.sources) :])
        is_plain = is_plain and {*op.sources} == {Source(POSITION)}
        return op if is_plain and op.reducer in ("sum", "mean") else None
    if not (isinstance(op, Reduce) and op.options.reduce in ("sum", "mean") and op.fill is None):
        return None
    (out,), is_plain = op.shapes(node.inputs), op.grouping.is_whole and not any(node.inputs[1:])
    if not (is_plain and out.dtype == node.inputs[0].dtype and out.dtype in (FLOAT32, FLOAT64)):
        return None
    how = op.ragged(node.inputs), working(out.dtype), op.options.reduce, out
    return GatherApplyReduce(f.operand(0), (Source(POSITION),), *how)


def _absorbed(graph: Graph, maker: Node, node: Node) -> Node | None:
    if not all(graph.is_whole(x) for x in node.inputs if x and x.slot == maker.outputs[0].slot):
        return None
    op = node.primitive if isinstance(node.primitive, Elementwise) else as_sum(node)
    return None if op is None else _merged(maker, node._replace(primitive=op))


def follow_products(graph: Graph) -> None:
    """A formula of a matrix product that was reshaped takes the product's shape, to join it."""
    homes, products = Homes(graph), dict[int, Value]()
    for node in graph.nodes:
        node = node._replace(inputs=list(map(homes.find, node.inputs)))
        if isinstance(node.primitive, Einsum):
            products[node.outputs[0].slot] = node.outputs[0]
        elif isinstance(op := node.primitive, Elementwise):
            for slot in sorted(products.keys() & {value.slot for value in node.inputs})[-1:]:
                (old,), shape = node.outputs, products[slot].shape
                if inputs := _in_shape(graph, node, products[slot]):
                    node = graph.node(replace(op, out=Spec(shape, old.dtype)), inputs, node.origin)
                    homes.moved[old.slot] = replace(old, slot=node.outputs[0].slot, is_view=True)
        homes.nodes.append(node)
    graph.outputs = list(map(homes.find, graph.outputs))
    graph.nodes = homes.nodes


def _in_shape(graph: Graph, node: Node, product: Value) -> list[Value]:
    """The operands in the shape of a product that is among them, or none if that needs a copy."""
    shape, found = node.outputs[0].shape, []
    for x in node.inputs:
        is_reshaped = x.shape == shape and x.is_contiguous and is_same(x.size, product.size)
        if x.slot == product.slot and (graph.is_whole(x) or not (is_reshaped and x.size)):
            return []
    for x in node.inputs:
        if (view := x.broadcast(shape).reshaped(product.shape)) is None:
            return []
        found.append(product if x.slot == product.slot else view.unrepeated())
    return found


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
