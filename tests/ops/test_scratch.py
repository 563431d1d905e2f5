"""Scratch is at most four times the output, a few words a row and a few MB."""

import numpy as np
import pytest

import demitasse as dm
from demitasse.ir.ragged import Ragged
from demitasse.primitives.segments import scratch
from tests.support.checks import (
    RECORDS,
    assert_close,
    check_gradients,
    check_second_derivatives,
    dense,
    peak_bytes,
)

KEEPS_STATISTICS = ["max", "prod", "logsumexp", "std"]


def assert_bounded(op, *arguments, rows, **options):
    out, pullback = dm.vjp(op, *arguments, **options)
    (grad,) = pullback(out).values()
    grad = grad.values if isinstance(grad, dm.SparseRows) else grad
    allowed = grad.nbytes + 4 * max(grad.nbytes, out.nbytes) + 96 * rows + (3 << 20)
    assert peak_bytes(lambda: pullback(out)) < allowed
    assert peak_bytes(lambda: op(*arguments, **options)) < 5 * out.nbytes + 48 * rows + (3 << 20)


@pytest.mark.parametrize("reduce", KEEPS_STATISTICS)
@pytest.mark.usefixtures("plain_allocations")
def test_segments_of_one_row(reduce):
    data, each = np.ones((10_000, 256), np.float16), np.arange(10_000)
    assert_bounded(dm.segment_reduce, data, reduce, ids=each, ties="split", rows=10_000)
    assert_bounded(dm.embedding_bag, data, each[:, None], reduce, sparse_grad=True, rows=10_000)
    assert_bounded(dm.reduce_front, data.reshape(1, 10, 10, 10, -1), reduce, rows=1)


@pytest.mark.parametrize("reduce", KEEPS_STATISTICS)
@pytest.mark.usefixtures("plain_allocations")
def test_segments_that_are_mostly_empty(reduce):
    data = np.ones(2, np.float16)
    assert_bounded(dm.segment_reduce, data, reduce, ids=[0, 4_000_000], rows=2)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.usefixtures("plain_allocations")
def test_softmax(log):
    data = np.ones((10_000, 256), np.float16)
    for ids in np.arange(10_000), np.arange(10_000) // 2 * 10**14:
        assert_bounded(dm.segment_softmax, data, ids=ids, log=log, rows=10_000)


def test_softmax_of_ids_with_vast_gaps():
    ids, data = [2**62, 5, 7, 2**62], np.log([1.0, 2, 9, 3])
    np.testing.assert_allclose(dm.segment_softmax(data, ids=ids, ignore_id=7), [0.25, 1, 0, 0.75])
    with pytest.raises(IndexError, match=r"ids\[1\] is -5, but ids cannot be negative"):
        dm.segment_softmax(data, ids=[2**62, -5, 7, 0])


@pytest.mark.parametrize("name", ["segment_reduce", "embedding_bag", "segment_softmax"])
@pytest.mark.parametrize("seed", range(5))
def test_gradients_with_the_gaps_closed(name, seed, monkeypatch):
    monkeypatch.setattr(Ragged, "is_mostly_empty", True)
    check_both_derivatives(name, np.random.default_rng([1, seed]))


@pytest.mark.parametrize(
    "name", ["segment_reduce", "embedding_bag", "segment_softmax", "reduce_front", "reduce_padded"]
)
@pytest.mark.parametrize("seed", range(4))
def test_gradients_column_by_column(name, seed, monkeypatch):
    monkeypatch.setattr(scratch, "_SPARE_BYTES", -(1 << 60))
    check_both_derivatives(name, np.random.default_rng([2, seed]))


def check_both_derivatives(name, rng):
    arguments = RECORDS[name].draw(rng, np.dtype(np.float64))
    if "reduce" in arguments:
        arguments |= {"reduce": str(rng.choice(["logsumexp", "var", "mean"])), "weights": None}
    check_gradients(rng, name, arguments)
    arguments.pop("sparse_grad", None)
    check_second_derivatives(rng, name, arguments)


def test_blocks_of_a_sparse_gradient_give_the_same_rows(monkeypatch):
    rng = np.random.default_rng(0)
    table, indices = rng.normal(size=(9, 5)), rng.integers(0, 9, (4, 3))
    out, pullback = dm.vjp(dm.embedding_bag, table, indices, "prod", sparse_grad=True)
    whole = pullback(out)["table"]
    monkeypatch.setattr(scratch, "_SPARE_BYTES", -(1 << 60))
    assert_close(dense(pullback(out)["table"]), dense(whole))
