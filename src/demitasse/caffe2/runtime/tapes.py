"""The gradient of a control operator at run time.

Each time that a body runs, it appends to a *tape* what its gradient net will read. The gradient
operator goes through the tape backward. It keeps one gradient for each of the blobs that pass in
and out of the bodies, which it knows by numbers: their *slots*.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.arguments import converted, value_of
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.control import created
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.errors import BadValue
from demitasse.ir.spec import Spec

_TAPE = "a tape from CreateTape"


class _Turn(NamedTuple):
    body: int
    values: list[Any]
    #: Of the results that may be given a gradient.
    specs: list[Spec]


class Tape(NamedTuple):
    #: Of the blobs that get a gradient, as they were at the start.
    specs: list[Spec]
    turns: list[_Turn]


def _measuring(node: NetOperator) -> Callable[[], list[Spec]]:
    """The blobs are control inputs, since they may hold nothing yet."""
    blobs = [node.workspace.create_blob(name) for name in node.proto.control_input]
    empty = Spec((), np.dtype(np.float32))
    return lambda: [Spec(x.value.shape, x.value.dtype) if x.is_tensor() else empty for x in blobs]


def creating(node: NetOperator) -> Callable[[], None]:
    specs = _measuring(node)
    return lambda: node.outputs[0].store(Tape(specs(), []))


def appending(node: NetOperator) -> Callable[[], None]:
    (holder, *blobs), specs = node.inputs, _measuring(node)
    last: dict[Blob, tuple[Any, int, Any]] = {}

    def kept(blob: Blob) -> Any:
        """A copy, as it may yet be updated in place. The turns share that of a weight."""
        if not blob.is_tensor():
            return blob.value
        value, writes, copy = last.get(blob, (None, 0, None))
        if value is not blob.value or writes != blob.writes or blob.is_shared:
            last[blob] = blob.value, blob.writes, (copy := devices.copied(blob.value))
        return copy

    def run() -> None:
        turn = _Turn(node.keywords["body"], [*map(kept, blobs)], specs())
        holder.holding(Tape, _TAPE).turns.append(turn)

    return run


class _Reverse:
    """The gradient net of one body. Its inputs are the taped values, and then the seeds."""

    def __init__(self, proto: Any, owner: NetOperator) -> None:
        slots = {x.name: converted(x.name, "Ints", value_of(x)) or () for x in proto.arg}
        self.seeded, self.found = slots.get("seeded", ()), slots.get("found", ())
        workspace = Workspace()
        self._inputs = [*map(workspace.create_blob, proto.external_input)]
        self._net = created(proto, owner, workspace)
        self._outputs = [*map(workspace.blob, proto.external_output)]

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        for blob, value in zip(self._inputs, values, strict=True):
            blob.value, blob.is_shared = value, False
        self._net.run()
        return [blob.value for blob in self._outputs]


def replaying(node: NetOperator) -> Callable[[], None]:
    holder, *given = node.inputs
    nets = {n: _Reverse(x, node) for n, x in enumerate(_nets(node.proto))}
    adding = caffe2_pb2.NetDef(external_input=["a", "b"], external_output=["sum"])
    adding.op.add(type="Add", input=["a", "b"], output=["sum"])
    add = _Reverse(adding, node)

    def run() -> None:
        tape = holder.holding(Tape, _TAPE)
        grads = dict(zip(node.keywords["seeded"], (x.value for x in given), strict=True))

        def taken(slots: Sequence[int], specs: Sequence[Any]) -> list[Any]:
            return [
                grads.pop(slot) if slot in grads else devices.zeros(x.shape, x.dtype, node.device)
                for slot, x in zip(slots, specs, strict=True)
            ]

        for body, values, specs in reversed(tape.turns):
            if (net := nets.get(body)) is None:
                raise BadValue(f"the tape has a turn of body {body}, for which it has no net")
            if grads.keys().isdisjoint(net.seeded):
                continue
            results = net([*values, *taken(net.seeded, specs)])
            for slot, grad in zip(net.found, results, strict=True):
                grads[slot] = add([grads[slot], grad])[0] if slot in grads else grad
        results = [*map(devices.copied, taken(node.keywords["found"], tape.specs))]
        for blob, result in zip(node.outputs, results, strict=True):
            blob.store(devices.moved(result, node.device))

    return run


def _nets(op: Any) -> list[Any]:
    return [net for each in op.arg if each.name == "nets" for net in each.nets]
