"""A call that is served from the cache gives what it would if it were traced afresh."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import demitasse as dm
from demitasse.ir.dtypes import is_float
from demitasse.runtime import cache, counters
from demitasse.runtime.cache import GuardedCache
from tests.support.checks import RECORDS, results, seeded

X = np.arange(8.0).reshape(4, 2)


@pytest.fixture(autouse=True)
def empty_caches():
    cache.clear()


def traces(function, *args, **kwargs):
    """The result, and how many graphs were traced for it."""
    before = counters.traces
    return function(*args, **kwargs), counters.traces - before


@pytest.mark.parametrize("name", RECORDS)
def test_other_values_in_other_memory(name):
    options = RECORDS[name].draw(np.random.default_rng([1, *name.encode()]), np.dtype(np.float32))

    def both_ways(sign):
        given = {
            key: np.array(sign * x, order="C")
            if isinstance(x, np.ndarray) and is_float(x.dtype)
            else x
            for key, x in options.items()
        }
        out, pullback = dm.vjp(getattr(dm, name), **given)
        return pickle.dumps([out, pullback(seeded(out, results(out)[0]))])

    both_ways(1)
    repeated, count = traces(both_ways, -1)
    assert count == 0
    cache.clear()
    assert repeated == both_ways(-1)


def test_a_size_from_values_becomes_a_size_of_the_graph():
    cases = [[0, 1, 1, 2], [2, 2, 0, 1], [0, 9, 9, 2], [0, 5, 0, 3], [1, 1, 6, 6]]
    found = [traces(dm.segment_reduce, np.ones(4), ids=np.array(ids)) for ids in cases]
    assert [count > 0 for _, count in found] == [True, False, True, False, False]
    assert [sums.tolist() for sums, _ in found] == [np.bincount(ids).tolist() for ids in cases]


def test_a_fault_is_worded_from_the_sizes_and_values_at_hand():
    for rows in 4, 5, 6:
        dm.segment_reduce(np.ones((rows, 2)), lengths=np.array([1, rows - 1]))
    with pytest.raises(
        ValueError, match="segment_reduce: lengths add up to 8, but data has 9 rows"
    ):
        dm.segment_reduce(np.ones((9, 2)), lengths=np.array([5, 3]))
    for rows in 4, 5:
        dm.segment_reduce(np.ones((rows, 2)), ids=np.zeros(rows, int), num_segments=rows)
    with pytest.raises(ValueError, match="ids is for 6 rows, but data has 7 rows"):
        dm.segment_reduce(np.ones((7, 2)), ids=np.zeros(6, int), num_segments=3)
    with pytest.raises(MemoryError, match=r"shape \(576460752303423488, 2\) is too large"):
        dm.segment_reduce(np.ones((7, 2)), ids=np.zeros(7, int), num_segments=1 << 59)


def test_options_that_are_only_equal_stay_apart():
    for fill in 0.0, -0.0, 2.5, 3.5, 2.5:
        found = dm.segment_reduce(X, lengths=[4, 0], fill_value=fill)
        assert found[1, 0].tobytes() == np.float64(fill).tobytes()
    dm.transpose(X, (1, 0))
    with pytest.raises(TypeError, match="must be an integer"):
        dm.transpose(X, (1.0, 0))


def test_a_new_number_traces_nothing_and_is_checked():
    param, moments = np.zeros(3), (np.zeros(3), np.zeros(3))
    counts = [
        traces(dm.optim.adam, param, np.ones(3), *moments, lr=0.1 / step, step=step)[1]
        for step in range(1, 9)
    ]
    assert counts == [1, 1, 0, 0, 0, 0, 0, 0]
    np.testing.assert_allclose(param, -sum(0.1 / step for step in range(1, 9)), rtol=1e-6)
    with pytest.raises(ValueError, match="step is -3, but must be at least 1"):
        dm.optim.adam(param, np.ones(3), *moments, lr=0.3, step=-3)
    for alpha in 3, 5, 7:
        assert dm.axpy(alpha, np.int32([1]), np.int32([1])).tolist() == [alpha + 1]
    with pytest.raises(ValueError, match="alpha is 1099511627776, which int32 cannot hold"):
        dm.axpy(1 << 40, np.int32([1]), np.int32([1]))


def test_an_exponent_that_varies_may_be_a_cheap_one():
    for beta in 0.75, 0.0, 1.0, 0.5, 2.0, 0.25:
        got = dm.local_response_norm(X, 0, bias=1, alpha=1, beta=beta)
        np.testing.assert_allclose(got, X / (1 + X**2) ** beta)


def test_segments_are_read_afresh():
    for ids in [1, 0, 1, 0], [1, 1, 0, 1], [0, 0, 1, 1]:
        found = dm.segment_reduce(X, segments=dm.Segments.from_ids(ids))
        np.testing.assert_array_equal(found, dm.segment_reduce(X, ids=ids))


def test_one_array_in_two_places():
    for x, y in (X, X), (X, X[:]), (X, -X), (-X, X):
        np.testing.assert_array_equal(dm.axpy(2, x, y), 2 * x + y)


def test_a_reshape_that_copies_is_done_again():
    bags = np.array([[0, 1], [2, 3]])
    for weights in X[:2].T, X[2:].T:
        found = dm.embedding_bag(X, bags, "sum", weights=weights)
        np.testing.assert_array_equal(found, (X[bags] * weights[..., None]).sum(1))


def test_pullbacks_to_different_arguments_stay_apart():
    a, b = np.array([[1.0]]), np.array([[3.0]])
    for wrt, expected in (["a"], {"a": [[6]]}), (["b"], {"b": [[2]]}), (["b", "b"], {"b": [[2]]}):
        grads = dm.vjp(dm.matmul, a, b)[1]([[2.0]], wrt)
        assert {name: grad.tolist() for name, grad in grads.items()} == expected


def test_threads_share_graphs_at_sizes_that_change():
    def work(rows):
        data, ids = np.ones((rows, 3)), np.arange(rows) % 7
        out, pullback = dm.vjp(dm.segment_reduce, data, "mean", ids=ids)
        assert out.tolist() == np.ones((min(rows, 7), 3)).tolist()
        np.testing.assert_allclose(pullback(out)["data"][:, 0], 1 / np.bincount(ids)[ids])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1 + n * 37 % 500 for n in range(300)]))


def test_the_cache_is_bounded():
    bounded = GuardedCache(most_keys=3, most_variants=2)
    for key in range(10):
        for size in range(5):
            bounded[key].add(size, (size,))
            bounded[key].add(size)
    assert list(bounded) == [7, 8, 9]
    assert (bounded[9].exact, bounded[9].general) == ({(3,): 3, (4,): 4}, [4, 3])


def test_sizes_that_change_together_share_a_symbol():
    variants = GuardedCache(1, 1)[0]
    assert variants.observe((5, 8, 5, 2)) is None
    assert variants.observe((6, 8, 6, 6)) == [0, None, 0, 3]
    assert variants.observe((7, 8, 9, 7)) == [0, None, 2, 3]
