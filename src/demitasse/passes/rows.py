"""Normalizations that a file spells out, as one kernel that finds each row in cache."""

from __future__ import annotations

import numpy as np

from demitasse.ir.dtypes import dtype_of
from demitasse.ir.graph import Graph, together
from demitasse.ir.nodes import Node
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.jit.sizes import varies
from demitasse.kernels import formula as f
from demitasse.kernels.cpu.rows import RowStep
from demitasse.kernels.formula import Formula
from demitasse.passes.fusion import as_sum
from demitasse.primitives.rows import WIDEST, RowResult, Rowwise
from demitasse.primitives.segments.gather_apply import Elementwise
from demitasse.primitives.series import WriteSizes

#: More would be slow to compile.
_MOST_NODES = 8


def fuse_rows(graph: Graph) -> None:
    """A formula takes in the sums along its last axis that it alone needs."""
    makers, readers = graph.makers(), graph.readers()
    nodes = list[Node]()
    for node in graph.nodes:
        op = node.primitive
        is_fit = isinstance(op, Elementwise) and op.type.is_float and node.outputs[0].ndim
        fused = is_fit and op.out.shape[-1] != 1 and _Row(graph, makers, node).nodes(readers)
        nodes += fused or [node]
    graph.nodes = nodes


class _Row:
    """The steps that lead to a node, back to arrays that are no statistics of its rows."""

    def __init__(self, graph: Graph, makers: dict[int, Node], last: Node) -> None:
        self._graph, self._makers, self._last = graph, makers, last
        self._shape, self._type = last.outputs[0].shape, last.primitive.type
        self._steps, self._inputs = list[RowStep](), list[Value]()
        self._members, self._added = list[Node](), list[Node]()
        self._known: dict[object, Formula] = {}

    def nodes(self, readers: dict[int, set[int]]) -> list[Node]:
        """Those that replace it, or none."""
        last, shape = self._last, self._shape
        result = RowResult(self._formula(last.primitive.formula, last), last.outputs[0].dtype)
        within = {*map(id, [*self._members, last])}
        if not any(step.kind == "sum" for step in self._steps) or shape[-1] > WIDEST:
            return []
        if not all(readers[node.outputs[0].slot] <= within for node in self._members):
            return []
        if not all(x.shape[-1] == 1 or x.strides[-1] == x.dtype.itemsize for x in self._inputs):
            return []
        op = Rowwise(shape, (len(shape) - 1,), self._type, tuple(self._steps), (result,))
        return [*self._added, Node(op, self._inputs, last.outputs, together(*self._members, last))]

    def _step(self, step: RowStep) -> Formula:
        self._steps.append(step)
        return f.operand(len(self._steps) - 1)

    def _formula(self, formula: Formula, node: Node) -> Formula:
        return formula.replace({n: self._leaf(x) for n, x in enumerate(node.inputs) if x})

    def _leaf(self, x: Value) -> Formula:
        if x.elements not in self._known:
            self._known[x.elements] = self._statistic(x) or self._input(x)
        return self._known[x.elements]

    def _input(self, x: Value) -> Formula:
        self._inputs.append(x)
        return self._step(RowStep("input"))

    def _statistic(self, x: Value) -> Formula | None:
        maker, shape = self._makers.get(x.slot), self._shape
        if maker is None or x.dtype != dtype_of(self._type) or len(self._members) >= _MOST_NODES:
            return None
        op = maker.primitive if isinstance(maker.primitive, Elementwise) else as_sum(maker)
        if (
            op is None
            or op.type is not self._type
            or x.shape[-1] != 1
            or x.shape[:-1] != shape[:-1]
        ):
            return None
        if isinstance(op, Elementwise):
            if not self._graph.is_whole(x):
                return None
            self._members.append(maker)
            return self._step(RowStep("let", self._formula(op.formula, maker)))
        is_alike = (op.ragged.axis, op.ragged.span, op.ragged.shape) == (len(shape) - 1, 1, shape)
        if not (is_alike and x.is_contiguous and all(y.ndim == x.ndim for y in maker.inputs if y)):
            return None
        self._members.append(maker)
        total = self._step(RowStep("sum", self._formula(op.formula, maker)))
        return self._step(RowStep("let", total / self._width(x))) if op.reducer == "mean" else total

    def _width(self, like: Value) -> Formula:
        graph, width, spec = self._graph, self._shape[-1], Spec((1,) * like.ndim, like.dtype)
        if varies(width):
            self._added.append(graph.node(WriteSizes((width,), spec), [], self._last.origin))
            return self._input(self._added[-1].outputs[0])
        return self._input(graph.constant(np.full((1,) * like.ndim, width, like.dtype)))
