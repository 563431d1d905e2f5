"""One training step, on this runtime and on the real Caffe2, whose Python 3.9 imports this too."""

from typing import NamedTuple

PEERS = ("caffe2",)
PYTHONS = {"caffe2": "CAFFE2_PYTHON"}


class Case(NamedTuple):
    group: str
    batch: int

    def __str__(self):
        return f"{self.group}, batch {self.batch}"


def share_of_limit(case, seconds):
    return ""


def cases(seed, full):
    """The seed picks one of two batch sizes, but the LSTM's is always 32."""
    models = [("LeNet", 64, 100), ("ResNet-50", 2, 4), ("LSTM", 32)]
    for name, *sizes in [*models, ("DLRM, even bags", 256, 1000), ("DLRM, ragged bags", 256, 1000)]:
        for batch in sizes if full else [sizes[seed % len(sizes)]]:
            yield Case(name, batch)
