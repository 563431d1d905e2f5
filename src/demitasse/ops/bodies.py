"""The bodies of a model's loops and branches that need Python between their runs."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from demitasse import ir
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.limits import Budget
from demitasse.ir.randomness import nested
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value
from demitasse.runtime.compiler import Compiler
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import BuildOptions


class CompiledBody:
    """A function of values, compiled on its own as part of the model that is being traced."""

    def __init__(self, function: Callable[..., Sequence[Any]], captured: Sequence[Value]) -> None:
        """The function takes what is captured, as a list, and then its own inputs."""
        tracer, self._function = ir.tracer(), function
        graph, node = tracer.graph, tracer.within[-1]
        #: What each call must be given first. The rest stay constants, and share packed weights.
        self.varying = [x for x in captured if not ir.is_fixed(x)]
        self._fixed = [ir.is_fixed(x) and (x, ir.read(graph.slots[x.slot])) for x in captured]
        self._held = tracer.budget.held_bytes if tracer.budget else 0
        self._compiler = Compiler(graph.evaluator, BuildOptions(is_model=True), store=graph.store)
        self._site = zlib.crc32(repr(node.outputs).encode())

    def __call__(self, turn: int, *arrays: NumPyArray) -> list[NumPyArray]:
        with nested(self._site, turn):
            found = self._compiler.call((), Request(arrays).describe(arrays), self._define)
        return list(found)

    def _define(self, values: list[Value], *_: Any) -> list[Value]:
        ir.tracer().budget, given = Budget(self._held, sum(x.nbytes for x in values)), iter(values)
        captured = [
            replace(x[0], slot=ir.constant(x[1]).slot) if x else next(given) for x in self._fixed
        ]
        results = list(self._function(captured, *given))
        if not all(isinstance(x, Value) for x in results):
            raise Unknown
        return results


def either(condition: Value, yes: CompiledBody, no: CompiledBody) -> list[Value]:
    """The results of one of two bodies that take nothing but what they capture."""
    split = len(yes.varying)

    def choose(is_true: Any, *arrays: NumPyArray) -> list[NumPyArray]:
        return yes(0, *arrays[:split]) if is_true else no(1, *arrays[split:])

    return ir.foreign(choose, [condition, *yes.varying, *no.varying])
