"""Copies of a net, or of a part of it, with blobs under other names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from demitasse.caffe2.building.records import Field
from demitasse.caffe2.building.references import rename_blobs, require
from demitasse.caffe2.building.ssa import get_op_ids_in_path, get_ssa
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.workspaces import message_from
from demitasse.errors import BadValue

#: For a type of operator, what else to change in each copy, given a prefix and the new names.
Remapping: TypeAlias = Mapping[str, Callable[..., None]]


class _Clash(BadValue, AssertionError):
    """A part of a net would need an operator that comes before its inputs."""


def copy_of(
    net: Any,
    name: str,
    names: Mapping[Any, Any],
    places: Sequence[int] | None,
    remapping: Remapping,
) -> Any:
    """A `NetDef` with the operators at some places, or with all."""
    proto = message_from(caffe2_pb2.NetDef, net)
    if places is not None:
        del proto.op[:]
        proto.op.extend(net.op[place] for place in places)
    for blobs in proto.external_input, proto.external_output:
        blobs[:] = [str(names.get(each, each)) for each in blobs]
    for op in proto.op:
        rename_blobs(op, names)
        if op.type in remapping:
            remapping[op.type](op, f"{name}/" if name else "", names)
    proto.name = name
    return proto


def update_externals(proto: Any) -> None:
    proto.external_input[:], written = subnets.boundary(proto.op)
    declared = [each for each in proto.external_output if each in written]
    proto.external_output[:] = dict.fromkeys([*declared, *subnets.left_unread(proto.op)])


def path_between(
    proto: Any, inputs: Collection[str], outputs: Collection[str]
) -> tuple[list[int], set[str]]:
    """The places of the operators that lead from inputs to outputs, and what else they read."""
    given, places = set(inputs), list[int]()
    needed = set(outputs) - given
    last = {each: place for place, op in enumerate(proto.op) for each in op.output}
    for place, op in reversed(list(enumerate(proto.op))):
        if needed.isdisjoint(op.output):
            continue
        if clashes := sorted(given.intersection(op.output)):
            raise _Clash(f"the outputs need {op.type}, which writes the input {clashes[0]!r}")
        needed.difference_update(op.output)
        # An input stands for the last value of its blob.
        needed.update(x for x in op.input if x not in given or last.get(x, -1) >= place)
        places.append(place)
    ssa, versions = get_ssa(proto)
    earlier = get_op_ids_in_path(ssa, versions, (), given.intersection(versions))
    if both := sorted(set(places).intersection(earlier)):
        raise _Clash(f"the outputs need {proto.op[both[0]].type}, which leads to an input")
    return places[::-1], needed - given


def clone_and_bind_net(
    net: Any,
    name: str,
    prefix: str,
    blob_remap: Mapping[Any, Any] | None = None,
    inputs: Field | None = None,
    keep_schema: bool = True,
) -> tuple[Any, dict[str, str]]:
    """A copy whose own blobs have a prefix, and every blob's new name.

    The fields of the record `inputs` take the place of those of its input record.
    """
    names = {str(old): str(new) for old, new in (blob_remap or {}).items()}
    if inputs is not None:
        require(net.input_record() is not None, f"net {net.Name()!r} has no input record")
        own, given = (
            dict(zip(x.field_names(), x.field_blobs(), strict=True))
            for x in (net.input_record(), inputs)
        )
        require(given.keys() >= own.keys(), f"inputs lacks {sorted(own.keys() - given.keys())}")
        names |= {str(blob): str(given[field]) for field, blob in own.items()}
    proto = net.Proto()
    read, written = subnets.boundary(proto.op)
    read += subnets.uses_of(proto.op).reads
    kept = {each: each for each in [*proto.external_input, *read]}
    names = {each: prefix + each for each in written} | kept | names
    clone = net.Clone(name, names, keep_schema=keep_schema)
    if inputs is not None and not keep_schema:
        clone.set_input_record(inputs)
    return clone, names
