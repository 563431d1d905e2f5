"""Reverse-mode differentiation: from some nodes of a trace, more nodes of the same trace.

So a gradient is optimized and planned like anything else, and can be differentiated in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from demitasse import ir
from demitasse.errors import BadValue
from demitasse.ir.containers import Sparse
from demitasse.ir.control import Scan
from demitasse.ir.dtypes import is_float, real
from demitasse.ir.nodes import Copy, Node
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.values import Value
from demitasse.kernels.formula import ZERO, Formula
from demitasse.passes.query_blocks import by_query_blocks
from demitasse.passes.scans import reversed_scan
from demitasse.primitives.attention import Attention
from demitasse.primitives.movement import Unslice, cast
from demitasse.primitives.segments.gather_apply import elementwise, sum_to


@contextmanager
def recording(checks: bool = True) -> Iterator[list[Node]]:
    """Gives a list that will hold the nodes which the block traces, with their residuals.

    Without `checks`, nodes that only check values go, as an earlier run has made those checks.
    """
    tracer, nodes = ir.tracer(), list[Node]()
    start = len(tracer.graph.nodes)
    tracer.differentiating += 1
    try:
        yield nodes
    finally:
        tracer.differentiating -= 1
    nodes += tracer.graph.nodes[start:]
    if not checks:
        tracer.graph.nodes[start:] = [x for x in nodes if x.outputs or x.late_sizes]


def vjp(
    function: Callable[..., Value], primals: Sequence[Any], seed: Callable[[Value], Value]
) -> list[Any]:
    """The gradients of the primals that are not None. `seed` gives that of the result."""
    own = [x and ir.apply(Copy(is_lazy=True), [x])[0] for x in primals]
    with recording() as nodes:
        result = function(*own)
    return gradients(nodes, [(result, seed(result))], [x for x in own if x])


def pull(
    function: Callable[..., Sequence[Value]], inputs: Arrays, grads: Arrays, wanted: Sequence[bool]
) -> Arrays:
    """As a primitive's `vjp`, for a function of several results."""
    pairs = list(zip(inputs, wanted, strict=True))
    own = [ir.apply(Copy(is_lazy=True), [x])[0] if want else x for x, want in pairs]
    with recording(checks=False) as nodes:
        results = function(*own)
    seeds = [(y, grad) for y, grad in zip(results, grads, strict=True) if grad is not None]
    found = iter(gradients(nodes, seeds, [*itertools.compress(own, wanted)]))
    return [next(found) if want else None for want in wanted]


def _rule(primitive: Any) -> Any:
    if type(primitive) is Scan:
        return partial(reversed_scan, primitive, pull)
    if type(primitive) is Attention:
        return partial(by_query_blocks, primitive, pull)
    if type(primitive).vjp is Movement.vjp and hasattr(primitive, "decompose"):
        return partial(pull, lambda *inputs: primitive.decompose(inputs))
    return primitive.vjp


def gradients(
    nodes: Sequence[Node], seeds: Iterable[tuple[Value, Value]], wanted: Sequence[Value]
) -> list[Any]:
    """Those of some whole slots, given those of some results."""
    slots, needed = ir.tracer().graph.slots, {x.slot for x in wanted}
    for node in nodes:
        if any(x is not None and x.slot in needed for x in node.inputs):
            needed.update(x.slot for x in node.outputs if is_float(x.dtype))
    grads: dict[int, Any] = {}

    def add(value: Value, grad: Any) -> None:
        whole, is_shared = slots[value.slot], value.slot in grads
        if isinstance(grad, Sparse) or isinstance(grads.get(value.slot), Sparse):
            is_argument = any(x.slot == value.slot for x in wanted)
            if is_shared or not (is_argument and ir.tracer().graph.is_whole(value)):
                raise BadValue("sparse_grad is True, so its table must be an argument used once")
        elif (grad := _unviewed(grad, value, whole)) is None:
            return
        if is_shared:
            grad = elementwise(Formula.__add__, [grads[value.slot], grad], whole)
        grads[value.slot] = grad

    for result, grad in seeds:
        add(result, grad)
    for node in reversed(nodes):
        given = [grads.pop(x.slot, None) for x in node.outputs]
        wants = [x is not None and x.slot in needed for x in node.inputs]
        if any(wants) and any(grad is not None for grad in given):
            found = _rule(node.primitive)([*node.inputs, *node.residuals], given, wants)
            for value, want, grad in zip(node.inputs, wants, found, strict=False):
                if want and grad is not None:
                    add(value, grad)

    def final(x: Value) -> Any:
        if (grad := grads.get(x.slot)) is None:
            return elementwise(lambda: ZERO, [], x)
        if isinstance(grad, Sparse) and ir.tracer().differentiating:
            raise BadValue("sparse_grad is True, but only a dense gradient can be differentiated")
        return grad if isinstance(grad, Sparse) else cast(grad, x)

    return list(map(final, wanted))


def _unviewed(grad: Value, view: Value, whole: Value) -> Any:
    """The gradient of a slot, from that of a view of it. Only a broadcast repeats elements."""
    if not view.is_view:
        return ir.reshape(grad, whole.shape)
    if view.size == 0:
        return None
    kept = tuple([1 if step == 0 else n for n, step in zip(view.shape, view.strides, strict=True)])
    grad = sum_to(grad, kept, real(whole.dtype, "an argument"))
    if grad.size != whole.size:
        unslice = Unslice(whole.shape, view.strides, view.offset, real(whole.dtype, "an argument"))
        return ir.apply(unslice, [grad])[0]
    for axis, step in enumerate(view.strides):
        grad = grad.sliced(axis, slice(None, None, -1)) if step < 0 else grad
    order = sorted(range(view.ndim), key=lambda axis: -abs(view.strides[axis]))
    return ir.reshape(grad.permuted(order), whole.shape)
