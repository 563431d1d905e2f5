"""`dm.vjp` and `dm.infer` of functions that are built from operators and views."""

from collections import namedtuple

import numpy as np
import pytest

import demitasse as dm
from demitasse.runtime import counters
from demitasse.testing import Subject, check_gradient

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(3, 4, 5)), RNG.normal(size=(5, 2))

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.transpose(2, 0, 1),
    "reversed": lambda x: x.T[::-1, :, ::-1],
    "sliced": lambda x: x[1:, ::2, -2:0:-1],
    "picked": lambda x: x[-1, ..., None, 2],
    "reshaped": lambda x: x.reshape(2, -1)[:, 3:].reshape(-1),
    "copied": lambda x: x.transpose(1, 0, 2).reshape(4, 15).T,
    "overlapping": lambda x: x[:, 1:] * x[:, :-1] + x[0, 0],
    "empty": lambda x: x[:, 2:2],
    "arithmetic": lambda x: (2 - x) / (x * x + 1.5) @ W - -x[..., :2] + np.ones(2) * x[..., 3:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), np.flip(np.flip(X).copy())])
def test_values_and_gradients_of_views_are_numpys(view, x):
    out, pullback = dm.vjp(view, x)
    np.testing.assert_allclose(out, view(X))
    assert out.flags.c_contiguous
    assert not np.shares_memory(out, x)
    grad, steps = RNG.normal(size=out.shape), 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    expected = [((view(X + step) - view(X - step)) * grad).sum() / 2e-6 for step in steps]
    np.testing.assert_allclose(pullback(grad)["x"].ravel(), expected, atol=1e-7)
    assert dm.infer(view, dm.Spec(X.shape, X.dtype)).outputs == [dm.Spec(out.shape, out.dtype)]


@pytest.mark.parametrize("name", ["sliced", "reversed", "overlapping", "arithmetic"])
def test_second_derivatives_of_views(name):
    def function(x):
        return dm.sum_squares(dm.softmax(VIEWS[name](x)))

    def gradient(x):
        return dm.vjp(function, x)[1](1.0)["x"]

    direction = RNG.normal(size=X.shape)
    first, again = dm.vjp(dm.vjp(function, X)[1], np.array(1.0))
    np.testing.assert_array_equal(first["x"], gradient(X))
    expected = (gradient(X + 1e-6 * direction) - gradient(X - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(again({"x": direction})["x"], expected, atol=1e-7)


def test_a_convolution_a_transpose_a_slice_and_a_norm():
    def function(x, w):
        y = dm.conv(x, w, padding=1).transpose(0, 2, 3, 1)[:, 1:, ::2]
        return dm.layer_norm(y)

    inputs = RNG.normal(size=(2, 3, 5, 6)), RNG.normal(size=(4, 3, 3, 3))
    for wrt in 0, 1:
        check_gradient(Subject.of(function, "x", "w"), inputs, wrt)


def test_lists_of_parameters_integers_and_several_results():
    def function(layers, ids, scale):
        h = dm.segment_reduce(layers[0] @ layers[1], "max", ids=ids)
        return h * scale, dm.top_k(h, 1)[1]

    (out, best), pullback = dm.vjp(function, [X[0], W], np.array([1, 0, 1, 2]), 3)
    product = X[0] @ W
    np.testing.assert_allclose(out, 3 * np.stack([product[1], product[::2].max(0), product[3]]))
    assert best.ravel().tolist() == out.argmax(1).tolist()
    grads = pullback(np.ones_like(out))
    assert [[each.shape for each in grad] for grad in grads.values()] == [[(4, 5), (5, 2)]]
    np.testing.assert_allclose(grads["layers"][0][1], 3 * W.sum(1))


def test_a_result_is_the_callers_but_what_a_gradient_reads_is_watched():
    weights = W.copy()

    def function(x, weights):
        y = x @ weights
        return y, y * y

    (y, _), pullback = dm.vjp(function, X, weights)
    y[...] = 0
    grads = [np.zeros_like(y), np.ones_like(y)]
    np.testing.assert_allclose(pullback(grads)["x"], 2 * X @ W @ W.T)
    weights += 1
    with pytest.raises(dm.Error, match="has changed since the call"):
        pullback(grads)
    np.testing.assert_allclose(dm.vjp(function, X, weights)[0][0], X @ (W + 1))


def test_a_function_may_refill_what_it_closes_over():
    mask, ids = np.zeros(3), np.array([0, 1])

    def function(x):
        total = x * 0
        for place in range(3):
            mask[:] = np.eye(3)[place] * (place + 1)
            total += x * mask
        picked = dm.gather(x, ids)
        ids[:] += 1
        return total, picked

    (total, picked), pullback = dm.vjp(function, [1.0, 2, 3])
    mask[:] = 9
    assert (total.tolist(), picked.tolist()) == ([1, 4, 9], [1, 2])
    assert pullback([np.ones(3), np.ones(2)])["x"].tolist() == [2, 3, 3]


def test_a_large_array_is_not_copied_and_so_must_not_be_refilled():
    large = np.ones(1 << 22)

    def function(x, refills):
        total = dm.sum_squares(x * large)
        large[5] += refills
        return total

    out, pullback = dm.vjp(function, np.ones(1), 0)
    assert (out, pullback(1.0)["x"].tolist()) == (1 << 22, [1 << 23])
    with pytest.raises(dm.Error, match=r"changes an array of shape \(4194304,\)"):
        dm.vjp(function, np.ones(1), 1)
    with pytest.raises(dm.Error, match="has changed since the call"):
        pullback(1.0)


def test_an_update_in_place_shows_under_every_name():
    def function(x):
        same = y = x * 1
        y += 1
        y *= W[:, 0]
        return same

    np.testing.assert_allclose(dm.vjp(function, X)[0], function(X))


def test_arguments_and_results_may_be_nested():
    Pair = namedtuple("Pair", "ids table")

    def function(layers, named, pair):
        h = dm.embedding_bag(pair.table, pair.ids, "sum", sparse_grad=True)
        for weight, bias in layers:
            h = h * weight + bias
        return h, {"state": (h * named["scale"], dm.top_k(h, 1)), "alone": (h,)}

    one, layers = np.ones((1, 2)), [(np.full(2, 2.0), np.zeros(2)), (np.full(2, 3.0), np.zeros(2))]
    named, pair = {"steps": 3, "scale": np.array(5.0)}, Pair(np.array([[1]]), np.eye(2))
    pullback = dm.vjp(function, layers, named, pair)[1]
    grads = pullback((one, {"state": (one, np.zeros((1, 1))), "alone": (one,)}))
    assert np.array(grads["layers"]).tolist() == [[[0, 21], [21, 21]], [[0, 14], [7, 7]]]
    assert grads["named"] == {"steps": None, "scale": 6}
    assert (grads["pair"].ids, grads["pair"].table.values.tolist()) == (None, [[42, 42]])


def test_a_function_may_infer():
    assert dm.vjp(lambda x: x * dm.infer(dm.relu, x).outputs[0].shape[0], W)[0][0, 0] == 5 * W[0, 0]


def test_a_sparse_gradient_passes_through_a_function():
    def function(table):
        return dm.embedding_bag(table, [[3, 1], [1, 1]], "sum", sparse_grad=True) * 2

    grad = dm.vjp(function, W)[1](np.ones((2, 2)))["table"]
    assert (grad.indices.tolist(), grad.values.tolist()) == ([1, 3], [[6, 6], [2, 2]])
    with pytest.raises(dm.Error, match="must be an argument used once"):
        dm.vjp(lambda table: function(table) + table[:2], W)[1](np.ones((2, 2)))


def test_the_cost_of_a_function_is_that_of_its_operators():
    def function(x, w):
        return dm.softmax(x @ w)

    parts = dm.infer(dm.matmul, X, W), dm.infer(dm.softmax, X @ W)
    assert dm.infer(function, X, W).flops == sum(part.flops for part in parts)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x: x * (x > 0), "has no values yet"),
        (lambda x: x if x[0, 0, 0] else -x, "has no values yet"),
        (lambda x: np.exp(x), "has no values yet"),
        (lambda x: x * (x == 0), "has no values yet"),
        (lambda x: x[[0, 1]], "use dm.gather"),
        (lambda x: x[3], "has no place 3"),
        (lambda x: x[0, 0, 0, 0], "does not fit"),
        (lambda x: x.reshape(7, -1), "cannot take the shape"),
        (lambda x: x + W, "must broadcast"),
        (lambda x: dm.matmul(x, x), "matmul: "),
        (lambda x: dm.segment_reduce(x, ids=[0, 1, 5], num_segments=2), r"ids\[2\] is 5"),
        (lambda x: dm.fake_quantize(x, 2, 1), "high must be above low"),
        (lambda x: dm.optim.sgd(x, x, lr=1), "cannot write"),
        (lambda x: 3, "must give arrays"),
        (lambda x: dm.vjp(lambda y: x * y, X)[0], "another call"),
        (lambda x: dm.vjp(lambda y: y, x)[0], "vjp is nested"),
        (lambda x: dm.vjp(dm.relu, x)[0], "vjp is nested"),
        (lambda x: x.__iadd__(1), "cannot be changed"),
        (lambda x: (x * 2)[0].__imul__(3), "cannot be changed"),
        (lambda x: (x[0] * 2).__iadd__(x), "cannot hold"),
        (lambda x: x.reshape(), "cannot take the shape"),
    ],
)
def test_what_cannot_be_traced_is_refused(function, text):
    with pytest.raises(dm.Error, match=text):
        dm.vjp(function, X)


def test_a_function_is_compiled_again_only_if_its_trace_differs():
    def slopes(scale, axis):
        before = counters.traces
        grad = dm.vjp(lambda x: (x * scale).transpose(axis, 1 - axis)[0], X[0, :2, :2])[1]([1, 1])
        return grad["x"].tolist(), counters.traces > before

    assert slopes(7.5, 0) == ([[7.5, 7.5], [0, 0]], True)
    assert slopes(7.5, 0) == ([[7.5, 7.5], [0, 0]], False)
    assert slopes(8.5, 0) == ([[8.5, 8.5], [0, 0]], True)
    assert slopes(8.5, 1) == ([[8.5, 0], [8.5, 0]], True)


def test_a_result_of_integers_passes_no_gradient():
    _, pullback = dm.vjp(lambda x: x.astype(np.int32), np.float32([1.5, 2.5]))
    assert pullback(np.ones(2, np.float32))["x"].tolist() == [0, 0]


def test_a_check_is_made_though_its_result_is_not_used():
    def function(x):
        dm.check_numerics(x)
        return x * 2

    assert dm.vjp(function, np.float32([1, 2]))[1]([1.0, 1])["x"].tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"x\[1\] is nan"):
        dm.vjp(function, np.float32([1, np.nan]))


@pytest.mark.parametrize(
    ("then", "shape"),
    [
        (lambda y: y @ np.ones((3, 2), np.float32), (None, 2)),
        (lambda y: y.reshape(-1), (None,)),
        (lambda y: y[0], (3,)),
        (lambda y: dm.layer_norm(y).T, (3, None)),
    ],
)
def test_infer_follows_a_size_that_depends_on_values(then, shape):
    specs = dm.Spec((4, 3), "float32"), dm.Spec(4, "int64")
    found = dm.infer(lambda x, ids: then(dm.segment_reduce(x, ids=ids)), *specs)
    assert (found.outputs, found.bytes_written) == ([dm.Spec(shape, "float32")], None)
    with pytest.raises(ValueError, match="stands for a size that depends on values"):
        dm.infer(lambda x, ids: x + dm.segment_reduce(x, ids=ids), *specs)
