"""The inputs of each request. Two requests of one size still have different indices."""

import functools
import math

import numpy as np

from benchmarks import streams

TABLE, WIDTH, HEADS, BAG, ATOMS = 100_000, 64, 8, 20, 25
FEATURES, LAYERS, CANDIDATES, PHONEMES = 128, 4, 4096, 64
TABLES, BATCH = 3, 128


@functools.cache
def _pool(seed):
    return np.random.default_rng(seed).standard_normal(TABLE * WIDTH, np.float32)


def floats(*shape, seed=0):
    """A view of one array for each seed, so that a long stream fits in memory."""
    return _pool(seed)[: math.prod(shape)].reshape(shape)


def _offsets(rng, total, parts):
    """Where parts of random lengths start and end. None is empty."""
    return np.r_[0, np.sort(rng.choice(total - 1, parts - 1, replace=False)) + 1, total]


def _bags(rng, count):
    indices, offsets = rng.integers(TABLE, size=count), _offsets(rng, count, count // BAG)
    return {"table": floats(TABLE, WIDTH), "indices": indices, "offsets": offsets}


def _bags_and_grad(rng, count):
    return _bags(rng, count) | {"grad": floats(count // BAG, WIDTH, seed=1)}


def _bonds(rng, nodes, edges):
    """The targets of edges that are sorted by source, as in PyG. A molecule is a tree and rings."""
    atoms = np.arange(nodes)
    later = atoms[atoms % ATOMS > 0]
    later = np.r_[later, rng.choice(later, edges // 2 - len(later), replace=False)]
    earlier = np.maximum(later - rng.integers(1, 6, len(later)), later - later % ATOMS)
    sources, targets = np.r_[later, earlier], np.r_[earlier, later]
    return targets[np.lexsort([targets, sources])]


def _messages(index, nodes):
    return {"x": floats(len(index), WIDTH), "index": index, "grad": floats(nodes, WIDTH, seed=1)}


def _molecules(rng, nodes, edges):
    return _messages(_bonds(rng, nodes, edges), nodes)


def _sampled(rng, nodes, edges):
    """As from PyG's neighbour sampler: the last hop's nodes, most of all, are no edge's target."""
    return _messages(np.sort(rng.integers(edges // 10, size=edges)), nodes)


def _scores(rng, nodes, edges):
    return {"x": floats(edges, HEADS), "index": _bonds(rng, nodes, edges), "nodes": nodes}


def _convolution(rng, height, width):
    return {"x": floats(1, WIDTH, height, width), "w": floats(WIDTH, WIDTH, 3, 3, seed=1)}


def _sentences(rng, count, tokens):
    lengths = np.r_[tokens, rng.integers(tokens // 2, tokens + 1, count - 1)]
    mask = (np.arange(tokens) < lengths[:, None]).astype(np.int64)
    words = rng.integers(1000, 30_000, mask.shape) * mask
    return {"input_ids": words, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def _clicks(rng, count):
    batch = {"dense": floats(BATCH, 8), "click": rng.integers(2, size=(BATCH, 1)).astype("f")}
    for table in range(TABLES):
        total = count + 1000 * table
        batch[f"items{table}"] = rng.integers(TABLE, size=total)
        batch[f"lengths{table}"] = np.diff(_offsets(rng, total, BATCH)).astype(np.int32)
    return batch


def _token(rng, past):
    names = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("keys", "values")]
    caches = floats(len(names), 1, HEADS, past, 32, seed=1)
    return {"x": floats(1, 1, HEADS * 32), **dict(zip(names, caches, strict=True))}


def _candidates(rng, count):
    scores = (count - 0.5 - rng.permutation(CANDIDATES)).astype(np.float32)
    return {"x": floats(CANDIDATES, FEATURES), "scores": scores}


def _phonemes(rng, frames):
    logs = np.log(np.diff(_offsets(rng, frames, PHONEMES)) - 0.5).astype(np.float32)
    return {"x": floats(PHONEMES, FEATURES), "logs": logs}


_MAKERS = {
    streams.BAGS: _bags,
    streams.MOLECULES: _molecules,
    streams.SAMPLED: _sampled,
    streams.SOFTMAX: _scores,
    streams.CONVOLUTION: _convolution,
    streams.PRODUCT: lambda rng, rows: {"x": floats(rows, 512), "w": floats(512, 512, seed=1)},
    streams.MINILM: _sentences,
    streams.RESNET: lambda rng, *size: {"x": floats(1, 3, *size)},
    streams.LSTM: lambda rng, steps: {"x": floats(steps, 1, FEATURES)},
    streams.NUMPY_BAGS: _bags_and_grad,
    streams.TORCH_BAGS: _bags_and_grad,
    streams.TRAINING: _clicks,
    streams.DECODER: _token,
    streams.NONZERO: _candidates,
    streams.DURATIONS: _phonemes,
    streams.BRANCHES: lambda rng, rows: {
        "x": floats(rows, FEATURES),
        "odd": np.array(rows % 2 > 0),
    },
}


def requests(case):
    rng = np.random.default_rng(case.seed)
    return [_MAKERS[case.name](rng, *size) for size in case.sizes]


def calls(case, function, convert=lambda array: array):
    """For each request, a call of `function` with its inputs by name, which are converted now."""

    def call(request):
        given = {k: convert(x) if isinstance(x, np.ndarray) else x for k, x in request.items()}
        return functools.partial(function, **given)

    return [*map(call, requests(case))]
