"""`caffe2.python.memonger`: nets that hold less memory, as blobs that never live together share.

A blob lets go of its memory when it is next written, so sizes play no part in the choice. Each
function gives a new `NetDef`, which computes the same bits under any type of net.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from demitasse.caffe2.building.references import listed, rename_blobs
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import workspace
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.schema import schemas
from demitasse.caffe2.runtime.workspaces import message_from

__all__ = [
    "AssignmentAlgorithm", "LiveRange", "Optimization", "Statistics", "blob_nbytes",
    "collect_blob_sizes", "compute_statistics", "optimize_inference_fast",
    "optimize_inference_for_dag", "optimize_interference", "release_blobs_when_used",
    "share_grad_blobs",
]  # fmt: skip


class LiveRange(NamedTuple):
    """The places of the first operator to write a blob, and of the last to read it."""

    defined: int
    used: int
    size: int | None = None


#: Blobs that take turns in one.
_Group = list[tuple[str, LiveRange]]


class Optimization(NamedTuple):
    net: Any
    assignments: list[_Group]
    blob_assignments: dict[str, str]


class Statistics(NamedTuple):
    baseline_nbytes: int
    optimized_nbytes: int


class AssignmentAlgorithm(Enum):
    GREEDY = 0
    DYNAMIC_PROGRAMMING = 1


def _names(blobs: Iterable[Any] | None) -> set[str]:
    """A sparse gradient counts as both its blobs."""
    given = listed(blobs or ())
    return {str(name) for each in given for name in (each if isinstance(each, tuple) else [each])}


def _mentions(op: Any) -> Iterator[str]:
    """All that may be the name of a blob, in an operator and in the nets that it holds."""
    yield from (*op.input, *op.output, *op.control_input)
    for each in op.arg:
        yield from (text.decode(errors="replace") for text in each.strings)
        yield from each.s.decode(errors="replace").split('"')  # Older nets hold nets as text.
        for inner in (inner for net in [each.n, *each.nets] for inner in net.op):
            yield from _mentions(inner)


def _passing(proto: Any) -> dict[str, LiveRange]:
    """The blobs that a net makes for itself: it writes them first, and reads them last.

    An operator that is not traced may know a blob by its name, or keep hold of it.
    """
    pinned = {*proto.external_input, *proto.external_output, *subnets.boundary(proto.op)[0]}
    first, last, unread = dict[str, int](), dict[str, int](), set[str]()
    for place, op in enumerate(proto.op):
        if op.type not in schemas() or schemas()[op.type].runner is not None:
            pinned.update(_mentions(op))
        pinned.update(op.control_input)
        last.update(dict.fromkeys(op.input, place))
        unread.difference_update(op.input)
        unread.update(op.output)
        for name in op.output:
            first.setdefault(name, place)
    pinned |= unread
    return {name: LiveRange(at, last[name]) for name, at in first.items() if name not in pinned}


def _recycled(net: Any, may_share: Callable[[str], bool], namescope: str = "") -> Optimization:
    """Each blob takes over the one that was freed last on its device, so the fewest are used."""
    proto = message_from(caffe2_pb2.NetDef, net)
    by_device: dict[tuple[int, int, str], list[_Group]] = defaultdict(list)
    for name, life in _passing(proto).items():
        if may_share(name):
            device = proto.op[life.defined].device_option
            groups = by_device[device.device_type, device.device_id, device.node_name]
            if free := [group for group in groups if group[-1][1].used < life.defined]:
                max(free, key=lambda group: group[-1][1].used).append((name, life))
            else:
                groups.append([(name, life)])
    taken = {*proto.external_input, *(name for op in proto.op for name in _mentions(op))}
    numbered = (f"{namescope}__m{number}_shared" for number in itertools.count())
    fresh = itertools.filterfalse(taken.__contains__, numbered)
    groups = [group for each in by_device.values() for group in each]
    pairs = zip((group for group in groups if group[1:]), fresh, strict=False)
    names = {name: shared for group, shared in pairs for name, _ in group}
    for op in proto.op:
        rename_blobs(op, names)
    return Optimization(proto, groups, names)


def _prefix(namescope: str) -> str:
    return namescope and namescope.rstrip("/") + "/"


def share_grad_blobs(
    net: Any,
    losses: Iterable[Any],
    param_grads: Iterable[Any],
    namescope: str,
    dont_share_blobs: Iterable[Any] | None = None,
    share_activations: bool = False,
    blob_shapes: Any = None,
) -> Any:
    """Share the gradients that pass between the layers within a name scope.

    With `share_activations`, also the results of layers that have weights, but for the last two.
    """
    proto, prefix = message_from(caffe2_pb2.NetDef, net), _prefix(namescope)
    kept = _names(losses) | _names(param_grads) | _names(dont_share_blobs)
    layers = [y for op in proto.op for y in op.output if f"{y}_w" in op.input]
    activations = set([y for y in layers if y.startswith(prefix)][:-2] if share_activations else ())

    def may_share(name: str) -> bool:
        is_gradient = name.endswith("_grad") or "_grad_autosplit_" in name
        is_within = name.startswith((prefix, f"_{prefix}"))
        return is_within and name not in kept and (is_gradient or name in activations)

    return _recycled(proto, may_share, prefix).net


def optimize_inference_for_dag(net: Any, input_blobs: Iterable[Any], namescope: str = "") -> Any:
    """Share all blobs within a name scope that are neither inputs nor outputs of the net."""
    kept, prefix = _names(input_blobs), _prefix(namescope)
    return _recycled(net, lambda name: name.startswith(prefix) and name not in kept, prefix).net


def optimize_inference_fast(net: Any, static_blobs: Iterable[Any]) -> Any:
    """Share all blobs but these, and the net's inputs and outputs."""
    return optimize_interference(net, static_blobs).net


def optimize_interference(
    net: Any,
    static_blobs: Iterable[Any],
    ordering_function: Any = None,
    blob_sizes: Any = None,
    algo: AssignmentAlgorithm = AssignmentAlgorithm.GREEDY,
) -> Optimization:
    """As `optimize_inference_fast`, and tells what became of each blob. The order stays."""
    kept = _names(static_blobs)
    return _recycled(net, lambda name: name not in kept)


def release_blobs_when_used(
    netproto: Any, dont_free_blobs: Iterable[Any], selector_fun: Callable[[str], bool] | None = None
) -> Any:
    """Add a `Free` after the last reader of each blob that could be shared, and is selected."""
    proto, kept = message_from(caffe2_pb2.NetDef, netproto), _names(dont_free_blobs)
    for name, life in sorted(_passing(proto).items(), key=lambda item: -item[1].used):
        if name not in kept and (selector_fun is None or selector_fun(name)):
            free = caffe2_pb2.OperatorDef(type="Free", input=[name], output=[name])
            proto.op.insert(life.used + 1, free)
    return proto


def blob_nbytes(blob: Any) -> int:
    return workspace.GetBlobSizeBytes(blob) if workspace.HasBlob(blob) else 0


def collect_blob_sizes(net: Any) -> Mapping[str, int]:
    """The bytes that each blob of a net has in the workspace."""
    ops = message_from(caffe2_pb2.NetDef, net).op
    return {name: blob_nbytes(name) for op in ops for name in (*op.input, *op.output)}


def compute_statistics(assignments: Iterable[_Group]) -> Statistics:
    """The bytes of some groups apart and shared, once the net has run as it was before."""
    sizes = [[blob_nbytes(name) for name, _ in group] for group in assignments]
    return Statistics(sum(map(sum, sizes)), sum(map(max, sizes)))
