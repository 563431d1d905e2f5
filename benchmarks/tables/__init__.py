"""A lookup and an update of 26 embedding tables, from ragged bags of a new size at each step."""

import itertools
from typing import NamedTuple

PEERS = ("fbgemm",)
MODULES = ("fbgemm_gpu",)


class Case(NamedTuple):
    group: str
    batch: int
    optimizer: str
    #: The tables take these in turn.
    widths: tuple[int, ...]
    #: Some rows are far more popular than others.
    is_skewed: bool
    #: The tables' mean bag lengths run from 1 to this.
    length: int
    seed: int
    is_weighted: bool = False
    dtype: str = "float32"

    def __str__(self):
        parts = [self.group, self.optimizer, f"width {'/'.join(map(str, self.widths))}"]
        parts += "skewed" if self.is_skewed else "uniform", f"bags of 1 to {self.length}"
        parts += ["weighted"] * self.is_weighted + [self.dtype] * (self.dtype != "float32")
        return ", ".join(parts)


def share_of_limit(case, seconds):
    return ""


def cases(seed, full):
    """The seed draws the tables and the bags."""
    for batch in 128, 2000:
        case = Case(f"tables, batch {batch}", batch, "adagrad", (64,), True, 20, seed)
        widths = [(16,), (64,), (128,), (16, 32, 64, 100)]
        for number, each in enumerate(itertools.product(widths, [(True, 20), (False, 3)])):
            case_of = case._replace(widths=each[0], is_skewed=each[1][0], length=each[1][1])
            others = ["sgd", "rowwise_adagrad"]
            for optimizer in ["adagrad", *(others if full else [others[number // 2 % 2]])]:
                yield case_of._replace(optimizer=optimizer)
        yield case._replace(is_skewed=False)
        yield case._replace(is_weighted=True)
        yield case._replace(dtype="float16")
