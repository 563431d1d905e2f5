"""Train a two-layer graph convolutional network to label the nodes of a graph, such as Cora.

The file is an .npz of integer arrays. `word_indices` and `word_lengths` list each node's words,
`neighbor_indices` and `neighbor_lengths` its neighbours, `labels` its class, and `test_index`
the nodes to test on. The first nodes are trained on.
"""

import argparse
import time
import zipfile

import numpy as np
from rich.progress import track

import demitasse as dm

ARRAYS = (
    "word_indices", "word_lengths", "neighbor_indices", "neighbor_lengths", "labels", "test_index",
)  # fmt: skip
HIDDEN, DROPOUT = 64, 0.6


def messages(graph):
    """The arguments that average over each node and its neighbours, scaled by their degrees."""
    nodes = np.arange(len(graph["labels"]))
    source = np.concatenate([graph["neighbor_indices"], nodes])
    target = np.concatenate([dm.segment_broadcast(nodes, lengths=graph["neighbor_lengths"]), nodes])
    segments = dm.Segments.from_ids(target)  # Sorted once, for all the steps.
    scale = segments.lengths**-0.5
    weights = (scale[source] * scale[target]).astype(np.float32)
    return {"indices": source, "weights": weights, "segments": segments}


def forward(graph, edges, table, dense, keep):
    """The scores, and a function from their gradient to those of the two parameters."""
    words, lengths = graph["word_indices"], graph["word_lengths"]
    shares = keep(words.shape) / dm.segment_broadcast(lengths, lengths=lengths)
    embedded, to_table = dm.vjp(
        dm.embedding_bag, table, words, "sum", lengths=lengths, weights=shares
    )
    mixed, to_embedded = dm.vjp(dm.segment_reduce, embedded, **edges)
    gate = (mixed > 0) * keep(mixed.shape)
    hidden = mixed * gate
    scores, to_projected = dm.vjp(dm.segment_reduce, hidden @ dense, **edges)

    def backward(grad):
        grad = to_projected(grad, wrt=["data"])["data"]
        of_embedded = to_embedded(grad @ dense.T * gate, wrt=["data"])["data"]
        return to_table(of_embedded, wrt=["table"])["table"], hidden.T @ grad

    return scores, backward


def train(graph, labelled, steps, rng):
    """The scores of every node."""
    edges, labels = messages(graph), graph["labels"]
    shapes = (graph["word_indices"].max() + 1, HIDDEN), (HIDDEN, labels.max() + 1)
    parameters = [rng.normal(0, (2 / sum(s)) ** 0.5, s).astype(np.float32) for s in shapes]
    moments = [np.zeros((2, *shape), np.float32) for shape in shapes]

    def dropout(shape):
        return (rng.random(shape, np.float32) >= DROPOUT) / np.float32(1 - DROPOUT)

    for step in track(range(1, steps + 1), "Training"):
        scores, backward = forward(graph, edges, *parameters, dropout)
        error = dm.segment_softmax(scores, lengths=[scores.shape[1]], axis=1)
        error[np.arange(labelled), labels[:labelled]] -= 1
        error[labelled:] = 0
        for parameter, grad, state in zip(parameters, backward(error), moments, strict=True):
            dm.optim.adam(parameter, grad / labelled, *state, lr=0.01, step=step, weight_decay=5e-4)
    return forward(graph, edges, *parameters, lambda shape: np.ones(shape, np.float32))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--labelled", type=int, default=140, help="how many nodes to train on")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        with np.load(options.path) as file:
            graph = {name: file[name].astype(np.int64) for name in ARRAYS}
    except (OSError, KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        parser.error(f"cannot read a graph from {options.path}: {error}")
    if not 0 < options.labelled <= len(graph["labels"]):
        parser.error(f"--labelled must be from 1 to {len(graph['labels'])}, the number of nodes")

    start = time.perf_counter()
    scores = train(graph, options.labelled, options.steps, np.random.default_rng(options.seed))
    seconds, test = time.perf_counter() - start, graph["test_index"]
    accuracy = np.mean(scores[test].argmax(1) == graph["labels"][test])
    print(f"Test accuracy: {accuracy:.1%} on {len(test):,} nodes")
    print(f"Trained in {seconds:.1f} s on {dm.cpu_target()}, compiling included")


if __name__ == "__main__":
    main()
