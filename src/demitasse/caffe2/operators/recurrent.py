"""Recurrent nets

`recurrent.recurrent_net` and the cells of `rnn_cell` work out the arguments.
"""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.runtime import recurrence
from demitasse.caffe2.runtime.backward import Backward
from demitasse.caffe2.runtime.recurrence import Wiring, item
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value


def _gradient(backward: Backward) -> None:
    op, losses = backward.op, list(backward.argument("outputs_with_grads", ()))
    if backward.argument("backward_step_net") is None:
        raise BadValue("it has no backward_step_net, as it was built with forward_only")
    # The last output is no tensor. Only a checker, which names them all, has a gradient for it.
    numbers = losses if backward.given[-1] else range(len(op.output))
    used = [n for n in numbers if item(backward.given, n, "outputs_with_grads") is not None]
    inputs, wanted = range(len(op.input)), [0]
    for name in "param", "initial_recurrent_state_ids":
        wanted += [item(inputs, number, name) for number in backward.argument(name, ())]
    read = [*map(backward.output_gradient, used), *map(backward.input, inputs), *op.output]
    grads = map(backward.input_gradient, wanted)
    backward.emit("RecurrentNetworkGradient", read, grads, outputs_with_grads=used)


@operator("RecurrentNetwork", "outputs...", runner=recurrence.forward, gradient=_gradient)
def _forward(*inputs: Value, wiring: Wiring) -> Any:
    """Run a step net for each row of the first input. The last output holds the steps' blobs."""
    raise Unknown


@operator("RecurrentNetworkGradient", "grads...", runner=recurrence.backward)
def _backward(*inputs: Value, wiring: Wiring) -> Any:
    raise Unknown


@operator("RecurrentNetworkBlobFetcher", "names", runner=recurrence.fetching)
def _fetch(steps: Value, *, prefix: str = "rnn") -> Any:
    """Copy the tensors of each step into the workspace, as `{prefix}_{name}{step}`."""
    raise Unknown
