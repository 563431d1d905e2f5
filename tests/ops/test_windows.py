"""Window geometry, the edge cases of pools, and bad input to windowed operators."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import demitasse as dm
from tests.ops import reference_windows as reference
from tests.support.checks import assert_close, on_any_threads

LAYOUTS = ["channels_first", "channels_last"]


@pytest.mark.parametrize(
    ("options", "size", "output", "pads"),
    [
        ({"padding": "valid"}, 10, 4, (0, 0)),
        ({"padding": "same"}, 9, 5, (1, 2)),
        ({"padding": "same_lower"}, 9, 5, (2, 1)),
        ({"padding": "same_centered", "stride": 9}, 9, 1, (-2, -3)),
        ({"padding": "same", "stride": 9}, 9, 1, (0, 0)),
        ({"padding": "causal", "dilation": 2}, 9, 5, (6, 0)),
        ({"padding": (2, 0), "ceil_mode": True}, 9, 5, (2, 0)),
        ({"padding": (0, 3), "ceil_mode": True, "stride": 3}, 6, 2, (0, 3)),
        ({"padding": "same", "transposed": True}, 5, 10, (1, 1)),
        ({"padding": "causal", "transposed": True}, 5, 10, (0, 2)),
        ({"padding": 1, "transposed": True, "output_padding": 1}, 5, 11, (1, 1)),
    ],
)
def test_known_geometry(options, size, output, pads):
    window = dm.Window(4, **{"stride": 2} | options)
    assert (window.output_size(size), window.pads([size])) == ((output,), (pads,))


@given(
    st.integers(1, 40),
    st.tuples(*[st.integers(1, 6)] * 3),
    st.sampled_from(["same", "same_lower", "same_centered", "causal", 16, (30, 1)]),
    st.booleans(),
)
def test_any_geometry(size, numbers, padding, ceil_mode):
    kernel, stride, dilation = numbers
    window = dm.Window(
        kernel, stride=stride, dilation=dilation, padding=padding, ceil_mode=ceil_mode
    )
    extent = (kernel - 1) * dilation + 1
    expected = reference.placement(size, extent, stride, padding, ceil_mode)
    assert (*window.output_size(size), *window.pads(size)[0]) == expected


def test_a_window_is_a_value():
    window = dm.Window([3, 3], padding=[[0, 1], [1, 0]])
    assert {window, pickle.loads(pickle.dumps(window))} == {
        dm.Window((3, 3), padding=window.padding)
    }
    assert b"demitasse." not in pickle.dumps(window)


def test_layouts_have_short_names():
    x = np.arange(24.0).reshape(1, 2, 3, 4)
    for short, long in ("NCHW", "channels_first"), ("NHWC", "channels_last"):
        assert_array_equal(dm.avg_pool(x, 2, layout=short), dm.avg_pool(x, 2, layout=long))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", [(2, 3), (3, 2, 2), (13,)])
def test_max_pool_with_ties_nan_and_minus_infinity(layout, kernel, each_target):
    rng = np.random.default_rng(0)
    x = rng.choice([-inf] * 30 + [-2, -1] * 3 + [nan], (2, 5, *[4 * k + 1 for k in kernel]))
    x = reference.back(x.astype(np.float32), layout)
    options = {"stride": 2, "padding": 1, "dilation": 2, "layout": layout}
    expected = reference.max_pool(x, kernel, return_indices=True, **options)
    assert_array_equal(dm.max_pool(x, kernel, **options), expected[0])
    for got, wanted in zip(
        dm.max_pool(x, kernel, return_indices=True, **options), expected, strict=True
    ):
        assert_array_equal(got, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("ties", "expected"),
    [("first", [0, 11, 0, 100]), ("split", [0, 6, 5, 100]), ("all", [0, 11, 10, 100])],
)
def test_gradient_of_tied_maxima(layout, ties, expected):
    x = reference.back(np.tile([1.0, 5, 5, 7], (1, 3, 1)), layout)
    _, pullback = dm.vjp(dm.max_pool, x, 2, stride=1, ties=ties, layout=layout)
    grad = pullback(reference.back(np.tile([1.0, 10, 100], (1, 3, 1)), layout))["x"]
    assert reference.first(grad, layout).tolist() == [[expected] * 3]


def test_overhang_never_counts_in_an_average():
    options = {"stride": 2, "padding": (1, 0), "ceil_mode": True}
    x = [[[3.0, 6, 9, 12, 18]]]
    assert dm.avg_pool(x, 3, **options).tolist() == [[[4.5, 9, 15]]]
    assert dm.avg_pool(x, 3, count_include_pad=True, **options).tolist() == [[[3, 9, 15]]]


@pytest.mark.parametrize("p", [1, 2, 3.5, 60])
def test_lp_pool_at_the_ends_of_the_range(p):
    x = np.float32([[[0, 0, 0, -2, 3e30, 3e30, 1e-30, -1e-30, inf, 1]]])
    out, pullback = dm.vjp(dm.lp_pool, x, 2, p=p)
    root = 2 ** (1 / p)
    assert_allclose(out[0, 0], [0, 2, 3e30 * root, 1e-30 * root, inf], rtol=1e-6)
    slope = root / 2
    expected = [0, 0, 0, -1, slope, slope, slope, -slope, 1, p == 1]
    assert_allclose(pullback(np.ones_like(out))["x"][0, 0], expected, rtol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool", {"kernel": 3, "stride": 2, "padding": 1}),
        ("avg_pool", {"kernel": 3, "stride": 1, "padding": "same"}),
        ("upsample", {"factor": 2, "mode": "linear"}),
        ("im2col", {"kernel": 2}),
    ],
)
def test_large_images_on_any_threads(name, options, layout, threads):
    x = np.random.default_rng(0).standard_normal((3, 21, 150, 140), np.float32)
    x = np.ascontiguousarray(reference.back(x, layout))

    def step():
        out, pullback = dm.vjp(getattr(dm, name), x, layout=layout, **options)
        return out, pullback(out)["x"]

    out, grad = on_any_threads(threads, step)
    assert_close(out, getattr(reference, name)(x, layout=layout, **options))
    assert_allclose(np.vdot(grad.astype(float), x), np.vdot(out.astype(float), out), rtol=1e-6)


@pytest.mark.parametrize(("dtype", "channels"), [("f4", 96), (">f2", 16), ("f8", 24)])
def test_small_planes_give_what_channels_last_do(dtype, channels, each_target):
    rng = np.random.default_rng(0)
    x, w = (
        rng.integers(-4, 5, n).astype(dtype) for n in ((3, channels, 9, 5), (channels, 1, 5, 5))
    )
    for op, arguments, options in [
        (dm.depthwise_conv, [w, w[:, 0, 0, 0]], {"padding": 2, "weight_layout": "OIK"}),
        (dm.max_pool, [5], {"padding": 2, "stride": 1}),
    ]:
        last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
        expected, theirs = dm.vjp(op, last, *arguments, layout="channels_last", **options)
        out, ours = dm.vjp(op, x[::-1].copy()[::-1], *arguments, **options)
        np.testing.assert_array_equal(np.moveaxis(out, 1, -1), expected)
        np.testing.assert_array_equal(np.moveaxis(ours(out)["x"], 1, -1), theirs(expected)["x"])


def test_long_sums():
    x = np.full((1, 1, 1000, 1000), 0.1, np.float32)
    exact, ones = float(x.flat[0]), np.ones_like(x)
    assert_allclose(dm.avg_pool(x, (1000, 500)), exact, rtol=1e-6)
    assert_allclose(dm.lp_pool(x, 1000), 1000 * exact, rtol=1e-6)
    assert_allclose(dm.conv(x, ones), 1e6 * exact, rtol=1e-6)
    assert_allclose(
        dm.conv(x, np.ones((2, 1, 1000, 1000), "f"), [9, 9]), 1e6 * exact + 9, rtol=1e-5
    )
    assert_allclose(dm.vjp(dm.upsample, x[..., :1, :1], 1000)[1](x)["x"], 1e6 * exact, rtol=1e-6)
    assert_allclose(
        dm.vjp(dm.conv, x, ones[..., :1, :1])[1](ones)["weight"], 1e6 * exact, rtol=1e-5
    )


def test_vast_padding_costs_nothing():
    x, weight = np.arange(32.0).reshape(1, 2, 4, 4), np.arange(36.0).reshape(2, 2, 3, 3)
    out, pullback = dm.vjp(dm.conv, x, weight, dilation=10**6, padding="same")
    centre, centre_pullback = dm.vjp(dm.conv, x, weight[..., 1:2, 1:2])
    assert_array_equal(out, centre)
    grads, expected = pullback(out), centre_pullback(out)
    assert_array_equal(grads["x"], expected["x"])
    assert_array_equal(grads["weight"], np.pad(expected["weight"], [(0, 0)] * 2 + [(1, 1)] * 2))
    far = dm.conv(x, weight[..., 1:2, 1:2], [5, 5], stride=10**6, padding=10**6)
    assert_array_equal(far, 5 + np.pad(centre[..., :1, :1], [(0, 0)] * 2 + [(1, 1)] * 2))
    assert dm.im2col(x, 3, dilation=10**6, padding="same").sum() == x.sum()
    assert dm.max_pool(x[:, :1, 0], 2**36, stride=1, padding="same").tolist() == [[[3] * 4]]


def test_dtypes_and_empty_channels():
    x, kernel = np.ones((1, 1, 3), np.uint8), np.ones((1, 1, 1), np.uint8)
    assert dm.separable_conv(x, kernel, kernel.astype(np.int8)).dtype == np.int64
    assert dm.separable_conv(x, kernel, kernel.astype(np.float32)).dtype == np.float32
    assert dm.depthwise_conv(np.ones((1, 0, 5)), np.ones((0, 1, 3))).shape == (1, 0, 3)


def test_a_window_is_checked_when_it_is_made():
    with pytest.raises(ValueError, match="Window: stride is -1"):
        dm.Window(3, stride=-1)


def test_costs():
    x, weight = dm.Spec((2, 8, 10, 10), "float32"), dm.Spec((6, 4, 3, 3), "float32")
    found = dm.infer(dm.conv, x, weight, dm.Spec(6, "float32"), groups=2)
    assert (found.outputs[0].shape, found.flops) == ((2, 6, 8, 8), 768 * (2 * 36 + 1))
    assert (found.bytes_read, found.param_bytes) == (6400 + 888, 888)
    assert dm.infer(dm.max_pool, x, 2).flops == 1600


X, W = np.ones((2, 4, 5, 6)), np.ones((6, 4, 3, 3))
BAD = [
    (
        dm.conv,
        (X, W[:, :3]),
        {},
        "x has 4 channels (shape (2, 4, 5, 6), channels_first), but weight",
    ),
    (dm.conv, (X, W), {"groups": 4}, "groups is 4 and must divide its O, 6"),
    (dm.conv, (X, W), {"groups": 2}, "in layout OIK, which with groups=2 is for 8"),
    (dm.conv, (X, W), {"groups": 0}, "groups is 0"),
    (dm.conv, (X, W), {"stride": 0}, "stride is 0, but must be at least 1"),
    (dm.conv, (X, W), {"stride": (1, 1, 1)}, "one each for 2 spatial axes"),
    (dm.conv, (X, W), {"stride": (1.0, 1)}, "stride is 1.0, but must be an integer"),
    (dm.conv, (X, W), {"stride": range(10**10)}, "stride is range"),
    (dm.conv, (X, W), {"dilation": 3}, "spans 7 on spatial axis 0, but x (shape (2, 4, 5, 6), ch"),
    (dm.conv, (X, W), {"padding": -1}, "padding is -1"),
    (dm.conv, (X, W), {"padding": "full"}, "padding is 'full'"),
    (dm.conv, (X, W), {"padding": [(1, 2, 3), 1]}, "a pair for each of 2 spatial axes"),
    (dm.conv, (X, W), {"padding": 10**7}, "too large for memory"),
    (dm.conv, (X, W), {"padding": 2**62}, "too far for memory"),
    (dm.conv, (X, W), {"layout": "channels_last"}, "weight_layout must be given"),
    (dm.conv, (X, W), {"layout": "NCDHW"}, "layout is NCDHW, but x has shape"),
    (dm.conv, (X, W), {"weight_layout": "OIHW"}, "weight_layout is 'OIHW'"),
    (dm.conv, (X, W), {"algorithm": "fft"}, "algorithm is 'fft'"),
    (dm.conv, (X, W[0]), {}, "needs 4 axes"),
    (dm.conv, (X, W[:, :, :0]), {}, "kernel is 0"),
    (dm.conv, (X[0, 0], W), {}, "1 to 3 spatial axes"),
    (dm.conv, (X, W, np.ones(4)), {}, "bias has shape (4,)"),
    (dm.conv, (X, W.astype(complex)), {}, "weight has dtype complex128"),
    (dm.conv_transpose, (X, W), {}, "in layout IOK, which with groups=1 is for 6"),
    (dm.conv_transpose, (X, W[:4]), {"padding": 4}, "gives a result of size -1"),
    (
        dm.conv_transpose,
        (X, W[:4]),
        {"padding": "same", "output_padding": 1},
        "output_padding is 1",
    ),
    (dm.depthwise_conv, (X, W[:, :1]), {}, "a multiple of 4 for O"),
    (dm.separable_conv, (X, W[:1], W), {}, "kernel axes must have size 1"),
    (dm.locally_connected, (X, np.ones((3, 3, *W.shape))), {}, "spatial sizes, (3, 4)"),
    (dm.max_pool, (X, 6), {}, "spans 6 on spatial axis 0"),
    (dm.max_pool, (X, 2), {"padding": 2}, "lies wholly in it"),
    (dm.avg_pool, (X[:, :, :1], 2), {"padding": 3, "dilation": 3, "stride": 1}, "wholly in it"),
    (dm.lp_pool, (X, 2), {"p": 0.5}, "p is 0.5"),
    (dm.upsample, (X, 0), {}, "factor is 0"),
    (dm.upsample, (X, 1.5), {}, "factor is 1.5"),
    (dm.upsample, (X, 10**9), {}, "too large for memory"),
    (dm.upsample, (X, 2), {"mode": "cubic"}, "mode is 'cubic'"),
    (dm.col2im, (X, 9), {}, "output_size (9,) needs (2, 4, 5, 5)"),
    (dm.col2im, (X[0], 9), {}, "columns has shape (4, 5, 6)"),
]


@pytest.mark.parametrize(("op", "args", "kwargs", "text"), BAD, ids=[case[3] for case in BAD])
def test_bad_input(op, args, kwargs, text):
    dm.conv(X, W, stride=(1, 1))  # Which must not vouch for options that only look the same.
    with pytest.raises(dm.Error) as caught:
        op(*args, **kwargs)
    assert str(caught.value).startswith(f"{op.__name__}: ")
    assert text in str(caught.value)


def test_bad_gradients():
    with pytest.raises(ValueError, match=r"grad_out has shape \(2, 4, 5, 6\), but the result"):
        dm.vjp(dm.conv, X, W)[1](X)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 0), (4, 4, 0), (5, 3, 1)])
def test_a_ceil_mode_pool_may_be_wider_than_its_input(size, kernel, stride, padding):
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).normal(size=(2, 3, size, 7))
    options = {"stride": stride, "padding": padding, "ceil_mode": True}
    if size + 2 * padding + stride <= kernel:
        with pytest.raises(ValueError, match=f"the kernel spans {kernel}"):
            dm.max_pool(x, kernel, **options)
        return
    for name, more in ("max_pool", {}), ("avg_pool", {"count_include_pad": True}):
        tensor = torch.tensor(x, requires_grad=True)
        expected = getattr(torch.nn.functional, name + "2d")(tensor, kernel, **options, **more)
        expected.backward(expected.detach())
        got, pullback = dm.vjp(getattr(dm, name), x, kernel, **options, **more)
        np.testing.assert_allclose(got, expected.detach())
        np.testing.assert_allclose(pullback(got)["x"], tensor.grad)
