"""The graph and the net that both contenders work on."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.bindings import EDGES, SHUFFLED

HEADS, FEATURES, CLASSES = 8, 64, 16


class Graph(NamedTuple):
    nodes: int
    sources: Tensor
    targets: Tensor
    #: Where each node's edges start, if they are sorted by target.
    offsets: Tensor


def power_law(nodes, edges=EDGES, shuffled=False):
    """Degrees in and out both have a Pareto tail, and every node has an edge from itself."""
    rng = np.random.default_rng(0)

    def ends():
        shares = rng.pareto(1.2, nodes) + 1
        return np.r_[np.arange(nodes), rng.choice(nodes, edges - nodes, p=shares / shares.sum())]

    sources, targets = ends(), ends()
    order = rng.permutation(edges) if shuffled else np.lexsort([sources, targets])
    offsets = np.r_[0, np.bincount(targets, minlength=nodes).cumsum()]
    return Graph(nodes, *map(torch.tensor, (sources[order], targets[order], offsets)))


def graph_of(case):
    return power_law(case.nodes, shuffled=case.group == SHUFFLED)


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_backward(forwards, leaves, rows):
    """Ways for the harness, from functions of `leaves` that give so many rows."""
    grad = normal(rows, leaves[0].shape[1], seed=9)
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def run(forward, repeat):
        out = forward(*leaves)
        return out, *torch.autograd.grad(out, leaves, grad)

    return {name: functools.partial(run, forward) for name, forward in forwards.items()}


class Attention(torch.nn.Module):
    """A graph attention layer. `attend(rows, from_source, from_target)` does the sparse part."""

    def __init__(self, attend, inputs, heads, width):
        super().__init__()
        self.attend, self.heads = attend, heads
        self.rows = torch.nn.Linear(inputs, heads * width, bias=False)
        self.scores = torch.nn.Linear(inputs, 2 * heads, bias=False)

    def forward(self, x):
        rows = self.rows(x).unflatten(1, (self.heads, -1))
        from_source, from_target = (half.contiguous() for half in self.scores(x).chunk(2, 1))
        return self.attend(rows, from_source, from_target).flatten(1)


def training_step(attend, nodes, width):
    """A function that takes one step of Adam, and gives the logits from before it."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        Attention(attend, FEATURES, HEADS, width // HEADS),
        torch.nn.ELU(),
        Attention(attend, width, 1, CLASSES),
    )
    optimizer = torch.optim.Adam(net.parameters())
    x, labels = torch.randn(nodes, FEATURES), torch.randint(CLASSES, (nodes,))

    def step(repeat):
        optimizer.zero_grad()
        logits = net(x)
        functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        return (logits,)

    return step
