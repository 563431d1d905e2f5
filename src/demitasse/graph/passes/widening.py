"""Halves that need no float32 copy, because their readers convert what they load."""

from __future__ import annotations

from typing import Any

from demitasse.graph.flow import Flow, operator_of
from demitasse.graph.halves import alike, is_half
from demitasse.graph.steps import Native
from demitasse.graph.values import Value
from demitasse.ir.dtypes import FLOAT32
from demitasse.kernels import formula as f
from demitasse.primitives.einsum import Einsum
from demitasse.primitives.elementwise import Elementwise
from demitasse.primitives.segments.gather_apply import GatherApplyReduce
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.segments.softmax import Softmax
from demitasse.primitives.windows.convolve import Convolve
from demitasse.primitives.windows.resample import Resample


def read_halves(flow: Flow) -> None:
    halves: dict[int, Value] = {}
    for number, step in enumerate(flow.steps):
        op, reads = operator_of(step), [x and x.slot in halves for x in step.inputs]
        if any(reads) and (op := _of_any_floats(op, step.outputs)):
            inputs = [
                alike(x, halves[x.slot]) if is_read else x
                for x, is_read in zip(step.inputs, reads, strict=True)
            ]
            flow.steps[number] = Native(op, inputs, step.outputs, nodes=step.nodes)
        elif isinstance(op, Elementwise) and op.formula == f.operand(0):
            x, y = step.inputs[0], step.outputs[0]
            if is_half(x) and flow.is_whole(x) and (y.shape, y.dtype) == (x.shape, FLOAT32):
                halves[y.slot] = x


def _of_any_floats(op: Any, outputs: Any) -> Any:
    """The operator, such that the dtypes of its inputs decide nothing; or None."""
    if isinstance(op, Reduce | Softmax):
        return op._replace(dtype=FLOAT32) if outputs[0].dtype == FLOAT32 else None
    return (
        op
        if isinstance(op, GatherApplyReduce | Convolve | Einsum | Elementwise | Resample)
        else None
    )
