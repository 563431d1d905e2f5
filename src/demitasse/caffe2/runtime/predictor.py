"""`Predictor`: a pair of nets in a workspace of their own."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.errors import NetError, log
from demitasse.caffe2.runtime.lowering import (
    learnt_in,
    nodes_of,
    operators_in,
    read_first,
    written_aliases,
)
from demitasse.caffe2.runtime.nets import CreatedNet
from demitasse.caffe2.runtime.schema import schemas
from demitasse.caffe2.runtime.workspaces import Workspace, message_from, name_of
from demitasse.errors import Error
from demitasse.ir.dtypes import FLOAT32
from demitasse.ir.source import SourceGraph, SourceNode, listing, needed
from demitasse.runtime.model import Model


def _is_pure(op: Any) -> bool:
    """Whether all that it does is make its outputs."""
    if subnets.is_control(op) or op.type == "CreateScope":
        return True
    has_runner = op.type not in schemas() or schemas()[op.type].runner is not None
    return bool(op.output) and (not has_runner or op.type in ("Alias", "RecurrentNetwork"))


def _read_by(net: Any) -> list[str]:
    return [name for op in net.op for name in subnets.ports(op)[0]]


def _initialized(init_net: Any, outer: Workspace) -> Workspace:
    """A workspace with what an init net makes. The net reads copies of the outer one's blobs."""
    proto, workspace = message_from(caffe2_pb2.NetDef, init_net), Workspace()
    needs = set(filter(outer.has_blob, _read_by(proto)))
    for name in needs:
        blob = outer.blob(name)
        workspace.create_blob(name).value = blob.fetch() if blob.is_tensor() else blob.value
    workspace.run_net(proto)
    for name in needs.difference(subnets.uses_of(proto.op).writes):
        workspace.remove_blob(name)
    return workspace


def _is_placeholder(array: Any) -> bool:
    """What Caffe2's exporter fills an input with, so that its blob exists."""
    return array.shape == (1, 1) and array.dtype == FLOAT32 and not array.any()


class Predictor:
    """Runs `init_net` once, and `predict_net` at each call. Several threads take turns.

    A blob comes from the call, for that call alone. Otherwise it comes from the init net or from
    the workspace that was current when the predictor was made, whichever wrote it last.
    The net is compiled as a whole, unless it keeps state, has other effects or runs on a GPU.
    """

    def __init__(self, init_net: Any, predict_net: Any) -> None:
        proto, outer = message_from(caffe2_pb2.NetDef, predict_net), Workspace.current
        self._workspace, self._lock = _initialized(init_net, outer), threading.Lock()
        #: During a call, what the blobs that it has taken over are to hold again.
        self._kept: dict[Blob, tuple[Any, bool]] = {}
        #: A branch or a loop may leave these alone, and must not then show an earlier call's.
        self._fleeting: list[Blob] = []
        _alive.add(self)
        own = self._workspace.blobs
        for name in [*proto.external_input, *filter(outer.has_blob, _read_by(proto))]:
            self._workspace.create_blob(name)
        self._net = CreatedNet(proto, self._workspace)
        nodes, outputs = nodes_of(proto, own), tuple(proto.external_output)
        self._reads = read_first([*nodes, SourceNode("", "", outputs, (), None)])
        #: Blobs that one run leaves for the next, unless they are given.
        self._carried = {name for node in nodes for name in node.outputs} & {*self._reads}
        shared = {name: outer.blob(name) for name in self._reads if outer.has_blob(name)}
        self._borrowed = {name: blob for name, blob in shared.items() if name not in own}
        #: The init net's values stand in for these blobs, until they are written again.
        self._hidden = [(blob, blob.writes) for name, blob in shared.items() if name in own]
        held = {name: blob.on_host() for name, blob in own.items() if blob.is_tensor()}
        for name in set(proto.external_input) - self._carried - learnt_in(proto):
            if name in held and _is_placeholder(held[name]):
                del held[name]
                own[name].value = None
        uses = subnets.uses_of(proto.op)
        skipped = map(self._workspace.create_blob, {*uses.writes} - {*uses.certain, *shared})
        self._fleeting = [blob for blob in skipped if blob.value is None]
        wanted = needed(nodes, outputs)[1]
        self._needed = [self._workspace.create_blob(x) for x in self._reads if x in wanted]
        weights = {name: held[name] for name in self._reads if name in held}
        inputs = dict.fromkeys(name for name in self._reads if name not in held)
        graph = SourceGraph(proto.name, inputs, dict.fromkeys(outputs), weights, nodes)
        is_pure = all(map(_is_pure, operators_in(proto)))
        is_pure &= not written_aliases(nodes, [*outputs, *self._reads])
        is_pure &= all(node.device is None for node in self._net.nodes)
        self._model = Model(graph) if outputs and is_pure else None

    def run(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[Any]:
        """The external outputs. A list gives the first external inputs, and a dict any by name."""
        proto = self._net.proto
        if not isinstance(inputs, Mapping):
            if len(inputs) > (most := len(proto.external_input)):
                raise NetError(f"net {proto.name!r} has {most} inputs, but got {len(inputs)}")
            inputs = dict(zip(proto.external_input, inputs, strict=False))
        given = {name_of(name): value for name, value in inputs.items()}
        with self._lock:
            self._borrowed |= {x.name: x for x, writes in self._hidden if x.writes != writes}
            blobs = {name: self._workspace.blob(name) for name in [*given, *self._borrowed]}
            self._kept = {blob: (blob.value, blob.is_shared) for blob in blobs.values()}
            try:
                for name, blob in blobs.items():
                    blob.is_shared = False  # Or a value would be written over the one that is kept.
                    if name in given:
                        blob.feed(given[name])
                    else:
                        blob.value = self._borrowed[name].value
                results = self._results(blobs, given.keys() >= self._carried)
                for name in self._carried.intersection(blobs):
                    if name in given:  # Neither this call's state nor the older may pass for it.
                        self._kept[blobs[name]] = None, False
                    else:
                        self._borrowed[name].store(blobs[name].value)
                return results
            finally:
                self._end_call()

    def _end_call(self) -> None:
        for blob, kept in self._kept.items():
            blob.value, blob.is_shared = kept
        for blob in self._fleeting:
            blob.value = None
        self._kept = {}

    def _results(self, fed: Mapping[str, Blob], is_stateless: bool) -> list[Any]:
        proto = self._net.proto
        if missing := [blob.name for blob in self._needed if blob.value is None]:
            raise NetError(
                f"net {proto.name!r}: no array was given for the input {listing(missing)}"
            )
        failure = None
        if self._model and is_stateless:
            feeds = {name: fed[name].on_host() for name in self._reads if name in fed}
            try:
                results = self._model.run({k: x for k, x in feeds.items() if x is not None})
                return [results[name] for name in proto.external_output]
            except Error as error:  # The net may yet run, or else says more of why it cannot.
                failure = str(error)
        self._net.run()
        if failure is not None:
            self._model = None
            log.warning("net %r could not be compiled as a whole: %s", proto.name, failure)
        outputs = [*map(self._workspace.blob, proto.external_output)]
        if unwritten := [blob.name for blob in outputs if blob.value is None]:
            raise NetError(f"net {proto.name!r}: this run did not write {listing(unwritten)}")
        return [blob.fetch() for blob in outputs]


_alive: weakref.WeakSet[Predictor] = weakref.WeakSet()


def _end_calls() -> None:
    """A thread whose turn it was does not exist in a forked child."""
    for predictor in _alive:
        predictor._lock = threading.Lock()
        predictor._end_call()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_end_calls)
