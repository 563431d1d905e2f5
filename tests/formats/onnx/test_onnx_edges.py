"""ONNX operators at signed zeros, empty batches and names that are left out."""

import numpy as np
import pytest
from onnx import helper

import demitasse as dm
from demitasse.onnx import backend
from tests.formats.onnx.onnx_models import compiled, executables, floats


def run(kind, inputs, outputs=("y",), opset=22, **attributes):
    feeds = {f"x{n}": x for n, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    node = helper.make_node(kind, names, outputs, **attributes)
    return backend.run_node(node, feeds, opset_version=opset)


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
    assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(theirs)].all()


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_rounding_keeps_the_sign_of_zero(dtype):
    x = np.array(
        [0, 1e-40, 0.3, 0.5, 0.7, 1.5, 2.5, 2**23 + 1, 2**52 + 1, 1e30, np.inf, np.nan], dtype
    )
    for kind, function in ("Floor", np.floor), ("Ceil", np.ceil), ("Round", np.rint):
        assert run(kind, [np.r_[x, -x]])[0][:11].tobytes() == function(x[:11]).tobytes()
        assert_same(run(kind, [-x])[0], function(-x))


@pytest.mark.parametrize("exponent", [-3, -2, -1, -0.5, 1.5, 3, 5, 6])
def test_powers_of_zeros_and_infinities(exponent):
    x = np.float32([0, -0.0, 2, -2, 1e-45, -1e-45, np.inf, -np.inf, np.nan])
    model = compiled("g (float[] x) => (float[] y) { y = Pow(x, e) }", e=np.float32(exponent))
    with np.errstate(all="ignore"):
        assert_same(model.run({"x": x})["y"], (x.astype("d") ** np.full(9, exponent)).astype("f"))


def test_an_exponent_that_follows_the_shape_needs_no_new_kernel():
    model = compiled("""g (float[] x) => (float[] y) {
        n = Size(x) c = Cast<to=1>(n) e = Reciprocal(c) y = Pow(x, e) }""")
    for size in 3, 5, 7:
        assert_same(model.run({"x": np.full(size, 2.0**size, "f")})["y"], np.full(size, 2))
    steps = [step for plan in executables(model) for x in plan.stages for step in x.nodes]
    assert len({step.primitive.formula for step in steps if len(step.inputs) == 2}) == 1


def test_a_bound_of_nan_does_the_same_to_constants_and_to_inputs():
    text = "g (float[] x) => (float[] y, float[] z) { y = Clip(x, n, n) z = Clip(w, n, n) }"
    results = compiled(text, w=(x := floats(3)), n=np.float32("nan")).run({"x": x})
    assert results["y"].tolist() == results["z"].tolist() == x.tolist()


STATISTICS = [np.float32([x, x]) for x in (3, 1, 5, 9)]


@pytest.mark.parametrize("opset", [9, 15])
def test_batch_norm_trains_only_for_outputs_that_have_names(opset):
    x, outputs = floats(4, 2, 3), ["y", "", "", "", ""][: 5 if opset < 14 else 3]
    (y,) = run("BatchNormalization", [x, *STATISTICS], outputs, opset, epsilon=0.0)
    np.testing.assert_allclose(y, x - 4, rtol=1e-6)
    outputs[2], mode = "variance", {"training_mode": 1} if opset > 13 else {}
    y, _ = run("BatchNormalization", [x, *STATISTICS], outputs, opset, **mode)
    np.testing.assert_allclose(y.mean((0, 2)), 1, rtol=1e-5)


def test_a_loop_may_leave_out_its_last_input_but_a_sum_may_not():
    model = compiled("""g (int64 n) => (int64[] y) {
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool go, int64 k) { k = Neg(i) }> }""")
    assert model.run({"n": 3})["y"].tolist() == [0, -1, -2]
    with pytest.raises(dm.Error, match="B is left out"):
        run("Add", [floats(2), None])


def test_an_empty_batch_leaves_running_statistics_alone():
    inputs = [floats(0, 2, 3), *STATISTICS]
    y, mean, variance = run("BatchNormalization", inputs, ["y", "m", "v"], training_mode=1)
    assert (y.shape, mean.tolist(), variance.tolist()) == ((0, 2, 3), [5, 5], [9, 9])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_an_empty_batch_is_resized(mode):
    x = floats(0, 3, 4, 4)
    for target in [np.float32([1, 1, 2, 0.5])], [None, np.array([0, 3, 8, 2])]:
        (y,) = run("Resize", [x, None, *target], mode=mode)
        assert (y.shape, y.dtype) == ((0, 3, 8, 2), x.dtype)
    with pytest.raises(dm.Error, match="cannot be resized"):
        run("Resize", [x, None, None, np.array([1, 3, 8, 2])], mode=mode)


@pytest.mark.parametrize(("steps", "batch"), [(5, 0), (0, 2)])
@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_of_nothing_keeps_its_first_state(kind, gates, steps, batch):
    weights, first = [floats(2, gates * 4, 3), floats(2, gates * 4, 4)], floats(2, batch, 4)
    inputs = [floats(steps, batch, 3), *weights, None, np.zeros(batch, "i"), first]
    y, last = run(kind, inputs, ["y", "h"], direction="bidirectional")
    assert y.shape == (steps, 2, batch, 4)
    np.testing.assert_array_equal(last, first, strict=True)


def test_hardmax_along_an_empty_axis():
    assert run("Hardmax", [floats(0, 3)], axis=0)[0].shape == (0, 3)


@pytest.mark.parametrize("width", [3, 70_000])
def test_softmax_of_a_row_that_is_masked_throughout_is_nan(width):
    x = np.full((2, width), -np.inf, "f")
    x[1, :2] = 5
    (y,) = run("Softmax", [x])
    assert np.isnan(y[0]).all()
    assert y[1].tolist() == [0.5, 0.5] + [0] * (width - 2)


def test_an_output_shape_with_too_few_axes_is_refused():
    x = np.ones((1, 1, 3, 3), np.float32)
    with pytest.raises(dm.Error, match="output_shape must have a size for each of 2 axes"):
        run("ConvTranspose", [x, x], output_shape=[5])
