"""A trace whose replay is to run on a GPU. Making one needs no GPU, nor PyTorch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from demitasse.cuda.arrays import DeviceArray
from demitasse.eager.arrays import NumPyArray
from demitasse.graph.steps import Host, Native, Step
from demitasse.graph.trace import Trace
from demitasse.graph.values import Value
from demitasse.ir.spec import Spec
from demitasse.primitives.quantize import Quantize


def runs_on_host(step: Step) -> bool:
    """The search for a row's best range is so sensitive that only one order of sums will do."""
    is_search = isinstance(step, Native) and isinstance(step.op, Quantize) and step.op.searches
    return is_search or isinstance(step, Host)


class DeviceTrace(Trace):
    def __init__(self) -> None:
        super().__init__()
        self._resident: dict[int, DeviceArray] = {}
        self._has_read = False
        #: Constants that NumPy may have worked out from the values that were read.
        self._derived: set[int] = set()

    def input(self, given: Any) -> Value:
        if type(given) is not DeviceArray:
            return super().input(given)
        value = super().input(Spec(given.shape, given.dtype))
        self._resident[value.slot] = given
        return value

    def read(self, value: Value) -> NumPyArray:
        steps = self._live([value], with_effects=False)
        for each in [value, *(x for step in steps for x in step.inputs if x)]:
            if each.slot in self._resident:
                self._slots[each.slot] = self._resident.pop(each.slot).download()
        self._has_read = True
        return super().read(value)

    def constant(self, values: Any, dtype: Any = None) -> Value:
        value = super().constant(values, dtype)
        if self._has_read and value.ndim:
            self._derived.add(value.slot)
        return value

    def placeholder(self, shape: Sequence[int], dtype: Any) -> Value:
        return self.copy(self.constant(0, dtype).broadcast(shape))

    def _joins_natively(self, pieces: Sequence[Value]) -> bool:
        return True

    @property
    def has_strings(self) -> bool:
        return any(value.dtype.hasobject for value in self._whole)

    def needs_the_cpu(self, outputs: Sequence[Value], counters: Collection[int]) -> bool:
        """Whether the CPU does any of the work, but for that on `counters`, which are its own."""
        steps = self._live(outputs)
        used = {x.slot for x in [*outputs, *(x for step in steps for x in step.inputs if x)]}
        return bool(self.has_strings or used & self._derived) or any(
            runs_on_host(step)
            and not (step.inputs and all(x and x.slot in counters for x in step.inputs))
            for step in steps
        )
