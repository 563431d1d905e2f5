"""`Flow`: a finished trace, as the passes rewrite it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from demitasse.eager.arrays import NumPyArray
from demitasse.graph.constants import Store
from demitasse.graph.steps import Copy, Native, Step
from demitasse.graph.tracing import ModelTrace
from demitasse.graph.values import Value
from demitasse.ir.dtypes import DType
from demitasse.ir.primitive import Arrays, Primitive
from demitasse.primitives.movement import Transpose


class Flow:
    """Each element of a slot is written once, before it is read."""

    def __init__(self, front: ModelTrace, outputs: Sequence[Value], store: Store) -> None:
        self.store, self.outputs = store, list(outputs)
        #: The whole of each slot. The first are those of the inputs.
        self.slots, self.input_count = list(front._whole), len(front._inputs)
        self.steps = list(front._steps)
        self.constants = {slot: store.given(array) for slot, array in front._constants.items()}

    def new(self, shape: Sequence[Any], dtype: DType) -> Value:
        self.slots.append(Value.filling(len(self.slots), shape, dtype))
        return self.slots[-1]

    def step(self, op: Primitive, inputs: Arrays, nodes: tuple[Any, ...]) -> Native:
        """One that fills new slots. It is not yet among the steps."""
        outputs = [self.new(spec.shape, spec.dtype) for spec in op.shapes(inputs)]
        return Native(op, list(inputs), outputs, nodes=nodes)

    def is_whole(self, value: Value) -> bool:
        return value.elements == self.slots[value.slot].elements

    def is_constant(self, value: Value | None) -> bool:
        return value is None or value.slot in self.constants

    def array(self, constant: Value) -> NumPyArray:
        return constant.among({constant.slot: self.constants[constant.slot].array()})

    def private(self) -> set[int]:
        """The slots that only one step reads, and only as they are."""
        readers: dict[int, set[int]] = defaultdict(set)
        for number, step in enumerate(self.steps):
            for value in filter(None, step.inputs):
                readers[value.slot] |= {number} if self.is_whole(value) else {number, -1}
        given_out = {value.slot for value in self.outputs}
        return {slot for slot, steps in readers.items() if len(steps) == 1} - given_out


def copying(source: Value, target: Value, nodes: tuple[Any, ...] = ()) -> Step:
    if source.dtype.hasobject:
        return Copy([source], [target], nodes)
    return Native(Transpose(tuple(range(source.ndim))), [source], [target], nodes=nodes)


def operator_of(step: Step | None) -> Any:
    return step.op if isinstance(step, Native) else None


def together(*steps: Step) -> tuple[Any, ...]:
    """The nodes of some steps."""
    return tuple({id(node): node for step in steps for node in step.nodes}.values())
