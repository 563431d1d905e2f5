"""The gradient of a scan, which is a scan in reverse."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from demitasse import ir
from demitasse.ir.control import Scan, flipped, scan
from demitasse.ir.dtypes import is_float
from demitasse.ir.primitive import Arrays
from demitasse.ir.values import Value
from demitasse.kernels.formula import ZERO
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.segments.gather_apply import elementwise, sum_over


def reversed_scan(
    op: Scan, pull: Callable[..., Arrays], inputs: Arrays, grads: Arrays, wanted: Sequence[bool]
) -> Arrays:
    """It finds the carries of each turn again. `pull` is `autodiff.pull`."""
    (carried, scanned, captured), kept = op.parts(inputs), op.carried
    floats = [is_float(x.dtype) for x in carried]
    wanted = [*floats, *wanted[kept:]]
    _, history = scan(
        lambda state, slices: (op.body(*state, *slices, *captured)[:kept], state),
        carried,
        scanned,
        op.count,
    )
    seeds = [grad for grad in grads[kept:] if grad is not None]
    #: For each gradient that is stacked: from the stacks, in turn, its total.
    totals: list[Callable[[Any], Value]] = []

    def backward(state: Sequence[Value], slices: Sequence[Value]) -> tuple[Arrays, Arrays]:
        given, has_seed = iter([*state, *slices[kept + op.scanned :]]), [*floats, *grads[kept:]]
        own = [next(given) if each else None for each in has_seed]
        found = pull(op.body, [*slices[: kept + op.scanned], *captured], own, wanted)
        next_state, stacked, shared = ([*filter(None, x)] for x in op.parts(found))
        totals.extend([next] * len(stacked))
        for grad in shared:
            terms, total = _summed(grad)
            stacked += terms
            totals.append(total)
        return next_state, stacked

    lasts = [
        grad or elementwise(lambda: ZERO, [], x)
        for x, grad in itertools.compress(zip(carried, grads, strict=False), floats)
    ]
    firsts, stacks = scan(backward, lasts, [*map(flipped, [*history, *scanned, *seeds])], op.count)
    ordered = map(flipped, stacks)
    found = iter([*firsts, *[total(ordered) for total in totals]])
    return [next(found) if want else None for want in wanted]


def _summed(grad: Value) -> tuple[Sequence[Value], Callable[[Any], Value]]:
    """What to stack for a sum over all turns. Products become one, with the turn as a label."""
    node = None if grad.is_view else ir.tracer().makers.get(grad.slot)
    if node and isinstance(op := node.primitive, Einsum) and len(node.inputs) == 2:
        whole = op._replace(a=("turn", *op.a), b=("turn", *op.b))
        return node.inputs, lambda stacks: ir.apply(whole, [next(stacks), next(stacks)])[0]

    def total(stacks: Any) -> Value:
        terms: Value = sum_over(lambda x: x, [x := next(stacks)], x.shape, 0, 1, x.dtype)
        return terms

    return [grad], total
