"""The graphs that were seen lately, each with its sorted edges.

A graph is found by its bytes, which are compared in full with a private copy. Identity would not
do: layers build equal tensors anew, and a version counter misses writes through NumPy or `.data`.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from demitasse.torch import devices
from demitasse.torch.pyg import programs

_MOST_GRAPHS = 64
#: Of those whose tensor is gone. Batches pass through these, and so do edges that a layer builds.
_MOST_ORPHANS = 4
_MOST_NOTES = 16


class SortedEdges:
    """Edges, grouped by the node at one end."""

    def __init__(self, ids: Tensor, others: Tensor, count: int) -> None:
        self.offsets, self.order, self.others = programs.sort_edges(ids, others, count=count)

    @cached_property
    def owners(self) -> Tensor:
        return programs.label_rows(self.offsets)[0]

    @cached_property
    def places(self) -> Tensor:
        """The inverse of `order`."""
        places = torch.empty_like(self.order)
        places[self.order] = torch.arange(len(places), dtype=places.dtype)
        return places

    @cached_property
    def divisors(self) -> Tensor:
        """For a mean."""
        return self.offsets.diff().clamp_(min=1)


class Graph:
    def __init__(self, content: bytearray, dtype: torch.dtype, owner: object) -> None:
        self.content, self.owner = content, weakref.ref(owner)
        self.edge_index = torch.frombuffer(content, dtype=dtype).view(2, -1)
        self.ends = self.edge_index.unbind()
        #: What has been worked out from it.
        self.notes: dict[Hashable, Any] = {}

    def note(self, key: Hashable, value: Any) -> Any:
        if len(self.notes) >= _MOST_NOTES:
            self.notes = {}
        self.notes[key] = value
        return value

    def sorted_by(self, end: int, count: int) -> SortedEdges:
        found: SortedEdges = self.notes.get((end, count)) or self.note(
            (end, count), SortedEdges(self.ends[end], self.ends[1 - end], count)
        )
        return found


#: The latest first. The list is replaced and never changed, so threads can at worst lose a graph.
_graphs: list[Graph] = []


def graph_of(edge_index: Tensor, parent: Graph | None = None) -> Graph:
    """For a tensor of `[2, edges]`. The graph is kept while that lives, or else its `parent`."""
    global _graphs
    content = devices.view(edge_index.contiguous(), "edge_index").data
    known, size, dtype = _graphs, content.nbytes, edge_index.dtype
    for graph in known:
        is_alike = len(graph.content) == size and graph.edge_index.dtype is dtype
        if is_alike and graph.content.startswith(content):
            if graph.owner() is None and parent is None:
                graph.owner = weakref.ref(edge_index)
            if graph is not known[0]:
                _graphs = [graph, *[other for other in known if other is not graph]]
            return graph
    kept, orphans = [Graph(bytearray(content), dtype, parent or edge_index)], 0
    for graph in known[: _MOST_GRAPHS - 1]:
        owner = graph.owner()
        orphans += owner is None
        if owner is not edge_index and (owner is not None or orphans <= _MOST_ORPHANS):
            kept.append(graph)
    _graphs = kept
    return kept[0]


def forget_all() -> None:
    global _graphs
    _graphs = []
