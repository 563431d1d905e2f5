"""`Evaluator`: the interpreter that runs each primitive at once, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse import ir
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.nodes import Node
from demitasse.ir.primitive import Arrays, Primitive
from demitasse.runtime.arrays import as_array, as_integers
from demitasse.runtime.compiler import Compiler
from demitasse.runtime.frames import run_on_host
from demitasse.runtime.requests import Request


class Evaluator:
    array = staticmethod(as_array)
    integers = staticmethod(as_integers)

    def apply(self, primitive: Primitive, inputs: Arrays, out: None = None) -> list[NumPyArray]:
        results: list[NumPyArray] = CALLS.call(
            (type(primitive), primitive),  # Named tuples of different classes can be equal.
            Request(inputs).describe(inputs),
            lambda values, *_: list(ir.apply(primitive, values)),
        )
        return results

    def read_sizes(self, sizes: NumPyArray) -> list[int]:
        return list(sizes.ravel().tolist())

    def reshape(self, x: NumPyArray, shape: Sequence[int]) -> NumPyArray:
        return x.reshape(shape)

    def narrow(self, x: NumPyArray, axis: int, start: int, stop: int) -> NumPyArray:
        return x[(slice(None),) * axis + (slice(start, stop),)]

    def run(self, node: Node, slots: Any) -> None:
        if not node.has_kernel:
            run_on_host(node, slots)
            return
        results = self.apply(node.primitive, [x and x.among(slots) for x in node.inputs])
        for output, result in zip(node.outputs, results, strict=True):
            slots[output.slot] = result


EVALUATOR = Evaluator()
#: For single calls of operators and of primitives.
CALLS = Compiler(EVALUATOR)
