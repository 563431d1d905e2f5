"""Models of stock layers, as their users write them."""

import torch
from torch_geometric import nn

from benchmarks.graphs.batches import CLASSES, FEATURES

WIDTH = 64


class NodeClassifier(torch.nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x, edges):
        return self.second(self.first(x, edges).relu(), edges)


class GIN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        widths = FEATURES, WIDTH, WIDTH, WIDTH
        self.layers = torch.nn.ModuleList(nn.GINConv(nn.MLP([n, WIDTH, WIDTH])) for n in widths)
        self.head = torch.nn.Linear(WIDTH, CLASSES)

    def forward(self, x, edges, owners, molecules):
        for layer in self.layers:
            x = layer(x, edges).relu()
        return self.head(nn.global_add_pool(x, owners, molecules))


def _plain(layer, width=WIDTH, **options):
    return NodeClassifier(layer(FEATURES, width, **options), layer(width, CLASSES, **options))


def _with_heads(layer, heads):
    return NodeClassifier(layer(FEATURES, WIDTH // heads, heads), layer(WIDTH, CLASSES))


MODELS = {
    "GCN": lambda: _plain(nn.GCNConv),
    "cached GCN": lambda: _plain(nn.GCNConv, cached=True),
    "GAT": lambda: _with_heads(nn.GATConv, 8),
    "TransformerConv": lambda: _with_heads(nn.TransformerConv, 4),
    "ResGatedGraphConv": lambda: _plain(nn.ResGatedGraphConv),
    "GraphSAGE": lambda: _plain(nn.SAGEConv, 2 * WIDTH),
    "GIN": GIN,
}
