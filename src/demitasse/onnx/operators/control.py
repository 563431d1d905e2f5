"""Branches and loops. They are unrolled, and a run that takes another path is planned again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from demitasse import ir
from demitasse.errors import BadType, BadValue, TooLarge
from demitasse.ir.arguments import axis_of
from demitasse.ir.dtypes import INT64
from demitasse.ir.limits import MOST_STEPS
from demitasse.ir.values import Value
from demitasse.onnx.bodies import Closure
from demitasse.onnx.operators.bags import as_bags
from demitasse.onnx.operators.common import axis_in, number, stacked
from demitasse.onnx.registry import NodeContext, operator


@operator("If")
def _if(condition: Value, *, then_branch: Closure, else_branch: Closure) -> Any:
    return (then_branch if number(condition, "the condition") else else_branch)()


def _gathered(steps: Sequence[Any], spec: Any, axis: int = 0) -> Value:
    """The results of all steps, on a new axis."""
    if not steps:
        if spec is None:
            raise BadValue("it takes no steps, and its body does not declare its outputs")
        steps = [ir.constant(0, spec.dtype).broadcast([size or 0 for size in spec.shape])]
        return _gathered(steps, spec, axis).narrowed(axis, 0, 0)
    if not all(isinstance(x, Value) and x.dtype == steps[0].dtype for x in steps):
        raise BadType("what each step gives out must be a tensor of the same dtype")
    return stacked(steps, axis_of(axis, steps[0].ndim + 1, "an output"))


@operator("Loop")
def _loop(
    count: Value | None = None, going: Any = None, *carried: Any, body: Closure
) -> Sequence[Any]:
    if bags := as_bags(count, going, carried, body):
        return bags
    most = number(count, "the trip count") if count else None
    if going is None and (most is None or most > MOST_STEPS):
        raise TooLarge(f"the loop takes more than the limit of {MOST_STEPS:,} steps")
    if len(body.body.outputs) <= (kept := len(carried)):
        raise BadValue("its body gives too few outputs")
    is_watched, going, steps = going is not None, going or ir.constant(True), []
    for turn in itertools.count() if most is None else range(most):
        if is_watched and not number(going, "the condition"):
            break
        going, *results = body(ir.constant(turn, INT64), going, *carried)
        carried = tuple(results[:kept])
        steps.append(results[kept:])
    specs = enumerate(body.body.declared[1 + kept :])
    return [*carried, *(_gathered([step[n] for step in steps], spec) for n, spec in specs)]


@operator("Scan")
def _scan(
    *inputs: Value,
    body: Closure,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    site: NodeContext,
) -> Sequence[Any]:
    if site.version < 9 or not 0 < num_scan_inputs <= len(inputs):
        raise BadValue("it needs opset 9 or later, and inputs to scan")
    kept = len(inputs) - num_scan_inputs
    states, scanned, specs = inputs[:kept], inputs[kept:], body.body.declared[kept:]
    axes = [
        axis_in(*pair) for pair in zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)
    ]
    walks = list(zip(scanned, axes, scan_input_directions or [0] * len(scanned), strict=True))
    if len(lengths := {x.shape[axis] for x, axis, _ in walks}) > 1:
        raise BadValue(f"the scanned inputs differ in length: {sorted(lengths)}")
    steps = []
    for turn in range(lengths.pop()):
        slices = [x.picked(axis, -1 - turn if back else turn) for x, axis, back in walks]
        results = body(*states, *slices)
        states = tuple(results[:kept])
        steps.append(results[kept:])
    zeros = [0] * len(specs)
    ways = enumerate(
        zip(specs, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    )
    return [
        *states,
        *(
            _gathered([step[n] for step in steps[:: -1 if back else 1]], spec, axis)
            for n, (spec, axis, back) in ways
        ),
    ]
