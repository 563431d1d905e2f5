"""Each pass alone: what it leaves, and that the results stay."""

import copy
import functools
import weakref

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import demitasse as dm
from demitasse import passes
from demitasse.ir.interpreter import using
from demitasse.ir.source import trace
from demitasse.ir.tracer import Tracer
from demitasse.kernels import formula as f
from demitasse.onnx.lowering import lower
from demitasse.runtime.arena import Life, arrange
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.executable import Executable
from demitasse.runtime.requests import Request
from demitasse.runtime.staging import BuildOptions
from tests.formats.onnx.onnx_models import (
    assert_close,
    compiled,
    executables,
    floats,
    parsed,
    steps_of,
)

X = floats(2, 4, 6, 6)
WEIGHTS = {"w": floats(4, 4, 3, 3), "b": floats(4), "s": floats(4, seed=1), "c": floats(4, 1, 1)}
WEIGHTS |= {"v": floats(4) ** 2 + 1, "m": floats(6, 6)}
CONV = "Conv<pads=[1,1,1,1]>"


def kinds(graph):
    return [type(node.primitive).__name__ for node in graph.nodes]


def after(nodes, *rewrites, outputs="float[] y"):
    """The graph after some passes, whose results are checked against ONNX's reference."""
    model = parsed(f"g (float[2,4,6,6] x) => ({outputs}) {{ {nodes} }}", **WEIGHTS)
    source = lower(model, "net")
    with using(Tracer(EVALUATOR)) as tracer:
        graph, feeds = tracer.graph, {"x": tracer.input(X.shape, X.dtype, X)}
        graph.outputs = trace(source, feeds, list(source.outputs))
    for rewrite in passes.fold_views, *rewrites:
        rewrite(graph)
        if rewrite is not passes.fold_views:
            passes.drop_dead(graph)
    final = copy.copy(graph)
    final.nodes, final.outputs = list(graph.nodes), list(graph.outputs)
    passes.own_outputs(final)
    results = Executable(final, (), BuildOptions(is_model=True)).run(Request([X]).describe([X]))
    for ours, theirs in zip(results, ReferenceEvaluator(model).run(None, {"x": X}), strict=True):
        assert_close(ours, theirs)
    return graph


def test_dead_steps_go():
    nodes = "t = Exp(x) s2 = Shape(t) y = Reshape(x, s2)"
    assert (kinds(after(nodes)), kinds(after(nodes, passes.drop_dead))) == (["Elementwise"], [])


def test_constants_fold():
    nodes = "e = Tanh(m) p = MatMul(e, m) y = Mul(x, p)"
    assert len(after(nodes).nodes) == 3
    assert kinds(after(nodes, passes.fold_constants)) == ["Elementwise"]


def test_random_numbers_do_not_fold():
    model = compiled("g () => (float[] y) { y = RandomNormal<shape=[4000], mean=3.0, seed=1.0>() }")
    first, second = (model.run({})["y"] for _ in range(2))
    assert abs(first.mean() - 3) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


@pytest.mark.parametrize("conv", [f"{CONV}(x, w)", f"{CONV}(x, w, b)", "ConvTranspose(x, w, b)"])
def test_batch_norm_and_scales_fold_into_a_convolution(conv):
    nodes = f"t = {conv} n = BatchNormalization(t, s, b, b, v) k = Mul(n, c) y = Sub(c, k)"
    assert kinds(after(nodes, passes.fold_constants, passes.fold_scales)) == ["Convolve"]


@pytest.mark.parametrize("rest", ["y = Mul(t, m)", "y = Mul(t, t)", "k = Mul(t, c) y = Add(k, t)"])
def test_other_factors_do_not(rest):
    graph = after(f"t = {CONV}(x, w) {rest}", passes.fold_constants, passes.fold_scales)
    assert kinds(graph)[:2] == ["Convolve", "Elementwise"]


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("rest", "scale", "weight", "pixel"),
    [
        *[("y = Mul(t, k)", scale, 1, 1) for scale in (INF, -INF, NAN, 0, -2)],
        *[("y = Div(t, k)", scale, 1, 1) for scale in (0, 1e-40, -2)],
        ("y = Neg(t)", 1, 1, 1),
        ("u = Mul(t, k) y = Add(u, k)", INF, 1, 1),
        ("y = Mul(t, k)", 2.0**100, 1, 2.0**30),  # Terms that cancel would overflow.
        ("y = Mul(t, k)", 2.0**20, 2.0**120, 2.0**-60),
        ("y = Mul(t, k)", 2.0**-80, 2.0**-80, 2.0**100),
        ("y = Mul(t, k)", 3e-7, 2.0**-125, 2.0**100),
    ],
)
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_scale_does_not_fold_where_that_would_change_the_result(kind, rest, scale, weight, pixel):
    weights = {"w": np.float32([[[1, -1]]]) * np.float32(weight), "k": np.float32(scale)}
    text = f"g (float[] x) => (float[] y) {{ t = {kind}(x, w) {rest} }}"
    feeds = {"x": np.float32([[[3, 1, 1, 2]]]) * np.float32(pixel)}
    y = compiled(text, **weights).run(feeds)["y"]
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(parsed(text, **weights)).run(None, feeds)
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    assert (np.signbit(y) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_large_weights_are_scaled_at_the_store_and_held_once(dtype):
    w, c = floats(256, 256, 1, 1).astype(dtype), (floats(256, 1, 1) ** 2 + 1).astype(dtype)
    nodes = "t = Conv(x, w) k = Mul(t, c) y = Add(k, c)"
    proto = parsed(f"g (x) => (y) {{ {nodes} }}", w=w, c=c)
    model = dm.load(proto.SerializeToString())
    original = weakref.ref(model._graph.weights["w"].array())
    for batch in 2, 3:
        x = floats(batch, 256, 2, 2).astype(dtype)
        expected = (np.einsum("nihw,oi->nohw", x, w[..., 0, 0], dtype="d") + 1) * c
        error = abs(model.run({"x": x})["y"] - expected).max()
        assert error < 8 * np.finfo(dtype).eps * abs(expected).max()
    assert original() is None


def test_formulas_merge_unless_a_result_is_wanted():
    nodes = "a = Sigmoid(x) k = Mul(a, x) y = Add(k, c)"
    assert len(after(nodes, passes.merge_elementwise).nodes) == 1
    assert len(after(nodes, passes.merge_elementwise, outputs="float[] y, float[] a").nodes) == 2


@pytest.mark.parametrize("product", [f"{CONV}(x, w, b)", "MatMul(x, m)"])
def test_a_residual_and_an_activation_fuse_into_the_store(product):
    nodes = f"t = {product} r = Add(t, x) y = Relu(r)"
    assert kinds(after(nodes, passes.merge_elementwise, passes.fuse_stores)) == ["WithEpilogue"]


def test_channels_go_last_and_come_back_only_at_the_edge():
    nodes = f"t = {CONV}(x, w) p = MaxPool<kernel_shape=[2,2]>(t) r = Relu(p) y = Conv(r, w)"
    graph = after(nodes, passes.channels_last, passes.own_outputs)
    assert kinds(graph) == ["Convolve", "MaxPool", "Elementwise", "Convolve", "Transpose"]
    assert [step.outputs[0].shape[-1] for step in graph.nodes] == [4, 4, 4, 4, 3]


def test_a_reshape_of_moved_channels_restores_them():
    graph = after(f"t = {CONV}(x, w) k = Flatten(t) y = Softmax(k)", passes.channels_last)
    assert kinds(graph) == ["Convolve", "Transpose", "Softmax"]


def test_joined_pieces_are_made_in_place():
    nodes = "a = Exp(x) k = Neg(x) j = Concat<axis=1>(a, k) t = Abs(x)"
    graph = after(
        f"{nodes} u = Concat<axis=1>(a, k, t, x) p = Tanh(j) y = Tanh(u)",
        passes.share_joins,
        outputs="float[] y, float[] p",
    )
    assert kinds(graph).count("Transpose") == 1
    assert "Concatenate" not in kinds(graph)


def test_a_join_that_is_in_place_follows_its_home():
    halves = "Split<axis=1, num_outputs=2>"
    nodes = f"r = Relu(x) z = Concat<axis=1>(r, x) a, k = {halves}(r) j = Concat<axis=1>(a, k)"
    after(f"{nodes} y = Neg(j) u = Neg(z)", passes.share_joins, outputs="float[] y, float[] u")


@pytest.mark.parametrize(
    ("nodes", "steps"),
    [
        (f"t = {CONV}(x, w, b) r = Mul(t, c) a = Add(r, x) y = MaxPool<kernel_shape=[2,2]>(a)", 6),
        ("r = Relu(x) t = Transpose<perm=[1,0,2,3]>(r) y = Exp(t)", 2),
        ("r = Relu(x) a = Exp(r) k = ReduceSum(a) y = Add(r, k)", 6),
    ],
)
def test_a_batch_goes_through_layers_in_parts(monkeypatch, nodes, steps):
    monkeypatch.setattr(passes.batches, "_CACHES", 0)
    monkeypatch.setattr(passes.batches, "_WEIGHT_SHARE", 0)
    assert len(after(nodes, passes.split_batches).nodes) == steps


def test_outputs_own_their_memory():
    model = compiled(
        "g (float[3] x) => (float[] x, float[] a, float[] b, float[] w)"
        " { a = Neg(x) b = Identity(a) }",
        w=floats(3),
    )
    results = list(model.run({"x": (x := floats(3, seed=1))}).values())
    for n, array in enumerate(results):
        assert not any(np.shares_memory(array, other) for other in [x, *results[:n]])
        array[:] = 0
    assert model.run({"x": x})["w"].tolist() == floats(3).tolist()


def test_buffers_overlap_only_if_their_lives_do_not():
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 100, 200).tolist()
    lives = {
        n: Life(int(rng.integers(1, 5000)), x, x + int(rng.integers(6)))
        for n, x in enumerate(starts)
    }
    offsets, total = arrange(lives)
    for step in range(106):
        held = sorted((offsets[n], x.size) for n, x in lives.items() if x.first <= step <= x.last)
        assert all(
            a + size <= b for (a, size), (b, _) in zip(held, [*held[1:], (total, 0)], strict=False)
        )
    assert total < sum(x.size for x in lives.values()) / 5


def test_weights_are_packed_once_for_all_batch_sizes():
    model = compiled(
        "g (float[N,64,8,8] x) => (float[] y) { y = Conv(x, w) }", w=floats(64, 64, 1, 1)
    )
    for batch in 2, 3:
        model.run({"x": floats(batch, 64, 8, 8)})
    first, second = (
        {id(array) for (entry,) in x._chain._entries for _, array in entry.kept}
        for x in executables(model)
    )
    assert first == second
    assert id(model._graph.weights["w"]) not in first


def test_all_together_on_each_target(each_target):
    nodes = f"""t = {CONV}(x, w) n = BatchNormalization(t, s, b, b, v) a = Add(n, x) r = Relu(a)
        k = {CONV}(r, w, b) j = Concat<axis=1>(r, k) y = GlobalAveragePool(j)"""
    assert kinds(after(nodes, *passes.FOR_MODELS)) == ["WithEpilogue", "Convolve", "Resample"]
    model = compiled(f"g (float[] x) => (float[] y) {{ {nodes} }}", **WEIGHTS)
    model.run({"x": X})
    assert steps_of(model) == ["WithEpilogue", "Convolve", "Resample"]


@pytest.mark.parametrize(("channels", "size"), [(24, 28), (40, 14), (320, 7)])
def test_fixed_weights_in_each_kind_of_tile(each_target, channels, size):
    weights = {"w": floats(channels, channels, 3, 3), "p": floats(channels, channels, 1, 1)}
    model = compiled(
        f"g (float[] x) => (float[] y) {{ t = {CONV}(x, w) y = Conv(t, p) }}", **weights
    )
    x = floats(1, channels, size, size)
    expected = dm.conv(
        dm.conv(x.astype(float), weights["w"].astype(float), padding=1), weights["p"].astype(float)
    )
    assert_close(model.run({"x": x})["y"], expected.astype("f"))


def test_a_formula_that_uses_each_part_several_times_stays_small():
    def largest(*terms):
        return functools.reduce(f.maximum, terms)

    formula = largest(*map(f.operand, range(40)))
    assert len(formula.steps()) == 4 * 39
    assert formula.replace({n: f.operand(n // 20) for n in range(40)}).operands() == {0, 1}
    assert formula != largest(f.operand(1), *map(f.operand, range(1, 40)))
    assert f.derivative(formula, f.operand(0)).operands() == {*range(40)}
