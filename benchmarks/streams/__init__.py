"""Streams of requests that never repeat a size, against PyTorch and ONNX Runtime.

Here a library's `ways(case)` gives, for each way, a list with a call for each of `case.sizes`.
"""

import itertools
from typing import NamedTuple

import numpy as np

from benchmarks.harness import ROUNDS

PEERS = ("torch", "onnxruntime")
WARM_UP = 20

BAGS = "embedding bags"
MOLECULES = "scatter sum and gradient, molecules"
SAMPLED = "scatter sum and gradient, sampled graph"
SOFTMAX = "scatter softmax, molecules"
CONVOLUTION = "convolution"
PRODUCT = "matrix product"
MINILM = "all-MiniLM-L6-v2"
RESNET = "ResNet-18 on photos"
LSTM = "bidirectional LSTM"
#: The geometric mean is of these.
HEADLINES = BAGS, MOLECULES, SAMPLED, SOFTMAX, CONVOLUTION, PRODUCT, MINILM, RESNET, LSTM

NUMPY_BAGS = "bag and gradient, NumPy"
TORCH_BAGS = "bag and gradient, PyTorch"
TRAINING = "Caffe2 training step, ragged bags"
DECODER = "decoder with a growing key cache"
NONZERO = "count from NonZero"
DURATIONS = "predicted durations"
BRANCHES = "alternating If"


def _grid(*ranges):
    return list(itertools.product(*(range(*each) for each in ranges)))


def _molecules():
    """Nodes and edges. There are about as many bonds as atoms, and a bond is two edges."""
    return [(atoms, 2 * (atoms + more)) for atoms, more in _grid((800, 1200), (0, 60))]


def _sampled():
    return [(edges * 3 // 4, edges) for edges in range(40_000, 80_000)]


#: The requests in a round, and the sizes that they are drawn from.
_STREAMS = {
    BAGS: (400, _grid((2000, 8000))),  # Indices.
    MOLECULES: (300, _molecules()),
    SAMPLED: (25, _sampled()),
    SOFTMAX: (300, _molecules()),
    CONVOLUTION: (50, _grid((28, 100), (28, 100))),  # Height and width.
    PRODUCT: (50, _grid((32, 1024))),  # Rows.
    MINILM: (15, _grid((1, 5), (8, 100))),  # Sentences and tokens.
    RESNET: (10, _grid((160, 320), (160, 320))),
    LSTM: (35, _grid((8, 300))),  # Steps.
    NUMPY_BAGS: (150, _grid((2000, 8000))),
    TORCH_BAGS: (150, _grid((2000, 8000))),
    TRAINING: (50, _grid((1000, 2000))),  # Indices into the first table.
    DECODER: (70, _grid((1, 1000))),  # Tokens so far.
    NONZERO: (100, _grid((100, 2000))),  # Rows that are kept.
    DURATIONS: (100, _grid((200, 1200))),  # Their sum.
    BRANCHES: (100, _grid((100, 1100))),  # Rows. Odd and even take different branches.
}


class Case(NamedTuple):
    name: str
    seed: int
    #: Those of the warm-up, and then those of the rounds.
    sizes: tuple[tuple[int, ...], ...]
    warm_up: int = WARM_UP
    #: Its ONNX file, once it is prepared.
    path: str = ""

    def __str__(self):
        return self.name


def cases(seed):
    for name, (count, sizes) in _STREAMS.items():
        order = np.random.default_rng(seed).permutation(len(sizes))
        if name == DECODER:
            order = np.sort(order)
        elif name == BRANCHES:
            order = np.column_stack([order[order % 2 == 0], order[order % 2 == 1]]).ravel()
        yield Case(name, seed, tuple(sizes[i] for i in order[: WARM_UP + ROUNDS * count]))
