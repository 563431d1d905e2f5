"""The plan of one native step of a model, and the constants that it wants made beforehand."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from demitasse.eager import execution
from demitasse.eager.arrays import NumPyArray, address_of
from demitasse.errors import TooLarge
from demitasse.graph.constants import Constant
from demitasse.graph.flow import Flow
from demitasse.graph.steps import Native
from demitasse.ir.dtypes import UINT8
from demitasse.ir.primitive import Primitive
from demitasse.jit import target
from demitasse.jit.target import Target
from demitasse.plans.plan import Plan, Prepack


class Recipe(NamedTuple):
    plan: Plan
    #: For each prelude, what it is known by.
    signatures: list[Hashable]
    used: set[int]


@lru_cache(maxsize=2048)
def _recipe(
    host: Target, kind: type, op: Primitive, count: int, fixed: Any, *layouts: Any
) -> Recipe:
    plan = Plan(host, len(layouts), keeps_outputs=False, fixed=fixed)
    tensors = [layout and plan.tensor(slot, *layout) for slot, layout in enumerate(layouts)]
    try:
        op.plan(plan, tensors[:count], tensors[count:])
    except (OverflowError, MemoryError):
        raise TooLarge("its sizes are too large for memory") from None
    sizes = [
        plan.scratch_bytes + plan.private_bytes,
        *(each.result_bytes for each in plan.prepacks),
    ]
    execution.room_for([((size,), UINT8) for size in sizes])
    recipe = Recipe(plan, [each.signature() for each in plan.prepacks], plan.slots_used())
    for each in *plan.prepacks, plan:
        each.finish()
    return recipe


def prepare(flow: Flow, step: Native) -> tuple[Plan, dict[int, tuple[Constant, int]]]:
    """The plan, and for each of its slots that holds a constant, that and an offset into it."""
    arrays, op = [*step.inputs, *step.outputs], step.op
    constants = {
        number: (flow.constants[x.slot], x.offset)
        for number, x in enumerate(arrays)
        if x and x.slot in flow.constants
    }
    layouts = [x and (x.shape, x.strides, x.dtype) for x in arrays]
    key: list[Any] = [target.host(), type(op), op, len(step.inputs), tuple(constants), *layouts]
    plan, signatures, used = _recipe(*key)
    for prepack, signature in zip(plan.prepacks, signatures, strict=True):
        source, offset = constants[prepack.source]
        make = partial(_run, prepack, source, offset)
        made = flow.store.derived((source, offset, signature), make, source.depth + 1)
        constants[prepack.result] = made, 0
    return plan, {slot: each for slot, each in constants.items() if slot in used}


def _run(prepack: Prepack, source: Constant, offset: int) -> NumPyArray:
    given, addresses = source.array(), [0] * prepack.slots
    result = execution.allocate_aligned((prepack.result_bytes,), UINT8)
    addresses[prepack.source] = address_of(given) + offset
    addresses[prepack.result] = address_of(result)
    execution.run_plan(prepack, addresses)
    return result
