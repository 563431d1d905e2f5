"""A whole training step of unchanged PyTorch Geometric models, optimizer included.

Each contender has a process, and all get the same batches. `install()` is set against the better of
eager PyG and PyG on a CSR matrix, which is made outside the timing. The back end is set against
Inductor too. With `--full`, compilers start from empty caches, which the first steps then show.
"""

from typing import NamedTuple


class Case(NamedTuple):
    model: str
    #: "graph" is the same at every step. Each batch of "samples" or "molecules" has a new size.
    data: str
    seed: int

    def __str__(self):
        return f"{self.model}, {self.data}"

    @property
    def varies(self):
        return self.data != "graph"


def cases(seed):
    for model in "GCN", "cached GCN", "GAT", "TransformerConv", "ResGatedGraphConv":
        yield Case(model, "graph", seed)
    yield Case("GraphSAGE", "samples", seed)
    yield Case("GIN", "molecules", seed)
