"""The Python functions that `Python` operators call.

An operator names its functions by a random token, which only this process knows. So a net from a
file can name none.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.blobs import Blob, Tensor
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.errors import BadType, BadValue


class Functions(NamedTuple):
    """Each is a function, or a builder of one with its arguments and its keywords."""

    forward: Any
    backward: Any
    takes_workspace: bool


_registered: dict[str, Functions] = {}


def token_for(forward: Any, backward: Any, takes_workspace: bool) -> str:
    for each in [forward] if backward is None else [forward, backward]:
        if not callable(each[0] if isinstance(each, tuple) and len(each) == 3 else each):
            kind = type(each).__name__
            raise BadType(f"Python takes a function, or (builder, args, kwargs), not a {kind}")
    token = f"{getattr(forward, '__name__', 'function')}:{secrets.token_hex(16)}"
    _registered[token] = Functions(forward, backward, takes_workspace)
    return token


def functions_of(op: Any) -> Functions:
    given = {each.name: each.s for each in op.arg}
    if given.get("pickled_builder") or given.get("pickled_grad_builder"):
        raise BadValue("it holds a pickle, which is never run: build it again with Net.Python")
    if (found := _registered.get(given.get("token", b"").decode(errors="replace"))) is None:
        raise BadValue("its function is not from this process: build it again with Net.Python")
    return found


def _stand_in(blob: Blob, is_written: bool) -> Blob:
    own = Blob(blob.name)
    own.value = blob.fetch() if is_written and blob.is_tensor() else blob.on_host()
    return own


def calling(node: NetOperator) -> Callable[[], None]:
    """The function writes to copies, so that the outputs stay as they were if it fails."""
    forward, backward, takes_workspace = functions_of(node.proto)
    if (function := forward if node.proto.type == "Python" else backward) is None:
        raise BadValue("its forward operator was built without grad_f")
    if isinstance(function, tuple):
        function = function[0](*function[1], **function[2])
    if node.device is not None:
        devices.warn_of_operator(node.proto.type)
    more, blobs = [node.workspace] * takes_workspace, [*node.inputs, *node.outputs]

    def run() -> None:
        own = {blob: _stand_in(blob, blob in node.outputs) for blob in blobs}
        writes = [blob.writes for blob in node.outputs]
        inputs, outputs = ([Tensor(own[x]) for x in side] for side in (node.inputs, node.outputs))
        function(inputs, outputs, *more)
        for blob, before in zip(node.outputs, writes, strict=True):
            if blob.writes == before:  # Or it has been fed through the workspace.
                blob.store(devices.moved(own[blob].value, node.device))

    return run
