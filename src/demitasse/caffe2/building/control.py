"""Adding `If` and `While` to a net. Each body goes in a `Do`, which keeps its own blobs private.

A blob is shared with the outside if the body reads it before writing it, or if it is *visible*.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import BlobReference, CreateOperator, references
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.workspaces import message_from


def _references(*lists: Iterable[str]) -> list[BlobReference]:
    return [*map(BlobReference, dict.fromkeys(name for names in lists for name in names))]


def get_external_blob_names(net: Any, lexical_scope: Collection[Any]) -> tuple[set[str], set[str]]:
    """The outer blobs that a body reads, and those that it writes."""
    ops = message_from(caffe2_pb2.NetDef, net).op
    needed, written = subnets.boundary(ops)
    read = {*needed, *subnets.uses_of(ops).reads}
    return read, written & read.union(map(str, lexical_scope))


def _private(owner: Net, body: Any, visible: Collection[Any], **arguments: Any) -> Any:
    """A net of one `Do`. Its scope is made by the owner."""
    read, written = map(sorted, get_external_blob_names(body, visible))
    scope = str(owner.CreateScope([], owner.NextBlob(f"{owner.Name()}/scope")))
    inputs, outputs = _references(read, [scope]), _references(written, [scope])
    op = CreateOperator(
        "Do", inputs, outputs, net=message_from(caffe2_pb2.NetDef, body), **arguments
    )
    subnets.bind(op, {name: name for name in [*read, *written]})
    return caffe2_pb2.NetDef(
        name=f"{scope}_net", op=[op], external_input=op.input, external_output=op.output
    )


def _add(owner: Net, kind: str, condition: Any, nets: dict[str, Any]) -> None:
    inputs = _references([str(condition)], *(net.external_input for net in nets.values()))
    outputs = _references(*(net.external_output for net in nets.values()))
    getattr(owner, kind)(inputs, outputs, **nets)


def add_if_op(
    if_net: Net, cond_blob: Any, lexical_scope: Collection[Any], then_net: Any, else_net: Any = None
) -> None:
    """`lexical_scope` has the names of the visible blobs."""
    given = {"then_net": then_net, "else_net": else_net}
    nets = {k: _private(if_net, x, lexical_scope) for k, x in given.items() if x is not None}
    _add(if_net, "If", references(cond_blob)[0], nets)


def add_while_op(
    while_net: Net,
    cond_blob: Any,
    lexical_scope: Collection[Any],
    loop_body_net: Any,
    condition_body_net: Any = None,
) -> None:
    """A condition's net that does not write `cond_blob` gives it as its last operator's output."""
    (condition,), given = references(cond_blob), {"loop_net": loop_body_net}
    if condition_body_net is not None:
        test = given["cond_net"] = message_from(caffe2_pb2.NetDef, condition_body_net)
        if str(condition) not in subnets.uses_of(test.op).writes and test.op:
            test.op.append(CreateOperator("Copy", _references(test.op[-1].output), condition))
        is_made = str(condition) not in subnets.uses_of(test.op).sources
        if is_made and test.op and not while_net.BlobIsDefined(condition):
            while_net.Const(False, condition)
    visible = [*lexical_scope, condition]
    nets = {k: _private(while_net, x, visible, reuse_workspace=1) for k, x in given.items()}
    _add(while_net, "While", condition, nets)
