"""Caffe2 nets as graphs: which blobs are inputs, weights and outputs, and what each node does."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.runtime import branches, nodes, recurrence, subnets
from demitasse.caffe2.runtime.schema import schemas
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.errors import BadType, BadValue
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.interpreter import using
from demitasse.ir.limits import MOST_NESTING
from demitasse.ir.source import SourceGraph, SourceNode, blaming, culprit_of, listing, needed, trace
from demitasse.ir.tracer import Tracer, Unknown
from demitasse.ir.values import Value
from demitasse.runtime.evaluator import EVALUATOR

#: Operators whose inputs after the first are learnt.
_LAYERS = ("Conv", "FC", "LC", "SpatialBN", "InstanceNorm", "PRelu", "ElementwiseLinear")
#: Those whose first input is a table.
_LOOKUPS = ("Gather", "SparseLengths", "SparseSortedSegment", "SparseUnsortedSegment")
#: Those whose later outputs count as much as the first.
_OF_PEERS = ("Split", "If", "While", "Do")


def operators_in(net: Any, depth: int = 0) -> Iterator[Any]:
    """With those of the nets that they hold."""
    if depth > MOST_NESTING:
        raise BadValue(f"nets are nested deeper than the limit of {MOST_NESTING}")
    for op in net.op:
        yield op
        for each in _nets_of(op):
            yield from operators_in(each, depth + 1)


def _nets_of(op: Any) -> list[Any]:
    names = ("step_net", "backward_step_net") if op.type[:16] == "RecurrentNetwork" else ()
    texts = [each for each in op.arg if each.name in names and each.HasField("s")]
    return [*subnets.held_nets(op), *(recurrence.net_from(x.s, x.name) for x in texts)]


def touches_files(op: Any) -> bool:
    prints = op.type in ("Print", "Summarize") and any(x.name == "to_file" and x.i for x in op.arg)
    return prints or op.type in ("Save", "Load", "Checkpoint", "CreateDB", "DBExists")


def _is_layer(kind: str) -> bool:
    return kind.startswith(_LAYERS) and "Gradient" not in kind


def learnt_in(net: Any) -> set[str]:
    """The weights of layers, those in bodies too."""
    found = {name for op in net.op if _is_layer(op.type) for name in op.input[1:]}
    for op in filter(subnets.is_control, net.op):
        inner = {name for body in subnets.bodies(op).values() for name in learnt_in(body)}
        outer = subnets.bindings(op) if op.type == "Do" else {name: name for name in inner}
        found.update(outer[name] for name in inner.intersection(outer))
    return found


def _lookups(net: Any) -> Iterator[tuple[str, list[str]]]:
    """Each table whose rows are looked up, and the blobs that say which: ids, lengths and so on."""
    for op in net.op:
        is_by_row = not any(each.name == "axis" and each.i for each in op.arg)
        ids = op.input[1 + ("Positional" in op.type) :]
        if op.type.startswith(_LOOKUPS) and "Gradient" not in op.type and is_by_row and ids:
            yield op.input[0], ids


def _define(node: nodes.NetOperator, *inputs: Any) -> Sequence[Any]:
    proto = node.proto
    if not all(isinstance(x, Value) for x in inputs):
        raise BadType("its inputs must be tensors")
    if proto.type.startswith(("Conv", "FC")) and inputs[0].dtype != inputs[1].dtype:
        raise BadType(f"{proto.input[0]!r} must have the dtype of the weights, {inputs[1].dtype}")
    if node.schema.runner is None or proto.type == "Alias":
        try:
            results = node.schema.definition(*inputs, **node.keywords)
        except Unknown:
            pass
        else:
            return [results] if isinstance(results, Value) else list(results or ())
    # It works on blobs, or in place. A recurrent net's last output is its scratch.
    names = proto.output[: -1 if proto.type == "RecurrentNetwork" else None]
    results = ir.foreign(partial(_run_alone, proto, names), inputs)
    return [*results, *[None] * (len(proto.output) - len(names))]


def _run_alone(proto: Any, names: Sequence[str], *arrays: NumPyArray) -> list[NumPyArray]:
    workspace = Workspace()
    for name, array in zip(proto.input, arrays, strict=True):
        workspace.feed_blob(name, array)
    workspace.run_operator(proto)
    if odd := [name for name in names if not workspace.blob(name).is_tensor()]:
        raise BadType(f"{listing(odd)} must be a tensor")
    return [workspace.fetch_blob(name) for name in names]


def nodes_of(net: Any, held: Collection[str] = ()) -> list[SourceNode]:
    """The blobs that are `held` exist before it runs, as do its external inputs."""
    controls = [op for op in net.op if subnets.is_control(op)]
    if not controls:
        return _nodes(net, (), ())
    results = net.external_output or [x for op in controls for x in subnets.results(op)]
    lowered = _nodes(net, {*held, *net.external_input}, {*results, *subnets.uses_of(net.op).reads})
    inner = [kind for op in controls for kind in subnets.kinds(op)]
    return lowered + [SourceNode(x, "", (), (), None) for x in inner if x not in schemas()]


def _nodes(net: Any, defined: Collection[str], wanted: Collection[str]) -> list[SourceNode]:
    """Of the blobs that a control operator writes, only those that count later leave it."""
    first = dict.fromkeys(defined, -1)
    for position, op in enumerate(net.op):
        if not all(isinstance(text, str) for text in (op.type, op.name, *op.input, *op.output)):
            raise BadValue(f"operator {position} has a name that is not UTF-8")
        for name in [*(uses := subnets.uses(op)).reads, *uses.writes]:
            first.setdefault(name, position)
    live, lowered = set(wanted), []
    for position, op in reversed(list(enumerate(net.op))):
        if op.type == "AppendToTape" or (op.type in subnets.STACKS and live.isdisjoint(op.output)):
            continue
        if subnets.is_control(op):
            before = {name for name, place in first.items() if place < position}
            node = branches.node_of(op, before, live, _nodes)
        else:
            known = op.type in schemas()
            define = partial(_define, nodes.NetOperator(op, net, position)) if known else None
            node = SourceNode(op.type, op.name, tuple(op.input), tuple(op.output), define)
        live.difference_update(node.outputs)
        live.update(node.inputs)
        lowered.append(node)
    return lowered[::-1]


def read_first(lowered: Sequence[SourceNode]) -> list[str]:
    """The blobs that are read before they are written, in order."""
    written, found = set[str](), dict[str, None]()
    for node in lowered:
        found |= dict.fromkeys(name for name in node.inputs if name not in written)
        written.update(node.outputs)
    return list(found)


def written_aliases(lowered: Sequence[SourceNode], outputs: Collection[str]) -> list[str]:
    """The blobs that change through an `Alias` and are then read. A graph has no such thing."""
    groups, changed, found = dict[str, set[str]](), set[str](), []
    for node in lowered:
        found += [name for name in node.inputs if name in changed]
        changed -= set(node.outputs)
        if node.kind == "Alias":
            group = groups.setdefault(node.inputs[0], {node.inputs[0]})
            groups[node.outputs[0]] = group
            group.add(node.outputs[0])
        else:
            changed.update(x for name in node.outputs for x in groups.get(name, ()) if x != name)
    return found + [name for name in outputs if name in changed]


def _checked_nodes(net: Any, held: Collection[str] = ()) -> list[SourceNode]:
    if kinds := {op.type for op in operators_in(net) if touches_files(op)}:
        raise BadValue(
            f"a loaded net may not read or write files, as {listing(sorted(kinds))} would"
        )
    known = [schemas()[op.type] for op in operators_in(net) if op.type in schemas()]
    if kinds := {schema.name for schema in known if schema.is_collective}:
        raise BadValue(f"a loaded net may not use MPI, as {listing(sorted(kinds))} would")
    if any(schema.name in ("Python", "PythonGradient") for schema in known):
        raise BadValue("a loaded net may not run Python functions, as 'Python' would")
    if any(schema.name == "CreateBlobsQueue" for schema in known):
        raise BadValue("a loaded net may not have a queue, for which it could wait without end")
    plain = [op for op in operators_in(net) if not subnets.is_control(op)]
    inner = [each for op in plain for held in _nets_of(op) for each in operators_in(held)]
    if any(op.type == "While" for op in inner):
        raise BadValue("a loaded net may not have a While in a step net, where nothing limits it")
    if kinds := {op.type for op in operators_in(net) if "" in op.input}:
        raise BadValue(f"an input of {listing(sorted(kinds))} has no name")
    return nodes_of(net, held)


def lower(net: Any, source: str, init: Any, init_source: str) -> SourceGraph:
    """The graph of a predict net, with the weights that any init net makes."""
    with blaming(lambda: source):
        made = [] if init is None else [name for op in init.op for name in op.output]
        lowered = _checked_nodes(net, made)
        outputs = _outputs(net, lowered)
        if shared := written_aliases(lowered, outputs):
            raise BadValue(
                f"{listing(shared)} changes through an Alias, which only a workspace allows"
            )
    with blaming(lambda: init_source):
        fillers = [] if init is None else _checked_nodes(init)
    if missing := [node for node in fillers if node.define is None]:
        return SourceGraph(source, {}, {}, {}, [*missing, *lowered])
    outside = read_first([*lowered, SourceNode("", "", tuple(outputs), (), None)])
    with blaming(lambda: init_source):
        weights = _weights(fillers, outside)
    with blaming(lambda: source):
        # An empty file may be a net with no operators, or a download that failed.
        owes_weights = fillers or (init is not None and not init.ByteSize())
        inputs = _inputs(net, lowered, outside, weights, init_source if owes_weights else None)
    weights = {name: array for name, array in weights.items() if name not in inputs}
    return _graph(net, source, lowered, inputs, weights)


def with_weights(net: Any, source: str, inputs: Collection[str], weights: Any) -> SourceGraph:
    return _graph(net, source, _checked_nodes(net, [*inputs, *weights]), inputs, weights)


def _graph(
    net: Any, source: str, nodes: Sequence[SourceNode], inputs: Collection[str], weights: Any
) -> SourceGraph:
    outputs = dict.fromkeys(_outputs(net, nodes))
    outside = read_first([*nodes, SourceNode("", "", tuple(outputs), (), None)])
    unread = set(net.external_input).difference(outside)
    return SourceGraph(source, dict.fromkeys(inputs), outputs, weights, nodes, unread)


def _outputs(net: Any, lowered: Sequence[SourceNode]) -> list[str]:
    """Unless they are declared, the first outputs that nothing reads."""
    if net.external_output:
        known = {*net.external_input, *(name for node in lowered for name in node.outputs)} - {""}
        if missing := [name for name in net.external_output if name not in known]:
            raise BadValue(f"no operator makes the output {listing(missing)}")
        return list(net.external_output)
    unread: dict[str, None] = {}
    for node in lowered:
        for name in node.inputs if node.outputs else ():
            unread.pop(name, None)
        unread |= dict.fromkeys(node.outputs[: None if node.kind in _OF_PEERS else 1])
    return list(unread)


def _weights(fillers: Sequence[SourceNode], wanted: Collection[str]) -> dict[str, NumPyArray]:
    made = {name for node in fillers for name in node.outputs}
    names = [name for name in wanted if name in made]
    if missing := needed(fillers, names)[1]:
        raise BadValue(f"an init net takes no inputs, but it reads {listing(sorted(missing))}")
    weights = {}
    with using(Tracer(EVALUATOR)) as tracer:
        values = trace(SourceGraph("", {}, {}, {}, fillers), {}, names)
        for name, value in zip(names, values, strict=True):
            maker = tracer.makers.get(value.slot)
            with blaming(partial(culprit_of, maker.origin if maker else ())):
                weights[name] = np.asarray(tracer.read(value), order="C")
    return weights


def _inputs(
    net: Any,
    lowered: Sequence[SourceNode],
    outside: Sequence[str],
    weights: Mapping[str, NumPyArray],
    init_source: str | None,
) -> list[str]:
    """Those that the init net leaves out, or fills only with a dummy or a sample."""
    learnt = learnt_in(net)
    written = {name for node in lowered for name in node.outputs}
    absent = [name for name in outside if name not in weights]
    in_place = {name for node in lowered for name in node.inputs if name in node.outputs}
    if looped := [x for x in absent if x in written - in_place and x not in net.external_input]:
        raise BadValue(f"it has a cycle: {listing(looped)} is read before it is written")
    if init_source and (missing := [name for name in absent if name in learnt]):
        raise BadValue(f"the weight {listing(missing)} is missing from {init_source}")

    # A loop's counter starts from a zero that is no dummy.
    counters = {name for op in net.op if op.type == "While" for name in subnets.uses(op).writes}
    counters.difference_update(net.external_input[:1])
    leading = {node.inputs[0] for node in lowered if node.inputs} - counters

    def is_dummy(name: str) -> bool:
        array = weights[name]
        is_blank = array.size <= 1 and not np.count_nonzero(array)
        return is_blank and (name in leading or array.shape == (1, 1))

    found = [x for x in outside if x in absent or (x not in learnt and is_dummy(x))]
    lookups = [x for x in _lookups(net) if x[0] in weights and x[0] not in found]
    learnt |= {table for table, _ in lookups}
    # Caffe2 lists the inputs first.
    first = list(takewhile(lambda name: name not in learnt, net.external_input))
    free = [name for name in outside if name not in learnt]
    guess = [x for x in first[:1] if x in free] or [x for x in free if x in leading][:1]
    samples = []
    for _, ids in lookups:
        # The ids of a `Gather` may be constants too, such as positions.
        is_asked = len(ids) > 1 or ids[0] in first or not (found or first)
        samples += ids if is_asked and weights.keys() >= set(ids) else []
    if samples and not first:
        guess = [
            name for x in lowered if _is_layer(x.kind) for name in x.inputs[:1] if name in free
        ]
    found = (found or guess) + samples
    return [name for name in dict.fromkeys([*net.external_input, *found]) if name in found]
