"""Halves that need no float32 copy, because their readers convert what they load."""

from __future__ import annotations

from typing import Any

from demitasse.ir.dtypes import FLOAT32
from demitasse.ir.graph import Graph
from demitasse.ir.nodes import Node
from demitasse.ir.values import Value, alike, is_half
from demitasse.kernels import formula as f
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.rows import Rowwise
from demitasse.primitives.segments.gather_apply import Elementwise, GatherApplyReduce
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.segments.softmax import Softmax
from demitasse.primitives.windows.convolve import Convolve
from demitasse.primitives.windows.resample import Resample


def read_halves(graph: Graph) -> None:
    halves: dict[int, Value] = {}
    for number, node in enumerate(graph.nodes):
        op, reads = node.primitive, [x and x.slot in halves for x in node.inputs]
        if any(reads) and (op := _of_any_floats(op, node.outputs)):
            inputs = [
                alike(x, halves[x.slot]) if is_read else x
                for x, is_read in zip(node.inputs, reads, strict=True)
            ]
            graph.nodes[number] = Node(op, inputs, node.outputs, origin=node.origin)
        elif isinstance(op, Elementwise) and op.formula == f.operand(0):
            x, y = node.inputs[0], node.outputs[0]
            if is_half(x) and graph.is_whole(x) and (y.shape, y.dtype) == (x.shape, FLOAT32):
                halves[y.slot] = x


def _of_any_floats(op: Any, outputs: Any) -> Any:
    """The operator, such that the dtypes of its inputs decide nothing; or None."""
    if isinstance(op, Reduce | Softmax):
        return op._replace(dtype=FLOAT32) if outputs[0].dtype == FLOAT32 else None
    return (
        op
        if isinstance(op, GatherApplyReduce | Convolve | Einsum | Elementwise | Resample | Rowwise)
        else None
    )
