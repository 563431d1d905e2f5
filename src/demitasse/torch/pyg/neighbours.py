"""What each node gets from its neighbours, with no tensor of edges by features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from demitasse.torch.pyg import programs, recording
from demitasse.torch.pyg.graphs import Graph, SortedEdges, graph_of
from demitasse.torch.pyg.groups import Reduction, along, mean_of

_FEW_EDGES = 4096


class Flow(NamedTuple):
    """A direction through a graph."""

    graph: Graph
    #: The row of `edge_index` that holds the targets.
    end: int
    sources: int
    targets: int

    def edges(self) -> SortedEdges:
        return self.graph.sorted_by(self.end, self.targets)

    def reversed(self) -> Flow:
        return Flow(self.graph, 1 - self.end, self.targets, self.sources)

    def ends(self) -> tuple[Tensor, Tensor]:
        """Copies, which autograd can keep even if the graph was first seen in inference mode."""
        return self.graph.ends[1 - self.end].clone(), self.graph.ends[self.end].clone()


class _Sum(NamedTuple):
    flow: Flow

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        edges = self.flow.edges()
        if weights is None:
            return programs.sum_neighbours(x, edges.offsets, edges.others)[0]
        return programs.sum_neighbours(x, edges.offsets, edges.others, weights, edges.order)[0]

    def backward(
        self, grad: Tensor, wanted: Sequence[bool], x: Any, weights: Tensor | None = None
    ) -> Sequence[Any]:
        of_x = _Sum(self.flow.reversed()).forward(grad, weights) if wanted[0] else None
        if weights is None:
            return [of_x]
        if not wanted[1]:
            return of_x, None
        edges = self.flow.edges()
        found = programs.weights_grad(grad, x, edges.offsets, edges.others, weights, edges.places)
        return of_x, *found

    def plain(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return _plain_sum(x, weights, *self.flow.ends(), self.flow.targets)


class _UnsortedSum(NamedTuple):
    """For a small graph, where looking it up would take longer than to sort it at each call."""

    end: int
    sources: int
    targets: int

    def forward(self, *tensors: Tensor) -> Tensor:
        return programs.sum_unsorted(*tensors, end=self.end, count=self.targets)[0]

    def backward(
        self, grad: Tensor, wanted: Sequence[bool], x: Any, *rest: Tensor
    ) -> Sequence[Any]:
        (of_x,) = programs.sum_unsorted(grad, *rest, end=1 - self.end, count=self.sources)
        return of_x, *[None] * len(rest)

    def plain(self, x: Tensor, edge_index: Tensor, weights: Tensor | None = None) -> Tensor:
        return _plain_sum(x, weights, edge_index[1 - self.end], edge_index[self.end], self.targets)


def _plain_sum(x: Tensor, weights: Any, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    rows = x.index_select(0, sources)
    return Reduction("sum", count, 0).plain(rows if weights is None else rows * weights, targets)


class _Extreme(NamedTuple):
    flow: Flow
    reduce: str

    def forward(self, x: Tensor) -> Tensor:
        edges = self.flow.edges()
        return programs.extreme_neighbours(x, edges.offsets, edges.others, reduce=self.reduce)[0]

    def backward(self, grad: Tensor, wanted: Sequence[bool], x: Tensor) -> Sequence[Any]:
        edges = self.flow.edges()
        walk = edges.offsets, edges.others
        return programs.extreme_neighbours_grad(grad, x, *walk, reduce=self.reduce)

    def plain(self, x: Tensor) -> Tensor:
        sources, targets = self.flow.ends()
        rows = x.index_select(0, sources)
        return Reduction(self.reduce, self.flow.targets, 0).plain(rows, targets)


def reduce_neighbours(
    x: Tensor, edge_index: Tensor, weights: Tensor | None, reduce: str, end: int, count: int
) -> Tensor:
    """Into `count` nodes, which row `end` of `edge_index` names.

    `weights` have the rank of `x`, and go with a sum or a mean, which divides by the degree.
    """
    is_small = edge_index.shape[1] <= _FEW_EDGES and reduce in ("sum", "mean")
    if is_small and (weights is None or not weights.requires_grad):
        tensors = (x, edge_index) if weights is None else (x, edge_index, weights)
        total = recording.run(_UnsortedSum(end, x.shape[0], count), *tensors, keeps_first=False)
        return total if reduce == "sum" else mean_of(total, edge_index[end], 0)
    flow = Flow(graph_of(edge_index), end, x.shape[0], count)
    if reduce in ("max", "min"):
        return recording.run(_Extreme(flow, reduce), recording.private(x) if x.requires_grad else x)
    if weights is None:
        total = recording.run(_Sum(flow), x, keeps_first=False)
    elif weights.requires_grad:
        kept = weights if x.requires_grad else recording.private(weights)
        total = recording.run(_Sum(flow), recording.private(x), kept)
    else:
        total = recording.run(_Sum(flow), x, weights, keeps_first=False)
    return total if reduce == "sum" else total / along(flow.edges().divisors, 0, x.ndim).to(x.dtype)


class Attention(NamedTuple):
    """GAT's weights, from the scores of sources, of targets and perhaps of edges."""

    flow: Flow
    slope: float

    def _walk(self) -> tuple[Tensor, ...]:
        edges = self.flow.edges()
        return edges.offsets, edges.order, edges.others, edges.owners, edges.places

    def forward(self, *scores: Tensor) -> Tensor:
        return programs.attention(*self._walk(), *scores, slope=self.slope)[0]

    def backward(self, grad: Tensor, wanted: Sequence[bool], *scores: Tensor) -> Sequence[Any]:
        return programs.attention_grads(grad, *self._walk(), *scores, slope=self.slope)

    def plain(self, of_sources: Tensor, of_targets: Tensor, *of_edges: Tensor) -> Tensor:
        (sources, targets), count = self.flow.ends(), self.flow.targets
        scores = sum(of_edges, of_sources[sources] + of_targets[targets])
        scores = torch.nn.functional.leaky_relu(scores, self.slope)
        powers = (
            scores - Reduction("max", count, 0).plain(scores.detach(), targets)[targets]
        ).exp()
        return powers / Reduction("sum", count, 0).plain(powers, targets)[targets]
