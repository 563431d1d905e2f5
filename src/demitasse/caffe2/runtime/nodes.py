"""`Node`: one operator of a net, prepared once for each set of input shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.errors import NetError, log
from demitasse.caffe2.runtime.padding import PaddedTrace, Padding
from demitasse.caffe2.runtime.schema import Site, schemas, unknown
from demitasse.errors import BadType, BadValue, Error
from demitasse.graph.steps import Stale
from demitasse.graph.trace import Replay, Trace
from demitasse.graph.values import Value
from demitasse.ops.spec import Spec

#: How many sets of input shapes a node stays prepared for.
_REPLAYS = 16
#: Ours, and NumPy's of a shape with too many axes or elements.
_REFUSALS = (Error, MemoryError, OverflowError, ValueError)


def _origin(cause: Exception) -> Exception | None:
    return None if isinstance(cause, Error) else cause


@cache
def _warn_of_device(kind: int) -> None:
    log.warning("operators ask for a device of type %d, but all run on the CPU", kind)


class Node:
    def __init__(self, proto: Any, net: Any = None, position: int = 0) -> None:
        """Check all that needs no blobs."""
        self.proto = proto
        self._place = "" if net is None else f", operator {position} of net {net.name!r}"
        self.inputs: list[Blob] = []
        self.outputs: list[Blob] = []
        self.workspace: Any = None
        #: The numbers of outputs that need not be worked out. They get 0.
        self.unwanted: Sequence[int] = ()
        if proto.type not in schemas():
            raise NetError(f"there is no operator {unknown(proto.type)}{self._place}")
        self.schema = schemas()[proto.type]
        device = caffe2_pb2.DeviceOption()
        for owner in [proto] if net is None else [net, proto]:
            device.MergeFrom(owner.device_option)
        if device.device_type != caffe2_pb2.CPU:
            _warn_of_device(device.device_type)
        with self.explaining():
            self.schema.check_arity(proto)
            self.keywords = self.schema.keywords(proto, Site(proto, device))
        self._replays: dict[Any, Replay] = {}
        self._padding = Padding.of(self.schema, proto, self.keywords)

    def error(self, cause: object) -> NetError:
        kind = self.proto.type + (f" {self.proto.name!r}" if self.proto.name else "")
        lines = [f"{kind}{self._place}: {cause}"]
        has_names = len(self.proto.input) <= self.schema.inputs.most
        for number, name in enumerate(self.proto.input):
            role = self.schema.inputs.name(number) if has_names else "input"
            held = f", {self.inputs[number].describe()}" if self.inputs else ""
            lines.append(f"  {role}: blob {name!r}{held}")
        lines += [f"  output: blob {name!r}" for name in self.proto.output]
        return NetError("\n".join(lines))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except _REFUSALS as cause:
            raise self.error(cause) from _origin(cause)

    def trace(self, inputs: Sequence[Any], front: Trace | None = None) -> tuple[Trace, list[Value]]:
        """Apply the definition to arrays, or to specs."""
        front = front or Trace()
        for number, given in enumerate(inputs):
            if not isinstance(given, np.ndarray | Spec):
                raise BadType(f"{self.schema.inputs.name(number)} must be a tensor")
        values = list(map(front.input, inputs))
        if isinstance(front, PaddedTrace):
            front.rows = values.pop()
        results = self.schema.definition(front, *values, **self.keywords)
        outputs = [results] if isinstance(results, Value) else list(results or ())
        if len(outputs) < (wanted := len(self.proto.output)):
            raise BadValue(f"it has {wanted} outputs, but with these inputs gives {len(outputs)}")
        return front, outputs[:wanted]

    def bind(self, workspace: Any) -> Callable[[], None]:
        """The function that runs it. Its inputs must exist, and its outputs are made."""
        self.workspace = workspace
        self.inputs = [workspace.blob(name) for name in self.proto.input]
        self.outputs = [workspace.create_blob(name) for name in self.proto.output]
        if self.schema.runner is None:
            return self._replay
        with self.explaining():
            run = self.schema.runner(self)

        def run_and_explain() -> None:
            with self.explaining():
                run()

        return run_and_explain

    def _replay(self) -> None:
        arrays = [blob.value for blob in self.inputs]
        key: Any
        try:
            try:
                key = tuple([(array.shape, array.dtype) for array in arrays])
                replay = self._replays.get(key)
            except AttributeError:  # Tracing will say which is no tensor.
                key = replay = None
            while True:
                try:
                    results = replay(arrays) if replay else self._unprepared(key, arrays)
                    break
                except Stale:
                    replay = None
        except _REFUSALS as cause:
            raise self.error(cause) from _origin(cause)
        for blob, result in zip(self.outputs, results, strict=True):
            if blob.is_shared:
                blob.store(result)
            else:
                blob.value = result

    def _unprepared(self, key: Any, arrays: list[Any]) -> list[Any]:
        if self._padding and (results := self._padding.run(key, arrays, self._prepare)):
            return results
        replay = self._prepare(arrays, front := Trace())
        if len(self._replays) >= _REPLAYS:
            self._replays.clear()
        if front.is_reusable:
            self._replays[key] = replay
        return replay(arrays)

    def _prepare(self, arrays: list[Any], front: Trace) -> Replay:
        _, outputs = self.trace(arrays, front)
        for number in self.unwanted:
            outputs[number] = front.constant(0)
        # The first slots are those of the inputs.
        pairs = zip(outputs, self.outputs, strict=True)
        kept = [self.inputs[value.slot : value.slot + 1] == [blob] for value, blob in pairs]
        return front.finish(outputs, kept)
