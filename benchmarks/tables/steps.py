"""The tables and the batches that both contenders work on."""

import itertools

import numpy as np
import torch

TABLES, BATCHES = 26, 48
LR, EPS = 0.01, 1e-4


def shapes_of(case):
    rows = np.random.default_rng(case.seed).permutation(np.geomspace(20, 400_000, TABLES))
    return [*zip(rows.round().astype(int).tolist(), itertools.cycle(case.widths), strict=False)]


def batches_of(case):
    """Indices, offsets and weights, for batches within a quarter of the case's size."""
    rng, shapes = np.random.default_rng(case.seed + 1), shapes_of(case)
    means = rng.permutation(np.geomspace(1, case.length, TABLES))
    orders = [rng.permutation(rows) for rows, _ in shapes]
    for size in rng.permutation(np.linspace(0.75, 1.25, BATCHES) * case.batch).astype(int):
        lengths, parts = rng.poisson(means[:, None], (TABLES, size)), []
        for order, count in zip(orders, lengths.sum(1), strict=True):
            draws = rng.random(count)
            ranks = (len(order) + 1) ** draws - 1 if case.is_skewed else len(order) * draws
            parts.append(order[ranks.astype(int)])
        indices, offsets = np.concatenate(parts), np.r_[0, lengths.cumsum()]
        weights = torch.tensor(rng.random(len(indices), np.float32)) if case.is_weighted else None
        yield torch.tensor(indices), torch.tensor(offsets), weights


def training_step(case, module, tables):
    """It gives the bags and some tables, whose values are small enough for a step to show."""
    generator = torch.Generator().manual_seed(case.seed)
    tables = sorted([table.detach() for table in tables], key=len)
    for table in tables:
        table.uniform_(-LR, LR, generator=generator)
    batches = [*batches_of(case)]
    grad = torch.randn(2 * case.batch, sum(x.shape[1] for x in tables), generator=generator)
    grads = [grad[: len(offsets) // TABLES] for _, offsets, _ in batches]

    def step(repeat):
        indices, offsets, weights = batches[repeat % BATCHES]
        leaves = [] if weights is None else [weights.detach().requires_grad_()]
        out = module(indices, offsets, *leaves)
        out.backward(grads[repeat % BATCHES])
        return out, tables[0], tables[TABLES // 2], tables[-1], *[leaf.grad for leaf in leaves]

    return step
