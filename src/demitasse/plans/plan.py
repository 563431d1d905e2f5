"""A plan: the kernels, tasks and scratch that an operator needs for given shapes and strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import DType
from demitasse.jit.compiler import Buffer, KernelFunction
from demitasse.jit.program import Program, aligned
from demitasse.jit.sizes import Scope, pin
from demitasse.jit.target import Target
from demitasse.jit.types import Type, type_of

#: A task should take some tens of microseconds: long beside claiming it, short beside a call.
TASK_ELEMENTS = 1 << 15
_MOST_PREPACKS = 4


class Tensor(NamedTuple):
    """An array as a plan sees it. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    buffer: Buffer

    @property
    def size(self) -> int:
        return math.prod(self.shape)


#: Gives the values of an input as a NumPy array, to word an error with.
Reader: TypeAlias = Callable[[Tensor], Any]
#: Words the error for the position at which a kernel failed, if it can find a fault there.
Explanation: TypeAlias = Callable[[int, Reader], Error | None]


class Plan(Program):
    """A program whose slots are an operator's inputs and outputs, and whose failures have words."""

    def __init__(
        self,
        target: Target,
        arrays: int,
        keeps_outputs: bool,
        fixed: Collection[int] = (),
        scope: Scope | None = None,
    ) -> None:
        """The `fixed` slots hold the same values at every run."""
        super().__init__(target, arrays + _MOST_PREPACKS * bool(fixed), scope)
        self._arrays, self._fixed = arrays, set(fixed)
        #: Each fills one more slot, which follows those of the arrays.
        self.prepacks: list[Prepack] = []
        #: The outputs are the caller's own, so all checks must come before the first write.
        self.keeps_outputs = keeps_outputs
        #: By step, for those that check values. Plans for any sizes have these in the same order.
        self.checks: dict[int, Sequence[Explanation]] = {}

    def tensor(
        self, slot: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Tensor:
        """An array of a dtype that the shape rule has accepted."""
        return Tensor(shape, strides, dtype, self.buffer(slot, type_of(dtype), not dtype.isnative))

    def is_fixed(self, buffer: Buffer) -> bool:
        return self.slot_of(buffer) in self._fixed

    def prepack(self, source: Buffer) -> Plan:
        """Where to plan scratch that depends on `source` alone, and is only read afterwards."""
        if not self.is_fixed(source) or (slot := self._arrays + len(self.prepacks)) == self.slots:
            return self
        self._fixed.add(slot)
        self.prepacks.append(Prepack(self.target, self.slots, self.slot_of(source), slot))
        return self.prepacks[-1]

    def launch(
        self,
        kernel: KernelFunction,
        tasks: int,
        *arguments: Any,
        faults: Sequence[Explanation] = (),
    ) -> int:
        step = super().launch(kernel, tasks, *arguments)
        if faults:
            self.checks[step] = faults
        return step

    def explain(self, step: int, position: int, read: Reader) -> Error:
        for explain in self.checks.get(step, ()):
            if (error := explain(position, read)) is not None:
                return error
        return BadValue("an argument was changed while the call was reading it")


class Move(NamedTuple):
    """A copy that loses nothing. Each side has a type, and an offset and strides."""

    shape: tuple[int, ...]
    types: tuple[Type, Type]
    source: tuple[int, tuple[int, ...]]
    target: tuple[int, tuple[int, ...]]


class Prepack(Plan):
    """Runs once before its plan. It reads one slot, and its scratch is another, which is kept.

    So it pins every size that it uses.
    """

    def __init__(self, target: Target, slots: int, source: int, result: int) -> None:
        super().__init__(target, slots, keeps_outputs=False)
        self.source, self.result, self.result_bytes = source, result, 0
        #: From its source to its result, which nothing else overwrites. They can be undone.
        self.moves: list[Move] = []

    def launch(self, kernel: KernelFunction, tasks: int, *arguments: Any, **options: Any) -> int:
        step = super().launch(kernel, pin(tasks), *arguments, **options)
        self.steps[step].words[:] = map(pin, self.steps[step].words)
        return step

    def scratch(self, type: Type, count: int) -> Buffer:
        start = aligned(self.result_bytes)
        self.result_bytes = start + pin(count) * type.size
        return self.buffer(self.result, type).bytes_on(start)
