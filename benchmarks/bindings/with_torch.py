"""Every way that plain PyTorch has. Its sparse matrices are built beforehand, and not timed."""

import functools
import warnings

import torch
from torch.nn import functional

from benchmarks.bindings import ATTENTION, EDGES, NEIGHBOURS, SHUFFLED
from benchmarks.bindings.graphs import graph_of, normal, training_step, with_backward

warnings.filterwarnings("ignore", "Sparse")


def ways(case):
    graph = graph_of(case)
    if case.group == ATTENTION:
        steps = {name: attention(graph, weigh) for name, weigh in WEIGHTED_SUMS.items()}
        return {name: training_step(each, case.nodes, case.width) for name, each in steps.items()}
    if case.group == NEIGHBOURS:
        return _neighbours(case, graph)
    reducers = [scatter_reduce] if case.group == SHUFFLED else [scatter_reduce, segment_reduce]
    if case.reduce == "softmax":
        forwards = {how.__name__: functools.partial(softmax, graph, how) for how in reducers}
    else:
        reducers += [index_add] * (case.reduce != "max")
        forwards = {how.__name__: functools.partial(how, graph, case.reduce) for how in reducers}
        if case.group != SHUFFLED:
            forwards |= _gathering(graph._replace(sources=torch.arange(EDGES)), EDGES, case.reduce)
    rows = EDGES if case.reduce == "softmax" else case.nodes
    return with_backward(forwards, [normal(EDGES, case.width, seed=1)], rows)


def _neighbours(case, graph):
    leaves = [normal(case.nodes, case.width, seed=1)]
    if case.reduce != "softmax":
        forwards = _gathering(graph, case.nodes, case.reduce)
        forwards["index_select, scatter_reduce"] = lambda x: scatter_reduce(
            graph, case.reduce, x.index_select(0, graph.sources)
        )
        return with_backward(forwards, leaves, case.nodes)

    def forward(weigh, x, scores):
        return weigh(graph, x[:, None], softmax(graph, scatter_reduce, scores)[:, None])[:, 0]

    forwards = {name: functools.partial(forward, weigh) for name, weigh in WEIGHTED_SUMS.items()}
    return with_backward(forwards, [*leaves, normal(EDGES, seed=2)], case.nodes)


def _gathering(graph, rows, reduce):
    ones = torch.ones(EDGES)
    matrix = torch.sparse_csr_tensor(graph.offsets, graph.sources, ones, (graph.nodes, rows))
    return {
        "embedding_bag": functools.partial(_bag, graph, reduce),
        "sparse.mm": lambda x: torch.sparse.mm(matrix, x, reduce.replace("max", "amax")),
    }


def _bag(graph, reduce, x, weights=None):
    options = {"mode": reduce, "per_sample_weights": weights, "include_last_offset": True}
    return functional.embedding_bag(graph.sources, x, graph.offsets, **options)


def _each_row(vector, x):
    return vector.view(-1, *[1] * (x.ndim - 1))


def _averaged(graph, reduce, total):
    return total / _each_row(graph.offsets.diff(), total) if reduce == "mean" else total


def scatter_reduce(graph, reduce, x):
    index, shape = _each_row(graph.targets, x).expand_as(x), (graph.nodes, *x.shape[1:])
    if reduce == "max":
        return torch.full(shape, -torch.inf).scatter_reduce_(0, index, x, "amax")
    return _averaged(graph, reduce, torch.zeros(shape).scatter_add_(0, index, x))


def index_add(graph, reduce, x):
    total = torch.zeros(graph.nodes, *x.shape[1:]).index_add_(0, graph.targets, x)
    return _averaged(graph, reduce, total)


def segment_reduce(graph, reduce, x):
    return torch.segment_reduce(x, reduce, offsets=graph.offsets, unsafe=True)


def _gather(x, index):
    """Its gradient is `scatter_add`, which has a faster path than `index_select`'s."""
    return x.gather(0, _each_row(index, x).expand(-1, *x.shape[1:]))


def softmax(graph, how, x):
    shifted = (x - _gather(how(graph, "max", x.detach()), graph.targets)).exp_()
    return shifted / _gather(how(graph, "sum", shifted), graph.targets)


def _weighted_messages(graph, rows, shares):
    return scatter_reduce(graph, "sum", _gather(rows, graph.sources) * shares[..., None])


def _weighted_bags(graph, rows, shares):
    heads = zip(rows.transpose(0, 1).contiguous(), shares.T.contiguous(), strict=True)
    return torch.stack([_bag(graph, "sum", *head) for head in heads], 1)


#: From `[nodes, heads, width]` rows and `[edges, heads]` shares.
WEIGHTED_SUMS = {"gather, scatter_add": _weighted_messages, "embedding_bag": _weighted_bags}


def attention(graph, weigh):
    def attend(rows, from_source, from_target):
        scores = _gather(from_source, graph.sources) + _gather(from_target, graph.targets)
        return weigh(
            graph, rows, softmax(graph, scatter_reduce, functional.leaky_relu(scores, 0.2))
        )

    return attend
