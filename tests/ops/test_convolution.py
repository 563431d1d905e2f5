"""What random small calls miss: Winograd's transform, large layers, and exact identities."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import demitasse as dm
from demitasse.jit import compiler
from tests.ops import records_windows
from tests.ops import reference_windows as reference
from tests.support import guards
from tests.support.checks import assert_close, on_any_threads, peak_bytes

#: Batch, channels in and out, spatial sizes and padding. All are worth transforming.
TRANSFORMED = [
    (1, 64, 64, (28, 28), 1),
    (2, 33, 70, (23, 42), [(0, 2), (3, 1)]),
    (3, 130, 49, (12, 15), "same"),
    (8, 200, 144, (8, 8), 1),
    (1, 32, 40, (5, 20, 20), "causal"),
    (2, 600, 32, (32, 32), 1),
    (3, 32, 48, (50, 50), 1),
]


def normal(rng, *shape):
    return guards.guarded(rng.standard_normal(shape, np.float32))


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(("batch", "inputs", "outputs", "sizes", "padding"), TRANSFORMED)
def test_winograd(batch, inputs, outputs, sizes, padding, layout, each_target):
    rng = np.random.default_rng(0)
    x = guards.guarded(reference.back(normal(rng, batch, inputs, *sizes), layout))
    weight, bias = normal(rng, outputs, inputs, *[3] * len(sizes)), normal(rng, outputs)
    options = {"padding": padding, "layout": layout, "weight_layout": "OIK"}
    got, pullback = dm.vjp(dm.conv, x, weight, bias, **options)
    plain, plain_pullback = dm.vjp(dm.conv, x, weight, bias, algorithm="direct", **options)
    expected = reference.conv(x, weight, bias, **options)
    assert (got != plain).any()
    assert relative_error(plain, expected) < 1e-6
    assert relative_error(got, expected) < 3e-6
    assert relative_error(pullback(got, ["x"])["x"], plain_pullback(got, ["x"])["x"]) < 3e-6


@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan, 3e38])
@pytest.mark.parametrize("place", [(0, 0), (13, 6), (29, 29)])
@pytest.mark.parametrize("op", [dm.conv, dm.conv_transpose])
def test_exactly_the_outputs_of_the_plain_sum_are_spoilt(poison, place, op):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 64, 30, 30), normal(rng, 64, 64, 3, 3) / 8
    x[(1, 63, *place)] = poison
    got, plain = op(x, weight, padding=1), op(x, weight, padding=1, algorithm="direct")
    np.testing.assert_allclose(got, plain, rtol=1e-5, atol=1e-4)
    near = np.zeros(got.shape, bool)
    near[1, :, max(place[0] - 1, 0) : place[0] + 2, max(place[1] - 1, 0) : place[1] + 2] = True
    assert_array_equal(~(np.abs(got) < 1e3), near)


def assert_accurate_in_each_window(op, x, weight, bias, **options):
    """A window of zeros must therefore give exactly the bias."""
    x, weight, bias = (guards.guarded(np.float32(each)) for each in (x, weight, bias))
    got, wide = op(x, weight, bias, **options), (x.astype(float), weight.astype(float))
    error = np.abs(got - op(*wide, bias.astype(float), **options))
    terms = op(*map(np.abs, wide), **options)
    rounding = np.where(terms > 0, np.abs(bias).max() * 1e-7, 0)
    assert (error <= 3e-4 * terms + rounding).all()
    return got


CHANNELS = 48
KERNELS = {
    "normal": lambda w: w,
    "ones": np.ones_like,
    "masked": lambda w: np.ones_like(w) * [[1, 1, 1], [1, 0, 0], [0, 0, 0]],
    "diagonal": lambda w: np.abs(w) * np.eye(CHANNELS)[:, :, None, None],
    "opposed": lambda w: np.stack([w[:, ::2], -w[:, ::2]], 2).reshape(w.shape),
}


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("op", [dm.conv, dm.conv_transpose])
def test_no_pixel_leaks_into_other_windows(op, kind, each_target):
    rng = np.random.default_rng(0)
    weight, bias = KERNELS[kind](normal(rng, CHANNELS, CHANNELS, 3, 3)), np.zeros(CHANNELS)
    for contrast in 30, 1e3, 1e4, 1e5, 1e9:
        x = rng.random((4, CHANNELS, 18, 23)) + 0.5
        down, across = rng.integers(0, 18, (2, 8))
        x[0, :, down, across] = x[1, 5, down, across] = contrast
        x[2, :, 6:9, 3:15] /= contrast
        x[3, 5, 2:14, 3:15] /= contrast
        assert_accurate_in_each_window(op, x, weight, bias, padding=1)


@pytest.mark.parametrize(("batch", "inputs", "outputs", "sizes", "padding"), TRANSFORMED)
def test_windows_of_zeros_give_the_bias(batch, inputs, outputs, sizes, padding, each_target):
    rng = np.random.default_rng(0)
    x, bias = rng.normal(size=(batch, inputs, *sizes)), normal(rng, outputs)
    weight = normal(rng, outputs, inputs, *[3] * len(sizes))
    x[0, ..., 2:7, 1:] = 0
    got = assert_accurate_in_each_window(dm.conv, x, weight, bias, padding=padding)
    plain = dm.conv(np.float32(x), weight, bias, padding=padding, algorithm="direct")
    assert (got == bias.reshape(-1, *[1] * len(sizes))).all(1).any()
    assert (got != plain).any()


def test_no_gradient_leaks_into_other_windows():
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, 64, 24, 24), normal(rng, 64, 64, 3, 3)
    upstream = np.zeros(x.shape, np.float32)
    upstream[0, :, 9, 14] = 1e6
    grad = dm.vjp(dm.conv, x, weight, padding=1)[1](upstream, ["x"])["x"]
    assert_close(grad[0, :, 8:11, 13:16] / 1e6, weight.sum(0, dtype=float).astype(np.float32))
    grad[0, :, 8:11, 13:16] = 0
    assert not grad.any()


@pytest.mark.parametrize("name", ["conv", "depthwise_conv", "conv_transpose"])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_an_infinity_reaches_only_its_windows(name, layout):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, 3, 9, 9), np.abs(normal(rng, 3, 3, 2, 3))
    x[0, 1, 4, 8] = x[0, 2, 8, 2] = np.inf
    x, options = reference.back(x, layout), {"stride": (3, 2), "layout": layout}
    out, pullback = dm.vjp(getattr(dm, name), x, weight, weight_layout="OIK", **options)
    assert_close(out, getattr(reference, name)(x, weight, weight_layout="OIK", **options))
    assert not np.isnan(pullback(np.ones_like(out))["weight"]).any()


@pytest.mark.parametrize("poison", [np.inf, np.nan])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 3, 5), (3, 2, 3), {}),
        ((1, 4, 5, 4), (4, 3, 4, 3), {"stride": (2, 3), "padding": 1, "groups": 2}),
        ((1, 20, 6, 5), (20, 1, 3, 3), {"groups": 20, "dilation": 2}),
        ((1, 64, 20, 20), (64, 64, 3, 3), {"padding": 1}),
    ],
)
def test_a_transposed_weight_reaches_only_its_outputs(shape, weight, options, layout, poison):
    rng, options = np.random.default_rng(0), options | {"layout": layout, "weight_layout": "IOK"}
    x, weight = reference.back(np.abs(normal(rng, *shape)) + 1, layout), normal(rng, *weight)
    bias, alone = normal(rng, weight.shape[1] * options.get("groups", 1)), np.zeros_like(weight)
    alone[(-1,) * weight.ndim] = 1
    is_reached = reference.conv_transpose(x, alone, **options) > 0
    expected = np.where(is_reached, poison, reference.conv_transpose(x, weight, bias, **options))
    weight[alone > 0] = poison
    got = dm.conv_transpose(x, weight, bias, **options)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_transposes_are_adjoint(seed):
    """<conv(x, w), y> is <x, dx> and <w, dw>, exactly, in small integers."""
    rng = np.random.default_rng(seed)
    record = records_windows.RECORDS[seed % 4]
    arguments = record.draw(rng, np.dtype(np.int8))
    arguments.pop("bias", None)
    arguments |= {k: (arguments[k] // 4).astype(np.float32) for k in ("x", "weight")}
    out, pullback = dm.vjp(getattr(dm, record.name), **arguments, algorithm="direct")
    assert_array_equal(out, getattr(reference, record.name)(**arguments))
    upstream = rng.integers(-3, 4, out.shape).astype(np.float32)
    for name, grad in pullback(upstream).items():
        assert np.vdot(grad.astype(float), arguments[name]) == np.vdot(out.astype(float), upstream)


@pytest.mark.parametrize("padding", ["same", "same_lower", "same_centered", [(1, 2), (0, 1)]])
def test_conv_transpose_is_the_gradient_of_conv(padding):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 6, 12, 9), normal(rng, 4, 3, 3, 2)
    options = {"stride": (2, 3), "padding": padding, "groups": 2}
    out, pullback = dm.vjp(dm.conv, x, weight, **options)
    options |= {} if isinstance(padding, str) else {"output_padding": (0, 2)}
    assert_array_equal(dm.conv_transpose(out, weight, **options), pullback(out)["x"])


@pytest.mark.parametrize("op", [dm.conv, dm.conv_transpose])
def test_causal_outputs_depend_on_no_later_input(op):
    x, weight = np.ones((1, 1, 12)), np.ones((1, 1, 3))
    out, pullback = dm.vjp(op, x, weight, padding="causal", dilation=2)
    for time in range(12):
        reached = np.flatnonzero(pullback(np.eye(12)[time].reshape(out.shape))["x"])
        assert reached.tolist() == [t for t in (time - 4, time - 2, time) if t >= 0]


LARGE = [
    ("conv", (4, 40, 40, 40), (50, 40, 3, 3), {"stride": 2, "padding": 1}),
    ("conv", (4, 64, 24, 24), (64, 64, 3, 3), {"padding": 1}),
    ("conv", (1, 300, 7, 7), (260, 300, 3, 3), {"padding": 1, "algorithm": "direct"}),
    ("conv", (2, 700, 32, 32), (40, 700, 1, 1), {}),
    ("conv", (2, 700, 23, 25), (50, 700, 1, 1), {}),
    ("conv", (2, 150, 30, 30), (260, 150, 1, 1), {"stride": 2}),
    ("conv", (2, 3, 40, 139), (24, 3, 3, 3), {"stride": 2, "padding": 1}),
    ("conv", (2, 4, 5, 6, 70), (38, 2, 2, 3, 3), {"groups": 2, "dilation": 2, "padding": "same"}),
    ("conv", (1, 4, 40_000), (8, 2, 5), {"groups": 2, "dilation": 3}),
    ("conv_transpose", (2, 30, 20, 20), (30, 20, 4, 4), {"stride": 2, "padding": 1}),
    ("depthwise_conv", (6, 70, 60, 60), (70, 1, 3, 3), {"padding": 1}),
    ("depthwise_conv", (3, 37, 13, 12), (37, 1, 5, 5), {"padding": 2}),
    ("depthwise_conv", (1, 3, 300_000), (2, 3, 4), {"stride": 2}),
]


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(("name", "shape", "weight", "options"), LARGE)
def test_large_layers_on_any_threads(name, shape, weight, options, layout, threads):
    rng = np.random.default_rng(0)
    x, weight = guards.guarded(reference.back(normal(rng, *shape), layout)), normal(rng, *weight)
    options = options | {"layout": layout, "weight_layout": "IOK" if "trans" in name else "OIK"}

    def step():
        out, pullback = dm.vjp(getattr(dm, name), x, weight, **options)
        return out, *pullback(out).values()

    out, *grads = on_any_threads(threads, step)
    assert relative_error(out, getattr(reference, name)(x, weight, **options)) < 3e-6
    for argument, grad in zip(("x", "weight"), grads, strict=True):
        probe = {"x": x, "weight": weight, argument: rng.normal(size=grad.shape)}
        expected = np.vdot(getattr(reference, name)(**probe, **options), out)
        assert abs(np.vdot(grad, probe[argument]) - expected) < 1e-5 * np.linalg.norm(grad)


@pytest.mark.parametrize("kernel", [3, 7])
@pytest.mark.usefixtures("plain_allocations")
def test_columns_are_never_built(kernel, threads):
    threads(2)
    x, weight = np.ones((4, 32, 96, 96), "f"), np.ones((32, 32, kernel, kernel), "f")
    out, pullback = dm.vjp(dm.conv, x, weight, padding="same")
    # The result, and a copy of it and of the input. Columns would be 9 or 49 times the input.
    for call in lambda: dm.conv(x, weight, padding="same"), lambda: pullback(out):
        assert peak_bytes(call) < 3.2 * x.nbytes + (3 << 20)


@pytest.mark.parametrize("weight", [(16, 1, 15, 15), (2, 1, 128, 1), (32, 3, 7, 7)])
@pytest.mark.usefixtures("plain_allocations")
def test_first_layers_build_no_columns(weight, each_target, threads):
    threads(2)
    x, weight = np.ones((2, weight[1], 300, 301), "f"), np.ones(weight, "f")
    allowed = 3 * (x.nbytes + dm.conv(x, weight).nbytes) + (3 << 20)
    assert peak_bytes(lambda: dm.conv(x, weight)) < allowed


@pytest.mark.parametrize("padding", [3, [(3, 0), (0, 0)], [(0, 0), (1, 0)]])
def test_first_layers_whose_windows_step_over_the_padding(padding, each_target):
    rng, options = np.random.default_rng(0), {"stride": 2, "padding": padding}
    x, weight = normal(rng, 2, 2, 9, 200), normal(rng, 24, 2, 1, 1)
    assert_close(dm.conv(x, weight, **options), reference.conv(x, weight, **options))


def test_new_image_sizes_stop_compiling():
    rng, weight = np.random.default_rng(0), np.ones((24, 8, 3, 3), np.float32)

    def run(steps):
        for _ in range(steps):
            x = np.ones((rng.integers(2, 5), 8, *rng.integers(40, 90, 2)), np.float32)
            dm.max_pool(dm.conv(x, weight, stride=2, padding=1), 2)
        return compiler.load.cache_info().misses

    assert run(60) == run(60)


@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_whole_weights_of_a_transposed_convolution(dtype):
    got = dm.conv_transpose(np.float32([[[1, 2]]]), np.ones((1, 1, 2), dtype))
    assert got.tolist() == [[[1, 3, 2]]]
