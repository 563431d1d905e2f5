"""Known values, and the cases at which libraries tend to differ."""

import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import demitasse as dm
from tests.ops import reference
from tests.ops.records import FLOATS, INTEGERS
from tests.support import guards

DATA = [2, 4, 3, 1, 2, 10]
WAYS = {
    "lengths": {"lengths": [2, 3, 1]},
    "offsets": {"offsets": [0, 2, 5, 6]},
    "ids": {"ids": [0, 0, 1, 1, 1, 2]},
}
ONE_SEGMENT = {
    "sorted": lambda rows: {"lengths": [rows]},
    "by ids": lambda rows: {"ids": np.zeros(rows, int)},
    "gathered": lambda rows: {"lengths": [rows], "indices": np.arange(rows)},
}


def gradient(*args, upstream=None, **kwargs):
    out, pullback = dm.vjp(dm.segment_reduce, *args, **kwargs)
    return pullback(np.ones_like(out) if upstream is None else upstream)["data"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_known_values(way, dtype):
    data, segments = np.array(DATA, dtype), WAYS[way]
    assert dm.segment_reduce(data, **segments).tolist() == [6, 6, 10]
    assert dm.segment_reduce(data, "mean", **segments).tolist() == [3, 2, 10]
    assert dm.segment_reduce(data, "max", **segments).tolist() == [4, 3, 10]
    weighted = dm.segment_reduce(data, weights=[8, 2, 1, 4, 1, 0.6], **segments)
    assert_allclose(weighted, [24, 9, 6], rtol=1e-7)


@pytest.mark.parametrize("reduce", reference.REDUCERS)
@pytest.mark.parametrize("segments", [{"lengths": [0, 2, 0]}, {"ids": [1, 1], "num_segments": 3}])
def test_empty_segments(reduce, segments):
    data, empty = np.array([1.0, 3]), reference.EMPTY[reduce]
    assert_array_equal(dm.segment_reduce(data, reduce, **segments)[::2], [empty, empty])
    assert dm.segment_reduce(data, reduce, fill_value=-7, **segments)[::2].tolist() == [-7, -7]
    if reduce in reference.REDUCERS[:9]:
        assert gradient(data, reduce, upstream=[nan, 0, inf], **segments).tolist() == [0, 0]


def test_mean_whose_weights_cancel_is_empty():
    arguments = {"lengths": [2, 1], "weights": [1.0, -1, 2], "fill_value": 9}
    out, pullback = dm.vjp(dm.segment_reduce, [1.0, 2, 3], "mean", **arguments)
    assert out.tolist() == [9, 3]
    grads = pullback([1.0, 1])
    assert (grads["data"].tolist(), grads["weights"].tolist()) == ([0, 0, 1], [0, 0, 0])


@pytest.mark.parametrize("way", ONE_SEGMENT)
@pytest.mark.parametrize("width", [1, 19])
def test_nan_wins_wherever_it_stands(way, width, each_target):
    rows = 37
    for place in 0, 1, 15, 16, 31, 36:
        data = np.tile(np.linspace(-1, 1, rows, dtype=np.float32)[:, None], width)
        data[(place + 3) % rows], data[(place + 5) % rows] = inf, -inf
        data[place, -1] = -nan if place % 2 else nan
        for reduce in "max", "min", "argmax", "argmin", "logsumexp":
            got = dm.segment_reduce(data, reduce, **ONE_SEGMENT[way](rows))
            assert_array_equal(got, reference.segment_reduce(data, reduce, lengths=[rows]))


@pytest.mark.parametrize("segments", [{"lengths": [2, 2]}, {"ids": [1, 1, 0, 0]}])
def test_minus_infinity_is_a_value_not_an_empty_segment(segments):
    data = np.full(4, -inf, np.float32)
    assert dm.segment_reduce(data, "max", **segments).tolist() == [-inf, -inf]
    assert dm.segment_reduce(-data, "min", **segments).tolist() == [inf, inf]
    assert sorted(dm.segment_reduce(data, "argmax", **segments)) == [0, 2]
    assert gradient(data, "max", **segments).tolist() == [1, 0, 1, 0]


def test_log_reducers_with_extreme_values():
    data = np.array([1e30, 1e30, -inf, -inf, -inf, 0, inf, 1, -1e4, -1e4], np.float32)
    lengths = [2] * 5
    expected = [1e30, -inf, 0, inf, -1e4 + np.log(2)]
    assert_allclose(dm.segment_reduce(data, "logsumexp", lengths=lengths), expected, rtol=1e-7)
    shares = [0.5, 0.5, 0, 0, 0, 1, 1, 0, 0.5, 0.5]
    assert gradient(data, "logsumexp", lengths=lengths).tolist() == shares
    for width in 1, 20:
        wide = np.tile(data[:, None], width)
        assert dm.segment_softmax(wide, lengths=lengths)[:, -1].tolist() == shares
        with np.errstate(divide="ignore"):
            logs = dm.segment_softmax(wide, lengths=lengths, log=True)[:, 0]
            assert_allclose(logs, np.log(shares), rtol=1e-6)


@pytest.mark.parametrize("width", [1, 20])
def test_nan_spoils_only_its_own_segment_and_column(width):
    data = np.ones((6, width), np.float32)
    data[1, 0] = nan
    data[0, 0] = data[2, 0] = -inf
    spoilt = np.zeros(data.shape, bool)
    spoilt[:3, 0] = True
    for log in False, True:
        assert_array_equal(np.isnan(dm.segment_softmax(data, lengths=[3, 3], log=log)), spoilt)


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("width", [1, 9])
def test_ties(reduce, width):
    column = np.array([1.0, 5, 5, 2, 5, 5]) * (1 if reduce == "max" else -1)
    data = np.tile(column[:, None], width)
    expected = {
        "first": [0, 1, 0, 0, 0, 0],
        "split": [0, 0.25, 0.25, 0, 0.25, 0.25],
        "all": [0, 1, 1, 0, 1, 1],
    }
    for way in ONE_SEGMENT.values():
        assert dm.segment_reduce(data, "arg" + reduce, **way(6)).tolist() == [[1] * width]
        for ties, grad in expected.items():
            assert gradient(data, reduce, ties=ties, **way(6))[:, -1].tolist() == grad


def test_arg_reducers_give_positions_into_indices():
    got = dm.segment_reduce([9.0, 1, 5], "argmax", indices=[1, 2, 1, 0, 0], lengths=[2, 3])
    assert got.tolist() == [1, 3]


def test_gradient_of_a_product_with_zeros():
    data = np.array([2.0, 0, 3, 0, 0, 4, 2, 5])
    assert gradient(data, "prod", lengths=[3, 3, 2]).tolist() == [0, 6, 0, 0, 0, 0, 5, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("way", ONE_SEGMENT)
@pytest.mark.parametrize("width", [1, 5])
def test_partial_products_stay_in_range(dtype, way, width):
    for column, expected in [
        ([0] + [10] * 40_000, 0),
        ([2, 0.5] * 20_000, 1),
        ([2] * 3000 + [-0.5] * 3001, -0.5),
        ([-10] * 999, -inf),
        ([1e-30] * 20, 0),
        ([0, inf], nan),
    ]:
        data = np.tile(np.array(column, dtype)[:, None], width)
        got = dm.segment_reduce(data, "prod", **ONE_SEGMENT[way](len(data)))
        assert_array_equal(got, [[expected] * width])


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ([1e-200, -1e-200, 5], [-5e-200, 5e-200, 0]),
        ([1e200, 1e200, 5], [5e200, 5e200, inf]),
        ([0, 0] + [10] * 400, [0] * 402),
        ([-inf, 2, 3], [6, -inf, -inf]),
    ],
)
def test_gradient_of_a_product_out_of_range(data, expected):
    got = gradient(np.array(data, float), "prod", lengths=[len(data)])
    assert_allclose(got, expected, rtol=1e-12)


@pytest.mark.parametrize("sentinel", [2**63 - 1, -(2**63)])
def test_extreme_sentinels(sentinel):
    assert dm.segment_reduce([1, 2], ids=[0, sentinel], ignore_id=sentinel).tolist() == [1]
    assert dm.embedding_bag([5], [[0, sentinel]], "sum", padding_idx=sentinel).tolist() == [5]


def test_variance_survives_a_large_mean():
    data = np.float32(1e6) + np.tile(np.array([-1, 0, 1], np.float32), 5000)
    assert_allclose(dm.segment_reduce(data, "var", lengths=[len(data)]), [2 / 3], rtol=1e-6)
    assert np.isnan(dm.segment_reduce(data[:3], "std", lengths=[1, 2], ddof=1)).tolist() == [1, 0]
    assert gradient(np.ones(3), "std", lengths=[3]).tolist() == [0, 0, 0]


def test_skipped_rows_count_nowhere_even_if_they_hold_nan():
    table, weights = np.array([[nan], [2.0], [4]]), np.array([nan, 1, 1, nan])
    for padding_idx, indices in (0, [0, 1, 2, 0]), (-1, [-1, 1, 2, -1]):
        arguments = {"indices": indices, "lengths": [3, 1], "padding_idx": padding_idx}
        assert dm.segment_reduce(table, "mean", **arguments).tolist() == [[3], [0]]
        assert dm.segment_reduce(table, "count", **arguments).tolist() == [[2], [0]]
        out, pullback = dm.vjp(dm.segment_reduce, table, weights=weights, **arguments)
        grads = pullback(np.ones_like(out))
        assert (out.tolist(), grads["data"].tolist()) == ([[6], [0]], [[0], [1], [1]])
        assert grads["weights"].tolist() == [0, 2, 4, 0]
    arguments = {"ids": [-1, 0, 0], "ignore_id": -1}
    assert dm.segment_reduce(table, "mean", **arguments).tolist() == [[3]]
    assert gradient(table, "mean", **arguments).tolist() == [[0], [0.5], [0.5]]


@pytest.mark.parametrize("width", [1, 3])
def test_padding_may_hold_anything(width):
    x = np.tile(np.array([[1, 3, nan], [5, inf, nan]])[..., None], width)
    out, pullback = dm.vjp(dm.reduce_padded, x, "logsumexp", lengths=[2, 1])
    assert_allclose(out[:, 0], [np.logaddexp(1, 3), 5])
    assert pullback(np.ones_like(out))["x"][1, :, 0].tolist() == [1, 0, 0]


def test_top_k_ranks_nan_of_either_sign_first_and_pads():
    values, indices = dm.segment_top_k([inf, -nan, -inf, nan, 7, -inf], 3, lengths=[4, 0, 2])
    assert_array_equal(values, [[nan, nan, inf], [0, 0, 0], [7, -inf, 0]])
    assert indices.tolist() == [[1, 3, 0], [-1, -1, -1], [4, 5, -1]]


@pytest.mark.parametrize("dtype", [*FLOATS[:3], *INTEGERS, np.dtype(bool)], ids=str)
def test_result_dtypes_are_numpy_s(dtype):
    data = np.ones(2, dtype)
    for reduce in "sum", "mean", "max", "min", "prod", "var", "std", "argmax":
        inferred = dm.infer(dm.segment_reduce, data, reduce, lengths=[2])
        assert inferred.outputs[0].dtype == getattr(np, reduce)(data).dtype, reduce


def test_dtypes_with_weights():
    def dtype(data, weights):
        return dm.segment_reduce(np.ones(2, data), weights=np.ones(2, weights), lengths=[2]).dtype

    assert dtype(np.float16, np.float64) == np.float16
    assert dtype(np.int32, np.float32) == np.float64
    assert dtype(np.int8, np.float32) == np.float32
    assert dtype(np.int8, np.int8) == np.int64


def test_integers_are_exact():
    large = np.array([2**62 + 1, 2**61 + 1, -(2**63), 2**63 - 1])
    assert dm.segment_reduce(large, lengths=[2, 2]).tolist() == [2**62 + 2**61 + 2, -1]
    assert dm.segment_reduce(large, "min", ids=[1, 1, 0, 0]).tolist() == [-(2**63), 2**61 + 1]
    top = np.array([2**64 - 1, 1], np.uint64)
    assert dm.segment_reduce(top, "max", lengths=[2]).tolist() == [2**64 - 1]
    assert dm.reduce_back(np.full(1000, 127, np.int8)).tolist() == 127_000
    assert dm.segment_broadcast(top, lengths=[2, 0]).tolist() == [2**64 - 1] * 2


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("way", ONE_SEGMENT)
def test_halves_round_once(dtype, way):
    ones = np.ones((4096, 3), dtype)
    assert dm.segment_reduce(ones, **ONE_SEGMENT[way](4096)).tolist() == [[4096] * 3]
    large = np.full(4, 60000, dtype)
    assert dm.segment_reduce(large, "mean", **ONE_SEGMENT[way](4)).tolist() == [float(large[0])]


@pytest.mark.parametrize("width", [1, 4])
def test_sums_of_millions_of_terms(width):
    rows = 3_000_000
    data = np.full((rows, width), 0.1, np.float32)
    ids = np.zeros(rows, np.int32)
    ids[0] = 1  # Unsorted, so that it is scattered.
    exact = float(np.float32(0.1)) * rows
    for segments in {"lengths": [rows]}, {"ids": ids}, {"segments": dm.Segments.from_ids(ids)}:
        assert_allclose(dm.segment_reduce(data, **segments)[0], exact, rtol=1e-5)
    assert_allclose(dm.embedding_bag(data[:2], ids, "sum", lengths=[rows]), exact, rtol=1e-5)
    upstream = np.full((1, width), 0.1, np.float32)
    grad = gradient(data[:2], indices=ids, lengths=[rows], upstream=upstream)
    assert_allclose(grad[0], exact, rtol=1e-5)
    assert_allclose(dm.segment_softmax(data, lengths=[rows])[-1], 1 / rows, rtol=1e-5)


def test_attention_with_a_weight_for_each_head():
    rng = np.random.default_rng(0)
    nodes, scores = rng.normal(size=(5, 2, 3)), rng.normal(size=(8, 2, 1))
    source, target = rng.integers(0, 5, (2, 8))
    expected = np.zeros_like(nodes)
    np.add.at(expected, target, nodes[source] * scores)
    got = dm.segment_reduce(nodes, indices=source, ids=target, weights=scores, num_segments=5)
    assert_allclose(got, expected)


@pytest.mark.parametrize(("reduce", "empty"), [("sum", 0), ("logsumexp", -inf), ("std", nan)])
def test_a_table_of_no_rows_is_never_read(reduce, empty):
    table = np.lib.stride_tricks.as_strided(guards.garbage(0, np.float32), (0, 1), (0, 0))
    got = dm.embedding_bag(table, np.full((2, 5), -1), reduce, padding_idx=-1)
    assert_array_equal(got, np.full((2, 1), empty))


@pytest.mark.parametrize(
    ("heads", "size"),
    [(8, 8), (4, 16), (2, 64), (3, 4), (8, 7), (5, 48), (2, 2), (32, 32), (3, 128)],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weights_for_each_head(heads, size, dtype):
    rng = np.random.default_rng(0)
    table, grad = rng.standard_normal((2, 9, heads, size)).astype(dtype)
    indices, ids = rng.integers(9, size=(2, 70))
    weights, expected = (
        rng.standard_normal((70, heads, 1)).astype(dtype),
        np.zeros((2, *table.shape)),
    )
    options = {"indices": indices, "ids": ids, "num_segments": 9, "weights": weights}
    out, pullback = dm.vjp(dm.segment_reduce, table, **options)
    np.add.at(expected[0], ids, table[indices] * weights)
    np.add.at(expected[1], indices, grad[ids] * weights)
    grads = pullback(grad)
    np.testing.assert_allclose([out, grads["data"]], expected, atol=2e-5)
    of_weights = (grad[ids] * table[indices]).sum(-1, np.float64, keepdims=True)
    np.testing.assert_allclose(grads["weights"], of_weights, atol=2e-5)


@pytest.mark.parametrize("op", [dm.reduce_front, dm.reduce_back])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min", "logsumexp", "prod"])
def test_a_reduction_over_no_axes_passes_each_gradient_on(op, reduce):
    x = np.arange(1.0, 6)
    weights = {"weights": x + 2} if reduce == "mean" else {}
    out, pullback = dm.vjp(op, x, reduce, num_dims=0, **weights)
    np.testing.assert_allclose([out, pullback(10 * x)["x"]], [x, 10 * x])
