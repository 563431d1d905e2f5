"""Loops and branches as blocks of the graph's own nodes, which a chain runs with jumps.

A view in a block may have an offset that depends on the turn, so no other pass can follow.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from demitasse.ir.control import Body, Cond, Enter, Leave, Scan, While
from demitasse.ir.graph import Graph
from demitasse.ir.nodes import Copy, Node
from demitasse.ir.values import Value
from demitasse.jit.sizes import LIMIT, is_same, stage_of
from demitasse.passes.views import copying
from demitasse.primitives.einsum import Einsum


def block(
    enter: Enter,
    nodes: Sequence[Node],
    own: Collection[int],
    origin: tuple[Any, ...],
    condition: Sequence[Value] = (),
) -> list[Node]:
    """Only the `own` slots are dead between turns."""
    lasting = {x.slot: x for node in nodes for x in node.values if x.slot not in own}
    inputs = [*condition, *lasting.values()]
    return [Node(enter, inputs, [], origin), *nodes, Node(Leave(), inputs, [], origin)]


def inline_bodies(graph: Graph, optimize: Callable[[Graph], None]) -> None:
    """`optimize` takes each body through the same passes as the graph, this one among them."""
    read = {x.slot for node in graph.nodes for x in node.inputs if x}
    inliner = _Inliner(graph, optimize, read | {x.slot for x in graph.outputs})
    nodes = list[Node]()
    for node in graph.nodes:
        if isinstance(node.primitive, Scan):
            nodes += inliner.loop(node)
        else:
            nodes += inliner.branch(node) if isinstance(node.primitive, Cond) else [node]
    graph.nodes = nodes


def _slice(x: Value, turn: int) -> Value:
    offset = x.offset + turn * x.strides[0]
    return Value(x.slot, x.shape[1:], x.dtype, x.strides[1:], offset, True)


class _Inliner:
    def __init__(self, graph: Graph, optimize: Callable[[Graph], None], read: set[int]) -> None:
        self._graph, self._optimize, self._read = graph, optimize, read

    def loop(self, node: Node) -> list[Node]:
        """Each carry takes turns between the two halves of a slot."""
        graph, op, origin = self._graph, node.primitive, node.origin
        (carried, scanned, captured), turn = op.parts(node.inputs), graph.scope.counter()
        pairs = [graph.new((2, *x.shape), x.dtype) for x in carried]
        now = [_slice(pair, turn % 2) for pair in pairs]
        targets: list[Any] = [_slice(pair, 1 - turn % 2) for pair in pairs]
        targets += [x.slot in self._read and _slice(x, turn) for x in node.outputs[op.carried :]]
        before = [copying(x, _slice(y, 0), origin) for x, y in zip(carried, pairs, strict=True)]
        inputs = [*now, *(_slice(x, turn) for x in scanned), *captured]
        enter = Enter(turn, op.count, isinstance(op, While) or None, node.cost())
        turns = self._block(enter, op.body, inputs, targets, origin, now[: bool(enter.wanted)])
        after = [copying(x, y, origin) for x, y in zip(now, node.outputs, strict=False)]
        return [*before, *turns, *after]

    def branch(self, node: Node) -> list[Node]:
        op, (condition, *captured), nodes = node.primitive, node.inputs, []
        targets, split = [x.slot in self._read and x for x in node.outputs], len(op.yes.inputs)
        for body, inputs in (op.yes, captured[:split]), (op.no, captured[split:]):
            enter = Enter(self._graph.scope.counter(), 1, body is op.yes, node.cost())
            nodes += self._block(enter, body, inputs, targets, node.origin, [condition])
        return nodes

    def _block(
        self,
        enter: Enter,
        body: Body,
        inputs: Sequence[Value],
        targets: Sequence[Any],
        origin: tuple[Any, ...],
        condition: Sequence[Value],
    ) -> list[Node]:
        """The body writes each output that has a target, which is row-major, straight to it."""
        graph, first = self._graph, len(self._graph.slots)
        inner = Graph(graph.evaluator, graph.scope, graph.store)
        inner.slots, inner.constants, inner.derived = graph.slots, graph.constants, graph.derived
        inner.inputs = [x.slot for x in inputs]
        inner.nodes, outputs = body.inlined(inputs, inner.new)
        inner.outputs = [x for x, target in zip(outputs, targets, strict=True) if target]
        self._optimize(inner)
        homes = {x.slot: y for x, y in zip(inner.outputs, filter(None, targets), strict=True)}

        def placed(x: Any) -> Any:
            if x is None or (home := homes.get(x.slot)) is None:
                return x
            return replace(x, slot=home.slot, offset=x.offset + home.offset, is_view=True)

        before, nodes = list[Node](), list[Node]()
        for node in inner.nodes:
            if isinstance(node.primitive, Einsum) and node.inputs[1].slot < first:
                node = self._with_rows(node, before)
            if isinstance(node.primitive, Copy):  # A small one, which Python would make.
                node = copying(node.inputs[0], node.outputs[0], node.origin)
            read, written = (list(map(placed, each)) for each in (node.inputs, node.outputs))
            nodes.append(Node(node.primitive, read, written, (*origin, *node.origin)))
        own = set(range(first, len(graph.slots))) - {x.outputs[0].slot for x in before}
        return before + block(enter, nodes, own, origin, condition)

    def _with_rows(self, node: Node, before: list[Node]) -> Node:
        """A matrix that each turn would pack for its product is transposed once instead."""
        op, (a, b, *rest) = node.primitive, node.inputs
        if b.slot in self._graph.constants or stage_of(b.offset) == LIMIT:
            return node
        if op.b[:-1] != op.out[-1:] or is_same(b.strides[0], b.dtype.itemsize):
            return node
        before.append(copying(b.permuted([1, 0]), self._graph.new(b.shape[::-1], b.dtype)))
        return node._replace(inputs=[a, before[-1].outputs[0].permuted([1, 0]), *rest])
