"""Edges go through the torch_scatter functions. Nothing about the graph is prepared beforehand."""

from torch.nn import functional

import demitasse.torch as dt
from benchmarks.bindings import ATTENTION, EDGES, NEIGHBOURS, SORTED
from benchmarks.bindings.graphs import graph_of, normal, training_step, with_backward
from demitasse.torch import scatter


def ways(case):
    graph = graph_of(case)
    if case.group == ATTENTION:
        return {"demitasse": training_step(attention(graph), case.nodes, case.width)}
    if case.group == NEIGHBOURS:
        return _neighbours(case, graph)

    def forward(x):
        if case.reduce == "softmax":
            return scatter.scatter_softmax(x, graph.targets, 0, case.nodes)
        if case.group == SORTED:
            return scatter.segment_csr(x, graph.offsets, reduce=case.reduce)
        return scatter.scatter(x, graph.targets, 0, dim_size=case.nodes, reduce=case.reduce)

    rows = EDGES if case.reduce == "softmax" else case.nodes
    return with_backward({"demitasse": forward}, [normal(EDGES, case.width, seed=1)], rows)


def _neighbours(case, graph):
    edges = {"indices": graph.sources, "offsets": graph.offsets}

    def forward(x, scores=None):
        if scores is None:
            return dt.segment_reduce(x, case.reduce, **edges)
        shares = dt.segment_softmax(scores, offsets=graph.offsets)
        return dt.segment_reduce(x, weights=shares, **edges)

    leaves = [normal(case.nodes, case.width, seed=1)]
    leaves += [normal(EDGES, seed=2)] if case.reduce == "softmax" else []
    return with_backward({"demitasse": forward}, leaves, case.nodes)


def attention(graph):
    def attend(rows, from_source, from_target):
        scores = dt.segment_broadcast(from_source, ids=graph.sources)
        scores = scores + dt.segment_broadcast(from_target, offsets=graph.offsets)
        shares = dt.segment_softmax(functional.leaky_relu(scores, 0.2), offsets=graph.offsets)
        return dt.segment_reduce(
            rows, indices=graph.sources, offsets=graph.offsets, weights=shares[..., None]
        )

    return attend
