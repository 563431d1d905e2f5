"""The plans of a node. Nodes that differ only in which sizes they depend on share them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import UINT8, NumPyArray
from demitasse.ir.nodes import Node
from demitasse.ir.values import Value
from demitasse.jit import target
from demitasse.jit.machine import Halt
from demitasse.jit.sizes import Scope, pin, value_of
from demitasse.jit.trees import map_sizes, pattern_of
from demitasse.plans.plan import Plan
from demitasse.runtime import allocator
from demitasse.runtime.cache import GuardedCache, counters

#: Moving a byte takes about as long as so many multiply-adds.
_BYTE_WORK = 16
#: A model's node is planned ahead for these multiples of the product of the sizes that it meets.
_SCALES = [2 ** (step / 6) for step in range(-30, 13)]
#: Any other node, once its sizes keep changing, for so many, up to this factor past those it met.
_MOST_MIXTURES, _MARGIN = 64, 1.35


class Planned(NamedTuple):
    plan: Plan
    #: For each prepack, what it is known by.
    signatures: list[Hashable]
    slots_used: set[int]


plans: GuardedCache[Planned] = GuardedCache(most_keys=2048, most_variants=64)


class Planner:
    """For one node. Its methods take a value for each of `atoms`, in turn."""

    def __init__(
        self, node: Node, fixed: Collection[int] = (), is_open: bool = False, varies: bool = True
    ) -> None:
        """The `fixed` arrays, by their places among the inputs, are the same at every run."""
        self.node, self._fixed, self._is_open = node, tuple(fixed), is_open
        self.arrays: list[Any] = [*node.inputs, *node.outputs]
        layouts = tuple([x and (x.shape, x.strides, x.dtype) for x in self.arrays])
        self._job: Any = node.primitive, layouts
        pattern, self.atoms = pattern_of(self._job) if varies else (self._job, [])
        # Named tuples of different classes can be equal.
        kind = type(node.primitive), len(node.inputs), node.in_place, self._fixed
        self._key: Any = target.host(), kind, is_open and bool(self.atoms), pattern

    def planned(self, values: Sequence[int], tried: Collection[Any] = ()) -> Planned:
        """Hold the lock. The plans that were `tried` have refused these values."""
        variants = plans[self._key]
        fitting = [x for x in variants.general if x.plan.accepts(values)]
        if (found := next((x for x in fitting if x.plan not in tried), None)) is not None:
            return found
        counters.plans += 1
        failure = None
        # If one fits and yet has refused, its arithmetic overflows.
        if self.atoms and not (fitting or variants.is_rigid):
            try:
                found = self._finished(self.draft(values, "open" if self._is_open else "vary"))
            except Exception as error:  # Plain integers will word it, if it is the caller's fault.
                failure = error
        if found is None:
            found = self._finished(self.draft(values, "plain"))
        if failure is not None:
            variants.is_rigid = not isinstance(failure, OverflowError)
            if variants.is_rigid:
                counters.leak(failure)
        variants.add(found)
        if self._is_open and self.atoms:
            root = 1 / len(values)
            self._plan_ahead([[round(x * scale**root) for x in values] for scale in _SCALES])
        return found

    def look_around(self, met: Sequence[Sequence[int]]) -> None:
        """Plan for the mixtures of some values, and for smaller and larger ones. Hold the lock."""
        spans = [(max(min(each), 1), max(*each, 1)) for each in zip(*met, strict=True)]
        if spans and (count := int(_MOST_MIXTURES ** (1 / max(len(spans), 2)))) > 1:
            mixtures = np.array([*itertools.product(*[np.geomspace(*x, count) for x in spans])])
            for scale in 1, 1 / _MARGIN, _MARGIN:
                self._plan_ahead((mixtures * scale).round().astype(int).tolist())

    def _plan_ahead(self, candidates: Iterable[Sequence[int]]) -> None:
        """So that no later request waits for a kernel."""
        variants = plans[self._key]
        for near in () if variants.is_rigid else candidates:
            if min(near) > 1 and not any(x.plan.accepts(near) for x in variants.general):
                with suppress(Exception):  # No graph need ever have these sizes.
                    draft = self.draft(near, "open" if self._is_open else "vary")
                    variants.add(self._finished(draft))

    def draft(self, values: Sequence[int], mode: str) -> Plan:
        """A new plan, not yet compiled. Its sizes are plain, or vary, or are open too."""
        scope = Scope(is_open=mode == "open")
        sizes = [pin(size) if mode == "plain" else size for size in map(scope.input, values)]
        atoms = dict(zip(self.atoms, sizes, strict=True))
        primitive, layouts = map_sizes(partial(value_of, atoms=atoms), self._job)
        plan = Plan(target.host(), len(layouts), self.node.in_place, self._fixed, scope)
        tensors = [layout and plan.tensor(slot, *layout) for slot, layout in enumerate(layouts)]
        inputs, outputs = tensors[: len(self.node.inputs)], tensors[len(self.node.inputs) :]
        fresh = [] if self.node.in_place else [(x.shape, x.dtype) for x in outputs]
        try:
            primitive.plan(plan, inputs, outputs)
        except (OverflowError, MemoryError):  # Of a table.
            raise allocator.too_large(fresh, plan.scratch_bytes) from None
        allocator.room_beside(fresh, plan.scratch_bytes + plan.private_bytes)
        allocator.room_for([((each.result_bytes,), UINT8) for each in plan.prepacks])
        flops, read, written, _ = (0 if x is None else x for x in primitive.cost(inputs))
        # Compiling can be interrupted, so none may come between writes to the caller's arrays.
        plan.work = None if self.node.in_place else flops + _BYTE_WORK * (read + written)
        return plan

    def _finished(self, plan: Plan) -> Planned:
        try:
            for each in *plan.prepacks, plan:
                each.finish()
        except OverflowError:
            if plan.scope.inputs and not all(x.low == x.high for x in plan.scope.guards.values()):
                raise
            raise allocator.too_large([(x.shape, x.dtype) for x in self.node.outputs]) from None
        return Planned(plan, [each.signature() for each in plan.prepacks], plan.slots_used())

    def explain(
        self, values: Sequence[int], halt: Halt, read: Callable[[Value], NumPyArray]
    ) -> Error:
        """Why a kernel has refused its input, in the words of a plan for plain integers."""
        plan, checks = self.draft(values, "plain"), [*halt.program.checks]
        if halt.step not in checks:
            return BadValue("an argument was changed while the call was reading it")
        step = [*plan.checks][checks.index(halt.step)]
        return plan.explain(
            step, halt.position, lambda x: read(self.arrays[plan.slot_of(x.buffer)])
        )
