"""Attention that a file spells out, as one kernel that stores no scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from demitasse.ir.dtypes import FLOAT32, FLOAT64, working
from demitasse.ir.graph import Graph, together
from demitasse.ir.nodes import Node
from demitasse.ir.ragged import Grouping
from demitasse.ir.values import Value
from demitasse.jit.sizes import is_same
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.attention import Blind
from demitasse.kernels.formula import Formula
from demitasse.passes.views import Homes
from demitasse.primitives.attention import Attention
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.movement import Transpose
from demitasse.primitives.segments.gather_apply import Elementwise
from demitasse.primitives.segments.softmax import Softmax

_X, _Y, _Z = map(f.operand, range(3))
_IS_NAN, _CHOICE = f.where(f.is_nan(_X), 1, 0), f.where(f.greater(_X, 0), _Y, _Z)


def fuse_attention(graph: Graph) -> None:
    """The result has each query's heads together, so the copy that would join them goes too."""
    if not any(isinstance(node.primitive, Softmax) for node in graph.nodes):
        return
    search, homes, results = _Search(graph), Homes(graph), set[int]()
    for node in graph.nodes:
        old, fused = node.outputs, search.ending_with(node)
        node = fused or node
        node = node._replace(inputs=list(map(homes.find, node.inputs)))
        op, first = node.primitive, node.inputs[0] if node.inputs else None
        if fused:
            back = [op.order.index(axis) for axis in range(old[0].ndim)]
            homes.moved[old[0].slot] = node.outputs[0].permuted(back)
            results.add(node.outputs[0].slot)
        elif (
            isinstance(op, Transpose)
            and first
            and first.slot in results
            and (view := first.permuted(op.axes)).is_contiguous
        ):
            homes.moved[old[0].slot] = view
            continue
        homes.nodes.append(node)
    graph.outputs = list(map(homes.find, graph.outputs))
    graph.nodes = homes.nodes


def _is_matmul(node: Node | None) -> bool:
    if node is None or type(op := node.primitive) is not Einsum or len(node.inputs) != 2:
        return False
    return (op.a[-2:], op.b[-2:], op.out[-2:]) == (("m", "k"), ("k", "n"), ("m", "n")) and all(
        label in ("", other)
        for own in (op.a, op.b)
        for label, other in zip(own[-3::-1], op.out[-3::-1], strict=False)
    )


class _Search:
    """Goes back from a product. Each array on the way must have no other reader."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._members = graph, list[Node]()
        self._makers, self._readers = graph.makers(), graph.readers()

    def _maker(self, x: Value, readers: int = 1) -> Node | None:
        is_own = self._graph.is_whole(x) and len(self._readers[x.slot]) == readers
        return self._makers.get(x.slot) if is_own else None

    def _formula(self, x: Value, formula: Formula) -> Node | None:
        node = self._maker(x)
        is_it = (
            node and isinstance(node.primitive, Elementwise) and node.primitive.formula == formula
        )
        return node if is_it else None

    def ending_with(self, last: Node) -> Node | None:
        if not _is_matmul(last) or (dtype := last.primitive.dtype) not in (FLOAT32, FLOAT64):
            return None
        self._members, (weights, v) = [last], last.inputs
        softmax, blind = self._softmax(weights)
        if softmax is None or weights.shape[:-1] != last.outputs[0].shape[:-1]:
            return None
        if (found := self._scores(softmax.inputs[0], weights.shape)) is None:
            return None
        product, score, extras = found
        if any(x.dtype != dtype for x in (weights, softmax.inputs[0], *product.outputs)):
            return None
        factors = []
        for x in product.inputs:
            unscaled, scale = self._unscaled(x)
            if scale is not None:
                operands = {n: f.operand(n) for n in score.operands()}
                score = score.replace(operands | {0: _X * f.operand(1 + len(extras))})
                extras.append(scale)
            factors.append(self._uncopied(unscaled))
        q, k = factors[0], factors[1]
        k = k.permuted([*range(k.ndim - 2), k.ndim - 1, k.ndim - 2])
        op = Attention(weights.shape, score, working(dtype), dtype, blind, None, weights.ndim > 3)
        inputs = [_ranked(x, weights.ndim) for x in (q, k, v, *extras)]
        return self._graph.node(op, inputs, together(product, *self._members[::-1]))

    def _softmax(self, weights: Value) -> tuple[Node | None, Blind]:
        """PyTorch's exporters follow it with `Where(IsNaN(x), 0, x)`."""
        node, graph, is_guarded = self._maker(weights), self._graph, False
        if choice := self._formula(weights, _CHOICE):
            condition, zero, weights = choice.inputs
            test = self._formula(condition, _IS_NAN)
            is_guarded = bool(test and test.inputs[0].elements == weights.elements)
            is_guarded &= graph.is_weight(zero) and zero.size == 1 and not graph.array(zero).any()
            node = self._maker(weights, 2) if is_guarded else None
            self._members += filter(None, [choice, test])
        if node is None or not isinstance(op := node.primitive, Softmax) or any(node.inputs[1:]):
            return None, "nan"
        if (
            op.log
            or not op.limits
            or op.grouping != Grouping("even", 1)
            or (op.axis + 1) % weights.ndim
        ):
            return None, "nan"
        self._members.append(node)
        return node, "guarded" if is_guarded else "zero" if op.masks else "nan"

    def _scores(self, x: Value, shape: Sequence[int]) -> tuple[Node, Formula, list[Value]] | None:
        """The first product, and the formula of that and of other arrays."""
        if (node := self._maker(x)) is None or x.shape != shape:
            return None
        if _is_matmul(node):
            return node, _X, []
        if not isinstance(op := node.primitive, Elementwise) or op.type is not working(x.dtype):
            return None
        for dots in node.inputs:
            product = self._maker(dots)
            if product and _is_matmul(product) and dots.shape == shape:
                extras = [each for each in node.inputs if each.slot != dots.slot]
                if any(y.slot == dots.slot and y.elements != dots.elements for y in node.inputs):
                    continue
                numbers = iter(range(1, 1 + len(extras)))
                leaves = [
                    _X if y.slot == dots.slot else f.operand(next(numbers)) for y in node.inputs
                ]
                self._members.append(node)
                return product, op.formula.replace(dict(enumerate(leaves))), extras
        return None

    def _uncopied(self, x: Value) -> Value:
        """One exporter joins batch and heads to transpose the keys, and parts them again."""
        node = self._makers.get(x.slot)
        if node is None or not isinstance(op := node.primitive, Transpose):
            return x
        return x.through(node.inputs[0].permuted(op.axes)) or x

    def _unscaled(self, x: Value) -> tuple[Value, Value | None]:
        """Exporters scale queries and keys by a number each, which the scores can take instead."""
        node = self._formula(x, _X * _Y)
        if node is None or node.inputs[0].dtype != x.dtype or node.inputs[0].shape != x.shape:
            return x, None
        if not all(is_same(size, 1) for size in node.inputs[1].shape):
            return x, None
        self._members.append(node)
        return node.inputs[0], node.inputs[1]


def _ranked(x: Value, rank: int) -> Value:
    more = rank - x.ndim
    return (
        replace(x, shape=(1,) * more + x.shape, strides=(0,) * more + x.strides, is_view=True)
        if more
        else x
    )
