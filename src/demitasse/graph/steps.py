"""The steps of a trace. Each becomes a function that reads some slots and fills others.

In a model, a step also knows the `nodes` whose work it does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from demitasse.eager import execution
from demitasse.eager.arrays import address_of
from demitasse.graph.recycling import allocate
from demitasse.graph.values import Value
from demitasse.ir.primitive import Primitive
from demitasse.ir.spec import Cost, bytes_of

Runner: TypeAlias = Callable[[list[Any]], None]


class Stale(Exception):
    """A value that shaped the trace is no longer what it was."""


class Native(NamedTuple):
    op: Primitive
    inputs: Sequence[Any]
    outputs: Sequence[Value]
    #: It writes to its leading inputs.
    updates: bool = False
    nodes: tuple[Any, ...] = ()

    def cost(self) -> Cost:
        return self.op.cost(self.inputs)

    def prepared(self) -> Runner:
        inputs, launch = self.inputs, execution.launch
        call = execution.prepare(self.op, inputs, self.updates)
        places = [each and (each.slot, each.offset) for each in inputs]
        first = self.outputs[0].slot if self.outputs else 0
        filled = slice(first, first + len(self.outputs))

        def run(slots: list[Any]) -> None:
            addresses = [address_of(slots[p[0]]) + p[1] if p else 0 for p in places]
            slots[filled] = launch(
                call, addresses, lambda n: inputs[n].among(slots), None, allocate
            )

        return run


class Host(NamedTuple):
    """A NumPy function with one result."""

    function: Callable[..., Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    flops: int = 0
    is_random: bool = False
    nodes: tuple[Any, ...] = ()

    def cost(self) -> Cost:
        return Cost(self.flops, bytes_of(*self.inputs), bytes_of(*self.outputs))

    def prepared(self) -> Runner:
        function, inputs, outputs = self[:3]
        execution.room_for([(each.shape, each.dtype) for each in outputs])

        def run(slots: list[Any]) -> None:
            arrays = [each.among(slots) for each in inputs]
            with np.errstate(all="ignore"):
                result = function(*arrays)
                for output in outputs:
                    # Kernels will trust this layout. The reshape fails if the size is wrong.
                    array = np.asarray(result, output.dtype, order="C")
                    for each in arrays:
                        if array is each or (
                            array.base is not None and np.may_share_memory(array, each)
                        ):
                            array = array.copy()
                    slots[output.slot] = (
                        array if array.shape == output.shape else array.reshape(output.shape)
                    )

        return run


class Copy(NamedTuple):
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    nodes: tuple[Any, ...] = ()

    def cost(self) -> Cost:
        return Cost(0, bytes_of(*self.inputs), bytes_of(*self.outputs))

    def prepared(self) -> Runner:
        (value,), slot = self.inputs, self.outputs[0].slot

        def run(slots: list[Any]) -> None:
            slots[slot] = value.among(slots).copy()

        return run


class Empty(NamedTuple):
    outputs: Sequence[Value]
    inputs: Sequence[Value] = ()
    nodes: tuple[Any, ...] = ()

    def cost(self) -> Cost:
        return Cost(0, 0)

    def prepared(self) -> Runner:
        slot, shape, dtype = (y := self.outputs[0]).slot, y.shape, y.dtype
        execution.room_for([(shape, dtype)])
        make: Any = allocate if y.nbytes >= 1 << 12 else np.empty

        def run(slots: list[Any]) -> None:
            slots[slot] = make(shape, dtype)

        return run


class Guard(NamedTuple):
    inputs: Sequence[Value]
    expected: bytes
    outputs: Sequence[Value] = ()
    nodes: tuple[Any, ...] = ()

    def cost(self) -> Cost:
        return Cost(0, bytes_of(*self.inputs))

    def prepared(self) -> Runner:
        (value,), expected = self.inputs, self.expected

        def run(slots: list[Any]) -> None:
            if value.among(slots).tobytes() != expected:
                raise Stale

        return run


class Foreign(NamedTuple):
    """A function whose results are new arrays, of shapes that are known only by calling it."""

    function: Callable[..., Sequence[Any]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    nodes: tuple[Any, ...] = ()

    def cost(self) -> Cost:
        return Cost(0, bytes_of(*self.inputs), bytes_of(*self.outputs))

    def prepared(self) -> Runner:
        def run(slots: list[Any]) -> None:
            results = self.function(*(each.among(slots) for each in self.inputs))
            for output, result in zip(self.outputs, results, strict=True):
                array = slots[output.slot] = np.asarray(result, order="C")
                if (array.shape, array.dtype) != (output.shape, output.dtype):
                    raise Stale

        return run


Step: TypeAlias = Native | Host | Copy | Empty | Guard | Foreign
