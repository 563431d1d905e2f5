"""Embedding bags and segment reductions in float32."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from benchmarks import limits

PEERS = ("torch", "jax")
BAGS = ("bag sum", "bag mean", "bag weighted", "bag 8-bit", "bag 4-bit", "bag max")
STREAMS = ("sorted sum", "sorted max", "unsorted sum", "unsorted max", "logsumexp", "softmax")
WIDTHS = (1, 16, 50, 64, 128, 256)
GIGABYTE = 1 << 30


class Case(NamedTuple):
    work: str
    backward: bool
    width: int
    in_cache: bool
    power_law: bool
    #: Of the table, or of the data.
    rows: int
    segments: int
    mean_length: int

    @property
    def is_bag(self):
        return self.work in BAGS

    @property
    def bits(self):
        return {"bag 8-bit": 8, "bag 4-bit": 4}.get(self.work)

    @property
    def is_weighted(self):
        """A quantized table has no gradient, so its backward pass is for the weights."""
        return self.work == "bag weighted" or bool(self.bits and self.backward)

    @property
    def group(self):
        return self.work + (", with backward" if self.backward else "")

    def __str__(self):
        where = "cache" if self.in_cache else "memory"
        sizes = "power-law" if self.power_law else "even"
        segments = f"{self.segments} {sizes} x {self.mean_length}"
        return f"{self.group}, width {self.width}, {where}, {segments}"


def row_bytes(width, bits):
    return width * bits // 8 + (8 if bits == 8 else 4)


def share_of_limit(case, seconds):
    """For a forward pass from memory: the rows' bytes, against the bandwidth at this moment."""
    if case.backward or case.in_cache:
        return ""
    row = case.width * 4 if case.bits is None else row_bytes(case.width, case.bits)
    limit = limits.read_bandwidth()
    rate = case.segments * case.mean_length * row / seconds
    return f"{rate / limit:4.0%} of {limit / 1e9:.0f} GB/s"


def cases(seed, full):
    """The seed draws all sizes but the width. Unless `full`, even and power-law take turns."""
    rng = np.random.default_rng(seed)
    for backward, (number, work) in itertools.product([False, True], enumerate(BAGS + STREAMS)):
        for (step, width), in_cache, power_law in itertools.product(
            enumerate(WIDTHS), [True, False], [False, True]
        ):
            size = int(2 ** rng.uniform(19, 22)) if in_cache else GIGABYTE
            length, bags = int(rng.integers(10, 81)), int(rng.integers(1000, 4001))
            case = Case(work, backward, width, in_cache, power_law, 0, bags, length)
            if not full and (seed + number + step + in_cache + power_law) % 2:
                continue
            if case.bits and width * case.bits % 8:  # PyTorch has no such rows.
                continue
            if case.is_bag:
                yield case._replace(
                    rows=size // (row_bytes(width, case.bits) if case.bits else 4 * width)
                )
            else:
                segments = min(size * 4 if in_cache else size // 8, width << 25) // (
                    4 * width * length
                )
                yield case._replace(rows=segments * length, segments=segments)


@functools.cache
def _numbers():
    """A gigabyte of distinct-looking floats, on a cache line as the peers' own arrays are."""
    memory = np.empty(GIGABYTE // 4 + 16, np.float32)
    numbers = memory[-memory.ctypes.data % 64 // 4 :][: GIGABYTE // 4]
    np.random.default_rng(0).random(out=numbers, dtype=np.float32)
    numbers -= 0.5
    return numbers


def matrix(rows, width):
    return _numbers()[: rows * width].reshape(rows, width)


@functools.lru_cache(maxsize=1)
def packed_table(rows, width, bits):
    """Random codes with one scale and minimum, which is as much work as any."""
    size = row_bytes(width, bits)
    table = _numbers().view(np.uint8)[: rows * size].reshape(rows, size).copy()
    trailer = np.array([2.0**-bits, -0.5], np.float32 if bits == 8 else np.float16).view(np.uint8)
    table[:, -len(trailer) :].view(f"u{len(trailer)}")[:] = trailer.view(f"u{len(trailer)}")
    return table


class Inputs(NamedTuple):
    data: np.ndarray
    offsets: np.ndarray
    ids: np.ndarray
    #: For bags, several sets to take turns, so that a large table is really read from memory.
    indices: list
    weights: np.ndarray
    grad: np.ndarray


def inputs(case):
    rng, total = np.random.default_rng(1), case.segments * case.mean_length
    if case.power_law:
        shares = rng.pareto(1.2, case.segments) + 1
        lengths = 1 + rng.multinomial(total - case.segments, shares / shares.sum())
    else:
        lengths = np.full(case.segments, case.mean_length)
    ids = np.repeat(np.arange(case.segments), lengths)
    if case.work.startswith("unsorted"):
        rng.shuffle(ids)
    data = (
        packed_table(case.rows, case.width, case.bits)
        if case.bits
        else matrix(case.rows, case.width)
    )
    grad = matrix(total if case.work == "softmax" else case.segments, case.width)[::-1].copy()
    if case.width == 1 and not case.is_bag:
        data, grad = data[:, 0], grad[:, 0]
    sets = 0 if not case.is_bag else 4 if case.in_cache else 2 + (4 << 20) // total
    indices = [rng.integers(0, case.rows, total) for _ in range(sets)]
    weights = rng.random(total if case.is_weighted else 0, np.float32)
    return Inputs(data, np.cumsum([0, *lengths]), ids, indices, weights, grad)
