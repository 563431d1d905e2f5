"""`caffe2.python.net_drawer`: nets as Graphviz drawings. It needs the package pydot."""

from __future__ import annotations

import importlib
import json
from typing import Any


def GetPydotGraph(operators_or_net: Any, name: str | None = None, rankdir: str = "LR") -> Any:
    """A box for each operator, and an ellipse for each version of each blob."""
    pydot = importlib.import_module("pydot")
    net = operators_or_net.Proto() if hasattr(operators_or_net, "Proto") else operators_or_net
    graph = pydot.Dot(_quoted(name or getattr(net, "name", "net")), rankdir=rankdir)
    versions: dict[str, str] = {}

    def node(label: str, **style: str) -> str:
        graph.add_node(
            pydot.NetOperator(key := f"n{len(graph.get_nodes())}", label=_quoted(label), **style)
        )
        return key

    for number, op in enumerate(getattr(net, "op", net)):
        box = node(f"{op.type} (op#{number})", shape="box")
        for blob in op.input:
            versions[blob] = versions.get(blob) or node(blob)
            graph.add_edge(pydot.Edge(versions[blob], box))
        for blob in op.output:
            versions[blob] = node(blob)
            graph.add_edge(pydot.Edge(box, versions[blob]))
    return graph


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
