"""`If`, `While` and `Do` in a workspace. Their bodies are created once, with the operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import cancelling, subnets
from demitasse.caffe2.runtime.nets import CreatedNet
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.workspaces import Workspace, message_from
from demitasse.errors import BadValue


def created(net: Any, owner: NetOperator, workspace: Workspace) -> CreatedNet:
    """A net that an operator holds. It runs on that operator's device, unless it names one."""
    proto, outer = message_from(caffe2_pb2.NetDef, net), owner.device_option
    if outer.device_type and not proto.device_option.HasField("device_type"):
        proto.device_option.device_type = outer.device_type
        proto.device_option.device_id = outer.device_id
    return CreatedNet(proto, workspace)


def _bodies(node: NetOperator) -> dict[str, Callable[[], None]]:
    nets = subnets.bodies(node.proto)
    return {name: created(net, node, node.workspace).run for name, net in nets.items()}


def _nothing() -> None:
    pass


def branching(node: NetOperator) -> Callable[[], None]:
    nets, condition = _bodies(node), node.inputs[0]
    yes, no = nets["then_net"], nets.get("else_net", _nothing)
    return lambda: yes() if condition.truth() else no()


def looping(node: NetOperator) -> Callable[[], None]:
    nets, condition = _bodies(node), node.inputs[0]
    test, turn = nets.get("cond_net", _nothing), nets["loop_net"]

    def run() -> None:
        test()
        while condition.truth():
            cancelling.heed()
            turn()
            test()

    return run


class _Frame(NamedTuple):
    values: dict[str, Any]
    #: A gradient is to read these values even of the blobs that it shares with the outside.
    hides: bool


class Scope(list[_Frame]):
    """What each run of a `Do` left in its blobs."""


def _scope_of(node: NetOperator) -> Any:
    if node.proto.input[-1] != node.proto.output[-1]:
        raise BadValue("its last input and its last output must be one blob, from CreateScope")
    return node.inputs[-1]


def doing(node: NetOperator) -> Callable[[], None]:
    if node.proto.is_gradient_op:
        return _undoing(node)
    holder, inner = _scope_of(node), Workspace(root_folder=node.workspace.root_folder)
    shared = subnets.bindings(node.proto)
    for name, outer in shared.items():
        inner.share_blob(name, node.workspace.blob(outer))
    net, blobs = created(subnets.bodies(node.proto)["net"], node, inner), inner.blobs
    own = [blob for name, blob in blobs.items() if name not in shared]
    reuses, hides = node.keywords["reuse_workspace"], node.keywords["copy_external_blobs"]

    def run() -> None:
        scope = holder.holding(Scope, "a scope from CreateScope")
        for blob in own:
            blob.value, blob.is_shared = None, False
        net.run()
        if reuses:
            del scope[-1:]
        scope.append(_Frame({name: blob.value for name, blob in blobs.items()}, hides))

    return run


def _undoing(node: NetOperator) -> Callable[[], None]:
    """The gradient that Caffe2 makes for a `Do`. It takes the last frame off the scope."""
    holder, inner = _scope_of(node), Workspace(root_folder=node.workspace.root_folder)
    shared = {name: node.workspace.blob(x) for name, x in subnets.bindings(node.proto).items()}
    body = subnets.bodies(node.proto)["net"]
    uses = subnets.uses_of(body.op)
    for name in shared.keys() & uses.writes:
        inner.share_blob(name, shared[name])
    read = [inner.create_blob(name) for name in uses.sources if not inner.has_blob(name)]
    net = created(body, node, inner)

    def run() -> None:
        if not (scope := holder.holding(Scope, "a scope from CreateScope")):
            raise BadValue("its scope is empty, so there is no run to take the gradient of")
        values, hides = scope.pop()
        for blob in read:
            is_outer = blob.name in shared and not (hides and blob.name in values)
            blob.value = shared[blob.name].value if is_outer else values.get(blob.name)
            blob.is_shared = False
        net.run()

    return run
