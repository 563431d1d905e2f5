"""`caffe2.python.predictor.mobile_exporter`: a trained model as an init net and a predict net."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import BlobReference
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import int8, subnets
from demitasse.caffe2.runtime.workspaces import message_from

__all__ = ["Export", "add_tensor"]


def add_tensor(net: Any, name: Any, blob: Any) -> None:
    """Add to a `NetDef` the operator that fills a blob with these values."""
    filler, values = Net("filler"), np.asarray(blob)
    if int8.is_int8(values):
        data, scale, zero = int8.split(values, repr(str(name)))
        is_bytes = data.dtype == np.uint8
        fill = filler.Int8GivenTensorFill if is_bytes else filler.Int8GivenIntTensorFill
        numbers = {"shape": data.shape, "Y_scale": scale, "Y_zero_point": zero}
        fill([], BlobReference(name), values=data.tobytes() if is_bytes else data, **numbers)
    else:
        filler.Const(values, BlobReference(name), values.dtype)
    net.op.extend(filler.Proto().op)


def Export(workspace: Any, net: Any, params: Iterable[Any]) -> tuple[Any, Any]:
    """The two `NetDef`s for `workspace.Predictor`, with the parameters' present values.

    The inputs are what the net reads but does not make, and the outputs what it leaves unread.
    """
    predict_net, init_net = message_from(caffe2_pb2.NetDef, net), caffe2_pb2.NetDef()
    names = list(dict.fromkeys(map(str, params)))
    needed = dict.fromkeys([*predict_net.external_input, *subnets.boundary(predict_net.op)[0]])
    inputs = [name for name in needed if name not in names]
    for name in names:
        add_tensor(init_net, name, workspace.FetchBlob(BlobReference(name)))
    for name in inputs:  # A net can be created only if its inputs exist.
        add_tensor(init_net, name, np.zeros((1, 1), np.float32))
    unread = subnets.left_unread(predict_net.op)
    predict_net.external_input[:] = [*inputs, *(name for name in names if name in needed)]
    predict_net.external_output[:] = list(predict_net.external_output) or unread
    return init_net, predict_net
