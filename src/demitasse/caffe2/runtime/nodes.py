"""`NetOperator`: one operator of a net, compiled for whichever sizes it meets."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from demitasse import ir
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.errors import WHAT_IS_MISSING, NetError
from demitasse.caffe2.runtime.schema import OperatorContext, schemas, unknown
from demitasse.cuda.arrays import DeviceArray, on_host
from demitasse.cuda.placement import needs_the_cpu
from demitasse.errors import BadType, BadValue, Error
from demitasse.ir.graph import Graph
from demitasse.ir.interpreter import using
from demitasse.ir.nodes import Copy, HostCall, Node, ReadSize, SizeArray
from demitasse.ir.spec import Spec
from demitasse.ir.tracer import Tracer
from demitasse.ir.values import Value
from demitasse.runtime.compiler import Compiler
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import BuildOptions

#: How many kinds of input a node stays compiled for, and how many graphs of each.
_MOST_GRAPHS = 16
#: Ours, and NumPy's of a shape with too many axes or elements.
_REFUSALS = (Error, MemoryError, OverflowError, ValueError)
#: For operators that are made to run once. Equal ones share their graphs, and so their sizes vary.
_SHARED = Compiler(EVALUATOR, None, 256, _MOST_GRAPHS)
#: Arguments of more bytes than this are weights, which must not outlive their workspace.
_MOST_SHARED_BYTES = 1 << 10


def _origin(cause: Exception) -> Exception | None:
    return None if isinstance(cause, Error) else cause


def _draws(primitive: Any) -> bool:
    """From the generator of its own operator."""
    return isinstance(primitive, HostCall) and primitive.is_random and not primitive.shapes_are_late


def is_pure(node: Node) -> bool:
    """Whether it makes new arrays and does nothing else, so that it may be run twice."""
    return (node.has_kernel or type(node.primitive) in (Copy, SizeArray)) and not node.in_place


class Traits(NamedTuple):
    """What a trace shows of an operator. Of one that has none, nothing can be assumed."""

    #: It calls Python, which may be a user's function that waits for another operator.
    may_block: bool = True
    #: All its nodes are pure, once its `size_inputs` are known.
    is_pure: bool = False
    #: By number, the inputs whose entries it takes as sizes, and the outputs that shapes decide.
    size_inputs: frozenset[int] = frozenset()
    fixed_outputs: frozenset[int] = frozenset()


def _traits(tracer: Tracer, outputs: Sequence[Value]) -> Traits:
    graph, read, others = tracer.graph, set[int](), list[Node]()
    fixed = set(graph.constants)
    for node in graph.nodes:
        is_read = type(node.primitive) is ReadSize
        if is_read and (x := node.inputs[0]).slot in graph.inputs and graph.is_whole(x):
            read.add(graph.inputs.index(x.slot))
            continue
        others.append(node)
        if all(x is None or x.slot in fixed for x in node.inputs):
            fixed.update(x.slot for x in node.outputs)
    # Sizes that have changed once are likely to change again.
    is_steady = tracer.is_reusable and not (read and tracer.generalises)
    return Traits(
        any(type(x.primitive) is HostCall for x in others) or not tracer.is_reusable,
        is_steady and all(map(is_pure, others)),
        frozenset(read),
        frozenset(number for number, x in enumerate(outputs) if x.slot in fixed),
    )


class NetOperator:
    def __init__(self, proto: Any, net: Any = None, position: int = 0) -> None:
        """Check all that needs no blobs."""
        self.proto, self.net = proto, net
        self._place = "" if net is None else f", operator {position} of net {net.name!r}"
        self.inputs: list[Blob] = []
        self.outputs: list[Blob] = []
        self.workspace: Any = None
        #: The numbers of outputs that need not be worked out. They get 0.
        self.unwanted: Sequence[int] = ()
        if proto.type not in schemas():
            text = f"there is no operator {unknown(proto.type)}{self._place}"
            raise NetError(f"{text}; {WHAT_IS_MISSING}")
        self.schema = schemas()[proto.type]
        self.device_option = device = caffe2_pb2.DeviceOption()
        for owner in [proto] if net is None else [net, proto]:
            device.MergeFrom(owner.device_option)
        #: Once it is bound, the GPU that it runs on, if any.
        self.device: Any = None
        self._key: Hashable = ()
        #: Those of its last trace for the CPU.
        self.traits = Traits()
        with self.explaining():
            self.schema.check_arity(proto)
            self.keywords = self.schema.keywords(proto, OperatorContext(proto, device))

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

    def _check_tensors(self, inputs: Sequence[Any]) -> None:
        for number, given in enumerate(inputs):
            if not isinstance(given, np.ndarray | Spec | DeviceArray):
                raise BadType(f"{self.schema.inputs.name(number)} must be a tensor")

    def applied(self, values: Sequence[Value]) -> list[Value]:
        results = self.schema.definition(*values, **self.keywords)
        outputs = [results] if isinstance(results, Value) else list(results or ())
        if len(outputs) < (wanted := len(self.proto.output)):
            raise BadValue(f"it has {wanted} outputs, but with these inputs gives {len(outputs)}")
        return outputs[:wanted]

    def trace(self, inputs: Sequence[Any]) -> tuple[Tracer, list[Value]]:
        """Apply the definition to arrays, or to specs."""
        self._check_tensors(inputs)
        with using(Tracer(EVALUATOR)) as tracer:
            values = [
                tracer.input(x.shape, x.dtype, None if type(x) is Spec else partial(on_host, x))
                for x in inputs
            ]
            return tracer, self.applied(values)

    def bind(self, workspace: Any, is_brief: bool = False) -> Callable[[], None]:
        """The function that runs it. Its inputs must exist, and its outputs are made.

        One that `is_brief` runs once, so takes its graphs from equal operators that ran before.
        """
        self.workspace, self.device = workspace, devices.device_for(self.device_option)
        self.inputs = [workspace.blob(name) for name in self.proto.input]
        self.outputs = [workspace.create_blob(name) for name in self.proto.output]
        if self.schema.runner is None:
            if is_brief and self.device is None:
                self._compiler, self._key = _SHARED, self._signature()
            else:
                options = BuildOptions(backend=self.device and devices.backend_for(self.device))
                self._compiler = Compiler(EVALUATOR, options, _MOST_GRAPHS, _MOST_GRAPHS)
            return self._run
        with self.explaining():
            run = self.schema.runner(self)

        def run_and_explain() -> None:
            with self.explaining():
                run()

        return run_and_explain

    def _signature(self) -> Hashable:
        """All that a definition goes by. Of the names, it matters only which are the same."""
        proto, blobs = self.proto, [*self.inputs, *self.outputs]
        if sum(each.ByteSize() for each in proto.arg) > _MOST_SHARED_BYTES:
            return None
        arguments = [each.SerializePartialToString() for each in proto.arg]
        return self.schema, proto.engine, tuple(arguments), tuple(map(blobs.index, blobs))

    def _run(self) -> None:
        arrays = [blob.value for blob in self.inputs]
        try:
            if self.device is not None:
                results = self._run_on_device(arrays)
            else:
                try:
                    request = Request(arrays).describe(arrays)
                except AttributeError:
                    self._check_tensors(arrays)
                    request = Request(arrays := [*map(on_host, arrays)]).describe(arrays)
                results = self._compiler.call(self._key, request, self._define)
        except _REFUSALS as cause:
            raise self.error(cause) from _origin(cause)
        for blob, result in zip(self.outputs, results, strict=True):
            if blob.is_shared:
                blob.store(result)
            else:
                blob.value = result
                blob.writes += 1

    def _run_on_device(self, arrays: list[Any]) -> list[Any]:
        from demitasse.cuda.runner import request_of

        self._check_tensors(arrays)
        # What a run notes of an array's values must not outlive it.
        arrays = [DeviceArray(x.tensor, x.dtype) if type(x) is DeviceArray else x for x in arrays]
        results = self._compiler.call((), request_of(arrays), self._define)
        sides = devices.kept_on_the_cpu(self.schema.outputs, len(results))
        places = [None if number in sides else self.device for number in range(len(results))]
        return [*map(devices.moved, results, places)]

    def _define(self, values: list[Any], *_: Any) -> list[Value]:
        for number, value in enumerate(values):
            if value is None:  # An empty blob, which a definition would take for an absent input.
                raise BadType(f"{self.schema.inputs.name(number)} must be a tensor")
        outputs, tracer = self.applied(values), ir.tracer()
        if self.device is None:
            self.traits = _traits(tracer, outputs)
        for number in self.unwanted:
            outputs[number] = ir.constant(0)
        # An output may keep the memory of the input that it replaces. The first slots are those.
        tracer.graph.aliases = {
            number
            for number, (value, blob) in enumerate(zip(outputs, self.outputs, strict=True))
            if self.inputs[value.slot : value.slot + 1] == [blob]
        }
        if self._compiler is _SHARED and any(_draws(x.primitive) for x in tracer.graph.nodes):
            tracer.is_reusable = False
        if self.device is not None and self.needs_the_cpu(tracer.graph, outputs):
            devices.warn_of_operator(self.proto.type)
        return outputs

    def needs_the_cpu(self, graph: Graph, outputs: Sequence[Value]) -> bool:
        """Whether the CPU would do any of the work of a trace that is for a GPU."""
        sides = devices.kept_on_the_cpu(self.schema.outputs, len(outputs))
        wanted = [value for number, value in enumerate(outputs) if number not in sides]
        counters = devices.kept_on_the_cpu(self.schema.inputs, len(self.proto.input))
        return needs_the_cpu(graph, wanted, counters)
