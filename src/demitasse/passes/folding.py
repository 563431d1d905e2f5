"""Work that need not be done at every run, or at all."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from demitasse.ir.constants import SMALL_BYTES, Make
from demitasse.ir.dtypes import FLOAT32, FLOAT64, NumPyArray
from demitasse.ir.graph import Graph, needed_by, together
from demitasse.ir.nodes import Node, SizeArray
from demitasse.ir.source import blaming, culprit_of
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.jit.types import type_of
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.primitives.segments.gather_apply import Elementwise
from demitasse.primitives.series import WriteSizes
from demitasse.primitives.windows.convolve import Convolve

#: The longest chain of constants that are made only when asked for.
_MOST_DEFERRED = 8
#: A larger scale could make the terms of a sum overflow, where they would have cancelled.
_LARGEST_SCALE = 2.0**24


def drop_dead(graph: Graph) -> None:
    graph.nodes = needed_by(graph.nodes, graph.outputs)


def fold_constants(graph: Graph) -> None:
    """Nodes that read only constants give constants."""
    graph.nodes = [node for node in graph.nodes if not _fold(graph, node)]


def _fold(graph: Graph, node: Node) -> bool:
    if node.late_sizes or getattr(node.primitive, "is_random", False):
        return False
    if not all(map(graph.is_constant, node.inputs)) or graph.varies([node.primitive, node.outputs]):
        return False
    sources, evaluator = (
        {x.slot: graph.constants[x.slot] for x in node.inputs if x},
        graph.evaluator,
    )

    def results() -> list[NumPyArray]:
        slots = {slot: constant.array() for slot, constant in sources.items()}
        with blaming(lambda: culprit_of(node.origin)):
            evaluator.run(node, slots)
        return [slots[output.slot] for output in node.outputs]

    depth = 1 + max((constant.depth for constant in sources.values()), default=0)
    is_large = len(node.outputs) == 1 and node.outputs[0].nbytes > SMALL_BYTES
    if node.has_kernel and is_large and depth <= _MOST_DEFERRED:
        views = [x and (sources[x.slot], x.dtype, *x.elements[1:]) for x in node.inputs]
        key: Any = type(node.primitive), node.primitive, *views
        constants = [graph.store.derived(key, lambda: results()[0], depth, _frees(graph, node))]
    else:
        constants = list(map(graph.store.given, results()))
    graph.constants.update(zip([x.slot for x in node.outputs], constants, strict=True))
    return True


def _frees(graph: Graph, node: Node) -> Callable[[Make], None] | None:
    """For integers less their zero points. Even if they wrap, adding those gives them back."""
    op, (y,) = node.primitive, node.outputs
    if not isinstance(op, Elementwise) or op.formula != f.operand(0) - f.operand(1):
        return None
    x, zero = node.inputs
    whole, frees = graph.slots[x.slot], graph.constants[x.slot].frees
    order = sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
    is_all = x.size == y.size == whole.size and x.permuted(order).is_contiguous
    is_exact = not op.type.is_float and y.dtype.kind in "iu" and y.nbytes >= x.nbytes
    if not (frees and is_all and is_exact and graph.slots[zero.slot].nbytes <= SMALL_BYTES):
        return None
    zeros = graph.array(zero)

    def restored(levels: Make) -> NumPyArray:
        stored = np.empty(whole.shape, whole.dtype)
        np.add(levels().reshape(y.shape), zeros, x.among({x.slot: stored}), casting="unsafe")
        return stored

    return lambda levels: frees(partial(restored, levels))


def write_sizes(graph: Graph) -> None:
    """Arrays of sizes are made by a kernel, so that no Python runs between the others."""
    for number, node in enumerate(graph.nodes):
        if type(op := node.primitive) is SizeArray:
            graph.nodes[number] = node._replace(primitive=WriteSizes(op.sizes, op.specs[0]))


def fold_erf(graph: Graph) -> None:
    """`1 + erf(x)`, as in a GELU that is written out, needs no series near 0."""
    x, arguments = f.operand(0), dict[int, Node]()
    erf, add = f.erf(x), x + f.operand(1)
    for number, node in enumerate(graph.nodes):
        if not isinstance(op := node.primitive, Elementwise):
            continue
        if op.formula == erf and type_of(op.out.dtype) is op.type:
            arguments[node.outputs[0].slot] = node
        for a, b in (node.inputs, node.inputs[::-1]) if op.formula == add else ():
            maker = arguments.get(a.slot)
            is_fit = maker and maker.primitive.out == op.out and b.slot not in graph.derived
            if maker and is_fit and graph.is_whole(a) and is_ones(graph, b):
                twice = replace(maker.primitive, formula=f.normal_cdf(x * math.sqrt(2)) * 2)
                graph.nodes[number] = Node(twice, maker.inputs, node.outputs, together(maker, node))


def is_ones(graph: Graph, x: Value) -> bool:
    """Whether it is any view of a constant that holds nothing else."""
    return x.slot in graph.constants and bool((graph.constants[x.slot].array() == 1).all())


def fold_scales(graph: Graph) -> None:
    """A scale and a shift for each channel go into the convolution before them.

    Those that would change more than the rounding stay, and may yet be applied at its store. So do
    the scales of large weights, which could not be had back, and would therefore be held twice.
    """
    private, convolutions = graph.private(), dict[int, Node]()
    shifted = private & {_subject(graph, node) for node in graph.nodes if _shifts(node)}
    for number, node in enumerate(graph.nodes):
        if node.has_kernel and (slot := _subject(graph, node)) in convolutions:
            is_shifted = _shifts(node) or node.outputs[0].slot in shifted
            node = graph.nodes[number] = (
                _scaled(graph, convolutions[slot], node, is_shifted) or node
            )
        if node.has_kernel and _takes_scales(graph, node):
            convolutions |= {y.slot: node for y in node.outputs if y.slot in private}


def _subject(graph: Graph, node: Node) -> int:
    """The slot that a formula reads beside constants, or -1 unless there is just one."""
    varying = {x.slot for x in node.inputs if not graph.is_weight(x)}
    return varying.pop() if isinstance(node.primitive, Elementwise) and len(varying) == 1 else -1


def _shifts(node: Node) -> bool:
    op = node.primitive
    return isinstance(op, Elementwise) and op.formula.operation in ("add", "subtract")


def _weights_place(op: Convolve) -> int:
    return int(op.result == "y")


def _takes_scales(graph: Graph, node: Node) -> bool:
    op = node.primitive
    if type(op) is not Convolve or op.dtype not in (FLOAT32, FLOAT64):
        return False
    is_shared = "y0" not in op.weight_labels
    is_plain = op.result == "y" or (op.result == "x" and op.counts[1] == 1)
    parameters = node.inputs[_weights_place(op)], node.inputs[2]
    return is_shared and is_plain and all(map(graph.is_weight, parameters))


def _degree(x: Formula, formula: Formula, degrees: list[int]) -> int:
    """0 if it does not depend on `x`, 1 if it is affine in `x`, and otherwise more."""
    match formula.operation:
        case "operand":
            return int(formula == x)
        case "add" | "subtract":
            return max(degrees)
        case "multiply":
            return sum(degrees)
        case "divide" if not degrees[1]:
            return degrees[0]
    return 2 * any(degrees)


def _scaled(graph: Graph, convolution: Node, node: Node, is_shifted: bool) -> Node | None:
    """A scale that is not positive gives -0 where a sum gives 0, unless a shift follows it."""
    op, after, (y,) = convolution.primitive, node.primitive, convolution.outputs
    axis, type = y.ndim - 1 if op.geometry.channels_last else 1, type_of(y.dtype)
    places = [number for number, each in enumerate(node.inputs) if each.slot == y.slot]
    others = [each for each in node.inputs if each.slot != y.slot]
    if (after.out, after.type) != (Spec(y.shape, y.dtype), type) or len(places) > 1:
        return None
    x, channels = f.operand(places[0]), y.shape[axis]
    degree = after.formula.fold(partial(_degree, x))
    if degree != 1 or any(each.size != each.shape[axis] for each in others):
        return None

    def constant(formula: Formula, first: Value, along: int) -> Value:
        """The formula, with `first` for `x` and the channels along one of its axes."""
        inputs = [
            first
            if each.slot == y.slot
            else each.reshaped(tuple([each.size if n == along else 1 for n in range(first.ndim)]))
            for each in node.inputs
        ]
        made = graph.node(
            Elementwise(formula, type, Spec(first.shape, y.dtype)), inputs, node.origin
        )
        _fold(graph, made)
        return made.outputs[0]

    inputs, labels = list(convolution.inputs), ("g", "o") if op.result == "y" else ("i",)
    if labels not in op.weight_labels:
        return None
    zeros = graph.constant(np.zeros(channels, y.dtype))
    inputs[2] = constant(after.formula, inputs[2] or zeros, 0)
    if not np.isfinite(graph.array(inputs[2])).all():
        return None
    if (slope := f.derivative(after.formula, x)) != f.ONE:
        place, scales = _weights_place(op), graph.array(constant(x + slope, zeros, 0))
        if not ((is_shifted or (scales > 0).all()) and _fit(graph, inputs[place], scales)):
            return None
        inputs[place] = constant(x * slope, inputs[place], op.weight_labels.index(labels))
    return Node(op, inputs, node.outputs, origin=together(convolution, node))


def _fit(graph: Graph, weights: Value, scales: NumPyArray) -> bool:
    """Whether they are few, and no product with a scale overflows or loses digits to underflow."""
    if graph.slots[weights.slot].nbytes > SMALL_BYTES:
        return False
    (least, most), (low, high) = map(_extremes, (graph.array(weights).astype(scales.dtype), scales))
    limits = np.finfo(scales.dtype)
    is_small = high <= _LARGEST_SCALE and most * high <= float(limits.max)
    return is_small and (low >= 1 or least * low >= float(limits.tiny))


def _extremes(array: NumPyArray) -> tuple[float, float]:
    """The least size that is not 0, and the greatest."""
    sizes = np.abs(array)
    least = sizes.min(initial=np.inf) or sizes.min(initial=np.inf, where=sizes > 0)
    return float(least), float(sizes.max(initial=0))
