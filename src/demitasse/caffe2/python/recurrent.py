"""`caffe2.python.recurrent`: any net as the step of a recurrence."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from demitasse.caffe2.building.autodiff import differentiate
from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import BlobReference, CreateOperator
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import workspace
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.arguments import make_argument
from demitasse.errors import BadValue

__all__ = ["recurrent_net", "retrieve_step_blobs", "set_rnn_executor_config"]


class _State(NamedTuple):
    """The step's blobs for its value and its next value, and the stem of its results' names."""

    before: str
    after: str
    label: str


def columns(prefix: str, names: str, rows: Sequence[Sequence[Any]]) -> dict[str, list[Any]]:
    return {prefix + name: [row[n] for row in rows] for n, name in enumerate(names.split())}


def _backward(step: Any, nexts: Iterable[str], shared: Iterable[str]) -> tuple[Any, dict[str, str]]:
    """The backward step net, and the dense gradient of each of the step's inputs that has one."""
    ops, found = differentiate(step.op, {y: f"{y}_grad" for y in nexts}, step.external_input)
    written = {name for op in step.op for name in op.output}
    if updated := [name for name in shared if name in written and name in found]:
        raise BadValue(
            f"the step net updates {updated[0]!r}, so for its gradient that must be a state, with "
            "a link and a first value"
        )
    grads = {}
    for name in step.external_input:
        if isinstance(grad := found.get(name), tuple):
            read, grad = [*grad, BlobReference(name)], BlobReference(f"{name}_grad_dense")
            ops.append(CreateOperator("SparseToDense", read, grad))
        if grad is not None:
            grads[name] = str(grad)
    return caffe2_pb2.NetDef(name=f"{step.name}_backward", op=ops, type="simple"), grads


def _separated(
    given: Any, links: Mapping[str, str], inputs: Sequence[str]
) -> tuple[Any, list[_State]]:
    """The step with any copies that it needs, so that each link is to a blob of its own.

    A state's value must only be read, and its next value be made by an operator for it alone.
    """
    (step := caffe2_pb2.NetDef()).CopyFrom(given)
    step.external_input[:] = dict.fromkeys([*step.external_input, *subnets.boundary(step.op)[0]])
    written = {name for op in step.op for name in op.output}
    outside = {*step.external_input, *inputs, *links}
    names, states = written | outside, list[_State]()

    def fresh(name: str) -> str:
        while name in names:
            name += "_"
        names.add(name)
        return name

    def copy(source: str, target: str) -> Any:
        return caffe2_pb2.OperatorDef(type="Copy", input=[source], output=[target])

    for prior, value in links.items():
        if value not in written | outside:
            raise BadValue(f"the link from {prior!r} is to {value!r}, which is not in the step net")
        before, after, label = prior, value, value
        if prior in written:
            step.op.insert(0, copy(before := fresh(f"{prior}_given"), prior))
            step.external_input[:] = [before if x == prior else x for x in step.external_input]
        is_taken = any(state.label == value for state in states)
        if is_taken or value in outside:
            step.op.append(copy(value, after := fresh(f"{prior}_next")))
            label = after if is_taken else value
        states.append(_State(before, after, label))
    return step, states


def recurrent_net(
    net: Net,
    cell_net: Net,
    inputs: Sequence[tuple[Any, Any]],
    initial_cell_inputs: Sequence[tuple[Any, Any]],
    links: Mapping[Any, Any],
    timestep: Any = None,
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,),
    recompute_blobs_on_backward: Any = None,
    forward_only: bool = False,
) -> tuple[Any, ...]:
    """Add a `RecurrentNetwork`. For each state, gives its value at all steps and at the last.

    Args:
        net: The net to add it to.
        cell_net: One step. Its other external inputs are the same at every step.
        inputs: One pair: the step's blob for a row of the sequence, and the sequence.
        initial_cell_inputs: For each state, the step's blob for it and its first value.
        links: From each of those blobs of the step to the one with its next value, which may be
            any blob of the step.
        timestep: The step's blob for the number of the step.
        scope: The prefix of the names that are made.
        outputs_with_grads: The numbers of the results whose gradients a gradient checker gives.
            In a net, every result that a loss depends on has its gradient.
        recompute_blobs_on_backward: Ignored: every blob is kept.
        forward_only: Whether to leave out the gradient, and so keep no steps.
    """
    if len(inputs) != 1:
        raise BadValue(f"a recurrent net takes one sequence, not {len(inputs)}")
    scope = net.NextName() if scope is None else scope
    row, sequence = map(str, inputs[0])
    clock, nexts = str(timestep or "timestep"), {str(k): str(v) for k, v in links.items()}
    priors = [str(prior) for prior, _ in initial_cell_inputs]
    if set(priors) != set(nexts):
        raise BadValue(f"the states are {priors}, but the links are from {list(nexts)}")
    step, found = _separated(cell_net.Proto(), {x: nexts[x] for x in priors}, [row, clock])
    shared = [x for x in step.external_input if x not in (row, clock, *(s.before for s in found))]
    buffers = {f"{scope}/{x}_states": state for x, state in zip(priors, found, strict=True)}
    states = [(state.before, state.after, buffer) for buffer, state in buffers.items()]
    blobs = [sequence, *(first for _, first in initial_cell_inputs), *shared]
    forth = [link for a, b, state in states for link in [(a, state, 0), (b, state, 1)]]
    ends = ("_all", 1), ("_last", -1)
    aliases = [(name, state.label + end, n) for name, state in buffers.items() for end, n in ends]
    arguments: dict[str, Any] = {
        **columns("alias_", "src dst offset", aliases),
        **columns("link_", "internal external offset", [*forth, (row, sequence, 0)]),
        "recurrent_states": [state for _, _, state in states],
        "initial_recurrent_state_ids": range(1, 1 + len(states)),
        "enable_rnn_executor": 1,
        "timestep": clock,
    }
    if not forward_only:
        backward, grads = _backward(step, [state.after for state in found], shared)
        back = [(f"{b}_grad", f"{state}_grad", 1) for _, b, state in states]
        sinks = [*((a, state) for a, _, state in states), (row, sequence)]
        back += [(grads[name], f"{buffer}_grad", 0) for name, buffer in sinks if name in grads]
        params = [n for n, name in enumerate(blobs) if n > len(states) and name in grads]
        arguments |= columns("backward_link_", "internal external offset", back)
        arguments |= {"param": params, "param_grads": [grads[blobs[n]] for n in params]}
        arguments |= {"backward_step_net": backward, "outputs_with_grads": outputs_with_grads}
    outputs = [*(BlobReference(name) for _, name, _ in aliases), f"{scope}/step_workspaces"]
    given = [inputs[0][1], *blobs[1 : 1 + len(states)], *map(BlobReference, shared)]
    results = net.RecurrentNetwork(given, outputs, step_net=step, **arguments)
    return tuple(results[:-1]) if states else ()


def set_rnn_executor_config(
    rnn_op: Any, num_threads: int | None = None, max_cuda_streams: int | None = None
) -> None:
    """Note the settings in the operator. They matter only to the real Caffe2."""
    for name, value in ("num_threads", num_threads), ("max_cuda_streams", max_cuda_streams):
        if value is not None:
            rnn_op.arg.append(make_argument(f"rnn_executor.{name}", value))


def retrieve_step_blobs(net: Net, prefix: str = "rnn") -> list[bytes]:
    """Copy the blobs of each step of each recurrence into the workspace, and give their names."""
    names: list[bytes] = []
    for number, op in enumerate([op for op in net.Proto().op if op.type == "RecurrentNetwork"], 1):
        steps, listing = BlobReference(op.output[-1]), BlobReference(f"{prefix}_{number}")
        workspace.RunOperatorOnce(
            CreateOperator("RecurrentNetworkBlobFetcher", steps, listing, prefix=prefix)
        )
        names += workspace.FetchBlob(listing).tolist()
    return names
