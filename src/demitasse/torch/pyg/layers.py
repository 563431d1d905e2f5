"""In place of the `propagate` and `edge_updater` that PyG generates for each class of layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from demitasse.errors import Error
from demitasse.torch import state
from demitasse.torch.pyg import inputs, recording
from demitasse.torch.pyg.diversions import parameters
from demitasse.torch.pyg.graphs import graph_of
from demitasse.torch.pyg.messages import MESSAGES, REDUCERS, Message, stock_name
from demitasse.torch.pyg.neighbours import Attention, Flow, reduce_neighbours


def propagate(theirs: Any, layer: Any, edge_index: Any, *others: Any) -> Any:
    named = dict(zip(parameters(theirs)[2:], others, strict=True))
    edges = inputs.unwrapped(edge_index)
    message = MESSAGES.get(stock_name(layer.message))
    if message is None or not inputs.are_edges(edges):
        return NotImplemented
    reduce = _reducer(layer)
    if reduce is None or (message.unless and named.get(message.unless) is not None):
        return NotImplemented
    given, weights = named.get(message.rows), named.get(message.weights or "")
    is_extreme = reduce in ("max", "min")
    if is_extreme and weights is not None:
        return NotImplemented
    # Once it is sorted, an EdgeIndex may take other operators, with other rules.
    is_sorted = edges is not edge_index and edge_index.is_sorted
    if is_sorted and (is_extreme or layer.SUPPORTS_FUSED_EDGE_INDEX):
        return NotImplemented
    x = _first(given)
    if not (state.is_eager([x]) and inputs.is_axis(layer.node_dim, x) and x.numel()):
        return NotImplemented
    axis = layer.node_dim % x.ndim
    if weights is not None or message.needs_weights:
        if (weights := _by_edge(weights, message, x, axis, edges.shape[1])) is None:
            return NotImplemented
        if x.dtype is not weights.dtype:
            dtype = torch.promote_types(x.dtype, weights.dtype)
            x, weights = x.to(dtype), weights.to(dtype)
    end, count = _targets(layer, edge_index, given, named["size"])
    if x.dtype not in inputs.FLOATS or not inputs.is_count(count):
        return NotImplemented
    try:
        if axis == 0:
            return reduce_neighbours(x, edges, weights, reduce, end, count)
        result = reduce_neighbours(x.movedim(axis, 0), edges, weights, reduce, end, count)
    except Error:
        return NotImplemented
    return result.movedim(0, axis).contiguous()


def edge_updater(theirs: Any, layer: Any, edge_index: Any, *others: Any) -> Any:
    named = dict(zip(parameters(theirs)[2:], others, strict=True))
    edges, given = inputs.unwrapped(edge_index), named.get("alpha")
    if not (inputs.are_edges(edges) and _is_gat(layer)):
        return NotImplemented
    if type(given) is not tuple or len(given) != 2:
        return NotImplemented
    scores = [x for x in given if x is not None]
    if given[0] is None or not _are_scores(scores):
        return NotImplemented
    end, count = _targets(layer, edge_index, given, named["size"])
    if not inputs.is_count(count) or (given[1] is not None and len(given[1]) != count):
        return NotImplemented
    if given[1] is None:
        scores.append(scores[0].new_zeros(count, scores[0].shape[1]))
    if (features := named.get("edge_attr")) is not None and layer.lin_edge is not None:
        scores.append(_edge_scores(layer, features))
        if len(scores[2]) != edges.shape[1] or not _are_scores(scores[::2]):
            return NotImplemented
    try:
        flow = Flow(graph_of(edges), end, len(scores[0]), count)
        shares = recording.run(Attention(flow, float(layer.negative_slope)), *scores)
    except Error:
        return NotImplemented
    return torch.nn.functional.dropout(shares, layer.dropout, layer.training)


def _first(given: Any) -> Any:
    """PyG gathers from the first of a pair, in either flow."""
    return given[0] if isinstance(given, tuple | list) and len(given) == 2 else given


def _reducer(layer: Any) -> str | None:
    """None unless the layer does nothing with its messages but reduce them, and none is looking."""
    if (
        layer._explain
        or layer._decomposed_layers != 1
        or layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or not _has_stock_gather(layer)
        or stock_name(layer.aggregate) != "MessagePassing.aggregate"
        or stock_name(layer.update) != "MessagePassing.update"
    ):
        return None
    module = layer.aggr_module
    if module is None or not type(module).__module__.startswith("torch_geometric."):
        return None
    return None if state.has_hooks(module) else REDUCERS.get(stock_name(module.forward))


def _by_edge(weights: Any, message: Message, x: Tensor, axis: int, count: int) -> Tensor | None:
    """Weights with the edges first and the rank of `x`, or None if PyG would broadcast them."""
    if not state.is_eager([weights]) or axis != x.ndim - 2 - message.has_heads:
        return None
    if message.has_heads:
        return weights.unsqueeze(-1) if axis == 0 and weights.shape == (count, x.shape[1]) else None
    is_one_each = weights.shape in ((count,), (count, 1))
    return weights.view(count, *[1] * (x.ndim - 1)) if is_one_each else None


def _targets(layer: Any, edge_index: Any, given: Any, size: Any) -> tuple[int, Any]:
    """The row that names them, and their number. PyG's own methods check the sizes."""
    sizes = layer._check_input(edge_index, size)
    end = int(layer.flow == "source_to_target")
    for side, x in enumerate(given) if isinstance(given, tuple | list) else [(1 - end, given)]:
        if isinstance(x, Tensor):
            layer._set_size(sizes, side, x)
    return end, sizes[1 - end] if sizes[end] is None else sizes[end]


def _is_gat(layer: Any) -> bool:
    if layer._edge_update_forward_pre_hooks or layer._edge_update_forward_hooks:
        return False
    is_stock = stock_name(layer.edge_update) == "GATConv.edge_update" and _has_stock_gather(layer)
    return is_stock and layer.node_dim == 0


def _has_stock_gather(layer: Any) -> bool:
    return stock_name(layer._index_select) == "MessagePassing._index_select"


def _are_scores(scores: list[Any]) -> bool:
    if not (state.is_eager(scores) and scores[0].dtype in inputs.FLOATS and scores[0].ndim == 2):
        return False
    kind = scores[0].dtype, scores[0].shape[1:]
    return all((x.dtype, x.shape[1:]) == kind and x.numel() and inputs.is_finite(x) for x in scores)


def _edge_scores(layer: Any, features: Tensor) -> Any:
    rows = layer.lin_edge(features[:, None] if features.ndim == 1 else features)
    return (rows.view(-1, *layer.att_edge.shape[1:]) * layer.att_edge).sum(-1)
