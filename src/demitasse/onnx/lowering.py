"""ONNX models as graphs. The result holds none of the model's messages, so those can be freed."""

from __future__ import annotations

import heapq
import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from demitasse.errors import BadValue, TooLarge
from demitasse.ir.limits import MOST_NESTING, MOST_STEPS
from demitasse.ir.source import SourceGraph, SourceNode, blaming, listing, naming
from demitasse.onnx import operators
from demitasse.onnx.bodies import Closure, NodeCall, Subgraph
from demitasse.onnx.functions import function_body
from demitasse.onnx.registry import Definition, NodeContext, by_function_body
from demitasse.onnx.signatures import Signature, signature_of
from demitasse.onnx.standard import NEWEST_OPSET, AttributeProto, ModelProto
from demitasse.onnx.tensors import (
    TYPE_NAMES,
    TensorReader,
    axes_from,
    container_from,
    readable,
    spec_from,
    text_from,
    type_name,
)

#: The attributes that name one.
_ELEMENT_TYPES = "to", "dtype", "output_dtype", "output_datatype"


def lower(model: Any, source: str, reader: TensorReader | None = None) -> SourceGraph:
    with blaming(lambda: source):
        if not (model.HasField("graph") and model.opset_import):
            raise BadValue("it is cut off or is no ONNX model: it lacks a graph or an opset")
        lowering = _Lowering(model, reader or TensorReader())
        body = lowering.body(model.graph, _Scope(_opsets(model), {}, 0))
        if body.captures:
            missing = listing(body.captures)
            raise BadValue(f"the weight or input {missing} is missing, and no node makes it")
        fed = [each for each in model.graph.input if each.name not in body.weights]
        inputs, containers = {}, {}
        for each in fed:
            with blaming(lambda each=each: f"the input {each.name!r}"):  # type: ignore[misc]
                inputs[each.name], containers[each.name] = spec_from(each), container_from(each)
        outputs = dict(zip(body.outputs, body.declared, strict=True))
        nodes = [*body.nodes, *lowering.lacking]
        ranked = [x for x in (*fed, *model.graph.output) if x.type.tensor_type.HasField("shape")]
        return SourceGraph(source, inputs, outputs, body.weights, nodes)._replace(
            files=lowering.array.files,
            metadata={readable(x.key): readable(x.value) for x in model.metadata_props},
            axes={each.name: axes_from(each) for each in ranked},
            containers={name: each for name, each in containers.items() if any(each)},
            opsets=f"opset {_opsets(model).get('', 'none')}",
        )


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(holder: Any) -> dict[str, int]:
    """Of several versions of one domain, the highest counts."""
    listed = sorted(holder.opset_import, key=lambda each: each.version)
    opsets = {_domain(each.domain): each.version for each in listed}
    if (version := opsets.get("", 0)) > NEWEST_OPSET:
        raise BadValue(f"it uses opset {version}, but this onnx package stops at {NEWEST_OPSET}")
    return opsets


@cache
def _parameters(definition: Definition) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(definition).parameters


def _lacking(
    takes: Mapping[str, inspect.Parameter], inputs: Sequence[str], attributes: Mapping[str, Any]
) -> list[str]:
    """What a node has that its definition cannot do."""
    pairs = zip(takes.values(), inputs, strict=False)
    found = [each.name for each, name in pairs if name and each.annotation == "None"]
    for name, given in attributes.items():
        if (each := takes.get(name)) is None:
            found.append(name)
        elif str(each.annotation).startswith("Literal[") and given.i != each.default:
            found.append(f"{name} {given.i}" if each.default else name)
        elif name in _ELEMENT_TYPES and given.i and type_name(given.i) not in TYPE_NAMES:
            found.append(f"the element type {type_name(given.i)}")
    return found


class _Scope(NamedTuple):
    opsets: Mapping[str, int]
    #: The attributes of the function that it is in.
    arguments: Mapping[str, Any]
    depth: int


class _Lowering:
    def __init__(self, model: Any, reader: TensorReader) -> None:
        self.array, self._count = reader, 0
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        #: Stand-ins for the unsupported nodes within bodies, so that all are listed at once.
        self.lacking: list[SourceNode] = []

    def body(self, graph: Any, scope: _Scope) -> Subgraph:
        weights = {}
        for sparse in graph.sparse_initializer:
            with blaming(lambda x=sparse: f"the weight {x.values.name!r}"):  # type: ignore[misc]
                weights[sparse.values.name] = self.array.dense(sparse)
        for tensor in graph.initializer:
            with blaming(lambda tensor=tensor: f"the weight {tensor.name!r}"):  # type: ignore[misc]
                weights[tensor.name] = self.array(tensor)
        inputs, outputs = [x.name for x in graph.input], [x.name for x in graph.output]
        body = self._connected(graph.node, inputs, outputs, weights, scope)
        return body._replace(declared=list(map(spec_from, graph.output)))

    def _connected(
        self, protos: Any, inputs: list[str], outputs: list[str], weights: Any, scope: _Scope
    ) -> Subgraph:
        if scope.depth > MOST_NESTING:
            raise BadValue(f"graphs are nested deeper than the limit of {MOST_NESTING}")
        nodes, given = [self._node(proto, scope) for proto in protos], {*inputs, *weights}
        if not all(isinstance(name, str) and name for name in (*given, *outputs)):
            raise BadValue("an input, an output or a weight has no name, or one that is not UTF-8")
        if scope.depth:
            self.lacking += [
                SourceNode(x.kind, x.name, (), (), None) for x in nodes if not x.define
            ]
        known = {"", *given, *(name for node in nodes for name in node.outputs)}
        read = [*(name for node in nodes for name in node.inputs), *outputs]
        captures = [name for name in dict.fromkeys(read) if name not in known]
        return Subgraph(inputs, outputs, weights, _in_order(nodes, given), captures, [])

    def _node(self, proto: Any, scope: _Scope) -> SourceNode:
        self._count += 1
        if self._count > MOST_STEPS:
            raise TooLarge(f"it has more than the limit of {MOST_STEPS:,} nodes")
        domain, inputs, outputs = _domain(proto.domain), list(proto.input), list(proto.output)
        texts = domain, proto.op_type, proto.name, *inputs, *outputs
        if not all(isinstance(text, str) for text in texts):
            raise BadValue("a node has a name that is not UTF-8")
        kind = f"{domain}.{proto.op_type}" if domain else proto.op_type
        definition = operators.OPERATORS.get(kind)
        signature = signature_of(kind, scope.opsets.get(domain, 0)) if definition else None
        while len(inputs) > (signature.least_inputs if signature else 0) and not inputs[-1]:
            inputs.pop()
        node = SourceNode(kind, proto.name, tuple(inputs), tuple(outputs), None)
        given = {
            each.name: scope.arguments[each.ref_attr_name] if each.ref_attr_name else each
            for each in proto.attribute
            if not each.ref_attr_name or each.ref_attr_name in scope.arguments
        }
        with blaming(lambda: naming(node)):
            if function := self._functions.get((domain, proto.op_type, proto.overload)):
                return self.inlined(node, function, given, scope)
            if definition is None or signature is None:
                return node
            signature.check_node(len(inputs), len(outputs), given)
            if definition is by_function_body:
                arguments = {
                    n: x.SerializeToString() for n, x in (signature.defaults | given).items()
                }
                return node._replace(define=partial(_expanded, node, signature, arguments))
            takes = _parameters(definition)
            if odd := _lacking(takes, inputs, given):
                return node._replace(kind=f"{kind} with {' and '.join(odd)}")
            given = {name: x for name, x in signature.defaults.items() if name in takes} | given
            attributes = {name: self._attribute(each, scope) for name, each in given.items()}
        if "site" in takes:
            attributes["site"] = NodeContext(signature.version, tuple(map(bool, outputs)))
        bodies = [each for each in attributes.values() if isinstance(each, Subgraph)]
        captures = list(dict.fromkeys(name for body in bodies for name in body.captures))
        call: Any = NodeCall(kind, definition, signature, attributes, captures)
        return node._replace(inputs=(*inputs, *captures), define=call)

    def inlined(self, node: SourceNode, function: Any, given: Any, scope: _Scope) -> SourceNode:
        arguments = {each.name: each for each in function.attribute_proto} | given
        inner = _Scope({**scope.opsets, **_opsets(function)}, arguments, scope.depth + 1)
        body = self._connected(function.node, [*function.input], [*function.output], {}, inner)
        if body.captures:
            raise BadValue(f"its function reads {listing(body.captures)}, which nothing makes")
        return node._replace(define=partial(_call_function, body))

    def _attribute(self, attribute: Any, scope: _Scope) -> Any:
        match attribute.type:
            case AttributeProto.GRAPH:
                return self.body(attribute.g, scope._replace(depth=scope.depth + 1))
            case AttributeProto.TENSOR:
                return self.array(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.array.dense(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return text_from(attribute.s, f"the attribute {attribute.name!r}")
            case AttributeProto.STRINGS:
                return [
                    text_from(x, f"the attribute {attribute.name!r}") for x in attribute.strings
                ]
            case AttributeProto.INTS | AttributeProto.FLOATS:
                return (
                    [*attribute.ints]
                    if attribute.type == AttributeProto.INTS
                    else [*attribute.floats]
                )
        return attribute.i if attribute.type == AttributeProto.INT else attribute.f


def _expanded(
    node: SourceNode, signature: Signature, attributes: Mapping[str, bytes], *inputs: Any
) -> Sequence[Any]:
    """The body that a schema has for an operator can depend on the types of its inputs."""
    signature.check_values(inputs)
    arguments = {name: AttributeProto.FromString(data) for name, data in attributes.items()}
    function = function_body(node, signature.version, arguments, inputs)
    lowering, scope = (
        _Lowering(ModelProto(), TensorReader()),
        _Scope({"": signature.version}, {}, 0),
    )
    define: Any = lowering.inlined(node, function, arguments, scope).define
    return define(*inputs)  # type: ignore[no-any-return]


def _call_function(body: Subgraph, *inputs: Any) -> Sequence[Any]:
    return Closure(body, {})(*inputs, *[None] * (len(body.inputs) - len(inputs)))


def _in_order(nodes: Sequence[SourceNode], given: Collection[str]) -> list[SourceNode]:
    """Each node after those that it reads, and otherwise as in the file."""
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise BadValue(f"{name!r} is made twice, the second time by {naming(node)}")
            makers[name] = number
    waiting = [{makers[name] for name in node.inputs if name in makers} for node in nodes]
    readers = defaultdict(list)
    for number, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(number)
    ready, order = [number for number, sources in enumerate(waiting) if not sources], []
    while ready:
        order.append(nodes[done := heapq.heappop(ready)])
        for number in readers[done]:
            waiting[number].remove(done)
            if not waiting[number]:
                heapq.heappush(ready, number)
    if len(order) < len(nodes):
        # Going back from any node that still waits ends in a cycle.
        number, seen = next(n for n, sources in enumerate(waiting) if sources), set()
        while number not in seen:
            seen.add(number)
            number = min(waiting[number])
        raise BadValue(f"it has a cycle through {naming(nodes[number])}")
    return order
