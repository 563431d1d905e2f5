"""Models whose sizes change: once warm they trace nothing, and give the bits of a fresh model."""

import numpy as np
import pytest

from demitasse.runtime import counters
from tests.formats.onnx.onnx_models import (
    assert_close,
    compiled,
    executables,
    floats,
    parsed,
    steps_of,
    with_open_sizes,
)

NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "minus": -1, "far": 2**63 - 1}
CONSTANTS = {name: np.int64(n) for name, n in NUMBERS.items()}
CONSTANTS |= {f"{name}s": np.int64([n]) for name, n in NUMBERS.items()}


def theirs(text, inputs, **weights):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    model = parsed(text, **weights).SerializeToString()
    return runtime.InferenceSession(model, options).run(["y"], inputs)[0]


def stream(text, requests, warm_up=2, **weights):
    """Gives the model, having checked every result."""
    model, leaks = compiled(text, **(weights := CONSTANTS | weights)), counters.leaks
    for number, inputs in enumerate(requests):
        traces = counters.traces
        y = model.run(inputs)["y"]
        assert number < warm_up or counters.traces == traces, number
        assert y.tobytes() == compiled(text, **weights).run(inputs)["y"].tobytes()
        assert_close(y, theirs(text, inputs, **weights))
    assert counters.leaks == leaks
    return model


def on_host(model):
    nodes = [node for stage in executables(model)[-1].stages for node in stage.nodes]
    return [type(node.primitive).__name__ for node in nodes if not node.has_kernel]


@pytest.mark.parametrize(
    "arithmetic",
    [
        "n = Add(a, b)",
        "d = Sub(a, b) n = Abs(d)",
        "d = Sub(b, a) q = Div(d, three) n = Add(q, a)",
        "d = Neg(a) r = Mod(d, b) n = Add(r, two)",
        "d = Neg(a) r = Mod<fmod=1>(d, three) n = Add(r, three)",
        "n = Min(a, b, far)",
        "n = Max(a, b)",
        "c = Less(a, b) n = Where(c, a, three)",
        "c = Equal(a, b) d = Not(c) e = Cast<to=7>(d) n = Add(e, two)",
        "c = GreaterOrEqual(a, b) d = Greater(b, three) e = Xor(c, d) n = Where(e, b, two)",
        "n = ReduceProd<keepdims=0>(s)",
        "t = Concat<axis=0>(s, twos, s) u = Gather(t, minuss) n = ReduceSum<keepdims=0>(u)",
        "c = Cast<to=6>(a) d = Mul(c, c) n = Cast<to=7>(d)",
        "c = Cast<to=1>(a) n = Cast<to=7>(c)",
        """t = Concat<axis=0>(s, s) square = Concat<axis=0>(twos, twos) u = Reshape(t, square)
           v = Transpose(u) w = Reshape(v, minuss) n = Gather(w, one)""",
    ],
)
def test_arithmetic_on_shapes_leaves_no_node(arithmetic):
    text = f"""g (float[A,B] x) => (int64[N] y) {{
        s = Shape(x) a = Gather(s, zero) b = Gather(s, one) {arithmetic}
        y = Range(zero, n, one) }}"""
    sizes = [(9, 4), (11, 5), (4, 9), (6, 6), (3, 7), (12, 2), (7, 7), (5, 13), (14, 3)]
    model = stream(text, [{"x": floats(*each)} for each in sizes], warm_up=5)
    assert steps_of(model) == ["Arange"]


def test_narrow_integers_wrap_as_at_fixed_sizes():
    text = "g (float[A] x) => (uint8[1] y) { s = Shape(x) c = Cast<to=2>(s) y = Mul(c, c) }"
    model = compiled(text)
    for size in 3, 5, 17, 300, 4:
        assert model.run({"x": floats(size)})["y"].tolist() == [size * size % 256]


def test_a_decoder_runs_with_no_python_between_kernels():
    """With positions, rotations by them, a causal mask and a scale from the length."""
    text = """g (float[B,N,8] x, float[B,P,8] past) => (float[B,N,8] y) {
        sx = Shape(x) n = Gather(sx, one) sp = Shape(past) p = Gather(sp, one) t = Add(p, n)
        at = Range(p, t, one) placed = Gather(table, at) column = Unsqueeze(at, ones)
        angle = Cast<to=1>(column) turn = Cos(angle) turned = Mul(x, turn) h = Add(turned, placed)
        keys = Concat<axis=1>(past, h) across = Transpose<perm=[0,2,1]>(keys) s = MatMul(h, across)
        length = Cast<to=1>(t) root = Sqrt(length) scaled = Div(s, root)
        all = Shape<start=1>(s) full = ConstantOfShape<value=float[1] {-1e9}>(all)
        next = Add(p, one) mask = Trilu(full, next) masked = Add(scaled, mask)
        shares = Softmax(masked) y = MatMul(shares, keys) }"""
    sizes = [(2, 3, 4), (3, 2, 7), (2, 8, 8), (8, 8, 2), (4, 5, 30), (5, 19, 5)]
    requests = [{"x": floats(b, n, 8), "past": floats(b, p, 8, seed=1)} for b, n, p in sizes]
    assert not on_host(stream(text, requests, table=floats(40, 8)))


def test_a_part_of_a_weight_that_follows_the_length_is_not_folded():
    text = """g (float[N,4] x) => (float[N,4] y) {
        n = Shape<end=1>(x) part = Slice(table, zeros, n) twice = Add(part, part)
        back = Neg(n) last = Slice(table, back, fars) p = MatMul(last, w) y = Sum(x, twice, p) }"""
    requests = [{"x": floats(n, 4)} for n in (3, 5, 4, 2, 19)]
    assert not on_host(stream(text, requests, table=floats(20, 4), w=floats(4, 4)))


def test_sizes_for_pads_splits_tiles_and_top_k():
    text = """g (float[N] x) => (float[K] y) {
        n = Shape(x) half = Div(n, twos) rest = Sub(n, half) pads = Concat<axis=0>(half, n)
        wide = Pad(x, pads) parts = Concat<axis=0>(half, rest) a, b = Split(x, parts)
        tiled = Tile(b, half) all = Concat<axis=0>(wide, tiled, a) y, i = TopK(all, n) }"""
    assert not on_host(stream(text, [{"x": floats(n)} for n in (6, 9, 8, 15, 4)]))


def test_a_count_from_data_has_a_graph_for_none_for_one_and_for_more():
    text = """g (float[6,4] x, float[6] keep) => (float[K,4] y) {
        found = NonZero(keep) at = Transpose(found) kept = GatherND(x, at) y = MatMul(kept, w) }"""
    counts = 3, 2, 0, 1, 4, 0, 6, 1, 5
    requests = [{"x": floats(6, 4), "keep": np.float32(np.arange(6) < n)} for n in counts]
    stream(text, requests, warm_up=4, w=floats(4, 4))


def test_the_settings_of_a_suppression_are_inputs():
    text = """g (float[1,N,4] boxes, float[1,2,N] scores, int64[1] most, float[1] overlap)
        => (int64[K,3] y) { y = NonMaxSuppression(boxes, scores, most, overlap) }"""
    model = compiled(text)
    for n in range(5, 11):
        inputs = {"boxes": floats(1, n, 4), "scores": floats(1, 2, n)}
        inputs |= {"most": np.int64([n - 2]), "overlap": np.float32([n / 20])}
        assert model.run(inputs)["y"].tolist() == theirs(text, inputs).tolist()
    assert len(executables(model)) == 2


def test_a_predicted_duration():
    text = """g (float[4,3] x, float[4] lasts) => (float[T,3] y) {
        whole = Ceil(lasts) each = Cast<to=7>(whole) ends = CumSum(each, zero)
        total = Gather(ends, minus) frames = Range(zero, total, one) at = Unsqueeze(frames, ones)
        is_over = GreaterOrEqual(at, ends) over = Cast<to=7>(is_over)
        which = ReduceSum<keepdims=0>(over, ones) y = Gather(x, which) }"""
    requests = [{"x": floats(4, 3), "lasts": np.float32([1.5, n, 0, 2])} for n in (1, 4, 0, 9.2)]
    assert on_host(stream(text, requests)) == ["ReadSize"]


@pytest.mark.parametrize("width", [lambda n: 24, lambda n: n + 2], ids=["fixed", "varying"])
def test_a_norm_that_is_written_out_is_one_kernel(width):
    text = """g (float[B,N,W] x) => (float[B,N,W] y) <float e = {1e-5}, float power = {2}> {
        m = ReduceMean(x, minuss) d = Sub(x, m) s = Pow(d, power) v = ReduceMean(s, minuss)
        u = Add(v, e) r = Sqrt(u) y = Div(d, r) }"""
    model = stream(text, [{"x": floats(2, n, width(n))} for n in (3, 5, 70)])
    assert [kind for kind in steps_of(model) if kind != "WriteSizes"] == ["Rowwise"]
    inputs = {"x": floats(2, 3, 5)}
    assert_close(model.run(inputs, ["y", "m"])["m"], inputs["x"].mean(-1, keepdims=True))


def test_heads_are_merged_and_a_reshaped_product_is_finished_as_they_are_stored():
    text = """g (float[B,2,N,N] p, float[B,2,N,4] v, float[B,N,8] x) => (float[B,N,8] y)
        <int64[2] rows = {-1, 8}, float root = {1.4142135}, float unit = {1}> {
        a = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(a) flat = Reshape(t, rows)
        q = MatMul(flat, w) s = Shape(x) back = Reshape(q, s) b = Add(back, bias) h = Add(b, x)
        u = Div(h, root) e = Erf(u) g = Add(e, unit) y = Mul(h, g) }"""
    requests = [
        {"p": floats(b, 2, n, n), "v": floats(b, 2, n, 4), "x": floats(b, n, 8)}
        for b, n in [(2, 3), (3, 5), (4, 4), (2, 8)]
    ]
    model = stream(text, requests, w=floats(8, 8), bias=floats(8))
    assert steps_of(model) == ["Einsum", "WithEpilogue"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s = Shape(x) y = Gather(s, twos)", "indices|index"),
        ("s = Shape(x) d = Sub(s, s) y = Div(s, d)", "divided by 0"),
        ("s = Shape(x) t = Concat<axis=0>(s, ones) y = Add(s, t)", "broadcast"),
    ],
)
def test_bad_arithmetic_on_shapes_is_refused(text, message):
    model = compiled(f"g (float[A,B] x) => (int64[K] y) {{ {text} }}", **CONSTANTS)
    with pytest.raises((ValueError, IndexError), match=message):
        with_open_sizes(model, {"x": floats(3, 4)})


@pytest.mark.parametrize("after", ["y = Div(c, n)", "r = Sqrt(n) d = Mul(c, r) y = Add(d, n)"])
def test_a_scale_from_a_size_is_never_folded_into_weights(after):
    text = f"""g (float[1,4,H,W] x) => (float[1,8,A,B] y) {{
        s = Shape(x) h = Gather(s, two) n = Cast<to=1>(h) c = Conv(x, w, b) {after} }}"""
    requests = [{"x": floats(1, 4, *each)} for each in [(7, 9), (11, 6), (13, 10), (7, 9)]]
    stream(text, requests, w=floats(8, 4, 3, 3), b=floats(8))


def test_a_one_from_sizes_is_added_to_erf_as_any_number():
    text = """g (float[N] x) => (float[N] y) {
        s = Shape(x) n = Cast<to=1>(s) q = Div(n, n) e = Erf(x) y = Add(e, q) }"""
    stream(text, [{"x": floats(n)} for n in (20, 30, 40)])


def test_a_branch_on_a_ratio_of_sizes_is_taken_as_at_fixed_sizes():
    text = """g (float[1,4,H,W] x) => (float[1,4,A,B] y) {
        s = Shape(x) f = Cast<to=1>(s) h = Gather(f, two) v = Gather(f, three) r = Div(h, v)
        tall = Greater(r, limit) c = Conv(x, w)
        y = If(tall) <then_branch = t () => (a) { a = Mul(c, scales) },
                      else_branch = e () => (b) { b = Neg(c) }> }"""
    sizes = [(9, 5), (11, 6), (6, 13), (14, 7), (7, 10), (12, 5)]
    weights = {"w": floats(4, 4, 3, 3), "scales": abs(floats(4, 1, 1)), "limit": np.float32(1.1)}
    stream(text, [{"x": floats(1, 4, *each)} for each in sizes], warm_up=3, **weights)


def test_a_product_of_sizes_wraps_as_at_fixed_sizes():
    text = """g (float[N] x) => (int64[1] y) {
        s = Shape(x) a = Mul(s, s) b = Mul(a, a) y = Mul(b, b) }"""
    model = compiled(text)
    for size in 3, 5, 300, 200, 70_000, 7:
        assert model.run({"x": floats(size)})["y"] == np.int64([size]) ** 8


def test_hundreds_of_arrays_that_live_together():
    """Each one's offset follows from that of the one before."""
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(400))
    joined = ", ".join(f"h{n}" for n in range(400, 0, -1))
    text = f"g (float[N,2] h0) => (y) {{ {layers} s = Max({joined}) y = Neg(s) }}"
    model, leaks = compiled(text, w=np.float32([[0, 1], [1, 0]])), counters.leaks
    for x in floats(3, 2), floats(5, 2):
        assert_close(model.run({"h0": x})["y"], -np.maximum(x, x[:, ::-1]))
    assert counters.leaks == leaks
