"""Python functions

`Net.Python` and `core.CreatePythonOperator` [build these](caffe2-control.md#python-operators).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse.caffe2.runtime import functions
from demitasse.caffe2.runtime.arguments import Ints, converted
from demitasse.caffe2.runtime.backward import Backward
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadIndex, BadValue
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value


def _chosen(backward: Backward, name: str, count: int) -> Sequence[int]:
    places = converted(name, "Ints", backward.argument(name, ())) or range(count)
    if not all(0 <= place < count for place in places):
        raise BadIndex(f"{name} is {list(places)}, but each must be from 0 to {count - 1}")
    return places


def _gradient(backward: Backward) -> None:
    op = backward.op
    if functions.functions_of(op).backward is None:
        raise BadValue("it has no grad_f; StopGradient after it would say that none is needed")
    inputs = [backward.input(number, backward.is_alone) for number in range(len(op.input))]
    seeds = map(backward.output_gradient, _chosen(backward, "grad_output_indices", len(op.output)))
    grads = map(backward.input_gradient, _chosen(backward, "grad_input_indices", len(op.input)))
    backward.emit("PythonGradient", [*inputs, *op.output, *seeds], grads)
    backward.unread.clear()


@operator(
    "Python", "outputs?...", inputs="inputs?...", runner=functions.calling, gradient=_gradient
)
def _python(
    *inputs: Value, token: str = "", grad_output_indices: Ints = (), grad_input_indices: Ints = ()
) -> Any:
    """Call a function with a list of input tensors and a list of output tensors."""
    raise Unknown


@operator("PythonGradient", "outputs?...", inputs="inputs?...", runner=functions.calling)
def _python_gradient(*inputs: Value, token: str = "") -> Any:
    raise Unknown
