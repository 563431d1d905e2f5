"""Self loops and GCN's weights, which layers work out again at every call. We remember PyG's."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from demitasse.torch import devices, state
from demitasse.torch.pyg import inputs
from demitasse.torch.pyg.graphs import graph_of


def _remembered(work: Callable[[], Any], key: Hashable, edge_index: Tensor, weights: Any) -> Any:
    """`work` gives new edges and weights. The caller may change them, so it gets copies."""
    graph = graph_of(edge_index)
    given = weights if weights is None else devices.view(weights, "edge_weight").tobytes()
    known = graph.notes.get(key)
    if known is not None and known[0] == given:
        _, edges, values = known
        return edge_index if edges is None else edges.clone(), _copy(values)
    edges, values = work()
    if edges.numel():
        kept = None if edges is edge_index else graph_of(edges, graph).edge_index
        graph.note(key, (given, kept, _copy(values)))
    return edges, values


def _copy(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.clone()


def gcn_norm(
    theirs: Any,
    edge_index: Any,
    edge_weight: Any,
    num_nodes: Any,
    improved: Any,
    add_self_loops: Any,
    flow: Any,
    dtype: Any,
) -> Any:
    if not (inputs.are_edges(edge_index) and (num_nodes is None or type(num_nodes) is int)):
        return NotImplemented
    kind: Any = torch.get_default_dtype()
    if edge_weight is not None:
        if not state.is_eager([edge_weight]) or edge_weight.requires_grad:
            return NotImplemented
        if edge_weight.dtype not in inputs.FLOATS:
            return NotImplemented
        kind = edge_weight.dtype, edge_weight.shape
    options = num_nodes, bool(improved), bool(add_self_loops), flow, dtype
    key = theirs, kind, options
    return _remembered(
        lambda: theirs(edge_index, edge_weight, *options), key, edge_index, edge_weight
    )


def remove_self_loops(theirs: Any, edge_index: Any, edge_attr: Any) -> Any:
    if edge_attr is None and inputs.are_edges(edge_index):
        return _remembered(lambda: theirs(edge_index), theirs, edge_index, None)
    return NotImplemented


def add_self_loops(
    theirs: Any, edge_index: Any, edge_attr: Any, fill_value: Any, num_nodes: Any
) -> Any:
    """This saves little time, but makes the result last as long as the graph that it is from."""
    if edge_attr is None and type(num_nodes) is int and inputs.are_edges(edge_index):
        key = theirs, num_nodes
        return _remembered(lambda: theirs(edge_index, num_nodes=num_nodes), key, edge_index, None)
    return NotImplemented
