"""`Predictor`: a pair of nets in a workspace of their own."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.nets import CreatedNet
from demitasse.caffe2.runtime.workspaces import Workspace, message_from, name_of


class Predictor:
    """Runs `init_net` once, and `predict_net` at each call. Several threads take turns."""

    def __init__(self, init_net: Any, predict_net: Any) -> None:
        proto = message_from(caffe2_pb2.NetDef, predict_net)
        self._workspace, self._lock = Workspace(), threading.Lock()
        self._workspace.run_net(init_net)
        for name in proto.external_input:
            self._workspace.create_blob(name)
        self._net = CreatedNet(proto, self._workspace)

    def run(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[Any]:
        """The external outputs. A list gives the first external inputs, and a dict any by name."""
        proto = self._net.proto
        if not isinstance(inputs, Mapping):
            if len(inputs) > (most := len(proto.external_input)):
                raise NetError(f"net {proto.name!r} has {most} inputs, but got {len(inputs)}")
            inputs = dict(zip(proto.external_input, inputs, strict=False))
        blobs = [self._workspace.blob(name_of(name)) for name in inputs]
        with self._lock:
            for blob, value in zip(blobs, inputs.values(), strict=True):
                blob.feed(value)
            self._net.run()
            return [self._workspace.fetch_blob(name) for name in proto.external_output]
