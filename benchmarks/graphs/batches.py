"""Synthetic graphs. None has loops or repeated edges, which a CSR matrix would treat otherwise."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FEATURES, CLASSES = 64, 16
NODES, EDGES = 10_000, 200_000
SEEDS, FANOUTS, POPULATION = 512, (10, 5), 100_000


class Batch(NamedTuple):
    x: Tensor
    edges: Tensor
    #: For the first so many nodes, or for each molecule.
    labels: Tensor
    #: The molecule of each node.
    owners: Tensor | None = None


def _batch(rng, nodes, sources, targets, labels, owners=None):
    keys = rng.permutation(np.unique((sources * nodes + targets)[sources != targets]))
    return Batch(
        torch.tensor(rng.standard_normal((nodes, FEATURES), np.float32)),
        torch.tensor(np.stack(np.divmod(keys, nodes))),
        torch.tensor(rng.integers(CLASSES, size=labels)),
        None if owners is None else torch.tensor(owners),
    )


def _skewed(rng, nodes):
    shares = np.minimum(rng.pareto(1.5, nodes) + 1, 200)
    return shares / shares.sum()


@functools.cache
def graph(seed, nodes=NODES):
    rng = np.random.default_rng(seed)
    sources, targets = rng.choice(nodes, (2, EDGES * nodes // NODES), p=_skewed(rng, nodes))
    return _batch(rng, nodes, sources, targets, nodes)


def samples(rng):
    """Two hops from some seeds, which come first, as a neighbour loader gives them."""
    shares = _skewed(np.random.default_rng(0), POPULATION)
    known = frontier = rng.choice(POPULATION, SEEDS, replace=False)
    hops = []
    for fanout in FANOUTS:
        targets = frontier.repeat(rng.integers(fanout // 2, fanout + 1, len(frontier)))
        sources = rng.choice(POPULATION, len(targets), p=shares)
        hops.append([sources, targets])
        frontier = np.setdiff1d(sources, known)
        known = np.r_[known, frontier]
    numbers = np.zeros(POPULATION, np.int64)
    numbers[known] = np.arange(len(known))
    return _batch(rng, len(known), *numbers[np.concatenate(hops, 1)], SEEDS)


def molecules(rng):
    """32 to 64 of them: branching chains of 10 to 35 atoms, with some rings."""
    sizes = rng.integers(10, 36, rng.integers(32, 65))
    owners = np.arange(len(sizes)).repeat(sizes)
    atoms = np.arange(len(owners))
    places = atoms - (sizes.cumsum() - sizes)[owners]
    chained, ringed = atoms[places > 0], atoms[(places >= 5) & (rng.random(len(atoms)) < 0.1)]
    steps = np.minimum(rng.integers(1, 4, len(chained)), places[chained])
    one, other = np.r_[chained, ringed], np.r_[chained - steps, ringed - 5]
    return _batch(rng, len(atoms), np.r_[one, other], np.r_[other, one], len(sizes), owners)


def batch_of(case, number):
    if not case.varies:
        return graph(case.seed)
    draw = samples if case.data == "samples" else molecules
    return draw(np.random.default_rng([case.seed, number]))
