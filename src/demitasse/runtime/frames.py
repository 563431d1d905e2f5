"""`Frame`: the arrays that Python sees during one run, and the nodes that Python runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from demitasse.ir.nodes import Copy, Empty, Expect, GuardFailure, HostCall, Node, ReadSize
from demitasse.ir.values import Value
from demitasse.runtime import allocator


class Frame(dict[int, Any]):
    """By slot. A back end for another device has a subclass that runs every node."""

    __slots__ = ()

    def run(self, node: Node) -> Sequence[int]:
        """Run a node that has no `Size`, and give the values of its late sizes."""
        return run_on_host(node, self)

    def result(self, value: Value) -> Any:
        return value.among(self)


#: Given an executable's constants, gives the function that makes a frame for each run.
Backend: TypeAlias = Callable[[dict[int, Any]], Callable[[], Frame]]


def run_on_host(node: Node, slots: Any) -> Sequence[int]:
    primitive, arrays = node.primitive, [x.among(slots) for x in node.inputs]
    if isinstance(primitive, HostCall):
        with np.errstate(all="ignore"):
            results = primitive.function(*arrays, *primitive.sizes)
            for output, result in zip(node.outputs, results, strict=True):
                slots[output.slot] = _owned(result, output, arrays, primitive.shapes_are_late)
        if primitive.shapes_are_late:
            return [size for output in node.outputs for size in slots[output.slot].shape]
    elif isinstance(primitive, ReadSize):
        return list(arrays[0].ravel().tolist())
    elif isinstance(primitive, Expect) and arrays[0].tobytes() != primitive.expected:
        raise GuardFailure
    elif isinstance(primitive, Copy):
        slots[node.outputs[0].slot] = arrays[0].copy()
    elif isinstance(primitive, Empty):
        (output,) = node.outputs
        slots[output.slot] = allocator.allocate(output.shape, output.dtype)
    return ()


def _owned(result: Any, output: Value, inputs: Sequence[Any], is_late: bool) -> Any:
    """Kernels will trust its layout."""
    array = np.asarray(result, None if is_late else output.dtype, order="C")
    for each in inputs:
        if array is each or (array.base is not None and np.may_share_memory(array, each)):
            array = array.copy()
    if not is_late:  # The reshape fails if the size is wrong.
        return array if array.shape == output.shape else array.reshape(output.shape)
    if (array.ndim, array.dtype) != (output.ndim, output.dtype):
        raise GuardFailure
    return array
