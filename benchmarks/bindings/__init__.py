"""Forward plus backward through `demitasse.torch`, on a power-law graph of a million edges.

- *Edges*: a row for each edge is reduced into its target, or normalised among its target's edges.
- *Neighbours*: each node reduces the rows of its sources. Softmax weighs them by edge scores.
- *Graph attention*: a whole training step of a two-layer net, optimizer included.

`report` then gives the cost of a call, and how the two thread pools fare when they take turns.
"""

import itertools
import subprocess
import sys
from typing import NamedTuple

PEERS = ("torch",)
EDGES = 1_000_000
SHUFFLED, SORTED, NEIGHBOURS = "edges in any order", "sorted edges", "neighbours"
ATTENTION = "graph attention step"


class Case(NamedTuple):
    group: str
    reduce: str
    width: int
    nodes: int

    def __str__(self):
        return f"{self.group}, {self.reduce}, width {self.width}, {self.nodes} nodes"


def share_of_limit(case, seconds):
    return ""


def cases(seed, full):
    """The seed picks the mean degree."""
    nodes = EDGES // (10, 20, 7, 14)[seed % 4]
    reducers = "sum", "mean", "max", "softmax"
    for each in itertools.product([SHUFFLED, SORTED, NEIGHBOURS], reducers, [16, 64, 256]):
        yield Case(*each, nodes)
    for width in (64, 256) if full else (64,):
        yield Case(ATTENTION, "8 heads", width, nodes)


def report():
    for module in "overhead", "turns":
        subprocess.run([sys.executable, "-m", f"{__name__}.{module}"], check=True)
