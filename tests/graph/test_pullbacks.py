"""A pullback gives the gradient of the call that was made, or raises."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import demitasse as dm
from demitasse.ops.fingerprints import fingerprint
from tests.support import guards
from tests.support.checks import peak_bytes


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_step_spoils_only_the_gradients_that_read_its_parameter():
    a, b, upstream = normal(3, 4), normal(4, 2), normal(3, 2)
    _, pullback = dm.vjp(dm.matmul, a, b)
    before = pullback(upstream)
    dm.optim.sgd(b, before["b"], lr=0.5)
    assert_array_equal(pullback(upstream, ["b"])["b"], before["b"])
    with pytest.raises(ValueError, match="matmul: b has changed since the call"):
        pullback(upstream)


@pytest.mark.parametrize("name", ["indices", "lengths", "weights", "table"])
def test_a_refilled_buffer_is_named(name):
    given = {"table": normal(9000, 4), "indices": np.array([5, 7, 1]), "weights": normal(3)}
    given["lengths"] = np.array([1, 2])
    out, pullback = dm.vjp(dm.embedding_bag, reduce="sum", **given)
    given[name][:] = given[name][::-1].copy()
    with pytest.raises(dm.Error, match=f"embedding_bag: {name} has changed"):
        pullback(out)


def test_what_no_gradient_reads_may_change():
    table = normal(9000, 4)
    out, of_sum = dm.vjp(dm.embedding_bag, table, [[0, 8]], "sum")
    _, of_max = dm.vjp(dm.embedding_bag, table, [[0, 8]], "max", ties="split")
    _, of_first = dm.vjp(dm.embedding_bag, table, [[0, 8]], "max")
    expected = of_sum(out)["table"], of_max(out)["table"]
    table[1:8] = table[9:] = 0
    assert_array_equal(of_max(out)["table"], expected[1])
    table[:] = 0
    assert_array_equal(of_sum(out)["table"], expected[0])
    assert_array_equal(of_first(out)["table"], expected[1])


def test_a_changed_result_gives_no_wrong_gradient():
    (values, places), pullback = dm.vjp(dm.top_k, [1.0, 5, 3], 1)
    values[:], places[:] = 0, 0
    try:
        assert pullback([1.0])["x"].tolist() == [0, 1, 0]
    except dm.Error as error:
        assert "result 1 has changed" in str(error)  # noqa: PT017


def test_second_derivatives_remember_the_first_call():
    x, upstream = np.array([2.0, 5]), np.array([1.0])
    _, pullback = dm.vjp(dm.segment_reduce, x, "prod", lengths=[2])
    _, second = dm.vjp(pullback, upstream)
    upstream[0] = 3
    with pytest.raises(dm.Error, match="grad_out has changed"):
        second({"data": [1.0, 0]})
    upstream[0], x[0] = 1, 7
    for call in lambda: second({"data": [1.0, 0]}), lambda: dm.vjp(pullback, upstream):
        with pytest.raises(dm.Error, match="data has changed"):
            call()


def test_quantized_rows_are_watched():
    table = dm.quantize_rows(normal(9000, 8))
    rows = dm.QuantizedRows(data := table.data.copy())
    out, pullback = dm.vjp(dm.embedding_bag, rows, [[3]], "sum", weights=[[2.0]])
    data[3, 0] ^= 1
    with pytest.raises(dm.Error, match="table has changed"):
        pullback(out)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.usefixtures("plain_allocations")
def test_no_table_is_copied(order):
    table = np.ones((1 << 18, 16), np.float32, order)

    def step():
        out, pullback = dm.vjp(dm.embedding_bag, table, [[5, 9]], "std", sparse_grad=True)
        pullback(out)

    assert peak_bytes(step) < table.nbytes // 16


@pytest.mark.parametrize("layout", ["start", "end", "reversed", "fortran", "stepped", "swapped"])
@pytest.mark.parametrize("shape", [(70_001,), (9001, 3), (401, 50), (30, 9, 77), (2, 40_000)])
def test_a_fingerprint_sees_any_change(shape, layout, each_target):
    rng = np.random.default_rng(0)
    array = guards.laid_out(np.ones(shape, np.float32), layout)
    places = [
        (0,) * len(shape),
        (-1,) * len(shape),
        *map(tuple, rng.integers(0, shape, (9, len(shape)))),
    ]
    found = {fingerprint(array), fingerprint(array)}
    assert len(found) == 1
    for place in places:  # The same value moves from place to place.
        array[place] = -1
        found.add(fingerprint(array))
        array[place] = 1
    assert len(found) == 1 + len(set(places))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
@pytest.mark.parametrize("width", [1, 3, 16, 50])
def test_a_fingerprint_sees_each_gathered_element(width, dtype, each_target):
    table = guards.guarded(np.ones((70_000, width), dtype))
    indices = guards.guarded(np.array([[7, -1], [0, 1 << 40]]))
    before = fingerprint(table, indices)
    table[8:-1] = 2
    assert fingerprint(table, indices) == before
    for place in np.ndindex(2, width):
        table[7 * place[0], place[1]] = 0
        assert fingerprint(table, indices) != before
        table[7 * place[0], place[1]] = 1
