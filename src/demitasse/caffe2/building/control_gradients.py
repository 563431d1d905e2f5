"""The gradient of `If`, `While` and `Do`: a tape for the bodies to write, and its replay.

`runtime/tapes.py` says what those do.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.arguments import make_argument
from demitasse.caffe2.runtime.workspaces import message_from


class BodyGradient(NamedTuple):
    ops: list[Any]
    #: The blob with the gradient of each blob that the body starts from.
    found: dict[str, str]
    #: The blobs that end up depending on those that are wanted.
    following: set[str]


#: Takes a body's operators, to which it may add, the seeds, the wanted blobs and a name prefix.
Differentiate: TypeAlias = Callable[[Any, Mapping[str, str], Collection[str], str], BodyGradient]


class Taped(NamedTuple):
    #: The operator that makes the tape, and the one that takes the place of the original.
    start: Any
    forward: Any
    #: It lacks its outputs, which are the gradients of `inputs`.
    gradient: Any
    inputs: list[str]


def taped(
    op: Any, given: Mapping[str, str], wanted: Collection[str], tape: str, sweep: Differentiate
) -> Taped:
    """`given` has the gradients of some outputs."""
    uses = subnets.uses(op)
    same = {name: name for name in [*uses.reads, *uses.writes]}
    outer = subnets.bindings(op) if op.type == "Do" else same
    inner = {name: own for own, name in outer.items()}
    slots, needs = [inner[name] for name in given], {inner[name] for name in wanted}
    while True:  # One turn of a loop may need the gradients that a later one gives.
        forward, seeded, before = message_from(caffe2_pb2.OperatorDef, op), [*slots], len(needs)
        nets = []
        for number, body in enumerate(subnets.bodies(forward).values()):
            written = subnets.uses_of(body.op).writes
            seeds = {x: f"{tape}_seed_{n}" for n, x in enumerate(seeded) if x in written}
            ops, found, following = sweep(body.op, seeds, needs, f"{tape}_{number}")
            found = {name: grad for name, grad in found.items() if name in outer}
            slots += [name for name in found if name not in slots]
            if op.type == "While":
                needs |= following
            net = caffe2_pb2.NetDef(name=f"{body.name}_gradient", op=ops)
            net.external_output.extend(found.values())
            saved = [x for x in subnets.uses_of(ops).reads if x not in seeds.values()]
            net.external_input.extend([*saved, *seeds.values()])
            net.arg.append(make_argument("seeded", [*map(slots.index, seeds)]))
            net.arg.append(make_argument("found", [*map(slots.index, found)]))
            if body.HasField("device_option"):
                net.device_option.CopyFrom(body.device_option)
            nets.append(net)
            if seeds:
                last = body.op.add(type="AppendToTape", input=[tape, *saved], output=[tape])
                last.control_input.extend(seeds)
                last.arg.append(make_argument("body", number))
        if op.type != "While" or (len(slots), len(needs)) == (len(seeded), before):
            break
    _add_tape(forward, tape)
    inputs = [name for name in uses.sources if inner[name] in slots]
    start = caffe2_pb2.OperatorDef(type="CreateTape", output=[tape], control_input=inputs)
    gradient = caffe2_pb2.OperatorDef(type="TapeGradient", is_gradient_op=True)
    gradient.input.extend([tape, *given.values()])
    gradient.arg.append(make_argument("nets", nets))
    gradient.arg.append(make_argument("seeded", range(len(given))))
    gradient.arg.append(make_argument("found", [slots.index(inner[name]) for name in inputs]))
    if op.HasField("device_option"):
        gradient.device_option.CopyFrom(op.device_option)
    return Taped(start, forward, gradient, inputs)


def _add_tape(op: Any, tape: str) -> None:
    names = subnets.bindings(op) if op.type == "Do" else None
    for blobs in op.input, op.output:
        blobs.insert(len(blobs) - (names is not None), tape)
    if names is not None:
        subnets.bind(op, names | {tape: tape})
