"""The stock methods that we know the meaning of."""

from __future__ import annotations

from typing import Any, NamedTuple


class Message(NamedTuple):
    """A `message` that gathers one argument of `propagate`, and perhaps scales it by another."""

    weights: str | None = None
    needs_weights: bool = False
    #: Rows are `[heads, features]`, and there is a weight for each head.
    has_heads: bool = False
    rows: str = "x"
    #: An argument that changes the meaning, unless it is None.
    unless: str | None = None


_KINDS = {
    Message(): "MessagePassing GINConv MFConv SAGEConv SignedConv",
    Message("edge_weight"): "APPNP GatedGraphConv GCN2Conv GCNConv GraphConv LabelPropagation "
    "LGConv MixHopConv SimpleConv TAGConv WLConvContinuous",
    Message("edge_weight", True): "ARMAConv ClusterGCNConv PANConv PDNConv SGConv SSGConv",
    Message("norm", True): "ChebConv",
    Message("alpha", True, has_heads=True): "GATConv GATv2Conv",
    Message("edge_weight", rows="weight"): "SparseLinear",
    Message(unless="edge_type_ptr"): "RGCNConv",
}
MESSAGES = {f"{name}.message": kind for kind, names in _KINDS.items() for name in names.split()}
REDUCERS = {f"{name.title()}Aggregation.forward": name for name in ("sum", "mean", "max", "min")}


def stock_name(method: Any) -> str:
    """Its qualified name if PyG defined it. A wrapper may copy that name, but not the globals."""
    function = getattr(method, "__func__", method)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function.__qualname__ if home.startswith("torch_geometric.nn.") else ""
