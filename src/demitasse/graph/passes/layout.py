"""The order of axes in memory. Slots stay row-major, so another order is a permuted view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from demitasse.graph.flow import Flow, copying, operator_of
from demitasse.graph.steps import Native, Step
from demitasse.graph.values import Value
from demitasse.ir.spec import Spec
from demitasse.primitives.elementwise import Elementwise
from demitasse.primitives.pieces import Concatenate
from demitasse.primitives.segments.broadcast import Gather
from demitasse.primitives.segments.reduce import Reduce
from demitasse.primitives.windows.convolve import Convolve
from demitasse.primitives.windows.pools import LpPool, MaxPool
from demitasse.primitives.windows.resample import Resample


def channels_last(flow: Flow) -> None:
    """Convolutions give images with their channels last, and other steps keep the order given."""
    moved: dict[int, Value] = {}
    restored: set[int] = set()
    steps: list[Step] = []

    def found(value: Any) -> Any:
        if value is None or value.slot not in moved:
            return value
        view = value.through(moved[value.slot])
        if view is None and value.slot not in restored:
            steps.append(copying(moved[value.slot], flow.slots[value.slot]))
            restored.add(value.slot)
        return view or value

    for step in flow.steps:
        step = _over_pixels(step._replace(inputs=list(map(found, step.inputs))))
        if isinstance(step, Native) and step.outputs and (change := _reordered(step)):
            op, order, places = change
            inputs = [x.permuted(order) if n in places else x for n, x in enumerate(step.inputs)]
            old, step = step.outputs, flow.step(op, inputs, step.nodes)
            back = [order.index(axis) for axis in range(len(order))]
            moved |= {a.slot: b.permuted(back) for a, b in zip(old, step.outputs, strict=True)}
        steps.append(step)
    flow.outputs = list(map(found, flow.outputs))
    flow.steps = steps


def _is_channels_last(x: Value) -> bool:
    sized = [abs(step) for size, step in zip(x.shape[2:], x.strides[2:], strict=True) if size > 1]
    return x.ndim > 2 and x.shape[1] > 1 and 0 < abs(x.strides[1]) < min(sized, default=0)


def _reordered(step: Native) -> tuple[Any, list[int], Sequence[int]] | None:
    """The operator for images with their channels last, that order, and which inputs take it."""
    op, rank = operator_of(step), step.outputs[0].ndim
    order, everything = [0, *range(2, rank), 1], range(len(step.inputs))
    if isinstance(op, Convolve | MaxPool | LpPool | Resample) and not op.geometry.channels_last:
        last = op._replace(geometry=op.geometry._replace(channels_last=True))
        if isinstance(op, Convolve):
            return None if op.result == "w" else (last, order, [int(op.result == "x")])
        return (last, order, [0]) if _is_channels_last(step.inputs[0]) else None
    if isinstance(op, Elementwise | Concatenate):
        if not any(_is_channels_last(x) for x in step.inputs):
            return None
        if isinstance(op, Concatenate):
            return replace(op, axis=order.index(op.axis)), order, everything
        shape = [op.out.shape[axis] for axis in order]
        return replace(op, out=Spec(shape, op.out.dtype)), order, everything
    if isinstance(op, Gather) and _is_channels_last(step.inputs[0]):
        return replace(op, axis=order.index(op.axis % rank)), order, [0]
    if isinstance(op, Reduce) and step.inputs[5] and _is_channels_last(step.inputs[0]):
        is_by_row = step.inputs[1] is None or step.inputs[1].ndim == 1
        return (op._replace(axis=order.index(op.axis % rank)), order, [0]) if is_by_row else None
    return None


def _over_pixels(step: Step) -> Step:
    """A reduction of whole images gives the same array from either order."""
    op = operator_of(step)
    if not (isinstance(op, Reduce) and op.grouping.is_whole and not any(step.inputs[1:])):
        return step
    x = step.inputs[0]
    if not _is_channels_last(x) or (op.axis, op.span) != (2, x.ndim - 2):
        return step
    inputs = [x.permuted([0, *range(2, x.ndim), 1]), *step.inputs[1:]]
    return Native(op._replace(axis=1), inputs, step.outputs, nodes=step.nodes)


def own_outputs(flow: Flow) -> None:
    """Each output gets a row-major slot that holds nothing else."""
    taken = {*range(flow.input_count), *flow.constants}
    for number, value in enumerate(flow.outputs):
        is_all = value.is_contiguous and value.size == flow.slots[value.slot].size
        if value.slot in taken or not is_all:
            flow.outputs[number] = flow.new(value.shape, value.dtype)
            flow.steps.append(copying(value, flow.outputs[number]))
        taken.add(flow.outputs[number].slot)
