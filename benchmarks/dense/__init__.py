"""Matrix products and top-k in float32."""

import itertools
from typing import NamedTuple

import numpy as np

from benchmarks import limits

PEERS = ("numpy", "torch", "onnxruntime")


class Case(NamedTuple):
    group: str
    #: m, k and n of a product; or the rows, their length and k.
    sizes: tuple

    def __str__(self):
        return f"{self.group} {' x '.join(map(str, self.sizes))}"


def cases(seed, full):
    """Square products of each power of two, and shapes that the seed draws."""
    rng = np.random.default_rng(seed)
    for power in range(6, 12):
        yield Case("matmul", (1 << power,) * 3)
    for _ in range(24 if full else 10):
        yield Case("matmul", tuple(int(2**power) for power in rng.uniform(6, 11, 3)))
    for k, (rows, length) in itertools.product(
        [1, 10, 100], [(1, 10_000), (64, 10_000), (32, 100_000), (1, 2_000_000)]
    ):
        yield Case("top_k", (rows, int(length * rng.uniform(1, 1.5)), k))


def share_of_limit(case, seconds):
    flops = 2 * np.prod(case.sizes, dtype=float)
    return limits.share_of_peak(flops / seconds) if case.group == "matmul" else ""


def inputs(case):
    rng, (m, k, n) = np.random.default_rng(0), case.sizes
    if case.group == "top_k":  # Distinct values, as peers differ over ties.
        return [limits.aligned(rng.permuted(np.tile(np.arange(k, dtype="f"), (m, 1)), axis=1))]
    return [limits.aligned(rng.standard_normal(shape, np.float32)) for shape in [(m, k), (k, n)]]
