"""The order of axes in memory. Slots stay row-major, so another order is a permuted view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from demitasse.ir.graph import Graph
from demitasse.ir.nodes import Node
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.passes.views import Homes
from demitasse.primitives.pieces import Concatenate
from demitasse.primitives.segments.broadcast import Gather
from demitasse.primitives.segments.gather_apply import Elementwise
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.windows.convolve import Convolve
from demitasse.primitives.windows.pools import LpPool, MaxPool
from demitasse.primitives.windows.resample import Resample


def channels_last(graph: Graph) -> None:
    """Convolutions give images with their channels last, and other nodes keep the order given."""
    homes = Homes(graph)
    for node in graph.nodes:
        node = _over_pixels(node._replace(inputs=list(map(homes.find, node.inputs))))
        if node.has_kernel and node.outputs and (change := _reordered(node)):
            op, order, places = change
            inputs = [x.permuted(order) if n in places else x for n, x in enumerate(node.inputs)]
            old, node = node.outputs, graph.node(op, inputs, node.origin)
            back = [order.index(axis) for axis in range(len(order))]
            homes.moved |= {
                a.slot: b.permuted(back) for a, b in zip(old, node.outputs, strict=True)
            }
        homes.nodes.append(node)
    graph.outputs = list(map(homes.find, graph.outputs))
    graph.nodes = homes.nodes


def _is_channels_last(x: Value) -> bool:
    sized = [abs(step) for size, step in zip(x.shape[2:], x.strides[2:], strict=True) if size > 1]
    return x.ndim > 2 and x.shape[1] > 1 and 0 < abs(x.strides[1]) < min(sized, default=0)


def _reordered(node: Node) -> tuple[Any, list[int], Sequence[int]] | None:
    """The operator for images with their channels last, that order, and which inputs take it."""
    op, rank = node.primitive, node.outputs[0].ndim
    order, everything = [0, *range(2, rank), 1], range(len(node.inputs))
    if isinstance(op, Convolve | MaxPool | LpPool | Resample) and not op.geometry.channels_last:
        last = op._replace(geometry=op.geometry._replace(channels_last=True))
        if isinstance(op, Convolve):
            return None if op.result == "w" else (last, order, [int(op.result == "x")])
        return (last, order, [0]) if _is_channels_last(node.inputs[0]) else None
    if isinstance(op, Elementwise | Concatenate):
        if not any(_is_channels_last(x) for x in node.inputs):
            return None
        if isinstance(op, Concatenate):
            return replace(op, axis=order.index(op.axis)), order, everything
        shape = [op.out.shape[axis] for axis in order]
        return replace(op, out=Spec(shape, op.out.dtype)), order, everything
    if isinstance(op, Gather) and _is_channels_last(node.inputs[0]):
        return replace(op, axis=order.index(op.axis % rank)), order, [0]
    if isinstance(op, Reduce) and node.inputs[5] and _is_channels_last(node.inputs[0]):
        is_by_row = node.inputs[1] is None or node.inputs[1].ndim == 1
        return (op._replace(axis=order.index(op.axis % rank)), order, [0]) if is_by_row else None
    return None


def _over_pixels(node: Node) -> Node:
    """A reduction of whole images gives the same array from either order."""
    op = node.primitive
    if not (isinstance(op, Reduce) and op.grouping.is_whole and not any(node.inputs[1:])):
        return node
    x = node.inputs[0]
    if not _is_channels_last(x) or (op.axis, op.span) != (2, x.ndim - 2):
        return node
    inputs = [x.permuted([0, *range(2, x.ndim), 1]), *node.inputs[1:]]
    return Node(op._replace(axis=1), inputs, node.outputs, origin=node.origin)
