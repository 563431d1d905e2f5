"""Control flow

[Control flow](caffe2-control.md) shows how to build these. The three operators of tapes are not
Caffe2's: `AddGradientOperators` adds them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import alike, of_one_dtype, with_rank
from demitasse.caffe2.runtime import control, tapes
from demitasse.caffe2.runtime.arguments import Ints, Strings
from demitasse.caffe2.runtime.backward import Backward, stops
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadType, BadValue
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.ops.elementwise import pointwise


def _needs_a_tape(backward: Backward) -> None:
    raise BadValue("its bodies must keep a tape, which only AddGradientOperators can give them")


_CONTROL: dict[str, Any] = {"inputs": "condition inputs?...", "gradient": _needs_a_tape}


@operator("If", "outputs?...", runner=control.branching, **_CONTROL)
def _if(*inputs: Value, then_net: Any, else_net: Any = None) -> Any:
    """Run one of two nets in the same workspace, as one bool says."""
    raise Unknown


@operator("While", "outputs?...", runner=control.looping, **_CONTROL)
def _while(*inputs: Value, loop_net: Any, cond_net: Any = None) -> Any:
    """Run `loop_net` for as long as one bool is true. `cond_net` runs before each test."""
    raise Unknown


@operator("Do", "outputs...", runner=control.doing, gradient=_needs_a_tape)
def _do(
    *inputs: Value,
    net: Any,
    inner_blobs: Strings = (),
    outer_blobs_idx: Ints = (),
    saved_fwd_blobs: Strings = (),
    reuse_workspace: bool = False,
    copy_external_blobs: bool = False,
) -> Any:
    """Run a net whose blobs are its own, but for `inner_blobs`. Those stand for the inputs and
    outputs at `outer_blobs_idx`. The last input and output is a scope, and is not counted."""
    raise Unknown


def _making_scope(node: NetOperator) -> Callable[[], None]:
    return lambda: node.outputs[0].store(control.Scope())


@operator("CreateScope", "scope", runner=_making_scope)
def _scope() -> Any:
    """A stack, on which each run of a `Do` leaves its blobs."""
    raise Unknown


def _asking_scope(node: NetOperator) -> Callable[[], None]:
    (holder,), (answer,) = node.inputs, node.outputs
    return lambda: answer.store(np.array(bool(holder.holding(control.Scope, "a scope"))))


@operator("HasScope", runner=_asking_scope, gradient=stops)
def _has_scope(scope: Value) -> Any:
    """Whether anything is on the stack."""
    raise Unknown


@operator("CreateTape", "tape", runner=tapes.creating)
def _tape() -> Any:
    """An empty tape. It notes the shapes of the control inputs."""
    raise Unknown


@operator("AppendToTape", "tape", runner=tapes.appending, in_place="tape", inputs="tape values?...")
def _append(*inputs: Value, body: int = 0) -> Any:
    """Keep what the gradient of one run of a body will read."""
    raise Unknown


@operator("TapeGradient", "dinputs...", runner=tapes.replaying)
def _replay(tape: Value, *doutputs: Value, nets: Any, seeded: Ints, found: Ints) -> Any:
    """The gradient of `If`, `While` or `Do`: a net for each run of a body, from last to first."""
    raise Unknown


def _conditional_gradient(backward: Backward) -> None:
    (mask, dy) = backward.blobs("mask dy")
    zeros = backward.filled(dy, 0)
    backward.emit("Conditional", [mask, dy, zeros], "dyes")
    backward.emit("Conditional", [mask, zeros, dy], "dno")


@operator("Conditional", gradient=_conditional_gradient)
def _conditional(mask: Value, yes: Value, no: Value) -> Value:
    """Each row from `yes` where `mask` is true, and from `no` elsewhere."""
    if mask.dtype != bool:
        raise BadType(f"mask has dtype {mask.dtype}, but must hold bools")
    with_rank(yes, "yes", 1)
    alike(yes=yes, no=no)
    of_one_dtype(yes=yes, no=no)
    if mask.shape != yes.shape[:1]:
        raise BadValue(f"mask has shape {mask.shape}, but yes has {yes.shape[0]} rows")
    arrays = {"mask": ir.reshape(mask, mask.shape + (1,) * (yes.ndim - 1)), "yes": yes, "no": no}
    if yes.dtype.hasobject:
        return ir.host(np.where, [*arrays.values()], yes.shape, yes.dtype)
    chosen: Value = pointwise(lambda m, a, b: f.where(f.greater(m, 0), a, b), arrays, yes.dtype)
    return chosen
