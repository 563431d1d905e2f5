"""`NetOperator`: one operator of a net, prepared once for each set of input shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.padding import PaddedTrace, Padding
from demitasse.caffe2.runtime.schema import NodeContext, schemas, unknown
from demitasse.cuda.arrays import DeviceArray, on_host
from demitasse.cuda.tracing import DeviceTrace
from demitasse.errors import BadType, BadValue, Error
from demitasse.graph.steps import Stale
from demitasse.graph.trace import Replay, Trace
from demitasse.graph.values import Value
from demitasse.ir.spec import Spec

#: How many sets of input shapes a node stays prepared for.
_REPLAYS = 16
#: Ours, and NumPy's of a shape with too many axes or elements.
_REFUSALS = (Error, MemoryError, OverflowError, ValueError)


def _origin(cause: Exception) -> Exception | None:
    return None if isinstance(cause, Error) else cause


class NetOperator:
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
        self.device_option = device = caffe2_pb2.DeviceOption()
        for owner in [proto] if net is None else [net, proto]:
            device.MergeFrom(owner.device_option)
        #: Once it is bound, the GPU that it runs on, if any.
        self.device: Any = None
        with self.explaining():
            self.schema.check_arity(proto)
            self.keywords = self.schema.keywords(proto, NodeContext(proto, device))
        self._replays: dict[Any, Callable[[list[Any]], list[Any]]] = {}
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
            if not isinstance(given, np.ndarray | Spec | DeviceArray):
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
        self.workspace, self.device = workspace, devices.device_for(self.device_option)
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
                key = tuple([(array.shape, array.dtype, type(array)) for array in arrays])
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
                blob.writes += 1

    def _unprepared(self, key: Any, arrays: list[Any]) -> list[Any]:
        replay: Callable[[list[Any]], list[Any]]
        front: Trace
        if self.device is not None:
            replay = self._prepare_for_device(arrays, front := DeviceTrace())
        elif DeviceArray in map(type, arrays):
            replay = _on_copies(self._prepare([*map(on_host, arrays)], front := Trace()))
        elif self._padding and (results := self._padding.run(key, arrays, self._prepare)):
            return results
        else:
            replay = self._prepare(arrays, front := Trace())
        if len(self._replays) >= _REPLAYS:
            self._replays.clear()
        if front.is_reusable:
            self._replays[key] = replay
        return replay(arrays)

    def _traced(self, arrays: list[Any], front: Trace) -> tuple[list[Value], list[bool]]:
        """The outputs, and which of them may keep the memory of the input that they replace."""
        _, outputs = self.trace(arrays, front)
        for number in self.unwanted:
            outputs[number] = front.constant(0)
        # The first slots are those of the inputs.
        pairs = zip(outputs, self.outputs, strict=True)
        return outputs, [
            self.inputs[value.slot : value.slot + 1] == [blob] for value, blob in pairs
        ]

    def _prepare(self, arrays: list[Any], front: Trace) -> Replay:
        return front.finish(*self._traced(arrays, front))

    def needs_the_cpu(self, front: DeviceTrace, outputs: Sequence[Value]) -> bool:
        """Whether the CPU would do any of the work of a trace that is for a GPU."""
        sides = devices.kept_on_the_cpu(self.schema.outputs, len(outputs))
        wanted = [value for number, value in enumerate(outputs) if number not in sides]
        counters = devices.kept_on_the_cpu(self.schema.inputs, len(self.proto.input))
        return front.needs_the_cpu(wanted, counters)

    def _prepare_for_device(
        self, arrays: list[Any], front: DeviceTrace
    ) -> Callable[[list[Any]], list[Any]]:
        from demitasse.cuda import replays

        outputs, kept = self._traced(arrays, front)
        if self.needs_the_cpu(front, outputs):
            devices.warn_of_operator(self.proto.type)
        if front.has_strings:
            replay = _on_copies(front.finish(outputs, kept))
        else:
            replay = replays.Replay(*front.parts(outputs, kept), self.device)
        sides = devices.kept_on_the_cpu(self.schema.outputs, len(outputs))
        places = [None if number in sides else self.device for number in range(len(outputs))]
        return lambda given: [*map(devices.moved, replay(given), places)]


def _on_copies(replay: Replay) -> Callable[[list[Any]], list[Any]]:
    """One for the CPU, as a function of arrays that may be on a GPU."""
    return lambda arrays: replay([*map(on_host, arrays)])
