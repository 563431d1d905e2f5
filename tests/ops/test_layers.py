"""Norms, activations, losses and resampling: beside PyTorch, at their edges, and at any size."""

import ml_dtypes
import numpy as np
import pytest

import demitasse as dm
from demitasse.runtime import cache, counters
from demitasse.testing import Subject, check_gradient
from tests.ops import reference_layers as reference
from tests.support.checks import assert_close, check_gradients, check_values, on_any_threads

INF, NAN = np.inf, np.nan
NORMS = {
    "layer_norm": {},
    "batch_norm": {},
    "instance_norm": {},
    "group_norm": {"groups": 2},
}


def normal(*shape, dtype=np.float64):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


X, SIX, LAST = normal(3, 6, 7, 10), normal(6), normal(10)
CLASSES = np.random.default_rng(0).integers(0, 6, (3, 7, 10))
PILLOW = {"antialias": True, "exclude_outside": True, "cubic_coefficient": -0.5}
LOSS = {"ignore_index": 2, "label_smoothing": 0.2}
# Our operator, its arrays and options, and the same in `torch.nn.functional`.
PEERS = [
    ("layer_norm", [X, LAST, -LAST], {}, lambda f, x, *more: f.layer_norm(x, [10], *more)),
    ("layer_norm", [X], {"axis": 2}, lambda f, x: f.layer_norm(x, [7, 10])),
    ("rms_norm", [X, LAST], {}, lambda f, x, scale: f.rms_norm(x, [10], scale, 1e-5)),
    ("batch_norm", [X, SIX, -SIX], {}, lambda f, x, *y: f.batch_norm(x, None, None, *y, True)),
    (
        "batch_norm",
        [X, SIX],
        {"mean": SIX, "variance": SIX**2},
        lambda f, x, scale: f.batch_norm(x, scale.detach(), scale.detach() ** 2, scale),
    ),
    ("instance_norm", [X, SIX, -SIX], {}, lambda f, x, *y: f.instance_norm(x, None, None, *y)),
    ("group_norm", [X], {"groups": 3}, lambda f, x: f.group_norm(x, 3)),
    ("relu", [X.round()], {}, lambda f, x: f.relu(x)),
    ("gelu", [X], {}, lambda f, x: f.gelu(x)),
    ("gelu", [X], {"approximate": "tanh"}, lambda f, x: f.gelu(x, approximate="tanh")),
    ("log_softmax", [X], {}, lambda f, x: f.log_softmax(x, -1)),
    ("cross_entropy", [X, CLASSES], {}, lambda f, x, t: f.cross_entropy(x, t)),
    (
        "cross_entropy",
        [X, CLASSES],
        {"weights": SIX**2, **LOSS},
        lambda f, x, t: f.cross_entropy(x, t, x.new_tensor(SIX**2), **LOSS),
    ),
    (
        "cross_entropy",
        [X[0, 0], X[1, 1] ** 2],
        {"weights": LAST**2, "label_smoothing": 0.2},
        lambda f, x, t: f.cross_entropy(x, t, x.new_tensor(LAST**2), label_smoothing=0.2),
    ),
    *[
        (
            "pad",
            [X],
            {"padding": [(0, 0), (0, 0), (1, 2), (3, 0)], "mode": ours},
            lambda f, x, mode=theirs: f.pad(x, (3, 0, 1, 2), mode),
        )
        for ours, theirs in [("edge", "replicate"), ("reflect", "reflect"), ("wrap", "circular")]
    ],
    *[
        ("resize", [X], {"size": (11, 4), **ours}, lambda f, x, y=y: f.interpolate(x, (11, 4), **y))
        for ours, y in [
            ({}, {"mode": "nearest-exact"}),
            ({"coordinates": "asymmetric", "rounding": "floor"}, {"mode": "nearest"}),
            ({"mode": "linear"}, {"mode": "bilinear"}),
            ({"mode": "cubic"}, {"mode": "bicubic"}),
            (
                {"mode": "cubic", "coordinates": "align_corners"},
                {"mode": "bicubic", "align_corners": True},
            ),
            ({"mode": "linear", **PILLOW}, {"mode": "bilinear", "antialias": True}),
            ({"mode": "cubic", **PILLOW}, {"mode": "bicubic", "antialias": True}),
        ]
    ],
]


@pytest.mark.parametrize(("name", "arrays", "options", "peer"), PEERS, ids=[x[0] for x in PEERS])
def test_results_and_gradients_are_pytorchs(name, arrays, options, peer):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    expected = peer(torch.nn.functional, *tensors)
    got, pullback = dm.vjp(getattr(dm, name), *arrays, **options)
    assert_close(got, expected.detach().numpy(), slack=100)
    expected.backward(torch.tensor(upstream := np.asarray(normal(*got.shape))))
    wanted = [x.grad.numpy() for x in tensors if x.requires_grad]
    for grad, theirs in zip(pullback(upstream).values(), wanted, strict=False):
        assert_close(grad, theirs, slack=100)


@pytest.mark.parametrize("name", NORMS)
def test_a_large_mean_takes_no_digits(name):
    x = normal(5, 4, 300, dtype=np.float32) + np.float32(1e6)
    check_values(name, {"x": x, **NORMS[name]})
    upstream = normal(4, 5, 300).reshape(x.shape)
    narrow, wide = (
        dm.vjp(getattr(dm, name), y, **NORMS[name])[1](upstream)["x"]
        for y in (x, x - np.float64(1e6))
    )
    assert_close(narrow, wide, slack=4)
    assert not getattr(dm, name)(np.full_like(x, 1e30), **NORMS[name]).any()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_squares_of_halves_do_not_overflow(dtype):
    for name in "layer_norm", "rms_norm":
        y = check_values(name, {"x": (normal(3, 70) * 1e4).astype(dtype)})
        assert y.dtype == dtype


@pytest.mark.parametrize("width", [4097, 100_003, (1 << 18) + 1])
def test_long_rows(width):
    x = normal(2, width, dtype=np.float32) + 3
    check_values("layer_norm", {"x": x, "scale": x[0]})
    check_values("cross_entropy", {"logits": x, "targets": np.array([0, width - 1])})


def test_the_same_bits_on_any_threads(threads):
    x, targets = normal(700, 300, dtype=np.float32), np.arange(700) % 300

    def call():
        y, pullback = dm.vjp(lambda x, s: dm.cross_entropy(dm.layer_norm(x, s), targets), x, x[0])
        return y, *pullback(y).values()

    on_any_threads(threads, call)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "log_softmax"])
def test_one_pass_over_memory(name):
    found = dm.infer(getattr(dm, name), dm.Spec((100, 384), "float32"))
    assert found.bytes_read < 1.01 * 100 * 384 * 4 > found.bytes_written


def test_what_is_not_finite_stays_in_its_row():
    x = np.array([[INF, 1, 2], [1, NAN, 2], [1, 2, -INF], [1, 2, 3]], np.float32)
    y = dm.layer_norm(x)
    assert np.isnan(y[:3]).all()
    assert_close(y[3], reference.layer_norm(x[3]))


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_of_infinities(axis):
    x = [[-INF, 0, 0], [-INF, -INF, -INF], [INF, 0, INF], [NAN, 0, 1], [NAN, -INF, -INF]]
    half = np.log(0.5)
    expected = [[-INF, half, half], [-INF] * 3, [half, -INF, half], [NAN] * 3, [NAN] * 3]
    y, pullback = dm.vjp(dm.log_softmax, np.moveaxis(x, 1, axis), axis)
    np.testing.assert_allclose(np.moveaxis(y, axis, 1), expected)
    grad = np.moveaxis(pullback(np.ones(y.shape))["x"], axis, 1)
    np.testing.assert_allclose(grad[:2], [[1, -0.5, -0.5], [0, 0, 0]])


def test_a_log_near_0_keeps_its_digits():
    x = np.array([[0, -40]], np.float32)
    np.testing.assert_allclose(dm.log_softmax(x)[0, 0], -np.exp(-40), rtol=1e-5)
    np.testing.assert_allclose(dm.cross_entropy(x, [0]), np.exp(-40), rtol=1e-5)


@pytest.mark.parametrize("targets", [[1], [[0.0, 1, 0]]])
@pytest.mark.parametrize("weights", [None, [1.0, 1, 1]])
def test_a_class_that_is_ruled_out_costs_nothing(targets, weights):
    loss, pullback = dm.vjp(dm.cross_entropy, np.array([[-INF, 0, 0]]), targets, weights)
    np.testing.assert_allclose(loss, np.log(2))
    grads = pullback(np.ones(()))
    np.testing.assert_allclose(grads["logits"], [[0, -0.5, 0.5]])
    assert dm.cross_entropy([[0, -INF, 0]], targets, weights) == INF


def test_a_batch_that_is_all_ignored_has_no_gradient():
    loss, pullback = dm.vjp(dm.cross_entropy, normal(2, 3), [-100, -100], ignore_index=-100)
    assert np.isnan(loss)
    assert not pullback(np.ones(()))["logits"].any()


@pytest.mark.parametrize(
    ("op", "options"), [(dm.relu, {}), (dm.gelu, {}), (dm.gelu, {"approximate": "tanh"})]
)
def test_activations_far_from_0(op, options):
    x = np.array([-INF, -1e30, -200, 200, 1e30, INF, NAN], np.float32)
    y, pullback = dm.vjp(op, x, **options)
    np.testing.assert_array_equal(y, np.maximum(x, 0))
    np.testing.assert_array_equal(pullback(np.ones_like(x))["x"][:-1], [0, 0, 0, 1, 1, 1])


def test_an_infinite_neighbour_with_no_weight_does_not_count():
    y = dm.resize([[[1.0, INF, 3]]], 5, mode="linear", coordinates="align_corners")
    assert y.tolist() == [[[1, INF, INF, INF, 3]]]


def test_a_gradient_through_several_layers():
    def net(x, scale):
        y = dm.resize(dm.pad(x, [(0, 0), (0, 0), (1, 2)], "reflect"), 5, mode="cubic")
        return dm.cross_entropy(dm.gelu(dm.layer_norm(y, scale)), [[0, 4]], axis=-1)

    for wrt in 0, 1:
        check_gradient(Subject.of(net, "x", "scale"), [normal(1, 2, 4), normal(5)], wrt)


STREAMS = {
    "layer_norm": lambda a, b: {"x": normal(a, b), "scale": normal(b), "eps": 1 / a},
    "rms_norm": lambda a, b: {"x": normal(2, a, b), "axis": 1},
    "batch_norm": lambda a, b: {"x": normal(a, 3, b)},
    "instance_norm": lambda a, b: {"x": normal(2, a, b, 2), "layout": "channels_last"},
    "group_norm": lambda a, b: {"x": normal(a, 4, b), "groups": 2},
    "log_softmax": lambda a, b: {"x": normal(a, b)},
    "cross_entropy": lambda a, b: {"logits": normal(a, b), "targets": np.arange(a) % b},
    "gather": lambda a, b: {"data": normal(a, 4), "indices": -np.arange(b) % a - 2},
    "pad": lambda a, b: {"x": normal(a), "padding": (3 * b, b), "mode": "reflect"},
    "resize": lambda a, b: {"x": normal(1, 2, b), "size": [a], "mode": "cubic", "antialias": True},
}


@pytest.mark.parametrize("name", STREAMS)
def test_new_sizes_trace_nothing(name):
    cache.clear()
    leaks, op = counters.leaks, getattr(dm, name)
    for turn in range(9):
        traces, arguments = counters.traces, STREAMS[name](11 + turn, 40 + 3 * turn)
        check_values(name, arguments)
        y, pullback = dm.vjp(op, **arguments)
        pullback(y)
        assert turn < 5 or counters.traces == traces
    check_gradients(np.random.default_rng(0), name, arguments)
    assert counters.leaks == leaks


ONES, IMAGE = np.ones((2, 3)), np.ones((1, 2, 4, 4))
BAD = [
    (
        lambda: dm.layer_norm(ONES, [1, 2]),
        ValueError,
        "scale has shape (2,), but must have shape (3,)",
    ),
    (lambda: dm.layer_norm(ONES, bias=ONES), ValueError, "bias has shape (2, 3)"),
    (lambda: dm.layer_norm(1.0), IndexError, "axis is -1, but x has 0 axes"),
    (lambda: dm.layer_norm(ONES, eps=-1), ValueError, "eps is -1, but must be at least 0"),
    (lambda: dm.layer_norm(ONES * 1j), TypeError, "x has dtype complex128"),
    (lambda: dm.rms_norm(ONES, ["a"] * 3), TypeError, "scale has dtype <U1"),
    (lambda: dm.rms_norm(ONES, axis=2), IndexError, "axis is 2, but x has 2 axes"),
    (lambda: dm.batch_norm([1.0]), ValueError, "must have at least 2 axes"),
    (lambda: dm.batch_norm(ONES, mean=ONES[0]), ValueError, "only one of mean and variance"),
    (lambda: dm.batch_norm(IMAGE, layout="NWC"), ValueError, "layout is NWC"),
    (lambda: dm.instance_norm(ONES), ValueError, "must have at least 3 axes"),
    (lambda: dm.instance_norm(IMAGE, layout="last"), ValueError, "layout is 'last'"),
    (lambda: dm.group_norm(ONES, 2), ValueError, "groups is 2, but must divide the 3 channels"),
    (lambda: dm.group_norm(ONES, 0), ValueError, "groups is 0, but must be at least 1"),
    (lambda: dm.relu(["a"]), TypeError, "x has dtype <U1"),
    (lambda: dm.gelu(ONES, approximate=True), TypeError, "must be one of none, tanh"),
    (lambda: dm.log_softmax(ONES, 1.0), TypeError, "axis is 1.0, but must be an integer"),
    (
        lambda: dm.cross_entropy(ONES, [0, 3]),
        IndexError,
        "targets[1] is 3, but there are 3 classes",
    ),
    (lambda: dm.cross_entropy(ONES, [-100, 0]), IndexError, "targets[0] is -100"),
    (lambda: dm.cross_entropy(ONES[:, :0], [0, 0]), IndexError, "there are 0 classes"),
    (lambda: dm.cross_entropy(ONES, [0]), ValueError, "but must have shape (2,)"),
    (
        lambda: dm.cross_entropy(ONES, [0.0, 1]),
        ValueError,
        "dtype float64, but must have shape (2, 3)",
    ),
    (lambda: dm.cross_entropy(ONES, [True, False]), TypeError, "targets has dtype bool"),
    (lambda: dm.cross_entropy(ONES, [0, 1], [1, 2]), ValueError, "weights has shape (2,)"),
    (lambda: dm.cross_entropy(ONES, ONES, ignore_index=0), ValueError, "ignore_index is 0"),
    (lambda: dm.cross_entropy(ONES, ONES, label_smoothing=2), ValueError, "from 0 to 1"),
    (lambda: dm.cross_entropy(ONES, ONES, reduction="avg"), ValueError, "reduction is 'avg'"),
    (lambda: dm.gather(ONES, [0, 2]), IndexError, "indices[1] is 2, but data has 2 rows"),
    (
        lambda: dm.gather(ONES, [-4], 1),
        IndexError,
        "indices[0] is -4, but data has 3 rows on axis 1",
    ),
    (lambda: dm.gather(ONES, [0.0]), TypeError, "indices has dtype float64"),
    (lambda: dm.pad(ONES, -1), ValueError, "padding is -1, but must be at least 0"),
    (lambda: dm.pad(ONES, [(1, 1)]), ValueError, "a pair for each of 2 axes"),
    (lambda: dm.pad(ONES, 1.5), TypeError, "padding is 1.5, but must be an integer"),
    (lambda: dm.pad(ONES, 1, "mirror"), ValueError, "mode is 'mirror'"),
    (lambda: dm.pad(ONES, 2**40), ValueError, "too large for memory"),
    (lambda: dm.pad(ONES, 2**62, "wrap"), ValueError, "too large for memory"),
    (lambda: dm.pad(ONES[:0], 1, "edge"), ValueError, "an axis of size 0 cannot be padded"),
    (lambda: dm.pad([1], 1, fill_value=0.5), ValueError, "fill_value is 0.5, which int64 cannot"),
    (lambda: dm.pad(ONES, 1, fill_value=[1, 2]), ValueError, "fill_value has shape (2,)"),
    (lambda: dm.resize(IMAGE), ValueError, "exactly one of size and factor"),
    (lambda: dm.resize(ONES, 2), ValueError, "1 to 3 spatial axes"),
    (lambda: dm.resize(IMAGE, (1, 2, 3)), ValueError, "one each for 2 spatial axes"),
    (lambda: dm.resize(IMAGE, -1), ValueError, "size is -1, but must be at least 0"),
    (lambda: dm.resize(IMAGE, 2**40 + 1), ValueError, "too large for memory"),
    (lambda: dm.resize(IMAGE, factor=0), ValueError, "factor is 0"),
    (lambda: dm.resize(IMAGE, factor=[2]), ValueError, "one each for 2 spatial axes"),
    (lambda: dm.resize(IMAGE[..., :0], 2), ValueError, "an empty axis cannot be resized"),
    (lambda: dm.resize(IMAGE, 2, mode="area"), ValueError, "mode is 'area'"),
]


@pytest.mark.parametrize(("call", "kind", "text"), BAD, ids=[case[2] for case in BAD])
def test_bad_input(call, kind, text):
    with pytest.raises(kind) as caught:
        call()
    assert isinstance(caught.value, dm.Error)
    assert text in str(caught.value)


@pytest.mark.parametrize("name", [*NORMS, "rms_norm"])
@pytest.mark.parametrize(("dtype", "scale"), [("f4", 2.0**70), ("f4", 2.0**110), ("f8", 2.0**900)])
def test_norms_of_values_whose_squares_overflow(name, dtype, scale):
    x, grad = X.astype(dtype), X[::-1].astype(dtype)
    options = {"eps": 0, **NORMS.get(name, {})}
    (y, pullback), (expected, of_expected) = (
        dm.vjp(getattr(dm, name), each, **options) for each in (x * scale, x)
    )
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(pullback(grad)["x"] * scale, of_expected(grad)["x"], atol=1e-4)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("factor", [2, 1.5])
def test_the_nearest_element_keeps_the_sign_of_zero(layout, factor):
    x = np.float32([-0.0, 0.0] * 8).reshape(1, 4, 2, 2)
    y, of_ones = (dm.resize(each, factor=factor, layout=layout) for each in (x, np.copysign(1, x)))
    np.testing.assert_array_equal(np.copysign(1, y), of_ones)


@pytest.mark.parametrize("huge", [np.float32(1e20), np.float64(1e200)])
@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (dm.layer_norm, (3,)),
        (dm.batch_norm, (3, 1)),
        (dm.instance_norm, (1, 1, 3, 1)),
        (lambda x: dm.group_norm(x, 1), (1, 3, 1)),
    ],
)
def test_norms_of_huge_values_that_cancel(norm, shape, huge):
    found = norm(np.array([0, huge, -huge], huge.dtype).reshape(shape))
    np.testing.assert_allclose(found.ravel(), np.sqrt(1.5) * np.float32([0, 1, -1]), 1e-6)
