"""`caffe2.python.net_drawer`: nets and plans as Graphviz drawings. It needs the package pydot."""

from __future__ import annotations

import base64
import importlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from demitasse.caffe2.runtime.errors import log

OP_STYLE = {"shape": "box", "color": "#0F9D58", "style": "filled", "fontcolor": "#FFFFFF"}
BLOB_STYLE = {"shape": "octagon"}
#: One clear pixel.
_BLANK_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAAC0lEQVR4nGNgAAIAAAUAAXpeqz8AAAAASUVORK5CYII="
)


def _pydot() -> Any:
    return importlib.import_module("pydot")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _proto(given: Any) -> Any:
    return given.Proto() if hasattr(given, "Proto") else given


def _operators(operators_or_net: Any) -> Sequence[Any]:
    return list(getattr(net := _proto(operators_or_net), "op", net))


def _empty_graph(subject: Any, name: str | None, rankdir: str) -> Any:
    title = name or getattr(_proto(subject), "name", "") or "unnamed"
    return _pydot().Dot(_quoted(title), rankdir=rankdir)


def _title(op: Any) -> str:
    return f"{op.name}/{op.type}" if op.name else str(op.type)


def GetOpNodeProducer(append_output: bool, **kwargs: Any) -> Callable[[Any, int], Any]:
    """What makes the node of an operator, with these attributes and perhaps its outputs' names."""

    def produce(op: Any, op_id: int) -> Any:
        lines = [f"{_title(op)} (op#{op_id})", *(op.output if append_output else ())]
        return _pydot().Node(_quoted("\n".join(lines)), **kwargs)

    return produce


def GetBlobNodeProducer(**kwargs: Any) -> Callable[..., Any]:
    return lambda node_name, label: _pydot().Node(node_name, label=label, **kwargs)


def _flow(ops: Sequence[Any]) -> tuple[list[int | str], list[tuple[int, int]]]:
    """The nodes, each an operator's number or the name of one version of a blob; and the edges."""
    nodes: list[int | str] = []
    edges, latest = [], dict[str, int]()
    for number, op in enumerate(ops):
        box = len(nodes)
        nodes.append(number)
        for name in op.input:
            if name not in latest:
                latest[name] = len(nodes)
                nodes.append(name)
            edges.append((latest[name], box))
        for name in op.output:
            latest[name] = len(nodes)
            nodes.append(name)
            edges.append((box, latest[name]))
    return nodes, edges


def _filled(graph: Any, nodes: Sequence[Any], edges: Sequence[tuple[int, int]]) -> Any:
    for node in nodes:
        graph.add_node(node)
    for source, target in edges:
        graph.add_edge(_pydot().Edge(nodes[source], nodes[target]))
    return graph


def GetPydotGraph(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    op_node_producer: Any = None,
    blob_node_producer: Any = None,
) -> Any:
    """A node for each operator, and one for each version of each blob."""
    box = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    blob = blob_node_producer or GetBlobNodeProducer(**BLOB_STYLE)
    nodes, edges = _flow(ops := _operators(operators_or_net))
    drawn = [
        box(ops[each], each) if isinstance(each, int) else blob(f"blob{n}", label=_quoted(each))
        for n, each in enumerate(nodes)
    ]
    return _filled(_empty_graph(operators_or_net, name, rankdir), drawn, edges)


def GetPydotGraphMinimal(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
    op_node_producer: Any = None,
) -> Any:
    """Only the operators. `minimal_dependency` leaves out each edge that a longer path implies."""
    box, ops = (
        op_node_producer or GetOpNodeProducer(False, **OP_STYLE),
        _operators(operators_or_net),
    )
    writers, ancestors, edges = dict[str, int](), list[set[int]](), []
    for number, op in enumerate(ops):
        parents = {writers[each] for each in op.input if each in writers}
        remote = set[int]().union(*(ancestors[parent] for parent in parents))
        edges += [(x, number) for x in sorted(parents - remote if minimal_dependency else parents)]
        ancestors.append(parents | remote)
        writers.update(dict.fromkeys(op.output, number))
    drawn = [box(op, number) for number, op in enumerate(ops)]
    return _filled(_empty_graph(operators_or_net, name, rankdir), drawn, edges)


def GetGraphInJson(operators_or_net: Any, output_filepath: Any) -> None:
    """Write the nodes and edges of `GetPydotGraph`. It needs no pydot."""
    nodes, edges = _flow(ops := _operators(operators_or_net))
    described = [
        {"id": n, "label": _title(ops[each]), "op_id": each, "type": "op"}
        if isinstance(each, int)
        else {"id": n, "label": each, "type": "blob"}
        for n, each in enumerate(nodes)
    ]
    whole = {"nodes": described, "edges": [{"source": a, "target": b} for a, b in edges]}
    Path(output_filepath).write_text(json.dumps(whole), encoding="utf-8")


def GetOperatorMapForPlan(plan_def: Any) -> dict[str, Any]:
    plan = _proto(plan_def)
    return {
        f"{plan.name}_{net.name if net.HasField('name') else f'network_{number}'}": net.op
        for number, net in enumerate(plan.network)
    }


def GetPlanGraph(plan_def: Any, name: str | None = None, rankdir: str = "TB") -> Any:
    """Arrows join what runs in turn, and dashed lines lead from a step to what it starts."""
    pydot, graph = _pydot(), _empty_graph(plan_def, name, rankdir)
    keys: list[str] = []

    def draw(parts: Sequence[Any], parent: str | None, at_once: bool) -> None:
        before = None
        for part in parts:
            keys.append(key := f"part{len(keys)}")
            is_net = isinstance(part, str)
            style = {} if is_net else OP_STYLE
            graph.add_node(
                pydot.Node(key, label=_quoted(part if is_net else _about(part)), **style)
            )
            if before and not at_once:
                graph.add_edge(pydot.Edge(before, key))
            elif parent:
                graph.add_edge(pydot.Edge(parent, key, style="dashed"))
            if not is_net:
                draw([*part.network, *part.substep], key, part.concurrent_substeps)
            before = key

    draw(_proto(plan_def).execution_step, None, False)
    return graph


def _about(step: Any) -> str:
    facts = {
        step.name: step.name,
        f"{step.num_iter} times": step.HasField("num_iter"),
        f"until {step.should_stop_blob}": step.should_stop_blob,
        "at once": step.concurrent_substeps,
        "only once": step.only_once,
    }
    return "\n".join(text for text, holds in facts.items() if holds)


def GetGraphPngSafe(func: Callable[..., Any], *args: Any, **kwargs: Any) -> bytes:
    """The PNG of the graph that `func` gives. If that fails, it is logged and the PNG is blank."""
    try:
        return bytes(func(*args, **kwargs).create_png())
    except Exception as error:
        log.error("the graph cannot be drawn: %s", error)
        return base64.b64decode(_BLANK_PNG)
