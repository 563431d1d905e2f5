"""`Executable`: a flow with its kernels planned and its memory laid out."""

from __future__ import annotations

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse.eager import execution
from demitasse.eager.arrays import NumPyArray, address_of
from demitasse.graph import recipes
from demitasse.graph.flow import Flow
from demitasse.graph.form import blaming, naming
from demitasse.graph.memory import Life, arrange
from demitasse.graph.recycling import allocate
from demitasse.graph.steps import Native, Runner, Step
from demitasse.graph.values import Value
from demitasse.ir.dtypes import UINT8
from demitasse.plans.plan import Plan

#: The first bases of a run's chains: address 0, and its arena. Slots outside that follow.
_ABSOLUTE, _ARENA = 0, 1
#: Given the items of some long work and its name, yields them and shows progress.
Tracker = Callable[[Sequence[Any], str], Iterable[Any]]


def silently(items: Sequence[Any], doing: str) -> Iterable[Any]:
    return items


class Place(NamedTuple):
    base: int
    offset: int


class Link(NamedTuple):
    plan: Plan
    slots: Sequence[Place]


class Chain(list[Link]):
    def run(self, bases: Any) -> Any:
        for number, (plan, slots) in enumerate(self):
            if halt := execution.run_plan(plan, [bases[base] + n for base, n in slots]):
                return number, halt
        return None


class Stage(NamedTuple):
    """Some native steps as a chain, or one other step."""

    steps: Sequence[Step]
    action: Chain | Runner
    #: Of the slots outside the arena, those that it is the first to use, and the last.
    begins: list[Value]
    ends: list[int]


class Executable:
    """Only slots that Python sees are arrays. The rest lie in an arena, where they take turns."""

    def __init__(self, flow: Flow, apart: bool = False, track: Tracker = silently) -> None:
        """With `apart`, each step is a stage of its own."""
        self._outputs, self._whole, steps = flow.outputs, flow.slots, flow.steps
        seen = {x.slot for step in steps if not isinstance(step, Native) for x in _used(step)}
        self._fixed = {slot: flow.constants[slot].array() for slot in seen & flow.constants.keys()}
        seen |= {*range(flow.input_count), *(value.slot for value in flow.outputs)}
        lives: dict[int, Life] = {}
        for number, step in enumerate(steps):
            for slot in {x.slot for x in _used(step)} - flow.constants.keys():
                first = lives[slot].first if slot in lives else number
                lives[slot] = Life(flow.slots[slot].nbytes, first, number)
        self._offsets, self._arena_bytes = arrange(
            {s: x for s, x in lives.items() if s not in seen}
        )
        outside = sorted(seen & lives.keys())
        self._bases = {slot: number for number, slot in enumerate(outside, _ARENA + 1)}
        arrays = [(flow.slots[slot].shape, flow.slots[slot].dtype) for slot in lives]
        for each in *arrays, ((self._arena_bytes,), UINT8):
            execution.room_for([each])

        #: Keeps alive what the links point to.
        self._constants, self._kept = flow.constants, list[Any]()
        self._plans: dict[int, Plan] = {}
        actions = [self._action(flow, step) for step in track(steps, "Compiling")]
        self.stages: list[Stage] = []
        stage_of: dict[int, Stage] = {}
        for numbers in _groups([isinstance(x, Link) and not apart for x in actions]):
            links = [x for number in numbers if isinstance(x := actions[number], Link)]
            action: Any = Chain(links) if links else actions[numbers[0]]
            self.stages.append(Stage([steps[number] for number in numbers], action, [], []))
            stage_of |= dict.fromkeys(numbers, self.stages[-1])
        for slot in outside:
            stage_of[lives[slot].first].begins.append(flow.slots[slot])
            if all(slot != value.slot for value in flow.outputs):
                stage_of[lives[slot].last].ends.append(slot)
        self._chains = [each.action for each in self.stages if isinstance(each.action, Chain)]

    def _action(self, flow: Flow, step: Step) -> Link | Runner:
        with blaming(lambda: _culprit(step)):
            if not isinstance(step, Native):
                return step.prepared()
            plan, constants = recipes.prepare(flow, step)
            places = [Place(_ABSOLUTE, 0)] * plan.slots
            for number, x in enumerate([*step.inputs, *step.outputs]):
                if x and x.slot in self._offsets:
                    places[number] = Place(_ARENA, self._offsets[x.slot] + x.offset)
                elif x and x.slot in self._bases:
                    places[number] = Place(self._bases[x.slot], x.offset)
            for number, (constant, offset) in constants.items():
                self._kept.append((constant, values := constant.array()))
                places[number] = Place(_ABSOLUTE, address_of(values) + offset)
            self._plans[id(step)] = plan
            return Link(plan, places)

    def run(
        self,
        inputs: Sequence[NumPyArray],
        idle: deque[NumPyArray],
        after: Callable[[Stage], None] | None = None,
    ) -> list[NumPyArray]:
        """It may raise `Stale`. Arenas are borrowed from those that are `idle`."""
        arena = _borrow(idle, self._arena_bytes)
        slots: Any = {**self._fixed, **dict(enumerate(inputs))}
        bases = array("q", bytes(8 * (_ARENA + 1 + len(self._bases))))
        bases[_ARENA] = address_of(arena)
        for slot, given in enumerate(inputs):
            if slot in self._bases:
                bases[self._bases[slot]] = address_of(given)
        for stage in self.stages:
            steps, action, begins, ends = stage
            if not isinstance(action, Chain):
                with blaming(lambda steps=steps: _culprit(steps[0])):  # type: ignore[misc]
                    action(slots)
            for value in begins:
                if value.slot not in slots:
                    slots[value.slot] = allocate(value.shape, value.dtype)
                bases[self._bases[value.slot]] = address_of(slots[value.slot])
            if isinstance(action, Chain) and (failure := action.run(bases)):
                self._explain(steps[failure[0]], failure[1], slots, arena)
            for slot in ends:
                del slots[slot]
            if after:
                after(stage)
        idle.append(arena)
        return [value.among(slots) for value in self._outputs]

    def _explain(self, step: Step, failure: Any, slots: Any, arena: NumPyArray) -> None:
        plan = self._plans[id(step)]

        def read(tensor: Any) -> NumPyArray:
            value: Value = step.inputs[plan.slot_of(tensor.buffer)]
            whole = self._whole[value.slot]
            if value.slot in self._offsets:
                array = np.ndarray(whole.shape, whole.dtype, arena, self._offsets[value.slot])
            elif value.slot in self._constants:
                array = self._constants[value.slot].array()
            else:
                array = slots[value.slot]
            return value.among({value.slot: array})

        with blaming(lambda: _culprit(step)):
            raise plan.explain(failure.step, failure.position, read)


def _used(step: Step) -> list[Value]:
    return [x for x in (*step.inputs, *step.outputs) if x]


def _culprit(step: Step) -> str:
    return " and ".join(map(naming, step.nodes)) or "a copy"


def _groups(joins: Sequence[bool]) -> Iterable[list[int]]:
    """The numbers of each run of steps that join, and of each other step."""
    for is_joined, group in itertools.groupby(range(len(joins)), joins.__getitem__):
        numbers = list(group)
        yield from [numbers] if is_joined else ([number] for number in numbers)


def _borrow(idle: deque[NumPyArray], size: int) -> NumPyArray:
    try:
        if len(arena := idle.pop()) >= size:
            return arena
        del arena
    except IndexError:
        pass
    return execution.allocate_aligned((size,), UINT8)
