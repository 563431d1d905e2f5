"""Work that need not be done at every run, or at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from demitasse.eager.arrays import NumPyArray
from demitasse.graph.constants import SMALL_BYTES
from demitasse.graph.flow import Flow, operator_of, together
from demitasse.graph.form import blaming, naming
from demitasse.graph.steps import Foreign, Native, Step
from demitasse.graph.values import Value
from demitasse.ir.dtypes import FLOAT32, FLOAT64
from demitasse.ir.spec import Spec
from demitasse.jit.types import type_of
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.primitives.elementwise import Elementwise
from demitasse.primitives.windows.convolve import Convolve

#: The longest chain of constants that are made only when asked for.
_MOST_DEFERRED = 8
#: A larger scale could make the terms of a sum overflow, where they would have cancelled.
_LARGEST_SCALE = 2.0**24


def drop_dead(flow: Flow) -> None:
    """Keep the steps that an output or a guard needs."""
    wanted, kept = {value.slot for value in flow.outputs}, []
    for step in reversed(flow.steps):
        if not step.outputs or any(value.slot in wanted for value in step.outputs):
            wanted.update(value.slot for value in step.inputs if value)
            kept.append(step)
    flow.steps = kept[::-1]


def fold_constants(flow: Flow) -> None:
    """Steps that read only constants give constants."""
    flow.steps = [step for step in flow.steps if not _fold(flow, step)]


def _fold(flow: Flow, step: Step) -> bool:
    is_repeatable = not (isinstance(step, Foreign) or getattr(step, "is_random", False))
    if not (is_repeatable and all(map(flow.is_constant, step.inputs))):
        return False
    sources = {x.slot: flow.constants[x.slot] for x in step.inputs if x}

    def results() -> list[NumPyArray]:
        slots: list[Any] = [None] * (max(x.slot for x in [*step.outputs, *step.inputs] if x) + 1)
        for slot, constant in sources.items():
            slots[slot] = constant.array()
        with blaming(lambda: " and ".join(map(naming, step.nodes))):
            step.prepared()(slots)
        return [slots[output.slot] for output in step.outputs]

    depth = 1 + max((constant.depth for constant in sources.values()), default=0)
    is_large = len(step.outputs) == 1 and step.outputs[0].nbytes > SMALL_BYTES
    if isinstance(step, Native) and is_large and depth <= _MOST_DEFERRED:
        views = [x and (sources[x.slot], x.dtype, *x.elements[1:]) for x in step.inputs]
        key: Any = type(step.op), step.op, *views
        constants = [flow.store.derived(key, lambda: results()[0], depth)]
    else:
        constants = list(map(flow.store.given, results()))
    flow.constants.update(zip([x.slot for x in step.outputs], constants, strict=True))
    return True


def fold_scales(flow: Flow) -> None:
    """A scale and a shift for each channel go into the convolution before them.

    Those that would change more than the rounding stay, and may yet be applied at its store.
    """
    private, convolutions = flow.private(), dict[int, Native]()
    shifted = private & {_subject(flow, step) for step in flow.steps if _shifts(step)}
    for number, step in enumerate(flow.steps):
        if isinstance(step, Native) and (slot := _subject(flow, step)) in convolutions:
            is_shifted = _shifts(step) or step.outputs[0].slot in shifted
            step = flow.steps[number] = _scaled(flow, convolutions[slot], step, is_shifted) or step
        if isinstance(step, Native) and _takes_scales(flow, step):
            convolutions |= {y.slot: step for y in step.outputs if y.slot in private}


def _subject(flow: Flow, step: Step) -> int:
    """The slot that a formula reads beside constants, or -1 unless there is just one."""
    varying = {x.slot for x in step.inputs if not flow.is_constant(x)}
    return varying.pop() if isinstance(operator_of(step), Elementwise) and len(varying) == 1 else -1


def _shifts(step: Step) -> bool:
    op = operator_of(step)
    return isinstance(op, Elementwise) and op.formula.operation in ("add", "subtract")


def _weights_place(op: Convolve) -> int:
    return int(op.result == "y")


def _takes_scales(flow: Flow, step: Native) -> bool:
    op = operator_of(step)
    if not isinstance(op, Convolve) or op.dtype not in (FLOAT32, FLOAT64):
        return False
    is_shared = "y0" not in op.weight_labels
    is_plain = op.result == "y" or (op.result == "x" and op.counts[1] == 1)
    parameters = step.inputs[_weights_place(op)], step.inputs[2]
    return is_shared and is_plain and all(map(flow.is_constant, parameters))


def _degree(formula: Formula, x: Formula) -> int:
    """0 if it does not depend on `x`, 1 if it is affine in `x`, and otherwise more."""
    degrees = [_degree(argument, x) for argument in formula.arguments]
    match formula.operation:
        case "operand":
            return int(formula == x)
        case "add" | "subtract":
            return max(degrees)
        case "multiply":
            return sum(degrees)
        case "divide" if not degrees[1]:
            return degrees[0]
    return 2 * any(degrees)


def _scaled(flow: Flow, convolution: Native, step: Native, is_shifted: bool) -> Native | None:
    """A scale that is not positive gives -0 where a sum gives 0, unless a shift follows it."""
    op, after, (y,) = operator_of(convolution), operator_of(step), convolution.outputs
    axis, type = y.ndim - 1 if op.geometry.channels_last else 1, type_of(y.dtype)
    places = [number for number, each in enumerate(step.inputs) if each.slot == y.slot]
    others = [each for each in step.inputs if each.slot != y.slot]
    if (after.out, after.type) != (Spec(y.shape, y.dtype), type) or len(places) > 1:
        return None
    x, channels = f.operand(places[0]), y.shape[axis]
    if _degree(after.formula, x) != 1 or any(each.size != each.shape[axis] for each in others):
        return None

    def constant(formula: Formula, first: Value, along: int) -> Value:
        """The formula, with `first` for `x` and the channels along one of its axes."""
        inputs = [
            first
            if each.slot == y.slot
            else each.reshaped(tuple([each.size if n == along else 1 for n in range(first.ndim)]))
            for each in step.inputs
        ]
        made = flow.step(Elementwise(formula, type, Spec(first.shape, y.dtype)), inputs, step.nodes)
        _fold(flow, made)
        return made.outputs[0]

    inputs, labels = list(convolution.inputs), ("g", "o") if op.result == "y" else ("i",)
    if labels not in op.weight_labels:
        return None
    zeros = _zeros(flow, [channels], y)
    inputs[2] = constant(after.formula, inputs[2] or zeros, 0)
    if not np.isfinite(flow.array(inputs[2])).all():
        return None
    if (slope := f.derivative(after.formula, x)) != f.ONE:
        place, scales = _weights_place(op), flow.array(constant(x + slope, zeros, 0))
        if not ((is_shifted or (scales > 0).all()) and _fit(flow, inputs[place], scales)):
            return None
        inputs[place] = constant(x * slope, inputs[place], op.weight_labels.index(labels))
    return Native(op, inputs, step.outputs, nodes=together(convolution, step))


def _fit(flow: Flow, weights: Value, scales: NumPyArray) -> bool:
    """Whether no product of a weight and a scale overflows, or underflows and loses digits."""
    facts, key = flow.constants[weights.slot].facts, ("extremes", *weights.elements[1:])
    if key not in facts:
        facts[key] = _extremes(flow.array(weights).astype(scales.dtype, copy=False))
    (least, most), (low, high) = facts[key], _extremes(scales)
    limits = np.finfo(scales.dtype)
    is_small = high <= _LARGEST_SCALE and most * high <= float(limits.max)
    return is_small and (low >= 1 or least * low >= float(limits.tiny))


def _extremes(array: NumPyArray) -> tuple[float, float]:
    """The least size that is not 0, and the greatest."""
    sizes = np.abs(array)
    least = sizes.min(initial=np.inf) or sizes.min(initial=np.inf, where=sizes > 0)
    return float(least), float(sizes.max(initial=0))


def _zeros(flow: Flow, shape: Sequence[int], like: Value) -> Value:
    value = flow.new(shape, like.dtype)
    flow.constants[value.slot] = flow.store.given(np.zeros(shape, like.dtype))
    return value
