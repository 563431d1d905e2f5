"""Caffe2 nets, on this runtime and on the real one. Its Python is 3.9, and imports this too."""

import itertools
from typing import NamedTuple

import numpy as np

PEERS = ("caffe2",)
PYTHONS = {"caffe2": "CAFFE2_PYTHON"}
#: How many operators a net of tiny ones has.
TINY = 100

SEGMENTS = (
    *("SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum"),
    *("SparseLengthsSumFused8BitRowwise", "SparseLengthsSumFused4BitRowwise", "LengthsSum"),
    *("LengthsMax", "SortedSegmentSum", "UnsortedSegmentSum", "SparseUnsortedSegmentMean"),
    *("SortedSegmentRangeMax", "SortedSegmentRangeLogSumExp"),
)
#: Input channels, output channels, image size, kernel, stride and groups.
CONVOLUTIONS = (
    *((3, 64, 224, 7, 2, 1), (64, 64, 56, 3, 1, 1), (256, 64, 56, 1, 1, 1)),
    *((128, 128, 56, 3, 2, 1), (256, 256, 14, 3, 1, 1), (512, 2048, 7, 1, 1, 1)),
    *((144, 144, 56, 3, 1, 144), (20, 50, 12, 5, 1, 1)),
)
#: The operator, channels, image size, kernel (0 for the whole image) and stride.
POOLS = (
    *(("MaxPool", 64, 112, 3, 2), ("MaxPool", 128, 56, 2, 2), ("AveragePool", 192, 28, 3, 1)),
    *(("AveragePool", 256, 28, 2, 2), ("AveragePool", 2048, 7, 0, 1)),
)


class Case(NamedTuple):
    family: str
    kind: str
    sizes: tuple
    backward: bool = False
    #: The order of a windowed operator's axes, or the executor of a net of tiny ones.
    variant: str = ""

    @property
    def group(self):
        return self.family + (", gradient" if self.backward else "")

    def __str__(self):
        return f"{self.group}, {self.kind} {' '.join(map(str, (*self.sizes, self.variant)))}"


def share_of_limit(case, seconds):
    return f"{seconds / TINY * 1e6:.1f} µs each" if case.family == "tiny" else ""


def cases(seed, full):
    """The seed draws the segments' sizes. Unless `full`, batch sizes and orders take turns."""
    rng = np.random.default_rng(seed)
    for backward, kind, width in itertools.product([False, True], SEGMENTS, [16, 128]):
        rows, bags, length = 2 ** rng.uniform(14, 21), rng.integers(500, 2000), rng.integers(10, 60)
        if not (backward and "Fused" in kind):
            yield Case("segments", kind, (int(rows), width, int(bags), int(length)), backward)
    layers = [("convolution", "Conv", *each) for each in CONVOLUTIONS]
    layers += [("pooling", *each) for each in POOLS]
    for backward, (number, (family, kind, *sizes)) in itertools.product(
        [False, True], enumerate(layers)
    ):
        for batch, order in itertools.product([1, 8], ["NCHW", "NHWC"]):
            if full or (seed + number + batch + (order == "NCHW")) % 2:
                yield Case(family, kind, (batch, *sizes), backward, order)
    for kind in "Relu", "Add", "FC", "SparseLengthsSum", "Conv", "MaxPool", "Concat", "Reshape":
        for executor in "simple", "dag":
            yield Case("tiny", kind, (), variant=executor)
