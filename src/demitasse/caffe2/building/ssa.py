"""A net's operators with a version for each blob, numbered as Caffe2's programs expect."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from demitasse.caffe2.building.versions import Version

#: What each operator reads, and what it writes.
Ssa: TypeAlias = Sequence[tuple[Sequence[Version], Sequence[Version]]]


def get_ssa(net: Any, blob_versions: dict[str, int] | None = None) -> tuple[Ssa, dict[str, int]]:
    """Also gives the last versions. A blob starts at 0, and each writing adds 1."""
    latest, ssa = {} if blob_versions is None else blob_versions, []
    for each in net if isinstance(net, list) else [net]:
        proto = each.Proto() if hasattr(each, "Proto") else each
        for name in proto.external_input:
            latest.setdefault(name, 0)
        for op in proto.op:
            read = [(name, latest.setdefault(name, 0)) for name in op.input]
            latest.update({name: latest.get(name, 0) + 1 for name in op.output})
            ssa.append((read, [(name, latest[name]) for name in op.output]))
    return ssa, latest


def get_undefined_blobs(ssa: Ssa) -> set[str]:
    return {name for read, _ in ssa for name, version in read if not version}


def get_output_producers(ssa: Ssa) -> dict[Version, int]:
    return {version: place for place, (_, written) in enumerate(ssa) for version in written}


def get_op_ids_in_path(
    ssa: Ssa, blob_versions: Mapping[str, int], inputs: Iterable[Any], outputs: Iterable[Any]
) -> list[int]:
    """The places of the operators that lead from the last values of some blobs to others'."""
    given, wanted = ({(x, blob_versions[x]) for x in map(str, y)} for y in (inputs, outputs))
    places = []
    for place, (read, written) in reversed(list(enumerate(ssa))):
        if any(version in wanted and version not in given for version in written):
            wanted.update(read)
            places.append(place)
    return places[::-1]
